"""Ranks that were given different things all get an error that names the difference."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import megapar
from megapar.distributed.meeting import Meeting
from megapar.lightning import MegatronDataSampler
from tests.support import models
from tests.support.processes import Job
from tests.support.ranks import launch
from tests.support.training import Layout, each, refusal

LAYOUT = Layout(dp=2)


def fit(options=None, model=None, rows=16, batch_size=4, call="fit", **arguments):
    trainer = LAYOUT.trainer(models.PLAIN_OPTIONS | (options or {}), **arguments)
    loader = DataLoader(models.samples(rows), batch_size)
    getattr(trainer, call)(model or models.Lit(models.Net()), loader)
    return trainer.global_step


def sgd(lr):
    return models.Lit(models.Net(), lambda module: torch.optim.SGD(module.parameters(), lr))


def frozen_if(flag):
    model = models.Lit(models.Net())
    model.net.head.requires_grad_(not flag)
    return model


def own_loop(rows):
    parallel = megapar.Parallel()
    for _ in parallel.loader(DataLoader(models.samples(rows), 4), deal=False):
        dist.barrier()


OWN = {"use_distributed_sampler": False}
CASES = {
    "tensor_model_parallel_size is 1 on rank 0, but 2 on rank 1": lambda rank: (
        (Layout(tp=2) if rank else LAYOUT)
        .trainer(models.PLAIN_OPTIONS)
        .fit(models.Lit(models.Net()), [])
    ),
    "fsdp is None on rank 0, but 'megatron' on rank 1": lambda rank: fit(
        {"fsdp": "megatron" if rank else None}
    ),
    "ckpt_parallel_save is True on rank 0, but False": lambda rank: fit(
        {"ckpt_parallel_save": not rank}
    ),
    "gradient_clip_val is 1 on rank 0, but 2": lambda rank: fit(gradient_clip_val=1 + rank),
    "max_steps is 1 on rank 0, but 2": lambda rank: fit(max_steps=1 + rank),
    "checkpoint callbacks is 1 on rank 0, but 0": lambda rank: fit(enable_checkpointing=not rank),
    "the call is trainer.fit on rank 0, but trainer.validate": lambda rank: fit(
        call="validate" if rank else "fit"
    ),
    "micro_batch_size is 1 on rank 0, but 2": lambda rank: megapar.Parallel(
        micro_batch_size=1 + rank
    ),
    "net.norm.weight is [16] torch.float32 on rank 0, but [32] torch.float32": lambda rank: fit(
        model=models.Lit(models.Net(width=16 << rank))
    ),
    "net.blocks.2.norm1.weight is absent on rank 0": lambda rank: fit(
        model=models.Lit(models.Net(layers=2 + rank))
    ),
    "but [37, 16] torch.float32 (frozen) on rank 1": lambda rank: fit(model=frozen_if(rank)),
    "param_groups[0]['lr'] is 0.5 on rank 0, but 1.5": lambda rank: fit(model=sgd(0.5 + rank)),
    "batch_size is 8 on rank 0, but 9": lambda rank: fit(batch_size=8 + rank),
    "the number of batches is 2 on rank 0, but 3": lambda rank: fit(rows=16 + 8 * rank),
    "the number of batches is 4 on rank 0, but 5": lambda rank: fit(rows=16 + rank, **OWN),
    "the number of batches is 2 on rank 0, but 1": lambda rank: fit(
        rows=8 >> rank, max_steps=2, **OWN
    ),
    "the number of batches is 1 on rank 0, but 2": lambda rank: fit(
        rows=4 << rank, call="validate", **OWN
    ),
    "the number of batches is 3 on rank 0, but 4": lambda rank: own_loop(12 + rank),
    "the number of samples is 16 on rank 0, but 17": lambda rank: fit(
        {"data_sampler": MegatronDataSampler(8, 2, 4)}, rows=16 + rank
    ),
}


def refused(layout, name):
    return refusal(CASES[name], int(os.environ["RANK"]))


@pytest.mark.parametrize("words", CASES)
def test_every_rank_is_told(words):
    for message in each(LAYOUT, refused, CASES)[words]:
        assert message.startswith("The ranks disagree on their")
        assert words in message


def stopping_in_time():
    return fit(rows=8 + 4 * int(os.environ["RANK"]), max_steps=2, **OWN)


def test_loaders_may_differ_in_what_the_run_does_not_reach():
    assert launch(2, stopping_in_time) == [2, 2]


def differing(words):
    CASES[words](int(os.environ["RANK"]))


def other_backend():
    fit({"process_group_backend": "gloo" if os.environ["RANK"] == "1" else None})


def other_size():
    os.environ["WORLD_SIZE"] = str(2 + int(os.environ["RANK"]))
    megapar.Parallel()


@pytest.mark.parametrize("words", [next(iter(CASES)), *list(CASES)[8::6]])
def test_the_job_ends_with_one_message(tmp_path, words):
    with Job(tmp_path).fork(2, differing, words) as job:
        assert job.end(30) == [1, 1]
    assert job.output.count("Traceback") == 1
    assert words in job.output.partition("ConfigError: ")[2]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (other_backend, "process_group_backend is 'megapar' on rank 0, but 'gloo' on rank 1"),
        (other_size, "on their number: it is 2 on rank 0, but 3 on rank 1"),
    ],
)
def test_ranks_that_cannot_even_form_a_group(tmp_path, function, words):
    with Job(tmp_path).fork(2, function) as job:
        assert job.end(30) == [1, 1]
    assert words in job.output


def meeting_again(path):
    """A restart finds the store as the last attempt left it, whether that met or not."""
    rank, found = int(os.environ["RANK"]), []
    store = dist.FileStore(str(path), -1)
    for attempt, size in enumerate([3, 4, 2, 3]):
        if rank < size:
            timeout = timedelta(seconds=0.3 if size == 4 else 30)
            try:
                meeting = Meeting(store, rank, size, timeout)
            except megapar.CommError:
                found.append(None)
            else:
                found.append(meeting.store.compare_set("attempt", "", str(attempt)))
        dist.barrier()
    return found


def test_a_meeting_sees_nothing_of_those_before_it(tmp_path):
    first, second, third = launch(3, meeting_again, tmp_path / "store", backend="megapar")
    assert first == second == [b"0", None, b"2", b"3"]
    assert third == [b"0", None, b"3"]
