"""A block's arguments besides its hidden state, cut at its border as the probe has proved right.

The proof is of the first batch. An argument of a later one that it does not cover gets a complaint.
"""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from megapar import positions
from megapar.positions import Share
from megapar.sequence import arguments


class Companions:
    """`settings` are the arguments that ask for the split, for what is passed to `complain`."""

    def __init__(
        self, by_context: bool, context_size: int, settings: str, complain: Callable[[str], None]
    ) -> None:
        self.wholes: WeakSet[Any] = WeakSet()  # Storages of arguments that only look like a run.
        self._doubt: str | None = None  # Of the block being entered, if such a one could do harm.
        self._by_context, self._context_size = by_context, context_size
        self._settings, self._complain = settings, complain

    def take_doubt(self) -> str | None:
        """Return the complaint to make if the block's layers turn out to have mistaken a whole."""
        doubt, self._doubt = self._doubt, None
        return doubt

    def cut(
        self,
        block: str,
        cuts: Mapping[arguments.Key, arguments.Cut | None],
        path: arguments.Path,
        x: Tensor,
        hidden: Tensor,
        share: Share,
    ) -> Tensor:
        """Return this rank's part of `x`, which is at `path` among the arguments of `block`."""
        key, length = (path, x.dim()), share.length
        if cut := cuts.get(key):
            dim = next((dim for dim in cut.dims if x.size(dim) == length), None)
            if dim is not None and cut.is_local:
                return share.split(x, dim)
            if dim is not None:
                x = share.of_context(x, dim)
            else:
                self._complain(
                    f"In the first batch, {arguments.describe(path)} of {block} had a "
                    f"value for each position, and was split. Now it has the shape "
                    f"{list(x.shape)} for {length} positions. Cut it to length before the blocks."
                )
        elif self._by_context and _passes_for_a_share(x, hidden, share):
            self._complain(
                f"{block} is given {arguments.describe(path)}, of shape "
                f"{list(x.shape)}, which is by chance as long as a rank's share of {length} "
                "positions. Attention to it would be taken for attention to them. Pad the "
                f"sequence to a multiple of {2 * self._context_size}."
            )
        is_new = self._by_context and key not in cuts
        if is_new and length in x.shape and not arguments.is_mask(x, length):
            self._complain(
                f"{block} is given {arguments.describe(path)}, of shape "
                f"{list(x.shape)}, which it was not in the first batch, where {self._settings} "
                "learns what to split. Pass it in every batch."
            )
        if (
            x.is_floating_point()
            and x.layout == torch.strided
            and arguments.is_run(x, hidden, share)
        ):
            self.wholes.add(x.untyped_storage())
            # What is made of it would be gathered as copies, of which padding drops a part.
            if share.tp and share.local_length > 1 and share.context_length % share.tp.size:
                self._doubt = (
                    f"{block} is given {arguments.describe(path)}, by chance as "
                    f"long as a rank's share of {length} positions, so the block's layers could "
                    f"mistake it for one. Pad the sequence to a multiple of {share.tp.size}, or "
                    "move the projections into an attention module."
                )
        return positions.used_in_terms(x, share.tp) if share.tp else x


def _passes_for_a_share(x: Tensor, hidden: Tensor, share: Share) -> bool:
    """Whether `x` may be another sequence, such as an encoder's, that attention would exchange.

    Every rank's copy of its keys is then seen, which changes nothing unless padding hides some.
    """
    is_padded = share.cp is not None and share.length % (2 * share.cp.size) != 0
    is_sequence = x.is_floating_point() and x.dim() == hidden.dim()
    return is_padded and is_sequence and x.size(share.dim) == share.context_length
