"""What the split-against-whole probe sees of one forward pass.

Each block runs in fp32 on random inputs and random weights, of which one block's exist at a time.
Of its output a few numbers for each position are kept.
"""

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megapar import rng
from megapar.errors import ConfigError
from megapar.operators import SHAPE_ONLY, written_by
from megapar.positions import Share
from megapar.sequence import arguments
from megapar.sequence.borders import Borders
from megapar.sequence.noise import has_storage, is_like, random_inputs, random_weights
from megapar.sequence.terms import Terms
from megapar.trees import tensors_in

_aten = torch.ops.aten
_SKETCH_WIDTH = 4
_COPIES = {_aten._to_copy, _aten.clone, _aten._unsafe_view}
_PRODUCTS = {_aten.mm, _aten.addmm}
_POOLS = {_aten.mean, _aten.sum, _aten.amax, _aten.max}
_WRITTEN_OUT = "attention that is written out, not scaled_dot_product_attention"
_SUSPECTS = {
    _aten.convolution: "a convolution",
    _aten.native_batch_norm: "a batch norm",
    _aten.native_group_norm: "a group norm",
    _aten.cumsum: "a running sum",
    _aten.constant_pad_nd: "padding",
    _aten.arange: "positions that it counts by itself",
    _aten._softmax: _WRITTEN_OUT,
}


class Watch(TorchDispatchMode):
    """Active during the step on each of a rank's stages, and given to the borders as their watcher.

    Without a `seed`, blocks run on their own inputs and weights.
    """

    def __init__(
        self, borders: Borders, steady: AbstractContextManager[Any], seed: int | None
    ) -> None:
        super().__init__()
        self.outlines: dict[arguments.Key, arguments.Outline] = {}
        self.sketches: list[tuple[int, Tensor]] = []  # By call: its block, and [positions, width].
        self.suspects: dict[int, list[str]] = {}  # By block: what it does that may mix positions.
        self.saw_16_bits = False
        self.progress = (0, 0)  # The latest block, and how many operators it has completed.
        self.complaint: str | None = None
        self.leak: str | None = None  # A share that code outside the blocks takes for the whole.
        self._borders, self._steady, self._seed = borders, steady, seed
        self._terms = Terms(borders)
        self._shares: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # Storages, to their block.
        self._outputs: WeakSet[Any] = WeakSet()
        self._running: tuple[int, Share] | None = None
        self._is_away = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_away or (func.is_view and self._running is not None):
            return func(*args, **kwargs)
        given, operator = tensors_in((args, kwargs)), func.overloadpacket
        source, passes_on = self._source(given), self._running is not None or operator in _COPIES
        is_used = not (passes_on or func.is_view or operator in SHAPE_ONLY)
        try:
            result = func(*args, **kwargs)
        except Exception:
            is_used = not passes_on
            raise
        finally:
            if source is not None and is_used:
                self._leaks(source)
        if self._running is not None:
            self._note(func, given, tensors_in(result), *self._running)
        if source is not None and passes_on:
            self._mark(tensors_in(result) + written_by(func, args, kwargs), source)
        return result

    def given(self, path: arguments.Path, x: Tensor, hidden: Tensor, share: Share) -> None:
        self.outlines.setdefault((path, x.dim()), arguments.Outline.of(x, hidden, share))

    def passing(self, index: int, x: Tensor) -> None:
        self._mark([x], index)

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        was_away, self._is_away = self._is_away, True
        try:
            yield
        finally:
            self._is_away = was_away

    def run(self, index: int, share: Share, call: Callable[..., Any], given: Any) -> Any:
        block, hidden = self._borders.blocks[index], arguments.hidden_state(given)
        assert hidden is not None
        self._check_given(index, share, hidden, given)
        wholes = self._borders.companions.wholes
        with ExitStack() as stack:
            if self._seed is not None:
                with self.looking_away():
                    noise = self._generator(hidden.device)
                    stack.enter_context(random_weights(block, noise))
                    given = random_inputs(given, hidden, share, noise, wholes)
                stack.enter_context(torch.autocast(hidden.device.type, enabled=False))
            stack.enter_context(self._steady)  # Again, so as to come before the attention's mode.
            inputs = arguments.tensors(given)
            self._mark([x for x in inputs if is_like(x, hidden, wholes)], index)
            starts = [x.grad_fn for x in inputs]
            stack.callback(setattr, self, "_running", None)
            self._running, self.progress = (index, share), (index, 0)
            output = call(*given)
        if share.tp is not None:
            self._complain(self._terms.of_block(index, inputs, starts, arguments.tensors(output)))
        if name := next((n for n, x in block.named_buffers() if self._source([x]) is not None), ""):
            self._refuse(index, f"updates its buffer {name!r} from the positions that it sees")
        others = set(map(id, inputs)) - {id(arguments.hidden_state(given))}
        with self.looking_away():
            return self._sketch(index, share, hidden, output, others)

    def finish(self, result: Any) -> None:
        """Take what the step has returned."""
        self._complain(self._terms.outside_blocks(tensors_in(result)))
        source = self._source(tensors_in(result))
        if source is None and self._outputs and not torch.is_grad_enabled():
            gc.collect()  # With no graph, only the model can be holding them, or garbage.
            source = next((self._shares[storage] for storage in self._outputs), None)
        if source is not None:
            self._leaks(source)

    def begin(self) -> None:
        """Start a stage."""
        self._outputs.clear()

    def _sketch(
        self, index: int, share: Share, hidden: Tensor, output: Any, others: set[int]
    ) -> Any:
        output_rows: list[Tensor] = []

        def take(_: arguments.Path, x: Tensor) -> Tensor:
            if id(x) in others or not arguments.is_run(x, hidden, share):
                return x
            output_rows.append(x.detach().movedim(share.dim, 0).flatten(1).float())
            if self._seed is not None and x.is_floating_point():
                x = x.to(hidden.dtype)
            self._mark([x], index)
            self._outputs.add(x.untyped_storage())
            return x

        output = arguments.replaced(output, take)
        if not output_rows:
            raise ConfigError(self._refusal(index, "returns other positions than it is given"))
        rows = torch.cat(output_rows, 1)
        noise = self._generator(rows.device)
        mix = torch.randn(rows.size(1), _SKETCH_WIDTH, generator=noise, device=rows.device)
        by_rows = Share(0, share.length, share.cp, share.tp, share.is_presplit)
        with torch.autocast(rows.device.type, enabled=False):
            self.sketches.append((index, by_rows.gather(rows @ mix.float())))
        return output

    def _check_given(self, index: int, share: Share, hidden: Tensor, given: Any) -> None:
        if hidden.dim() <= share.dim or hidden.size(share.dim) != share.local_length:
            raise ConfigError(self._refusal(index, "gets other positions than the block before"))
        for x in arguments.tensors(given) if share.tp is not None else ():
            is_own = self._source([x]) is not None and not arguments.is_run(x, hidden, share)
            if is_own and x.requires_grad:
                self._refuse(index, "takes a value from another block besides its hidden state")

    def _note(
        self, func: Any, given: list[Tensor], made: list[Tensor], index: int, share: Share
    ) -> None:
        operator, length = func.overloadpacket, share.length
        self.progress = (index, self.progress[1] + 1)
        self.saw_16_bits |= any(x.dtype in (torch.float16, torch.bfloat16) for x in made)
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name():
            self._quieten(func, made, index, share)
        if operator in _PRODUCTS and share.tp is not None and _is_checkpointed():
            self._refuse(
                index,
                "calls checkpoint() on a part of itself, which would run again without its share",
                "Checkpoint whole blocks, or pass recompute_granularity='selective'",
            )
        suspect = _SUSPECTS.get(operator)
        if operator in _POOLS and given[0].shape.count(length) > made[0].shape.count(length):
            suspect = "pooling over positions"
        if suspect and (self._borders.by_context or suspect is not _WRITTEN_OUT):
            suspects = self.suspects.setdefault(index, [])
            suspects += [suspect] * (suspect not in suspects)

    def _quieten(self, func: Any, made: list[Tensor], index: int, share: Share) -> None:
        """Let noise that is drawn for each position pass, as dropout does."""
        is_whole = share.local_length == share.length
        if is_whole and share.length not in made[0].shape[min(share.dim, 1) :]:
            self._refuse(
                index,
                "draws random numbers that all positions share, as stochastic depth does, and "
                "each rank would draw others",
                "Draw them before the blocks and pass them in",
            )
        if not torch.is_grad_enabled():
            made[0].fill_(1 if "bernoulli" in func.name() else 0.5)

    def _generator(self, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(rng.derive(self._seed or 0, len(self.sketches)))

    def _source(self, tensors: list[Tensor]) -> int | None:
        """Return the block whose share one of `tensors` comes from."""
        found = (self._shares.get(x.untyped_storage()) for x in tensors if has_storage(x))
        return next((index for index in found if index is not None), None)

    def _mark(self, tensors: list[Tensor], index: int) -> None:
        self._shares.update({x.untyped_storage(): index for x in tensors if has_storage(x)})

    def _leaks(self, index: int) -> None:
        self.leak = self.leak or self._borders.name(index)

    def _refusal(self, index: int, problem: str, fix: str = "Change the block") -> str:
        settings, block = self._borders.settings, self._borders.name(index)
        return (
            f"With {settings} each rank has a share of the positions, but {block} "
            f"{problem}. {fix}, or do without {settings}."
        )

    def _refuse(self, index: int, problem: str, fix: str = "Change the block") -> None:
        self._complain(self._refusal(index, problem, fix))

    def _complain(self, complaint: str | None) -> None:
        self.complaint = self.complaint or complaint


def _is_checkpointed() -> bool:
    """Whether torch's checkpoint has been called within the running block."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not Watch.run.__code__:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False
