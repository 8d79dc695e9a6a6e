"""YAML configs as OmegaConf reads them, except that no resolver runs: a file cannot read the environment."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from shardbook import limits
from shardbook.errors import CheckpointError, parsing
from shardbook.storage.location import File

# PyYAML wants a dot and a signed exponent. OmegaConf also takes 1e-5 for a float.
_FLOAT = ("tag:yaml.org,2002:float", re.compile(r"^[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$"), "-+0123456789")
_TOKEN = re.compile(r"(?<!\\)(\\*)\$\{|\}")
_REFERENCE = re.compile(r"\s*(\.*)([^\s:'\"(){}\\]+)\s*")
_Path = tuple[Any, ...]


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if not hasattr(node, "flattened"):  # afterwards, it also holds the keys that `<<` merged in
            seen = set()
            for key in (key for key, _ in node.value if key.tag == "tag:yaml.org,2002:str"):
                if key.value in seen:
                    raise ValueError(f"the key {key.value!r} appears twice, again on line {key.start_mark.line + 1}")
                seen.add(key.value)
            vars(node)["flattened"] = True
        super().flatten_mapping(node)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_str(_TOKEN.sub(lambda m: m[0] if m[0] == "}" else 2 * m[1] + "\\${", text))


_Loader.add_implicit_resolver(*_FLOAT)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)
for _kind in ("Path", "PosixPath", "WindowsPath"):
    _Loader.add_constructor(
        f"tag:yaml.org,2002:python/object/apply:pathlib.{_kind}",
        lambda loader, node: "/".join(loader.construct_sequence(node)).replace("//", "/", 1),
    )
_Dumper.add_implicit_resolver(*_FLOAT)
_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_text(str(value)))


def read_yaml(file: File) -> dict[str, Any]:
    """The mapping in a YAML file, with its references resolved."""
    text = file.read_text()
    with parsing(file, "a YAML mapping"):
        _check_size(text, file)
        config = yaml.load(text, _Loader)
        if not isinstance(config, dict | None):
            raise TypeError(f"it holds a {type(config).__name__}")
        resolved: dict[str, Any] = resolve(config or {}, file)
        return resolved


def yaml_bytes(config: Mapping[str, Any]) -> bytes:
    """A file from which OmegaConf, or `read_yaml`, reads `config`. Anything but plain data is written as text."""
    return yaml.dump(dict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True, encoding="utf-8")


def _check_size(text: str, file: File) -> None:
    """Count the nodes that aliases would expand to, before any is built."""
    nodes, sizes = 0, dict[str, int]()
    opened: list[tuple[str, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor or "", nodes))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = nodes - before
        elif isinstance(event, yaml.NodeEvent):
            nodes += sizes.get(event.anchor or "", 1) if isinstance(event, yaml.AliasEvent) else 1
        if nodes > limits.YAML_NODES or len(opened) > limits.PICKLE_DEPTH:
            limits.enforce(f"The number of values in {file}, with aliases expanded,", nodes, limits.YAML_NODES)
            limits.enforce(f"The nesting depth of {file}", len(opened), limits.PICKLE_DEPTH)


def resolve(config: Any, source: object) -> Any:
    """A copy of plain data in which ``${a.b}`` and ``${.sibling}`` are replaced by what they refer to.

    A reference to something absent, and a resolver such as ``${oc.env:HOME}``, stay as the text they are.
    """
    try:
        return _Resolver(config, source).expand(config, ())
    except RecursionError:
        raise CheckpointError(f"The aliases or ${{...}} references in {source} form a circle.") from None


class _Resolver:
    def __init__(self, root: Any, source: object) -> None:
        self._root, self._source = root, source
        self._nodes = self._characters = 0

    def _count(self, characters: int = 0) -> None:
        self._nodes, self._characters = self._nodes + 1, self._characters + characters
        if self._nodes > limits.YAML_NODES or self._characters > limits.TEXT_BYTES:
            what = f"in {self._source}, with references expanded,"
            limits.enforce(f"The number of values {what}", self._nodes, limits.YAML_NODES)
            limits.enforce(f"The length of the text {what}", self._characters, limits.TEXT_BYTES)

    def expand(self, value: Any, path: _Path) -> Any:
        self._count(len(value) if isinstance(value, str) else 0)
        if isinstance(value, dict):
            return {key: self.expand(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item, (*path, index)) for index, item in enumerate(value)]
        return self._interpolate(value, path) if isinstance(value, str) and "${" in value else value

    def _interpolate(self, text: str, path: _Path) -> Any:
        """Replace the references in `text`, innermost first. One that is the whole text keeps its value's type."""
        nested: list[list[Any]] = [[]]  # the pieces of the text, then of each ${ that is still open
        position = 0
        for token in _TOKEN.finditer(text):
            self._count()
            nested[-1].append(text[position : token.start()])
            position = token.end()
            if token[0] != "}":
                pairs, escaped = divmod(len(token[1]), 2)
                nested[-1].append("\\" * pairs + "${" * escaped)
                nested += [] if escaped else [[]]
            elif len(nested) > 1:
                reference = "".join(map(str, nested.pop()))
                nested[-1].append(self._look_up(reference, path))
            else:
                nested[-1].append("}")
        pieces = [piece for piece in (*nested[0], text[position:]) if piece != ""]
        if len(nested) > 1:
            return text
        return pieces[0] if len(pieces) == 1 else "".join(map(str, pieces))

    def _look_up(self, reference: str, path: _Path) -> Any:
        match = _REFERENCE.fullmatch(reference)
        if not match or len(match[1]) > len(path):
            return f"${{{reference}}}"
        keys = [*(path[: -len(match[1])] if match[1] else ()), *re.findall(r"[^.\[\]]+", match[2])]
        value, found, expanded = self._root, list[Any](), False
        for key in keys:
            if isinstance(value, str) and not expanded:  # the way leads through another reference
                value, expanded = self.expand(value, tuple(found)), True
            if isinstance(value, list) and str(key).isdecimal() and int(key) < len(value):
                key = int(key)
            elif not (isinstance(value, dict) and key in value):
                return f"${{{reference}}}"
            value = value[key]
            found.append(key)
        return value if expanded else self.expand(value, tuple(found))
