"""Reading a pickle without running it.

Nothing that a pickle names is imported or called. A name becomes a `Name`, and a call or a new
object an `Instance`: records that `values` can turn into the few types that it knows. A call to
anything outside the allow-list ends the reading at once, since that is how a pickle runs code.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

from megapar.errors import CheckpointError

# Where Python 2, Python 3.13 and NumPy 1 keep the same things.
_MOVED = {
    "__builtin__": "builtins",
    "pathlib._local": "pathlib",
    "numpy.core.multiarray": "numpy._core.multiarray",
}

_CALLS = frozenset(
    [
        *(f"builtins.{name}" for name in ("set", "frozenset", "complex", "range", "xrange")),
        *("builtins.bytes", "builtins.bytearray", "builtins.slice", "_codecs.encode"),
        *("collections.Counter", "collections.defaultdict", "collections.deque"),
        *("datetime.timedelta", "pathlib.PosixPath", "pathlib.PurePosixPath"),
        *("numpy.dtype", "numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar"),
        *("torch.Size", "torch.device", "torch.serialization._get_layout"),
        "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
        "torch.distributed.checkpoint.planner.WriteItemType",
    ]
)

# Libraries that leave their settings and enums in checkpoints. None of that is ever rebuilt.
_BYSTANDERS = frozenset(["megatron", "nemo", "omegaconf", "fiddle", "transformer_engine"])


@dataclass(frozen=True)
class Name:
    """A class, function or constant, by its dotted name."""

    dotted: str

    @property
    def is_bystander(self) -> bool:
        return self.dotted.partition(".")[0] in _BYSTANDERS

    def __call__(self, *args: Any) -> "Instance":
        if self.dotted not in _CALLS and not self.is_bystander:
            refuse(self)
        return Instance(self, args)


@dataclass(eq=False, repr=False)
class Instance:
    """What `kind(*args)` would have been, with the state, items and elements given to it later."""

    kind: Name
    args: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)

    def __repr__(self) -> str:
        return f"<{self.kind.dotted}>"


def refuse(name: Name) -> NoReturn:
    raise CheckpointError(
        f"its pickle uses {name.dotted!r:.120}, which is not on the allow-list, and no code is run "
        "from a checkpoint. If you trust the file, load it with the program that wrote it, and "
        "save it again with only tensors and plain values"
    )


def load(
    data: bytes,
    stand_ins: Mapping[str, Callable[..., Any]],
    storages: Callable[[Any], Any] | None = None,
) -> Any:
    """Return the pickle as plain containers and records. `stand_ins` are called for their names."""
    known = {"collections.OrderedDict": OrderedDict, **stand_ins}
    try:
        return _Unpickler(data, known, storages).load()
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"its pickle is damaged ({error!r:.120})") from None


# Opcodes that consult the process's registries, or allocate whatever size the file states.
_BANNED = {code[0] for code in (pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.BYTEARRAY8)}


class _Unpickler(pickle._Unpickler):
    """The unpickler in Python, because only there can object creation be replaced.

    The one in C also sizes its memo by an index in the file: one flipped bit can ask for 64 GiB.
    """

    stack: list[Any]

    def __init__(
        self, data: bytes, stand_ins: Mapping[str, Any], storages: Callable[[Any], Any] | None
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._stand_ins, self._storages = stand_ins, storages

    def persistent_load(self, pid: Any) -> Any:
        if self._storages is None:
            raise pickle.UnpicklingError("a storage outside a file of tensors")
        return self._storages(pid)

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{_MOVED.get(module, module)}.{name}"
        return self._stand_ins.get(dotted) or Name(dotted)

    def _new(self) -> None:
        args, kind = self.stack.pop(), self.stack.pop()
        if not isinstance(kind, Name):
            raise pickle.UnpicklingError("an object without a class")
        self.stack.append(Instance(kind, tuple(args)))

    def _new_with_keywords(self) -> None:
        self.stack.pop()  # No type that is ever rebuilt takes any.
        self._new()

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Instance):
            target.state = state
        elif not isinstance(target, OrderedDict):  # A state dict's `_metadata` is not needed.
            raise pickle.UnpicklingError("state for something that is not an object")

    dispatch: ClassVar[dict[int, Any]] = {
        **{code: step for code, step in pickle._Unpickler.dispatch.items() if code not in _BANNED},
        pickle.NEWOBJ[0]: _new,
        pickle.NEWOBJ_EX[0]: _new_with_keywords,
        pickle.BUILD[0]: _build,
    }
