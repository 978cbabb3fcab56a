"""The parity matrix: every layout, on every transport, equals a plain PyTorch loop."""

import functools
import itertools
import os

import pytest
import torch

from tests.support import models
from tests.support.training import Layout, batches_of, each, fit, reference

LAYOUTS = [
    Layout(dp=2),
    Layout(dp=3),
    Layout(tp=2),
    Layout(pp=2),
    Layout(pp=4),
    Layout(tp=2, pp=2),
    Layout(tp=2, pp=2, dp=2),
]
TRANSPORTS = ["megapar", "gloo", "strict"]
GLOBAL_BATCH, CLIP = 12, 0.5
ROWS = models.samples(2 * GLOBAL_BATCH + 5)  # The last batch leaves some replicas with nothing.


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(module):
    # Adam divides by the gradient's size, so its default eps magnifies rounding where that is 0.
    return torch.optim.AdamW(module.parameters(), lr=1e-3, eps=1e-4, weight_decay=0.1)


CASES = list(
    itertools.product(
        [models.ours, models.plain, models.llama, models.gpt2], [False, True], [sgd, adamw]
    )
)


def build(case, seed=0):
    make, tied, optim = case
    torch.manual_seed(seed)
    return make(tied, optim)


def train(layout, job):
    transport, case = job
    options = {"micro_batch_size": 2, "process_group_backend": transport}
    if case[0] is models.plain:
        options |= models.PLAIN_OPTIONS
    model = build(case, seed=int(os.environ["RANK"]))  # Only rank 0 has the reference's weights.
    return fit(layout, model, layout.loader(ROWS, GLOBAL_BATCH), options, gradient_clip_val=CLIP)


@functools.cache
def expected(case):
    return reference(build(case), batches_of(ROWS, GLOBAL_BATCH), clip=CLIP)


def name_of(case):
    return f"{case[0].__name__}-{'tied' if case[1] else 'untied'}-{case[2].__name__}"


@pytest.mark.parametrize("case", CASES, ids=name_of)
@pytest.mark.parametrize(
    ("layout", "transport"),
    [(Layout(), "megapar"), *itertools.product(LAYOUTS, TRANSPORTS)],
    ids=str,
)
def test_equals_one_process(layout, transport, case):
    first, *others = each(layout, train, itertools.product([transport], CASES))[transport, case]
    assert min(expected(case).norms) > CLIP  # So clipping shapes the weights.
    first.assert_equals(expected(case))
    for other in others:
        assert (other.losses, other.norms) == (first.losses, first.norms)
