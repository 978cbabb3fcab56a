"""Collectives in two levels: within each host, and among the first ranks of the hosts.

Those leaders carry one host's worth of a reduction, an all-gather or a broadcast over the network.
Ranks are combined in rank order within a host, and then hosts in the order of their leaders.
Parts that only one rank wants, such as those of an all-to-all, go straight to it.
"""

import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from megapar._core import comm
from megapar.distributed.operation import Operation, Parts
from megapar.distributed.route import Route
from megapar.errors import CommError

__all__ = ["perform"]

_NOTE_NBYTES = 128
_FEW_NBYTES = 8192  # Up to here, messages cost more than giving each leader the whole.
# A reduction goes a stretch at a time. Temporaries as large as the tensor would be new pages in
# every call, and a third of its time. Among many hosts a stretch grows, or messages would be tiny.
_STRETCH_NBYTES, _STRETCH_HOSTS = 8 << 20, 8
_THROUGH_THE_LEADER = (comm.ALL_REDUCE, comm.REDUCE, comm.REDUCE_SCATTER, comm.ALL_GATHER)
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_COMBINE: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    comm.SUM: torch.add,
    comm.PRODUCT: torch.mul,
    comm.MIN: torch.minimum,
    comm.MAX: torch.maximum,
    comm.BAND: torch.bitwise_and,
    comm.BOR: torch.bitwise_or,
    comm.BXOR: torch.bitwise_xor,
}


def perform(route: Route, op: Operation) -> None:
    """Return once this rank's part of `op` is done. Nothing is written unless the ranks agree."""
    route.doing, route.is_relayed = op.name, False
    if op.kind in (comm.SEND, comm.RECV):
        return _deliver(route, op, op.sent, f"with tag {op.tag}")
    _agree(route, op)
    match op.kind:
        case comm.BROADCAST:
            _broadcast(route, op.outputs[0], op.peer)
        case comm.ALL_REDUCE | comm.REDUCE:
            (input,) = op.inputs
            for at in _stretches(route, op):
                result = op.outputs[0][at] if op.outputs else torch.empty_like(input[at])
                _all_reduce(route, op, input[at], result)
        case comm.REDUCE_SCATTER:
            for at in _stretches(route, op):
                parts = {rank: part[at] for rank, part in op.sent.items()}
                _reduce_scatter(route, op, parts, op.outputs[0][at])
        case comm.ALL_GATHER:
            _all_gather(route, op)
        case comm.GATHER | comm.SCATTER | comm.ALL_TO_ALL:
            route.is_relayed, sent = False, op.sent
            if _storages(op.inputs) & _storages(op.outputs):
                sent = {rank: part.clone() for rank, part in sent.items()}
            _deliver(route, op, sent, f"in {op.name}")


def _agree(route: Route, op: Operation) -> None:
    """Wait for every rank, and check that it makes this call."""
    hosts = route.hosts
    own = f"{op.call(hosts.names)}|{op.extent()}"

    def compare(notes: dict[int, str]) -> None:
        first = min(notes)
        for other, note in notes.items():
            if note != notes[first]:
                pair = hosts.names[first], hosts.names[other]
                raise _disagreement(*pair, *notes[first].split("|"), *note.split("|"))

    compare(_trade_notes(route, dict.fromkeys(hosts.near, own), hosts.near))
    route.is_relayed = True
    if hosts.leads:
        rows = _of_all_leaders(route, _as_note(own))
        if not (rows == rows[0]).all():
            compare(dict(zip(hosts.by_leader, map(_as_text, rows), strict=True)))
    if op.kind not in _THROUGH_THE_LEADER:  # There, the others wait for its verdict anyway.
        route.within_host(comm.BARRIER)


def _disagreement(
    first: int, other: int, call: str, extent: str, other_call: str, other_extent: str
) -> CommError:
    if call == other_call:
        return CommError(
            f"The ranks disagree on the size of {call}: rank {first} has {extent}, but rank "
            f"{other} has {other_extent}."
        )
    return CommError(
        f"The ranks disagree: rank {first} called {call}, but rank {other} called {other_call}. "
        "Every rank of a group must make the same collective calls in the same order."
    )


def _deliver(route: Route, op: Operation, sent: Parts, context: str) -> None:
    """Move parts straight from rank to rank, once each receiver has checked what is coming."""

    def label(part: Tensor) -> str:
        return f"{part.numel()} elements of {op.dtype_name} {context}"

    names = route.hosts.names
    labels = {rank: label(part) for rank, part in sent.items()}
    for rank, note in _trade_notes(route, labels, op.received).items():
        if note != label(op.received[rank]):
            raise CommError(
                f"The ranks disagree: rank {names[rank]} sent {note}, but rank "
                f"{names[route.hosts.rank]} expects {label(op.received[rank])}."
            )
    route.exchange(sent, op.received)


def _trade_notes(route: Route, sent: dict[int, str], senders: Iterable[int]) -> dict[int, str]:
    inbox = {rank: _as_note("") for rank in senders}
    route.exchange({rank: _as_note(text) for rank, text in sent.items()}, inbox)
    return {rank: _as_text(note) for rank, note in inbox.items()}


def _of_all_leaders(route: Route, own: Tensor) -> Tensor:
    """Return each leader's `own` as a row, with log2(hosts) messages each (Bruck et al., 1997)."""
    leaders = list(route.hosts.by_leader)
    count, place = len(leaders), leaders.index(route.hosts.rank)
    rows = own.expand(count, -1).clone(memory_format=torch.contiguous_format)
    for number in range(route.rounds):
        route.round, known = number, 1 << number
        new = rows[known : 2 * known]
        sent = {leaders[place - known]: rows[: len(new)].flatten()}
        route.exchange(sent, {leaders[(place + known) % count]: new.flatten()})
    route.round = 0
    return rows.roll(place, 0)


def _broadcast(route: Route, tensor: Tensor, root: int) -> None:
    """The root's host sends everything once: a piece to each other host, which passes it on."""
    hosts = route.hosts
    source = next(leader for leader, ranks in hosts.by_leader.items() if root in ranks)
    others = [leader for leader in hosts.by_leader if leader != source]
    pieces = dict(zip(others, tensor.tensor_split(len(others)), strict=True)) if others else {}
    if root in hosts.near:
        given = tensor if hosts.rank == root else None
        route.within_host(comm.BROADCAST, given, tensor, root=root)
        if hosts.leads:
            route.exchange(pieces, {})
        return
    if hosts.leads:
        route.exchange({}, {source: pieces[hosts.rank]})
        _pass_around(route, pieces)
    _hand_out(route, tensor)


def _stretches(route: Route, op: Operation) -> Iterator[slice]:
    """Yield at least one. Each is cut from every part, so an output may begin where any does."""
    nbytes = _STRETCH_NBYTES * max(1, len(route.hosts.by_leader) // _STRETCH_HOSTS)
    length = max(1, nbytes // len(op.sent) // op.inputs[0].element_size())
    for start in range(0, max(1, *map(len, op.sent.values())), length):
        yield slice(start, start + length)


def _all_reduce(route: Route, op: Operation, input: Tensor, result: Tensor) -> None:
    hosts = route.hosts
    total = _total_of_host(route, op, input, is_spare=input.data_ptr() == result.data_ptr())
    if hosts.leads and total.nbytes <= _FEW_NBYTES:
        result.copy_(_combined(route, op, _of_all_leaders(route, total)))
    elif hosts.leads:
        count = len(hosts.by_leader)
        ours, results = (
            dict(zip(hosts.by_leader, whole.tensor_split(count), strict=True))
            for whole in (total, result)
        )
        results[hosts.rank].copy_(_total_of_all(route, op, ours))
        _pass_around(route, results)
    _hand_out(route, result)


def _reduce_scatter(route: Route, op: Operation, parts: Parts, output: Tensor) -> None:
    hosts = route.hosts
    is_all = len(op.inputs) == 1 and len(output) == len(op.outputs[0])
    in_order = is_all and hosts.are_in_order
    whole = op.inputs[0] if in_order else torch.cat([parts[rank] for rank in hosts.order])
    total = _total_of_host(route, op, whole, is_spare=not in_order)
    shares: Parts = {}
    if hosts.leads:
        ours = _total_of_all(route, op, _by_host(route, total, parts)).to(whole.dtype)
        shares = _cut(ours, hosts.near, parts)
    route.exchange(shares, {hosts.near[0]: output})


def _all_gather(route: Route, op: Operation) -> None:
    hosts, parts = route.hosts, op.received
    in_order = len(op.outputs) == 1 and hosts.are_in_order
    whole = op.outputs[0] if in_order else op.inputs[0].new_empty(sum(map(len, parts.values())))
    given = {hosts.near[0]: op.inputs[0]}
    if hosts.leads:
        sections = _by_host(route, whole, parts)
        route.exchange(given, _cut(sections[hosts.rank], hosts.near, parts))
        _pass_around(route, sections)
    else:
        route.exchange(given, {})
    _hand_out(route, whole)
    if not in_order:
        for rank, part in _cut(whole, hosts.order, parts).items():
            parts[rank].copy_(part)


def _total_of_host(route: Route, op: Operation, input: Tensor, is_spare: bool) -> Tensor:
    """Return, on the leader, the reduction of its host's inputs, with 16-bit floats widened."""
    hosts, wide = route.hosts, input.to(_WIDER.get(input.dtype, input.dtype))
    keeps_input = wide is input and not is_spare and hosts.leads and len(hosts.near) > 1
    total = torch.empty_like(wide) if keeps_input else wide
    reduction = comm.SUM if op.reduction == comm.AVG else op.reduction
    route.within_host(comm.REDUCE, wide, total if hosts.leads else None, reduction)
    return total


def _total_of_all(route: Route, op: Operation, sections: Parts) -> Tensor:
    """Send each leader its section of this host's total, and return the result for this one's."""
    rank = route.hosts.rank
    own = sections[rank]
    terms = {leader: own if leader == rank else torch.empty_like(own) for leader in sections}
    route.exchange(sections, terms)
    return _combined(route, op, terms.values())


def _combined(route: Route, op: Operation, terms: Iterable[Tensor]) -> Tensor:
    if op.reduction != comm.AVG:
        return functools.reduce(_COMBINE[op.reduction], terms)
    total, size = functools.reduce(torch.add, terms), len(route.hosts.names)
    if total.is_floating_point():
        return total / size
    return total.long().div(size, rounding_mode="trunc")


def _pass_around(route: Route, sections: Parts) -> None:
    """Fill each leader's section from that leader."""
    route.exchange(dict.fromkeys(sections, sections[route.hosts.rank]), sections)


def _hand_out(route: Route, tensor: Tensor) -> None:
    route.within_host(comm.BROADCAST, tensor if route.hosts.leads else None, tensor)


def _cut(whole: Tensor, ranks: list[int], parts: Parts) -> Parts:
    sizes = [parts[rank].numel() for rank in ranks]
    return dict(zip(ranks, whole.split_with_sizes(sizes), strict=True))


def _by_host(route: Route, whole: Tensor, parts: Parts) -> Parts:
    by_leader = route.hosts.by_leader
    sizes = [sum(parts[rank].numel() for rank in ranks) for ranks in by_leader.values()]
    return dict(zip(by_leader, whole.split_with_sizes(sizes), strict=True))


def _as_note(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode().ljust(_NOTE_NBYTES)), dtype=torch.uint8)


def _as_text(note: Tensor) -> str:
    return note.numpy().tobytes().decode().rstrip()


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
