"""The checkpoint format: tensors and plain data, with a version. docs/formats.md describes it."""

import io
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asymyolo.models.config import Config, keep_unscaled_width
from asymyolo.models.weights.inert_unpickling import unpickle
from asymyolo.models.weights.upstream_checkpoint import upstream_model
from asymyolo.models.yolo import Model
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.atomic import write_atomically

FORMAT, VERSION = "asymyolo", 4


def copy_state_to_host(model: Model) -> dict[str, Tensor]:
    """Return a contiguous copy of the `state_dict`. Tensors on a GPU are joined, since each download synchronizes."""
    state = model.state_dict()
    copies: dict[str, Tensor] = {}
    for dtype in {tensor.dtype for tensor in state.values() if tensor.is_cuda}:
        tensors = {key: tensor for key, tensor in state.items() if tensor.is_cuda and tensor.dtype == dtype}
        joined = torch.cat([tensor.flatten() for tensor in tensors.values()]).cpu()
        parts = joined.split([tensor.numel() for tensor in tensors.values()])
        copies |= {key: part.view(tensors[key].shape) for key, part in zip(tensors, parts)}
    return {
        key: copies[key] if key in copies else tensor.to("cpu", copy=True).contiguous() for key, tensor in state.items()
    }


@dataclass
class Checkpoint:
    config: Config
    names: list[str]
    state: dict[str, Tensor]
    training: dict[str, Any] | None = None  # what --resume needs; dropped when a run ends
    imgsz: int | None = None  # the size that it was trained at
    tile: int | None = None  # the side of the windows that it was trained on
    thresholds: list[float] | None = None  # the confidence at which each class had its best F1 in validation
    training_images: str | None = None  # their encoded fingerprints

    @classmethod
    def of(cls, model: Model, training: dict[str, Any] | None = None) -> "Checkpoint":
        state = copy_state_to_host(model)
        metadata = (model.imgsz, model.tile, model.thresholds, model.training_images)
        return cls(model.yaml, list(model.names.values()), state, training, *metadata)

    def model(self) -> Model:
        model = Model(self.config)
        model.names, model.imgsz, model.tile = dict(enumerate(self.names)), self.imgsz, self.tile
        model.thresholds = self.thresholds
        model.training_images = self.training_images
        model.load_weights(self.state)
        return model

    def to_bytes(self) -> memoryview:
        content = io.BytesIO()
        torch.save({"format": FORMAT, "version": VERSION, **vars(self)}, content)
        return content.getbuffer()

    def save(self, path: Path) -> None:
        """Replace `path` in one step, so that a crash or a full disk leaves the old file whole."""
        write_atomically(path, self.to_bytes())


def _upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """The content of any earlier version, as that of this one."""
    if content["version"] < 2:
        content = {"imgsz": None, "tile": None, **content, "config": keep_unscaled_width(content["config"])}
    return {"thresholds": None, "training_images": None, **content}


def parse_weights(content: bytes, path: Path) -> Checkpoint | Model:
    """Our checkpoint, or the model in one from YOLOv5 or ultralytics. `content` is what was read from `path`."""
    data = unpickle(content, path)
    try:
        if data.get("format") != FORMAT:
            return upstream_model(data, path)
        if data["version"] > VERSION:
            raise UserError(f"{path} has format version {data['version']}; upgrade asymyolo to open it")
        data = _upgraded(data)
        return Checkpoint(**{field.name: data[field.name] for field in fields(Checkpoint)})
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} holds neither an asymyolo nor a YOLO detection model") from error


def read_checkpoint(path: Path) -> Checkpoint:
    found = parse_weights(Path(path).read_bytes(), path)
    return found if isinstance(found, Checkpoint) else Checkpoint.of(found)
