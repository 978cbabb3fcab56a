"""A rank's share of a model whose stages were built by hand. Each stage is one block of it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from megapar import extra_state, rng
from megapar.distributed.groups import Groups
from megapar.errors import ConfigError
from megapar.lazy import Recorder
from megapar.lightning.nemo import protocol
from megapar.lightning.nemo.stages.assembly import Assembly
from megapar.lightning.nemo.usage import Usage
from megapar.model import Cuts, ModelShare, take_recorder
from megapar.pipeline.chain import Chain
from megapar.pipeline.stage import Passage, Pipeline, Stage, StageEnd, not_a_leaf
from megapar.sharding.units import default_paths
from megapar.trees import map_leaves, tensors_in


class _Stages(Chain):
    def __init__(self, assembly: Assembly) -> None:
        self.paths, self.encoding = ["the stages built by hand"], 0
        self.blocks = list(assembly.stages)
        self.names = [f"stage {number}" for number in range(len(self.blocks))]
        found: dict[str, set[int]] = {}
        for path, module, stage in assembly.parts:
            tensors = (f"{path}.{n}".lstrip(".") for n in module._parameters | module._buffers)
            has_weights = any(True for _ in module.parameters())
            for name in (*[path] * has_weights, *tensors):
                found.setdefault(name, set()).add(stage)
        self._stage_of = {name: stages.pop() for name, stages in found.items() if len(stages) == 1}

    def index_of(self, name: str) -> int | None:
        return self._stage_of.get(name)

    def bounds(self) -> list[int]:
        return list(range(len(self.blocks) + 1))


class BuiltPipeline(Pipeline):
    """Its step calls `enter_stage`, then the chunk of `stage`, then `leave_stage`."""

    _input: Any = None  # Of the stage that is running.

    def cut(self) -> None:
        """The stages are apart already."""

    @property
    def stage(self) -> Stage:
        """The one that is running."""
        assert self._passage is not None
        return self._passage.stage

    def forward(self, passage: Passage, step: Callable[[], Any]) -> Any:
        received = tensors_in(passage.received) if passage.watcher else []
        usage = Usage({str(index): tensor for index, tensor in enumerate(received)})
        self._passage, self._input = passage, map_leaves(Tensor, not_a_leaf, passage.received)
        try:
            with usage if received else nullcontext():
                output = step()
        except StageEnd as end:
            output = end.output
        finally:
            self._passage = self._input = None
        if received:
            usage.note(output)
        if received and not usage.names:
            raise ConfigError(
                f"Stage {passage.stage.number} does not use what set_input_tensor gave it. Have "
                "configure_model build only that stage, and its forward pass start from there."
            )
        return output

    def enter_stage(self) -> None:
        setter = protocol.input_setter(self.blocks[self.stage.number])
        assert setter is not None
        setter(self._input)
        rng.branch(self.stage.number, self._device)

    def leave_stage(self, output: Any) -> Any:
        if self.stage.is_last:
            return output
        if not tensors_in(output):
            raise ConfigError(
                f"The forward step of stage {self.stage.number} returned {output!r}. Return the "
                "tensors that the next stage's set_input_tensor should get."
            )
        raise StageEnd(output)


class BuiltShare(ModelShare):
    module: Assembly

    def __init__(self, module: Assembly, groups: Groups, cuts: Cuts) -> None:
        super().__init__(module, groups, cuts)
        self.is_settled = True

    @classmethod
    def of(cls, module: Any, groups: Groups, cuts: Cuts) -> ModelShare:
        """`module` is an `Assembly`, in whose stages the units of sharding are looked for."""
        path_of = {part.module: part.path for part in module.parts}
        own = [module.stages[number] for number in module.own]
        units = tuple(path_of[s.get_submodule(path)] for s in own for path in default_paths(s))
        sharding = replace(cuts.sharding, units=units)
        return super().of(module, groups, replace(cuts, sharding=sharding))

    def move_to(self, device: torch.device) -> None:
        super().move_to(device)
        for chunk in self._chunks:
            chunk.to(device)  # So that a LightningModule knows its `device`.

    def extra_state(self) -> dict[str, Any]:
        real = {module for chunk in self._chunks for module in chunk.modules()}
        owners = extra_state.owners(self.module)
        ours = {name: each.get_extra_state() for name, each in owners.items() if each in real}
        parts = self.groups.host_pp.all_gather_objects(ours) if owners else []
        return {name: state for part in parts for name, state in part.items()}

    @property
    def _chunks(self) -> list[nn.Module]:
        return [self.module.stages[number] for number in self.module.own]

    def _make_pipeline(self) -> Pipeline:
        groups, options = self.groups, self.cuts.pipeline
        return BuiltPipeline(self.module, options, groups.pp, groups.device, _Stages(self.module))

    def _assign_blocks(self, pipeline: Pipeline) -> None:
        """A stand-in is no expert layer, so its own stage says which of its weights are experts."""
        super()._assign_blocks(pipeline)
        ours = [record.index for record in self.table if record.is_expert]
        for theirs in self.groups.host_pp.all_gather_objects(ours):
            for index in theirs:
                self.table.records[index].is_expert = True

    def _distribute(self, recorder: Recorder | None) -> None:
        """Each stage's first rank has its values, and the first stage those of a tied weight."""
        groups, recorder = self.groups, recorder or take_recorder(self._chunks[0])
        if recorder:
            recorder.finish({record.name: record.tensor for record in self.table.parameters()})
        for record in self.table:
            sources = [groups.of_stages(record.stages)] if len(record.stages) > 1 else []
            if not self.holds(record):
                self._give_up(record)
                continue
            if recorder and recorder.defers(record.tensor):
                value = recorder.value_of(record.tensor)
            else:
                value, sources = record.tensor.detach(), [groups.tp, groups.dp, *sources]
            value = value.to(groups.device).contiguous()
            for group in sources:
                group.broadcast(value)
            self._keep(record, value)
