"""Checking on one pass's autograd graph that gradients are summed exactly where they are terms.

Under sequence parallelism, what a block uses gets a term of its gradient on each tensor-parallel
rank, and what the code outside uses gets the whole. The blocks' weights and arguments are summed
over those ranks. So a block may use nothing else, and nothing else may use its weights.
"""

from typing import Any

from torch import Tensor

from megapar.sequence.borders import Borders
from megapar.trees import nodes_behind


class Terms:
    def __init__(self, borders: Borders) -> None:
        self._borders = borders
        self._records = {id(record.tensor): record for record in borders.records}
        self._inside: set[Any] = set()  # The nodes that blocks have made.
        self._seen: set[Any] = set()

    def of_block(
        self, index: int, inputs: list[Tensor], starts: list[Any], outputs: list[Tensor]
    ) -> str | None:
        """`starts` are the nodes that `inputs` had before the block, which may overwrite them."""
        known = self._inside | set(starts)
        for node in nodes_behind(outputs, known):
            self._inside.add(node)
            leaf = getattr(node, "variable", None)
            is_own = id(leaf) in self._records or any(leaf is x for x in inputs)
            if leaf is not None and not is_own:
                return (
                    f"{self._borders.name(index)} uses a tensor with a gradient that is neither "
                    "its own weight nor among its arguments. With sequence_parallel=True, each "
                    "rank would get only a term of that gradient. Pass the tensor to the block."
                )
        return self.outside_blocks(outputs)

    def outside_blocks(self, tensors: list[Tensor]) -> str | None:
        """Check what has led to `tensors`."""
        for node in nodes_behind(tensors, self._seen) if self._records else ():
            for parent, _ in () if node in self._inside else node.next_functions:
                record = self._records.get(id(getattr(parent, "variable", None)))
                if record is not None and record.partial_gradient:
                    return (
                        f"The step uses {record.name!r} outside its block. With "
                        "sequence_parallel=True, that part of its gradient would be counted once "
                        "for each rank. For a penalty, use the optimizer's weight_decay."
                    )
        return None
