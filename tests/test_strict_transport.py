"""Each rule of the strict transport stops a program that the lenient backend lets through."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from megapar import CommError
from tests.support.ranks import launch
from tests.support.strict import RuleError


def _both_send_first(group, peer):
    dist.send(torch.ones(1), peer, group)
    dist.recv(torch.empty(1), peer, group)


def _both_post_the_receive_first(group, peer):
    received = dist.irecv(torch.empty(1), peer, group)
    dist.isend(torch.ones(1), peer, group).wait()
    received.wait()


def _a_collective_overtakes_a_send(group, peer):
    if peer == 1:
        sent = dist.isend(torch.ones(1), peer, group)
        dist.barrier(group)
        sent.wait()
    else:
        dist.barrier(group)
        dist.recv(torch.empty(1), peer, group)


def _modifies_a_send(group, peer):
    tensor = torch.ones(1)
    if peer == 0:
        return dist.recv(tensor, peer, group)
    sent = dist.isend(tensor, peer, group)
    tensor.zero_()
    sent.wait()


def _writes_to_an_output(group, peer):
    tensor = torch.ones(1)
    work = dist.all_reduce(tensor, group=group, async_op=True)
    tensor.zero_()
    work.wait()


def _passes_a_view_with_gaps(group, peer):
    dist.all_reduce(torch.ones(4)[::2], group=group)


def _reduces_bits(group, peer):
    dist.all_reduce(torch.ones(1, dtype=torch.int32), dist.ReduceOp.BOR, group)


def _outcomes(program):
    peer = 1 - dist.get_rank()
    strict = dist.new_group(backend="strict")
    strict.set_timeout(timedelta(seconds=0.3))
    program(dist.group.WORLD, peer)
    dist.barrier()
    try:
        program(strict, peer)
    except CommError as error:
        return error


@pytest.mark.parametrize(
    "program", [_both_send_first, _both_post_the_receive_first, _a_collective_overtakes_a_send]
)
def test_what_would_deadlock_under_nccl_times_out(program):
    for error in launch(2, _outcomes, program, backend="megapar", timeout_s=20):
        assert "timed out after 0.3 s" in str(error)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (_modifies_a_send, "modified before wait()"),
        (_writes_to_an_output, "modified before wait()"),
        (_passes_a_view_with_gaps, "contiguous"),
        (_reduces_bits, "bitwise"),
    ],
)
def test_what_nccl_refuses_or_races_on_is_an_error(program, words):
    error, _ = launch(2, _outcomes, program, backend="megapar", timeout_s=20)
    assert isinstance(error, RuleError)
    assert words in str(error)


def _poisoned():
    rank = dist.get_rank()
    floats, integers, message = torch.ones(3), torch.ones(3, dtype=torch.int64), torch.ones(3)
    gathered = torch.ones(2, 3)
    works = [
        dist.all_reduce(floats, async_op=True),
        dist.all_reduce(integers, async_op=True),
        dist.all_gather(list(gathered), gathered[rank], async_op=True),
        dist.irecv(message, 0) if rank else dist.isend(message, 1),
    ]
    dist.barrier()
    assert all(work.is_completed() for work in works)
    assert floats.isnan().all() and (integers < -(2**60)).all()
    assert gathered[1 - rank].isnan().all() and gathered[rank].eq(1).all()
    assert message.isnan().all() == (rank == 1)
    assert all(work.wait() for work in works)
    assert torch.cat([floats, integers, 2 * message, *(2 * gathered)]).eq(2).all()
    assert floats._version == 0  # Autograd sees no more than it would under NCCL.


def test_an_output_is_junk_until_it_is_waited_for():
    launch(2, _poisoned, backend="strict", timeout_s=20)


def _late_receive():
    side = dist.new_group(backend="megapar")
    if dist.get_rank() == 0:
        sent = dist.isend(torch.ones(1), 1)
        time.sleep(0.1)
        assert not sent.is_completed()
        dist.barrier(side)
        dist.barrier(side)  # The send needs no help from this thread.
        sent.wait()
    else:
        dist.barrier(side)
        dist.recv(torch.empty(1), 0)
        dist.barrier(side)


def test_a_send_finishes_when_its_receive_is_posted():
    launch(2, _late_receive, backend="strict", timeout_s=20)


def _mismatch(count, dtype):
    if dist.get_rank() == 0:
        with pytest.raises(CommError, match="rank 0 sent 4 elements of float32"):
            dist.send(torch.ones(4), 1)
            dist.barrier()
    else:
        with pytest.raises(CommError, match=f"rank 1 expects {count} of"):
            dist.recv(torch.empty(count, dtype=dtype), 0)


@pytest.mark.parametrize(("count", "dtype"), [(5, torch.float32), (4, torch.int32)])
def test_sizes_and_dtypes_must_match(count, dtype):
    launch(2, _mismatch, count, dtype, backend="strict", timeout_s=20)


def _ring():
    rank, size = dist.get_rank(), dist.get_world_size()
    token = torch.tensor([float(rank)])
    for _ in range(3):
        sent, token = token, torch.empty(1)
        batch = [
            dist.P2POp(dist.isend, sent, (rank + 1) % size),
            dist.P2POp(dist.irecv, token, (rank - 1) % size),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
    return token.item()


def test_a_batch_runs_as_one_group():
    assert launch(4, _ring, backend="strict", timeout_s=20) == [1, 2, 3, 0]
