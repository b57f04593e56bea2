"""A model YAML's `insert`: blocks put after rows, with every later row renumbered to suit."""

from typing import Any

from asymyolo.models.yaml_rows import all_rows
from asymyolo.utils.errors import UserError


def _checked(entries: Any, rows: int, where: str) -> list[tuple[int, str, list[Any]]]:
    """Ordered by row. Blocks after one row keep the order in which they are given."""
    checked = []
    for entry in entries if isinstance(entries, list) else [entries]:
        after, name, args = [*entry, []][:3] if isinstance(entry, list) and len(entry) in (2, 3) else [None] * 3
        if not (isinstance(after, int) and isinstance(name, str) and isinstance(args, list)):
            raise UserError(f"{where}: each line of insert must be [row, module] or [row, module, [args]], not {entry}")
        if not 0 <= after < rows - 1:
            raise UserError(f"{where}: insert is after row {after}, but must be after one from 0 to {rows - 2}")
        checked.append((after, name, args))
    return sorted(checked, key=lambda entry: entry[0])


def apply_insertions(config: dict[str, Any], where: str) -> None:
    """In place. Whatever read a row now reads the last block after it."""
    rows = all_rows(config)
    insertions = _checked(config.pop("insert"), len(rows), where)

    def moved(row: int) -> int:
        return row + sum(after < row for after, _, _ in insertions)

    def rewired(source: int, reader: int) -> int:
        row = source if source >= 0 else reader + source
        return -1 if source == -1 else moved(row + 1) - 1

    rebuilt = []
    for index, (origin, *rest) in enumerate(rows):
        sources = [rewired(source, index) for source in origin] if isinstance(origin, list) else rewired(origin, index)
        rebuilt.append([sources, *rest])
        rebuilt += [[-1, 1, name, args] for after, name, args in insertions if after == index]
    backbone = moved(len(config["backbone"]))
    config["backbone"], config["head"] = rebuilt[:backbone], rebuilt[backbone:]
    if "overrides" in config:
        config["overrides"] = renumbered(config["overrides"], {row: moved(row) for row in range(len(rows))})


def renumbered(overrides: dict[str, Any], new_rows: dict[int, int]) -> dict[str, Any]:
    """The overrides of the rows that have a new number, under that number."""
    parts = ((*str(path).partition("."), settings) for path, settings in overrides.items())
    return {
        f"{new_rows[int(row)]}{dot}{rest}": settings
        for row, dot, rest, settings in parts
        if row.isdecimal() and int(row) in new_rows
    }
