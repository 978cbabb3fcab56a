"""The megapar backend across hosts: the same results, fewer bytes, and failures that name ranks."""

import os
import resource
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from megapar import CommError, ConfigError
from megapar._core import comm
from megapar.distributed import two_level
from megapar.distributed.gloo import Network, open_gloo
from tests import test_collective_faults as faults
from tests import test_collectives as bodies
from tests.support import ranks
from tests.support.hosts import INTERFACE, hosts, nbytes_sent_in
from tests.support.processes import Job
from tests.test_collective_faults import error_of
from tests.test_collectives import everyones, reduced, same

exhaustive = pytest.mark.exhaustive
SECOND = timedelta(seconds=1)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with hosts(tmp_path_factory.mktemp("hosts"), 3) as made:
        yield made


def launch(cluster, where, function, *args):
    return cluster.launch(where, function, *args, backend="megapar", timeout_s=100)


def _on_three_ranks():
    assert not dist.group.WORLD.shares_memory
    bodies._reductions()
    bodies._flat_forms([0, 1, 4097])
    bodies._list_forms(strided=False)
    bodies._uneven()
    bodies._objects()
    bodies._messages()
    bodies._futures_out_of_order()


@pytest.mark.parametrize("where", [(0, 0, 1), pytest.param((0, 1, 2), marks=exhaustive)], ids=str)
def test_operations_mean_what_they_do_on_one_host(cluster, where):
    """In these two layouts, host by host is also rank by rank."""
    launch(cluster, where, _on_three_ranks)


def _on_two_ranks():
    faults._fork()  # First: a child cannot destroy a group of torch's own gloo.
    bodies._without_the_caller()
    bodies._callers_in_cpp()
    bodies._older_names()
    bodies._bad_arguments()
    with torch.inference_mode():
        bodies._flat_forms([5], torch.bfloat16)


@exhaustive
def test_so_do_asynchronous_operations_refusals_and_forks(cluster):
    launch(cluster, (0, 1), _on_two_ranks)


def _in_any_order(where):
    rank, size = dist.get_rank(), len(where)
    bodies._flat_forms([0, 1, 4097], torch.int32)
    for dtype in torch.float32, torch.bfloat16:
        inputs = everyones(size, 3001, dtype=dtype)
        by_host = {host: [] for host in where}
        for host, each in zip(where, inputs, strict=True):
            by_host[host].append(each.float())
        total = reduced(list(map(reduced, by_host.values()))).to(dtype)

        # All are under way together, and each reads what the one before has written.
        mine, share, whole = inputs[rank].clone(), total[0] * 0, total * 0
        works = [
            dist.reduce_scatter(share, list(mine), async_op=True),
            dist.all_gather(list(whole), share, async_op=True),
            dist.all_reduce(mine, async_op=True),
            dist.broadcast(mine, size - 2, async_op=True),
        ]
        assert all(work.wait() for work in reversed(works))
        same([share, whole, mine], [total[rank], total, total])


@pytest.mark.parametrize(
    "where", [(1, 0, 2, 0, 1), pytest.param((0, 1, 1, 1), marks=exhaustive)], ids=str
)
def test_ranks_may_lie_on_hosts_in_any_order_and_number(cluster, where):
    launch(cluster, where, _in_any_order, where)


def _in_stretches():
    two_level._STRETCH_NBYTES = 12_000  # Only the last of a tensor goes the way of few bytes.
    lengths, total_of_host = [], two_level._total_of_host

    def counting(route, op, input, is_spare):
        lengths.append(len(input))
        return total_of_host(route, op, input, is_spare)

    two_level._total_of_host = counting
    rank = dist.get_rank()
    for dtype in torch.float32, torch.bfloat16:
        bodies._flat_forms([0, 1, 4097], dtype)
    inputs, counts = everyones(5000), [1200, 0, 3800]
    total, mine = reduced(inputs), inputs[rank].clone()
    lengths.clear()
    dist.reduce(mine, 1)
    same(mine, total if rank == 1 else inputs[rank])

    parts = list(inputs[rank].clone().split(counts))
    share = parts[2][: counts[rank]]  # It begins where the longest part does.
    dist.reduce_scatter(share, parts)
    same(share, total.split(counts)[rank])
    assert lengths == [3000, 2000, 2000, 1200, 1000, 800]
    with pytest.raises(ConfigError, match="overlap, but not part for part"):
        dist.reduce_scatter(mine[rank + 1 :][:10], [*mine[:20].split(10), torch.ones(10)])


def test_a_long_reduction_goes_a_stretch_at_a_time(cluster):
    launch(cluster, (0, 0, 1), _in_stretches)


def _traffic(backend):
    """Return how many times the tensor's size this host sends, in each operation."""
    group, rank = dist.new_group(backend=backend), dist.get_rank()
    flat, found = torch.ones(1 << 20), {}
    share = flat.chunk(4)[rank].clone()
    for name, operation in {
        "all_reduce": lambda: dist.all_reduce(flat, group=group),
        "reduce_scatter": lambda: dist.reduce_scatter(share, list(flat.chunk(4)), group=group),
        "all_gather": lambda: dist.all_gather(list(flat.chunk(4)), share, group),
        "broadcast": lambda: dist.broadcast(flat, 1, group),
        "send": lambda: (dist.send if rank < 2 else dist.recv)(flat, (rank + 2) % 4, group),
    }.items():
        # The least of several, since on a busy machine TCP sends some packets twice.
        found[name] = round(min(nbytes_sent_in(operation) for _ in range(5)) / flat.nbytes, 1)
    return found


def test_a_host_sends_one_hosts_worth(cluster):
    """Ranks 0 and 2 are on the first host, so neighbours in a ring are all far apart."""
    first, second, *_ = launch(cluster, (0, 1, 0, 1), _traffic, "megapar")
    least = {"all_reduce": 1, "reduce_scatter": 0.5, "all_gather": 0.5, "send": 0}
    assert (first, second) == (least | {"broadcast": 0}, least | {"broadcast": 1})


def _disagreements():
    """The groups leave out rank 0, so messages must use global ranks. Rank 3 is the odd one."""
    ones, odd = torch.ones(4), dist.get_rank() == 3
    ragged = [torch.ones(count) for count in ((1, 3, 2) if odd else (3, 1, 2))]
    cases = {
        "kind": (dist.broadcast, ones, 1) if odd else (dist.all_reduce, ones),
        "size": (dist.all_reduce, torch.ones(100_000) if odd else ones),
        "dtype": (dist.all_reduce, ones.int() if odd else ones),
        "op": (dist.all_reduce, ones, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        "root": (dist.broadcast, ones, 2 if odd else 1),
        "parts": (dist.all_gather, ragged, ragged[dist.get_rank() - 1]),
        "pair": (
            dist.gather,
            torch.ones(5 if odd else 4),
            [ones] * 3 if dist.get_rank() == 1 else None,
            1,
        ),
    }
    messages = {}
    for case, (function, *args) in cases.items():
        group = dist.new_group([1, 2, 3])
        if dist.get_rank() == 0:
            continue
        with pytest.raises(CommError) as caught:
            function(*args, group=group)
            dist.barrier(group)  # A rank whose own part of a gather was right hears of it here.
        messages[case] = str(caught.value)
        assert ones.eq(1).all()
        assert error_of(dist.barrier, group) == messages[case]
    return messages


@pytest.mark.parametrize(
    "where", [(0, 0, 0, 1), pytest.param((0, 1, 0, 1), marks=exhaustive)], ids=["far", "near"]
)
def test_ranks_that_disagree_all_get_an_error(cluster, where):
    for messages in launch(cluster, where, _disagreements)[1:]:
        for case, words in {
            "kind": "rank 1 called all_reduce(float32, SUM), but rank 3 called broadcast(",
            "size": "rank 1 has 4 elements, but rank 3 has 100000 elements.",
            "dtype": "rank 3 called all_reduce(int32, SUM)",
            "op": "rank 3 called all_reduce(float32, MAX)",
            "root": "rank 3 called broadcast(float32, root 2)",
            "parts": "size of all_gather(float32): rank 1 has 6 elements in uneven parts",
            "pair": "rank 3 sent 5 elements of float32 in gather, but rank 1 expects 4 ",
        }.items():
            assert words in messages[case]


def _unexpected_messages(receiver):
    messages = []
    for count, dtype, tag in (3, None, 0), (5, None, 0), (4, torch.int32, 0), (4, None, 7):
        group = dist.new_group()
        with pytest.raises(CommError) as caught:
            if dist.get_rank() == 0:
                dist.send(torch.ones(4), receiver, group)
            if dist.get_rank() == receiver:
                dist.recv(torch.empty(count, dtype=dtype), 0, group, tag)
            dist.barrier(group)
        messages.append(str(caught.value))
    return messages


@pytest.mark.parametrize("receiver", [2, pytest.param(1, marks=exhaustive)], ids=["far", "near"])
def test_a_message_must_be_what_its_receiver_expects(cluster, receiver):
    for messages in launch(cluster, (0, 0, 1), _unexpected_messages, receiver):
        words = f"rank 0 sent 4 elements of float32 with tag 0, but rank {receiver} expects"
        assert [words in message for message in messages] == [True] * 4, messages


def _stall(late):
    group = dist.new_group()
    group.set_timeout(SECOND)
    dist.barrier()
    if dist.get_rank() == late:
        dist.barrier()
    message = error_of(dist.all_reduce, torch.ones(1), group=group)
    if dist.get_rank() != late:
        dist.barrier()
    return message


@pytest.mark.parametrize("late", [3, *(pytest.param(rank, marks=exhaustive) for rank in (0, 4))])
def test_every_host_learns_which_rank_is_late(cluster, late):
    where = 0, 0, 1, 1, 2
    for message in launch(cluster, where, _stall, late):
        assert message.endswith(f"1 s in all_reduce, waiting for rank {late} on node{where[late]}.")


def _on_many_hosts(late=None):
    """As if each rank were a host."""
    comm.MAX_RANKS = 1
    dist.init_process_group("megapar")
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 4, 1024))
    group = dist.new_group()
    sends, send = [], Network.send
    Network.send = lambda *args: sends.append(1) or send(*args)
    number = torch.tensor([dist.get_rank(), 10 ** dist.get_rank()])
    dist.all_reduce(number, group=group)
    assert (number.tolist(), len(sends)) == ([21, 1111111], 2 * 3)
    return late and _stall(late)


def test_seven_hosts_agree_in_three_rounds_and_need_no_higher_limit_on_files():
    assert ranks.launch(7, _on_many_hosts) == [None] * 7


def _short_of_files(interfaces, free):
    """gloo would get as far as listening."""
    os.environ["GLOO_SOCKET_IFNAME"] = interfaces
    store, most = (
        dist.distributed_c10d._get_default_store(),
        len(os.listdir("/proc/self/fd")) + free,
    )
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return os.getpid(), error_of(open_gloo, store, dist.get_rank(), 3, 20 * SECOND)


@pytest.mark.parametrize(("interfaces", "free"), [("lo", 4), ("lo,lo,lo", 14)])
def test_one_ranks_lack_of_descriptors_is_an_error_on_all(interfaces, free):
    found = ranks.launch(3, _short_of_files, interfaces, free, backend="megapar")
    for _, message in found:
        assert message.startswith(f"Process {found[1][0]} on ") and "ulimit -Hn" in message


@exhaustive
def test_seven_hosts_all_learn_who_is_late():
    for message in ranks.launch(7, _on_many_hosts, 4):
        assert "1 s in all_reduce, waiting for rank 4 on " in message


def _killed(victim):
    dist.init_process_group("megapar")
    dist.barrier()
    if dist.get_rank() == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    print(error_of(dist.all_reduce, torch.ones(1)) + "\n", end="", flush=True)


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ((0, 0, 1), "has lost its connection to rank 2 on node1 in all_reduce"),
        pytest.param(
            (0, 1, 1),
            "Rank 2 has exited or was killed, while rank 1 waits for it in all_reduce.",
            marks=exhaustive,
        ),
    ],
    ids=["alone", "beside another"],
)
def test_every_host_learns_which_rank_was_killed(cluster, tmp_path, where, words):
    with Job(tmp_path) as job:
        assert job.fork(3, _killed, 2, prepare=cluster.placing(where)).end(60) == [0, 0, -9]
        assert [words in line for line in job.output.splitlines()] == [True, True], job.output


def _cut(folder):
    dist.init_process_group("megapar")
    groups, rank = [dist.new_group() for _ in "12"], dist.get_rank()
    for group in groups:
        group.set_timeout(SECOND)
    dist.barrier()
    print("ready\n", end="", flush=True)
    while not (folder / "cut").exists():
        time.sleep(0.01)
    errors = [
        error_of(dist.all_reduce, torch.ones(1 << 20), group=groups[0]),
        error_of(dist.send if rank < 2 else dist.recv, torch.ones(4), rank ^ 2, groups[1]),
    ]
    (folder / f"errors-{rank}").write_text("\n".join(errors))


def test_across_a_cut_link_each_rank_names_the_other_side(tmp_path):
    with hosts(tmp_path) as cluster, Job(tmp_path) as job:
        job.fork(4, _cut, tmp_path, prepare=cluster.placing((0, 0, 1, 1))).until_printed("ready", 4)
        cluster.cut(1)
        (tmp_path / "cut").touch()
        assert job.end(60) == [0] * 4, job.output
    for rank in range(4):
        collective, message = (tmp_path / f"errors-{rank}").read_text().splitlines()
        far, host, verb = ((2, 3), "node1", "send") if rank < 2 else ((0, 1), "node0", "recv")
        named = [f"rank {other} on {host}" for other in far]
        assert collective.endswith(f"after 1 s in all_reduce, waiting for {', '.join(named)}.")
        assert message.endswith(tuple(f"after 1 s in {verb}, waiting for {x}." for x in named))


def _interrupt():
    group = dist.new_group()
    if dist.get_rank() == 0:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            dist.barrier(group)
    dist.barrier()
    return error_of(dist.barrier, group)


@exhaustive
def test_ctrl_c_interrupts_a_wait(cluster):
    expected = "Rank 0 was interrupted in barrier, waiting for rank 1 on node1."
    assert launch(cluster, (0, 1), _interrupt) == [expected] * 2


def _held():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def _made_and_destroyed():
    dist.barrier()
    counts = []
    for _ in range(5):
        group = dist.new_group()
        dist.barrier(group)
        pending = dist.irecv(torch.empty(1), (dist.get_rank() + 1) % 3, group)
        dist.barrier()
        dist.destroy_process_group(group)
        error_of(pending.wait)
        dist.barrier()
        counts.append(_held())
    files, threads = (last - first for first, last in zip(counts[0], counts[-1], strict=True))
    # The default group starts one thread when a request first has to wait, in whichever round.
    assert files <= 0 and threads <= 1, counts
    dist.irecv(torch.empty(1), (dist.get_rank() + 1) % 3)


@exhaustive
def test_a_destroyed_group_leaves_no_thread_or_descriptor(cluster):
    launch(cluster, (0, 0, 1), _made_and_destroyed)


def _unfinished():
    dist.init_process_group("megapar")
    dist.irecv(torch.empty(1), 1 - dist.get_rank()).get_future()
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(10**6), async_op=True)


@exhaustive
def test_a_program_exits_cleanly_with_work_unfinished(cluster, tmp_path):
    with Job(tmp_path) as job:
        statuses = job.fork(2, _unfinished, prepare=cluster.placing((0, 1))).end(60)
        assert (statuses, job.output) == ([0, 0], "")


def _by_name(interface):
    os.environ["MASTER_ADDR"] = "node0"
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        dist.init_process_group("megapar", timeout=20 * SECOND)
    except CommError as error:
        return str(error)
    return bodies._sum_of_ranks()


@pytest.mark.parametrize("interface", [None, pytest.param(INTERFACE, marks=exhaustive)])
def test_hosts_whose_names_mean_loopback_to_themselves(tmp_path, interface):
    with hosts(tmp_path) as cluster:
        cluster.resolve(own="127.0.1.1")
        assert cluster.launch((0, 0, 1), _by_name, interface) == [3] * 3


@exhaustive
def test_the_interface_that_is_asked_for_is_used(cluster):
    for message in cluster.launch((0, 1), _by_name, "none0"):
        assert "cannot connect to the other ranks from GLOO_SOCKET_IFNAME=none0" in message


def _a_strangers_memory():
    """The other rank's name, with a process number and descriptor that hold a group here."""
    own, addresses = comm.Communicator(0, (0, 1), None, 0.0), [None, None]
    dist.all_gather_object(addresses, own.address())
    name = addresses[1 - dist.get_rank()].partition("@")[0]
    return error_of(comm.Communicator, 1, (0, 1), f"{name}@{own.address().partition('@')[2]}", 0.0)


@exhaustive
def test_an_address_from_another_host_opens_nothing_here(cluster):
    for message in launch(cluster, (0, 1), _a_strangers_memory):
        assert "on another host or hidden" in message
