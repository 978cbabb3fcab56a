"""Deep copies and pickles of a LightningModule, made while it trains."""

import copy
import io

import lightning as L
import pytest
import torch
from torch import nn
from torchmetrics import SumMetric

import megapar
from tests.support.training import Layout

ROWS = torch.linspace(-1, 1, 8 * 6).reshape(8, 6)
TP_PLAN = {"blocks.*.0": "colwise", "blocks.*.1": "rowwise"}


class Small(L.LightningModule):
    def __init__(self, metric=None):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 6), nn.RMSNorm(6)) for _ in range(2))
        self.blocks, self.metric = nn.Sequential(*blocks), metric

    def training_step(self, batch):
        return (self.blocks(batch.expand(4, -1, -1).transpose(0, 1)) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def after_each_step(layout, model, function, **options):
    found = []
    callback = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: found.append(function(model))
    )
    layout.trainer(options, callbacks=[callback]).fit(model, layout.loader(ROWS, 4))
    return found


def copies_of_a_replica(layout):
    def take(model):
        plain = Small()
        plain.load_state_dict(model.state_dict())
        return plain, copy.deepcopy(model), pickled(model), pickled(copy.deepcopy(model))

    for options in {}, {"recompute_granularity": "full"}:
        plain, *copies = after_each_step(layout, Small(), take, **options)[0]
        expected = torch.autograd.grad(plain.training_step(ROWS), list(plain.parameters()))
        for twin in copies:
            twin.training_step(ROWS).backward()
            torch.testing.assert_close([p.grad for p in twin.parameters()], list(expected))


def test_copies_of_a_replicated_model_are_plain_and_keep_the_weights_of_their_step():
    Layout(dp=2).launch(copies_of_a_replica)


def refuse(model):
    with pytest.raises(TypeError, match=r"cannot be pickled.*full_state_dict"):
        pickled(model)
    return copy.deepcopy(model)


def copies_of_what_needs_the_ranks(_):
    overlap = megapar.DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
    )
    for layout, options in [
        (Layout(tp=2), {"tp_plan": TP_PLAN}),
        (Layout(pp=2), {}),
        (Layout(cp=2), {}),
        (Layout(dp=2), {"fsdp": "megatron"}),
        (Layout(dp=2), {"ddp": overlap}),
    ]:
        both = after_each_step(layout, Small(), lambda m: (refuse(m), refuse(m.blocks)), **options)
        assert len(both) == 2

    model = Small(SumMetric())
    twin = after_each_step(Layout(tp=2), model, refuse, tp_plan=TP_PLAN)[0]
    twin.metric.update(3)
    assert twin.metric.compute() == 3  # One replica, though on two ranks.
    model = Small(SumMetric())
    after_each_step(Layout(dp=2), model, refuse)
    assert pickled(model).metric.process_group is None


def test_a_model_that_needs_the_ranks_can_be_copied_and_says_why_it_is_not_pickled():
    Layout(dp=2).launch(copies_of_what_needs_the_ranks)
