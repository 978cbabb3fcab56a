"""Every argument of the strategy has a test of its effect, and a row in the docs."""

import ast
import importlib
import inspect
import os
import re
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import DoublePrecision

import megapar
import megapar.lightning as nl
from megapar.recompute import is_replaying
from tests.support import models
from tests.support.jobs import on_rank_0, on_ranks
from tests.support.models import Lit, Net
from tests.support.nemo import seeded
from tests.support.training import Layout, batches_of, fit, reference, refusal

TESTS = Path(__file__).parent
DOCS = TESTS.parent / "docs"
ARGUMENTS = {
    name: parameter.default
    for name, parameter in inspect.signature(megapar.MegatronStrategy).parameters.items()
    if parameter.kind is not parameter.VAR_KEYWORD
}
ROWS = models.samples(8)
SIZES = "tensor_model_parallel_size, pipeline_model_parallel_size"  # Which `Layout` gives by place.

# By file and test, each without its "test_": the arguments whose effect it shows.
EFFECTS = {
    "strategy groups_and_coordinates_in_both_rank_orders": """
        tensor_model_parallel_size pipeline_model_parallel_size use_tp_pp_dp_mapping""",
    "strategy a_warning_comes_once_and_only_with_cause": "loss_weight",
    "stages holds_its_blocks_and_equals_one_process": """
        num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
        virtual_pipeline_model_parallel_size pipeline_model_parallel_layout
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split""",
    "executor the_pipeline_may_have_its_own_backend": "pipeline_model_parallel_comm_backend",
    "executor pipeline_dtype_rounds_what_crosses_the_border_and_nothing_else": "pipeline_dtype",
    "executor auto_switches_on_all_ranks_together": "pipeline_schedule",
    "executor a_memory_limit_that_nothing_fits_gives_the_least_that_does": "pipeline_memory_limit",
    "pipeline a_stage_holds_only_its_own_weights_and_says_so": "pipeline_blocks",
    "tensor_parallel equals_one_process": "tp_plan",
    "context evaluation_splits_every_layer_and_gives_whole_results": """
        context_parallel_size cp_comm_type""",
    "parity equals_one_process": "hierarchical_context_parallel_sizes",
    "sequence equals_one_process": "sequence_dim",
    "sequence_runs each_rank_keeps_only_its_share_of_every_activation": "sequence_parallel",
    "experts_ranks a_rank_holds_its_share_of_the_experts": """
        expert_model_parallel_size expert_tensor_parallel_size moe_extended_tp""",
    "encoders each_list_is_split_by_its_own_tensor_size": """
        encoder_tensor_model_parallel_size encoder_pipeline_model_parallel_size""",
    "encoders training_equals_one_process": "encoder_blocks",
    "lazy no_rank_ever_holds_the_whole_model": "lazy_init",
    "sharding equals_one_process": "find_unused_parameters",
    "sharding_settings sends_what_the_formula_says": """
        ddp fsdp layerzero num_distributed_optimizer_instances""",
    "sharding_arguments says_that_gpus_on_several_hosts_need_gloo": "use_gloo_process_groups",
    "optimizer_module no_setting_is_dropped_in_silence": "setup_optimizers",
    "data_sampler the_strategys_sampler_wins_over_the_data_modules": "data_sampler",
    "data_sampler printed_progress_has_means_over_the_interval": """
        replace_progress_bar progress_interval""",
    "checkpoint_io every_setting_saves_the_same_and_resumes_bit_for_bit": "save_ckpt_format",
    "checkpoint_io the_settings_decide_who_writes_and_reads": """
        ckpt_parallel_save ckpt_parallel_save_within_dp ckpt_parallel_save_optim
        ckpt_parallel_load""",
    "checkpoint_io the_strategy_makes_its_plugin_from_its_arguments": """
        ckpt_assume_constant_structure ckpt_load_directly_on_device""",
    "checkpoint_io the_number_of_writers_reaches_the_format": "ckpt_torch_dist_multiproc",
    "checkpoint_io the_finalizer_is_added_once_and_refused_where_it_is_idle": "ckpt_async_save",
    "restore a_run_can_go_on_without_optimizer_state_if_told_to": """
        ckpt_load_optimizer ckpt_save_optimizer""",
    "restore masters_come_from_the_checkpoint_or_else_from_the_rounded_weights": """
        ckpt_load_main_params""",
    "restore strictness_decides_which_other_models_load": "ckpt_load_strictness",
    "restore restore_config_takes_what_it_names_once_and_yields_to_ckpt_path": "restore_config",
    "nemo_strategy init_model_parallel_can_wait_for_a_call": "init_model_parallel",
    "nemo_strategy timers_print_at_their_level_and_cost_nothing_at_0": "megatron_log_level",
    "nemo_strategy what_is_for_gpus_says_once_that_it_does_not_apply": "use_te_rng_tracker",
    "nemo_strategy nccls_groups_get_their_options_and_one_gets_sharp": """
        use_sharp nccl_communicator_config_path""",
    "inherited on_every_rank": """
        ddp_comm_state ddp_comm_hook ddp_comm_wrapper model_averaging_period bucket_cap_mb
        broadcast_buffers""",
    "inherited says_what_does_not_apply": "static_graph gradient_as_bucket_view",
    "inherited a_launcher_hands_whole_trained_weights_back": "start_method",
    "arguments the_schedule_follows_the_sizes_of_microbatches_and_their_groups": """
        micro_batch_size microbatch_group_size_per_vp_stage""",
    "arguments the_blocks_that_are_named_run_twice": """
        recompute_granularity recompute_method recompute_num_layers recompute_modules""",
    "arguments plugins_may_be_given_to_the_strategy": """
        accelerator parallel_devices cluster_environment precision_plugin checkpoint_io
        process_group_backend""",
    "replica_check one_flipped_bit_is_named_on_every_rank": "check_replicas_every_n_steps",
    "tracing a_pipeline_of_known_passes_on_two_clocks": "trace trace_steps",
    "arguments a_rank_waits_no_longer_than_the_timeout": "timeout",
}


def test_each_argument_has_one_test():
    assert sorted(" ".join(EFFECTS.values()).split()) == sorted(ARGUMENTS)


@pytest.mark.parametrize("entry", EFFECTS)
def test_that_test_exists_and_has_the_argument_at_hand(entry):
    file, test = entry.split()
    source = (TESTS / f"test_{file}.py").read_text()
    assert re.search(rf"^def test_{test}\(", source, re.MULTILINE)
    if file == "arguments":
        source = source[source.index(f"def test_{test}(") :]
    for helper in "training", "modes", "parity":
        source += (
            (TESTS / "support" / f"{helper}.py").read_text().replace("self.tp, self.pp", SIZES)
        )
    assert [name for name in EFFECTS[entry].split() if not re.search(rf"\b{name}\b", source)] == []


def table_in(page, header):
    rows = (DOCS / page).read_text().partition(header)[2].partition("\n\n")[0].splitlines()[2:]
    return [[re.findall("`([^`]*)`", cell) for cell in row.split(" | ")] for row in rows]


def test_the_docs_list_each_argument_in_order_with_its_default():
    rows = table_in("strategy.md", "| Argument | Default |")
    spelt = {"timedelta(minutes=30)": timedelta(minutes=30)}
    listed = [(name, spelt.get(x) or ast.literal_eval(x)) for [name], [x], *_ in rows]
    assert listed == list(ARGUMENTS.items())
    assert list(ARGUMENTS).index("tp_plan") == 51


def test_each_name_in_the_table_of_imports_is_public():
    rows = table_in("nemo.md", "| NeMo's module |")
    assert len(rows) > 10
    for _, names, [ours] in rows:
        module = importlib.import_module(ours)
        assert all(name in module.__all__ and callable(getattr(module, name)) for name in names)


@on_ranks(Layout(pp=2))
def test_the_schedule_follows_the_sizes_of_microbatches_and_their_groups(layout, folder):
    for size, first in (2, ["F0.0", "F0.1", "F1.0"]), (4, ["F0.0", "F0.1", "F0.2"]):
        options = {"micro_batch_size": 1, "microbatch_group_size_per_vp_stage": size}
        options |= {"virtual_pipeline_model_parallel_size": 2} | models.PLAIN_OPTIONS
        fit(layout, model := Lit(Net()), layout.loader(ROWS[:4], 4), options)
        schedule = model.trainer.strategy.schedule
        assert schedule.microbatches == 4 and schedule.order(0)[:3] == first


REPLAYED = []


class Marked(torch.nn.LayerNorm):
    def forward(self, x):
        REPLAYED.extend([self] * is_replaying())
        return super().forward(x)


@on_ranks(Layout(pp=2))
def test_the_blocks_that_are_named_run_twice(layout, folder):
    def replayed(**options):
        model = Lit(Net())
        for block in model.net.blocks:
            block.norm1, block.norm2 = Marked(models.WIDTH), Marked(models.WIDTH)
        fit(layout, model, layout.loader(ROWS[:1], 1), options)
        return [name for name, m in model.net.blocks.named_modules() if m in REPLAYED]

    first = 2 * int(os.environ["RANK"])
    assert replayed() == []
    names = replayed(recompute_granularity="full", recompute_method="block", recompute_num_layers=1)
    assert names == [f"{first}.norm1", f"{first}.norm2"], names
    names = replayed(recompute_granularity="selective", recompute_modules=["norm2"])
    assert names == [f"{first}.norm2", f"{first + 1}.norm2"], names


class Noting(TorchElasticEnvironment):
    is_used = False

    def validate_settings(self, num_devices, num_nodes):
        self.is_used = True


class Counting(CPUAccelerator):
    runs = 0

    def setup(self, trainer):
        self.runs += 1


@on_ranks(Layout(pp=2))
def test_plugins_may_be_given_to_the_strategy(layout, folder):
    cluster, accelerator = Noting(), Counting()
    strategy = megapar.MegatronStrategy(
        parallel_devices=[torch.device("cpu")] * 2,
        cluster_environment=cluster,
        precision_plugin=DoublePrecision(),
        checkpoint_io=nl.MegatronCheckpointIO("torch_dist"),
        process_group_backend="gloo",
        loss_weight=models.counted_labels,
    )
    trainer = L.Trainer(strategy=strategy, barebones=True, max_steps=1)
    trainer.fit(seeded(models.plain, False, None), torch.utils.data.DataLoader(ROWS, 4))
    assert trainer.world_size == 2 and cluster.is_used
    assert dist.get_backend(strategy.group("dp")) == "gloo"
    trainer.save_checkpoint(folder / "saved")
    assert megapar.checkpoint.read(folder / "saved").source.format == "torch_dist"
    expected = reference(seeded(models.plain, False, None).double(), batches_of(ROWS, 8))
    on_rank_0(torch.testing.assert_close, strategy.full_state_dict(), expected.weights)
    trainer = L.Trainer(
        strategy=nl.MegatronStrategy(accelerator=accelerator), devices=2, barebones=True
    )
    trainer.validate(Lit(Net()), layout.loader(ROWS, 4), verbose=False)
    assert accelerator.runs == 1


def wait_alone(layout):
    layout.trainer().validate(Lit(Net()), layout.loader(ROWS[:2], 2), verbose=False)  # To warm up.
    trainer = layout.trainer({"timeout": timedelta(seconds=2)})
    trainer.validate(Lit(Net()), layout.loader(ROWS[:2], 2), verbose=False)
    if trainer.global_rank == 0:
        return refusal(trainer.strategy.barrier, kind=megapar.CommError)


def test_a_rank_waits_no_longer_than_the_timeout():
    message, _ = Layout(dp=2).launch(wait_alone)
    assert "timed out after 2 s" in message and "rank 1" in message
