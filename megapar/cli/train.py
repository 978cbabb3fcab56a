"""`megapar train`: a GPT under the stock Trainer.

Every rank runs all of this. Lightning's launcher starts the other ranks from `trainer.fit`, so
whatever is checked before then fails in one process.
"""

import dataclasses
import logging
import warnings
from argparse import Namespace
from contextlib import closing
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.types import OptimizerLRScheduler

from megapar.cli.config_file import read_config
from megapar.cli.experts import with_experts
from megapar.cli.layout import Layout, choose_layout
from megapar.cli.progress import Progress
from megapar.cli.ranks import is_first, launched_shape
from megapar.cli.run_folder import RunFolder
from megapar.cli.sample import generate, printable
from megapar.cli.training_data import open_data
from megapar.errors import ConfigError
from megapar.lightning import DistributedDataParallelConfig, MegatronStrategy, Throughput
from megapar.llm import GPTConfig, GPTModel
from megapar.llm.model import adamw
from megapar.tracing import USUAL_STEPS

__all__ = ["run"]

_TINY_LLAMA = GPTConfig(
    num_layers=4,
    hidden_size=96,
    num_attention_heads=4,
    ffn_hidden_size=256,
    seq_length=64,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    normalization="RMSNorm",
    activation_func="silu",
    gated_linear_unit=True,
    add_bias_linear=False,
    position_embedding_type="rope",
    share_embeddings_and_output_weights=False,
)
_WARMUP_STEPS = 20
_VALIDATION_BATCHES = 10

# Lightning's advice on choices that this command makes, not its user.
_IRRELEVANT_WARNINGS = (
    r".*does not have many workers",
    r".*isinstance\(treespec, LeafSpec\)",
    r"Checkpoint directory .* exists and is not empty",
    r"Be aware that when using `ckpt_path`, callbacks",
    r"The dirpath has changed",
    r"GPU available but not used",
    r"FLOPs not found for|Throughput logs no mfu",
    r"You defined a `validation_step` but have no `val_dataloader`",
)


def run(args: Namespace) -> None:
    with closing(RunFolder(args.out)) as folder:
        _train(args, folder)


def _train(args: Namespace, folder: RunFolder) -> None:
    _quieten_lightning()
    config = read_config(args.config) if args.config else _TINY_LLAMA
    config = dataclasses.replace(config, seq_length=args.seq_length or config.seq_length)
    config = with_experts(args, config)
    layout = choose_layout(args, config)
    data = open_data(args, config, layout.replica_batch_size)
    model = GPTModel(config, partial(_optimizer, lr=args.lr), data.tokenizer)

    saved_steps = _open_run(folder, _settings(args, model, data.fingerprint), args.steps)
    seed_everything(args.seed, verbose=False)
    strategy = MegatronStrategy(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        encoder_tensor_model_parallel_size=layout.encoder_tp,
        encoder_pipeline_model_parallel_size=layout.encoder_pp,
        virtual_pipeline_model_parallel_size=layout.chunks,
        sequence_parallel=args.sp,
        context_parallel_size=layout.cp,
        **vars(layout.comm_types),
        expert_model_parallel_size=layout.experts.ep,
        expert_tensor_parallel_size=layout.experts.etp,
        use_tp_pp_dp_mapping=args.pp_before_dp,
        pipeline_schedule=args.schedule,
        recompute_granularity=None if args.recompute == "none" else args.recompute,
        micro_batch_size=layout.micro_batch_size,
        ddp=_ddp(args.sharding),
        lazy_init=True,
        check_replicas_every_n_steps=args.check_replicas_every,
        **(_tracing(folder, args.steps - saved_steps) if args.trace else {}),
    )
    progress = Progress(args.batch_size * config.seq_length)
    callbacks = [Throughput(), progress, *_saving(folder, args.save_every)]
    callbacks.append(_RequireSharing(folder, saved_steps))
    trainer = _trainer(args, layout, strategy, callbacks, logs=saved_steps < args.steps)
    try:
        saved = folder.checkpoint(saved_steps) if saved_steps else None
        trainer.fit(model, data.train, data.validation, ckpt_path=saved)
        weights = strategy.full_state_dict()
    except FloatingPointError as error:  # Its advice is for those who write a script.
        message = f"The gradient is not finite at step {trainer.global_step + 1}. Try a lower --lr."
        raise ConfigError(message) from error
    except SystemExit as ending:
        if isinstance(ending.__context__, KeyboardInterrupt):  # Lightning has made it status 1.
            raise KeyboardInterrupt from None
        raise
    if trainer.is_global_zero:
        print(f"The checkpoint is {folder.checkpoint(trainer.global_step)}", flush=True)
        _print_sample(model, weights, strategy.root_device, data.prompt, args.seed)


def _quieten_lightning() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _IRRELEVANT_WARNINGS:
        warnings.filterwarnings("ignore", message)


def _ddp(sharding: str) -> DistributedDataParallelConfig:
    is_fsdp = sharding in ("optim_grads", "optim_grads_params")
    return DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        check_for_nan_in_grad=True,
        use_distributed_optimizer=sharding != "no_shard",
        use_megatron_fsdp=is_fsdp,
        data_parallel_sharding_strategy=sharding if is_fsdp else "no_shard",
    )


def _tracing(folder: RunFolder, steps_left: int) -> dict[str, Any]:
    """The usual steps, or the last ones of a run that is too short for them."""
    if steps_left < 2:
        raise ConfigError(
            f"--trace needs at least 2 steps to run, as the first checks the model, and there are "
            f"{max(steps_left, 0)}. Raise --steps."
        )
    stop = min(USUAL_STEPS.stop, steps_left)
    steps = range(max(1, stop - len(USUAL_STEPS)), stop)
    return {"trace": folder.root / "trace.json", "trace_steps": steps}


def _optimizer(model: GPTModel, lr: float) -> OptimizerLRScheduler:
    # No decay: the rate must not depend on --steps, which a later command may raise.
    optimizer = adamw(model, lr)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / _WARMUP_STEPS))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warmup, "interval": "step"}}


def _settings(args: Namespace, model: GPTModel, fingerprint: str) -> dict[str, Any]:
    """What a run must keep from start to end. The layout is not part of it."""
    return {
        **model.config.plain_fields(),
        "vocab_size": model.vocab_size,
        "--data": fingerprint,
        "--batch-size": args.batch_size,
        "--lr": args.lr,
        "--seed": args.seed,
    }


def _open_run(folder: RunFolder, settings: dict[str, Any], steps: int) -> int:
    """Return the number of steps that are already done."""
    folder.create()
    if is_first():
        folder.claim()
    saved_steps = folder.saved_steps()
    if saved_steps:
        folder.require_same(settings)
    if not is_first():
        return saved_steps
    if saved_steps >= steps:
        note = f"Nothing left to do: {folder.root} is at step {saved_steps}. Raise --steps to go on"
    elif saved_steps:
        note = f"Resuming {folder.root} from step {saved_steps}"
    else:
        note = f"Starting a new run in {folder.root}"
        folder.record(settings)
    print(note, flush=True)
    return saved_steps


def _trainer(
    args: Namespace,
    layout: Layout,
    strategy: MegatronStrategy,
    callbacks: list[Callback],
    logs: bool,
) -> Trainer:
    return Trainer(
        strategy=strategy,
        accelerator=layout.accelerator,
        num_nodes=layout.hosts,
        devices=layout.devices,
        default_root_dir=args.out,
        # A lone task of SLURM's starts its own ranks, which Lightning would leave to srun.
        plugins=None if launched_shape() or layout.devices == 1 else LightningEnvironment(),
        precision=args.precision,
        max_steps=args.steps,
        max_epochs=-1,
        gradient_clip_val=1.0,
        val_check_interval=args.save_every,
        check_val_every_n_epoch=None,
        limit_val_batches=_VALIDATION_BATCHES,
        num_sanity_val_steps=0,
        # Each start takes a new version folder: CSVLogger would erase the file of an old one.
        logger=CSVLogger(args.out, name="logs") if logs else False,
        log_every_n_steps=1,
        callbacks=callbacks,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def _saving(folder: RunFolder, every: int) -> list[Callback]:
    periodic = ModelCheckpoint(
        folder.checkpoints, "{step}", every_n_train_steps=every, enable_version_counter=False
    )
    periodic.CHECKPOINT_NAME_LAST = "{step}"  # Under which SIGTERM saves.
    return [_StopOnDivergence(), _SaveLastStep(folder, every), periodic]


class _RequireSharing(Callback):
    """Once the ranks have met, each must see what rank 0 has put under `--out`."""

    def __init__(self, folder: RunFolder, saved_steps: int) -> None:
        self._folder, self._saved_steps = folder, saved_steps

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        agrees = trainer.strategy.broadcast(self._saved_steps) == self._saved_steps
        if not trainer.strategy.reduce_boolean_decision(agrees and self._folder.is_begun()):
            raise ConfigError(
                f"--out {self._folder.root} is not the same folder on every host. Give one on a "
                "filesystem that they all share."
            )


class _StopOnDivergence(Callback):
    """Runs before ModelCheckpoint, so that a good checkpoint is not replaced by a ruined one."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        loss = trainer.callback_metrics["reduced_train_loss"]
        if not loss.isfinite():
            raise ConfigError(
                f"The loss is {loss.item()} at step {trainer.global_step}. Try a lower --lr."
            )


class _SaveLastStep(Callback):
    """Saves from inside the loop. Once it has ended, Lightning counts the epoch as finished."""

    def __init__(self, folder: RunFolder, saved_every: int) -> None:
        self._folder = folder
        self._saved_every = saved_every

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == trainer.max_steps and trainer.global_step % self._saved_every:
            trainer.save_checkpoint(self._folder.checkpoint(trainer.global_step))


def _print_sample(
    model: GPTModel,
    weights: dict[str, torch.Tensor],
    device: torch.device,
    prompt: list[int],
    seed: int,
) -> None:
    whole = GPTModel(model.config, tokenizer=model.tokenizer)
    with torch.device("meta"):
        whole.configure_model()
    whole.load_state_dict(weights, assign=True)
    sample = generate(whole.module.to(device, torch.float32), model.tokenizer, prompt, seed)
    print(f"\nA sample:\n\n{printable(sample)}", flush=True)
