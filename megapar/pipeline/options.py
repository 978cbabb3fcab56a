"""What a user may choose about a pipeline, checked before there is a model or a process group."""

import math
import numbers
from dataclasses import dataclass, field, replace

import torch

from megapar.errors import ConfigError, suggestion
from megapar.layers import Dealing
from megapar.schedule import Schedule

AUTO = "auto"
_NAMES = ("1f1b", "gpipe", "interleaved", "zero-bubble", "zbv", "dualpipev", AUTO)
_IN_A_V = ("zbv", "dualpipev")
_GROUPED = ("interleaved", "zero-bubble")
_GROUP_SIZE = "microbatch_group_size_per_vp_stage"
_CHUNKS = "virtual_pipeline_model_parallel_size"


@dataclass(frozen=True)
class PipelineOptions:
    """Two are equal if they divide a model alike."""

    blocks: str | None = None  # The path of the list to cut.
    dealing: Dealing = field(default_factory=Dealing)
    schedule: str | Schedule = field(default="1f1b", compare=False)
    group_size: int | None = field(default=None, compare=False)
    memory_limit: float | None = field(default=None, compare=False)  # As a multiple of 1F1B's.
    dtype: torch.dtype | None = field(default=None, compare=False)  # Of floats between ranks.
    backend: str | None = field(default=None, compare=False)
    encoder_stages: int = 0  # How many of the stages of `dealing` are on the encoder's ranks.
    encoder_blocks: str | None = None  # The path of the list that those cut.

    def __post_init__(self) -> None:
        if self.encoder_stages and self.dealing.chunks > 1:
            raise ConfigError(
                f"encoder_pipeline_model_parallel_size={self.encoder_stages} needs one stage on "
                f"each rank, but {_CHUNKS}, pipeline_model_parallel_layout or pipeline_schedule "
                f"gives each {self.dealing.chunks}, which would lead back from the decoder's ranks "
                "to the encoder's. Use '1f1b', 'gpipe', 'zero-bubble' or 'auto' without virtual "
                "stages."
            )
        dtype, limit = self.dtype, self.memory_limit
        if dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise ConfigError(
                f"pipeline_dtype={dtype!r} must be None, or torch.float32, bfloat16, float16 or "
                "float64."
            )
        is_number = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
        if limit is not None and not (is_number and 0 < limit < math.inf):
            raise ConfigError(
                f"pipeline_memory_limit={limit!r} must be a positive number: the activations that "
                "a rank may hold, as a multiple of what 1F1B needs."
            )
        if limit is not None and self.schedule != AUTO:
            raise ConfigError(
                f"pipeline_memory_limit={limit!r} bounds the search for a schedule. Pass "
                "pipeline_schedule='auto', or leave it out."
            )
        if self.group_size is not None and self.schedule not in _GROUPED:
            raise ConfigError(
                f"{_GROUP_SIZE}={self.group_size!r} is for the schedules {list(_GROUPED)}. Pass "
                f"{_CHUNKS}=2 or more with one of them, or leave it out."
            )
        if self.group_size is not None and not (
            type(self.group_size) is int and self.group_size >= 1
        ):
            raise ConfigError(f"{_GROUP_SIZE}={self.group_size!r} must be a positive whole number.")

    def training(self, microbatches: int) -> Schedule:
        """Return the schedule for a training batch. Under "auto", the one to measure with."""
        if isinstance(self.schedule, Schedule):
            return self.schedule._resized(microbatches)
        dealing = self.dealing
        if self.schedule == AUTO:
            return _measurable(self._named("zbv" if dealing.chunks > 1 else "1f1b", microbatches))
        return self._named(self.schedule, microbatches, self.group_size)

    def evaluation(self, microbatches: int) -> Schedule:
        return self._named("forward-only", microbatches)

    def _named(self, name: str, microbatches: int, group_size: int | None = None) -> Schedule:
        dealing = self.dealing
        sizes = dealing.pipeline_model_parallel_size, microbatches, dealing.chunks, group_size
        return Schedule(name, *sizes, placement=dealing.placement)


def _measurable(schedule: Schedule) -> Schedule:
    """Give each backward pass a weight pass straight after it, so that the two are timed apart."""
    if schedule.splits_backward:
        return schedule
    orders = [
        [each for one in order for each in ([one, f"W{one[1:]}"] if one[0] == "B" else [one])]
        for order in map(schedule.order, range(schedule.ranks))
    ]
    return Schedule.from_orders(orders)


def lies_in_a_v(schedule: object, chunks: object) -> bool:
    """Whether `pipeline_schedule` puts that many stages of each rank in a V."""
    if isinstance(schedule, Schedule):
        return chunks == 2 and schedule.placement == "v"
    return chunks == 2 and schedule in (*_IN_A_V, AUTO)


def reconcile(schedule: object, dealing: Dealing) -> tuple[str | Schedule, Dealing]:
    """Return `pipeline_schedule` with its default filled in, and `dealing` with its stages."""
    if schedule is None:
        schedule = "interleaved" if dealing.chunks > 1 else "1f1b"
    if isinstance(schedule, Schedule):
        _check_own(schedule, dealing.pipeline_model_parallel_size)
        return schedule, _with_stages(dealing, schedule.name, schedule.chunks, schedule.placement)
    if not isinstance(schedule, str) or schedule not in _NAMES:
        raise ConfigError(
            f"pipeline_schedule={schedule!r} must be a megapar.Schedule or one of {list(_NAMES)}."
            + suggestion(str(schedule).lower(), _NAMES)
        )
    if schedule in _IN_A_V or (schedule == AUTO and dealing.chunks > 1):
        return schedule, _with_stages(dealing, schedule, 2, "v")
    chunks = 1 if schedule == "1f1b" else dealing.chunks
    return schedule, _with_stages(dealing, schedule, chunks, "loop")


def _check_own(schedule: Schedule, ranks: int) -> None:
    if schedule.ranks != ranks:
        raise ConfigError(
            f"pipeline_schedule is for {schedule.ranks} ranks, but "
            f"pipeline_model_parallel_size={ranks}, counting any encoder stages. Make them equal."
        )
    if not any(each.startswith("B") for each in schedule.order(0)):
        raise ConfigError(
            "pipeline_schedule has no backward passes, so it cannot train. Leave it out: "
            "evaluation runs forward passes only, whatever the schedule."
        )


def _with_stages(dealing: Dealing, name: str, chunks: int, placement: str) -> Dealing:
    if dealing.pipeline_model_parallel_size == 1:
        return dealing
    by_layout = dealing.pipeline_model_parallel_layout is not None
    is_given = by_layout or dealing.virtual_pipeline_model_parallel_size is not None
    if is_given and dealing.chunks != chunks:
        source = "pipeline_model_parallel_layout" if by_layout else _CHUNKS
        raise ConfigError(
            f"{source} gives each rank {dealing.chunks} of the stages, but "
            f"pipeline_schedule={name!r} needs {chunks}. Make it so, or use 'interleaved' or "
            "'zero-bubble', which take any number."
        )
    return replace(dealing, virtual_pipeline_model_parallel_size=chunks, placement=placement)
