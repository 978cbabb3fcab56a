"""Checks on the first batch, before anything is trained, that dividing the work changes nothing.

They are forward passes through the user's own step. They leave no trace on the model, and all
ranks reach the same verdict.
"""

import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megapar import batches, effects, rng
from megapar.errors import ConfigError, first_step_complaint
from megapar.model import ModelShare
from megapar.nn.parallelize import TensorParallel
from megapar.pipeline.executor import Executor, Step
from megapar.pipeline.stage import Pipeline
from megapar.pipeline.trace import Trace
from megapar.sequence.borders import Borders
from megapar.sequence.proof import Proof
from megapar.sequence.watch import Watch
from megapar.trees import map_leaves, tensors_in


class Probe:
    """All ranks must make each call."""

    def __init__(self, share: ModelShare, executor: Executor, step: Step) -> None:
        self._share, self._executor, self._step = share, executor, step
        self._groups = share.groups
        self._steady = _NoDropout()

    def check_plan(self, parallel: TensorParallel, microbatch: Any) -> None:
        """Refuse a tp_plan unless each region gives the same result split as it does whole."""
        try:
            parallel.heads.divide([])
            expected, error = self._region_results(parallel, microbatch, whole=True)
            self._raise_together(error)
            self._groups.refuse_together(self._compare_ranks(expected))
            complaints = []
            for choice in parallel.heads.choices(self._groups.host_world.any):
                parallel.heads.divide(choice)
                found, error = self._region_results(parallel, microbatch, whole=False)
                complaint = self._groups.first_complaint(self._difference(expected, found, error))
                if complaint is None:
                    parallel.heads.proven = choice
                    return
                complaints.append(complaint)
        finally:
            parallel.region.whole, parallel.region.exits = False, None
        raise ConfigError(
            f"Under this tp_plan the model {complaints[-1]}. Between a colwise and a rowwise layer "
            "each rank has only its share of the heads or features. Reshape with -1 and the head "
            "size, use 'qkv_colwise' or 'packed_colwise' for fused projections, and use "
            "'colwise_gather_output' with 'rowwise_split_input' where all features are needed."
        )

    def check_sequence(self, borders: Borders, kind: str, microbatch: Any) -> None:
        """Refuse to split the sequence unless each block gives the same result split as whole."""

        def attempt(watch: Watch, differentiates: bool) -> Exception | None:
            def watched(microbatch: Any) -> Any:
                watch.begin()
                with watch:
                    result = self._step(microbatch)
                watch.finish(result)
                return result

            if not differentiates:
                return self._forward(microbatch, 0, watched)[1]
            with self._sandbox():
                return self._executor.attempt(watched, microbatch, 0)[1]

        proof = Proof(borders, self._groups, attempt, self._steady)
        way = proof.find(trains=kind == "train")
        if earlier := borders.ways.get(kind):  # Its batch may have taken other branches.
            around_each = earlier.around_each or way.around_each
            way = replace(way, cuts={**earlier.cuts, **way.cuts}, around_each=around_each)
        borders.ways[kind] = way

    def trace(self, pipeline: Pipeline, microbatch: Any) -> list[set[int]]:
        """Return the records that each stage needs, or refuse a model that cannot be cut."""
        states = self._generator_states(pipeline)
        with self._sandbox():
            trace = Trace(self._share.module, pipeline, self._share.table)

            def traced(microbatch: Any) -> Any:
                with trace:
                    return self._step(microbatch)

            _, error = self._executor.attempt(traced, microbatch, 0, trace)
            drawn = dict(self._generator_states(pipeline).items() - states.items())
        for record in sorted(trace.needed, key=lambda record: record.index):
            if not (self._share.holds(record) or record.everywhere):
                trace.complaint = trace.complaint or (
                    f"The step uses {record.name!r} on stage {self._groups.pp.index}, but it lives "
                    f"on stage {record.stages[0]}. Use each weight only through its own module "
                    f"(for a penalty on all, use the optimizer's weight_decay), {pipeline.way_out}"
                )
        self._groups.refuse_together(trace.complaint)
        self._raise_together(error)
        self._groups.refuse_together(self._compare_generators(pipeline, drawn))
        self._warn_together(trace.warning)
        # Replicas must agree, though their batches may take different branches.
        mine = (self._groups.pp.index, {record.index for record in trace.needed})
        needs: list[set[int]] = [set() for _ in range(self._groups.pp.size)]
        for index, needed in self._groups.host_world.all_gather_objects(mine):
            needs[index] |= needed
        return needs

    def check_microbatches(self, batch: Any, size: int, weigh: Callable[[Any], Any]) -> None:
        """Warn if the loss of two microbatches together is not the weighted mean of theirs."""
        pair = batches.split(batch, 2 * size)[0]
        halves = batches.split(pair, size)
        # All replicas or none, since a step may have collectives of its own.
        is_whole = self._groups.host_dp.any(len(halves) < 2)
        self._warn_together(None if is_whole else self._compare_halves(pair, halves, weigh))

    def _warn_together(self, complaint: str | None) -> None:
        if (complaint := self._groups.first_complaint(complaint)) and self._groups.rank == 0:
            warnings.warn(complaint, stacklevel=2)

    def _generator_states(self, pipeline: Pipeline) -> dict[str, bytes]:
        """Of the generators that are attributes of modules outside the blocks, by path."""
        return {
            f"{path}.{name}".lstrip("."): pickle.dumps(
                map_leaves(Tensor, Tensor.tolist, rng.state_of(value))
            )
            for path, module in self._share.module.named_modules()
            for name, value in vars(module).items()
            if rng.is_generator(value) and pipeline.chain.index_of(path) is None
        }

    def _compare_generators(self, pipeline: Pipeline, drawn: dict[str, bytes]) -> str | None:
        """Stages that draw noise before the blocks must all draw the same for a microbatch."""
        by_rank = self._groups.host_pp.all_gather_objects(drawn)
        early = [each for rank, each in enumerate(by_rank) if rank != pipeline.last_rank]
        for name in sorted(set().union(*early)):
            if len(pipeline.own) > 1 or len({each.get(name) for each in by_rank}) > 1:
                return (
                    f"The step draws from the random generator {name!r}, but every stage runs the "
                    "lines before the blocks, and each would get other numbers. Draw from the "
                    "global generator of torch, NumPy or Python, which all stages seed alike, "
                    f"{pipeline.way_out}"
                )
        return None

    def _compare_halves(
        self, pair: Any, halves: list[Any], weigh: Callable[[Any], Any]
    ) -> str | None:
        # Errors are left for the real step to raise.
        runs = [self._forward(pair, 0), self._forward(pair, 1)]
        runs += [self._forward(half, 0) for half in halves]
        if any(result is None for result, _ in runs):
            return None
        whole, again, *parts = [result.loss for result, _ in runs]
        weights = [float(weigh(half)) for half in halves]
        if not sum(weights) or not self._close(whole, again):  # The step draws noise of its own.
            return None
        mean = sum(w * part for w, part in zip(weights, parts, strict=True) if w) / sum(weights)
        if self._close(whole, mean):
            return None
        return (
            f"Cutting a batch into microbatches changes its loss, from {whole:.6g} to {mean:.6g}. "
            "If the loss is a mean over tokens, pass loss_weight=lambda batch: <their number>. A "
            "summed or contrastive loss, or BatchNorm, sees one microbatch at a time: raise "
            "micro_batch_size."
        )

    @contextmanager
    def _sandbox(self) -> Iterator[None]:
        with effects.undone(self._share.module), rng.preserved(self._groups.device):
            yield

    def _forward(
        self, microbatch: Any, seed: int, step: Step | None = None
    ) -> tuple[Any, Exception | None]:
        """Return the step's result on the last stage, computed without dropout."""

        def steady(microbatch: Any) -> Any:
            with self._steady:
                return (step or self._step)(microbatch)

        with self._sandbox(), torch.no_grad():
            if self._share.tensor_parallel:
                for module in self._share.tensor_parallel.owners:
                    module.training = False  # For attention kernels with dropout of their own.
            result, error = self._executor.attempt(steady, microbatch, seed)
        return result, error

    def _region_results(
        self, parallel: TensorParallel, microbatch: Any, whole: bool
    ) -> tuple[list[Tensor], Exception | None]:
        results: list[Tensor] = []
        parallel.region.whole, parallel.region.exits = whole, results
        result, error = self._forward(microbatch, 0)
        return results + [x for x in tensors_in(result) if x.is_floating_point()], error

    def _compare_ranks(self, results: list[Tensor]) -> str | None:
        """With whole activations, only a split weight that is read directly can set ranks apart."""
        tp, device = self._groups.tp, self._groups.device
        ours = [x.to(device).contiguous() for x in results]
        firsts = [tp.broadcast(x.clone()) for x in ours]
        if all(map(self._close, firsts, ours)):
            return None
        return (
            "Under this tp_plan the step's result differs between tensor-parallel ranks: it reads "
            "a split weight directly, as in F.linear(x, embedding.weight), and gets only a share. "
            "Use the weight through a layer (tie an nn.Linear to it), or leave it out of tp_plan."
        )

    def _raise_together(self, error: Exception | None) -> None:
        self._groups.refuse_together(first_step_complaint(error, self._groups.rank), error)

    def _difference(
        self, expected: list[Tensor], found: list[Tensor], error: Exception | None
    ) -> str | None:
        if error is not None:
            return f"fails with {error!r}"
        # There are fewer results if an earlier stage failed, and that stage complains.
        if all(self._close(a, b) for a, b in zip(expected, found, strict=False)):
            return None
        return "computes other values than it does whole"

    def _close(self, expected: Tensor, found: Any) -> bool:
        """Whether two results are equal but for rounding, which is coarser on tensor cores."""
        if expected.shape != found.shape:
            return False
        exact = expected.is_cpu or torch.get_float32_matmul_precision() == "highest"
        tolerance = 2e-2 if self._steady.saw_16_bits else 2e-5 if exact else 2e-3
        expected, found = expected.double().nan_to_num(), found.double().nan_to_num()
        return bool((expected - found).norm() <= tolerance * expected.norm())


class _NoDropout(TorchFunctionMode):
    """Turns dropout off and nothing else, unlike `eval`, so the step takes its usual path."""

    _DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, torch.dropout)

    saw_16_bits = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._DROPOUTS:
            return args[0]
        if func is F.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs["dropout_p"] = 0.0
        elif func is F.multi_head_attention_forward:
            kwargs["training"] = False
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16):
            self.saw_16_bits = True
        return result
