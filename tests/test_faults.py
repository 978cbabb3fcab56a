"""A fault on one rank ends every rank soon, with its cause shown once.

No launcher is there to end the ranks, as under `srun`, except in the tests that name one.
"""

import os
import re
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import megapar
from megapar import checkpoint
from megapar.monitor.monitor import Monitor
from tests.support import models
from tests.support.hosts import hosts
from tests.support.injection import (
    BOOM,
    GRID,
    PAIR,
    Fault,
    Rows,
    assert_one_traceback,
    boom,
    crash,
    die,
    ending,
    failing,
    freeze,
    hold_the_lock,
    leave,
    sleep,
    train,
)
from tests.support.processes import ROOT, TORCHRUN, Job
from tests.support.training import Layout

exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize("place", ["loader", "step", "callback", "save", "setup"])
@pytest.mark.parametrize("rank", [3, pytest.param(0, marks=exhaustive)])
def test_an_exception_on_one_rank(tmp_path, place, rank):
    assert_one_traceback(failing(tmp_path, GRID, Fault(boom, place, rank)), rank)
    saves = list(tmp_path.glob("saves/*.ckpt"))
    assert len(saves) >= 2 or place == "setup"
    assert all("net.head.weight" in "".join(checkpoint.read(path)) for path in saves)


@pytest.mark.parametrize(
    ("backend", "workers"), [("gloo", 0), pytest.param(None, 1, marks=exhaustive)]
)
def test_an_exception_in_a_loader_under_gloo_or_in_a_worker(tmp_path, backend, workers):
    output = failing(tmp_path, GRID, Fault(boom, "loader", 1), 60, backend, workers)
    assert output.count(f"ArithmeticError: {BOOM}") == 1
    assert not re.search(r"\[rank[023]\]", output)


def test_an_exception_on_every_rank_is_shown_once(tmp_path):
    fault = Fault(boom, "callback", 0, *(Fault(boom, "callback", rank) for rank in (1, 2, 3)))
    assert failing(tmp_path, GRID, fault).count("Traceback") == 1


def other_boom():
    raise LookupError("another fault")


def test_an_unrelated_exception_is_not_hidden(tmp_path):
    fault = Fault(boom, "callback", 0, Fault(other_boom, "callback", 1))
    output = failing(tmp_path, PAIR, fault)
    assert output.count(f"ArithmeticError: {BOOM}") == output.count("LookupError: another") == 1


@pytest.mark.parametrize(
    ("deed", "rank", "backend", "workers"),
    [
        (die, 0, None, 0),
        (die, 3, "gloo", 0),
        pytest.param(crash, 2, None, 0, marks=exhaustive),
        pytest.param(die, 1, None, 1, marks=exhaustive),
    ],
)
def test_a_killed_rank(tmp_path, deed, rank, backend, workers):
    output = failing(tmp_path, GRID, Fault(deed, "step", rank), 60, backend, workers)
    assert len(re.findall(rf"Rank {rank} \(process \d+ on \S+\) was killed", output)) == 1
    assert "Traceback" not in output


def with_a_slow_monitor(rank):
    def late(self, link, read=Monitor._read):
        if self._is_running and Path("struck").exists():
            self._changed.wait(0.05)
        else:
            read(self, link)

    Monitor._read = late


def test_a_killed_rank_is_named_though_the_transport_notices_first(tmp_path):
    fault = Fault(die, "step", 1)
    output = ending(Job(tmp_path).fork(2, train, PAIR, fault, prepare=with_a_slow_monitor))
    assert output.count("was killed or has crashed") == 1 and "Traceback" not in output


@exhaustive
def test_a_rank_that_exits_quietly(tmp_path):
    output = failing(tmp_path, GRID, Fault(leave, "step", 1))
    assert output.count("Rank 1 raised SystemExit: 0") == 1
    assert "Traceback" not in output


def export_then_leave():
    time.sleep(2)
    Path("exported").touch()
    leave()


def leaving_at_their_own_pace():
    megapar.monitor.monitor.GRACE_S = 0.2
    train(PAIR, Fault(export_then_leave, "callback", 0, Fault(leave, "callback", 1)))


def test_ranks_that_all_exit_by_choice_may_take_their_time(tmp_path):
    with Job(tmp_path).fork(2, leaving_at_their_own_pace) as job:
        assert job.end() == [0, 0], job.output
    assert (tmp_path / "exported").exists() and "megapar: error" not in job.output


@exhaustive
def test_a_rank_that_exits_quietly_ends_those_that_wait_for_it(tmp_path):
    waits = Fault(wait_as_in_nccl, "callback", 0)
    output = failing(tmp_path, PAIR, Fault(leave, "callback", 1, waits))
    assert output.count("Rank 1 raised SystemExit: 0") == 1


@megapar.monitor.waiting("a collective that nothing breaks off")
def wait_as_in_nccl():
    sleep()


@exhaustive
def test_a_loaders_busy_workers_do_not_hold_up_the_end(tmp_path):
    job = Job(tmp_path).fork(2, with_busy_workers)
    assert_one_traceback(ending(job), 1)


def with_busy_workers():
    row = Rows.__getitem__
    Rows.__getitem__ = lambda rows, index: sleep() if index >= 32 else row(rows, index)
    train(PAIR, Fault(boom, "step", 1), workers=4, samples=96)


def late_boom():
    time.sleep(0.3)
    boom()


def test_ranks_that_wait_for_nobody_are_ended_too(tmp_path):
    """As are those whose GPU waits in NCCL: nothing raises in them."""
    busy = [
        Fault(deed, "callback", rank) for rank, deed in enumerate([sleep, freeze, hold_the_lock])
    ]
    assert_one_traceback(failing(tmp_path, GRID, Fault(late_boom, "callback", 3, *busy)), 3)


@exhaustive
def test_a_clean_up_that_waits_for_the_other_ranks(tmp_path):
    fault = Fault(boom, "step", 1, Fault(dist.barrier, "clean-up", 1))
    assert_one_traceback(failing(tmp_path, PAIR, fault), 1)


def saving_on_exception(layout, fault):
    train(layout, fault, save_on_exception=True)


@exhaustive
def test_a_save_on_exception_to_which_the_others_do_not_come(tmp_path):
    job = Job(tmp_path).fork(2, saving_on_exception, PAIR, Fault(boom, "step", 1))
    assert_one_traceback(ending(job), 1)


@pytest.mark.parametrize("backend", [None, pytest.param("gloo", marks=exhaustive)])
def test_a_stuck_rank_is_named_with_where_each_rank_was(tmp_path, backend):
    layout = Layout(tp=2, pp=2)
    job = Job(tmp_path).fork(4, train, layout, Fault(sleep, "step", 3), 3, backend)
    output = ending(job, after_s=3)
    assert output.count("Traceback") == output.count("Stuck, and waiting for no other rank") == 1
    assert "no other rank: rank 3." in output
    assert re.search(r"rank 3: training batch 2, action F0.0, injection.py:\d+ \(sleep\)", output)
    assert "rank 2: waits in all_reduce on group tp; training batch 2, action F0.0" in output
    assert (
        "ranks 0-1: waits in recv from stage 1 on group pp; training batch 2, action B0.0" in output
    )
    assert "time.sleep(600)" in output


@exhaustive
@pytest.mark.parametrize(("deed", "rank"), [(freeze, 0), (hold_the_lock, 2)])
def test_a_rank_that_cannot_even_answer_is_named_and_ended(tmp_path, deed, rank):
    output = ending(Job(tmp_path).fork(4, train, GRID, Fault(deed, "step", rank), 3), after_s=3)
    assert output.count(f"Stuck, and waiting for no other rank: rank {rank}.") == 1
    assert f"rank {rank}: no answer" in output


def reduce_on_the_world(length=1):
    dist.all_reduce(torch.zeros(length))


def reduce_more():
    reduce_on_the_world(2)


@pytest.mark.parametrize(
    ("deed", "words"), [(dist.barrier, "barrier"), (reduce_more, "size of all")]
)
def test_collectives_of_another_kind_or_size(tmp_path, deed, words):
    fault = Fault(reduce_on_the_world, "callback", 0, Fault(deed, "callback", 1))
    output = failing(tmp_path, PAIR, fault)
    assert output.count("The ranks disagree") == 1
    assert words in output
    assert "waits in all_reduce on group world; test_faults.py" in output


@exhaustive
def test_a_collective_that_one_rank_makes_alone(tmp_path):
    job = Job(tmp_path).fork(2, train, PAIR, Fault(dist.barrier, "callback", 1), 3)
    output = ending(job, after_s=3)
    assert "Every rank waits for another" in output
    assert "rank 1: waits in barrier on group world" in output


def rank_0_goes_on_alone():
    trainer, model = PAIR.trainer(), models.Lit(models.Net())
    trainer.fit(model, PAIR.loader(models.samples(8), 8))
    Path("struck").touch()
    if trainer.is_global_zero:
        trainer.validate(model, PAIR.loader(models.samples(8), 8))


@exhaustive
def test_a_run_that_only_one_rank_starts(tmp_path):
    output = ending(Job(tmp_path).fork(2, rank_0_goes_on_alone))
    assert output.count("Rank 1 has exited, and rank 0 has started a run that needs it") == 1


def own_loop(fault, epilogue_s=0):
    parallel, net = megapar.Parallel(pipeline_model_parallel_size=2), models.Lit(models.Net())
    optimizer = net.configure_optimizers()
    parallel.setup(net, optimizer)
    for number, batch in enumerate(parallel.loader(PAIR.loader(models.samples(16), 8))):
        fault.strike("step", number == 2)
        parallel.forward_backward(net.loss, batch)
        optimizer.step()
    time.sleep(epilogue_s * (parallel.rank == 0))


def test_an_exception_in_a_loop_of_ones_own(tmp_path):
    assert_one_traceback(ending(Job(tmp_path).fork(2, own_loop, Fault(boom, "step", 1))), 1)


def catching_then_going_on():
    megapar.monitor.monitor.GRACE_S = 1
    everywhere = Fault(boom, "callback", 0, Fault(boom, "callback", 1))
    with pytest.raises(ArithmeticError):
        train(PAIR, everywhere)
    train(PAIR, Fault(lambda: time.sleep(1.5), "callback", 1))
    own_loop(Fault(None, None, None), epilogue_s=1.5)


def test_a_job_that_has_not_failed_is_left_alone(tmp_path):
    """All ranks catch an error, one is slow, and one goes on after the others have exited."""
    with Job(tmp_path).fork(2, catching_then_going_on) as job:
        assert job.end() == [0, 0], job.output
    assert "megapar: error" not in job.output


def never_starting():
    Path("struck").touch()
    if os.environ["RANK"] != "2":
        train(Layout(dp=3), Fault(None, None, None), timeout_s=1)


def test_a_rank_that_never_starts_is_named(tmp_path):
    assert "waiting for rank 2 of 3" in ending(Job(tmp_path).fork(3, never_starting), after_s=1)


def without_the_monitor(rank):
    os.environ["MEGAPAR_MONITOR"] = "0"


def test_without_the_monitor_each_rank_speaks_for_itself(tmp_path):
    job = Job(tmp_path).fork(2, train, PAIR, Fault(boom, "step", 1), prepare=without_the_monitor)
    assert ending(job).count("Traceback") == 2


def test_each_host_says_where_to_find_the_cause(tmp_path):
    with hosts(tmp_path) as cluster:
        fault, prepare = Fault(boom, "step", 3), cluster.placing([0, 0, 1, 1])
        output = ending(Job(tmp_path).fork(4, train, GRID, fault, prepare=prepare))
    assert_one_traceback(output, 3)
    assert output.count("Rank 3 on node1 says why") == 1


def until_cut():
    while not Path("cut").exists():
        time.sleep(0.01)


def impatient_of_links(*args):
    megapar.distributed.meeting._LINK_PATIENCE_S = 2
    train(*args)


def test_a_cut_link_is_noticed_long_before_the_time_out(tmp_path):
    with hosts(tmp_path) as cluster:
        fault, prepare = Fault(until_cut, "callback", 3), cluster.placing([0, 0, 1, 1])
        job = Job(tmp_path).fork(4, impatient_of_links, GRID, fault, 600, prepare=prepare)
        job.until((tmp_path / "struck").exists)
        cluster.cut(1)
        (tmp_path / "cut").touch()
        output = ending(job, after_s=2)
    for lost in ("node0", "node1"):  # Each side says so once.
        assert len(re.findall(rf"on {lost}\) has not answered rank \d for 2 s", output)) == 1


SCRIPT = (ROOT / "examples" / "plain_module.py").read_text().replace("devices=4", "devices=2")
DEEDS = {"raise": f"raise ArithmeticError({BOOM!r})", "kill": "__import__('os').abort()"}


@pytest.mark.parametrize(
    ("launcher", "deed", "rank"),
    [
        ("lightning", "raise", 1),
        *(
            pytest.param(*case, marks=exhaustive)
            for case in [
                ("lightning", "raise", 0),
                ("lightning", "kill", 0),
                ("lightning", "kill", 1),
                ("torchrun", "raise", 1),
                ("torchrun", "kill", 0),
            ]
        ),
    ],
)
def test_under_a_launcher(tmp_path, launcher, deed, rank):
    step = "    def training_step(self, numbers: torch.Tensor) -> torch.Tensor:\n"
    fault = (
        f"        if self.global_step == 2 and self.global_rank == {rank}:\n"
        f"            open('struck', 'w'); {DEEDS[deed]}\n"
    )
    script = SCRIPT.replace("tensor_model_parallel_size=2,", "").replace(step, step + fault)
    (tmp_path / "script.py").write_text(script)
    start = [*TORCHRUN, "--nproc-per-node", "2"] if launcher == "torchrun" else []
    with Job(tmp_path).python(*start, "script.py") as job:
        assert job.end() != [0]
        output = ending(job)
    cause = f"ArithmeticError: {BOOM}" if deed == "raise" else "was killed or has crashed"
    if (launcher, deed) == ("torchrun", "kill"):  # It may end the others before they can speak.
        assert output.count(cause) <= 1 and "Signal 6 (SIGABRT) received" in output
    else:
        assert output.count(cause) == 1
    assert "CommError" not in output
