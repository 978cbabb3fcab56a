"""The check of replicas finds one flipped bit on any layout, and nothing in a sound run."""

import re

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd

import megapar
import megapar.lightning as nl
from megapar.optim import consistency
from megapar.placement import Piece
from tests.support import models, stopping
from tests.support.jobs import on_rank_0, on_ranks, our_warnings
from tests.support.models import Lit, Net
from tests.support.modes import MODES, fsdp, layerzero
from tests.support.nemo import seeded
from tests.support.processes import Job
from tests.support.stopping import At
from tests.support.training import Layout, batches_of, each, fit, reference, refusal

ROWS = models.samples(36)
EVERY = {"check_replicas_every_n_steps": 1}


def flip(tensor, bit=0):
    tensor.detach()[(0,) * (tensor.ndim - 1)][:1].view(torch.uint8)[bit // 8] ^= 1 << bit % 8


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "int8", "complex64"])
def test_each_bit_changes_the_fingerprint_also_times_the_number_of_copies(dtype):
    data = (torch.arange(6.0) - 2).view(2, 3).to(getattr(torch, dtype))
    before = int(consistency.fingerprint(Piece(data, (5, 7))))
    for bit in range(8 * data.element_size()):
        flip(changed := data.clone(), bit)
        assert (int(consistency.fingerprint(Piece(changed, (5, 7)))) - before) % 2**32


def test_parts_add_up_to_the_whole_and_their_places_count(monkeypatch):
    data = torch.randn(5, 7, 3, generator=torch.Generator().manual_seed(0))
    whole = consistency.fingerprint(Piece(data, (0, 0, 0)))
    parts = Piece(data[:, :2], (0, 0, 0)), Piece(data[:, 2:], (0, 2, 0))
    assert sum(map(consistency.fingerprint, parts)) == whole
    assert consistency.fingerprint(Piece(data.flip(1), (0, 0, 0))) != whole
    monkeypatch.setattr(consistency, "_ELEMENTS_AT_ONCE", 4)
    assert consistency.fingerprint(Piece(data, (0, 0, 0))) == whole


def with_experts(optim):
    from megapar import llm

    shape = {"num_moe_experts": 4, "vocab_size": models.VOCABULARY, "seq_length": 16}
    model = llm.GPTModel(llm.GPTConfig(2, 16, 4, add_bias_linear=False, **shape), optim=optim)
    model.configure_model()
    return model


def adam(module):
    return torch.optim.Adam(module.parameters(), lr=0.01)


def rmsprop(module):
    return torch.optim.RMSprop(module.parameters(), lr=0.01, momentum=0.5, weight_decay=0.1)


def majority(rank, others):
    return f"rank {rank} against the majority, ranks {others}"


def draw(first, second):
    return f"rank {first} against rank {second}, with no majority"


UP, NORM, TIED = "blocks.0.up", "blocks.0.(norm|down.bias)", "net.embed.weight"
EXPERT = "experts"
TWICE = {"num_distributed_optimizer_instances": 2}
ENCODER = Layout(tp=2, enc_tp=1, enc_pp=1)

# By layout and case: the arguments, the weight and rank with the flipped bit, and what is found.
CASES = {
    Layout(tp=2, pp=2): {
        "whole": ({}, NORM, 1, draw(0, 1)),
        "summed": ({"sequence_parallel": True}, NORM, 1, draw(0, 1)),
        "tied": ({}, TIED, 3, draw(1, 3)),
    },
    Layout(dp=4): {
        "first": ({}, UP, 0, majority(0, "1, 2, 3")),
        "not sharded": (MODES["pytorch"], UP, 2, majority(2, "0, 1, 3")),
        "overlapped": (MODES["overlapped"], UP, 2, majority(2, "0, 1, 3")),
        "frozen": ({}, "net.positions.weight", 3, majority(3, "0, 1, 2")),
        "bf16": ({}, UP, 1, majority(1, "0, 2, 3")),
        "layerzero": (layerzero(zero3_size=2), "blocks", 2, draw(0, 2)),
        "hybrid": (fsdp() | TWICE, "blocks", 0, draw(0, 2)),
    },
    Layout(cp=2): {"context": ({}, UP, 1, draw(0, 1))},
    Layout(dp=4, ep=2): {EXPERT: ({}, EXPERT, 3, draw(1, 3))},
    Layout(tp=2, dp=3): {
        "whole": ({}, NORM, 5, majority(5, "0, 1, 2, 3, 4")),
        "split": ({"process_group_backend": "gloo"}, UP, 3, majority(3, "1, 5")),
        "sharded": (fsdp(), NORM, 1, draw(0, 1)),
        "rmsprop": (MODES["pytorch"], UP, 3, majority(3, "1, 5")),
    },
    ENCODER: {"tied": ({}, TIED, 2, draw(0, 2)), "rmsprop": ({}, TIED, 1, draw(0, 1))},
}


def build(case):
    if case == EXPERT:
        return seeded(with_experts, adam)
    model = seeded(models.plain, True, rmsprop if case == "rmsprop" else adam)
    model.net.positions.requires_grad_(case != "frozen")
    return model


def flip_in_the_third_step(layout, case):
    options, part, rank, _ = CASES[layout][case]
    options, struck = options | EVERY | ({} if case == EXPERT else models.PLAIN_OPTIONS), []

    def strike():
        share = trainer.strategy._run.engine.share
        kept = {r.name: share.pieces_to_load(r) for r in share.table if re.search(part, r.name)}
        struck.extend([name for name, pieces in kept.items() if pieces][:1])
        flip(kept[struck[0]][0].data)

    precision = "bf16-true" if case == "bf16" else "32-true"
    striker = At("on_after_backward", 3, strike, [rank])
    trainer = layout.trainer(options, callbacks=[striker], precision=precision)
    return struck, refusal(
        trainer.fit, build(case), layout.loader(ROWS, 12), kind=megapar.CommError
    )


@pytest.mark.parametrize(
    ("layout", "case"),
    [
        pytest.param(layout, case, marks=[pytest.mark.exhaustive] * (number > 1))
        for number, layout in enumerate(CASES)
        for case in CASES[layout]
    ],
    ids=str,
)
def test_one_flipped_bit_is_named_on_every_rank(layout, case):
    ranks = each(layout, flip_in_the_third_step, CASES[layout])[case]
    *_, rank, finding = CASES[layout][case]
    assert ranks[rank][0], ranks
    [name], [message] = ranks[rank][0], {message for _, message in ranks}
    assert message.startswith(f"In step 3, the copies of the weight {name!r} differ: {finding}. A ")


class Unsteady(Net):
    """Like a kernel that adds in another order on each rank."""

    def prologue(self, tokens):
        x = super().prologue(tokens)
        if x.requires_grad and torch.distributed.is_initialized():
            x.register_hook(lambda gradient: gradient * (1 + 1e-6 * torch.distributed.get_rank()))
        return x


@on_ranks(Layout(tp=2))
def test_rounding_on_tensor_ranks_is_no_difference(layout, folder):
    loader, options = layout.loader(ROWS, 12), models.PLAIN_OPTIONS | EVERY
    history = fit(layout, Lit(seeded(Unsteady)), loader, options)
    on_rank_0(lambda: history.assert_equals(reference(Lit(seeded(Net)), batches_of(ROWS, 12))))


@on_ranks(Layout(dp=2))
def test_a_loop_under_fabric_is_checked_at_its_period(layout, folder):
    strategy = nl.FabricMegatronStrategy(check_replicas_every_n_steps=3, ddp="pytorch")
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    model = stopping.Model()
    _, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    for step in 1, 2, 3:
        strategy.forward_backward(model.loss, (torch.ones(2, 8), torch.ones(2, 8)))
        if step == 1 and fabric.global_rank:
            flip(model.blocks[1][0].bias, bit=20)
        message = refusal(optimizer.step, kind=megapar.CommError)
        assert (message is None) == (step < 3)
    assert f"In step 3, the copies of the weight 'blocks.1.0.bias' differ: {draw(0, 1)}." in message


@on_ranks(Layout(dp=2))
def test_it_says_once_where_it_does_not_apply(layout, folder):
    state = local_sgd.PostLocalSGDState(None, None, 0, post_local_gradient_allreduce=False)
    drifting = {"ddp_comm_state": state, "ddp_comm_hook": local_sgd.post_localSGD_hook}
    drifting |= {"ddp": "pytorch", "model_averaging_period": 2}
    with our_warnings() as messages:
        layout.trainer(drifting | EVERY).fit(stopping.Model())
        pipeline = Layout(pp=2).trainer(EVERY, limit_val_batches=0)
        pipeline.fit(stopping.Model())
    reasons = [m for m in messages if "check_replicas_every_n_steps does not apply" in m]
    on_rank_0(lambda: len(reasons) == 2 and "SGD" in reasons[0] and "one copy" in reasons[1])


def saving_under_each_mode(layout, folder):
    for name, mode in MODES.items():
        saver = ModelCheckpoint(folder / name, "{step}", every_n_train_steps=1)
        arguments = {"enable_checkpointing": True, "max_steps": 2, "limit_val_batches": 0}
        options = mode | {"check_replicas_every_n_steps": 100}
        layout.trainer(options, callbacks=[saver], **arguments).fit(stopping.Model())


def test_healthy_replicas_pass_the_check_before_a_save_however_they_are_sharded(tmp_path):
    Layout(dp=2).launch(saving_under_each_mode, tmp_path)
    assert len(list(tmp_path.glob("*/step=2.ckpt"))) == len(MODES)


def corrupted(period, options):
    def strike(trainer, module, *_):
        if trainer.global_step == 5 and trainer.global_rank == 1:
            flip(module.blocks[0][0].bias)

    striker = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=strike)
    saver = {"dirpath": "run", "every_n_train_steps": 2, "save_on_exception": True}
    strategy = options | {"check_replicas_every_n_steps": period, "ckpt_async_save": False}
    stopping.script(saver=saver, strategy=strategy, callbacks=[striker])


@pytest.mark.parametrize(
    ("period", "options", "moment"),
    [(2, {}, "In step 6"), (100, {"ddp": "pytorch"}, "Before a save")],
)
def test_the_job_ends_before_it_saves_the_step(tmp_path, period, options, moment):
    with Job(tmp_path).fork(2, corrupted, period, options) as job:
        assert job.end() == [1, 1], job.output
    assert f"CommError: {moment}, the copies of the weight 'blocks.0.0.bias' differ" in job.output
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["epoch=0-step=4.ckpt"]


@pytest.mark.parametrize("period", [0, True, 1.5])
def test_a_bad_period_is_refused(period):
    for front in megapar.MegatronStrategy, megapar.Parallel, nl.FabricMegatronStrategy:
        message = refusal(front, check_replicas_every_n_steps=period)
        assert f"check_replicas_every_n_steps={period} must be" in message
