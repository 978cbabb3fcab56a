"""Process groups and transports.

Importing this package registers the `torch.distributed` backend "megapar": collectives over shared
memory for the ranks of one host, and gloo for a group that spans several.
"""

from megapar.distributed.backend import register as _register

__all__: list[str] = []

_register()
