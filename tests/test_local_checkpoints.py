"""Node-local checkpoints. Four ranks play two hosts, each with a folder for its disk."""

import os
import resource
import shutil
import socket
from datetime import timedelta
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

import megapar
import megapar.lightning as nl
from megapar import CheckpointError
from megapar.checkpoint import ShardedTensor
from megapar.lightning.checkpointing.local import copies, tensors
from tests.support import models
from tests.support.models import Lit, Net
from tests.support.saving import QUIET, At, Line, in_one_job, points, scheduled, warned
from tests.support.training import Layout, batches_of, fit, reference, refusal

ROWS, BATCH = models.samples(24), 4
OPTIONS = models.PLAIN_OPTIONS | {"micro_batch_size": 2}


def test_cliques_are_those_of_the_specification():
    strategy = nl.CliqueReplicationStrategy.from_replication_params(2, 2)
    assert {tuple(strategy.clique(r, 8)) for r in range(8)} == {(0, 2), (1, 3), (4, 6), (5, 7)}
    assert nl.CliqueReplicationStrategy(2, 3).clique(9, 12) == [7, 9, 11]
    assert {tuple(strategy.clique(r, 10)) for r in range(10)} == {
        (0, 2),
        (1, 3),
        (4, 6, 8),
        (5, 7, 9),
    }
    for ranks in 2, 5:
        assert f"must divide the {ranks} ranks, at least" in refusal(strategy.clique, 0, ranks)


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (nl.CliqueReplicationStrategy, (8, 0), "replication_factor=0 must be"),
        (nl.LocalCheckpointCallback, (), "takes either"),
        (nl.LocalCheckpointCallback, (0,), "takes either"),
        (nl.LocalCheckpointCallback, (2, timedelta(hours=1)), "takes either"),
        (nl.LocalCheckpointManager, ("s3://bucket",), "remote URLs"),
        (nl.LocalCheckpointManager, ("/scratch", "../up"), "session_id='../up' must be"),
        (nl.LocalCheckpointManager, ("/scratch", "", 2), "repl_strategy=2 must be"),
        (nl.HierarchicalCheckpointIO, (nl.MegatronCheckpointIO(), "/scratch"), "must be a Local"),
    ],
)
def test_a_bad_argument_is_refused_at_once(make, arguments, message):
    assert message in refusal(make, *arguments)


def test_the_plugin_is_installed_only_for_the_callback_and_replicates_between_nodes():
    def installed(callbacks, **cluster):
        strategy = megapar.MegatronStrategy()
        trainer = L.Trainer(
            accelerator="cpu", strategy=strategy, callbacks=callbacks, **cluster, **QUIET
        )
        nl.update_trainer_local_checkpoint_io(trainer, "/scratch")
        return strategy.checkpoint_io

    assert isinstance(installed([]), nl.AsyncFinalizableCheckpointIO)
    io = installed([nl.LocalCheckpointCallback(5)], devices=4, num_nodes=2)
    assert io.async_save and io.local_ckpt_manager.repl_strategy.clique(1, 8) == [1, 5]
    assert str(io.local_ckpt_manager.root) == f"/scratch/local_ckpt/{socket.gethostname()}"
    alone = installed([nl.LocalCheckpointCallback(5)], devices=4).local_ckpt_manager
    assert alone.repl_strategy.clique(1, 4) == [1]


def model(seed):
    torch.manual_seed(seed)
    return Lit(Net(tied=True, layers=2), scheduled)


def plugin(folder, hosts=(0, 0, 1, 1), cliques=(2, 2), async_save=True, iteration_of=None):
    disk = folder / f"host{hosts[int(os.environ['RANK'])]}"
    manager = nl.LocalCheckpointManager(disk, "job", nl.CliqueReplicationStrategy(*cliques))
    shared = nl.MegatronCheckpointIO(async_save=async_save)
    return nl.HierarchicalCheckpointIO(shared, manager, iteration_of, async_save)


def on_rank_0(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def first_run(layout, folder):
    """Leaves shared checkpoints of steps 3 and 6, and a local one of step 4."""
    copies.BLOCK_NBYTES = tensors.BLOCK_NBYTES = 1000
    local = nl.LocalCheckpointCallback(every_n_train_steps=2)
    stop = At(5, lambda _: setattr(local, "every_n_train_steps", 100))
    shared = ModelCheckpoint(folder / "shared", "{step}", every_n_train_steps=3, save_top_k=-1)
    arguments = {"plugins": [plugin(folder)], "enable_checkpointing": True}
    loader = layout.loader(ROWS, BATCH)
    history = fit(layout, model(0), loader, OPTIONS, None, [stop, local, shared], **arguments)
    return history, sorted(str(path.relative_to(folder)) for path in folder.glob("host*/*/*/*"))


def resuming(damage=lambda folder: None, ckpt="step=3.ckpt", on=None, **settings):
    def case(layout, folder):
        on_rank_0(lambda: damage(shutil.copytree(folder.with_name("first"), folder)))
        layout, path = on or layout, ckpt and folder / "shared" / ckpt
        loader, io = layout.loader(ROWS, BATCH), plugin(folder, **settings)
        with warned() as warnings:
            history = fit(layout, model(1), loader, OPTIONS, path, plugins=[io])
        return history, warnings()

    return case


def lose(*patterns):
    return lambda folder: [shutil.rmtree(p) for pattern in patterns for p in folder.glob(pattern)]


def flip(folder):
    for shard in folder.glob("host0/job/0/*_0_local/*.safetensors"):
        data = bytearray(shard.read_bytes())
        data[-1] ^= 1
        shard.write_bytes(data)


def mix_runs(folder):
    """Rank 3's part is of the same step of another run."""
    for path in folder.glob("host*/job/*/*_3_local"):
        megapar.checkpoint.save(
            {"save": ("other", 4), "boxes": {}}, path, group=megapar.checkpoint.ALONE
        )


# The step that each resumes from, and what rank 0 is told.
RESUMES = {
    "intact": (resuming(), 4, "in place of"),
    "no-path": (resuming(lose("shared"), ckpt=None), 4, "no ckpt_path was given"),
    "no-shared": (resuming(lose("shared")), 4, "in place of"),
    "lost-disk": (resuming(lose("host0")), 4, "in place of"),
    "damaged": (resuming(flip), 4, "damaged"),
    "other-hosts-and-layout": (resuming(hosts=(2, 1, 2, 1), on=Layout(tp=2, dp=2)), 4, ""),
    "incomplete": (resuming(lose("host*/job/*/*_1_local")), 3, "not complete"),
    "mixed": (resuming(mix_runs), 3, "not complete"),
    "shared-is-newer": (resuming(iteration_of=lambda path: 5), 3, ""),
}


def resume(layout, folder, name):
    return RESUMES[name][0](layout, folder)


def evaluation(layout, folder):
    first, loader = folder.with_name("first"), layout.loader(ROWS, BATCH)
    trainer = layout.trainer(OPTIONS, plugins=[plugin(first)], limit_val_batches=1)
    trainer.validate(model(1), loader, ckpt_path=first / "shared/step=3.ckpt", verbose=False)
    return trainer.strategy.full_state_dict()


def by_hand(layout, folder):
    up = ShardedTensor("net.blocks.1.up.weight", torch.zeros(3, 16), (32, 16), (dist.get_rank(), 0))
    asked = {"up": up, "new": ShardedTensor("new", torch.zeros(1), (1,), (0,))}
    io = plugin(folder.with_name("first"))
    with warned():
        state, _, unexpected = io.load_checkpoint("absent", asked, strict="return_unexpected")
    return state["up"], (state["global_step"], unexpected)


def full_disk(_, folder):
    """Every rank keeps every part, by time, and from step 2 on rank 2 cannot write."""
    layout, limits = Layout(dp=4), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(trainer):
        if trainer.global_rank == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))

    callbacks = [At(2, fill), nl.LocalCheckpointCallback(train_time_interval=timedelta(0))]
    io = plugin(folder, cliques=(1, 4), async_save=False)
    trainer = layout.trainer(
        plugins=[io], callbacks=callbacks, enable_checkpointing=True, default_root_dir=folder
    )
    message = refusal(trainer.fit, Line(), points(layout), kind=CheckpointError)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    kept = [path.name[:12] for path in folder.glob("host*/job/*/iter*")]
    unplugged = layout.trainer(callbacks=callbacks, enable_checkpointing=True)
    return message, kept, refusal(unplugged.fit, Line(), points(layout))


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    cases = {"first": first_run, "evaluation": evaluation, "by-hand": by_hand, "full": full_disk}
    cases |= {name: partial(resume, name=name) for name in RESUMES}
    return in_one_job(Layout(pp=2, dp=2), tmp_path_factory.mktemp("local"), cases)


def test_each_host_keeps_the_newest_parts_of_its_ranks_and_of_their_cliques(ran):
    assert ran["first"][0][1] == [
        f"host{holder // 2}/job/{holder}/iter_0000004_{owner}_local"
        for holder in range(4)
        for owner in (holder % 2, holder % 2 + 2)
    ]


@pytest.mark.parametrize("name", RESUMES)
def test_a_run_resumes_from_the_newest_complete_checkpoint(ran, name):
    (history, warnings), (_, step, told) = ran[name][0], RESUMES[name]
    history.assert_equals(reference(model(0), batches_of(ROWS, BATCH)).since(step))
    if "layout" not in name:
        history.assert_equals(ran["first"][0][0].since(step), tolerance=0)
    assert told in warnings


def test_evaluation_loads_the_checkpoint_that_it_names(ran):
    expected = reference(model(0), batches_of(ROWS, BATCH)[:3]).weights
    torch.testing.assert_close(ran["evaluation"][0], expected, atol=1e-5, rtol=0)


def test_the_plugin_alone_loads_any_box_and_heeds_strictness(ran):
    expected = reference(model(0), batches_of(ROWS, BATCH)[:4]).weights["net.blocks.1.up.weight"]
    for rank, (rows, rest) in enumerate(ran["by-hand"]):
        torch.testing.assert_close(rows, expected[rank : rank + 3], atol=1e-5, rtol=0)
        assert rest == (4, ["new"])


def test_a_failed_save_is_raised_on_every_rank_and_leaves_the_one_before(ran):
    for message, kept, unplugged in ran["full"]:
        assert "checkpoint of step 2" in message and "rank 2" in message and "too large" in message
        assert kept == ["iter_0000001"] * 16
        assert "update_trainer_local_checkpoint_io" in unplugged
