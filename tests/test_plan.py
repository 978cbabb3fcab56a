"""`megapar plan`, against published runs, against torch's own tensors, and as its users meet it."""

import dataclasses
import json
import math
import re
import shlex
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import megapar
from benchmarks import planning, published
from benchmarks.published_runs import LLAMA_405B, RUNS, llama
from benchmarks.steps import Ticker
from megapar import ConfigError, Hardware
from megapar.cli import main
from megapar.llm import GPTConfig
from megapar.llm.network import GPT
from megapar.nn.fused import fused_layers
from megapar.planning.hardware import PRESETS
from tests.support.ranks import launch

pytestmark = pytest.mark.filterwarnings("ignore:With attention_dropout", "ignore:The first layout")

PAGE = (Path(__file__).parents[1] / "docs/planning.md").read_text()
CONFIG = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
JOB = "--config llama-70b.yaml --gpus 512 --hardware h100-80gb --global-batch 1024"
CPU = dataclasses.replace(
    Hardware.load("h100-80gb"), precision="32-true", overlaps=False, fuses_dropout=False
)
SHAPES = {
    "gpt": GPTConfig(4, 128, 4, seq_length=128, vocab_size=512),
    "llama": llama(4, 128, 4, num_query_groups=2, seq_length=128, vocab_size=512),
    "experts": llama(
        4, 128, 4, seq_length=128, vocab_size=512, num_moe_experts=4, moe_layer_freq=2
    ),
}


def best(config, gpus, global_batch, hardware="h100-80gb", **fixed):
    return megapar.plan(config, gpus=gpus, hardware=hardware, global_batch=global_batch, **fixed)[0]


@pytest.mark.parametrize("source", ["Narayanan", "Korthikanti", "MosaicML", "Llama 3"])
def test_published_runs_outside_the_fit_are_predicted(source):
    runs = [run for run in RUNS if run.source == source and not run.is_fitted]
    assert statistics.mean(abs(published.ratio(run) - 1) for run in runs) < 0.1


def test_the_searched_layouts_are_near_the_published_ones_too():
    runs = [run for run in RUNS if run.source == "Narayanan"]
    ratios = [published.ratio(run, only=("tp", "pp", "recompute")) for run in runs]
    assert statistics.mean(abs(1 / ratio - 1) for ratio in ratios) < 0.1


@pytest.mark.parametrize("shape", SHAPES)
def test_weights_flops_and_activations_are_those_that_torch_has(shape):
    config, kept = SHAPES[shape], {}
    network, tokens = GPT(config, 512), torch.randint(512, (2, 128))
    weights = {p.untyped_storage().data_ptr(): p.nbytes for p in network.parameters()}

    def pack(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with fused_layers(network), torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        loss = network(tokens, labels=tokens)
    plans = [best(config, 1, 2, CPU, micro_batch=2, recompute=r) for r in ("none", "full")]
    held = {kind: gib * (1 << 30) for kind, gib in plans[0].gib.items()}
    assert held["weights"] == pytest.approx(sum(weights.values()), rel=0.01)
    assert (held["gradients"], held["optimizer"]) == (held["weights"], 2 * held["weights"])
    activations = sum(nbytes for place, nbytes in kept.items() if place not in weights)
    assert held["activations"] == pytest.approx(activations, rel=0.15)
    assert plans[1].gib["activations"] < plans[0].gib["activations"] / 2

    with FlopCounterMode(display=False) as counter:
        network(tokens, labels=tokens)
    counts = counter.get_flop_counts()["Global"]
    products = sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    attention = 4 * 2 * 128**2 * 128 * 4 / 2
    flops = plans[0].tflops_per_gpu * 1e12 * plans[0].step_seconds
    assert flops == pytest.approx(3 * (products + attention), rel=0.01) and loss.requires_grad


def test_a_bubble_is_the_textbooks():
    config = dataclasses.replace(LLAMA_405B, num_layers=16, vocab_size=8)
    fixed = {"tp": 8, "pp": 4, "micro_batch": 1, "recompute": "none", "schedule": "interleaved"}
    fast = dataclasses.replace(Hardware.load("h100-80gb"), node_gb_s=1e6, network_gb_s=1e6)
    for chunks in 1, 2:
        plan = best(config, 32, 8, fast, chunks=chunks, **fixed)
        busy = plan.seconds["compute"] + plan.seconds["tensor"]
        assert plan.seconds["bubble"] / busy == pytest.approx(3 / 8 / chunks, rel=0.03)


def test_only_groups_that_leave_a_node_pay_for_the_network():
    def tensor_seconds(gpus_per_node, network_gb_s):
        changes = {"gpus_per_node": gpus_per_node, "network_gb_s": network_gb_s}
        hardware = dataclasses.replace(Hardware.load("h100-80gb"), **changes)
        config = llama(8, 4096, 32, vocab_size=1000)
        return best(config, 24, 6, hardware, tp=4, pp=1, cp=1).seconds["tensor"]

    assert tensor_seconds(8, 1) == tensor_seconds(4, 1) == tensor_seconds(4, 50)
    assert tensor_seconds(6, 1) > 50 * tensor_seconds(8, 1)  # Its second group straddles two.


def test_no_number_of_chunks_beats_the_search():
    config = dataclasses.replace(
        LLAMA_405B, num_layers=32, hidden_size=4096, kv_channels=32, ffn_hidden_size=14336
    )
    job = partial(best, config, 8, 16, tp=1, cp=1, pp=8)
    assert job().step_seconds == min(job(chunks=n).step_seconds for n in range(1, 5))


@pytest.mark.filterwarnings("ignore:cp_comm_type")
@pytest.mark.parametrize(("name", "sizes"), [("a2a", None), ("a2a+p2p", (2, 2))])
def test_context_sizes_suit_the_configs_exchange(name, sizes):
    exchange = {"cp_comm_type": name, "hierarchical_context_parallel_sizes": sizes}
    config = llama(4, 1024, 8, seq_length=32768, vocab_size=512, **exchange)
    plans = megapar.plan(config, gpus=32, hardware="h100-80gb", global_batch=2, top=100)
    split = [plan for plan in plans if plan.cp > 1]
    assert split
    for plan in split:
        config.comm_types.check_ranks(plan.cp)
        config.comm_types.check_heads(plan.cp, 8 // plan.tp, 8 // plan.tp)
    with pytest.raises(ConfigError, match="cp_comm_type"):
        best(config, 32, 2, cp=16)


def train_by_each(plans):
    for shape, plan in plans:
        config = dataclasses.replace(SHAPES[shape], seq_length=16)
        pasted = SimpleNamespace(**vars(plan), strategy=partial(eval, plan.code, globals()))
        ends = []
        for each in plan, pasted:
            torch.manual_seed(0)
            ends.append(Ticker(SimpleNamespace(tick=lambda: None)))
            planning.fit(planning.Case(config, 4), each, 1, ends[-1:])
        assert ends[0].losses == ends[1].losses == [pytest.approx(math.log(512), rel=0.02)]
    return len(plans)


def test_the_strategy_of_a_plan_trains():
    gpu = dataclasses.replace(CPU, overlaps=True, precision="bf16-true")
    data = {"tp": 1, "pp": 1, "cp": 1}
    rows = [
        ("gpt", CPU, {"tp": 2, "sequence_parallel": True, "recompute": "selective"}),
        ("gpt", CPU, {"pp": 2, "schedule": "zero-bubble", "chunks": 2, "recompute": "full"}),
        ("llama", gpu, {"pp": 2, "schedule": "zbv"}),
        ("llama", gpu, {"cp": 2}),
        ("experts", gpu, {"tp": 2, "ep": 2, "etp": 1}),
        *(("llama", gpu, data | {"sharding": s}) for s in ("no_shard", "optim_grads", "layerzero")),
    ]
    plans = [(shape, best(SHAPES[shape], 2, 4, on, **fixed)) for shape, on, fixed in rows]
    for (_, plan), (_, _, fixed) in zip(plans, rows, strict=True):
        assert {name: getattr(plan, name) for name in fixed} == fixed
    assert launch(2, train_by_each, plans) == [len(rows)] * 2


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("llama-70b.yaml").write_text(CONFIG)

    def run(line, fails=False):
        try:
            status = main(["plan", *shlex.split(line)])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        assert not fails or (not out and err.count("\n") == 1)
        return err if fails else out

    return run


def test_the_manuals_example_is_what_the_command_prints(command):
    assert f"$ megapar plan {JOB} --top 3\n{command(f'{JOB} --top 3')}```" in PAGE


@pytest.mark.parametrize("hardware", PRESETS)
def test_json_has_the_best_first_and_all_fit(command, hardware):
    plans = json.loads(command(f"{JOB} --hardware {hardware} --json"))
    assert [p["step_seconds"] for p in plans] == sorted(p["step_seconds"] for p in plans)
    assert len({(p["tp"], p["pp"], p["cp"]) for p in plans}) == 5
    for p in plans:
        assert p["memory_gib"] <= Hardware.load(hardware).memory_gib and 0.2 < p["mfu"] < 0.7
        assert p["tp"] * p["pp"] * p["cp"] * p["dp"] == 512
        assert p["dp"] * p["micro_batch"] * p["microbatches"] == 1024


def test_it_does_not_wait_for_torch(command):
    Path("config.json").write_text(
        '{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": '
        '128, "num_attention_heads": 4, "rope_scaling": {"rope_type": "llama3"}}'
    )
    arguments = ["plan", *JOB.split(), "--config", "config.json", "--gpus", "2"]
    program = f"import sys, megapar.cli as c; print(c.main({arguments}), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]).endswith(b"0 False\n")


def test_when_nothing_fits_it_names_the_fewest_gpus_that_do(command):
    message = command(f"{JOB} --gpus 8", fails=True)
    assert re.search(r"needs 15\d\.\d GiB of 79\.1: optimizer", message)
    fewest = int(re.search(r"would do are (\d+)", message)[1])
    command(f"{JOB} --gpus {fewest}")
    for fewer in range(8, fewest, 8):
        command(f"{JOB} --gpus {fewer}", fails=True)
    hopeless = "--tp 1 --pp 1 --cp 1 --recompute none --gpus 8"
    assert "No number up to 131,072 would do" in command(f"{JOB} {hopeless}", fails=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hardware h100", "Did you mean 'h100-80gb'?"),
        ("--hardware .", "Cannot read hardware .: Is a directory"),
        ("--global-batch 7 --pp 4 --cp 1", "fewest replicas are 16. Use a multiple of 16"),
        ("--gpus 509", "multiple of 509, such as 1018 or 1527"),
        ("--micro-batch 3 --tp 8 --pp 8 --cp 1", "multiple of 24, such as 1008 or 1032"),
        ("--tp 16", r"--tp 16 must divide num_query_groups=8. Use one of \[1, 2, 4, 8\]"),
        ("--tp 8 --pp 5", "--tp 8 times --pp 5 must divide --gpus 512"),
        ("--pp 128", "more stages than num_layers=80"),
        ("--pp 1 --schedule zbv", "--schedule 'zbv' needs a pp above 1"),
        ("--schedule 1f1b --chunks 2", "--chunks 2 must be 1"),
        ("--tp 1 --sp", "--sp needs a tp above 1"),
        ("--ep 2", "--ep 2 needs a config with num_moe_experts"),
        ("--tp 8 --sharding layerzero", "has no layout on --gpus 512 with --tp 8"),
        ("--gpus 0", "'0' must be a whole number"),
        ("--gpus 99999999999", "--gpus 99999999999 must be from 1 to 1048576"),
        (f"--global-batch {10**30}", "global_batch is far too large"),
        ("--top 5000", "--top 5000 must be at most 1000"),
    ],
)
def test_bad_flags_get_one_message(command, flags, message):
    assert re.search(message, command(f"{JOB} {flags}", fails=True))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("hidden_size", None, "hidden_size is missing"),
        ("vocab_size", None, "has no vocab_size"),
        ("num_layers", -80, "num_layers=-80 must be a whole number"),
        ("num_layers", 10**12, "num_layers=1000000000000 must be from 1 to 1024"),
        ("vocab_size", 10**30, "vocab_size is far too large"),
        ("num_attention_heads", f"{10**15 + 1}\nkv_channels: 2", "num_query_groups=8 must divide"),
    ],
)
def test_bad_configs_get_one_message(command, field, value, message):
    line = "" if value is None else f"{field}: {value}\n"
    Path("llama-70b.yaml").write_text(re.sub(f"(?m)^{field}:.*\n", lambda _: line, CONFIG))
    assert message in command(JOB, fails=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: h100", "Did you mean 'h100-80gb'?"),
        (f"base: h100-80gb\ntflops: {10**90}", "must be a number from"),
        ("base: [1]", "base=[1] must be one of"),
        ("tflops: 100", "memory_gib is missing"),
        ("base: h100-80gb\ntflop: 1", "Did you mean 'tflops'?"),
        ("base: h100-80gb\nnetwork_gb_s: -1", "network_gb_s=-1 must be a number"),
        ("base: h100-80gb\nlink_efficiency: 80", "link_efficiency=80 must be a number"),
        ("base: h100-80gb\nmemory_gib: 2", "reserved_gib=4 must be below"),
    ],
)
def test_bad_hardware_gets_one_message(command, text, message):
    Path("ours.yaml").write_text(text)
    error = command(f"{JOB} --hardware ours.yaml", fails=True)
    assert "ours.yaml" in error and message in error


def test_a_file_changes_its_preset(tmp_path):
    (tmp_path / "ours.yaml").write_text(re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    changes = {"name": "ours", "gpus_per_node": 4, "network_gb_s": 12.5}
    expected = dataclasses.replace(Hardware.load("h100-80gb"), **changes)
    assert Hardware.load(tmp_path / "ours.yaml") == expected


@pytest.mark.parametrize(
    "wrong", [{"tp": 0}, {"tp": "2"}, {"recompute": "all"}, {"hardware": 3}, {"gpus": 2.0}]
)
def test_python_arguments_are_checked(wrong):
    with pytest.raises(ConfigError, match=f"{next(iter(wrong))}=.* must be"):
        megapar.plan(SHAPES["gpt"], **{"gpus": 2, "hardware": CPU, "global_batch": 2} | wrong)


@pytest.mark.exhaustive
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would measure the GPUs")
def test_this_machine_is_measured():
    hardware = Hardware.measure(2)
    assert (hardware.precision, hardware.gpus_per_node, hardware.overlaps) == ("32-true", 2, False)
    assert 0.1 < hardware.reserved_gib < 2 and best(SHAPES["gpt"], 2, 4, hardware).mfu < 1
