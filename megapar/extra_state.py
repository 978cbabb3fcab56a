"""What the modules of a divided model return from `get_extra_state`.

Every rank has every module, but only a stage that runs one keeps its state up to date. As with
buffers, the first replica's values count.
"""

from typing import Any

from torch import nn

from megapar.distributed.groups import Groups
from megapar.placement import Table

SUFFIX = "_extra_state"


def owners(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that have extra state, by its name in a state dict."""
    return {
        f"{path}.{SUFFIX}" if path else SUFFIX: module
        for path, module in model.named_modules(remove_duplicate=False)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def gather(model: nn.Module, table: Table, groups: Groups, last_stage: int) -> dict[str, Any]:
    """Return the extra state of this rank's replica. All ranks must call."""
    modules = owners(model)
    if not modules:
        return {}
    stages = _stages_by_path(table)
    ours = {
        name: module.get_extra_state()
        for name, module in modules.items()
        if _stage_of(name, stages, last_stage) == groups.pp.index
    }
    parts = groups.host_pp.all_gather_objects(ours)
    return {name: parts[_stage_of(name, stages, last_stage)][name] for name in modules}


def _stages_by_path(table: Table) -> dict[str, set[int]]:
    """Return, for each module but the root, the stages that save the tensors inside it."""
    found: dict[str, set[int]] = {}
    for name, record in table.named.items():
        while name := name.rpartition(".")[0]:
            found.setdefault(name, set()).add(record.stages[0])
    return found


def _stage_of(name: str, stages: dict[str, set[int]], last_stage: int) -> int:
    """A module runs where its weights are, or those around it. Only the last stage runs it all."""
    while name := name.rpartition(".")[0]:
        if name in stages:
            return min(stages[name]) if len(stages[name]) == 1 else last_stage
    return last_stage
