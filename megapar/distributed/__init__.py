"""Process groups and transports.

Importing this package registers the `torch.distributed` backend "megapar": collectives over shared
memory within a host, and gloo between hosts. It also registers "megapar_nccl", for GPUs.
"""

from megapar.distributed import backend as _backend
from megapar.distributed import nccl_backend as _nccl_backend

__all__: list[str] = []

_backend.register()
_nccl_backend.register()
