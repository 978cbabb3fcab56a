"""What a drawn case means: its model and data, its run on ranks, and its plain reference."""

import os
import zlib
from datetime import timedelta
from functools import partial

import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import default_collate

import megapar.lightning as nl
from megapar import llm
from tests.support import experts, models, training
from tests.support.random_cases import OPTIMIZERS, PRECISIONS

CLIPS = {"norm": 0.3, "value": 0.02, None: None}
LOSS_SCALE = 256.0  # No step overflows.


def _plain(shape):
    width = shape.heads * shape.head_size
    block = (lambda *_: experts.Block(shape.experts, width)) if shape.experts else models.Block
    net = models.Net(layers=shape.layers, block=block, width=width)
    for each in net.blocks:
        each.n_heads = shape.heads
    net.embed = nn.Embedding(shape.vocabulary, width)
    net.head, net.unused = nn.Linear(width, shape.vocabulary), nn.Linear(3, 5)
    nn.init.normal_(net.embed.weight, std=0.3)
    if shape.tied:
        net.head.weight = net.embed.weight
    return net


def _transformers(shape):
    fields = {
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.heads * shape.head_size,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "max_position_embeddings": 16,
        "tie_word_embeddings": shape.tied,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if shape.kind == "gpt2":
        fields |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_inner=shape.inner, **fields))
    fields |= {"intermediate_size": shape.inner, "num_key_value_heads": shape.key_heads}
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(pad_token_id=3, **fields))
    # The norm of a row of zeros has a gradient that overflows fp16.
    nn.init.normal_(net.model.embed_tokens.weight, std=0.2)
    return net


def _freeze(model, which):
    for name, parameter in model.named_parameters():
        is_embedding = any(part in name for part in ("embed", "positions", "wte", "wpe"))
        frozen = {
            None: False,
            "embeddings": is_embedding,
            "the start": is_embedding or ".0." in name,
            "vectors": parameter.dim() == 1,
            "any third": zlib.crc32(name.encode()) % 3 == 0,
        }
        parameter.requires_grad_(not frozen[which])


class Drawn(models.HuggingFace):
    """Builds its network in `configure_model`, for `lazy_init`."""

    def __init__(self, shape, optim):
        super().__init__(None, optim)
        self.shape, self.is_plain = shape, shape.kind.startswith("plain")
        if self.is_plain:
            dense = ("up", "down") if shape.experts else ()
            self.tp_plan = {p: style for p, style in models.PLAN.items() if not p.endswith(dense)}
            self.loss_weight = models.counted_labels

    def configure_model(self):
        if self.net is None:
            self.net = (_plain if self.is_plain else _transformers)(self.shape)
            _freeze(self, self.shape.frozen)

    def loss(self, batch):
        if not self.is_plain:
            return super().loss(batch)
        logits = self.net(batch["tokens"])
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


class DrawnGPT(llm.GPTModel):
    def __init__(self, shape, optim):
        config = llm.GPTConfig(
            shape.layers,
            shape.heads * shape.head_size,
            shape.heads,
            num_query_groups=shape.key_heads,
            ffn_hidden_size=shape.inner,
            vocab_size=shape.vocabulary,
            share_embeddings_and_output_weights=shape.tied,
            seq_length=16,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            init_method_std=0.2,
            **shape.fields | shape.experts,
        )
        super().__init__(config, optim)
        self.shape = shape

    def configure_model(self):
        if not hasattr(self, "module"):
            super().configure_model()
            _freeze(self, self.shape.frozen)


def _optimizer(case, module):
    make = partial(getattr(torch.optim, case.optimizer), **OPTIMIZERS[case.optimizer])
    if not case.grouped:
        return make(module.parameters())
    trained = [p for p in module.parameters() if p.requires_grad]
    vectors = {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0}
    vectors["lr"] = OPTIMIZERS[case.optimizer]["lr"] / 2
    optimizer = make([{"params": [p for p in trained if p.dim() > 1]}, vectors])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def build(case, seed=0, is_lazy=False):
    torch.manual_seed(case.number + seed)
    kind = DrawnGPT if case.model.kind in ("gpt", "gpt-moe") else Drawn
    model = kind(case.model, partial(_optimizer, case))
    if not is_lazy:
        model.configure_model()
    return model


def rows_of(case):
    """Return the samples for training, and those for validation."""
    data, rows = case.data, []
    generator = torch.Generator().manual_seed(case.number)
    for number in range(data.samples + data.validation):
        tokens, labels = torch.randint(case.model.vocabulary, (2, data.length), generator=generator)
        end = torch.randint(2, data.length + 1, (), generator=generator)
        used = torch.arange(data.length) < (data.length if data.masks == "none" else end)
        leads = number % data.batch == 0 or number == data.samples  # So each batch has a loss.
        if (
            data.masks == "whole samples"
            and not leads
            and torch.rand((), generator=generator) < 0.4
        ):
            labels.fill_(-100)
        labels = labels.masked_fill(~used, -100)
        rows.append({"tokens": tokens, "labels": labels, "attention": used.long()})
    return rows[: data.samples], rows[data.samples :]


def _trimmed(rows):
    batch = default_collate(rows)
    return {key: column[:, : batch["attention"].sum(1).max()] for key, column in batch.items()}


class _Recorder(training.Recorder):
    def __init__(self, is_watched):
        super().__init__()
        self._is_watched, self.validations = is_watched, []

    def on_before_optimizer_step(self, *arguments):
        if self._is_watched:
            super().on_before_optimizer_step(*arguments)

    def on_validation_end(self, trainer, _):
        self.validations.append((trainer.global_step, float(trainer.callback_metrics["val_loss"])))


def _precision(name):
    if name == "16-mixed":  # On CPUs Lightning would take that flag for bf16.
        scaler = torch.amp.GradScaler("cpu", init_scale=LOSS_SCALE)
        return {"plugins": MixedPrecision(name, "cpu", scaler)}
    if name == "megatron-fp16":
        return {"plugins": nl.MegatronMixedPrecision("16", fp16_initial_loss_scale=LOSS_SCALE)}
    return {"precision": name}


def run(case, resumes, folder):
    """Run a leg on this rank. Return its history, and each validation's step and loss."""
    layout, options = case.legs[resumes].layout, case.legs[resumes].options
    recorder, savers, path = _Recorder(case.watched), [], folder / "saved.ckpt"
    if case.saver == "node-local":
        savers, path = [nl.LocalCheckpointCallback(every_n_train_steps=case.stop)], None
    elif case.saver == "callback" and not resumes:
        savers = [ModelCheckpoint(folder, "saved", every_n_train_steps=case.stop)]
    # As in stock Lightning, a save after `fit` counts its epoch as finished.
    by_epochs = resumes and case.saver != "after fit"
    trainer = layout.trainer(
        options | {"timeout": timedelta(seconds=25)},
        callbacks=[recorder, *savers],
        default_root_dir=folder,
        enable_checkpointing=bool(savers),
        max_epochs=case.data.epochs if by_epochs else -1,
        max_steps=-1 if by_epochs else case.steps if resumes else case.stop,
        val_check_interval=1,
        limit_val_batches=1.0 if case.data.validation else 0,
        accumulate_grad_batches=case.accumulate,
        gradient_clip_val=CLIPS[case.clipping],
        gradient_clip_algorithm=case.clipping,
        **_precision(case.precision),
    )
    nl.update_trainer_local_checkpoint_io(trainer, folder)
    # Only the first leg's rank 0 has the reference's weights.
    model = build(case, int(os.environ["RANK"]) + resumes, options.get("lazy_init", False))
    collate = _trimmed if case.data.trimmed else None
    loaders = [layout.loader(r, case.data.batch, collate_fn=collate) for r in rows_of(case) if r]
    trainer.fit(model, *loaders, ckpt_path=path if resumes else None)
    if case.saver == "after fit" and not resumes:
        trainer.save_checkpoint(path)
    return recorder.history, recorder.validations


def dtypes(case):
    """Those of the weights and of autocast."""
    return [name and getattr(torch, name) for name in PRECISIONS[case.precision]]


def reference(case, model, batches, **arguments):
    """`training.reference` with the case's settings, in its microbatches if those matter."""
    arguments["accumulate"] = case.accumulate
    if case.model.experts:
        size = case.legs[0].options["micro_batch_size"]
        return experts.reference(model, batches, size, **arguments)
    return training.reference(model, batches, **arguments)


def clipping(case):
    return {"clip" if case.clipping == "norm" else "clip_by_value": CLIPS[case.clipping]}


@torch.no_grad()
def validation_loss(case, model):
    batch, size = default_collate(rows_of(case)[1]), case.legs[0].options["micro_batch_size"]
    parts = experts.microbatches(batch, size) if case.model.experts else [(batch, 1)]
    step = type(model).training_step  # The reference has replaced the instance's.
    loss = sum(weight * step(model.eval(), part, 0) for part, weight in parts)
    model.train()
    return float(loss)
