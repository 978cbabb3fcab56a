"""The three settings from which every kind of data parallelism follows, and how to tune them.

Each is the number of replicas that hold one copy between them (Rajbhandari et al. 2020):

                                    state   gradients   weights
    torch's DDP, "no_shard"           1         1          1
    distributed optimizer, "optim"    n         1          1
    "optim_grads"                     n         n          1
    "optim_grads_params"              n         n          n
    LayerZeRO                         n         1       a divisor of n

Context-parallel ranks count as replicas here, since they hold the same weights.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from megapar.distributed.group import Group
from megapar.distributed.groups import Groups


class Tiers(NamedTuple):
    """The replicas as three nested groups. A bucket is cut over `near`, then over `far`."""

    near: Group  # They hold one copy of the weights.
    far: Group  # They hold the same weights, and one copy of the state for those.
    copies: Group  # They hold the same state.


@dataclass(frozen=True)
class Sharding:
    state: int | None = None  # None is all replicas.
    gradients: int = 1  # 1, or as `state`.
    weights: int = 1  # A divisor of `state`.
    expert_state: int | None = None  # Experts have other replicas, and often fewer.

    units: tuple[str, ...] | None = None  # Paths of the modules gathered as one. None finds them.
    ignored: tuple[str, ...] = ()  # Paths of modules whose weights stay whole.
    held_elements: int = 0  # A rank whose units have no more keeps them gathered through a batch.

    # Bounds the temporary memory of a collective, and is far past the size at which links saturate.
    bucket_elements: int = 40_000_000
    bucket_multiple: int = 1
    reduces_in_fp32: bool = True  # Or in the weights' own dtype. Local sums are always fp32.
    rounding: torch.dtype | None = None  # Of one microbatch's gradient.
    averages: bool = False
    checks_finite: bool = False
    checks_replicas_every: int | None = None  # Steps.
    offloads: bool = False
    comm_hook: Any = None  # A `CommHook`, which averages dense buckets in place of an all-reduce.
    diverges: bool = False  # Replicas may have different gradients and weights. The first's count.

    overlaps_reduce: bool = False
    reduce_yields: bool = False  # A reduction starts only once the gather in flight has ended.
    overlaps_gather: bool = False  # Of updated weights, with the next forward pass.
    aligns_gather: bool = False  # Those start as the step ends, and not one unit ahead.
    forward_prefetch: bool = False
    backward_prefetch: bool = False
    limits_gathers: bool = True

    @property
    def has_units(self) -> bool:
        return self.weights > 1 or self.gradients > 1 or self.overlaps_gather or self.offloads

    def divides_like(self, other: "Sharding") -> bool:
        """Whether a model that was divided under these settings can go on under the others."""
        if self.weights == other.weights == 1:
            return True
        names = ["weights", "state", "expert_state", "units", "ignored"]
        names += ["bucket_elements", "bucket_multiple"]
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def tiers(self, groups: Groups, is_whole: bool, of_experts: bool) -> Tiers:
        """Return the groups of a bucket, which may keep whole weights. All ranks must call."""
        state, weights = self.state or groups.dp_cp.size, 1 if is_whole else self.weights
        of_experts &= not groups.is_encoder  # There, they have the replicas of any other weight.
        if of_experts:
            dense, state = state, self.expert_state or groups.edp.size
            weights = state if weights == dense > 1 else math.gcd(weights, state)
        # Gathers that outlast a step must not hold up the next one's small collectives.
        lane = "weights" if self.overlaps_gather else None
        copies = groups.replicas(of_experts).size // state
        return Tiers(
            near=groups.of_replicas(weights, 1, None, of_experts),
            far=groups.of_replicas(state // weights, weights, lane, of_experts),
            copies=groups.of_replicas(copies, state, None, of_experts),
        )
