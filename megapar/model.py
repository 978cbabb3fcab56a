"""This rank's share of a model: the user's own module, cut in place."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp

from megapar import extra_state
from megapar.distributed import ties
from megapar.distributed.groups import Groups
from megapar.errors import ConfigError
from megapar.export import assemble
from megapar.lazy import Recorder
from megapar.nn.moe.parallel import ExpertParallel
from megapar.nn.parallelize import TensorParallel
from megapar.nn.plan import resolve
from megapar.pipeline import standins
from megapar.pipeline.actions import Worker
from megapar.pipeline.blocks import find_blocks
from megapar.pipeline.executor import Executor
from megapar.pipeline.options import PipelineOptions
from megapar.pipeline.stage import Pipeline
from megapar.placement import Piece, Placement, Table
from megapar.recompute import Recompute, recomputing
from megapar.sequence.attention import CommTypes, Context
from megapar.sequence.borders import Borders
from megapar.sequence.options import SequenceOptions
from megapar.sharding.settings import Sharding
from megapar.sharding.weights import Weights

_ATTRIBUTE = "_megapar_share"
_RECORDER = "_megapar_recorder"


def deferring(
    module: nn.Module, seed: int, recorder: Recorder | None = None
) -> AbstractContextManager[None]:
    """Leave the weights that are made in this context for a `ModelShare` of `module` to fill.

    The record stays with the module, so that a second try after a refusal still finds it.
    """
    return vars(module).setdefault(_RECORDER, recorder or Recorder(seed)).recording()


def following(module: nn.Module) -> AbstractContextManager[None]:
    """Around the user's code that may read or change the weights that `module` has deferred."""
    recorder: Recorder | None = vars(module).get(_RECORDER)
    return recorder.following() if recorder else nullcontext()


def take_recorder(module: nn.Module) -> Recorder | None:
    return vars(module).pop(_RECORDER, None)


@dataclass(frozen=True)
class Cuts:
    """How to divide a model, beyond the sizes of the layout. None leaves it to the model."""

    tp_plan: Mapping[str, str] | None = None
    pipeline: PipelineOptions = field(default_factory=PipelineOptions)
    sharding: Sharding = field(default_factory=Sharding, compare=False)
    recompute: Recompute = field(default_factory=Recompute, compare=False)
    comm_types: CommTypes = field(default_factory=CommTypes)
    sequence: SequenceOptions = field(default_factory=SequenceOptions)


class ModelShare:
    """All ranks must make it, and call its methods, together.

    Which stages use the weights outside the blocks is known only once a batch has been traced.
    Until `settle`, every stage holds them, which is correct but wasteful.
    """

    def __init__(self, module: nn.Module, groups: Groups, cuts: Cuts) -> None:
        self.module, self.groups, self.cuts = module, groups, cuts
        self.table = Table(module, groups.pp.size)
        self._check_model()
        self.tensor_parallel: TensorParallel | None = None
        self.pipeline: Pipeline | None = None
        self.experts = ExpertParallel(module, self.table, groups)
        with groups.checking():
            self._plan()
        encoding = self.pipeline.chain.encoding if self.pipeline else 0
        self.context = Context.of(
            module, groups, cuts.comm_types, lambda: self._blocks()[encoding:]
        )
        path = self.pipeline.path if self.pipeline else cuts.pipeline.blocks
        self.borders = Borders.of(
            module, path, self.table, groups, cuts.sequence, self.tensor_parallel, self.context
        )
        if self.borders and self.pipeline and groups.encoder_stages and not encoding:
            self.borders.keep_to_grid(self.pipeline)

        # Nothing is refused from here on, so a refused model is still whole.
        self.is_settled = self.pipeline is None
        self.last_rank = self.pipeline.last_rank if self.pipeline else 0  # It computes the loss.
        self._outside_blocks = set(self.table)
        if self.tensor_parallel:
            self.tensor_parallel.apply()
        self.experts.apply()
        if self.pipeline:
            self._assign_blocks(self.pipeline)
            self.pipeline.cut()
        if self.borders:
            self.borders.apply()
        self.weights = Weights(module, self.table, groups, cuts.sharding, self._chunk_of)
        is_cut = self.tensor_parallel or self.pipeline or any(r.cuts for r in self.table)
        self.is_divided = bool(is_cut or self.borders or self.weights.are_sharded)
        if self.is_divided:
            vars(module)[_ATTRIBUTE] = self
            _keep_to_the_layers(module)
            self._tie()
        self._distribute(take_recorder(module))

    @classmethod
    def of(cls, module: nn.Module, groups: Groups, cuts: Cuts) -> "ModelShare":
        """Cut `module`, or return the share that an earlier trainer made of it."""
        share: ModelShare | None = vars(module).get(_ATTRIBUTE)
        if share is None:
            return cls(module, groups, cuts)
        is_alike = share.cuts == cuts and share.cuts.sharding.divides_like(cuts.sharding)
        if share.groups is not groups or not is_alike:
            raise ConfigError(
                f"This {type(module).__name__} was already divided for another layout or plan "
                f"({share.groups.topology}). Make a new model, and give it the weights through "
                "ckpt_path= or strategy.full_state_dict()."
            )
        if list(Table(module, 1).named) != list(share.table.named):
            raise ConfigError(
                f"This {type(module).__name__} gained or lost weights after it was divided among "
                "ranks. Build it once (let configure_model return early the second time)."
            )
        take_recorder(module)
        share.cuts = cuts  # Equal, but for what does not bear on the division.
        if share.weights.are_sharded:
            share.weights.tune(cuts.sharding)
        else:
            share.weights = Weights(module, share.table, groups, cuts.sharding, share._chunk_of)
        return share

    @staticmethod
    def find(module: nn.Module) -> "ModelShare | None":
        """Return the share that `module` was cut down to, or None if it is whole."""
        return vars(module).get(_ATTRIBUTE)

    def make_executor(self) -> Executor:
        worker = Worker(self.module, self.pipeline, self.groups.device, self.forwarding)
        return Executor(worker, self.groups, self.cuts.pipeline)

    @contextmanager
    def forwarding(self, chunk: int, microbatch: int) -> Iterator[None]:
        """Around each forward pass, in training, evaluation and probes alike."""
        splitting = self.context.forwarding() if self.context else nullcontext()
        counting = self.borders.forwarding() if self.borders else nullcontext()
        with self.weights.forwarding(chunk, microbatch), splitting, counting:
            yield

    def splitting(self, kind: str) -> AbstractContextManager[None]:
        """Around the passes of a `kind` of step, once the probe has found how to split them."""
        return self.borders.batch(kind) if self.borders else nullcontext()

    def last_chunk_of(self, record: Placement) -> int | None:
        """The chunk whose backward passes alone make the gradient here, or None if several may."""
        if self.pipeline is None or len(self.pipeline.chunks) == 1:
            return 0
        chunks = {self._chunk_of(name) for name in record.names}
        return chunks.pop() if len(chunks) == 1 else None

    def recomputing(self) -> AbstractContextManager[None]:
        """Have the blocks recompute what `cuts` says. Enter it after any other change of layers."""
        if not self.cuts.recompute.recompute_granularity:
            return nullcontext()
        blocks = self._blocks()
        chunks = self.pipeline.chunks if self.pipeline else [range(len(blocks))]
        own = [[blocks[index] for index in chunk] for chunk in chunks]
        self.weights.recompute_together(run for c in own for run in self.cuts.recompute.runs(c))
        return recomputing(own, self.cuts.recompute, among=blocks)

    def holds(self, record: Placement) -> bool:
        return self.groups.pp.index in record.stages

    def is_original(self, record: Placement) -> bool:
        return record.is_original(self.groups.pp.index, self.groups.coordinates)

    def pieces_to_save(self, record: Placement, in_turns: bool = True) -> list[Piece]:
        """Return views of the weight such that all ranks' together have each element once."""
        if (bucket := self.weights.bucket_of.get(record)) and bucket.may_hide:
            writes = self.is_original(record) and bucket.tiers.copies.index == 0
            return bucket.pieces(record, only_owned=True) if writes else []
        # Replicas take turns at weights. Buffers may differ between them: as in DDP, 0's count.
        takes_turns = in_turns and self.has_true_copy(record)
        replicas = self.groups.replicas(record.is_expert)
        writer = record.index % replicas.size if takes_turns else 0
        writes = self.is_original(record) and replicas.index == writer
        return record.pieces() if writes else []

    def has_true_copy(self, record: Placement) -> bool:
        """Not of a buffer, whose copies may differ, nor of a weight that is cut or on its way."""
        bucket = self.weights.bucket_of.get(record)
        may_differ = self.table.of(record.tensor) is None or self.weights.sharding.diverges
        return not may_differ and not (bucket and bucket.may_hide)

    def pieces_to_load(self, record: Placement) -> list[Piece]:
        """Return views of all that this rank keeps of the weight."""
        if (bucket := self.weights.bucket_of.get(record)) and bucket.may_hide:
            return bucket.pieces(record, only_owned=False)
        keeps = self.holds(record) or record.everywhere
        return record.pieces() if keeps else []

    def settle(self, needs: list[set[int]]) -> None:
        """Keep each weight outside the blocks on the stages that need it; `needs` is by stage."""
        for record in self.table:
            if record not in self._outside_blocks:
                continue
            stages = tuple(stage for stage, needed in enumerate(needs) if record.index in needed)
            if isinstance(record.tensor, nn.Parameter):
                # One that nothing used stays everywhere: another batch may take another branch.
                record.stages = stages or record.stages
                if not self.holds(record):
                    self._give_up(record)
            else:
                # Every stage keeps a buffer, but one stage's values are saved. Only the last
                # runs the whole step, so only there is a counter sure to be right.
                record.stages = stages[:1] or (self.last_rank,)
                record.everywhere = True
        self.is_settled = True

    def move_to(self, device: torch.device) -> None:
        for record in self.table:
            if not self.holds(record) and not record.everywhere:
                tensor = record.tensor  # `to` would expand a ghost.
                tensor.data = standins.ghost(tensor.shape, tensor.dtype, device)
        self.weights.move_to(device)
        self.module.to(device)

    def agree_on_buffers(self) -> None:
        """Give all replicas the buffers of the first, which are those that a checkpoint holds."""
        for record in self.table:
            replicas, tensor = self.groups.replicas(record.is_expert), record.tensor
            if replicas.size > 1 and not isinstance(tensor, nn.Parameter) and self.holds(record):
                tensor.data.copy_(replicas.broadcast(tensor.data.contiguous()))

    def full_state_dict(self) -> dict[str, Tensor]:
        pieces = {record: self.pieces_to_save(record) for record in self.table}
        wholes = assemble(pieces, self.groups.host_world)
        weights = {name: wholes[record] for name, record in self.table.named.items() if wholes}
        extra = self.extra_state()
        return weights | extra if self.groups.rank == 0 else {}

    def extra_state(self) -> dict[str, Any]:
        """Return what the modules' `get_extra_state` gives, by its names in a state dict."""
        return extra_state.gather(self.module, self.table, self.groups, self.last_rank)

    def _plan(self) -> None:
        """Work out the cuts, or refuse them. This changes nothing, and does not communicate."""
        module, groups, cuts = self.module, self.groups, self.cuts
        if groups.pp.size > 1:
            self.pipeline = self._make_pipeline()
        elif cuts.pipeline.blocks is not None:
            find_blocks(module, cuts.pipeline.blocks)
        if groups.topology.tensor_model_parallel_size > 1:
            unused = self.pipeline.is_in_other_grid if self.pipeline else None
            self.tensor_parallel = TensorParallel(
                module, self.table, cuts.tp_plan, groups.tp, unused
            )
        elif cuts.tp_plan is not None:  # Checked all the same, so that a laptop finds the typo.
            resolve(module, cuts.tp_plan)
        if self.pipeline:
            self.experts.check(self.pipeline.blocks, self.pipeline.is_in_other_grid)
        else:
            self.experts.check()
        if cuts.recompute.recompute_granularity:
            cuts.recompute.check(self._blocks())

    def _make_pipeline(self) -> Pipeline:
        return Pipeline(self.module, self.cuts.pipeline, self.groups.pp, self.groups.device)

    def _blocks(self) -> list[nn.Module]:
        if self.pipeline:
            return self.pipeline.blocks
        return find_blocks(self.module, self.cuts.pipeline.blocks)[1]

    def _tie(self) -> None:
        """The model, and each part of it that has blocks with borders."""
        bordered = set(self._blocks() if self.pipeline or self.borders else ())
        for part in self.module.modules():
            if part is self.module or not bordered.isdisjoint(part.modules()):
                ties.tie(part, self.groups.world)

    def _check_model(self) -> None:
        outline = {" = ".join(record.names): _outline(record) for record in self.table}
        if found := self.groups.host_world.disagreement("weights", outline):
            raise ConfigError(
                f"{found} They have built different models. Build the same whole model on every "
                "rank; the strategy divides it."
            )
        if empty := next((record.name for record in self.table if record.tensor.is_meta), None):
            raise ConfigError(
                f"{empty!r} is on the meta device, so it has no values to start from. Build the "
                "model in configure_model, with no device context, and pass lazy_init=True."
            )

    def _assign_blocks(self, pipeline: Pipeline) -> None:
        for record in self.table:
            found = [pipeline.chain.index_of(name) for name in record.names]
            blocks = [index for index in found if index is not None]
            # One that also has a name outside the blocks is left to the trace.
            if blocks == found:
                record.stages = tuple(sorted(set(map(pipeline.rank_of, blocks))))
                self._outside_blocks.remove(record)

    def _chunk_of(self, path: str) -> int | None:
        """Return the chunk that runs the module at `path`, if it is in a block of this rank."""
        if self.pipeline is None:
            return 0
        index = self.pipeline.chain.index_of(path)
        return next((i for i, blocks in enumerate(self.pipeline.chunks) if index in blocks), None)

    def _distribute(self, recorder: Recorder | None) -> None:
        """Give each tensor its local value, holding one whole tensor at a time."""
        device, made = self.groups.device, []
        if recorder:
            recorder.finish({record.name: record.tensor for record in self.table.parameters()})
            # By any rank, as when rank 0 alone has loaded or printed it.
            flags = torch.tensor([not recorder.defers(r.tensor) for r in self.table], device="cpu")
            made = self.groups.host_world.all_reduce(flags.byte(), ReduceOp.MAX).tolist()
        for number, record in enumerate(self.table):
            tensor = record.tensor
            if recorder and not made[number]:
                value = recorder.value_of(tensor) if self.holds(record) else None
            else:  # As in DDP, rank 0's values win, so ranks need not be seeded alike.
                tensor = recorder.value_of(tensor) if recorder else tensor
                value = self.groups.world.broadcast(tensor.detach().to(device).contiguous())
            if value is None or not self.holds(record):
                self._give_up(record)
            else:
                self._keep(record, value)

    def _keep(self, record: Placement, value: Tensor) -> None:
        value = record.take(value)
        if bucket := self.weights.bucket_of.get(record):
            bucket.fill(record, value)
        else:
            record.tensor.data = value.to(self.groups.device)
        if record.cuts or bucket:
            self._forbid_state_dict(record)

    def _give_up(self, record: Placement) -> None:
        tensor = record.tensor
        tensor.data = standins.ghost(record.local_shape, tensor.dtype, self.groups.device)
        self._forbid_state_dict(record)
        for name, owner in zip(record.names, record.owners, strict=True):
            if name.endswith(".weight"):
                standins.skip_work(owner)

    def _forbid_state_dict(self, record: Placement) -> None:
        for owner in (self.module, *record.owners):
            if _refuse_state_dict not in owner._state_dict_pre_hooks.values():
                owner.register_state_dict_pre_hook(_refuse_state_dict)


def _outline(record: Placement) -> str:
    tensor = record.tensor
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    return f"{list(record.shape)} {tensor.dtype}{' (frozen)' * is_frozen}"


def _keep_to_the_layers(model: nn.Module) -> None:
    """Turn off torch's evaluation fast path, which reads weights without calling their layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def _refuse_state_dict(*_: Any) -> None:
    raise ConfigError(
        "state_dict() would return only this rank's share of a model that is divided among ranks. "
        "Call trainer.strategy.full_state_dict(), or that of megapar.Parallel, on every rank; rank "
        "0 gets the whole weights."
    )
