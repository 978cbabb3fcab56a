"""Which ranks keep copies of each other's node-local checkpoints. Nothing here communicates."""

from dataclasses import dataclass

from megapar.errors import ConfigError


@dataclass(frozen=True)
class CliqueReplicationStrategy:
    """Cliques of `replication_factor` ranks, `replication_jump` apart. Each keeps every member's.

    With a jump of the ranks on one host, all members are on different hosts. Hosts that are left
    over join the last cliques, so a job can go on without one of its hosts.
    """

    replication_jump: int
    replication_factor: int = 2

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 1:
                raise ConfigError(f"{name}={value!r} must be a whole number of at least 1.")

    @classmethod
    def from_replication_params(
        cls, replication_jump: int, replication_factor: int = 2
    ) -> "CliqueReplicationStrategy":
        return cls(replication_jump, replication_factor)

    def clique(self, rank: int, world_size: int) -> list[int]:
        jump, factor = self.replication_jump, self.replication_factor
        if world_size % jump or world_size < jump * factor:
            raise ConfigError(
                f"replication_jump={jump} must divide the {world_size} ranks, at least "
                f"replication_factor={factor} times, so that every clique is full. Use the ranks "
                "on one host as the jump, and a factor of at most the number of hosts."
            )
        span = jump * factor
        last = (world_size // span - 1) * span
        start = min(rank - rank % span, last)
        return list(range(start + rank % jump, world_size if start == last else start + span, jump))
