"""The step of a user's optimizer, with its state divided among the data-parallel ranks.

The user's object keeps its parameter groups, so schedulers and monitors work on it; they are read
anew at each step. All ranks must make every call here, in the order reduce, clip, step.
"""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from megapar.errors import ConfigError
from megapar.export import assemble
from megapar.gradients import Sink, slot_of
from megapar.model import ModelShare
from megapar.nn.fused import fused_layers
from megapar.optim import kernels
from megapar.optim.buffers import FlatBuffers, Segment, kind_of
from megapar.optim.kernels import MASTER
from megapar.optim.rules import SGD, rule_of
from megapar.placement import Piece, Placement


class ShardedOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, share: ModelShare) -> None:
        self.optimizer, self.rule = optimizer, rule_of(optimizer)
        self._share, self._groups = share, share.groups
        self._group_of = self._trainable()
        self.records = [record for record in share.table if record in self._group_of]
        self.sink = Sink(len(share.table.records))
        self.steps = np.zeros(len(share.table.records), np.int64)  # By record, alike on all ranks.
        self._grad_scale: Tensor | None = None

        sum_over = {}
        for stages, partial in sorted({kind_of(record) for record in self.records}):
            sharing = [self._groups.of_stages(stages)] if len(stages) > 1 else []
            sum_over[stages, partial] = sharing + [self._groups.tp] * partial
        held = [record for record in self.records if share.holds(record)]
        self._shards: list[tuple[FlatBuffers, dict[str, Tensor]]] = []
        for dtype in sorted({record.tensor.dtype for record in held}, key=str):
            alike = [record for record in held if record.tensor.dtype == dtype]
            buffers = FlatBuffers(alike, sum_over, self._groups, self.sink)
            state = {} if dtype == buffers.state_dtype else {MASTER: buffers.new_state()}
            _refresh_masters(buffers, state, alike)
            self._shards.append((buffers, state))
        self._allocate_state()
        self._attached = ExitStack()
        self._attached.enter_context(fused_layers(share.module))

    def release(self) -> None:
        """Leave the model as plain PyTorch. The state stays, for a last checkpoint."""
        self._attached.close()
        self.sink.detach()
        for buffers, _ in self._shards:
            buffers.release()

    def reduce(self) -> None:
        """Sum the gradients over all the ranks that have a term of them."""
        self._check_parameters()
        if self._groups.tp.size > 1 and (int(self.steps.max(initial=0)) + 1).bit_count() == 1:
            self._check_replicas()  # At steps 1, 2, 4, ...: zero weights can hide a fault at first.
        self._groups.host_world.all_reduce(torch.from_numpy(self.sink.touched), ReduceOp.MAX)
        for buffers, _ in self._shards:
            buffers.reduce()

    def norm(self) -> Tensor:
        """Return the 2-norm of the whole model's gradient, counting each element once."""
        self._apply_scale()
        total = torch.zeros((), dtype=torch.float64, device=self._groups.device)
        for buffers, _ in self._shards:
            counted = [s for s in buffers.segments if self._share.is_original(s.record)]
            total += kernels.sum_squares(buffers, counted)
        return self._groups.world.all_reduce(total).sqrt().float()

    def clip_by_norm(self, limit: float) -> None:
        """The factor is applied by `step`, as it passes over the gradients anyway."""
        self._grad_scale = (limit / (self.norm() + 1e-6)).clamp(max=1.0)

    def clip_by_value(self, limit: float) -> None:
        self._apply_scale()
        for gradient in self._gradients():
            gradient.clamp_(-limit, limit)

    def discard(self, record: Placement) -> None:
        """Forget this step's gradient of `record`, so that it is not updated."""
        self.sink.touched[record.index] = False
        if slot := slot_of(record.tensor):
            slot.buffer.zero_()

    def step(self) -> None:
        """Update the parameters that got a gradient. As in torch, the others do not even decay."""
        touched, settings = self.sink.touched, self.optimizer.param_groups
        self.steps += touched
        steps = self.steps.tolist()
        self._allocate_state()
        for buffers, state in self._shards:
            _refresh_masters(buffers, state, buffers.reclaim())
            work = [
                (s, self.rule.hyper(settings[self._group_of[s.record]], steps[s.record.index]))
                for s in buffers.segments
                if touched[s.record.index]
            ]
            kernels.step(self.rule, buffers, state, work, self._grad_scale)
            buffers.gather()
        touched[:] = False
        self._grad_scale = None

    def state_pieces(self) -> Iterator[tuple[str, Placement, Piece]]:
        """Yield (name of the state, parameter, piece) for all the state on this rank."""
        for buffers, state in self._shards:
            for name, values in state.items():
                for segment in buffers.segments:
                    for piece in buffers.pieces(segment, values[segment.compact]):
                        yield name, segment.record, piece

    def full_gradients(self) -> dict[str, Tensor]:
        self._apply_scale()
        pieces: dict[Placement, list[Piece]] = {record: [] for record in self.records}
        for buffers, segment in self._segments():
            if self._share.is_original(segment.record):
                pieces[segment.record] += buffers.pieces(segment, buffers.grad[segment.flat])
        touched = {record: own for record, own in pieces.items() if self.sink.touched[record.index]}
        return {r.name: whole for r, whole in assemble(touched, self._groups.host_world).items()}

    def _segments(self) -> Iterator[tuple[FlatBuffers, Segment]]:
        return ((buffers, segment) for buffers, _ in self._shards for segment in buffers.segments)

    def _gradients(self) -> Iterator[Tensor]:
        return (buffers.grad[segment.flat] for buffers, segment in self._segments())

    def _apply_scale(self) -> None:
        if self._grad_scale is not None:
            for gradient in self._gradients():
                gradient.mul_(self._grad_scale)
            self._grad_scale = None

    def _allocate_state(self) -> None:
        if self.rule is SGD and not any(group["momentum"] for group in self.optimizer.param_groups):
            return
        for buffers, state in self._shards:
            state |= {name: buffers.new_state() for name in self.rule.states if name not in state}

    def _trainable(self) -> dict[Placement, int]:
        """Return each parameter that the optimizer would train, with the number of its group."""
        found = {}
        for number, group in enumerate(self.optimizer.param_groups):
            for parameter in group["params"]:
                record = self._share.table.of(parameter)
                if record is None or parameter.is_complex():
                    raise ConfigError(
                        f"The optimizer has a {parameter.dtype} tensor of shape "
                        f"{tuple(parameter.shape)} that is not a real-valued parameter of the "
                        "model. Register it as an nn.Parameter before training starts."
                    )
                if parameter.requires_grad:
                    found[record] = number
        return found

    def _check_parameters(self) -> None:
        trainable = self._trainable()
        if late := next((record for record in trainable if record not in self._group_of), None):
            raise ConfigError(
                f"{late.name!r} became trainable after the first step, when the optimizer's shards "
                "were laid out. Start a new fit, or train it from the start with lr=0."
            )
        self._group_of |= trainable

    def _check_replicas(self) -> None:
        """Refuse a plan under which a weight that is not split gets only a term of its gradient."""
        tp = self._groups.tp
        names, errors, sizes = [], [], []
        for record in self.records:
            if (slot := slot_of(record.tensor)) and not (record.split or record.partial_gradient):
                names.append(record.name)
                sizes.append(slot.buffer.norm())
                errors.append(tp.broadcast(slot.buffer.clone()).sub_(slot.buffer).norm())
        complaint = None
        if names:
            error, size = torch.stack(errors), torch.stack(sizes)
            # Room for kernels that are not deterministic, also where the true gradient is zero.
            excess = error / (1e-2 * size + 1e-5 * size.norm())
            if (excess > 1).any():
                complaint = (
                    f"Under this tp_plan the gradient of {names[excess.nan_to_num().argmax()]!r} "
                    "differs between tensor-parallel ranks: something that is not split is used "
                    "between a colwise and a rowwise layer. Split it too, or give its module the "
                    "style 'replicated_with_grad_allreduce' if it works on each head alone."
                )
        self._groups.refuse_together(complaint)


def _refresh_masters(
    buffers: FlatBuffers, state: dict[str, Tensor], records: list[Placement]
) -> None:
    """Set the fp32 copies that 16-bit parameters have of this rank's shard."""
    wanted = set(records) if MASTER in state else ()
    for segment in buffers.segments:
        if segment.record in wanted:
            state[MASTER][segment.compact] = buffers.param[segment.flat]
