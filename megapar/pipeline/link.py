"""Moving a stage's output to the next rank, and its gradients back.

A receive can be posted ahead only if its shapes are known. So both ends of a border remember the
*form* that an output had for each shape of microbatch, and expect it again. A header follows each
output through host memory, one way: it confirms the form, or describes a new one. Shapes may thus
change at any time, and no rank waits for its GPU to learn them.

Transfers are posted in the order of the calls, which is the order that the schedule was proved in.
A receive of unknown form waits for its header, until the next send or until it is needed.
"""

import pickle
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map

from megapar import monitor
from megapar.distributed.group import Group
from megapar.errors import ConfigError
from megapar.trees import map_leaves, tensors_in

_AS_EXPECTED, _FAILED = 0, -1

# gloo shows that a send is done only to one who waits for it, and a GPU is far behind its host.
# A send may always block, so the oldest of this many is waited for and its memory let go.
_MOST_SENDS = 4


class EarlierStageFailed(Exception):
    """A probe's forward pass did not get this far. The stage that raised knows why."""


@dataclass(slots=True)
class Shape:
    """A tensor without its values."""

    size: torch.Size
    dtype: torch.dtype
    requires_grad: bool = False


class _Form(NamedTuple):
    tree: Any  # An output, with a `Shape` in place of each tensor.
    shapes: list[Shape]


@dataclass(eq=False, slots=True)
class Arrival:
    """An output, or the gradients of one, on the way here."""

    peer: int
    form: _Form | None
    key: Hashable = None
    has_header: bool = False  # One that is still unread.
    surprise: tuple[_Form, list[Tensor]] | None = None  # What came in place of `form`.
    transfers: list[tuple[dist.Work, Tensor]] = field(default_factory=list)


class Link:
    """Peers are indices in `data`. They must make the matching calls in the same order.

    A `key` names a border and a shape of microbatch; with None, nothing is expected or remembered.
    Floating-point tensors travel as `dtype`, if given, and arrive in their own.
    """

    def __init__(
        self, data: Group, headers: Group, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        self._data, self._headers, self._device, self._dtype = data.raw, headers.raw, device, dtype
        self._data_routes, self._header_routes = data.routes_to, headers.routes_to
        # None marks a key whose form depends on more than shapes. What a run learns is not used
        # before the next, since the receiver may post a receive before it reads an earlier header.
        self._forms: dict[Hashable, _Form | None] = {}
        self._learnt: dict[Hashable, _Form | None] = {}
        self._unposted: deque[Arrival] = deque()
        self._unread: defaultdict[int, deque[Arrival]] = defaultdict(deque)
        self._sends: deque[list[tuple[dist.Work, Tensor]]] = deque()
        # A header is read when its output is needed, which is later than the schedule's proof has a
        # receive posted. Across hosts its send lasts until then, so only `flush` may wait for it.
        self._header_sends: deque[tuple[dist.Work, Tensor]] = deque()
        self._length = np.zeros(1, np.int64)
        self._header = torch.from_numpy(self._length)
        self._as_expected = torch.tensor([_AS_EXPECTED], device="cpu")

    def send(self, output: Any, key: Hashable, peer: int) -> None:
        tensors, expected = tensors_in(output), self._forms.get(key)
        tree = _describe(output) if isinstance(output, Tensor) else tree_map(_describe, output)
        if expected is not None and tree == expected.tree:
            self._send([self._as_expected], tensors, peer)
            return
        form, surprise = _Form(tree, [_describe(x) for x in tensors]), None
        self._learn(key, form)
        if expected is not None:
            # The receive is posted already, so it gets filling, and the header takes the values.
            surprise = [x.detach().to("cpu", self._on_wire(x.dtype), copy=True) for x in tensors]
            tensors = [self._buffer(shape).zero_() for shape in expected.shapes]
        text = torch.frombuffer(bytearray(pickle.dumps((form, surprise))), dtype=torch.uint8)
        self._send([torch.tensor([len(text)], device="cpu"), text], tensors, peer)

    def send_failure(self, peer: int) -> None:
        """Send, in place of an output without a key, word that there is none."""
        self._send([torch.tensor([_FAILED], device="cpu")], [], peer)

    def send_tensors(self, tensors: Sequence[Tensor], peer: int) -> None:
        self._send([], tensors, peer)

    def expect(self, key: Hashable, peer: int) -> Arrival:
        """Begin to receive what `send` sends."""
        arrival = Arrival(peer, self._forms.get(key), key, has_header=True)
        self._unread[peer].append(arrival)
        return self._queue(arrival)

    def expect_tensors(self, shapes: list[Shape], peer: int) -> Arrival:
        """Begin to receive what `send_tensors` sends."""
        return self._queue(Arrival(peer, _Form(None, shapes)))

    def collect(self, arrival: Arrival) -> Any:
        """Return the output that has arrived. On a GPU, it is the stream that waits for it."""
        tensors = iter(self.collect_tensors(arrival))
        form = arrival.surprise[0] if arrival.surprise else arrival.form
        if form is None:
            raise EarlierStageFailed
        return map_leaves(Shape, lambda x: next(tensors).requires_grad_(x.requires_grad), form.tree)

    @monitor.waiting("recv from stage {arrival.peer} on group pp")
    def collect_tensors(self, arrival: Arrival) -> list[Tensor]:
        while arrival in self._unposted:
            self._post(self._unposted.popleft())
        self._read_headers(arrival)
        for work, _ in arrival.transfers:
            work.wait()
        form, tensors = arrival.surprise or (arrival.form, [x for _, x in arrival.transfers])
        pairs = zip(tensors, form.shapes if form else (), strict=True)
        return [self._cast(tensor, shape.dtype) for tensor, shape in pairs]

    def release(self) -> None:
        """Let go of what has been sent, so that memory does not grow with the microbatches."""
        sends = self._sends
        while sends and (len(sends) > _MOST_SENDS or sends[0][-1][0].is_completed()):
            _wait(sends.popleft())
        while self._header_sends and self._header_sends[0][0].is_completed():
            self._header_sends.popleft()

    def flush(self) -> None:
        """End a run: wait for every send, and expect from now on the forms that it has shown."""
        while self._sends:
            _wait(self._sends.popleft())
        while self._header_sends:
            _wait([self._header_sends.popleft()])
        self._forms |= self._learnt
        self._learnt = {}

    def forget(self) -> None:
        """Expect nothing. Both ends must call between the same two runs."""
        self._forms = {}

    def _learn(self, key: Hashable, form: _Form) -> None:
        if key is not None:
            is_steady = key not in self._forms and self._learnt.get(key, form) == form
            self._learnt[key] = form if is_steady else None

    def _on_wire(self, dtype: torch.dtype) -> torch.dtype:
        return self._dtype if self._dtype and dtype.is_floating_point else dtype

    def _cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        is_ready = tensor.dtype is dtype and tensor.device == self._device
        return tensor if is_ready else tensor.to(self._device, dtype)

    def _buffer(self, shape: Shape) -> Tensor:
        return torch.empty(shape.size, dtype=self._on_wire(shape.dtype), device=self._device)

    def _send(self, header: list[Tensor], tensors: Sequence[Tensor], peer: int) -> None:
        while self._unposted:
            self._post(self._unposted.popleft())
        for by in self._header_routes(peer):
            self._header_sends.extend((by.send([x], peer, 0), x) for x in header)
        routes, started = self._data_routes(peer), []
        for tensor in tensors if routes else ():
            packed = self._cast(tensor.detach(), self._on_wire(tensor.dtype)).contiguous()
            started += [(by.send([packed], peer, 0), packed) for by in routes]
        if started:
            self._sends.append(started)

    def _queue(self, arrival: Arrival) -> Arrival:
        if self._unposted or arrival.form is None:
            self._unposted.append(arrival)
        else:
            self._post(arrival)
        return arrival

    def _post(self, arrival: Arrival) -> None:
        if arrival.form is None:
            self._read_headers(arrival)
        for shape in arrival.form.shapes if arrival.form else ():
            buffer = self._buffer(shape)
            arrival.transfers.append((self._data.recv([buffer], arrival.peer, 0), buffer))

    @monitor.waiting("recv from stage {last.peer} on group pp")
    def _read_headers(self, last: Arrival) -> None:
        """Read the header of `last`, and so those that its peer sent before."""
        while last.has_header:
            arrival = self._unread[last.peer].popleft()
            arrival.has_header = False
            self._headers.recv([self._header], last.peer, 0).wait()
            if (length := self._length.item()) in (_AS_EXPECTED, _FAILED):
                continue
            text = torch.empty(length, dtype=torch.uint8, device="cpu")
            self._headers.recv([text], last.peer, 0).wait()
            form, surprise = pickle.loads(text.numpy().data)
            self._learn(arrival.key, form)
            if surprise is None:
                arrival.form = form
            else:
                arrival.surprise = form, surprise


@monitor.waiting("send on group pp")
def _wait(transfers: list[tuple[dist.Work, Tensor]]) -> None:
    for work, _ in transfers:
        work.wait()


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return Shape(leaf.shape, leaf.dtype, leaf.requires_grad)
    if leaf is None or isinstance(leaf, int | float | str):
        return leaf
    raise ConfigError(
        f"A block returns a {type(leaf).__name__}, which cannot travel between pipeline stages. "
        "Return tensors, alone or in tuples, lists and dicts (for a cache, pass use_cache=False)."
    )
