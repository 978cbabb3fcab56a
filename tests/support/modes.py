"""The ways to divide weights, gradients and optimizer state among replicas, as arguments."""

from megapar.lightning import DistributedDataParallelConfig, LayerZeROConfig


def ddp(**fields):
    return {"ddp": DistributedDataParallelConfig(**fields)}


def fsdp(level="optim_grads_params", **fields):
    """With larger buckets, the blocks of the tests' models would not be worth freeing."""
    fields = {"bucket_size": 1000} | fields
    return ddp(data_parallel_sharding_strategy=level, **fields) | {"fsdp": "megatron"}


def layerzero(**keys):
    return {"layerzero": LayerZeROConfig(**{"param_dtype": None, "reduce_dtype": None} | keys)}


OVERLAPS = {"overlap_grad_reduce": True, "overlap_param_gather": True}

MODES = {
    "pytorch": {"ddp": "pytorch"},
    "overlapped": ddp(use_distributed_optimizer=True, bucket_size=900, **OVERLAPS),
    "optim": fsdp("optim", overlap_grad_reduce=True, bucket_size=900, average_in_collective=True),
    "optim_grads": fsdp("optim_grads"),
    "optim_grads_params": fsdp(),
    "small": {"fsdp": "megatron"},
    "prefetched": fsdp(**OVERLAPS),  # As on GPUs.
    "layerzero": layerzero(zero3_size=2),
}
