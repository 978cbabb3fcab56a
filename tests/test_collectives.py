"""The megapar backend against plain PyTorch: each rank computes every rank's input for itself."""

import functools
import itertools
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

from megapar import CommError, ConfigError
from megapar._core import comm
from megapar.distributed.backend import MegaparGroup
from tests.support.ranks import launch

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
COMBINE = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
# Nothing, less than a tile, either side of the switch of algorithm, and several rounds.
COUNTS = [0, 1, 33, 4096, 4097, 300_001]


def sample(seed, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)
    return torch.randint(0, 2 if dtype == torch.bool else 2**62, shape, generator=generator).to(
        dtype
    )


def everyones(*shape, dtype=torch.float32):
    return [sample(rank, *shape, dtype=dtype) for rank in range(dist.get_world_size())]


def reduced(tensors, op=ReduceOp.SUM):
    dtype = wide = tensors[0].dtype
    if dtype.is_floating_point:
        wide = torch.promote_types(dtype, torch.float32)
    total = functools.reduce(COMBINE[op], [tensor.to(wide) for tensor in tensors])
    if op == ReduceOp.AVG:
        total = total.div(len(tensors), rounding_mode=None if dtype.is_floating_point else "trunc")
    return total.to(dtype)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def call(asynchronous, function, *args, **kwargs):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        work = function(*args, async_op=asynchronous, **kwargs)
    if asynchronous:
        work.wait()


def _reductions():
    for dtype, op in itertools.product([*FLOATS, *INTEGERS, torch.bool], COMBINE):
        bitwise = op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
        if (bitwise and dtype in FLOATS) or (op == ReduceOp.AVG and dtype == torch.bool):
            with pytest.raises(ConfigError, match=f"cannot take the {op.name} of"):
                dist.all_reduce(torch.ones(1, dtype=dtype), op)
            continue
        for count in (45, 17_001):
            inputs = everyones(count, dtype=dtype)
            if dtype in FLOATS:
                inputs[0][3] = inputs[-1][40] = float("nan")
            mine = inputs[dist.get_rank()].clone()
            dist.all_reduce(mine, op)
            same(mine, reduced(inputs, op))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_reductions_equal_a_fold_in_rank_order_bit_for_bit(size):
    launch(size, _reductions, backend="megapar")


def _flat_forms(counts, dtype=torch.float32):
    rank, size = dist.get_rank(), dist.get_world_size()
    for count in counts:
        inputs = everyones(size, count, dtype=dtype)
        total, firsts = reduced(inputs), torch.cat([each[0] for each in inputs])
        for asynchronous, in_place in itertools.product([False, True], repeat=2):
            mine = inputs[rank].clone()
            call(asynchronous, dist.all_reduce, mine)
            same(mine, total)

            mine = inputs[rank].clone()
            out = mine[rank] if in_place else mine.new_empty(count)
            call(asynchronous, dist.reduce_scatter_tensor, out, mine.view(-1))
            same(out, total[rank])
            others = [other for other in range(size) if other != rank]
            same(mine[others], inputs[rank][others])

            out = torch.zeros_like(total)
            mine = out[rank].copy_(inputs[rank][0]) if in_place else inputs[rank][0]
            call(asynchronous, dist.all_gather_into_tensor, out.view(-1), mine)
            same(out.view(-1), firsts)

            mine = inputs[rank].clone()
            out = mine if in_place else torch.empty_like(mine)
            call(asynchronous, dist.all_to_all_single, out, mine)
            same(out, torch.stack([each[rank] for each in inputs]))

            mine = inputs[rank].clone()
            call(asynchronous, dist.broadcast, mine, size - 1)
            same(mine, inputs[-1])
            call(asynchronous, dist.barrier)


@pytest.mark.parametrize(
    ("backend", "size", "counts"),
    [
        ("megapar", 1, COUNTS),
        ("megapar", 2, COUNTS),
        ("megapar", 3, COUNTS),
        ("megapar", 8, [1, 40_001]),
        ("strict", 3, COUNTS[:4]),
    ],
)
def test_flat_forms(backend, size, counts):
    launch(size, _flat_forms, counts, backend=backend)


def _list_forms(strided):
    rank, size = dist.get_rank(), dist.get_world_size()

    def held(tensor):
        return torch.empty(*tensor.shape, 2)[..., 0].copy_(tensor) if strided else tensor.clone()

    for count, asynchronous in itertools.product([0, 7, 100_001], [False, True]):
        inputs = everyones(size, count)
        blank, root = torch.zeros(size, count), size - 1
        columns = torch.stack([each[rank] for each in inputs])

        out = held(blank)
        call(asynchronous, dist.all_gather, list(out), held(inputs[rank][rank]))
        same(out, torch.stack([each[i] for i, each in enumerate(inputs)]))

        out = held(blank[0])
        call(asynchronous, dist.reduce_scatter, out, list(held(inputs[rank])))
        same(out, reduced(inputs)[rank])

        out = held(blank)
        call(asynchronous, dist.all_to_all, list(out), list(held(inputs[rank])))
        same(out, columns)

        out = held(inputs[rank])
        call(asynchronous, dist.all_reduce, out)
        same(out, reduced(inputs))

        out = held(inputs[rank])
        call(asynchronous, dist.broadcast, out, root)
        same(out, inputs[root])

        out = held(inputs[rank])
        call(asynchronous, dist.reduce, out, root, ReduceOp.MAX)
        same(out, reduced(inputs, ReduceOp.MAX) if rank == root else inputs[rank])

        out = held(blank)
        parts = list(out) if rank == root else None
        call(asynchronous, dist.gather, held(inputs[rank][root]), parts, root)
        same(out, columns if rank == root else blank)

        out = held(blank[0])
        parts = list(held(inputs[root])) if rank == root else None
        call(asynchronous, dist.scatter, out, parts, root)
        same(out, inputs[root][rank])


@pytest.mark.parametrize(
    ("backend", "size", "strided"),
    [("megapar", 1, False), ("megapar", 3, False), ("megapar", 3, True), ("strict", 3, False)],
)
def test_list_and_rooted_forms(backend, size, strided):
    launch(size, _list_forms, strided, backend=backend)


def _uneven():
    rank = dist.get_rank()
    rows = [[0, 2, 50_000], [3, 0, 1], [0, 0, 4]]  # From the row's rank to the column's.
    inputs = [sample(sender, sum(rows[sender]), 3) for sender in range(3)]
    expected = [each.split(rows[sender])[rank] for sender, each in enumerate(inputs)]
    out = torch.empty_like(torch.cat(expected))
    dist.all_to_all_single(out, inputs[rank], [len(each) for each in expected], rows[rank])
    same(out, torch.cat(expected))

    parts = [torch.empty_like(each) for each in inputs]
    dist.all_gather(parts, inputs[rank])
    same(parts, inputs)


def test_uneven_parts():
    launch(3, _uneven, backend="megapar")


def _objects():
    rank = dist.get_rank()
    expected = [{"rank": "x" * 1000 * each} for each in range(3)]
    everyone, at_root, told = [None] * 3, [None] * 3 if rank == 1 else None, [expected[rank]]
    dist.all_gather_object(everyone, expected[rank])
    dist.gather_object(expected[rank], at_root, dst=1)
    dist.broadcast_object_list(told, src=2)
    assert (everyone, at_root, told) == (expected, expected if rank == 1 else None, expected[2:])


@pytest.mark.parametrize("backend", ["megapar", "strict"])
def test_objects(backend):
    launch(3, _objects, backend=backend)


def _messages_in_order():
    rank, size = dist.get_rank(), dist.get_world_size()
    right, left = (rank + 1) % size, (rank - 1) % size
    counts = [4, 0, 100_001, 3_000_001, 1, 5]  # One is longer than a channel.
    sends = [dist.isend(sample(rank + i, count), right) for i, count in enumerate(counts)]
    dist.barrier()  # Collectives do not wait for messages.
    for i, count in enumerate(counts):
        out = torch.empty(count, 2)[:, 0] if i == 2 else torch.empty(count)
        assert dist.recv(out, left) == left
        same(out, sample(left + i, count))
    assert all(send.wait() for send in sends)


def _messages():
    _messages_in_order()
    rank, size = dist.get_rank(), dist.get_world_size()
    right, left = (rank + 1) % size, (rank - 1) % size
    out = torch.empty(2, 1000)
    batch = [dist.P2POp(dist.irecv, out[i], peer) for i, peer in enumerate([left, rank])]
    batch += [dist.P2POp(dist.isend, sample(rank, 1000), peer) for peer in (right, rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(out, torch.stack([sample(left, 1000), sample(rank, 1000)]))


def test_messages_arrive_in_order_and_wait_for_nothing_else():
    launch(3, _messages, backend="megapar")


def _futures_out_of_order():
    """Rank 0 asks first for the future of the message that comes last."""
    if dist.get_rank() == 0:
        futures = [dist.irecv(torch.empty(1), peer).get_future() for peer in (1, 2)]
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
        for peer in 2, 1:
            dist.send(torch.tensor([float(peer)]), peer)
            assert futures[peer - 1].wait() == [peer]
    else:
        echo = torch.ones(1)
        dist.all_reduce(echo)
        dist.recv(echo, 0)
        dist.send(echo, 0)


def test_the_future_of_a_message_holds_up_no_other():
    launch(3, _futures_out_of_order, backend="megapar", timeout_s=20)


def _without_the_caller():
    """Rank 0 starts everything, then blocks in another group until rank 1 has it all."""
    side, rank = dist.new_group(backend="gloo"), dist.get_rank()
    total, message = sample(rank, 2_000_000), torch.empty(2_000_000)
    if rank == 0:
        small = dist.isend(sample(7, 100_000), 1)
        works = [dist.all_reduce(total, async_op=True), dist.irecv(message, 1)]
        dist.isend(sample(8, 2_000_000), 1)  # Both the work and the tensor are dropped.
        assert small.is_completed() or not dist.group.WORLD.shares_memory
        assert not any(work.is_completed() for work in works)
        dist.barrier(side)
        dist.barrier(side)
        assert all(work.wait() for work in works)
    else:
        dist.barrier(side)
        dist.all_reduce(total)
        dist.recv(message[:100_000], 0)
        dist.recv(message, 0)
        dist.send(message, 0)
        dist.barrier(side)
    same(total, reduced(everyones(2_000_000)))
    same(message, sample(8, 2_000_000))


def test_asynchronous_operations_advance_without_the_caller():
    launch(2, _without_the_caller, backend="megapar", timeout_s=20)


def _sum_of_ranks(group=None):
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total, group=group)
    return total.item()


def _subgroups(local):
    rank = dist.get_rank()
    for backend, layout in [
        ("megapar", [[0, 2], [1, 3]]),
        ("gloo", [[0, 1], [2, 3]]),
        ("megapar", [[0], [1, 2, 3]]),
    ]:
        for ranks in layout:
            group = dist.new_group(ranks, backend=backend, use_local_synchronization=local)
            if rank in ranks:
                assert isinstance(group, MegaparGroup) == (backend == "megapar")
                assert _sum_of_ranks(group) == sum(ranks)
                last = torch.tensor(rank)
                dist.broadcast(last, ranks[-1], group)
                assert last == ranks[-1]
    assert _sum_of_ranks() == 6


@pytest.mark.parametrize(("world", "local"), [("megapar", False), ("gloo", True)])
def test_subgroups(world, local):
    launch(4, _subgroups, local, backend=world)


def _again_and_again(path):
    rank = int(os.environ["RANK"])
    store = dist.FileStore(path, 2)  # It keeps every key, as torchrun's does.
    for _ in range(3):
        dist.init_process_group("megapar", store=store, rank=rank, world_size=2)
        for _ in range(2):
            group = dist.new_group([0, 1], use_local_synchronization=True)
            assert group.shares_memory
            assert _sum_of_ranks(group) == _sum_of_ranks() == 1
            dist.destroy_process_group(group)
        dist.destroy_process_group()


def test_groups_can_be_destroyed_and_made_again(tmp_path):
    launch(2, _again_and_again, str(tmp_path / "store"), timeout_s=20)


def _one_is_hidden():
    """To rank 2, the first rank's address names nothing, as if /proc hid it."""
    real = comm.Communicator
    if os.environ["RANK"] == "2":
        comm.Communicator = lambda rank, names, address, spin_s: real(
            rank, names, address and f"other{address}", spin_s
        )
    dist.init_process_group("megapar")
    near = dist.new_group([0, 1])
    assert not dist.group.WORLD.shares_memory
    assert dist.get_rank() == 2 or near.shares_memory

    _flat_forms([0, 1, 1001])
    _uneven()
    _objects()


def test_a_group_that_cannot_share_memory_uses_gloo():
    launch(3, _one_is_hidden, timeout_s=20)


def _without_shared_memory():
    def refuse(*_):
        raise CommError("Cannot share memory.")

    comm.Communicator = refuse
    dist.init_process_group("megapar")
    assert not dist.group.WORLD.shares_memory
    _flat_forms([0, 4097], torch.bfloat16)
    _list_forms(strided=False)
    with pytest.raises(ConfigError, match="cannot send a message to itself"):
        dist.isend(torch.ones(1), 0)
    dist.destroy_process_group()


def test_a_group_of_one_needs_no_shared_memory():
    launch(1, _without_shared_memory, timeout_s=20)


def _through_gloo():
    comm.MAX_RANKS = 1
    dist.init_process_group("megapar")
    assert not dist.group.WORLD.shares_memory
    _reductions()
    _list_forms(strided=True)
    _messages_in_order()
    _callers_in_cpp()
    _bad_arguments()


def test_operations_mean_the_same_through_gloo():
    launch(2, _through_gloo, timeout_s=20)


def _callers_in_cpp():
    warnings.simplefilter("ignore", FutureWarning)  # torch 2.13 renames some of these.
    rank, inputs = dist.get_rank(), everyones(4, 3)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
    for _ in range(3):
        model.zero_grad()
        model(inputs[rank]).sum().backward()
        torch.testing.assert_close(model.module.weight.grad[0], torch.cat(inputs).sum(0) / 2)

    mesh = init_device_mesh("cpu", (2,))
    same(functional.all_reduce(inputs[rank], "sum", mesh) + 0, reduced(inputs))
    same(functional.all_gather_tensor(inputs[rank], 0, mesh) + 0, torch.cat(inputs))
    part = functional.reduce_scatter_tensor(inputs[rank], "sum", 0, mesh)
    same(part + 0, reduced(inputs).chunk(2)[rank])


@pytest.mark.parametrize("backend", ["megapar", "strict"])
def test_ddp_and_functional_collectives(backend):
    launch(2, _callers_in_cpp, backend=backend, timeout_s=20)


def _older_names():
    group, rank, inputs = dist.group.WORLD, dist.get_rank(), everyones(2)
    whole, part, swapped = torch.empty(4), torch.empty(1), torch.empty(2)
    group._allgather_base(whole, inputs[rank]).wait()
    group._reduce_scatter_base(part, inputs[rank]).wait()
    group.alltoall_base(swapped, inputs[rank], [], []).wait()
    same(whole, torch.cat(inputs))
    same(part[0], reduced(inputs)[rank])
    same(swapped, torch.stack(inputs)[:, rank])


def test_the_method_names_of_older_torch():
    launch(2, _older_names, backend="megapar")


def _bad_arguments():
    ones, world = torch.ones, dist.group.WORLD
    flat = ones(8)
    for message, function, *args in [
        ("5 elements, which 2 ranks cannot share", dist.all_gather_into_tensor, ones(5), ones(2)),
        ("3 elements in the input but 2 in", dist.reduce_scatter_tensor, ones(2), ones(6)),
        ("not int64 and float32", dist.all_gather_into_tensor, ones(2), ones(1).long()),
        ("overlap", dist.all_gather_into_tensor, flat, flat[1:5]),
        ("each of 2 ranks, but has 1", dist.all_gather, [ones(2)], ones(1)),
        (r"input_split_sizes=\[1, 2\]", dist.all_to_all_single, ones(4), ones(4), None, [1, 2]),
        ("PREMUL_SUM is not supported", dist.all_reduce, flat, dist._make_nccl_premul_sum(2.0)),
        ("needs the sender's rank", dist.recv, flat),
        ("rank 2 of a group of 2", world.send, [flat], 2, 0),
        ("on the CPU", dist.all_reduce, ones(1, device="meta")),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*args)
    assert _sum_of_ranks() == 1


def test_bad_arguments_are_refused_and_leave_the_group_usable():
    launch(2, _bad_arguments, backend="megapar")


def test_the_extension_refuses_nonsense():
    for rank, names, address in [(0, (), None), (2, (0, 1), "a@b"), (1, (0, 1), "nonsense")]:
        with pytest.raises(ConfigError):
            comm.Communicator(rank, names, address, 0.0)
    with pytest.raises(ConfigError, match="at most 128"):
        comm.Communicator(0, tuple(range(500)), None, 0.0)
    alone, one = comm.Communicator(0, (0,), None, 0.0), (torch.ones(1),)
    for kind, inputs, reduction in [
        (-1, one, comm.SUM),
        (comm.ALL_REDUCE, one, 99),
        (comm.ALL_REDUCE, (), comm.SUM),
        (comm.ALL_REDUCE, one * 500, comm.SUM),
        (comm.ALL_REDUCE, (None,), comm.SUM),
    ]:
        with pytest.raises((TypeError, ValueError)):
            alone.start(kind, inputs, one, reduction, 0, 0)
