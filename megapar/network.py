"""Which of this host's addresses leads to another host."""

import socket
from contextlib import suppress

__all__ = ["address_toward"]


def address_toward(host: str) -> str | None:
    """Connecting a datagram socket chooses a route, and sends nothing. IPv4 is tried first."""
    for family in socket.AF_INET, socket.AF_INET6:
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))
            return str(probe.getsockname()[0])
    return None
