"""YAML as bounded, plain data."""

from pathlib import Path
from typing import Any

import yaml

from asymyolo.utils import limits
from asymyolo.utils.errors import UserError, first_line
from asymyolo.utils.io.files import read_text

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _check_size(text: str, path: Path) -> None:
    """Count values as if aliases were written out, before anything is built from them."""
    values = aliases = 0
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_collections):
                raise UserError(f"{path}: the alias *{event.anchor} refers to itself")
            aliases += 1
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = values - before
        values += 1
        limits.require_within(aliases, limits.YAML_ALIASES, f"{path}: YAML aliases")
        limits.require_within(values, limits.YAML_VALUES, f"{path}: YAML values")
        limits.require_within(len(open_collections), limits.YAML_DEPTH, f"{path}: YAML nesting")


def _plain(node: yaml.Node | tuple[yaml.Node, yaml.Node]) -> object:
    """A node's content, without its place in the file."""
    parts = node if isinstance(node, tuple) else node.value
    return parts if isinstance(parts, str) else list(map(_plain, parts))


def _check_keys(node: yaml.Node | None, path: Path) -> None:
    """YAML parsers let the last of two equal keys win silently."""
    if isinstance(node, yaml.MappingNode):
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if _plain(seen.setdefault(str(key.value), value)) != _plain(value):
                line = key.start_mark.line + 1
                raise UserError(f"{path}, line {line}: the key '{key.value}' is given twice, with different values")
            _check_keys(value, path)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item, path)


def read_yaml(path: Path, as_text: bool = False) -> dict[str, Any]:
    """Read a YAML mapping. With `as_text` every scalar stays as typed, so that `no` and `007` can be names."""
    text = read_text(path, limits.YAML_BYTES)
    try:
        _check_size(text, path)
        _check_keys(yaml.compose(text, _Loader), path)
        content = yaml.load(text, yaml.BaseLoader if as_text else _Loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise UserError(f"{where}: bad YAML: {getattr(error, 'problem', None) or first_line(error)}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path}: expected lines of the form 'key: value'")
    return content


def yaml_text(content: dict[str, Any], compact: bool = False) -> str:
    """With `compact`, the innermost lists go on one line each."""
    style = None if compact else False
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=style)
