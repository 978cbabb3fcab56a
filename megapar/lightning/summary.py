"""The few lines that say how a model was divided."""

import math

from megapar.model import ModelShare


def summary(share: ModelShare) -> str:
    groups, parameters = share.groups, share.table.parameters()
    ranks = f"{groups.world.size} {groups.device.type} rank{'s' * (groups.world.size > 1)}"
    lines = [
        f"megapar: tensor {groups.tp.size} x pipeline {groups.pp.size} x data {groups.dp.size} on "
        f"{ranks}, transport {groups.backend}, "
        f"{sum(math.prod(record.shape) for record in parameters):,} parameters"
    ]
    for stage in range(groups.pp.size):
        held = sum(math.prod(r.local_shape(0)) for r in parameters if stage in r.stages)
        layers = "all layers"
        if share.pipeline:
            own = share.pipeline.ranges[stage]
            layers = f"layers {own[0]}-{own[-1]}" if len(own) > 1 else f"layer {own[0]}"
            layers += f" of {share.pipeline.path}"
        lines.append(f"  stage {stage}: {layers}, {held:,} parameters on a rank")
    return "\n".join(lines)
