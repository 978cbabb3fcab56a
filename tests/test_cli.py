"""`megapar train` as its users meet it: what it prints, what it leaves, and what it refuses."""

import contextlib
import csv
import io
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import LlamaConfig

from megapar import ConfigError
from megapar.cli import main
from megapar.cli.config_file import read_config
from megapar.cli.sample import printable
from megapar.llm import GPTConfig
from tests.support.ranks import launch

ROOT = Path(__file__).resolve().parents[1]
CONFIG = """\
num_layers: 2
hidden_size: 16
num_attention_heads: 4
seq_length: 16
hidden_dropout: 0
attention_dropout: 0
layernorm_epsilon: 1e-6
"""


@pytest.fixture
def command(tmp_path):
    """Arguments for a tiny run, whose epoch is six steps. A flag that is added later wins."""
    (tmp_path / "gpt.yaml").write_text(CONFIG)
    (tmp_path / "text").write_text("".join(f"{n} squared is {n * n}. " for n in range(45)))
    files = {"--config": "gpt.yaml", "--data": "text", "--out": "out"}
    paths = [f"{flag}={tmp_path / name}" for flag, name in files.items()]
    return ["train", *paths, "--accelerator=cpu", "--batch-size=8", "--save-every=4"]


def main_on_rank(argv):
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        return main(argv), out.getvalue(), err.getvalue()


def train(ranks, command, *more):
    """Run as under torchrun, check that only rank 0 speaks, and return what it prints."""
    (status, out, err), *others = launch(ranks, main_on_rank, [*command, *more])
    assert (status, err) == (0, "")
    assert others == [(0, "", "")] * (ranks - 1)
    return out


def logged(folder, name="reduced_train_loss"):
    rows = [
        row
        for path in sorted(folder.glob("logs/version_*/metrics.csv"))
        for row in csv.DictReader(path.read_text().splitlines())
    ]
    return {int(row["step"]): float(row[name]) for row in rows if row.get(name)}


def python(*argv):
    run = [sys.executable, *argv]
    return subprocess.run(run, cwd=ROOT, capture_output=True, text=True, timeout=120, check=False)


def test_help_does_not_import_torch():
    done = python("-X", "importtime", "-m", "megapar", "train", "--help")
    assert done.returncode == 0 and "--micro-batch-size" in done.stdout
    assert "megapar.cli" in done.stderr and "torch" not in done.stderr


@pytest.mark.exhaustive
def test_it_launches_its_own_ranks_and_learns_the_default_text(tmp_path):
    flags = ["--accelerator=cpu", "--pp=2", "--steps=25", "--batch-size=4", f"--out={tmp_path}"]
    flags += ["--schedule=zbv", "--recompute=full"]
    done = python("-m", "megapar", "train", *flags, "--prompt=\x1b[2J")
    assert done.returncode == 0, done.stderr
    assert "stage 0: layers 0, 3 of" in done.stdout
    assert "Warning" not in done.stderr and "Tip" not in done.stderr
    assert len(re.findall(r"^step +\d+/25  loss \d\.\d+  [\d,]+ tokens/s$", done.stdout, re.M)) >= 2
    assert done.stdout.count("A sample:\n\n\\x1b[2J") == 1
    assert all(line.replace("\t", "").isprintable() for line in done.stdout.split("\n"))
    losses = logged(tmp_path)
    assert losses[0] == pytest.approx(math.log(256), abs=0.15) and losses[24] < 4


def test_a_run_that_stops_and_changes_layout_equals_an_unbroken_one(command, tmp_path):
    train(1, command, "--steps=14", f"--out={tmp_path / 'unbroken'}")
    first = train(4, command, "--steps=5", "--tp=2", "--sp", "--pp=2")
    assert "Starting a new run" in first and "tensor 2 with sequence" in first
    assert "from step 5" in train(4, command, "--steps=6", "--pp=2", "--pp-before-dp")
    sharded = ["--micro-batch-size=2", "--sharding=optim_grads_params"]
    assert "from step 6" in train(2, command, "--steps=8", *sharded)
    assert "context 2" in train(2, command, "--steps=10", "--cp=2", "--cp-comm-type", "a2a", "p2p")
    mixed = ["--steps=11", "--tp=2", "--encoder-tp=1", "--encoder-pp=1"]
    assert "encoder: tensor 1 x pipeline 1" in train(3, command, *mixed)
    last = train(1, command, "--steps=14")
    for name, steps in (("reduced_train_loss", range(14)), ("val_loss", (3, 7, 11))):
        assert list(logged(tmp_path / "out", name)) == list(steps)
        expected = logged(tmp_path / "unbroken", name)
        assert logged(tmp_path / "out", name) == pytest.approx(expected, abs=1e-4)

    again = train(2, command, "--steps=14", "--tp=2")
    assert "Nothing left to do" in again and "tokens/s" not in again
    assert again.partition("A sample:")[2] == last.partition("A sample:")[2] != ""


def test_a_run_goes_into_16_bits_and_out_again(command, tmp_path):
    train(1, command, "--steps=3", f"--out={tmp_path / 'unbroken'}")
    for steps, precision in enumerate(["32-true", "bf16-true", "32-true"], 1):
        train(1, command, f"--steps={steps}", f"--precision={precision}")
    found, expected = logged(tmp_path / "out"), logged(tmp_path / "unbroken")
    assert found == pytest.approx(expected, abs=0.01) and found[1] != expected[1]


def test_a_short_run_traces_its_last_steps_and_logs_its_speed(command, tmp_path, capsys):
    assert "needs at least 2 steps" in refusal(capsys, [*command, "--trace", "--steps=1"])
    out = train(2, command, "--steps=6", "--pp=2", "--trace")
    assert "Trace of steps 3 to 5" in out and "Bubble of 1f1b" in out
    events = json.loads((tmp_path / "out" / "trace.json").read_text())["traceEvents"]
    assert {"save_checkpoint", "forward only", "update"} < {event["name"] for event in events}
    assert list(logged(tmp_path / "out", "tokens_per_second")) == [1, 2, 3, 4, 5]


def refusal(capsys, argv):
    try:
        status = main(argv)
    except SystemExit as stop:
        status = stop.code
    message = capsys.readouterr().err
    assert status != 0 and message.count("\n") == 1
    return message


def test_another_run_in_the_same_folder_is_refused(command, tmp_path, capsys):
    train(1, command, "--steps=1")
    (tmp_path / "wider.yaml").write_text(CONFIG.replace("hidden_size: 16", "hidden_size: 32"))
    (tmp_path / "other").write_text((tmp_path / "text").read_text().upper())
    changes = {
        f"--config={tmp_path / 'wider.yaml'}": "hidden_size was 16 and is now 32",
        f"--data={tmp_path / 'other'}": "--data was",
        "--lr=0.5": "--lr was 0.002 and is now 0.5",
        "--batch-size=4": "--batch-size was 8",
    }
    for flag, message in changes.items():
        assert message in refusal(capsys, [*command, flag])
    (tmp_path / "out/run.json").write_text("{")
    assert "missing or damaged" in refusal(capsys, command)


def test_a_run_that_diverges_stops_without_saving(command, tmp_path):
    [(status, _, err)] = launch(1, main_on_rank, [*command, "--lr=1e30", "--steps=8"])
    assert status == 1 and "Try a lower --lr" in err
    assert not list(tmp_path.glob("out/checkpoints/*.ckpt"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices=3 --tp=2", "--tp 2 times --pp 1 must divide the 3 devices"),
        ("--tp=3", "Use one of [1, 2, 4]"),
        ("--encoder-tp=1", "Add --encoder-pp 1 or more"),
        ("--encoder-pp=1 --encoder-tp=2", "--encoder-tp 2 must be at most --tp 1"),
        ("--encoder-pp=1 --tp=4 --encoder-tp=3", "--encoder-tp 3 must divide the model's"),
        ("--encoder-pp=2", "--encoder-pp 2 and --pp 1 make more stages than"),
        ("--encoder-pp=1 --schedule=zbv", "--encoder-pp needs one stage on each rank"),
        ("--encoder-pp=1 --devices=3", "with 1 more for the encoder, must divide the 3 devices"),
        ("--pp=3", "more stages than the model's num_layers=2"),
        ("--pp=2 --schedule=zbv", "2 stages on each rank is more stages than the model's"),
        ("--pp=2 --schedule=1f1b --chunks=2", "--chunks 2 must be 1 under --schedule 1f1b"),
        ("--pp=2 --schedule=auto --chunks=3", "must be 1 or 2"),
        ("--schedule=zbv", "--schedule is for a pipeline"),
        ("--sp", "--sp is for tensor-parallel ranks"),
        ("--ep=2", "--ep is for a model with experts"),
        ("--experts=4", "--experts 4 needs add_bias_linear=False"),
        ("--devices=3 --cp=2", "times --cp 2 must divide the 3 devices"),
        ("--cp-comm-type=a2a", "--cp-comm-type is for a split sequence"),
        ("--cp=3 --cp-comm-type=a2a", "or a --cp in [1, 2, 4]"),
        ("--cp=2 --cp-comm-type p2p p2p a2a", "each of the model's 2 layers"),
        ("--cp=4 --cp-comm-type=a2a+p2p --cp-hierarchy 2 3", "--cp-hierarchy=[2, 3] must be"),
        ("--devices=3", "--batch-size 8 must be a multiple of the 3 data-parallel"),
        ("--devices=2 --micro-batch-size=3", "must divide the 4 sequences"),
        ("--devices=8 --batch-size=64", "not enough for a batch of 64"),
        ("--data={}/absent", "No such file"),
        ("--data={}/empty", "is empty"),
        ("--seq-length=4096", "is too short"),
        ("--config={}/absent", "Cannot read --config"),
        ("--config={}/empty", "expected fields"),
        ("--out={}/empty/out", "Cannot write to --out"),
        ("--stpes=3", "Did you mean '--steps'?"),
        ("--steps=0", "'0' must be a whole number of at least 1"),
        ("--lr=nan", "'nan' must be a number above 0"),
        ("--seed=-1", "'-1' must be a whole number from 0"),
        ("--prompt=", "must not be empty"),
    ],
)
def test_a_mistake_gets_one_message_and_starts_nothing(command, tmp_path, capsys, flags, message):
    (tmp_path / "empty").touch()
    assert message in refusal(capsys, [*command, *(f.format(tmp_path) for f in flags.split())])
    assert not (tmp_path / "out").exists()


def test_devices_must_agree_with_torchrun(command):
    [(status, _, err)] = launch(1, main_on_rank, [*command, "--devices=2"])
    assert status == 1 and "the 1 ranks that torchrun started" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_alike_however_it_is_saved(tmp_path, encoding):
    fields = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 4, "seq_length": 16}
    fields |= {"hidden_dropout": 0, "attention_dropout": 0, "layernorm_epsilon": 1e-6}
    for text in (CONFIG, CONFIG.replace("\n", "\r\n"), json.dumps(fields, indent="\t")):
        (tmp_path / "config").write_bytes(text.encode(encoding))
        assert read_config(tmp_path / "config") == GPTConfig(**fields)


def test_a_hugging_face_config_is_read(tmp_path):
    LlamaConfig(num_hidden_layers=3, num_key_value_heads=8).save_pretrained(tmp_path)
    config = read_config(tmp_path / "config.json")
    assert (config.num_layers, config.num_query_groups, config.normalization) == (3, 8, "RMSNorm")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CONFIG + "num_querry_groups: 2", "Did you mean 'num_query_groups'"),
        (CONFIG + "num_layers: 3", "num_layers is given twice"),
        ('{"num_layers": 1, "num_layers": 2}', "num_layers is given twice"),
        ("num_layers: 2", "hidden_size is missing"),
        ("num_layers: 2\n  hidden_size: 16", "line 2: neither YAML nor JSON"),
        ("- num_layers", "expected fields"),
        ("\xff\x00\x01", "not text"),
        ('{"model_type": "llama"}', "needs num_hidden_layers"),
    ],
)
def test_a_bad_config_file_is_refused(tmp_path, content, message):
    (tmp_path / "config").write_bytes(content.encode("latin-1"))
    with pytest.raises(ConfigError, match=f"^--config {tmp_path}/config[:,] .*{message}"):
        read_config(tmp_path / "config")


def test_a_sample_cannot_control_the_terminal(monkeypatch):
    assert printable("a\x1b[2J\r\x07\x9b\u202e\r\n\tb") == "a\\x1b[2J\\r\\x07\\x9b\\u202e\n\tb"
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert printable("é") == "\\xe9"
