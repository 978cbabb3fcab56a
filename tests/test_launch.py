"""Real processes under both launchers: the example trains, and a mistake ends every rank."""

import contextlib
import io
import os
import re
import runpy
from pathlib import Path

import pytest

from tests.support.processes import TORCHRUN, Job
from tests.support.ranks import launch

EXAMPLE = Path(__file__).parents[1] / "examples" / "plain_module.py"


def run(folder, *arguments):
    with Job(folder).python(*arguments) as job:
        return *job.end(), job.output


def in_a_forked_rank(folder):
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return output.getvalue()


def test_the_example_learns(tmp_path):
    output, *_ = launch(4, in_a_forked_rank, tmp_path)
    assert "stage 1: layers 2-3 of blocks, 10,195 parameters on a rank" in output
    assert float(re.search(r"final loss: (\S+)", output)[1]) < 0.5


@pytest.mark.exhaustive
def test_the_example_learns_the_same_under_both_launchers(tmp_path):
    losses = []
    for launcher in ([], [*TORCHRUN, "--nproc-per-node", "4"]):
        status, output = run(tmp_path, *launcher, EXAMPLE)
        assert status == 0, output
        assert output.count("tensor 2 x pipeline 2 x data 1 on 4 cpu ranks, transport megapar") == 1
        assert "stage 1: layers 2-3 of blocks, 10,195 parameters on a rank" in output
        losses.append(float(re.search(r"final loss: (\S+)", output)[1]))
    assert losses[0] == losses[1] < 0.5


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        pytest.param(
            "blocks.*.up",
            "block.*.up",
            "ConfigError: tp_plan pattern 'block.*.up' matches no",
            marks=pytest.mark.exhaustive,
        ),
        (
            "        return loss",
            "        return loss / (self.global_step < 2 or 0 // 0)",
            "ZeroDiv",
        ),
    ],
    ids=["on every rank", "on the last stage"],
)
def test_a_mistake_leaves_no_rank_running(tmp_path, right, wrong, message):
    script = EXAMPLE.read_text().replace(right, wrong).replace("devices=4", "devices=2")
    (tmp_path / "script.py").write_text(script.replace("tensor_model_parallel_size=2,", ""))
    status, output = run(tmp_path, "script.py")
    assert status != 0
    assert message in output
