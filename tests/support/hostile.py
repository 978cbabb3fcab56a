"""Spoils the valid calls of `calls.py` at random. Any exception is fine, and a crash is not.

    python -m tests.support.hostile ROUNDS [SUBJECT...]

A round is seeded by its call and number. No path among the values leads out of the current folder.
"""

import collections
import contextlib
import faulthandler
import math
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import warnings

import numpy as np
import torch

from tests.support import calls

# Sizes in between would be valid, and only slow.
INTS = [-1, 0, 1, 2, 3, 4, 7, 8, 33, 129, 2**31 - 1, 2**31, 2**32 + 1, 2**61, 2**62, 2**63 - 1]
INTS += [-(2**31), -(2**63), 2**64]
FLOATS = [0.0, -1.0, 1e-320, 0.5, 1e300, -1e300, math.inf, -math.inf, math.nan]
TEXTS = ["", "a\0b", "%s%n", "\ud800", "é" * 200, "a" * 5000, "@", "w", "raw", "tp", "1f1b", "bool"]
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16]
DTYPES += [torch.float32, torch.float64, torch.complex64]
PATIENCE_S = 0.05  # Then a wait is interrupted, as by Ctrl-C.


class Impostor:
    """Has all that a tensor has, but memory."""

    is_cpu = is_cuda = True

    def __init__(self, like):
        self.nbytes, self.dtype = like.nbytes, like.dtype

    def is_contiguous(self):
        return True

    def data_ptr(self):
        return 64


class Overriding(torch.Tensor):
    nbytes = 1 << 30

    def data_ptr(self):
        return 64


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ == "data_ptr":
            return 64
        return super().__torch_function__(function, types, args, kwargs)


class Dispatching(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


class Fleeting(tuple):
    """Gives copies of its items, which nothing else keeps alive."""

    def __getitem__(self, index):
        item = tuple.__getitem__(self, index)
        if isinstance(item, tuple | list):
            return type(item)([*tuple.__iter__(item)] if isinstance(item, tuple) else item)
        return item.copy() if isinstance(item, np.ndarray) else item


class Saboteur:
    """Stands for a value, and when asked for it destroys the call's other arguments."""

    def __init__(self, value, victims):
        self._value, self._victims = value, victims

    def _asked(self):
        for victim in self._victims:
            if type(victim) is torch.Tensor and victim.untyped_storage().resizable():
                victim.untyped_storage().resize_(0)
            elif isinstance(victim, dict | bytearray):
                victim.clear()
            elif hasattr(victim, "address") or hasattr(victim, "locate"):
                victim.close()
            elif hasattr(victim, "abort"):
                victim.abort()
        return self._value

    __index__ = __float__ = __fspath__ = _asked

    def __bool__(self):
        return bool(self._asked())

    def __array__(self, *_, **__):
        return np.asarray(self._asked())


def shadowed(tensor):
    tensor.data_ptr = lambda: 64
    return tensor


def emptied(tensor, nbytes):
    """A view that has outlived its memory, as those of sharded weights do."""
    view = tensor.new_zeros(tensor.numel() + 16)[16:]
    view.untyped_storage().resize_(nbytes)
    return view


def misaligned(tensor):
    memory = bytearray(b"\0" + tensor.view(torch.uint8).numpy().tobytes())
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1)


# None of these may be taken at its word.
FALSE_TENSORS = [
    Impostor,
    lambda t: t.as_subclass(Overriding),
    lambda t: t.as_subclass(Intercepting),
    lambda t: torch.Tensor._make_wrapper_subclass(Dispatching, t.shape, None, 16, dtype=t.dtype),
    lambda t: shadowed(t.clone()),
    lambda t: emptied(t, 0),
    lambda t: emptied(t, 1),
    lambda t: t[:1].clone().expand(t.shape),
    lambda t: t.to("meta"),
    lambda t: t.to_sparse(),
    lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
]


def _anything(rng):
    others = [None, True, object(), (), [], {}, b"", max, [[]], ((),), np.array(1), torch.ones(())]
    others += [np.empty(2, object), torch.Tensor.__new__(torch.Tensor), range(3), torch.ones(0)]
    return rng.choice(rng.choice([others, others, INTS, FLOATS, TEXTS]))


def _number(rng, value):
    if isinstance(value, float | np.floating):
        return rng.choice(FLOATS)
    return rng.choice([*INTS, int(value) - 1, int(value) + 1, int(value) * 2])


def _array(rng, array):
    if rng.random() < 0.6:
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(array.size)
            number = _number(rng, array.flat[at])
            array.flat[at] = np.array(number % 2**64 if isinstance(number, int) else number).astype(
                array.dtype
            )
        return array
    swapped = array.astype(array.dtype.newbyteorder())
    others = [array[:-1].copy(), array[:0], array[::-1], array[None], array.T, swapped]
    others += [array.astype(rng.choice("?bifO")), np.broadcast_to(array, array.shape)]
    return rng.choice(
        [*others, np.concatenate([array, array]), np.empty(array.nbytes // 8, object)]
    )


def _tensor(rng, tensor, everything):
    way = rng.randrange(7)
    if way == 0:
        return rng.choice(FALSE_TENSORS)(tensor)
    if way == 1:
        return tensor.new_ones(
            rng.choice([0, 1, len(tensor) - 1, len(tensor) + 1, 2 * len(tensor)])
        )
    if way == 2:
        return tensor.to(rng.choice(DTYPES))
    if way == 3:
        return misaligned(tensor)
    if way == 4:  # In the same memory as another, which keeps its values.
        other = rng.choice([each for each in everything if isinstance(each, torch.Tensor)])
        shared = torch.zeros(max(tensor.nbytes, other.nbytes) + 8, dtype=torch.uint8)
        views = [shared[: each.nbytes].view(each.dtype).copy_(each) for each in (tensor, other)]
        other.set_(views[1])
        return views[0]
    number = _number(rng, 1.0 if tensor.is_floating_point() else 3)
    tensor[rng.randrange(len(tensor))] = number
    return tensor


def _spoiled(rng, value, everything):
    """Return `value` with one thing in it changed."""
    chance = rng.random()
    if isinstance(value, dict) and chance < 0.95:
        key = rng.choice(list(value))
        return value | {key: _spoiled(rng, value[key], everything)}
    if type(value) in (tuple, list) and value:
        if chance < 0.75:
            at = rng.randrange(len(value))
            return type(value)(
                [*value[:at], _spoiled(rng, value[at], everything), *value[at + 1 :]]
            )
        others = [value[:-1], value * 2, value * 200, value[::-1], list(value), Fleeting(value)]
        return rng.choice([*others, Saboteur(value, everything), _anything(rng)])
    if chance < 0.1:
        return _anything(rng)
    if isinstance(value, torch.Tensor):
        is_sound = any(value is each for each in everything)  # torch itself crashes on some others.
        return _tensor(rng, value, everything) if is_sound else value
    if chance < 0.2:
        return Saboteur(value, everything)
    if isinstance(value, np.ndarray):
        return _array(rng, value)
    if isinstance(value, bytes | bytearray):
        return _array(rng, np.frombuffer(value, np.uint8).copy()).tobytes().replace(b"/", b"\0")
    if isinstance(value, int | float):
        return _number(rng, value)
    if isinstance(value, str):
        return rng.choice(TEXTS)
    return Saboteur(value, [value])._asked()  # An object of the module's, used after its end.


def within(value):
    yield value
    for item in value if type(value) in (tuple, list) else ():
        yield from within(item)


def _interrupt(*_):
    raise TimeoutError


def attack(subject, rounds, note=lambda _: None):
    """Return how many spoiled calls were accepted and refused. `note` is told of each before it."""
    warnings.simplefilter("ignore")
    outcomes = collections.Counter()
    for number, (function, make) in enumerate(calls.calls_of(subject)):
        name = f"{subject} {number} {function.__qualname__}"
        note(f"{name}, valid")
        function(*make())
        for turn in range(rounds):
            note(f"{name}, round {turn}")
            rng, arguments = random.Random(f"{name} {turn}"), list(make()) or [None]
            everything = list(within(tuple(arguments)))
            for _ in range(rng.choice([1, 1, 2, 3])):
                at = rng.randrange(len(arguments))
                with contextlib.suppress(Exception):  # What was spoiled once may resist.
                    arguments[at] = _spoiled(rng, arguments[at], everything)
            outcomes[_outcome(function, arguments, subject == "comm")] += 1
    return outcomes


def _outcome(function, arguments, may_wait):
    try:
        try:
            signal.signal(signal.SIGALRM, _interrupt)
            signal.setitimer(signal.ITIMER_REAL, PATIENCE_S * may_wait)
            function(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except SystemError:  # A result with an exception set, or neither.
        raise
    except Exception:
        return "refused"
    return "accepted"


def attack_in(folder, subject, rounds):
    """For a child process. `folder`/last says which call it was making, if it dies."""
    os.mkdir(f"{folder}/files")
    os.chdir(f"{folder}/files")
    faulthandler.enable(sys.__stderr__)
    calls.module_of(subject)
    with open("/proc/self/statm") as sizes:  # A huge result is to be a MemoryError, not a kill.
        most = int(sizes.read().split()[0]) * resource.getpagesize() + (2 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    with open(f"{folder}/last", "wb") as last:
        return attack(
            subject, rounds, lambda text: os.pwrite(last.fileno(), f"{text:80}".encode(), 0)
        )


def _main(rounds, *subjects):
    status = 0
    for subject in subjects or calls.SUBJECTS:
        with tempfile.TemporaryDirectory() as folder:
            child = multiprocessing.get_context("fork").Process(
                target=lambda s: print(s, dict(attack_in(folder, s, int(rounds))), flush=True),
                args=[subject],
            )
            child.start()
            child.join()
            if child.exitcode:
                with open(f"{folder}/last") as last:
                    print(f"Exit {child.exitcode} at {last.read()}", flush=True)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
