"""The forward hooks of a block that runs on an earlier stage.

A hook may collect what passes through each block, and a list that had only this stage's blocks
would be wrong in silence. Whatever a hook returns is dropped: the block's own stage has applied it.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn


def tell_transformers(block: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    """Keep the place of `block` in the `hidden_states` that transformers collects by hooks."""
    for hook in block._forward_hooks.values():
        if _package(hook) == "transformers":
            hook(block, args, output)


def tell_the_users(block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    """Call the user's own hooks, so that a trace can see where they put their values."""
    kinds = (
        (block._forward_pre_hooks, block._forward_pre_hooks_with_kwargs, ()),
        (block._forward_hooks, block._forward_hooks_with_kwargs, (output,)),
    )
    for hooks, with_kwargs, rest in kinds:
        for key, hook in list(hooks.items()):
            if _package(hook) not in ("transformers", "megapar"):
                with suppress(Exception):  # The values are made up, so a hook may balk at them.
                    hook(block, args, *[kwargs] * (key in with_kwargs), *rest)


def _package(hook: Callable[..., Any]) -> str:
    function = getattr(hook, "func", hook)  # Of a partial.
    return str(getattr(function, "__module__", "")).partition(".")[0]
