"""Finding weights, downloading the official ones by name, and what their run folder says of them."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from asymyolo.utils import limits
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.files import root, safe_name
from asymyolo.utils.io.output_folder import LEDGER
from asymyolo.utils.secrets import is_url, note_secrets, redact

SPLIT_RECORD = "split.csv"
RELEASES = {  # where the official weights are, by their names
    r"yolov5[nsmlx]6?\.pt": "https://github.com/ultralytics/yolov5/releases/download/v7.0",
    r"(yolov5[nsmlx]6?u|yolo(v8|11|26)[nsmlx])\.pt": "https://github.com/ultralytics/assets/releases/download/v8.4.0",
}


def _release_of(weights: str) -> str | None:
    return next((url for names, url in RELEASES.items() if re.fullmatch(names, Path(weights).name)), None)


def _local(path: Path) -> Path | None:
    return next(filter(os.path.exists, (path, root() / path)), None)


def locate(weights: str | Path) -> Path:
    """The local file for a path, a URL or an official name such as yolov5s.pt."""
    note_secrets(text := str(weights))
    path = Path(safe_name(Path(redact(text)).name)) if is_url(text) else Path(text).expanduser()
    if is_url(text):  # many runs end in best.pt, so the name alone must not stand for the download
        from asymyolo.utils.io.cache import digest

        path = path.with_stem(f"{path.stem}-{digest(text)[:8]}")
    elif not path.exists() and _release_of(f"{text}.pt"):
        path = Path(f"{text}.pt")
    if found := _local(path):
        limits.require_within(found.stat().st_size, limits.WEIGHTS_BYTES, f"{found}: bytes")
        return found
    if not is_url(text) and not (_release_of(str(path)) and path.parent.is_dir()):
        raise UserError(f"weights not found: {weights}")
    from asymyolo.utils.io.downloads import download

    release = os.environ.get("ASYMYOLO_WEIGHTS_URL") or _release_of(str(path))
    return download(text if is_url(text) else f"{release}/{path.name}", path, limits.WEIGHTS_BYTES)


def _run_folder(weights: Path) -> Path | None:
    folder = weights.absolute().parent
    in_run = folder.name == "weights" and re.fullmatch(r"(best|last|epoch\d+)([-_.].*)?", weights.name)
    return folder.parent if in_run else None


def run_options(weights: Path) -> dict[str, Any]:
    """The options of the run folder in which these weights lie: ours, YOLOv5's or ultralytics'."""
    from asymyolo.utils.io.yaml_io import read_yaml

    if folder := _run_folder(weights):
        for name in ("opt.yaml", "args.yaml"):
            with contextlib.suppress(UserError, OSError):
                return read_yaml(folder / name, as_text=True)
    return {}


def split_in_run_folder(weights: str | Path) -> Path | None:
    """The record of the validation split that was made for the run, if one was."""
    path = _local(Path(weights).expanduser()) if weights else None
    if path is None:
        return None
    parent = path.absolute().parent
    folder = parent.parent if parent.name == "weights" else parent
    is_a_run = _run_folder(path) or (folder / LEDGER).exists()  # weights may have been renamed, or moved up
    return folder / SPLIT_RECORD if is_a_run and (folder / SPLIT_RECORD).is_file() else None


def size_in_run_folder(weights: Path) -> int | None:
    """The size at which the run trained, for weights that do not hold it: YOLOv5's before v6.2, and its exports."""
    size = str(run_options(weights).get("imgsz"))
    return int(size) if size.isdecimal() else None


def data_in_run_folder(weights: Path) -> str | None:
    """The data on which the run trained, if it is still there."""
    data = run_options(weights).get("data")
    return data if isinstance(data, str) and os.path.exists(data) else None
