"""Model YAMLs: `extends`, and the checks that need no network to be built."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from asymyolo.models.insertion import apply_insertions
from asymyolo.models.scales import apply_scale, find_model_yaml
from asymyolo.models.yaml_rows import all_rows
from asymyolo.utils import limits
from asymyolo.utils.assign import ASSIGNERS
from asymyolo.utils.errors import UserError, nearest
from asymyolo.utils.general import FAMILIES
from asymyolo.utils.io.yaml_io import read_yaml

Config = dict[str, Any]
REQUIRED = ("nc", "backbone", "head")
WITHOUT_ANCHORS = {"Detect": "TowerDetect", "KRDetect": "KRTowerDetect"}  # what these names mean in a YAML with none
HEAD_KEYS = (
    "families",
    "pooling",
    "scale_xy",
    "assigner",
    "angle_loss",
    "ignore_iou",
    "box_loss",
)  # passed on to the head


def _positive(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e6


def _count(value: Any) -> bool:
    return isinstance(value, int) and _positive(value)


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and bool(value) and all(map(check, value))


def _anchors(value: Any) -> bool:
    if _list_of(_list_of(_positive))(value):
        return len({len(level) for level in value}) == 1 and len(value[0]) % 2 == 0
    return _count(value) and value <= 100


def _one_of(*names: str) -> tuple[Callable[[Any], bool], str]:
    return (lambda value: value in names), "one of " + ", ".join(names)


def _scales(value: Any) -> bool:
    return isinstance(value, dict) and all(_list_of(_positive)(row) and len(row) == 3 for row in value.values())


def _overrides(value: Any) -> bool:
    checks = {"activation": _TEXT[0], "eps": _positive, "mode": _TEXT[0], "residual": _SWITCH[0]}
    return isinstance(value, dict) and all(
        isinstance(settings, dict) and all(name in checks and checks[name](given) for name, given in settings.items())
        for settings in value.values()
    )


_NUMBER = (_positive, "a number above 0")
_COUNT = (_count, "a whole number above 0")
_TEXT = (lambda value: isinstance(value, str), "a name")
_SWITCH = (lambda value: isinstance(value, bool), "true or false")
_ROWS = (_list_of(lambda _: True), "a list of rows")
RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "nc": _COUNT,
    "ch": _COUNT,
    "channel_multiple": _COUNT,
    "depth_multiple": _NUMBER,
    "width_multiple": _NUMBER,
    "anchors": (_anchors, "a count, or for each level a list of as many widths and heights"),
    "backbone": _ROWS,
    "head": _ROWS,
    "activation": _TEXT,
    "backbone_activation": _TEXT,
    "inplace": _SWITCH,
    "detector": _TEXT,
    "families": (_list_of(lambda name: name in FAMILIES), "a list of square, wide or tall"),
    "pooling": _one_of("average", "learned", "none"),
    "scale_xy": (_list_of(_positive), "a list of numbers"),
    "assigner": _one_of(*ASSIGNERS),
    "angle_loss": _SWITCH,
    "ignore_iou": _NUMBER,
    "scales": (_scales, "a map from letters to [depth, width, most channels]"),
    "scale": _TEXT,
    "max_channels": _COUNT,
    "reg_max": (lambda value: _count(value) and value <= 256, "a whole number from 1 to 256"),
    "end2end": _SWITCH,
    "class_tower": _one_of("plain", "depthwise"),
    "tower_widths": (lambda value: _list_of(_count)(value) and len(value) == 2, "[box tower's, class tower's]"),
    "box_loss": _TEXT,
    "insert": (lambda value: isinstance(value, list), "a list of [row, module] or [row, module, [args]]"),
    "unscaled_width": _COUNT,
    "overrides": (_overrides, "a map from modules, such as 2.cv1.act, to their activation, eps, mode or residual"),
}


def _read(name: str | Path, what: str = "model YAML", children: tuple[Path, ...] = ()) -> Config:
    path, scale = find_model_yaml(name, what, beside=children[-1].parent if children else None)
    if path.resolve() in map(Path.resolve, children):
        raise UserError(f"{path} extends itself")
    config = read_yaml(path)
    if "extends" in config:
        parent = _read(str(config.pop("extends")), f"{path}: the YAML that it extends was", (*children, path))
        if "insert" in parent:  # first, so that this file numbers the rows as its parent's summary shows them
            _check_rows(parent, str(path))
            apply_insertions(parent, str(path))
        config = {**parent, **config}
    if "channels" in config:  # the later YOLOs' word for it
        config["ch"] = config.pop("channels")
    return {**config, "scale": scale} if scale else config


def _settle_head(config: Config) -> None:
    """Name the last row's module, in place."""
    row = config["head"][-1]
    row[2] = config.pop("detector", row[2])
    if "anchors" not in config:
        row[2] = WITHOUT_ANCHORS.get(row[2], row[2])
        row[3] = [arg for arg in row[3] if arg != "anchors"]


def _check_row(index: int, row: Any, where: str) -> None:
    where = f"{where}, row {index}"
    if not (isinstance(row, list) and len(row) == 4 and isinstance(row[2], str) and isinstance(row[3], list)):
        raise UserError(f"{where}: expected [from, repeats, module, [args]], not {row}")
    for source in row[0] if isinstance(row[0], list) and row[0] else [row[0]]:
        if not isinstance(source, int) or not (source == -1 or -index <= source < index):
            valid = f"-1 or a row from 0 to {index - 1}" if index else "-1"
            raise UserError(f"{where}: 'from' is {source}, but must be {valid}")
    if not _count(row[1]):
        raise UserError(f"{where}: repeats is {row[1]}, but must be a whole number above 0")


def _check_rows(config: Config, where: str) -> None:
    if not all(_ROWS[0](config.get(part)) for part in ("backbone", "head")):
        raise UserError(f"{where}: backbone and head must be lists of rows")
    rows = all_rows(config)
    limits.require_within(len(rows) + len(config.get("insert") or []), limits.MODEL_ROWS, f"{where}: rows")
    for index, row in enumerate(rows):
        _check_row(index, row, where)


def load_config(source: str | Path | Mapping[str, Any]) -> Config:
    """A model YAML (a file, a shipped name or a mapping), with `extends` and `scales` resolved and each key checked."""
    given = copy.deepcopy(dict(source)) if isinstance(source, Mapping) else _read(source)
    config = {key: value for key, value in given.items() if value is not None}
    where = describe(source)
    for key, value in config.items():
        if key == "kpt_shape":
            raise UserError(f"{where}: kpt_shape belongs to pose models, which asymyolo does not support")
        if key not in RULES:
            raise UserError(f"{where}: unknown key '{key}'; {nearest(key, [*RULES, 'extends'])}")
        if not RULES[key][0](value):
            raise UserError(f"{where}: {key} is {value!r}, but must be {RULES[key][1]}")
    if missing := [key for key in REQUIRED if key not in config]:
        raise UserError(f"{where}: missing {', '.join(missing)}")
    limits.require_within(config["nc"], limits.CLASSES, f"{where}: classes")
    limits.require_within(config.get("ch", 3), 1024, f"{where}: input channels")
    _check_rows(config, where)
    if "insert" in config:
        apply_insertions(config, where)
    apply_scale(config, where)
    if (
        "anchors" in config["head"][-1][3] and "anchors" not in given
    ):  # `anchors: null` says that there are none on purpose
        raise UserError(f"{where}: missing anchors, which its last row asks for")
    _settle_head(config)
    config.setdefault("depth_multiple", 1)
    config.setdefault("width_multiple", 1)
    return config


def keep_unscaled_width(config: Config) -> Config:
    """The config of weights from YOLOv5 or from release 0.1, whose parsers took a row for the head's output, and did
    not scale it, if its width happened to be anchors * (classes + 5)."""
    anchors = config.get("anchors")
    if not anchors:
        return config
    width = (anchors if isinstance(anchors, int) else len(anchors[0]) // 2) * (config["nc"] + 5)
    occurs = any(args[:1] == [width] for *_, args in all_rows(config))
    return {**config, "unscaled_width": width} if occurs else config


def describe(source: str | Path | Mapping[str, Any]) -> str:
    return "model YAML" if isinstance(source, Mapping) else str(source)
