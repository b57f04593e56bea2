"""The later YOLOs' one YAML for all sizes: its `scales`, of which the letter in a name picks one."""

import re
from pathlib import Path
from typing import Any

from asymyolo.models.yaml_rows import all_rows
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.files import find_file

_NAME = re.compile(r"(.*?yolov?\d+)([nsmlx])((?![a-tv-z]).*)")  # as in yolo11s.yaml, yolov5su.yaml, yolov8n-p2.yaml
DEEP_SCALES = ("m", "l", "x")  # at which every C3k2 holds C3k blocks


def find_model_yaml(name: str | Path, what: str = "model YAML", beside: Path | None = None) -> tuple[Path, str | None]:
    """The file, and the scale that the name asks for. yolo11s.yaml may stand for yolo11.yaml or for yolo11n.yaml."""
    parts = _NAME.fullmatch(Path(name).name)
    if not parts:
        return find_file(name, what, beside), None
    family, letter, rest = parts.groups()
    try:
        return find_file(name, what, beside), letter
    except UserError as missing:
        for other in (family + rest, f"{family}n{rest}"):
            try:
                path = find_file(Path(name).with_name(other), what, beside)
            except UserError:
                continue
            if _has_scales(path):
                return path, letter
        raise missing from None


def _has_scales(path: Path, depth: int = 0) -> bool:
    from asymyolo.utils.io.yaml_io import read_yaml

    content = read_yaml(path)
    if "scales" in content or "extends" not in content or depth > 10:
        return bool(content.get("scales"))
    return _has_scales(find_model_yaml(str(content["extends"]), beside=path.parent)[0], depth + 1)


def apply_scale(config: dict[str, Any], where: str) -> None:
    """Replace `scales` and `scale` by what they mean, in place. Multiples that the YAML states itself stay."""
    scales, letter = config.pop("scales", None), config.pop("scale", None)
    if not scales:
        return
    letter = letter or next(iter(scales))
    if letter not in scales:
        raise UserError(f"{where}: its scales are {', '.join(map(str, scales))}, and not {letter}")
    for key, value in zip(("depth_multiple", "width_multiple", "max_channels"), scales[letter]):
        config.setdefault(key, value)
    for *_, name, args in all_rows(config):
        if name == "C3k2" and letter in DEEP_SCALES:
            args[1:2] = [True]
