"""The step of a user's optimizer, with its state divided among the data-parallel ranks.

The user's object keeps its parameter groups, so schedulers and monitors work on it; they are read
anew at each step. All ranks must make every call here, in the order reduce, clip, step.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from megapar.errors import ConfigError
from megapar.export import assemble
from megapar.model import ModelShare
from megapar.optim import kernels
from megapar.optim.kernels import MASTER
from megapar.optim.layout import Layout
from megapar.optim.rules import SGD, rule_of
from megapar.optim.shard import Segment, Shard
from megapar.placement import Piece, Placement


class ShardedOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, share: ModelShare) -> None:
        self.optimizer, self.rule = optimizer, rule_of(optimizer)
        self._share, self._groups = share, share.groups
        self._group_of = self._trainable()
        self.records = [record for record in share.table if record in self._group_of]
        self.layout = Layout(share, self.records)
        self.sink = self.layout.sink
        self.steps = np.zeros(len(share.table.records), np.int64)  # By record, alike on all ranks.
        self.loss_scale: Tensor | None = None  # On the device. The engine multiplies losses by it.
        self._grad_scale: Tensor | None = None

        self._shards: list[tuple[Shard, dict[str, Tensor]]] = []
        for shard in self.layout.shards:
            state = {} if shard.param.dtype == shard.grad.dtype else {MASTER: shard.new_state()}
            _refresh_masters(shard, state, self.records)
            self._shards.append((shard, state))
        self._allocate_state()

    def release(self) -> None:
        """Leave the model as plain PyTorch. The state stays, for a last checkpoint."""
        self.layout.release()

    def reduce(self) -> None:
        """Sum the gradients over all the ranks that have a term of them."""
        self._check_parameters()
        self.layout.reduce()

    def norm(self) -> Tensor:
        """Return the 2-norm of the whole model's gradient, counting each element once."""
        self._apply_scale()
        total = torch.zeros((), dtype=torch.float64, device=self._groups.device)
        for shard, _ in self._shards:
            counted = [s for s in shard.segments if self.layout.counts(s.record)]
            total += kernels.sum_squares(shard, counted)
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
        self.layout.discard(record)

    def step(self) -> None:
        """Update the parameters that got a gradient. As in torch, the others do not even decay."""
        touched, settings = self.sink.touched, self.optimizer.param_groups
        self.steps += touched
        steps = self.steps.tolist()
        self._allocate_state()
        rebound = self.layout.reclaim()
        for shard, state in self._shards:
            _refresh_masters(shard, state, rebound)
            work = [
                (s, self.rule.hyper(settings[self._group_of[s.record]], steps[s.record.index]))
                for s in shard.segments
                if touched[s.record.index]
            ]
            kernels.step(self.rule, shard, state, work, self._grad_scale)
        self.layout.publish()
        self._grad_scale = None

    def state_pieces(self) -> Iterator[tuple[str, Placement, Piece]]:
        """Yield (name of the state, parameter, piece) for all the state on this rank.

        Other ranks may have the same pieces: save those for which `layout.counts`.
        """
        for shard, state in self._shards:
            for name, values in state.items():
                for segment in shard.segments:
                    for piece in shard.pieces(segment, values[segment.span]):
                        yield name, segment.record, piece

    def full_gradients(self) -> dict[str, Tensor]:
        self._apply_scale()
        pieces: dict[Placement, list[Piece]] = {record: [] for record in self.records}
        for shard, segment in self._segments():
            if self.layout.counts(segment.record):
                pieces[segment.record] += shard.pieces(segment, shard.grad[segment.span])
        touched = {record: own for record, own in pieces.items() if self.sink.touched[record.index]}
        return {r.name: whole for r, whole in assemble(touched, self._groups.host_world).items()}

    def _segments(self) -> Iterator[tuple[Shard, Segment]]:
        return ((shard, segment) for shard, _ in self._shards for segment in shard.segments)

    def _gradients(self) -> Iterator[Tensor]:
        return (shard.grad[segment.span] for shard, segment in self._segments())

    def _apply_scale(self) -> None:
        if self._grad_scale is not None:
            for gradient in self._gradients():
                gradient.mul_(self._grad_scale)
            self._grad_scale = None

    def _allocate_state(self) -> None:
        if self.rule is SGD and not any(group["momentum"] for group in self.optimizer.param_groups):
            return
        for shard, state in self._shards:
            state |= {name: shard.new_state() for name in self.rule.states if name not in state}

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


def _refresh_masters(shard: Shard, state: dict[str, Tensor], records: list[Placement]) -> None:
    """Set the fp32 copies that 16-bit parameters have of this rank's shard."""
    wanted = set(records) if MASTER in state else ()
    for segment in shard.segments:
        if segment.record in wanted:
            state[MASTER][segment.span] = shard.param[segment.span]
