"""Traces of models that sleep for known times. Sleeps only overrun, so upper bounds are loose."""

import contextlib
import gzip
import inspect
import io
import itertools
import json
import re
import time
import warnings
from collections import Counter
from unittest import mock

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import megapar
from megapar.distributed.group import Group
from megapar.tracing import clocks, taps
from megapar.tracing.analysis import Rank, analyse
from megapar.tracing.report import report
from megapar.tracing.tape import BATCH, STEP, Kind, Label, Spans, Tape
from tests.support import models
from tests.support.modes import fsdp
from tests.support.training import Layout, batches_of, fit, reference, refusal

PASS_S, LAG_S = 0.02, 0.06
WINDOW = range(1, 4)


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        time.sleep(seconds)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        time.sleep(ctx.seconds)
        return grad, None


class Sleeper(nn.Linear):
    seconds = 0.0

    def forward(self, x):
        return Sleep.apply(super().forward(x), self.seconds)


class Sleepers(L.LightningModule):
    """Two blocks, which sleep from the second step on: the first has the probes."""

    def __init__(self, seconds):
        super().__init__()
        self.blocks, self.seconds = nn.ModuleList(Sleeper(4, 4) for _ in range(2)), seconds

    def on_train_batch_end(self, *_):
        Sleeper.seconds = self.seconds

    def training_step(self, x, _):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def printed_by(function, *args, **kwargs):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*args, **kwargs)
    return output.getvalue()


def table_of(text):
    """Return each rank's milliseconds by kind."""
    kinds = re.search(r"^  ms +(.*)", text, re.MULTILINE)[1].split()
    rows = re.findall(r"^  rank \d+(?: \(.*\))? +(.*)", text, re.MULTILINE)
    return [dict(zip(kinds, map(float, row.split()), strict=True)) for row in rows]


def tracks_of(path):
    """Return each rank's spans, having checked that they nest, as Perfetto demands."""
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt") as file:
        events = json.load(file)["traceEvents"]
    names = {each["tid"]: each["args"]["name"] for each in events if each["ph"] == "M"}
    tracks = {name: [] for name in names.values()}
    for event in (each for each in events if each["ph"] == "X"):
        tracks[names[event["tid"]]].append(event | {"end": round(event["ts"] + event["dur"], 3)})
    for spans in tracks.values():
        ends = [float("inf")]
        for span in spans:
            while ends[-1] <= span["ts"]:
                ends.pop()
            assert span["ts"] <= span["end"] <= ends[-1]
            ends.append(span["end"])
    return tracks


def sleep_in_a_pipeline(layout, path):
    trainer = layout.trainer({"trace": path, "trace_steps": WINDOW, "micro_batch_size": 1})
    if trainer.global_rank:  # As on another host: a day ahead, and gaining 1%.
        skewed = mock.Mock(perf_counter=lambda: 1.01 * time.perf_counter() + 86400)
        mock.patch.object(clocks, "time", skewed).start()
    return printed_by(trainer.fit, Sleepers(PASS_S), layout.loader(torch.ones(8, 4), 2))


def test_a_pipeline_of_known_passes_on_two_clocks(tmp_path):
    first, second = Layout(pp=2).launch(sleep_in_a_pipeline, tmp_path / "new" / "trace.json")
    assert second == "" and "Trace of steps 1 to 3" in first and "aligned to within" in first
    # Each stage runs four passes, and waits for two of the other's.
    for row in table_of(first):
        assert 3.9 <= row["compute"] / (PASS_S * 1e3) < 10
        assert 1.5 <= row["bubble"] / (PASS_S * 1e3) < 8
    bubbles = re.search(r"Bubble of 1f1b: (.*)% measured, (.*)% simulated", first).groups()
    measured, simulated = map(float, bubbles)
    assert 25 < simulated < 45 and simulated - 10 < measured < 60

    tracks = tracks_of(tmp_path / "new" / "trace.json")
    assert list(tracks) == ["rank 0 (pp 0)", "rank 1 (pp 1)"]
    passes = [
        [each for each in spans if "pass" in each.get("args", {})] for spans in tracks.values()
    ]
    for rank, spans in enumerate(passes):
        order = ["{pass}{chunk}.{microbatch}".format(**each["args"]) for each in spans]
        assert order == megapar.Schedule("1f1b", 2, 2).order(rank) * len(WINDOW)
    # No pass may seem to begin much before the one that feeds it has ended.
    for letter, (sender, receiver) in {"F": passes, "B": passes[::-1]}.items():
        ours, theirs = ([x for x in y if x["args"]["pass"] == letter] for y in (sender, receiver))
        assert all(b["ts"] > a["end"] - PASS_S * 1e6 / 2 for a, b in zip(ours, theirs, strict=True))


def lag_on_rank_1(layout, folder):
    class Lag(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            time.sleep(LAG_S * trainer.global_rank)

    saving = ModelCheckpoint(folder, every_n_train_steps=2)
    options = {"trace": folder / "trace.json.gz", "trace_steps": range(1, 9)}
    trainer = layout.trainer(options, callbacks=[Lag(), saving], enable_checkpointing=True)
    return printed_by(trainer.fit, Sleepers(0), layout.loader(torch.ones(8, 4), 2))


def test_a_straggler_is_named_and_a_short_run_writes_what_it_has(tmp_path):
    text, _ = Layout(dp=2).launch(lag_on_rank_1, tmp_path)
    assert "Trace of steps 1 to 3" in text and "Bubble" not in text
    [(rank, lag)] = re.findall(r"Straggler: (.*) works (.*) ms .* between passes", text)
    assert rank == "rank 1 (dp 1)" and 0.5 < float(lag) / (LAG_S * 1e3) < 3
    waiting, late = table_of(text)
    assert min(waiting["exchange"], late["other"]) > LAG_S * 1e3 / 2
    for spans in tracks_of(tmp_path / "trace.json.gz").values():
        names = Counter(each["name"] for each in spans)
        assert names["update"] == 3 and names["save_checkpoint"] == names["step 3"] == 1


CASES = {
    "tp2": (Layout(tp=2), {"sequence_parallel": True}, "all_gather tp"),
    "sharded": (Layout(dp=2), fsdp(bucket_size=64), "reduce_scatter dp"),
    "cp2": (Layout(cp=2), {"cp_comm_type": "a2a"}, "await all_to_all cp"),
    "ring": (Layout(cp=2), {}, "await exchange cp"),
    "auto": (Layout(pp=2), {"pipeline_schedule": "auto"}, "weights 0.0"),
    "timers": (Layout(pp=2, tp=2), {"megatron_log_level": 2}, "all_reduce tp"),
    "zbv": (Layout(pp=2, dp=2), {"pipeline_schedule": "zbv"}, "weights 1.0"),
}


def traced_parity(layout, options, path):
    def model():
        torch.manual_seed(0)
        return models.plain(False, None)

    rows = models.samples(24)
    options = models.PLAIN_OPTIONS | options | {"trace": path, "trace_steps": range(1, 3)}
    history = fit(layout, ours := model(), layout.loader(rows, 4), options)
    expected = reference(model(), batches_of(rows, 4))
    if ours.trainer.is_global_zero:
        history.assert_equals(expected)
    engine = ours.trainer.strategy._run.engine
    for owner in engine, engine.optimizer, engine.executor, *engine.groups.made():
        assert not [x for x in vars(owner) if inspect.isfunction(getattr(type(owner), x, None))]


@pytest.mark.parametrize(
    "name",
    [n if n == "sharded" else pytest.param(n, marks=pytest.mark.exhaustive) for n in CASES],
)
def test_a_traced_run_equals_one_process_and_leaves_no_tap(name, tmp_path):
    layout, options, expected = CASES[name]
    layout.launch(traced_parity, options, tmp_path / "trace.json")
    for spans in tracks_of(tmp_path / "trace.json").values():
        assert expected in {each["name"] for each in spans}


def test_every_method_of_a_group_is_tapped_or_known_to_be_local():
    methods = {name for name, _ in inspect.getmembers(Group, inspect.isfunction) if name[0] != "_"}
    assert methods - set(taps.COLLECTIVES) == {"any", "disagreement", "routes_to", "share_of"}


def own_loop(_, folder):
    folder.joinpath("file").touch()
    model, refusals = nn.Linear(4, 4), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for path in folder, folder / "file" / "trace.json":
        other = nn.Linear(4, 4)
        parallel = megapar.Parallel(device="cpu", trace=path)
        refusals.append(refusal(parallel.setup, other, torch.optim.SGD(other.parameters())))
    parallel = megapar.Parallel(device="cpu", trace=folder / "trace.json", trace_steps=range(1, 2))
    parallel.setup(model, optimizer)
    for _ in range(3):
        for _ in range(2):
            parallel.forward_backward(lambda x: model(x).mean(), torch.ones(2, 4), accumulate=2)
        optimizer.step()
        parallel.save(folder / "saved").wait()
    return refusals


def test_a_loop_of_ones_own_is_traced_and_a_bad_path_is_refused_on_all_ranks(tmp_path):
    for is_folder, is_in_file in Layout(dp=2).launch(own_loop, tmp_path):
        assert "is a folder" in is_folder and "rank 0 can write" in is_in_file
    for spans in tracks_of(tmp_path / "trace.json").values():
        names = Counter(each["name"] for each in spans)
        assert [names[name] for name in ("step 1", "save", "batch", "update")] == [1, 1, 2, 1]


def too_short(layout, path):
    with warnings.catch_warnings(record=True) as caught:
        layout.trainer({"trace": path}).fit(Sleepers(0), layout.loader(torch.ones(4, 4), 2))
        layout.strategy(trace_steps=range(1, 2))
    return " ".join(str(each.message) for each in caught)


def test_it_says_when_there_is_no_trace(tmp_path):
    [said] = Layout().launch(too_short, tmp_path / "trace.json")
    assert "ended after 2 steps" in said and "trace_steps does not apply" in said
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("steps", [3, (1, 2), range(3), range(2, 2), range(1, 9, 2)])
def test_bad_steps_are_refused(steps):
    with pytest.raises(megapar.ConfigError, match=r"trace_steps=.* a range like"):
        megapar.MegatronStrategy(trace="trace.json", trace_steps=steps)


def test_a_gpus_spans_have_its_times_and_nothing_waits_for_it_inside_the_window():
    """The host queues a second of work in no time, on a device whose clock is 0.1% fast."""
    host, busy_until, waits = [100.0], [0.0], []

    def wait(until):
        waits.append(until)
        host[0] = max(host[0], until)

    class Event:
        def __init__(self, device, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = max(host[0], busy_until[0])

        def synchronize(self):
            wait(self.at)

        def elapsed_time(self, later):
            assert later.at <= host[0], "not ready"
            return (later.at - self.at) * 1001

    stream = mock.Mock(synchronize=lambda: wait(busy_until[0]))
    with (
        mock.patch("torch.Event", Event),
        mock.patch("torch.accelerator.current_stream", return_value=stream),
        mock.patch.object(clocks, "time", mock.Mock(perf_counter=lambda: host[0])),
    ):
        tape = Tape(clocks.Clock(torch.device("cuda")), mock.Mock(broadcast_object=lambda x: x))
        tape.start()
        waits.clear()
        with tape.span(STEP):
            for seconds in 0.25, 0.75:
                with tape.span(Label(Kind.COMPUTE, "work")):
                    busy_until[0] = max(host[0], busy_until[0]) + seconds
        assert not waits
        spans = tape.stop()
    np.testing.assert_allclose([spans.starts, spans.ends], [[100, 100, 100.25], [101, 100.25, 101]])


def simulated_ranks(schedule, costs, replicas, slow):
    """A step as the simulator has it, after which ranks wait in an exchange. `slow` then idles."""
    simulation, ranks = schedule.simulate(costs), []
    end = simulation.makespan
    for number, (pp, dp) in enumerate(itertools.product(range(schedule.ranks), range(replicas))):
        rows, now = [(STEP, -1, 0, 2 * end), (BATCH, 0, 0, 2 * end)], 0
        for _, *turn, start, stop in simulation.passes[simulation.passes["rank"] == pp].tolist():
            rows.append((Label(Kind.BUBBLE, "wait"), 1, now, start))
            rows.append((Label(Kind.COMPUTE, "pass", turn=tuple(turn)), 1, start, stop))
            now = stop
        rows.append((Label(Kind.EXCHANGE, "sum"), 1, now, end if number == slow else 2 * end))
        labels, *columns = zip(*rows, strict=True)
        pipeline = tuple(range(dp, schedule.ranks * replicas, replicas))
        spans = Spans(list(labels), *map(np.array, columns), 0.0)
        ranks.append(Rank(number, {"tp": 0, "cp": 0, "pp": pp, "dp": dp}, pipeline, spans))
    return ranks


@pytest.mark.parametrize("slow", [None, 13])
def test_the_bubble_of_many_ranks_is_the_textbooks(slow):
    schedule = megapar.Schedule("interleaved", ranks=4, microbatches=8, chunks=2)
    ranks = simulated_ranks(schedule, megapar.Costs(), 5, slow)
    analysis = analyse(ranks, [schedule])
    # Narayanan et al. 2021: (p - 1) / v microbatches of idling, beside m of work.
    assert analysis.bubble[1:] == pytest.approx([1.5 / 9.5] * 2)
    np.testing.assert_allclose(analysis.seconds[:, 0, list(Kind).index(Kind.BUBBLE)], 1.5 * 3)
    text = report(analysis, range(1, 2))
    assert text.count("mean of pp") == 4 and "Slowest" not in text
    assert re.findall(r"Straggler: (.*) works", text) == (["rank 13 (pp 2, dp 3)"] if slow else [])


def test_an_overloaded_stage_is_no_straggler():
    schedule = megapar.Schedule("1f1b", ranks=3, microbatches=6)
    analysis = analyse(simulated_ranks(schedule, megapar.Costs(f=[1, 1, 3]), 2, None), [schedule])
    assert analysis.slow_stage == (2, 12, Kind.COMPUTE) and not analysis.stragglers
