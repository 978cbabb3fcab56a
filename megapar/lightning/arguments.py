"""Checks of the strategy's arguments, and of what the Trainer and the module ask of it."""

import inspect
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities.model_helpers import is_overridden

from megapar import notices
from megapar.errors import ConfigError, suggestion
from megapar.facts import Facts, facts_of
from megapar.fields import FLAG
from megapar.options.layout import NAMES

_AVERAGING = (StochasticWeightAveraging, WeightAveraging)

# Arguments that NeMo once had, or whose names it swallows, with what holds in their place.
_RETIRED = {
    "enable_nemo_ckpt_io": "The checkpoint plugin is always a MegatronCheckpointIO",
    "ckpt_type": "Use save_ckpt_format",
    "ckpt_include_optimizer": "Use ckpt_save_optimizer and ckpt_load_optimizer",
    "no_ddp_communication_hook": "There is no hook unless you pass one",
}


# Arguments of the strategy that may differ between ranks, or that `Options` compares.
_UNSHARED = (
    *NAMES,
    "parallel_devices",
    "restore_config",
    "megatron_log_level",
    "replace_progress_bar",
    "progress_interval",
    "unknown",
)
# Attributes of the Trainer that decide which steps a rank takes, or what they do.
_SHARED = (
    "max_steps",
    "min_steps",
    "max_epochs",
    "min_epochs",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "precision",
    "limit_train_batches",
    "limit_val_batches",
    "limit_test_batches",
    "limit_predict_batches",
    "num_sanity_val_steps",
    "val_check_interval",
    "check_val_every_n_epoch",
    "reload_dataloaders_every_n_epochs",
)


def facts_of_arguments(given: Mapping[str, Any]) -> Facts:
    return facts_of({name: value for name, value in given.items() if name not in _UNSHARED})


def facts_of_trainer(trainer: Trainer) -> Facts:
    shared = {name: getattr(trainer, name) for name in _SHARED}
    shared["the number of checkpoint callbacks"] = len(trainer.checkpoint_callbacks)
    return {"the call": f"trainer.{trainer.state.fn and trainer.state.fn.value}"} | facts_of(shared)


def check_arguments(strategy: type, given: Mapping[str, Any], unknown: Mapping[str, Any]) -> None:
    for name in unknown:
        if name not in _RETIRED:
            hint = suggestion(name, inspect.signature(strategy).parameters.keys() - {"unknown"})
            raise ConfigError(f"MegatronStrategy has no argument {name!r}.{hint}")
        notices.warn(f"{name} was retired from NeMo, and has no effect. {_RETIRED[name]}.")
    FLAG.check("lazy_init", given["lazy_init"])


def check_trainer(trainer: Trainer, fitting: bool) -> None:
    """Refuse what would otherwise be ignored, or trained wrongly."""
    module = trainer.lightning_module
    refusals = [
        (
            fitting and any(isinstance(c, _AVERAGING) for c in getattr(trainer, "callbacks", ())),
            "weight averaging, which copies a whole model that no rank need hold",
            "Remove the callback, and average checkpoints afterwards",
        ),
        (
            fitting and not module.automatic_optimization,
            "manual optimization: training_step runs once for each microbatch and stage, and "
            "again for the checks on the first batch, so it cannot own backward and the step",
            "Set automatic_optimization=True and return the loss, or write the loop yourself "
            "under FabricMegatronStrategy or megapar.Parallel",
        ),
        (
            fitting and is_overridden("backward", module, LightningModule),
            "a LightningModule.backward of your own",
            "Remove it: the pipeline schedule decides when each backward pass runs",
        ),
        (
            any(
                _takes_iterator(module, kind)
                for kind in ("training", "validation", "test", "predict")
            ),
            "a step that takes dataloader_iter and is set on the instance",
            "Define it in the class, or take a batch instead",
        ),
    ]
    for applies, what, fix in refusals:
        if applies:
            raise ConfigError(f"MegatronStrategy does not support {what}. {fix}.")


def _takes_iterator(module: LightningModule, kind: str) -> bool:
    return "dataloader_iter" in inspect.signature(getattr(module, f"{kind}_step")).parameters
