"""Runs drawn by chance, each saved on one layout and resumed on another, equal plain PyTorch.

A case follows from its number: `pytest -m "" "tests/test_random_layouts.py::test_case[17]"`.
"""

import copy
import itertools
import pprint
from collections import Counter
from contextlib import closing

import pytest
import torch

from tests.support import experts, training
from tests.support.pool import Pool
from tests.support.random_cases import draw
from tests.support.random_runs import (
    build,
    clipping,
    dtypes,
    reference,
    rows_of,
    run,
    validation_loss,
)
from tests.support.training import TOLERANCE, History, batches_of

CASES, USUAL = range(300), range(4)
AXES = "tp", "pp", "dp", "cp", "ep", "sp", "etp"
SLACK = 4  # In 16 bits: our distance from fp32, over that of plain PyTorch in the same precision.


@pytest.fixture(scope="module")
def pool():
    with closing(Pool()) as made:
        yield made


def train(pool, case, folder):
    """Return the history of both legs as one, and their validations."""
    whole, validations = History(), []
    for resumes, leg in enumerate(case.legs):
        (history, validated), *others = pool.launch(leg.layout.ranks, run, case, resumes, folder)
        for other, theirs in others:
            assert (other.losses, other.norms, theirs) == (history.losses, history.norms, validated)
        whole.losses += history.losses
        whole.gradients += history.gradients
        whole.norms += history.norms
        whole.weights = history.weights
        for name, values in history.auxiliary.items():
            whole.auxiliary.setdefault(name, []).extend(values)
        validations += validated
    assert bool(validations) == bool(case.data.validation)
    return whole, validations


def check_exactly(case, found, validations):
    model, by_step = build(case).to(dtypes(case)[0]), []

    def validate():
        by_step.append(case.data.validation and validation_loss(case, model))

    untrained = build(case).to(dtypes(case)[0])
    experts.make_plain(untrained)
    untrained.log = lambda *_, **__: None
    by_step.append(case.data.validation and validation_loss(case, untrained))
    batches = batches_of(rows_of(case)[0], case.data.batch)
    expected = reference(
        case, model, batches, epochs=case.data.epochs, after_step=validate, **clipping(case)
    )
    if not case.watched:
        expected.gradients, expected.norms = [], []
    found.assert_equals(expected)
    for step, loss in validations:
        assert loss == pytest.approx(by_step[step], rel=TOLERANCE), f"validation at step {step}"


def check_roughly(case, found):
    """Rounding to 16 bits soon drives two runs apart, so the reference takes the run's gradients.

    Then it has the same weights at every step, and each gradient can be judged by itself.
    """
    dtype, autocast = dtypes(case)
    masters = build(case).to(dtype).float()
    batches, size = batches_of(rows_of(case)[0], case.data.batch), case.accumulate
    windows = case.data.epochs * [batches[n : n + size] for n in range(0, len(batches), size)]
    exact, rough = [], []

    def replay(_, step):
        weights = copy.deepcopy(masters.state_dict())
        for results, is_rough in ((exact, False), (rough, True)):
            model = build(case).to(dtype)
            model.load_state_dict(weights)
            with torch.autocast("cpu", autocast, enabled=is_rough and autocast is not None):
                results.append(reference(case, model if is_rough else model.float(), windows[step]))
        given = found.gradients[step]
        return sum((masters.get_parameter(name) * given[name]).sum() for name in given)

    masters.training_step = replay
    weights = training.reference(masters, windows, **clipping(case)).weights
    assert len(found.gradients) == len(windows)
    for ours, truth, torchs in zip(found.gradients, exact, rough, strict=True):
        [truth], [torchs] = truth.gradients, torchs.gradients
        assert ours.keys() == truth.keys()
        total = distance(torchs, truth, truth)
        assert distance(ours, truth, truth) < SLACK * total
        for name in truth:  # A small tensor's own distance is much a matter of luck.
            assert (
                distance(ours, truth, [name]) < SLACK * distance(torchs, truth, [name]) + total
            ), name
    losses = [loss for history in exact for loss in history.losses]
    assert found.losses == pytest.approx(losses, rel=2 * torch.finfo(autocast or dtype).eps)
    # Without fp32 masters, in the run or in its checkpoint, many weights would round otherwise.
    close = [
        torch.isclose(found.weights[name], weight.to(dtype), TOLERANCE, TOLERANCE).flatten()
        for name, weight in weights.items()
    ]
    assert torch.cat(close).float().mean() >= (1 if autocast else 0.999)


def distance(these, those, names):
    return float(torch.cat([(these[name] - those[name]).flatten() for name in names]).norm())


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=() if n in USUAL else pytest.mark.exhaustive) for n in CASES]
)
def test_case(number, pool, tmp_path):
    case = draw(number)
    pprint.pprint(case, width=100, sort_dicts=False)  # Shown on failure.
    found, validations = train(pool, case, tmp_path)
    if case.precision in ("32-true", "64-true"):
        check_exactly(case, found, validations)
    else:
        check_roughly(case, found)


def features(case):
    """Yield a set of names for each leg."""
    model, data = case.model, case.data
    shared = {model.kind, case.precision, case.optimizer, f"saved by {case.saver}"}
    switches = {
        "tied": model.tied,
        "frozen": model.frozen,
        "accumulated": case.accumulate > 1,
        "clipped": case.clipping,
        "short last batch": data.samples % data.batch,
        "masked": data.masks != "none",
        "validated": data.validation,
    }
    shared |= {name for name in switches if switches[name]}
    for leg in case.legs:
        layout, options = leg.layout, leg.options
        axes = {axis for axis in AXES[:5] if getattr(layout, axis) > 1}
        axes |= {"sp"} if options["sequence_parallel"] else set()
        axes |= {"etp"} if layout.etp not in (None, layout.tp) else set()
        axes |= {"encoder"} if layout.enc_pp else set()
        named = {f"{kind} {name}" for kind, name in leg.choices.items() if name}
        keys = "process_group_backend", "save_ckpt_format", "cp_comm_type"
        named |= {f"{key} {options[key]}" for key in keys if isinstance(options.get(key), str)}
        yield shared | axes | named


def test_the_cases_cover_every_choice_and_pair_the_axes():
    legs = [leg for number in CASES for leg in features(draw(number))]
    counts = Counter(itertools.chain(*legs))
    pprint.pprint(dict(counts))
    assert len(counts) == 70 and min(counts.values()) >= 3
    others = [name for name in counts if name.startswith(("sharding", "recomputation"))]
    pairs = [*itertools.combinations(AXES, 2), *itertools.product(AXES[:6], others)]
    assert [pair for pair in pairs if not any(set(pair) <= leg for leg in legs)] == []
