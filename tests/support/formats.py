"""Tensors to pass between formats, and other programs' ways to save and load them."""

import warnings

import numpy as np
import torch

from megapar import checkpoint

SHARDED = ["torch_dist", "zarr", "fsdp_dtensor"]
MEGATRON = ["ckpt_torch_dist", "ckpt_torch_dist_v013", "ckpt_zarr"]


def assorted():
    random = torch.Generator().manual_seed(0)
    return {
        "net.weight": torch.randn(7, 6, generator=random),
        "net.cube": torch.randn(3, 4, 5, generator=random).bfloat16(),
        "half": torch.randn(9, generator=random).half(),
        "eight": torch.randn(2, 4, generator=random).to(torch.float8_e4m3fn),
        "mask": torch.randn(5, generator=random) > 0,
        "count": torch.tensor(2**40 + 3),
        "nothing": torch.zeros(0, 3),
        "optimizer.state.exp_avg.net.weight": torch.randn(7, 6, generator=random),
    }


def whole(key, tensor):
    return checkpoint.ShardedTensor(key, tensor, tensor.shape, (0,) * tensor.ndim)


def save(tensors, path, format, **common):
    pieces = {key: whole(key, tensor) for key, tensor in tensors.items()}
    checkpoint.save(pieces | common, path, format=format).wait()
    return path


def bits(value):
    """Return the dtype, shape and bytes of a tensor or an array."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name, value.shape, value.tobytes()
    flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
    data = flat.view(torch.uint8).numpy().tobytes()
    return str(value.dtype).removeprefix("torch."), tuple(value.shape), data


def assert_same(found, expected):
    assert expected
    assert {key: bits(found[key]) for key in found} == {k: bits(v) for k, v in expected.items()}


def by_torch(action, state, path, **options):
    """Run torch's own distributed "save" or "load" in this process."""
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):
        getattr(dcp, action)(state, checkpoint_id=path, no_dist=True, **options)
    return state
