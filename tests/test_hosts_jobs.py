"""Whole jobs on two hosts: under torchrun and SLURM's variables, with shared and local disks."""

import functools
import os
import re
import time
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import megapar
import megapar.lightning as nl
from megapar import CheckpointError, slurm
from megapar.loop.job import _choose_device
from tests.support import loops, models, ranks
from tests.support.hosts import hosts
from tests.support.processes import ROOT, Job
from tests.support.training import Layout, Recorder, batches_of, fit, reference, refusal
from tests.test_cli import CONFIG, main_on_rank
from tests.test_local_checkpoints import BATCH, OPTIONS, ROWS, model

exhaustive = pytest.mark.exhaustive
TWO_BY_TWO, SHAPE = (0, 0, 1, 1), {"devices": 2, "num_nodes": 2}
GRID = Layout(pp=2, dp=2)
TORCHRUNS = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
TORCHRUNS += ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


@pytest.fixture
def cluster(tmp_path):
    with hosts(tmp_path) as made:
        yield made


def of_srun(rank=0, nodes=2, per_node=2):
    """What `srun --nodes --ntasks-per-node` gives a task."""
    node, local = divmod(rank, per_node)
    size, names = nodes * per_node, f"node[0-{nodes - 1}]" if nodes > 1 else "node0"
    job = {"JOB_ID": 4711, "JOB_NAME": "train", "NODELIST": names, "NNODES": nodes, "NTASKS": size}
    step = {"STEP_ID": 0, "STEP_NODELIST": names, "STEP_NUM_TASKS": size}
    task = {"NTASKS_PER_NODE": per_node, "PROCID": rank, "LOCALID": local, "NODEID": node}
    variables = {f"SLURM_{name}": str(value) for name, value in (job | step | task).items()}
    return variables | {"SLURMD_NODENAME": f"node{node}"}


def _as_srun(place, rank):
    place(rank)
    for name in TORCHRUNS:
        del os.environ[name]
    os.environ.update(of_srun(rank))


def srun(cluster, function, *args, **kwargs):
    prepare = functools.partial(_as_srun, cluster.placing(TWO_BY_TWO))
    return ranks.launch(4, function, *args, prepare=prepare, **kwargs)


@functools.cache
def expected():
    return reference(model(0), batches_of(ROWS, BATCH))


def _saved_and_resumed(folder):
    layout = GRID
    saving = [ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)]
    arguments = SHAPE | {"enable_checkpointing": True, "default_root_dir": folder}
    loader = layout.loader(ROWS, BATCH)
    fit(layout, model(0), loader, OPTIONS, callbacks=saving, **arguments)
    return fit(layout, model(1), loader, OPTIONS, folder / "step=3.ckpt", **SHAPE)


@pytest.mark.parametrize("own", ["127.0.1.1", pytest.param(None, marks=exhaustive)])
def test_a_trainer_under_slurm_saves_and_resumes_whatever_a_host_calls_itself(
    cluster, tmp_path, own
):
    cluster.resolve(own)
    resumed, *_ = srun(cluster, _saved_and_resumed, tmp_path / "shared")
    resumed.assert_equals(expected().since(3))


def _own_loop():
    layout = Layout(tp=2, dp=2)
    return loops.by_hand(layout, _plain(), layout.loader(ROWS, BATCH), OPTIONS)


def _plain(seed=0):
    torch.manual_seed(seed)
    return models.plain(False, lambda module: torch.optim.SGD(module.parameters(), lr=0.1))


@exhaustive
def test_a_loop_without_lightning_under_slurm(cluster):
    history, *_ = srun(cluster, _own_loop)
    history.assert_equals(reference(_plain(), batches_of(ROWS, BATCH)))


def train_command(folder, out, *more):
    (folder / "gpt.yaml").write_text(CONFIG)
    (folder / "text").write_text("".join(f"{n} squared is {n * n}. " for n in range(45)))
    files = f"--config={folder / 'gpt.yaml'}", f"--data={folder / 'text'}", f"--out={out}"
    return ["train", *files, "--accelerator=cpu", "--batch-size=8", "--steps=4", *more]


def losses_in(out):
    (log,) = out.glob("logs/*/metrics.csv")
    header, *rows = (line.split(",") for line in log.read_text().splitlines())
    return [float(loss) for row in rows if (loss := row[header.index("reduced_train_loss")])]


def alone(folder):
    ranks.launch(1, main_on_rank, train_command(folder, folder / "alone"))
    losses = losses_in(folder / "alone")
    assert len(losses) == 4
    return pytest.approx(losses, abs=1e-5)


@exhaustive
def test_the_command_under_slurm(cluster, tmp_path):
    command = train_command(tmp_path, tmp_path / "out", "--tp=2")
    (status, out, err), *others = srun(cluster, main_on_rank, command)
    assert (status, err, others) == (0, "", [(0, "", "")] * 3)
    assert out.count("Starting a new run") == 1
    assert losses_in(tmp_path / "out") == alone(tmp_path)


@exhaustive
def test_the_command_in_a_lone_task_starts_its_own_ranks(tmp_path):
    command = train_command(tmp_path, tmp_path / "out", "--devices=2")
    with Job(tmp_path).python("-m", "megapar", *command, env=of_srun(nodes=1, per_node=1)) as job:
        assert job.end() == [0], job.output
        assert "on 2 cpu ranks" in job.output


def torchrun(job, cluster, *arguments):
    for host in 0, 1:
        shape = ["--nnodes=2", "--nproc-per-node=2", f"--node-rank={host}", "--master-addr=node0"]
        job.python("-m", "torch.distributed.run", *shape, *arguments, prefix=cluster.prefix(host))
    return job.end()


@exhaustive
def test_the_command_under_torchrun(cluster, tmp_path):
    cluster.resolve("127.0.1.1")
    command = train_command(tmp_path, tmp_path / "out", "--pp=2")
    with Job(tmp_path) as job:
        assert torchrun(job, cluster, "-m", "megapar", *command) == [0, 0], job.output
        assert job.output.count("The checkpoint is") == 1
    assert losses_in(tmp_path / "out") == alone(tmp_path)


@exhaustive
def test_a_script_under_torchrun(cluster, tmp_path):
    script = (ROOT / "examples" / "plain_module.py").read_text()
    (tmp_path / "script.py").write_text(script.replace("devices=4", "devices=2, num_nodes=2"))
    with Job(tmp_path) as job:
        assert torchrun(job, cluster, "script.py") == [0, 0], job.output
        assert float(re.search(r"final loss: (\S+)", job.output)[1]) < 0.5


OF_TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
OF_TORCHRUN |= {"RANK": "3", "LOCAL_RANK": "1"}
OF_SBATCH = {name: value for name, value in of_srun().items() if "STEP" not in name}


@pytest.mark.parametrize(
    ("variables", "devices", "nodes", "words"),
    [
        (OF_TORCHRUN, 2, 1, "devices=2 and num_nodes=1 do not fit the 4 ranks that torchrun has"),
        (OF_TORCHRUN, 1, 4, "2 of them on this host. Give devices= its --nproc-per-node"),
        (of_srun(3), 2, 3, "do not fit the 4 ranks that srun has started"),
        (of_srun(3), 1, 4, "Give devices= its --ntasks-per-node"),
        (of_srun(nodes=1, per_node=1), 4, 1, "do not fit the 1 ranks"),
        (OF_SBATCH, 2, 2, "Put srun before the command"),
    ],
)
def test_a_shape_that_is_not_the_launchers_is_refused(
    monkeypatch, variables, devices, nodes, words
):
    monkeypatch.setattr(os, "environ", dict(variables))
    shape = {"accelerator": "cpu", "devices": devices, "num_nodes": nodes}
    assert words in refusal(L.Trainer, strategy=megapar.MegatronStrategy(), **shape)
    assert words in refusal(L.Fabric, strategy=nl.FabricMegatronStrategy(), **shape)


def _without_a_launcher():
    for name in TORCHRUNS:
        del os.environ[name]
    options = OPTIONS | {"timeout": timedelta(seconds=5)}
    return refusal(fit, Layout(), model(0), Layout().loader(ROWS, BATCH), options, num_nodes=2)


def test_several_nodes_without_a_launcher_need_an_address():
    (message,) = ranks.launch(1, _without_a_launcher)
    assert "num_nodes=2, but no launcher has started this process. Use torchrun" in message


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (OF_SBATCH, "Put srun before the command"),
        ({k: v for k, v in of_srun().items() if "PER_NODE" not in k}, "without --ntasks-per-node"),
        (of_srun(), "--devices 4 differs from the 2 ranks that srun started"),
    ],
)
def test_the_command_refuses_what_slurm_has_not_started(monkeypatch, tmp_path, variables, words):
    monkeypatch.setattr(os, "environ", dict(variables))
    status, _, err = main_on_rank(train_command(tmp_path, tmp_path / "out", "--devices=4"))
    assert status == 1 and words in err


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[03-05,09],cpu[1-2]", "gpu03"), ("r[1-2]n[7,8]-ib", "r1n7-ib")],
)
def test_the_first_of_slurms_nodes_is_the_master(monkeypatch, nodes, first):
    monkeypatch.setattr(os, "environ", of_srun(3) | {"SLURM_STEP_NODELIST": nodes})
    assert slurm.task() == slurm.Task(3, 1, 4, 2, 2, "4711.0", first, 19711)
    fabric = L.Fabric(accelerator="cpu", strategy=nl.FabricMegatronStrategy(), **SHAPE)
    assert fabric.strategy.cluster_environment.main_address == first


def test_srun_in_an_interactive_job_is_told_to_take_another_name(monkeypatch):
    monkeypatch.setattr(os, "environ", of_srun(3) | {"SLURM_JOB_NAME": "interactive"})
    assert "another --job-name" in refusal(
        L.Fabric, accelerator="cpu", strategy=nl.FabricMegatronStrategy(), **SHAPE
    )


def _in_a_batch_script():
    for name in TORCHRUNS:
        del os.environ[name]
    os.environ.update(OF_SBATCH)
    with pytest.warns(UserWarning, match="which trains alone. For one job, put srun"):
        megapar.Parallel(device="cpu")


def test_a_loop_that_a_batch_script_starts_without_srun_is_warned():
    ranks.launch(1, _in_a_batch_script)


@pytest.mark.parametrize(("gpus", "index"), [(2, 1), (1, 0)])
def test_a_loop_takes_its_tasks_gpu_also_if_its_rank_is_exported(monkeypatch, gpus, index):
    monkeypatch.setattr(os, "environ", of_srun(3) | {"RANK": "3", "WORLD_SIZE": "4"})
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus)
    assert _choose_device("cuda").index == index


def _as_two_steps_on_one_port(rank):
    port = os.environ["MASTER_PORT"]
    for name in TORCHRUNS:
        del os.environ[name]
    os.environ.update(of_srun(min(rank, 1), nodes=1), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ["SLURM_STEP_ID"] = "01"[rank == 2]


def _meeting_a_stranger():
    is_stranger = os.environ["SLURM_STEP_ID"] == "1"
    while os.environ["SLURM_PROCID"] == "1" and not is_stranger and not os.path.exists("refused"):
        time.sleep(0.01)
    try:
        megapar.Parallel(device="cpu")
    finally:
        Path("refused").touch()


def test_a_rank_is_never_taken_into_another_job_on_its_port(tmp_path):
    with Job(tmp_path).fork(3, _meeting_a_stranger, prepare=_as_two_steps_on_one_port) as job:
        assert job.end(30) == [0, 0, 1], job.output
    assert "step 4711.1 has called rank 0, and reached that of SLURM's step 4711.0" in job.output


def _on_the_local_disk(disk, async_save):
    layout, options = GRID, OPTIONS | {"ckpt_async_save": async_save}
    arguments = SHAPE | {"enable_checkpointing": True, "kind": CheckpointError}
    saving = [ModelCheckpoint(disk, "{step}", every_n_train_steps=2)]
    loader = layout.loader(ROWS, BATCH)
    return refusal(fit, layout, model(0), loader, options, callbacks=saving, **arguments)


@pytest.mark.parametrize("async_save", [False, pytest.param(True, marks=exhaustive)])
def test_a_folder_that_the_hosts_do_not_share_is_refused(cluster, async_save):
    for message in cluster.launch(TWO_BY_TWO, _on_the_local_disk, cluster.disk, async_save):
        assert "is not visible here. Save to a filesystem that all ranks share" in message
    assert [list(disk.iterdir()) for disk in cluster.disks] == [[], []]


@exhaustive
@pytest.mark.parametrize("is_begun", [False, True])
def test_the_command_refuses_such_a_folder_before_it_trains(cluster, tmp_path, is_begun):
    command = train_command(tmp_path, cluster.disk / "out")
    if is_begun:
        assert cluster.launch([0], main_on_rank, command)[0][0] == 0
    with Job(tmp_path) as job:
        job.fork(4, _command, [*command, "--steps=8"], prepare=cluster.placing(TWO_BY_TWO))
        assert 0 not in job.end(60), job.output
        assert "is not the same folder on every host" in job.output
        assert "loss" not in job.output


def _command(argv):
    raise SystemExit(megapar.cli.main(argv))


def _with_local_checkpoints(disk, seed, steps, layout=GRID, shape=SHAPE, make=model):
    recorder = Recorder()
    callbacks = [recorder, nl.LocalCheckpointCallback(every_n_train_steps=2)]
    arguments = shape | {"max_steps": steps, "enable_checkpointing": True}
    trainer = layout.trainer(OPTIONS, callbacks=callbacks, default_root_dir=disk, **arguments)
    nl.update_trainer_local_checkpoint_io(trainer, disk)
    trainer.fit(make(seed), layout.loader(ROWS, BATCH))
    return recorder.history


@pytest.mark.parametrize("wiped", [0, pytest.param(1, marks=exhaustive)])
def test_local_checkpoints_outlive_a_hosts_disk(cluster, wiped):
    cluster.resolve("127.0.1.1")
    cluster.launch(TWO_BY_TWO, _with_local_checkpoints, cluster.disk, 0, 4)
    assert all(any(disk.rglob("*.safetensors")) for disk in cluster.disks)
    cluster.wipe(wiped)
    resumed, *_ = cluster.launch(TWO_BY_TWO, _with_local_checkpoints, cluster.disk, 1, 6)
    resumed.assert_equals(expected().since(4))


@exhaustive
def test_local_checkpoints_follow_a_job_that_loses_host_after_host(tmp_path):
    with hosts(tmp_path, 4) as cluster:
        for seed, size in enumerate([4, 3, 2]):
            run = seed, 2 * seed + 2, Layout(pp=size), {"devices": 1, "num_nodes": size}, _plain
            resumed, *_ = cluster.launch(range(size), _with_local_checkpoints, cluster.disk, *run)
    resumed.assert_equals(reference(_plain(), batches_of(ROWS, BATCH)).since(4))
