"""Megatron-Core's configs for data parallelism and the optimizer, checked as they are made."""

from dataclasses import dataclass

from megapar.fields import check_values, flags_of, one_of, whole_number

SHARDING_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")


@dataclass
class DistributedDataParallelConfig:
    """How gradients are reduced among replicas, and what they shard.

    Args:
        grad_reduce_in_fp32: Sum the gradients of 16-bit weights between ranks in fp32.
        overlap_grad_reduce: Reduce each bucket as soon as the last backward pass has filled it.
        overlap_param_gather: Gather updated weights during the next forward pass.
        align_param_gather: Start those gathers together, ahead of the passes that need them.
        use_distributed_optimizer: Shard the optimizer's state.
        num_distributed_optimizer_instances: Copies of that state among the replicas.
        check_for_nan_in_grad: Stop at a gradient that is NaN or infinite.
        bucket_size: The elements in a bucket. None chooses by the number of replicas.
        pad_buckets_for_high_nccl_busbw: Make buckets multiples of 65,536 elements.
        average_in_collective: Reduce with a mean, instead of scaling before a sum.
        use_megatron_fsdp: The same as `fsdp="megatron"`.
        use_custom_fsdp: Its older name.
        data_parallel_sharding_strategy: What FSDP shards: "no_shard", "optim", "optim_grads" or
            "optim_grads_params".
    """

    grad_reduce_in_fp32: bool = False
    overlap_grad_reduce: bool = False
    overlap_param_gather: bool = False
    align_param_gather: bool = False
    use_distributed_optimizer: bool = False
    num_distributed_optimizer_instances: int = 1
    check_for_nan_in_grad: bool = False
    bucket_size: int | None = None
    pad_buckets_for_high_nccl_busbw: bool = False
    average_in_collective: bool = False
    use_megatron_fsdp: bool = False
    use_custom_fsdp: bool = False
    data_parallel_sharding_strategy: str = "no_shard"

    def __post_init__(self) -> None:
        rules = {
            "num_distributed_optimizer_instances": whole_number(1),
            "bucket_size": whole_number(1).or_none(),
            "data_parallel_sharding_strategy": one_of(*SHARDING_STRATEGIES),
        }
        check_values(self, flags_of(self) | rules)
        self.use_megatron_fsdp |= self.use_custom_fsdp
