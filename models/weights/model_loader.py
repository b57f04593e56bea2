"""From weights of any supported kind to a torch model."""

from pathlib import Path

from asymyolo.models.config import Config, describe
from asymyolo.models.runtime.formats import format_of
from asymyolo.models.weights.checkpoint_format import Checkpoint, parse_weights
from asymyolo.models.weights.darknet_format import read_darknet
from asymyolo.models.weights.file_lookup import locate, size_in_run_folder
from asymyolo.models.weights.warm_start import config_for, warm_start
from asymyolo.models.yolo import Model
from asymyolo.utils.errors import UserError


def load_model(weights: str | Path, cfg: str | Path | None = None) -> Model:
    """The model in a checkpoint or Darknet file, in evaluation mode. With `cfg`, that model started from it."""
    path = locate(weights)
    if format_of(path):
        raise UserError(f"{path} is not a checkpoint; this needs a .pt or .weights file")
    model = model_from_bytes(path.read_bytes(), path, cfg)
    model.imgsz = model.imgsz or size_in_run_folder(path)
    return model


def model_from_bytes(content: bytes, path: Path, cfg: str | Path | Config | None) -> Model:
    """As `load_model`, from what was read from `path`."""
    found = read_darknet(content, path) if path.suffix == ".weights" else parse_weights(content, path)
    model = found.model() if isinstance(found, Checkpoint) else found
    if not cfg:
        return model.eval()
    variant = Model(config_for(model, cfg), nc=model.nc)
    variant.names, variant.imgsz, variant.tile = model.names, model.imgsz, model.tile
    if missing := warm_start(model, variant).fresh:
        raise UserError(
            f"{path} has no weights for {missing[0]} and {len(missing) - 1} more of {describe(cfg)}: train it first"
        )
    return variant.eval()
