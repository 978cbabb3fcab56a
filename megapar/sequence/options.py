"""The arguments that say how the sequence is split around the blocks."""

from dataclasses import dataclass

from megapar import notices
from megapar.errors import ConfigError
from megapar.fields import FLAG


@dataclass(frozen=True)
class SequenceOptions:
    sequence_parallel: bool = False
    sequence_dim: int = 1

    def check(self, tensor_ranks: int, context_ranks: int) -> None:
        FLAG.check("sequence_parallel", self.sequence_parallel)
        if type(self.sequence_dim) is not int:
            raise ConfigError(
                f"sequence_dim={self.sequence_dim!r} must be a whole number: the dimension that "
                "has the positions in the activations between blocks."
            )
        if self.sequence_parallel and tensor_ranks == 1:
            raise ConfigError(
                "sequence_parallel=True splits the sequence among tensor-parallel ranks, but "
                "tensor_model_parallel_size=1. Raise that, or pass sequence_parallel=False."
            )
        if self.sequence_dim != 1 and not self.sequence_parallel and context_ranks == 1:
            notices.warn(
                "sequence_dim does not apply: without sequence_parallel or context_parallel_size, "
                "the sequence is not split."
            )
