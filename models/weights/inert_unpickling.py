"""Unpickling a weights file without running anything that it names.

The checkpoints of YOLOv5 and of ultralytics pickle live modules. torch's restricted unpickler does the reading: each
class or function on the allow-list is given to it as an inert stand-in that only keeps its state, and any other name
is refused beforehand.
"""

import io
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from asymyolo.utils import limits
from asymyolo.utils.errors import UserError, first_line

ALLOWED = re.compile(
    r"(\w+\.)*(models\.\w+|utils\.activations)\.[A-Z]\w*"  # YOLOv5, also when it was installed as a package
    r"|ultralytics(\.\w+)*\.([A-Z]|v\d)\w*"  # its modules, and the loss and settings that a run's model holds
    r"|torch\.nn\.modules\.\w+\.[A-Z]\w*"
    r"|builtins\.getattr"  # a fused layer holds one of its own methods
    r"|dill\._dill\.(_load_type|_create_array)"  # with dill installed, ultralytics pickles sets and arrays so
    r"|argparse\.Namespace|types\.SimpleNamespace"
    r"|pathlib(\._local)?\.(Pure)?(Posix|Windows)?Path"
    r"|numpy\.(_?core\.multiarray\.(_reconstruct|scalar)|ndarray|dtype)"
)
OTHER_TASKS = {  # by a class that only such a model has
    **dict.fromkeys(("Segment", "SegmentationModel"), "a segmentation model"),
    "ClassificationModel": "a classification model",
    "PoseModel": "a pose model",
    "OBBModel": "a model of oriented boxes",
    **dict.fromkeys(("WorldModel", "YOLOEModel", "YOLOESegModel"), "an open-vocabulary model"),
    "RTDETRDecoder": "an RT-DETR model",
}
NOT_ARCHIVES = {  # by how the file starts
    b"version https://git-lfs": "is a Git LFS pointer, not the weights; fetch them with: git lfs pull",
    b"\x80\x02\x8a\x0a": "is in the format of torch before 1.6, which cannot be read safely; "
    "if you trust it, load it and save it again with a newer torch",
    b"<": "is a web page, not the weights; download them again from their direct link",
    b"PK": "is truncated or damaged",
}


class StandIn:
    """Takes the place of a pickled object. Its class has that object's name, and `state` has its attributes."""

    state: Any = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _load_type_stub(name: str) -> type[StandIn]:
    return StandIn


def _stand_ins(names: list[str], path: Path) -> list[Any]:
    classes = [name.rpartition(".")[2] for name in names]
    if task := next((OTHER_TASKS[name] for name in classes if name in OTHER_TASKS), None):
        raise UserError(f"{path} is {task}; only YOLO's plain detectors are supported")
    if refused := sorted(name for name in names if not ALLOWED.fullmatch(name)):
        raise UserError(f"{path} refers to {refused[0]}, which no YOLO checkpoint needs; it was not loaded")
    stubs = {name: type(short, (StandIn,), {}) for short, name in zip(classes, names)}
    # The result of dill's _load_type is called in turn, so it must be an allowed class too.
    return [StandIn, *((_load_type_stub if name.endswith("._load_type") else stubs[name], name) for name in names)]


def _check_archive(content: bytes, path: Path) -> None:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            unpacked = sum(entry.file_size for entry in archive.infolist())
            most = min(limits.WEIGHTS_BYTES, len(content) * limits.ARCHIVE_RATIO)
            limits.require_within(unpacked, most, f"{path}: unpacked bytes")
            if archive.testzip():
                raise zipfile.BadZipFile
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise UserError(f"{path} is a TorchScript export, not a checkpoint; end its name in .torchscript")
    except zipfile.BadZipFile as error:
        start = content[:100].lstrip()
        causes = [cause for sign, cause in NOT_ARCHIVES.items() if start.startswith(sign)]
        cause = causes[0] if causes else "is not a PyTorch checkpoint" if content else "is empty"
        raise UserError(f"{path} {cause}") from error


def unpickle(content: bytes, path: Path) -> Any:
    """`content` is what was read from `path`."""
    _check_archive(content, path)
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))
        with torch.serialization.safe_globals(_stand_ins(names, path)):
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError) as error:
        raise UserError(f"{path} is not a checkpoint that can be read safely ({first_line(error)[:80]})") from error
