"""The one reader of the YAML and JSON files that users type. docs/input.md has its rules.

A file gives the same fields however an editor saved it, or a `ConfigError` with its name, the line
and the cause. Time and memory are bounded whatever it holds, and nothing that it names is run.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import yaml

from megapar.errors import ConfigError

_MAX_NBYTES = 1 << 20  # Anything longer is weights or data, given by mistake.
_MAX_DEPTH = 32
_MAX_YAML_VALUES = 200_000
_MAX_NUMBER_CHARS = 100

_MAX_EXPANDED_NBYTES = 8 * _MAX_NBYTES
_NODE_NBYTES = 16  # What a value counts as, besides its text.
_MAX_MESSAGE_CHARS = 2000
_TOO_DEEP = f"the nesting is past the limit of {_MAX_DEPTH} levels."
_NO_COLON = "expected a name, a colon and a space"
_NAME = re.compile(r"[\w.-]+|<<", re.ASCII)
_COLON = re.compile(" *:")
_MENTION = re.compile(r"([\w-]+)(\[\d+\])?")  # In a message, as in `orders[3]`.
_TAG = "tag:yaml.org,2002:"


@contextmanager
def read_from(
    path: str | os.PathLike[str], argument: str, synonyms: Mapping[str, Sequence[str]] | None = None
) -> Iterator[dict[str, Any]]:
    """Yield the fields in a file, which was given as `argument`.

    A `ConfigError` about them gets the file's name, and the line of the first field that it
    mentions. `synonyms` has what a file may call a field that messages know by another name.
    """
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MAX_NBYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {argument} {path}: {error.strerror}.") from None
    text = ""
    try:
        text = _decoded(content)
        yield _parsed(text)
    except ConfigError as error:
        cause = str(error)
        if len(cause) > _MAX_MESSAGE_CHARS:  # It quotes a long value, and ends with the rule.
            cause = f"{cause[:200]} ... {cause[-200:]}"
        line = error.line if isinstance(error, _Fault) else _line_meant(cause, text, synonyms or {})
        raise ConfigError(f"{argument} {path}{f', line {line}' if line else ''}: {cause}") from None


class _Fault(ConfigError):
    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class _Place(NamedTuple):
    line: int
    parent: str


def _decoded(content: bytes) -> str:
    if len(content) > _MAX_NBYTES:
        raise _Fault(None, f"this is too large to be a config: the limit is {_MAX_NBYTES:,} bytes.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:  # What could be read, and a mark where that ends.
        text = error.object[: error.start].decode(error.encoding, "replace") + "\0"
    text = re.sub("\r\n?", "\n", text)
    if found := re.search("[\0-\x08\x0b-\x1f]", text):
        raise _Fault(
            text.count("\n", 0, found.start()) + 1,
            "this is not text in UTF-8 or UTF-16, or has a control character. Save it as UTF-8.",
        )
    return text


def _parsed(text: str) -> dict[str, Any]:
    try:
        fields = _from_json(text)
    except (ValueError, RecursionError) as error:
        # YAML takes more, and knows the line of whatever is past a limit.
        try:
            fields = _Document(text).value()
        except _NotYamlError:
            if not isinstance(error, json.JSONDecodeError) or not re.match(r'\s*{\s*"', text):
                raise
            raise _Fault(error.lineno, f"not JSON at column {error.colno} ({error.msg}).") from None
    if not isinstance(fields, dict):
        line = next((n for n, each in enumerate(text.split("\n"), 1) if _has_content(each)), None)
        raise _Fault(line, "expected fields, as in 'name: value', but found none.")
    return fields


def _has_content(line: str) -> bool:
    return bool(line.partition("#")[0].strip(" \t-"))


def _from_json(text: str) -> Any:
    """Raise `ValueError` unless the text is JSON within the limits, with no name given twice."""

    def short(kind: type, digits: str) -> Any:
        if len(digits) > _MAX_NUMBER_CHARS:
            raise ValueError
        return kind(digits)

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            raise ValueError
        return fields

    whole, real = partial(short, int), partial(short, float)
    value = json.loads(text, parse_int=whole, parse_float=real, object_pairs_hook=unique)
    level = [value]
    for _ in range(_MAX_DEPTH):
        holders = (each for each in level if isinstance(each, dict | list))
        level = [v for each in holders for v in (each.values() if type(each) is dict else each)]
    if any(isinstance(each, dict | list) for each in level):
        raise ValueError
    return value


def _line_meant(message: str, text: str, synonyms: Mapping[str, Sequence[str]]) -> int | None:
    with suppress(_Fault):  # A few forms of JSON are not YAML.
        places = _Document(text).places
        mentions = _MENTION.findall(message)
        words = [word for word, _ in mentions]
        for word, index in mentions:
            for name in (word + index, word, *synonyms.get(word, ())):
                if found := places.get(name):
                    return min(found, key=lambda place: place.parent not in ("", *words)).line
    return None


class _NotYamlError(_Fault):
    pass


class _Document:
    """YAML that is within the limits. `places` has where each name, and each item of a list, is."""

    def __init__(self, text: str) -> None:
        self.places: dict[str, list[_Place]] = defaultdict(list)
        # YAML forbids tabs in most places where editors put them, and has line ends that they lack.
        self._text = re.sub("[\x85\u2028\u2029]", " ", text).expandtabs(4)
        self._lines = self._text.split("\n")
        self._mixes_indents = "\n\t" in text and "\n " in text
        self._room = _MAX_EXPANDED_NBYTES
        self._last: Any = None
        try:
            self._check_events()
            self._root = yaml.compose(self._text, _Loader)
        except yaml.YAMLError as error:
            raise self._explained(error) from None
        if self._root is not None:
            self._survey(self._root, "", 0)

    def value(self) -> Any:
        return None if self._root is None else _Loader("").construct_document(self._root)

    def _check_events(self) -> None:
        """Before there is a tree, since libyaml builds that by a recursion which has no limit."""
        depth = count = 0
        for event in yaml.parse(self._text, _Loader):
            self._last = event
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            count += isinstance(event, yaml.NodeEvent)
            if depth > _MAX_DEPTH:
                raise _Fault(_line(event), _TOO_DEEP)
            if count > _MAX_YAML_VALUES:
                raise _Fault(
                    _line(event), f"this is past the limit of {_MAX_YAML_VALUES:,} values."
                )

    def _survey(self, node: yaml.Node, name: str, depth: int) -> None:
        """An alias is the node that it stands for, which is thus counted each time."""
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._room -= _NODE_NBYTES + len(node.value) * is_scalar
        if self._room < 0:
            cause = f"aliases expand this past the limit of {_MAX_EXPANDED_NBYTES:,} bytes."
            raise _Fault(_line(node), cause)
        if not is_scalar and depth == _MAX_DEPTH:
            raise _Fault(_line(node), _TOO_DEEP)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                if depth == 1:
                    self.places[f"{name}[{index}]"].append(_Place(_line(item), ""))
                self._survey(item, name, depth + 1)
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                _check_key(key, lines)
                if value.value == "" and not value.style:
                    self._check_colon(key)
                lines[key.value] = _line(key)
                self.places[key.value].append(_Place(_line(key), name))
                self._survey(key, name, depth + 1)
                self._survey(value, key.value, depth + 1)

    def _check_colon(self, key: Any) -> None:
        """Between braces, YAML reads `a: 128,256` as `a: 128` and a field called 256."""
        if not _COLON.match(self._lines[key.end_mark.line], key.end_mark.column):
            cause = f"{key.value[:60]!a} has no colon and value. If it is a number's end, leave out"
            raise _Fault(_line(key), f"{cause} the comma: write 8192, or 0.1.")

    def _explained(self, error: Any) -> _Fault:
        if isinstance(error, yaml.reader.ReaderError):
            found = chr(error.character)
            line = self._text.count("\n", 0, self._text.find(found)) + 1
            return _NotYamlError(line, f"YAML does not allow the character {found!a}.")
        lines, last = self._lines, self._last
        mark, cause = error.problem_mark, error.problem
        if "nesting depth" in cause:  # libyaml looks ahead, and may meet its own limit first.
            return _Fault(mark.line + 1, _TOO_DEEP)
        # A line that lacks its ": " runs on, and is noticed only on a later one.
        is_plain = isinstance(last, yaml.ScalarEvent) and not last.style
        if is_plain and last.end_mark.index == mark.index and last.start_mark.line < mark.line:
            if not lines[last.start_mark.line][: last.start_mark.column].strip():
                mark, cause = last.start_mark, _NO_COLON
        elif error.context == "while scanning a simple key":
            mark, cause = error.context_mark, _NO_COLON
        elif error.context_mark and not "".join(lines[mark.line :]).strip():
            mark = error.context_mark  # The end of the file, at which this is still open.
        index = min(mark.line, len(lines) - 1)
        shown = lines[index].strip(" ")
        quote = f", in {shown[:60]!a}" if shown else ""
        hint = " Indent with spaces alone, or with tabs alone." * self._mixes_indents
        return _NotYamlError(index + 1, f"neither YAML nor JSON: {cause}{quote}.{hint}")


def _check_key(key: Any, earlier: Mapping[str, int]) -> None:
    if not isinstance(key, yaml.ScalarNode):
        raise _Fault(_line(key), "a name is expected here, not a list or fields.")
    # Or JSON with a comment or curly quotes would pass as YAML, with a field that nothing reads.
    if not key.style and not _NAME.fullmatch(key.value):
        raise _Fault(_line(key), f"{key.value[:60]!a} is not a name. Type it again in plain ASCII.")
    if key.value in earlier:
        cause = f"{key.value} is given twice, first on line {earlier[key.value]}. Remove one."
        raise _Fault(_line(key), cause)


def _line(marked: Any) -> int:
    return marked.start_mark.line + 1


_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Base):  # type: ignore[misc]
    """Numbers as in YAML 1.2. PyYAML alone reads 1e-4 as text, 010 as 8 and 1:30 as 90."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAG)
        if kind in ("int", "float") and len(node.value) > _MAX_NUMBER_CHARS:
            raise _Fault(_line(node), f"a number is past the limit of {_MAX_NUMBER_CHARS} digits.")
        try:
            if kind == "int":
                return int(node.value.replace("_", ""), 16 if "x" in node.value else 10)
            return super().construct_object(node, deep=True)
        except _Fault:
            raise
        except Exception:  # Under a tag that does not fit, PyYAML's constructors raise all kinds.
            raise _Fault(_line(node), f"this cannot be read as {kind!r}.") from None


_Loader.yaml_implicit_resolvers = {
    first: [each for each in resolvers if each[0].removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in _Base.yaml_implicit_resolvers.items()
}
for _kind, _pattern in {
    "int": r"\d[\d_]*|0x[\da-fA-F]+",
    "float": r"(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)([eE][-+]?\d+)?|\.(inf|Inf|INF|nan|NaN|NAN)",
}.items():
    _Loader.add_implicit_resolver(
        _TAG + _kind, re.compile(rf"[-+]?({_pattern})$", re.ASCII), list("-+.0123456789")
    )
