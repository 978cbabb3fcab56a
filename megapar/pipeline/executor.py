"""Running a step's microbatches through this rank's stages, under the schedule for their number."""

import warnings
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from megapar import batches, rng
from megapar.distributed.groups import Groups
from megapar.gradients import Pass
from megapar.operators import uncompiled
from megapar.pipeline.actions import Actions, Backward, Meter, Result, Step, Worker, handed_over
from megapar.pipeline.link import EarlierStageFailed, Link
from megapar.pipeline.options import AUTO, PipelineOptions
from megapar.pipeline.stage import Passage, Watcher
from megapar.pipeline.tuner import Tuner
from megapar.schedule import Schedule

__all__ = ["Backward", "Executor", "Result", "Step"]

# A stage idles while those before it run their last backward passes. Weight gradients, for which
# nobody waits, are put off until then, as far as this much memory holds their operands.
_PUT_OFF_NBYTES = 32 << 20

# With this many microbatches for each rank, 1F1B idles for under a fifth of the step.
_MICROBATCHES_PER_RANK = 4

_MOST_SHAPES = 4096


class _Plan(NamedTuple):
    schedule: Schedule
    order: list[Pass]  # In which this rank's gradients are finished.


class Executor:
    """All ranks must make each call; those of one replica with the same microbatches and seeds."""

    def __init__(self, worker: Worker, groups: Groups, options: PipelineOptions) -> None:
        self._groups, self._options, self._rank = groups, options, groups.pp.index
        self._worker = worker
        self.is_last = self._worker.own[-1].is_last
        own = options.schedule if isinstance(options.schedule, Schedule) else None
        self.wanted_microbatches = (
            own.microbatches if own else _MICROBATCHES_PER_RANK * groups.pp.size
        )
        self.schedule: Schedule | None = None  # Of the latest training batch, or the one found.
        self._found: Schedule | None = None  # By "auto". A short batch runs an adaptation of it.
        headers = groups.aside("pp") if groups.pp.size > 1 else groups.pp
        self._link = Link(
            groups.named("pp", options.backend), headers, groups.device, options.dtype
        )
        self._tuner = Tuner(options, groups, self._link) if options.schedule == AUTO else None
        self.meter: Meter | None = None
        self._plan = lru_cache(maxsize=16)(self._make_plan)
        self._shapes: dict[Hashable, int] = {}

    @property
    def link(self) -> Link:
        return self._link

    @property
    def is_tuning(self) -> bool:
        """Whether "auto" is still timing the passes, in place of any `meter`."""
        return self._tuner is not None

    def run(
        self,
        step: Step,
        microbatches: Sequence[Any],
        seeds: Sequence[int],
        backward: Backward | None = None,
    ) -> list[Result]:
        """Return each microbatch's result on the rank of the last stage, and [] on the others."""
        schedule, order = self._plan(len(microbatches), backward is not None)
        tuner = self._tuner if backward else None
        shapes = self._number_shapes(microbatches, backward is not None)
        actions = Actions(self._worker, self._link, step, microbatches, seeds, shapes, backward)
        collecting: Any = nullcontext()
        if backward:
            if self.schedule is None:
                self._check_first(schedule)
            self.schedule, splits = self._found or schedule, schedule.splits_backward
            spare_nbytes = _PUT_OFF_NBYTES if self._worker.own[0].number and not splits else 0
            collecting = backward.sink.collecting(order, backward.closes, splits, spare_nbytes)
        with rng.preserved(self._groups.device), collecting:
            schedule._run(self._rank, actions.handlers(tuner or self.meter))
        self._link.flush()
        if tuner and (found := tuner.after_batch(len(microbatches), actions.largest_output)):
            self._options = replace(self._options, schedule=found, memory_limit=None)
            self._found, self._tuner = found, None
            self._plan.cache_clear()
        return actions.results()

    def attempt(
        self, step: Step, microbatch: Any, seed: int, watcher: Watcher | None = None
    ) -> tuple[Any, Exception | None]:
        """Run one forward pass that may fail on any stage without leaving the others waiting.

        Return the step's `Result` on the rank of the last stage, and this rank's own exception.
        """
        link, stages = self._link, self._worker.stages
        output: Any = None
        error: Exception | None = None
        for stage in self._worker.own:
            source = stages[stage.number - 1].rank if stage.number else self._rank
            target = self._rank if stage.is_last else stages[stage.number + 1].rank
            try:
                if source != self._rank:
                    output = link.collect(link.expect(None, source))
                elif error is not None:
                    raise EarlierStageFailed
                passage = Passage(stage, 0, handed_over(output), watcher)
                with uncompiled():
                    output = self._worker.forward(passage, step, microbatch, seed)
                if watcher is not None:
                    watcher.finish(passage, output)
                if target != self._rank:
                    link.send(output, None, target)
            except Exception as raised:
                output, error = None, error or raised
                if isinstance(raised, EarlierStageFailed):
                    self._worker.sit_out(stage)
                if target != self._rank:
                    link.send_failure(target)
        link.flush()
        is_ours = not isinstance(error, EarlierStageFailed)
        return output if self.is_last else None, error if is_ours else None

    def _check_first(self, schedule: Schedule) -> None:
        own = self._options.schedule
        if isinstance(own, Schedule) and own is not schedule and self._groups.rank == 0:
            warnings.warn(
                f"pipeline_schedule is for {own.microbatches} microbatches, but the first batch "
                f"has {schedule.microbatches}, so it is adapted to that number. To run it as it "
                f"is, make batch_size {own.microbatches} times micro_batch_size.",
                stacklevel=2,
            )

    def _make_plan(self, microbatches: int, trains: bool) -> _Plan:
        if not trains:
            return _Plan(self._options.evaluation(microbatches), [])
        schedule = self._options.training(microbatches)
        last = "W" if schedule.splits_backward else "B"
        passes = (each[1:].split(".") for each in schedule.order(self._rank) if each[0] == last)
        return _Plan(schedule, [Pass(int(chunk), int(number)) for chunk, number in passes])

    def _number_shapes(self, microbatches: Sequence[Any], trains: bool) -> list[int]:
        """Give microbatches of one shape one number, the same on all ranks of the pipeline."""
        if self._groups.pp.size == 1:
            return []
        if len(self._shapes) > _MOST_SHAPES:
            self._shapes.clear()
            self._link.forget()
        known = self._shapes
        return [known.setdefault((trains, batches.shapes(m)), len(known)) for m in microbatches]
