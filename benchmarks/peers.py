"""PyTorch's own ways to train on two ranks, each as fast as we know how to make it, over gloo.

Each function is called on both ranks and returns the step. The step returns the rank's part of
the loss: the two parts add up to the mean over the global batch.
"""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

from benchmarks.models import LEARNING_RATE, MAX_NORM, Decoder, global_batch, next_token_loss


def bare(size):
    """Forward and backward on half the batch, with no exchange and no optimizer."""
    model, mine = Decoder(size), _microbatches(size)[dist.get_rank() :: 2]

    def step():
        model.zero_grad()
        return sum(_backward(model, batch, 2 * len(mine)) for batch in mine)

    return step


def data_parallel(size):
    """DistributedDataParallel, which reduces only during the last microbatch."""
    model = DistributedDataParallel(Decoder(size), gradient_as_bucket_view=True)
    parameters, mine = list(model.parameters()), _microbatches(size)[dist.get_rank() :: 2]
    optimizer = _adamw(parameters)

    def step():
        loss = 0
        for batch in mine:
            with nullcontext() if batch is mine[-1] else model.no_sync():
                loss += _backward(model, batch, len(mine))
        clip_grad_norm_(parameters, MAX_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss / 2

    return step


def fully_sharded(size):
    """FSDP2 with a unit for each block, which like megapar reduces after every microbatch."""
    model, mine = Decoder(size), _microbatches(size)[dist.get_rank() :: 2]
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    parameters = list(model.parameters())
    optimizer = _adamw(parameters)

    def step():
        loss = sum(_backward(model, batch, len(mine)) for batch in mine)
        clip_grad_norm_(parameters, MAX_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss / 2

    return step


def tensor_parallel(size):
    """DTensor, with the embedding, the head and the loss split by vocabulary."""
    model, microbatches = Decoder(size), _microbatches(size)
    # Entering a module as one DTensor sums its input's gradient once, not once a projection.
    enter = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate())
    plan = {
        "embedding.tokens": RowwiseParallel(input_layouts=Replicate()),
        "blocks.*.attention": enter,
        "blocks.*.attention.[qkv]": ColwiseParallel(),
        "blocks.*.attention.o": RowwiseParallel(),
        "blocks.*.mlp": enter,
        "blocks.*.mlp.gate": ColwiseParallel(),
        "blocks.*.mlp.up": ColwiseParallel(),
        "blocks.*.mlp.down": RowwiseParallel(),
        "head": ColwiseParallel(use_local_output=False),
    }
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    split = [p for p in model.parameters() if isinstance(p, DTensor)]
    whole = [p for p in model.parameters() if not isinstance(p, DTensor)]
    optimizer = _adamw([{"params": split}, {"params": whole}])

    def step():
        with loss_parallel():
            loss = sum(_backward(model, batch, len(microbatches)) for batch in microbatches)
        norm = get_total_norm([p.grad for p in split], foreach=True).full_tensor()
        norm = norm.hypot(get_total_norm([p.grad for p in whole], foreach=True))
        for parameters in (split, whole):
            clip_grads_with_norm_(parameters, MAX_NORM, norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.to_local() / 2

    return step


def pipeline_parallel(size):
    """torch.distributed.pipelining's 1F1B, with half the blocks on each stage."""
    model, half, rank = Decoder(size), size.layers // 2, dist.get_rank()
    halves = [model.embedding, *model.blocks[:half]], [*model.blocks[half:], model.norm, model.head]
    module = nn.Sequential(*halves[rank])
    stage = PipelineStage(module, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, size.global_batch // size.micro_batch, next_token_loss)
    parameters, (tokens, labels) = list(module.parameters()), global_batch(size)
    optimizer = _adamw(parameters)

    def step():
        losses = []
        if rank == 0:
            schedule.step(tokens)
        else:
            schedule.step(target=labels, losses=losses, return_outputs=False)
        squares = get_total_norm([p.grad for p in parameters], foreach=True).square()
        dist.all_reduce(squares)
        clip_grads_with_norm_(parameters, MAX_NORM, squares.sqrt(), foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).detach().mean() if losses else 0.0

    return step


def _microbatches(size):
    return list(zip(*(part.split(size.micro_batch) for part in global_batch(size)), strict=True))


def _backward(model, batch, divisor):
    tokens, labels = batch
    loss = next_token_loss(model(tokens), labels) / divisor
    loss.backward()
    return loss.detach()


def _adamw(parameters):
    return torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)
