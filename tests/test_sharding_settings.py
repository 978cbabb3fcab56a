"""Each field of `ddp=`, `fsdp=` and `layerzero=` changes what ranks hold and send."""

import functools
import math
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import lightning as L
import pytest
import torch
from torch import nn

from megapar.sharding.units import Unit
from megapar.sharding.window import Window
from tests.support import models, traffic
from tests.support.models import Block, Lit, Net
from tests.support.modes import MODES, OVERLAPS, ddp, fsdp, layerzero
from tests.support.training import History, Layout, batches_of, each, fit, reference, refusal

FOUR, GLOBAL_BATCH, MICROBATCHES = Layout(dp=4), 8, 2
ROWS = models.samples(2 * GLOBAL_BATCH)
OPTIONS = {"loss_weight": models.counted_labels, "micro_batch_size": 1}


def adamw(module):
    return torch.optim.AdamW(module.parameters(), lr=1e-3, eps=1e-4)


def build(**options):
    torch.manual_seed(0)
    return Lit(Net(**options), adamw)


def padded(parameters, shards):
    aligned = sum(math.ceil(p.numel() / 64) * 64 for p in parameters)
    return math.ceil(aligned / (64 * shards)) * 64 * shards


UNIT = padded(Block().parameters(), 4)
ROOT = padded([p for name, p in Net().named_parameters() if "blocks" not in name], 4)
ALL = padded(Net().parameters(), 4)

SETTINGS = {
    "default": {},
    "no_shard": ddp(),
    "pytorch": MODES["pytorch"],
    "no gloo": {"use_gloo_process_groups": False},
    "optim": fsdp("optim", bucket_size=None),
    "optim_grads": fsdp("optim_grads", bucket_size=2 * UNIT),
    "full": fsdp(bucket_size=2 * UNIT),
    "small": {"fsdp": "megatron"},
    "prefetched": fsdp(bucket_size=2 * UNIT, **OVERLAPS),
    "instances": {"num_distributed_optimizer_instances": 2},
    "full instances": fsdp(num_distributed_optimizer_instances=2, average_in_collective=True),
    "buckets": ddp(bucket_size=2000, overlap_grad_reduce=True),
    "padded": ddp(use_distributed_optimizer=True, pad_buckets_for_high_nccl_busbw=True),
    "overlapped": ddp(use_distributed_optimizer=True, **OVERLAPS),
    "aligned": ddp(use_distributed_optimizer=True, align_param_gather=True, **OVERLAPS),
    "layerzero": layerzero(zero3_size=2, transformer_layers=["tests.support.models.Block"]),
    "no prefetch": layerzero(
        zero3_size=2,
        forward_prefetch=False,
        backward_prefetch="BACKWARD_POST",
        limit_all_gathers=False,
    ),
    "no wait": layerzero(zero3_size=2, backward_reduce_scatter="BACKWARD_POST"),
    "ignored": layerzero(zero3_size=4, transformer_layers=[Block], ignored_modules=["blocks.1"]),
}


class Run(NamedTuple):
    history: History
    step: list
    most_gathered: int  # Blocks with weights, as one of them runs forward.
    most_at_reduction: int

    @property
    def calls(self):
        return [call for call in self.step if call != "embed"]


class Observer(L.Callback):
    """Notes the last step's collectives, with "embed" where its backward passes end."""

    def __init__(self, blocks):
        self.blocks, self.calls, self.step = blocks, [], []
        self.most_gathered = self.most_at_reduction = 0

    def gathered(self):
        return sum(block.q.weight.stride() != (0, 0) for block in self.blocks)

    def append(self, call):
        self.calls.append(call)
        if call.kind == "scatter":
            self.most_at_reduction = max(self.most_at_reduction, self.gathered())

    def on_train_start(self, trainer, module):
        def count(*_):
            self.most_gathered = max(self.most_gathered, self.gathered())

        def mark(_module, _args, output):
            if output.requires_grad:
                output.register_hook(lambda _: self.calls.append("embed"))

        module.net.embed.register_forward_hook(mark)
        for block in module.net.blocks:
            block.up.register_forward_pre_hook(count)

    def on_train_batch_start(self, *_):
        self.calls.clear()

    def on_train_batch_end(self, *_):
        self.step = list(self.calls)


def train(layout, name, folder):
    """Train two steps, with a checkpoint after the first."""
    saver = L.pytorch.callbacks.ModelCheckpoint(
        folder, name + "{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False
    )
    model, loader, saves = build(), layout.loader(ROWS, GLOBAL_BATCH), name in RESUMED
    with traffic.watched(Observer(model.net.blocks)) as observer:
        history = fit(
            *(layout, model, loader, OPTIONS | SETTINGS[name]),
            callbacks=[observer, *[saver] * saves],
            enable_checkpointing=saves,
        )
    return Run(history, observer.step, observer.most_gathered, observer.most_at_reduction)


# Nothing stored depends on the mode, so a ring shows that each writes and reads the same thing.
RESUMED = ["pytorch", "full", "optim_grads", "layerzero", "overlapped", "full instances", "default"]


def train_and_resume(layout, folder):
    results = {name: train(layout, name, folder) for name in SETTINGS}
    loader, resumed = layout.loader(ROWS, GLOBAL_BATCH), {}
    for source, name in zip(RESUMED, RESUMED[1:] + RESUMED[:1], strict=True):
        path = Path(folder, f"{source}1.ckpt")
        resumed[name] = fit(layout, build(), loader, OPTIONS | SETTINGS[name], ckpt_path=path)
    options = OPTIONS | layerzero(zero3_size=2, ckpt_load_path=Path(folder, "overlapped1.ckpt"))
    resumed["ckpt_load_path"] = fit(layout, build(), loader, options)
    return results, resumed


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return FOUR.launch(train_and_resume, tmp_path_factory.mktemp("modes"))[0]


@pytest.fixture(scope="module")
def runs(job):
    return job[0]


@functools.cache
def expected():
    return reference(build(), batches_of(ROWS, GLOBAL_BATCH))


@pytest.mark.parametrize("name", SETTINGS)
def test_equals_one_process(runs, name):
    runs[name].history.assert_equals(expected())


@pytest.mark.parametrize("name", [*RESUMED, "ckpt_load_path"])
def test_resumes_from_another_mode(job, name):
    job[1][name].assert_equals(expected().since(1))


GATHERS = 2 * MICROBATCHES * (models.LAYERS - 1) + 1  # The block at which a pass turns stays.
BLOCKS = models.LAYERS * UNIT
ELEMENTS_SENT = {
    "no_shard": 2 * 3 / 4 * padded(Net().parameters(), 1),
    "default": 2 * 3 / 4 * ALL,
    "optim": 2 * 3 / 4 * ALL,
    "instances": (2 * 1 / 2 + 1 / 2) * padded(Net().parameters(), 2),
    "optim_grads": 3 / 4 * (2 * ROOT + (MICROBATCHES + 1) * BLOCKS),
    "full": 3 / 4 * (2 * ROOT + MICROBATCHES * BLOCKS + GATHERS * UNIT),
    "small": 3 / 4 * 2 * (ROOT + BLOCKS),
    "prefetched": 3 / 4 * (2 * ROOT + MICROBATCHES * BLOCKS + GATHERS * UNIT),
    "layerzero": 3 / 4 * (2 * ROOT + BLOCKS) + BLOCKS / 4 + GATHERS * UNIT / 2,
}


@pytest.mark.parametrize("name", ELEMENTS_SENT)
def test_sends_what_the_formula_says(runs, name):
    assert sum(call.sent_nbytes for call in runs[name].calls) == 4 * ELEMENTS_SENT[name]


@pytest.mark.parametrize(
    ("name", "most"), [("default", 4), ("full", 1), ("no prefetch", 1), ("ignored", 2)]
)
def test_blocks_have_weights_only_while_they_run(runs, name, most):
    assert runs[name].most_gathered == most


def test_buckets_have_the_size_and_padding_asked_for(runs):
    sizes = [call.elements for call in runs["buckets"].calls]
    assert len(sizes) == 5 and all(2000 <= size < 4000 for size in sizes[:-1])
    assert {call.elements for call in runs["padded"].calls} == {1 << 16}


@pytest.mark.parametrize(("name", "early"), [("buckets", 4), ("layerzero", 5), ("default", 0)])
def test_reductions_start_during_the_last_backward_pass(runs, name, early):
    step = runs[name].step
    first, last = (i for i, call in enumerate(step) if call == "embed")
    reductions = [i for i, call in enumerate(step) if call != "embed" and call.kind != "gather"]
    assert min(reductions) > first and sum(i < last for i in reductions) == early


@pytest.mark.parametrize(("name", "late"), [("overlapped", True), ("aligned", False)])
def test_updated_weights_are_gathered_beside_the_next_forward_pass(runs, name, late):
    step = runs[name].step
    places = [i for i, c in enumerate(step) if c != "embed" and c[:2] == ("gather", UNIT)]
    assert len(places) == models.LAYERS and all(step[i].is_asynchronous for i in places)
    assert all((i < step.index("embed")) == late for i in places)


@pytest.mark.parametrize(
    ("name", "ahead"), [("full", 0), ("prefetched", 1), ("layerzero", 1), ("no prefetch", 0)]
)
def test_gathers_run_ahead_if_asked(runs, name, ahead):
    gathers = [call for call in runs[name].calls if call[:2] == ("gather", UNIT)]
    assert {call.is_asynchronous for call in gathers} == {bool(ahead)}


def test_a_reduction_waits_for_gathers_unless_told_not_to(runs):
    assert (runs["layerzero"].most_at_reduction, runs["no wait"].most_at_reduction) == (2, 1)


@pytest.mark.parametrize(("limits", "waits"), [(True, 4), (False, 0)])
def test_the_host_runs_at_most_three_units_ahead_of_a_gpu(limits, waits):
    window = Window(torch.device("cuda"), limits)
    with mock.patch.object(torch, "Event") as event:
        for index in range(7):
            window.move([Unit(index, "", nn.Identity(), 0, [])])
    assert event.return_value.synchronize.call_count == waits


def test_the_mean_is_taken_in_the_collective(runs):
    reductions = [call for call in runs["full instances"].calls if call.kind != "gather"]
    assert all(call.averages and call.ranks == 2 for call in reductions)
    assert not any(call.averages for call in runs["full"].calls)


class Scaled(Block):
    """Takes an fp32 tensor from outside, and has a buffer."""

    def __init__(self, *args):
        super().__init__(*args)
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x):
        return super().forward(x * self.gain)


class Watched(Lit):
    def loss(self, batch):
        self.seen = {"output": self.net(batch["tokens"]).dtype}
        self.seen |= {"buffer": self.net.blocks[0].gain.dtype, "weight": self.net.head.weight.dtype}
        return super().loss(batch)

    def flatten(self, module):
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.fill_(0.25)


def in_dtypes(layout, name):
    class Widens(Net):
        def prologue(self, tokens):
            return super().prologue(tokens).float()

    def run(options, net=Net, **arguments):
        torch.manual_seed(0)
        with torch.device(arguments.pop("device", "cpu")):
            model = Watched(net(block=Scaled, layers=2), adamw)
        with traffic.watched([]) as calls:
            history = fit(layout, model, layout.loader(ROWS[:4], 4), OPTIONS | options, **arguments)
        wires = {call.kind: call.dtype for call in calls}
        return model.seen | wires | {"history": history}

    bf16 = {"param_dtype": "bf16", "reduce_dtype": "bf16"}
    return {
        "narrow wire": lambda: run(fsdp(), precision="bf16-true"),
        "wide wire": lambda: run(fsdp(grad_reduce_in_fp32=True), precision="bf16-true"),
        "held": lambda: run({"fsdp": "megatron"}, precision="bf16-true"),
        "cast": lambda: run(layerzero(**bf16, buffer_dtype="bf16"), Widens),
        "ignored": lambda: run(layerzero(**bf16, ignored_modules=["head", "blocks.0.up"])),
        "no output cast": lambda: run(layerzero(**bf16, autocast_output=False)),
        "no input cast": lambda: refusal(
            run, layerzero(**bf16, autocast_input=False), Widens, kind=RuntimeError
        ),
        "rounded": lambda: run(layerzero(reduce_dtype="bf16") | {"micro_batch_size": 2}),
        "exact": lambda: run(layerzero() | {"micro_batch_size": 2}),
        "initialised": lambda: run(layerzero(param_init_fn="flatten"), device="meta"),
        "contradiction": lambda: refusal(run, layerzero(param_dtype="fp16"), precision="bf16-true"),
        "no such class": lambda: refusal(run, layerzero(transformer_layers=["os.Scald"])),
    }[name]()


@pytest.fixture(scope="module")
def dtypes():
    names = ["narrow wire", "wide wire", "cast", "ignored", "no output cast", "no input cast"]
    names += ["held", "rounded", "exact", "initialised", "contradiction", "no such class"]
    return {name: ranks[0] for name, ranks in each(Layout(dp=2), in_dtypes, names).items()}


def test_gradients_travel_in_fp32_if_asked(dtypes):
    narrow, wide = dtypes["narrow wire"], dtypes["wide wire"]
    assert (narrow["scatter"], wide["scatter"]) == (torch.bfloat16, torch.float32)
    assert narrow["history"].norms == pytest.approx(wide["history"].norms, rel=1e-2)


def test_units_that_are_held_through_a_batch_add_up_their_gradients_in_fp32(dtypes):
    held, freed = (dtypes[name]["history"].gradients for name in ("held", "wide wire"))
    torch.testing.assert_close(held, freed, atol=1e-7, rtol=1e-5)


def test_layerzero_casts_what_its_keys_say(dtypes):
    bf16, fp32, cast = torch.bfloat16, torch.float32, dtypes["cast"]
    assert [cast[key] for key in ("weight", "gather", "buffer")] == [bf16] * 3
    assert [cast[key] for key in ("scatter", "output")] == [fp32] * 2
    assert cast["history"].norms == pytest.approx(dtypes["exact"]["history"].norms, rel=3e-2)
    assert (dtypes["ignored"]["weight"], dtypes["ignored"]["buffer"]) == (fp32, fp32)
    assert dtypes["no output cast"]["output"] == bf16
    assert "dtype" in dtypes["no input cast"]


def test_reduce_dtype_rounds_each_microbatch_s_gradient(dtypes):
    torch.manual_seed(0)
    model, total = Lit(Net(block=Scaled, layers=2)), 0
    for rows in batches_of(ROWS[:4], 2):
        share = models.counted_labels(rows) / models.counted_labels(batches_of(ROWS, 4)[0])
        [gradient] = torch.autograd.grad(model.loss(rows) * share, model.net.blocks[0].up.weight)
        total += gradient.bfloat16().float()
    for name, is_rounded in (("rounded", True), ("exact", False)):
        found = dtypes[name]["history"].gradients[0]["net.blocks.0.up.weight"]
        assert ((found == total).float().mean() > 0.9) == is_rounded


def test_param_init_fn_gives_meta_weights_their_values(dtypes):
    for name, weight in dtypes["initialised"]["history"].weights.items():
        assert (weight - 0.25).abs().max() < 2e-3, name


def test_layerzero_refuses_what_does_not_fit_the_run(dtypes):
    assert "one of ['bf16', None]" in dtypes["contradiction"]
    assert "'Scaled'" in dtypes["no such class"]
