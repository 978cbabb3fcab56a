"""The executor, on the strict transport: what travels between stages, and what stays behind."""

import warnings
import weakref

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

import megapar
from tests.support import models
from tests.support.models import Block, Lit, Net
from tests.support.training import Layout, batches_of, each, fit, reference, refusal
from tests.test_pipeline import through, wired

ROWS = models.samples(24)
OPTIONS = {"loss_weight": models.counted_labels, "process_group_backend": "strict"}
IN_A_V = OPTIONS | {"pipeline_schedule": "zbv", "micro_batch_size": 2}
INTERLEAVED = OPTIONS | {"virtual_pipeline_model_parallel_size": 2, "micro_batch_size": 2}


def seeded(make=lambda: Lit(Net())):
    torch.manual_seed(0)
    return make()


def changing_batches():
    shapes = [(4, 8), (4, 16), (4, 8), (4, 12), (4, 12), (1, 5)]
    return [batches_of(models.samples(n, i, length), n)[0] for i, (n, length) in enumerate(shapes)]


def changing_shapes(layout):
    return fit(layout, seeded(), DataLoader(changing_batches(), None), INTERLEAVED)


class Selecting(Block):
    """Passes on a tensor whose shape depends on the tokens' values."""

    def forward(self, x, chosen, tokens):
        x = super().forward(x + 0 * chosen.sum())
        return x, x[tokens > 40 - 8 * int(tokens[0, 0] % 4)]


def selects(net, tokens):
    x = chosen = net.prologue(tokens)
    for block in net.blocks:
        x, chosen = block(x, chosen, tokens)
    return net.head(net.norm(x))


def surprising_batches():
    """At first all microbatches are alike, so that the link learns a form that does not last."""
    return batches_of(ROWS[:2] * 2 + ROWS, 4)[:4]


def surprising_shapes(layout):
    model = seeded(wired(selects, Selecting))
    return fit(layout, model, DataLoader(surprising_batches(), None), INTERLEAVED)


def in_bf16(layout):
    options = OPTIONS | {"pipeline_dtype": torch.bfloat16, "micro_batch_size": 8}
    return fit(layout, seeded(), layout.loader(ROWS[:8], 8), options)


def by_other_backends(layout):
    options = OPTIONS | {"pipeline_model_parallel_comm_backend": "gloo"}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        history = fit(layout, seeded(), layout.loader(ROWS, 8), options)
    sent = [event.name for event in profile.events() if event.name == "gloo:send"]
    trainer = layout.trainer(OPTIONS | {"pipeline_model_parallel_comm_backend": "nccl"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.validate(seeded(), layout.loader(ROWS[:8], 8), verbose=False)
    return history, len(sent), [str(w.message) for w in caught if "nccl" in str(w.message)]


def outputs_alive(layout):
    """Under GPipe, the most outputs of the first stage that exist at once."""
    model, alive, most = seeded(), weakref.WeakSet(), [0]

    def note(block, arguments, output):
        alive.add(output.untyped_storage())
        most[0] = max(most[0], len(alive))

    model.net.blocks[1].register_forward_hook(note)
    options = OPTIONS | {"pipeline_schedule": "gpipe", "micro_batch_size": 1}
    fit(layout, model, layout.loader(ROWS, 24), options)
    return most[0]


def traffic(layout):
    """For each batch, what this rank does on the pipeline's groups, in order."""
    log, batches = [], []

    class Spy(L.Callback):
        def on_fit_start(self, trainer, module):
            groups = trainer.strategy._groups
            for name, group in ("data", groups.pp), ("header", groups.aside("pp")):
                for verb in "send", "recv":
                    setattr(group.raw, verb, spying(f"{verb} {name}", getattr(group.raw, verb)))
            self.spied = [groups.pp.raw, groups.aside("pp").raw]

        def on_train_batch_end(self, *_):
            batches.append(log[:])
            log.clear()

        def on_fit_end(self, *_):
            for raw in self.spied:
                del raw.send, raw.recv

    def spying(name, call):
        return lambda *args: log.append(name) or call(*args)

    model = seeded()
    model.net.blocks[2].register_forward_pre_hook(lambda *_: log.append("forward"))
    options = OPTIONS | {"pipeline_schedule": "gpipe", "micro_batch_size": 4}
    fit(layout, model, layout.loader(ROWS, 12), options, callbacks=[Spy()])
    return batches[-1]


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.stem, self.calls, self.seen = nn.BatchNorm1d(models.LENGTH), 0, []

    def forward(self, tokens):
        self.calls += 1
        self.seen.append(len(tokens))
        return through(self, self.stem(self.prologue(tokens)))


def effects_before_the_blocks(layout):
    found = []
    for options in IN_A_V, INTERLEAVED:
        model = seeded(lambda: Lit(Counting()))
        with warnings.catch_warnings(action="ignore"):
            history = fit(layout, model, layout.loader(ROWS[:6], 6), options)
        found.append(
            (model.net.calls, model.net.seen, history.weights.get("net.stem.running_mean"))
        )
    return found


def searching(layout):
    found = {}
    for name, options in {
        "1x": {},
        "2x": {"pipeline_memory_limit": 2},
        "v": {"virtual_pipeline_model_parallel_size": 2},
    }.items():
        schedules = []

        class Watch(L.Callback):
            def on_train_batch_end(self, trainer, *_, schedules=schedules):
                schedules.append(trainer.strategy.schedule)

        options = OPTIONS | {"pipeline_schedule": "auto", "micro_batch_size": 1} | options
        history = fit(layout, seeded(), layout.loader(ROWS[:23], 4), options, callbacks=[Watch()])
        found[name] = history, schedules
    return found


def limits(layout):
    def attempt(limit):
        options = {"pipeline_schedule": "auto", "pipeline_memory_limit": limit}
        return refusal(fit, layout, seeded(), layout.loader(ROWS[:20], 4), OPTIONS | options)

    message = attempt(0.01)
    return message, attempt(float(message.rstrip(".").rpartition(" ")[2]))


def own_schedule_for_other_batches(layout):
    options = OPTIONS | {"pipeline_schedule": megapar.Schedule("zbv", 2, 4), "micro_batch_size": 1}
    trainer = layout.trainer(options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(seeded(), layout.loader(ROWS[:12], 6))
    return [str(w.message) for w in caught if "microbatches" in str(w.message)]


def recomputed(layout):
    """How often this rank's layers run in a step, and what a block logs."""
    found = []
    for options in {}, {"recompute_granularity": "full"}:
        model, calls = seeded(), []
        for block in model.net.blocks:
            block.up.register_forward_hook(lambda *_, calls=calls: calls.append(1))
            block.up.register_forward_hook(lambda *_, m=model: m.log("runs", 1.0, reduce_fx="sum"))
        start = LambdaCallback(on_train_batch_start=lambda *_, calls=calls: calls.clear())
        trainer = layout.trainer(IN_A_V | options, callbacks=[start])
        trainer.fit(model, layout.loader(ROWS[:16], 8))
        found.append((len(calls), float(trainer.callback_metrics["runs"])))
    return found


JOBS = [
    recomputed,
    changing_shapes,
    surprising_shapes,
    in_bf16,
    by_other_backends,
    outputs_alive,
    traffic,
    effects_before_the_blocks,
    searching,
    limits,
    own_schedule_for_other_batches,
]


def call(layout, job):
    return job(layout)


def ran(job):
    return each(Layout(pp=2), call, JOBS)[job]


def test_shapes_may_change_from_batch_to_batch():
    ran(changing_shapes)[0].assert_equals(reference(seeded(), changing_batches()))


def test_shapes_may_depend_on_values():
    expected = reference(seeded(wired(selects, Selecting)), surprising_batches())
    ran(surprising_shapes)[0].assert_equals(expected)


def test_pipeline_dtype_rounds_what_crosses_the_border_and_nothing_else():
    model = seeded()
    model.net.blocks[1].register_forward_hook(lambda *args: args[2].bfloat16().float())
    expected = reference(model, batches_of(ROWS[:8], 8))
    ran(in_bf16)[0].assert_equals(expected)
    with pytest.raises(AssertionError):
        expected.assert_equals(reference(seeded(), batches_of(ROWS[:8], 8)))


def test_the_pipeline_may_have_its_own_backend():
    history, sends, said = ran(by_other_backends)[0]
    history.assert_equals(reference(seeded(), batches_of(ROWS, 8)))
    assert sends >= len(ROWS)
    assert len(said) == 1 and "does not apply on cpu" in said[0]


def test_recomputation_runs_each_layer_once_more_and_logs_nothing():
    for (calls, logged), again in ran(recomputed):
        assert calls == 2 * 4
        assert again == (2 * calls, logged)


def test_activations_are_freed_once_sent():
    assert 1 <= ran(outputs_alive)[0] <= 6  # Of 24.


def test_a_known_shape_is_received_ahead_and_needs_no_reply():
    first, second = ran(traffic)
    assert first == ["send header", "send data"] * 3 + ["recv data"] * 3
    assert second[:4] == ["recv data", "recv data", "recv header", "forward"]
    assert second.count("recv header") == 3 and "send header" not in second


def test_code_before_the_blocks_leaves_its_mark_once():
    model = seeded(lambda: Lit(Counting()))
    for batch in batches_of(ROWS[:6], 2):
        model.loss(batch)
    for calls, seen, mean in ran(effects_before_the_blocks)[0]:
        assert (calls, seen) == (3, [2, 2, 2])
        torch.testing.assert_close(mean, model.net.stem.running_mean)


@pytest.mark.parametrize("name", ["1x", "2x", "v"])
def test_auto_switches_on_all_ranks_together(name):
    (history, schedules), (_, others) = (rank[name] for rank in ran(searching))
    history.assert_equals(reference(seeded(), batches_of(ROWS[:23], 4)))
    assert schedules == others
    assert [each.name == "searched" for each in schedules] == [False] * 4 + [True] * 2
    assert [each.microbatches for each in schedules[-2:]] == [4, 4]  # The last batch has 3.
    assert {each.placement for each in schedules} == {"v" if name == "v" else "loop"}
    if name != "v":  # On rank 0, 1F1B has two microbatches between their F and their B.
        held = schedules[4].simulate(megapar.Costs(mem_f=1, mem_b=-1)).peak_memory_by_rank[0]
        assert held <= 2 * int(name[0])


def test_a_memory_limit_that_nothing_fits_gives_the_least_that_does():
    first, second = ran(limits)
    assert first == second
    assert "No schedule fits pipeline_memory_limit=0.01" in first[0]
    assert first[1] is None


def test_says_once_that_a_schedule_is_for_another_number_of_microbatches():
    (said,) = ran(own_schedule_for_other_batches)[0]
    assert "for 4 microbatches" in said and "has 6" in said


class Predicting(Lit):
    test_step = Lit.validation_step

    def predict_step(self, batch, batch_idx):
        logits = self.net(batch["tokens"])
        best = logits.argmax(-1)
        return {"logits": logits, "words": list(map(str, best.tolist())), "pair": [best, best + 1]}


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.indices = batch_indices[0]


def evaluate(layout, schedule):
    model, writer = seeded(lambda: Predicting(Net(tied=True))), Writer("epoch")
    options = models.PLAIN_OPTIONS | IN_A_V | {"pipeline_schedule": schedule}
    trainer, loader = layout.trainer(options, callbacks=[writer]), DataLoader(ROWS[:13], 5)
    return (
        trainer.strategy.coordinates["dp"],
        trainer.predict(model, DataLoader([{"tokens": row["tokens"]} for row in ROWS[:13]], 5)),
        writer.indices,
        [run(model, loader, verbose=False)[0] for run in (trainer.validate, trainer.test)],
    )


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_validate_test_and_predict(schedule):
    model, batches = seeded(lambda: Predicting(Net(tied=True))), batches_of(ROWS[:13], 5)
    expected = [model.predict_step(batch, 0) for batch in batches]
    steps = batches_of(ROWS[:13], 10)  # Both replicas' batches together.
    loss = sum(model.loss(batch).item() * len(batch["tokens"]) for batch in steps) / 13
    for replica, predictions, indices, metrics in each(Layout(2, 2, 2), evaluate, ["1f1b", "zbv"])[
        schedule
    ]:
        assert indices == [[[0, 1, 2, 3, 4], [10, 11, 12]], [[5, 6, 7, 8, 9], []]][replica]
        for found, wanted in zip(predictions, expected[replica::2], strict=False):
            assert found.pop("words") == wanted["words"]
            torch.testing.assert_close(found, {key: wanted[key] for key in found})
        if replica:
            assert predictions[1]["words"] == [] and predictions[1]["logits"].shape == (0, 8, 37)
        assert metrics[0] == metrics[1] == {"val_loss": pytest.approx(loss, rel=1e-5)}
