"""The strategy's placement arguments: each rank holds what they say, and trains as one process."""

import pytest
import torch
from torch import nn

import megapar
from tests import test_pipeline
from tests.support import models
from tests.support.models import Lit, Net
from tests.support.training import Layout, batches_of, each, fit, reference

ROWS = models.samples(16)
LAYOUT, CHUNKS = "pipeline_model_parallel_layout", "virtual_pipeline_model_parallel_size"
FIRST, LAST = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"
ENDS = {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True}


def with_a_heavy_head():
    net = Net(layers=5)
    net.head = nn.Sequential(nn.Linear(16, 128), nn.Linear(128, models.VOCABULARY))
    return Lit(net)


MODELS = test_pipeline.ACCEPTED | {
    "plain": lambda: Lit(Net(tied=True)),
    "one layer": lambda: Lit(Net(layers=1)),
    "heavy head": with_a_heavy_head,
    "llama": lambda: models.llama(False, None),
}
LISTS = [["embedding", "decoder"], [], ["decoder"] * 3 + ["loss"]]
# The model, the arguments, and the blocks of each rank.
CASES = {
    "first and last": ("plain", {FIRST: 2, LAST: 1}, ["01", "2", "3"]),
    "ends count as layers": ("one layer", ENDS, ["", "0", ""]),
    "a heavy head": ("heavy head", {}, ["01", "234", ""]),
    "lists": ("plain", {LAYOUT: LISTS}, ["0", "", "123"]),
    "two stages before the blocks": ("plain", {LAYOUT: "E||t*4L"}, ["", "", "0123"]),
    "two stages after the blocks": ("plain", {LAYOUT: "Et*4||L"}, ["0123", "", ""]),
    "a layout with chunks": ("llama", {LAYOUT: "E|(t|)*4L"}, ["2", "03", "1"]),
    "a V": ("llama", {LAYOUT: "E|(t|)*4L", "pipeline_schedule": "zbv"}, ["", "03", "12"]),
    **{
        f"bare ends, {name}": (name, {LAYOUT: "E|t*4|L"}, ["", "0123", ""])
        for name in ("tuple", "checkpoint around blocks", "embedding to every block", "in place")
    },
}


def train(layout, name):
    kind, options, _ = CASES[name]
    model, options = test_pipeline.build(kind, MODELS), options | {"micro_batch_size": 2}
    if kind != "llama":
        options["loss_weight"] = models.counted_labels
    options["process_group_backend"] = "strict"
    history = fit(layout, model, layout.loader(ROWS, 8), options, gradient_clip_val=0.5)
    held = {
        name.rpartition(".")[0]
        for name, parameter in model.named_parameters()
        if parameter.untyped_storage().nbytes() > parameter.element_size()
    }
    blocks = {n.split(".")[2 + (kind == "llama")] for n in held if "blocks" in n or "layers" in n}
    return history, "".join(sorted(blocks)), held


@pytest.mark.parametrize("name", CASES)
def test_holds_its_blocks_and_equals_one_process(name):
    kind, _, blocks = CASES[name]
    ranks = each(Layout(pp=3), train, CASES)[name]
    assert [held for _, held, _ in ranks] == blocks
    expected = reference(test_pipeline.build(kind, MODELS), batches_of(ROWS, 8), clip=0.5)
    ranks[0][0].assert_equals(expected)


def test_stages_without_blocks_hold_the_embedding_and_the_head():
    first, middle, last = each(Layout(pp=3), train, CASES)["ends count as layers"]
    assert (first[2], last[2]) == ({"net.embed", "net.positions"}, {"net.norm", "net.head"})
    assert all(name.startswith("net.blocks.0") for name in middle[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_schedule": "ZBV"}, "Did you mean 'zbv'"),
        ({"pipeline_schedule": 3}, "must be a megapar.Schedule or one of"),
        ({"pipeline_schedule": "1f1b", CHUNKS: 2}, "'1f1b' needs 1"),
        ({"pipeline_schedule": "zbv", CHUNKS: 3}, "'zbv' needs 2"),
        ({"pipeline_schedule": "auto", CHUNKS: 3}, "'auto' needs 2"),
        ({"pipeline_schedule": "dualpipev", LAYOUT: "Et|tL"}, "layout gives each rank 1"),
        ({"pipeline_schedule": megapar.Schedule("1f1b", 4, 8)}, "is for 4 ranks"),
        ({"pipeline_schedule": megapar.Schedule("forward-only", 2, 8)}, "no backward passes"),
        ({"microbatch_group_size_per_vp_stage": 2}, "is for the schedules"),
        ({"microbatch_group_size_per_vp_stage": 0, CHUNKS: 2}, "positive whole number"),
        ({"pipeline_memory_limit": 2}, "Pass pipeline_schedule='auto'"),
        ({"pipeline_memory_limit": "2", "pipeline_schedule": "auto"}, "must be a positive number"),
        ({"pipeline_dtype": "bf16"}, "pipeline_dtype='bf16' must be"),
        ({"pipeline_dtype": torch.int8}, "pipeline_dtype=torch.int8 must be"),
        ({"pipeline_model_parallel_comm_backend": "ncll"}, "Did you mean 'nccl'"),
        ({LAYOUT: "Et|t tL"}, r"index 4 \(' '\)"),
        ({FIRST: 1, LAYOUT: "Et|tL"}, FIRST),
    ],
)
def test_refuses_at_once(options, message):
    with pytest.raises(megapar.ConfigError, match=message):
        megapar.MegatronStrategy(pipeline_model_parallel_size=2, **options)


def test_says_what_does_not_apply_without_a_pipeline():
    with pytest.warns(UserWarning, match="do not apply: pipeline_schedule, pipeline_dtype"):
        megapar.MegatronStrategy(pipeline_schedule="zbv", pipeline_dtype=torch.bfloat16)


@pytest.mark.parametrize("schedule", ["zbv", "auto", megapar.Schedule("dualpipev", 2, 4, chunks=2)])
def test_an_end_of_a_v_may_have_one_block_when_the_chunks_are_named_too(schedule):
    options = {CHUNKS: 2, "num_layers_in_first_pipeline_stage": 1, "pipeline_schedule": schedule}
    dealing = Layout(pp=2).strategy(**options)._layout.cuts.pipeline.dealing
    assert dealing.bounds(7) == [0, 1, 3, 5, 7]
