"""One valid call of everything in `megapar._core`, for `hostile.py` to spoil.

Each is (function, arguments), made anew at every use. A method has its object as first argument.
The CUDA and NCCL modules are those built for the host, so that no driver or socket is touched.
"""

import ctypes
import functools
import importlib
import struct
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import megapar
from megapar._core import checkpoint, comm, dataset, kernels, plan, schedule, shard, topology
from megapar.llm import GPTConfig
from tests.support import emulated

SUBJECTS = sorted(path.stem for path in Path(megapar._core.__file__).parent.glob("*.pyi"))


def module_of(subject):
    if subject in ("cuda", "nccl"):
        return emulated.core() if subject == "cuda" else emulated.nccl()
    return importlib.import_module(f"megapar._core.{subject}")


def calls_of(subject):
    """Return a function for each call, which makes its arguments. It may write files here."""
    return globals()[f"_{subject}"](module_of(subject))


def floats(count, dtype=torch.float32):
    return torch.ones(count, dtype=dtype)


def _signals(signals):
    return [(signals.heed_only_parent, lambda: ())]


def _topology(_):
    sizes = (16, 2, 2, 2, 2, 1, False, 1, 0, 0)
    encoded = (10, 2, 2, 1, 1, 2, False, 1, 1, 1)
    return [
        (topology.size, lambda: (sizes, "dp-cp")),
        (topology.groups_of, lambda: (sizes, "edp", 3)),
        (topology.groups_of, lambda: (encoded, "pp", 1)),
        (topology.groups, lambda: (sizes, "tp")),
        (topology.groups, lambda: (encoded, "pp")),
        (topology.coordinates, lambda: (encoded, 7)),
        (topology.read_layout, lambda: (b"Et*2|(tt|)*2tL",)),
        (topology.chunks, lambda: ((2, 0, 0, 0, False, False, False, np.array([1, 2, 2, 1])),)),
        (topology.deal, lambda: ((2, 0, 0, 0, False, False, True, [1, 2, 2, 1]), 6, 0.0, 0.0)),
        (topology.deal, lambda: ((4, 2, 2, 2, False, False, False, None), 13, 0.5, 1.5)),
        (topology.deal, lambda: ((3, 0, 0, 0, True, True, False, None), 8, 0.5, 1.5)),
    ]


def _shard(_):
    offsets, buckets = shard.layout([5, 70, 9], [0, 0, 1], 2, 64)
    return [
        (shard.layout, lambda: ([5, 70, 9], [0, 0, 1], 2, 64)),
        (shard.segments, lambda: ([5, 70, 9], offsets.copy(), buckets.copy(), 2, 1)),
        (shard.flat_boxes, lambda: ([3, 4, 5], 7, 51)),
    ]


def _schedule(_):
    split, whole = (2, 4, 2, True, 3), (2, 4, 2, False, 2)
    orders = schedule.generate("zbv", split, 2)
    costs = np.array([[1, 1, 1, 0.1, 1, -0.5, -0.5]] * 4)
    actions, starts = schedule.lower(split, orders, costs)
    return [
        (schedule.generators, lambda: ()),
        (schedule.stage, lambda: (split, 1, 1)),
        (schedule.generate, lambda: ("zbv", split, 2)),
        (schedule.generate, lambda: ("dualpipev", split, 2)),
        (schedule.generate, lambda: ("interleaved", whole, 2)),
        (schedule.verify_orders, lambda: (split, orders.copy(), [0, 24, 48])),
        (schedule.simulate, lambda: (split, orders.copy(), costs.copy())),
        (schedule.search, lambda: ((2, 2, 1, False, 3), costs[:2].copy(), [2.0, 2.0])),
        (schedule.lower, lambda: (split, orders.copy(), costs.copy())),
        (schedule.verify_actions, lambda: (split, actions.copy(), starts.copy())),
        (schedule.run, lambda: (actions.copy(), [max] * 7)),
    ]


def _plan(_):
    config = GPTConfig(2, 64, 4, vocab_size=64, num_moe_experts=4, add_bias_linear=False)
    with mock.patch.object(plan, "search", wraps=plan.search) as search:
        megapar.plan(config, gpus=2, hardware="h100-80gb", global_batch=2)
    job, *rest = search.call_args.args
    return [(plan.search, lambda: (dict(job), *rest))]


def _dataset(_):
    idx = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i5q", 1, 8, 2, 3, 5, 7, 0, 10, 0, 1, 2)

    def files():
        return np.frombuffer(idx, np.uint8).copy(), np.zeros(24, np.uint8)

    return [
        (dataset.inspect, lambda: (*files(), True)),
        (dataset.sample_starts, lambda: (*files(), np.array([1, 0], np.int32), 3, 3)),
        (dataset.read, lambda: (*files(), np.array([1, 0], np.int32), 0, 5, 4, 9)),
        (dataset.blend, lambda: ([0.25, 0.75], [2, 6], 8)),
    ]


def _checkpoint(_):
    halves = tuple(("w", "float32", 4, (2, 4), (row, 0), (1, 4)) for row in range(2))
    numbered = tuple((*half, 0) for half in halves)
    replicas = tuple((*half, checkpoint.REPLICA) for half in halves)
    held = checkpoint.holdings(numbered)

    def files(name, kind=tuple):
        return (name, kind([bytes(16), bytearray(16)]), halves, 64), (
            "plain",
            kind([b"a", 9, b"b"]),
        )

    described = checkpoint.write(".", files("kept")[:1], 1, False)[0]
    index = checkpoint.merge((described,))
    Path("raw").write_bytes(bytes(64))

    def written(*arguments):
        try:
            checkpoint.write(*arguments)
        finally:
            for path in Path().iterdir():
                if path.name not in ("kept", "raw"):
                    path.unlink()

    written.__qualname__ = "write"

    def native():
        return checkpoint.Reader(".", index)

    def foreign(locations=((0, (4, 1)), (16, (1, 2)))):
        reader = checkpoint.Reader(".", (("raw",), numbered))
        for number, location in enumerate(locations):
            reader.locate("w", number, *location)
        return reader

    def located(locations, *arguments):
        foreign(locations).read("w", *arguments)

    box, reader = ((0, 1), (2, 2)), checkpoint.Reader
    return [
        (checkpoint.holdings, lambda: (numbered,)),
        (checkpoint.plan, lambda: ((held, checkpoint.holdings(replicas)), bytes(16), True)),
        (written, lambda: (".", files("new"), 2, False)),
        (written, lambda: (".", files("new", iter), 2, False)),
        (checkpoint.merge, lambda: ((described,),)),
        (checkpoint.copy, lambda: (np.zeros(32, np.uint8), floats(8), 2)),
        (checkpoint.exchange, lambda: (b"raw", b"raw")),
        (reader, lambda: (".", index)),
        (reader, lambda: (".", (("raw",), numbered))),
        (reader.tensors, lambda: (native(),)),
        (reader.search, lambda: (foreign(), "w", *box)),
        (reader.locate, lambda: (foreign(), "w", 0, 8, (4, 1))),
        (reader.read, lambda: (native(), "w", *box, np.zeros(16, np.uint8))),
        (located, lambda: (((0, (4, 1)), (16, (1, 2))), *box, bytearray(16))),
        (reader.close, lambda: (native(),)),
    ]


def _operations():
    """Kind, inputs, outputs, reduction and peer, for one rank of two."""
    counts = dict.fromkeys((comm.BROADCAST, comm.ALL_REDUCE, comm.REDUCE), (1, 1))
    counts |= {comm.REDUCE_SCATTER: (2, 1), comm.ALL_GATHER: (1, 2), comm.ALL_TO_ALL: (2, 2)}
    counts |= {comm.GATHER: (1, 2), comm.SCATTER: (2, 1), comm.SEND: (1, 0), comm.RECV: (0, 1)}

    def made(kind):
        inputs, outputs = (tuple(floats(8) for _ in range(n)) for n in counts[kind])
        is_in_place = counts[kind] == (1, 1)
        peer = int(kind in (comm.SEND, comm.RECV))
        return kind, inputs, inputs if is_in_place else outputs, comm.SUM, peer

    return {kind: functools.partial(made, kind) for kind in counts}


def _comm(_):
    operations, kind_of = _operations(), comm.Communicator

    def answered(kind):
        """Return rank 0 of a group whose rank 1 has started its part."""
        first = kind_of(0, (0, 1), None, 0.0)
        kept[:] = [kind_of(1, (0, 1), first.address(), 0.0)]
        kind = {comm.SEND: comm.RECV, comm.RECV: comm.SEND}.get(kind, kind)
        _, inputs, outputs, *_ = operations[kind]()
        inputs *= kind not in (comm.SCATTER, comm.BROADCAST)
        outputs *= kind not in (comm.GATHER, comm.REDUCE)
        kept[0].start(kind, inputs, outputs, comm.SUM, 0, 0)
        return first

    def running(kind, *more):
        return answered(kind), *operations[kind](), 0, *more

    def request():
        first = kind_of(0, (0, 1), None, 0.0)
        kept[:] = [kind_of(1, (0, 1), first.address(), 0.0)]
        started = first.start(*operations[comm.ALL_REDUCE](), 0)
        kept[0].start(*operations[comm.ALL_REDUCE](), 0)
        return started

    kept = []
    return [
        (kind_of, lambda: (0, (0, 1), None, 0.0)),
        (kind_of.address, lambda: (answered(comm.SEND),)),
        (kind_of.close, lambda: (answered(comm.ALL_REDUCE),)),
        *((kind_of.run, functools.partial(running, kind, 10.0)) for kind in operations),
        *((kind_of.start, functools.partial(running, kind)) for kind in operations),
        (comm.Request.wait, lambda: (request(), 10.0)),
        (comm.Request.poll, lambda: (request(),)),
    ]


def _step():
    buffers = floats(40), floats(40, torch.bfloat16), floats(30), floats(30), floats(30)
    return kernels.ADAMW, *buffers, [[3, 0, 20], [30, 20, 10]], [[0.1, 0, 0.9, 0.9, 1, 1, 0, 0]] * 2


def _sorting():
    return torch.tensor([1, 0, 2, 1]), floats(4, torch.int64), floats(3, torch.int64)


def _permutation():
    return floats(16), floats(32), torch.tensor([1, 0, 3, 2]), floats(4), 8


def _layers(kind, make, scratch):
    def norm_backward():
        return floats(32), floats(8), 0.1, floats(32), floats(32), floats(8), *scratch()

    def rotary():
        return *map(floats, (64, 32, 16, 16, 8, 8)), (2, 2, 4, 4), False

    arguments = {
        "rms_norm": lambda: (floats(32), floats(8), 0.1, floats(32)),
        "rms_norm_backward": norm_backward,
        "swiglu": lambda: (floats(32), floats(16), floats(32), 8),
        "rotary": rotary,
        "softmax_terms": lambda: (floats(32), floats(4)),
        "softmax_gradient": lambda: (floats(32), torch.tensor([3, 15]), floats(6), floats(32)),
    }
    return [
        (getattr(kind, n), lambda rest=rest: (make(), *rest())) for n, rest in arguments.items()
    ]


def _kernels(_):
    moves = kernels.spread, kernels.combine, kernels.pair_products
    return [
        (kernels.isas, lambda: ()),
        (kernels.sum_squares, lambda: (floats(40), [[0, 33], [35, 40]], 2, kernels.isas()[-1])),
        (kernels.step, lambda: (*_step(), 1.0, 2)),
        (kernels.sort_by_expert, _sorting),
        *((move, lambda: (*_permutation(), 2)) for move in moves),
        (kernels.Cpu, lambda: (2, None)),
        *_layers(kernels.Cpu, lambda: kernels.Cpu(2), tuple),
    ]


def _cuda(cuda):
    kind, half = cuda.Queue, torch.bfloat16
    cuda.find_blas(13)

    def queue():
        return kind(0, 0)

    def sums():
        return floats(2 * cuda.PARTIALS, torch.float64), floats(2, torch.float64)

    moves = kind.spread, kind.combine, kind.pair_products
    return [
        (cuda.versions, lambda: ()),
        (cuda.find_blas, lambda: (13,)),
        (cuda.product, lambda: (1, floats(8, half), floats(12, half), 4, floats(6), True)),
        (kind, lambda: (0, 0)),
        (kind.measure, lambda: (queue(), floats(40), [[0, 33]], *sums())),
        (kind.step, lambda: (queue(), *_step(), floats(1), torch.tensor([False]))),
        (kind.convert, lambda: (kind.__new__(kind), floats(9, half), floats(9), True)),
        (kind.sort_by_expert, lambda: (queue(), *_sorting())),
        *((move, lambda: (queue(), *_permutation())) for move in moves),
        *_layers(kind, queue, lambda: [floats(8)]),
    ]


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_ssize_t))
def _idle_nccl(name, arguments):
    """A library that agrees to everything and moves nothing."""
    if name == b"GetVersion":
        ctypes.c_int.from_address(arguments[0]).value = 22809
    elif name == b"CommGetAsyncError":
        ctypes.c_int.from_address(arguments[1]).value = 0
    elif name in (b"CommInitRankConfig", b"CommSplit"):
        ctypes.c_void_p.from_address(arguments[3 * (name == b"CommSplit")]).value = 1
    return 0


def _nccl(nccl):
    handler = ctypes.c_void_p.in_dll(ctypes.CDLL(emulated.build() / "nccl.so"), "handler")
    handler.value = ctypes.cast(_idle_nccl, ctypes.c_void_p).value
    kind = nccl.Communicator

    def joined():
        return kind(bytes(128), 0, 2, is_on_host=True)

    return [
        (nccl.version, lambda: ()),
        (nccl.unique_id, lambda: ()),
        (kind, lambda: (bytes(128), 0, 2)),
        (kind, lambda: (joined(), 0, 1, 1)),
        *((kind.run, lambda m=m: (joined(), (m(), m()), 0)) for m in _operations().values()),
        *((method, lambda: (joined(),)) for method in (kind.check, kind.destroy, kind.abort)),
    ]
