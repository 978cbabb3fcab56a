"""Which ranks keep copies of each other's node-local checkpoints. Nothing here communicates."""

from dataclasses import dataclass

from megapar.errors import ConfigError


@dataclass(frozen=True)
class CliqueReplicationStrategy:
    """Cliques of `replication_factor` ranks, `replication_jump` apart. Each keeps every member's.

    With a jump of the ranks on one host, all members are on different hosts.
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
        if world_size % (jump * factor):
            fits = [n for n in range(1, world_size + 1) if world_size % (jump * n) == 0]
            raise ConfigError(
                f"replication_jump={jump} times replication_factor={factor} must divide the "
                f"{world_size} ranks, so that every clique is full. Use the ranks on one host as "
                f"the jump{f', and a factor in {fits}' if fits else ''}."
            )
        first = rank - rank % (jump * factor) + rank % jump
        return list(range(first, first + jump * factor, jump))
