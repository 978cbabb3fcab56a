"""Recomputation on several ranks, with dropout, which the parity matrix has to leave out."""

import torch

from tests.support import models
from tests.support.training import Layout, fit

CONFIGS = [
    {},
    {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2},
    {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "layernorm", "k"]},
]


def train_each(layout):
    histories = []
    for config in CONFIGS:
        torch.manual_seed(0)
        model, loader = models.Lit(models.Net(dropout=0.3)), layout.loader(models.samples(8), 4)
        options = models.PLAIN_OPTIONS | {"pipeline_schedule": "zero-bubble"}
        histories.append(fit(layout, model, loader, options | config))
    return histories


def test_dropout_is_replayed_inside_and_outside_split_regions():
    plain, *recomputed = Layout(tp=2, pp=2).launch(train_each)[0]
    for history in recomputed:
        history.assert_equals(plain, tolerance=0)
