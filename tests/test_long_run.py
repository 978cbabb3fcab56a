"""A long run with saves, validation and logging ends with no more in use than it had early on."""

import ctypes
import gc
import os
import re
import sys
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import megapar.lightning as nl
from megapar import checkpoint
from tests.support import models, modes
from tests.support.hosts import Spread
from tests.support.models import Lit, Net
from tests.support.parity import adamw
from tests.support.saving import names_in
from tests.support.training import Layout

pytestmark = pytest.mark.exhaustive

STEPS, SAVE_EVERY, MEASURE_EVERY, BATCH = 5000, 25, 1000, 2
PATIENCE = timedelta(hours=1)
# The growth that is allowed after the first measurement. There are 240 saves after it.
SLACK = {
    "descriptors": 0,
    "threads": 2,  # A writer that has finished may not have left yet.
    "mappings": 10,
    "private KiB": 1024,
    "shared KiB": 0,  # What is mapped. A ring's pages become resident one by one, in its first lap.
    "allocated KiB": 128,
    "Python objects": 100,
    "Python blocks": 1000,
}


class MallocInfo(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]


def in_use():
    gc.collect()
    sys._clear_type_cache()  # It keeps thousands of names alive, and fills slowly.
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    sizes, own = mallinfo().sizes, Path("/proc/self")
    maps, status = (own / "maps").read_text(), (own / "status").read_text()
    shared = re.findall(r"^(\w+)-(\w+) ...s ", maps, re.MULTILINE)
    return {
        "descriptors": len(os.listdir(own / "fd")),
        "threads": len(os.listdir(own / "task")),
        "mappings": maps.count("\n"),
        "private KiB": int(re.search(r"RssAnon:\s*(\d+)", status)[1]),
        "shared KiB": sum(int(stop, 16) - int(start, 16) for start, stop in shared) >> 10,
        "resident of the shared KiB": int(re.search(r"RssShmem:\s*(\d+)", status)[1]),
        "allocated KiB": (sizes[4] + sizes[7]) >> 10,  # hblkhd and uordblks
        "Python objects": len(gc.get_objects()),
        "Python blocks": sys.getallocatedblocks(),
    }


class Meter(L.Callback):
    def __init__(self):
        self.readings = []

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step % MEASURE_EVERY == 0:
            trainer.strategy.checkpoint_io.maybe_finalize_save_checkpoint(blocking=True)
            self.readings.append(in_use())


def train(layout, options, folder):
    torch.manual_seed(0)
    meter = Meter()
    best = ModelCheckpoint(folder / "saved", "{step}", "val_loss", save_top_k=2, save_last=True)
    latest = ModelCheckpoint(folder / "latest", "{step}", every_n_train_steps=SAVE_EVERY)
    trainer = layout.trainer(
        models.PLAIN_OPTIONS | options | {"ckpt_async_save": True, "timeout": PATIENCE},
        callbacks=[meter, best, latest, nl.LocalCheckpointCallback(4 * SAVE_EVERY)],
        enable_checkpointing=True,
        logger=CSVLogger(folder),
        log_every_n_steps=10,
        gradient_clip_val=1.0,
        max_epochs=-1,
        max_steps=STEPS,
    )
    nl.update_trainer_local_checkpoint_io(trainer, folder)
    rows = models.samples(100 * BATCH - 1)
    loaders = layout.loader(rows, BATCH, shuffle=True), layout.loader(rows[:3], BATCH)
    trainer.fit(Lit(Net(tied=True, dropout=0.1, layers=layout.pp), adamw), *loaders)
    return meter.readings


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(pp=2, dp=2), modes.fsdp(bucket_size=2000) | {"pipeline_schedule": "zero-bubble"}),
        (Layout(tp=2), {"sequence_parallel": True, "save_ckpt_format": "torch_dist"}),
        (Spread(dp=2, hosts="01"), {}),
    ],
    ids=["pp2-dp2-fsdp", "tp2-sp", "dp2-hosts"],
)
def test_5000_steps_leave_memory_descriptors_and_threads_flat(layout, options, tmp_path):
    by_rank = layout.launch(train, options, tmp_path, timeout_s=PATIENCE.total_seconds())
    print(*by_rank, sep="\n")
    for first, *later in by_rank:
        assert len(later) == STEPS // MEASURE_EVERY - 1
        growth = {name: max(each[name] for each in later) - first[name] for name in SLACK}
        assert {name: more for name, more in growth.items() if more > SLACK[name]} == {}
    assert names_in(tmp_path / "latest") == [f"step={STEPS}.ckpt"]
    assert len(names_in(tmp_path / "saved")) == 3
    assert checkpoint.read(tmp_path / "saved" / "last.ckpt")["net.embed.weight"].any()
