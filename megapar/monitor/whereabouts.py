"""Where a rank is, read off its call stacks only when somebody asks.

A function says what being inside it means with `landmark` or `waiting`. Both return it as it is,
so a step pays nothing for them.
"""

import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
Frames = list[tuple[FrameType, int]]  # With their line numbers, outermost first.

_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (_PACKAGE, "<", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_STACK_DEPTH = 5

_places: dict[CodeType, str] = {}
_waits: dict[CodeType, str] = {}


class Whereabouts(NamedTuple):
    waits: str  # The operation in which it waits for other ranks, or "".
    place: str  # Its batch, schedule action and line.
    stack: str  # The innermost calls, if it does not wait.


def landmark(words: str) -> Callable[[F], F]:
    """Name a part of a step. `words` are formatted with the function's local variables."""
    return _marking(_places, words)


def waiting(words: str) -> Callable[[F], F]:
    """Like `landmark`, for an operation that waits outside of `torch.distributed`'s functions."""
    return _marking(_waits, words)


def of_error(error: BaseException) -> Whereabouts:
    """Return where the rank was when `error` was raised."""
    frames = list(traceback.walk_tb(error.__traceback__))
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    stacks = [list(traceback.walk_tb(each.__traceback__)) for each in causes]
    return _describe(frames, stacks)


def of_thread(thread: int) -> Whereabouts:
    """Return where `thread` is. If it waits for another thread, so may that one for a rank."""
    innermost = sys._current_frames()
    stacks = {ident: list(traceback.walk_stack(frame))[::-1] for ident, frame in innermost.items()}
    frames = stacks.pop(thread, [])
    delegates = any(
        frame.f_code.co_name in ("wait", "join", "_engine_run_backward") for frame, _ in frames[-1:]
    ) and not any("dataloader" in frame.f_code.co_filename for frame, _ in frames)
    return _describe(frames, [frames, *(stacks.values() if delegates else ())])


def owner_of(method: str, thread: int) -> object:
    """Return the object in whose `method` the thread is, if any."""
    innermost = sys._current_frames().get(thread)
    frames = (frame for frame, _ in traceback.walk_stack(innermost)) if innermost else ()
    return next((f.f_locals.get("self") for f in frames if f.f_code.co_name == method), None)


def _marking(table: dict[CodeType, str], words: str) -> Callable[[F], F]:
    def mark(function: F) -> F:
        table[function.__code__] = words
        return function

    return mark


def _describe(frames: Frames, stacks: Iterable[Frames]) -> Whereabouts:
    waits = next(filter(None, map(_operation, stacks)), "")
    places = [_words(_places, frame) for frame, _ in frames if frame.f_code in _places]
    # Every rank is inside the line of the script that started the run, which tells nothing.
    ours = [i for i, (frame, _) in enumerate(frames) if _file(frame).startswith(_PACKAGE)]
    within = frames[ours[0] :] if ours and ours[0] < len(frames) - 1 else frames
    users = [pair for pair in within if not _file(pair[0]).startswith(_LIBRARIES)]
    callers = [pair for pair in within if not _is_transport(pair[0])]
    for frame, line in (users or callers)[-1:]:
        places.append(f"{os.path.basename(_file(frame))}:{line} ({frame.f_code.co_name})")
    stack = [] if waits else traceback.StackSummary.extract(iter(frames[-_STACK_DEPTH:])).format()
    return Whereabouts(waits, ", ".join(filter(None, places)), "".join(stack))


def _operation(frames: Frames) -> str:
    """The outermost names what the caller asked for, and the others how that is done."""
    for frame, _ in frames:
        if frame.f_code in _waits:
            return _words(_waits, frame) or frame.f_code.co_name
        if _file(frame).endswith(_C10D):
            if "group" not in frame.f_code.co_varnames[: frame.f_code.co_argcount]:
                return frame.f_code.co_name
            name = getattr(frame.f_locals.get("group"), "group_desc", "default_pg")
            return f"{frame.f_code.co_name} on group {'world' if name == 'default_pg' else name}"
    return ""


def _words(table: dict[CodeType, str], frame: FrameType) -> str:
    with suppress(LookupError, AttributeError):  # It has not got as far as setting a variable.
        return table[frame.f_code].format_map(frame.f_locals)
    return ""


def _is_transport(frame: FrameType) -> bool:
    return os.path.basename(os.path.dirname(_file(frame))) in ("distributed", "monitor") or (
        _file(frame).endswith("c10d_logger.py")
    )


def _file(frame: FrameType) -> str:
    return frame.f_code.co_filename
