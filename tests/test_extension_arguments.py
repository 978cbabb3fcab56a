"""No argument to `megapar._core` crashes the interpreter. Each test runs in a child process."""

import os

import numpy as np
import pytest
import torch

from megapar._core import checkpoint, comm, kernels, topology
from tests.support import calls, hostile
from tests.support.ranks import RankError, launch


def attacked(subject, rounds, folder):
    calls.module_of(subject)  # Those for the host are built first.
    try:
        return launch(1, hostile.attack_in, folder, subject, rounds, timeout_s=600)[0]
    except RankError as error:
        pytest.fail(f"At {(folder / 'last').read_text().strip()}: {error}")


@pytest.mark.parametrize("rounds", [30, pytest.param(1000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("subject", calls.SUBJECTS)
def test_spoiled_calls_return_or_raise(subject, rounds, tmp_path):
    outcomes = attacked(subject, rounds, tmp_path)
    assert outcomes["refused"]
    assert outcomes["accepted"] or subject == "signals"  # Which takes no arguments.


def left_out(folder):
    os.chdir(folder)
    missing = []
    for subject in calls.SUBJECTS:
        called = {function.__qualname__ for function, _ in calls.calls_of(subject)}
        for name, member in vars(calls.module_of(subject)).items():
            methods = vars(member) if isinstance(member, type) else ()
            names = [f"{name}.{each}" for each in methods if not each.startswith("_")]
            is_made = not methods or "__new__" in methods
            names += [name] * (callable(member) and is_made)
            missing += [f"{subject}.{each}" for each in names if each not in called]
    return missing


def test_every_callable_has_a_call_to_spoil(tmp_path):
    calls.module_of("cuda")
    assert launch(1, left_out, tmp_path) == [[]], "Add a valid call to tests/support/calls.py."


def false_tensors():
    """An object's own word for its address and size counts for nothing."""
    honest = []
    for number, falsify in enumerate(hostile.FALSE_TENSORS):
        target = np.zeros(8, np.float32)
        try:
            checkpoint.copy(target, falsify(torch.arange(8.0)), 1)
        except (TypeError, ValueError, RuntimeError):
            continue
        assert target.tolist() == list(range(8))
        honest.append(number)
    assert honest == [1, 2, 4]  # Real tensors, under a false `data_ptr`.


def freed_meanwhile():
    for call in (
        lambda x: kernels.sum_squares(x, [[0, 8]], hostile.Saboteur(1, [x])),
        lambda x: kernels.sum_squares(x, hostile.Saboteur([[0, 8]], [x]), 1),
        lambda x: kernels.Cpu(1).rms_norm(x, x, hostile.Saboteur(0.1, [x]), torch.ones(8)),
        lambda x: checkpoint.copy(bytearray(32), x, hostile.Saboteur(1, [x])),
    ):
        with pytest.raises(ValueError, match="a tensor that has memory"):
            call(torch.ones(8))


def memory_that_is_not_for_numbers():
    with pytest.raises(TypeError, match="not of objects"):
        checkpoint.copy(np.empty(1, object), torch.ones(2), 1)
    places = torch.tensor([1, 0])
    with pytest.raises(ValueError, match="places must not share memory"):
        kernels.spread(torch.ones(4), places.view(torch.float32), places, None, 2, 1)


def borrowed_from_a_sequence():
    dealing = (2, 0, 0, 0, False, False, False, np.array([1, 2, 2, 1]))
    assert topology.chunks(hostile.Fleeting(dealing)) == 2
    with pytest.raises(TypeError, match="must be a tuple"):
        topology.chunks(list(dealing))


def never_initialised():
    for kind in (checkpoint.Reader, comm.Communicator, comm.Request, kernels.Cpu):
        for make in (kind.__new__, object.__new__, lambda kind: type("Child", (kind,), {})):
            with pytest.raises(TypeError):
                make(kind)


@pytest.mark.parametrize(
    "check",
    [
        false_tensors,
        freed_meanwhile,
        memory_that_is_not_for_numbers,
        borrowed_from_a_sequence,
        never_initialised,
    ],
)
def test_what_would_corrupt_memory_is_refused(check):
    launch(1, check)
