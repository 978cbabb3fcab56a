"""Every layout sees one global order of samples, and resumes at the right one."""

import multiprocessing
import random
import warnings
from itertools import chain

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

from tests.support.training import Layout, each, refusal

COUNT, GLOBAL_BATCH = 27, 8


class Counting(L.LightningModule):
    """Notes the samples that reach a step."""

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append((self.global_step, batch.tolist()))
        return self.blocks(batch.float().view(-1, 1)).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


class Batches:
    def __init__(self, lists):
        self.lists = lists

    def __len__(self):
        return len(self.lists)

    def __iter__(self):
        return map(torch.tensor, self.lists)


class PythonShuffle(Sampler):
    def __len__(self):
        return COUNT

    def __iter__(self):
        return iter(random.sample(range(COUNT), COUNT))


def distributed(layout, trainer):
    sampler = DistributedSampler(range(24), **trainer.distributed_sampler_kwargs)
    return layout.loader(range(24), GLOBAL_BATCH, sampler=sampler)


def pairs(layout, trainer):
    size = GLOBAL_BATCH // layout.dp
    return [list(range(start, min(start + size, COUNT))) for start in range(0, COUNT, size)]


def plain(**options):
    return lambda layout, trainer: layout.loader(range(COUNT), GLOBAL_BATCH, **options)


LOADERS = {
    "in order": plain(),
    "shuffled": plain(shuffle=True),
    "own generator": plain(shuffle=True, generator=torch.Generator().manual_seed(5)),
    "own sampler": plain(sampler=PythonShuffle()),
    "drop_last": plain(shuffle=True, drop_last=True),
    "batch sampler": lambda *place: DataLoader(range(COUNT), batch_sampler=pairs(*place)),
    "any iterable": lambda *place: Batches(pairs(*place)),
    "stream": lambda layout, trainer: layout.loader(Stream(range(COUNT)), GLOBAL_BATCH),
    "DistributedSampler": distributed,
}


def consume(layout, name, save=None, resume=None):
    class Saves(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if save and trainer.global_step == 2:
                trainer.save_checkpoint(save / name)

    trainer, model = layout.trainer(max_epochs=2, callbacks=[Saves()]), Counting()
    torch.manual_seed(1 if resume else trainer.global_rank)
    random.seed(trainer.global_rank)
    trainer.fit(model, LOADERS[name](layout, trainer), ckpt_path=resume and resume / name)
    return model.seen


def consume_all(layout, **files):
    return {name: consume(layout, name, **files) for name in LOADERS}


def steps_of(replicas):
    """Return the sorted samples of each step, over all replicas."""
    steps = {}
    for step, samples in (entry for seen in replicas for entry in seen):
        steps[step] = sorted(steps.get(step, []) + samples)
    return steps


@pytest.mark.parametrize("name", LOADERS)
def test_every_layout_has_the_same_order(name):
    alone = steps_of(each(Layout(), consume, LOADERS)[name])
    assert steps_of(each(Layout(dp=4), consume, LOADERS)[name]) == alone
    staged = each(Layout(pp=2, dp=2), consume, LOADERS)[name]
    assert steps_of(staged[:2]) == steps_of(staged[2:]) == alone

    steps = [alone[step] for step in sorted(alone)]
    epochs = [list(chain(*steps[: len(steps) // 2])), list(chain(*steps[len(steps) // 2 :]))]
    expected = 24 if name in ("drop_last", "DistributedSampler") else COUNT
    assert all(len(epoch) == len(set(epoch)) == expected for epoch in epochs)
    shuffles = name not in ("in order", "batch sampler", "any iterable", "stream")
    assert (epochs[0] != epochs[1]) == shuffles == (epochs[0] != list(range(COUNT)))


def test_a_resumed_run_gets_the_samples_it_would_have_had(tmp_path):
    unbroken = Layout(dp=2).launch(consume_all, save=tmp_path)
    for layout in (Layout(dp=4), Layout()):
        resumed = layout.launch(consume_all, resume=tmp_path)
        for name in LOADERS:
            expected = steps_of(rank[name] for rank in unbroken)
            del expected[0], expected[1]
            assert steps_of(rank[name] for rank in resumed) == expected, (name, layout)


def own_streams(layout, save=None, resume=None):
    trainer, model = (
        layout.trainer(max_steps=2 if save else 9, max_epochs=2 if resume else 1),
        Counting(),
    )
    replica = trainer.strategy.coordinates["dp"]
    stream = Stream(range(100 * replica, 100 * replica + 6 + 4 * replica))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, DataLoader(stream, 2), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return [sample for _, batch in model.seen for sample in batch], [str(w.message) for w in caught]


def test_replicas_with_streams_of_their_own_keep_them_to_the_end():
    (first, _), (second, _) = Layout(dp=2).launch(own_streams)
    assert (first, second) == (list(range(6)), list(range(100, 110)))


def test_the_user_is_told_when_a_position_cannot_be_carried_over(tmp_path):
    Layout(dp=2).launch(own_streams, save=tmp_path / "end")
    (_, said), *_ = Layout(dp=3).launch(own_streams, resume=tmp_path / "end")
    assert any("cannot be carried from 2 replicas to 3" in message for message in said)


class Noisy(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(()) + random.random()


def augment(layout, workers):
    trainer, model, loaded = layout.trainer(), Counting(), []
    torch.manual_seed(trainer.global_rank)
    model.on_train_batch_start = lambda batch, _: loaded.extend(batch.tolist())
    trainer.fit(model, DataLoader(Noisy(), 2, num_workers=workers))
    return loaded


@pytest.mark.parametrize("workers", [0, 1])
def test_augmentation_is_the_same_within_a_replica_and_differs_between(workers):
    one, other, one_again, other_again = each(Layout(pp=2, dp=2), augment, [0, 1])[workers]
    assert (one, other) == (one_again, other_again)
    assert len(set(one + other)) == 8


def misfeed(layout, reason):
    trainer = layout.trainer({"micro_batch_size": 2})
    rank = trainer.global_rank
    loader = {
        "got different batches": DataLoader(range(rank // 2, 16 + rank // 2), 4),
        "distributed_sampler_kwargs": DataLoader(
            range(16), 4, sampler=DistributedSampler(range(16), 4, rank)
        ),
        "gives each rank another order": DataLoader(range(16), 4, sampler=[rank, 9, 10, 11]),
        "micro_batch_size=2 must divide": DataLoader(range(16), 3),
        "cannot be cut on dimension 0": DataLoader([(torch.ones(4), torch.ones(3))] * 2, None),
    }[reason]
    return refusal(trainer.fit, Counting(), loader)


MISTAKES = [
    "got different batches",
    "distributed_sampler_kwargs",
    "gives each rank another order",
    "micro_batch_size=2 must divide",
    "cannot be cut on dimension 0",
]


@pytest.mark.parametrize("reason", MISTAKES)
def test_data_that_would_train_the_wrong_thing_is_refused(reason):
    assert all(reason in message for message in each(Layout(pp=2, dp=2), misfeed, MISTAKES)[reason])


class Dice(IterableDataset):
    def __iter__(self):
        return (torch.rand(()) for _ in range(4))


class Boxed:
    def __init__(self, values):
        self.values = torch.tensor(values)


def unusual_streams(layout):
    rolled, model = Counting(), Counting()
    layout.trainer(use_distributed_sampler=False).fit(rolled, DataLoader(Dice(), 2))
    trainer = layout.trainer()
    model.on_after_batch_transfer = lambda batch, _: batch.values
    trainer.fit(model, DataLoader(Stream(range(trainer.global_rank, 8, 2)), 2, collate_fn=Boxed))
    return [[value for _, batch in m.seen for value in batch] for m in (rolled, model)]


def test_streams_of_a_replica_s_own_are_neither_repeated_nor_dealt_again():
    (rolled, boxed), (other_rolled, other_boxed) = Layout(dp=2).launch(unusual_streams)
    assert len(set(rolled + other_rolled)) == 8
    assert sorted(boxed + other_boxed) == list(range(8))


class Ragged(Counting):
    def training_step(self, batch, batch_idx):
        mean = torch.stack([sample.mean() for sample in batch]).mean()
        self.log("mean", mean)
        return self.blocks(mean[None]).sum()


def mean_of_ragged(layout):
    trainer, samples = layout.trainer(), [torch.full((2 + i,), float(i)) for i in range(5)]
    loader = DataLoader(samples, 3, collate_fn=list, num_workers=1, persistent_workers=True)
    trainer.fit(Ragged(), loader)
    return float(trainer.callback_metrics["mean"]), multiprocessing.active_children()


def test_a_list_of_samples_is_weighed_by_its_length_and_workers_end_with_the_fit():
    assert Layout(dp=2).launch(mean_of_ragged) == [(pytest.approx(2), [])] * 2
