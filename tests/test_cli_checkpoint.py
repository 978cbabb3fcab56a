"""`megapar checkpoint` as its users meet it."""

import json
import os
import sys
import tracemalloc

import lightning as L
import pytest
import torch
import transformers
from safetensors.torch import load_file

from megapar import checkpoint
from megapar.checkpoint.formats import convert
from megapar.cli import main
from megapar.llm import GPTModel
from tests.support import models
from tests.support.formats import SHARDED, assert_same, assorted, save
from tests.support.shared import vector
from tests.support.training import Layout, batches_of, reference


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run the command in the test's folder, and return its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        capsys.readouterr()
        try:
            status = main(["checkpoint", *map(str, argv)])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_inspect_lists_the_tensors(run):
    path = vector("ckpt_torch_dist") / "checkpoint"
    status, out, err = run("inspect", path)
    assert (status, err) == (0, "")
    assert "torch_dist, 9 tensors, 21.8kB" in out
    row = "decoder.layers.mlp.linear_fc1.weight float32 [2, 48, 16] 6.14kB 8"
    assert row.split() in [line.split() for line in out.splitlines()]
    listing = json.loads(run("inspect", path, "--json")[1])
    expected = load_file(path.parent / "expected.safetensors")
    assert {k: t["shape"] for k, t in listing["tensors"].items()} == {
        key: list(tensor.shape) for key, tensor in expected.items()
    }
    assert len(listing["objects"]) == 8


def test_a_key_cannot_steer_the_terminal(run):
    torch.save({"\x1b[2Jw": torch.ones(1)}, "a.pt")
    assert "'\\x1b[2Jw'" in run("inspect", "a.pt")[1]


@pytest.mark.parametrize("format", ["megapar", *SHARDED])
def test_verify_finds_a_changed_value(run, tmp_path, format):
    path = save(assorted(), tmp_path / "a", format, note=torch.full((3,), 1234.5))
    status, out, err = run("verify", "a")
    assert (status, err) == (0, "") and "OK" in out and "without checksums" not in out
    for tensor in (assorted()["half"], torch.full((3,), 1234.5)):
        needle = tensor.numpy().tobytes()
        (file,) = [f for f in path.rglob("*") if f.is_file() and needle in f.read_bytes()]
        original = file.read_bytes()
        file.write_bytes(original.replace(needle, needle[::-1]))
        status, out, err = run("verify", "a")
        assert (status, out, err.count("\n")) == (1, "", 1) and file.name in err
        file.write_bytes(original)


def test_verify_says_what_it_could_not_check(run):
    status, out, _ = run("verify", vector("ckpt_zarr") / "checkpoint")
    assert status == 0 and "29 of its files were saved without checksums" in out


def test_a_chain_through_every_format_loses_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "SLAB_NBYTES", 50)
    note = checkpoint.ShardedObject("note", [1, "two"])
    path = save(assorted(), tmp_path / "start", "megapar", step=7, note=note)
    for format in [*SHARDED, "megapar"]:
        assert run("convert", path, format, "--to", format)[::2] == (0, "")
        path, note.data = tmp_path / format, None
        assert checkpoint.read(path).source.format == format
        assert_same(checkpoint.read(path), assorted())
        assert checkpoint.load({"note": note}, path) == {"step": 7, "note": [1, "two"]}
    weights = {key: value for key, value in assorted().items() if "optimizer" not in key}
    assert "2 entries, such as 'optimizer.state" in run("convert", path, "a", "--to=ckpt")[2]
    assert_same(torch.load("a", mmap=True)["state_dict"], weights)
    assert "get no config.json" in run("convert", "a", "b", "--to=hf")[2]
    assert_same(load_file("b/model.safetensors"), weights)


@pytest.mark.parametrize("to", ["megapar", *SHARDED, "hf", "ckpt"])
def test_no_tensor_is_ever_whole(run, tmp_path, monkeypatch, to):
    monkeypatch.setattr(convert, "SLAB_NBYTES", 1 << 19)
    torch.save({"w": torch.ones(2)}, "small.pt")
    run("convert", "small.pt", "warm", "--to", to)
    big = {"w": torch.arange(1 << 22, dtype=torch.int32).view(2048, -1)}
    torch.save(big, "big.pt")
    tracemalloc.start()
    try:
        assert run("convert", "big.pt", "out", "--to", to)[0] == 0
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1 << 19 < peak < big["w"].nbytes / 3
    assert_same(checkpoint.read("out"), big)


def test_a_terminal_shows_a_bar(run, tmp_path, monkeypatch):
    save(assorted(), tmp_path / "a", "megapar")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "verifying:   0%" in run("verify", "a")[2]
    assert "converting:   0%" in run("convert", "a", "b", "--to=zarr")[2]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("inspect nowhere", "nowhere: no such file"),
        ("verify notes", "notes"),
        ("verify s3://bucket/a", "remote URLs"),
        ("convert a s3://bucket/b --to zarr", "remote URLs"),
        ("convert a b", "--to"),
        ("convert a b --to onnx", "invalid choice"),
        ("convert a a --to zarr --overwrite", "is, or holds, the checkpoint"),
        ("convert a . --to zarr --overwrite", "is, or holds, the checkpoint"),
        ("convert a a/b --to zarr", "is inside the checkpoint"),
        ("convert a notes --to zarr", "pass --overwrite"),
        ("convert a notes --to zarr --overwrite", "left alone"),
        ("convert a notes/gpt.yaml/b --to zarr", "gpt.yaml"),
        ("convert a b --to zarr --max-shard-size 1GB", "applies to --to hf"),
        ("convert a b --to hf --max-shard-size big", "must be a size"),
        ("convert a b --to hf --config none.yaml", "none.yaml"),
        ("convert a b --to hf --config notes/gpt.yaml", "no tensor 'embedding.word_embeddings"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(run, tmp_path, argv, message):
    save(assorted(), tmp_path / "a", "megapar")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/gpt.yaml").write_text(
        "{num_layers: 1, hidden_size: 4, num_attention_heads: 1}"
    )
    before = sorted(tmp_path.rglob("*"))
    status, out, err = run(*argv.split())
    assert status and (out, err.count("\n")) == ("", 1) and message in err
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("to", ["zarr", "hf", "ckpt"])
def test_a_damaged_source_leaves_the_destination_as_it_was(run, tmp_path, to):
    save({"w": torch.ones(4)}, tmp_path / "a", "zarr")
    (tmp_path / "a/w/0").write_bytes(bytes(16))
    save(assorted(), tmp_path / "b", "megapar")
    status, _, err = run("convert", "a", "b", "--to", to, "--overwrite")
    assert status == 1 and "w/0" in err
    assert_same(checkpoint.read("b"), assorted())
    assert sorted(os.listdir()) == ["a", "b"]


ROWS = models.samples(12)
# Each run's model, optimizer and format. NAdam runs its own step, and has state of its own.
RUNS = {
    "gpt": (models.ours, torch.optim.AdamW, "zarr"),
    "nadam": (models.ours, torch.optim.NAdam, "fsdp_dtensor"),
    "llama": (models.llama, torch.optim.AdamW, "megapar"),
}


def built(name):
    family, optimizer, _ = RUNS[name]
    torch.manual_seed(0)
    return family(True, lambda module: optimizer(module.parameters(), lr=0.01, eps=1e-3))


def train_two_steps(layout, folder):
    for name, (*_, format) in RUNS.items():
        trainer = layout.trainer({"save_ckpt_format": format})
        trainer.fit(built(name), layout.loader(ROWS[:8], 4))
        trainer.save_checkpoint(folder / name)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    Layout(tp=2).launch(train_two_steps, folder)
    return folder


def trained(name, steps):
    model = built(name)
    reference(model, batches_of(ROWS[: 4 * steps], 4))
    return model.eval()


@pytest.mark.parametrize("name", ["gpt", "nadam"])
def test_a_run_goes_on_in_plain_lightning(run, runs, name):
    assert run("convert", runs / name, "plain.ckpt", "--to", "ckpt")[::2] == (0, "")
    model = GPTModel.load_from_checkpoint("plain.ckpt")
    torch.testing.assert_close(model.state_dict(), trained(name, 2).state_dict())
    model = built(name)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = L.Trainer(accelerator="cpu", max_epochs=2, **quiet)
    trainer.fit(model, Layout().loader(ROWS[8:], 4), ckpt_path="plain.ckpt")
    assert trainer.global_step == 3
    torch.testing.assert_close(model.state_dict(), trained(name, 3).state_dict())


@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_a_run_exports_for_transformers(run, runs, name):
    assert run("convert", runs / name, "model", "--to", "hf")[::2] == (0, "")
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(
        "model", output_loading_info=True
    )
    assert not any(report.values())
    tokens, model = batches_of(ROWS, 4)[0]["tokens"], trained(name, 2)
    expected = model(tokens) if name == "gpt" else model.net(tokens).logits
    torch.testing.assert_close(opened(tokens).logits, expected, atol=1e-4, rtol=0)
