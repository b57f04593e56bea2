"""From a model YAML to a network. Run this file to see one: python models/yolo.py --cfg yolov5n-asym9.yaml"""

import os
import sys

if __name__ == "__main__":
    sys.path[0] = os.path.dirname(sys.path[0])
    from asymyolo.cli import main

    main(["summary", *sys.argv[1:]])
    sys.exit()

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from asymyolo.models import attention, extra_blocks, later_blocks, tower_head  # noqa: F401  (they register their blocks)
from asymyolo.models.activations import activation, default_activation
from asymyolo.models.common import BN_EPS, BN_MOMENTUM, Conv, FusionNode
from asymyolo.models.config import Config, describe, load_config
from asymyolo.models.head import Head
from asymyolo.models.layout import Layout
from asymyolo.models.registry import BLOCKS
from asymyolo.models.yaml_rows import all_rows
from asymyolo.utils import limits
from asymyolo.utils.errors import UserError, first_line, nearest
from asymyolo.utils.general import round_up

PROBE_SIDE = 256  # rows are tried on an input of this size, which gives their channels and strides
UNSUPPORTED_MODULES = {  # of ultralytics and YOLOv5
    **dict.fromkeys(("Segment", "Segment26", "Proto"), "segmentation models"),
    **dict.fromkeys(("Pose", "Pose26"), "pose models"),
    **dict.fromkeys(("OBB", "OBB26"), "models of rotated boxes"),
    "Classify": "classification models",
    "A2C2f": "YOLO12",
    **dict.fromkeys(("SCDown", "PSA", "C2fCIB", "v10Detect"), "YOLOv10"),
    **dict.fromkeys(("RepNCSPELAN4", "ELAN1", "ADown", "AConv", "SPPELAN", "CBLinear", "CBFuse"), "YOLOv9"),
    **dict.fromkeys(("HGStem", "HGBlock", "ResNetLayer", "AIFI", "RepC3", "RTDETRDecoder"), "RT-DETR"),
    **dict.fromkeys(("C2fAttn", "WorldDetect", "YOLOEDetect", "YOLOESegment"), "open-vocabulary models"),
}


class Row(NamedTuple):
    sources: int | list[int]  # absolute; -1 is the image
    repeats: int
    name: str
    args: list[Any]

    @property
    def inputs(self) -> list[int]:
        return _as_list(self.sources)


def _inputs(sources: int | list[int], outputs: Mapping[int, Any]) -> Any:
    return [outputs[source] for source in sources] if isinstance(sources, list) else outputs[sources]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _resolve_rows(config: Config) -> list[Row]:
    words = {"None": None, "True": True, "False": False, "nc": config["nc"], "anchors": config.get("anchors")}
    rows = []
    for index, (origin, repeats, name, args) in enumerate(all_rows(config)):
        sources = [source if source >= 0 else index + source for source in _as_list(origin)]
        rows.append(
            Row(
                sources if isinstance(origin, list) else sources[0],
                max(round(repeats * config["depth_multiple"]), 1) if repeats > 1 else 1,
                name,
                [words.get(arg, arg) if isinstance(arg, str) else arg for arg in args],
            )
        )
    return rows


def get_head_class(config: Config) -> type[Head]:
    """Return the class of the last layer of `config`, without building the model."""
    index, name = len(all_rows(config)) - 1, all_rows(config)[-1][2]
    try:
        return _get_layer_class(name, is_last=True)
    except UserError as error:
        raise UserError(f"row {index} ({name}): {error}") from error


def _get_layer_class(name: str, is_last: bool) -> Any:
    if name not in BLOCKS:
        if name in UNSUPPORTED_MODULES:
            raise UserError(f"'{name}' belongs to {UNSUPPORTED_MODULES[name]}, which asymyolo does not support")
        raise UserError(f"unknown module '{name}'; {nearest(name, BLOCKS)}. For your own, give --import FILE")
    if issubclass(BLOCKS[name].build, Head) != is_last:
        raise UserError("the last row, and no other, must be a head such as Detect")
    return BLOCKS[name].build


class _Builder:
    """Builds the rows in turn and runs each on a probe, so that no block has to declare its output shape."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.parameters = 0

    def build(self, index: int, row: Row, probe: Any, last: bool) -> tuple[nn.Module, Any]:
        layer_class = _get_layer_class(row.name, last)
        limits.require_within(row.repeats, limits.MODEL_REPEATS, "repeats")
        key = "backbone_activation" if index < len(self.config["backbone"]) else "activation"
        with default_activation(self.config.get(key) or self.config.get("activation", "nn.SiLU()")):
            if last:
                return self._allocate(lambda: self._head(layer_class, _as_list(probe))), None
            layers = []
            for _ in range(1 if BLOCKS[row.name].repeats else row.repeats):
                layers.append(self._allocate(lambda: self._block(row, probe)))  # noqa: B023  (called at once)
                probe = self._try(layers[-1], probe)
        return (layers[0] if len(layers) == 1 else nn.Sequential(*layers)), probe

    def _allocate(self, make: Callable[[], nn.Module]) -> nn.Module:
        with torch.device("meta"):  # count first, so that a huge model is refused before it takes the memory
            self.parameters += sum(p.numel() for p in make().parameters())
        limits.require_within(self.parameters, limits.MODEL_PARAMETERS, "parameters")
        return make()

    def _try(self, layer: nn.Module, probe: Any) -> Any:
        growth = getattr(layer, "scale_factor", None) if isinstance(layer, nn.Upsample) else None
        values = sum(x.numel() for x in _as_list(probe)) * (growth**2 if isinstance(growth, float) else 1)
        limits.require_within(values, limits.MODEL_FEATURES, f"feature values at {PROBE_SIDE} px")
        with torch.no_grad():
            output = layer.eval()(probe)
        layer.train()
        return output

    def _block(self, row: Row, probe: Any) -> nn.Module:
        block, args = BLOCKS[row.name], list(row.args)
        leading = []
        if block.channels != "none":
            leading.append([x.shape[1] for x in probe] if isinstance(probe, list) else probe.shape[1])
        if block.channels == "in_out":
            if not args or not isinstance(args[0], int) or args[0] < 1:
                raise UserError("the first arg must be the number of output channels")
            width = args.pop(0)
            if width != self.config.get("unscaled_width"):
                width = min(width, self.config.get("max_channels", width))
                width = round_up(width * self.config["width_multiple"], self.config.get("channel_multiple", 8))
            cells = max(x[0, 0].numel() for x in _as_list(probe))
            limits.require_within(width * cells, limits.MODEL_FEATURES, f"feature values at {PROBE_SIDE} px")
            leading.append(width)
        module: nn.Module = block.build(*leading, *([row.repeats] if block.repeats else []), *args)
        return module

    def _head(self, kind: type[Head], probes: list[Tensor]) -> Head:
        return kind.from_config(self.config, [x.shape[1] for x in probes], [PROBE_SIDE / x.shape[2] for x in probes])


class Model(nn.Module):
    """A detector built from a model YAML. `ch`, `nc` and `anchors` replace the YAML's values."""

    def __init__(
        self,
        cfg: str | Path | Mapping[str, Any] = "yolov5s.yaml",
        ch: int | None = None,
        nc: int | None = None,
        anchors: Any = None,
    ) -> None:
        super().__init__()
        changes = {"ch": ch, "nc": nc, "anchors": round(anchors) if isinstance(anchors, float) else anchors}
        config = load_config(cfg)
        changes = {key: value for key, value in changes.items() if value and (key != "anchors" or key in config)}
        self.yaml = load_config({**config, **changes})
        self.nc: int = self.yaml["nc"]
        self.names = {index: str(index) for index in range(self.nc)}
        self.imgsz: int | None = None  # the size that it was trained at, if known
        self.tile: int | None = None  # the side of the windows that it was trained on, in its images' pixels
        self.thresholds: list[float] | None = None  # the best confidence for each class, once it has been validated
        self.training_images: str | None = None  # the encoded fingerprints of all that it has been trained on
        self.rows = _resolve_rows(self.yaml)
        self._last_use = {source: index for index, row in enumerate(self.rows) for source in _as_list(row.sources)}
        self.model = nn.Sequential()

        builder = _Builder(self.yaml)
        probes = {-1: torch.zeros(1, self.channels, PROBE_SIDE, PROBE_SIDE)}
        self.shapes = {-1: tuple(probes[-1].shape[1:])}  # of each row's output at that size, if it is one tensor
        for index, row in enumerate(self.rows):
            probe = self._take(index, probes)
            try:
                layer, probes[index] = builder.build(index, row, probe, last=index == len(self.rows) - 1)
            except (UserError, RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
                shapes = [tuple(x.shape[1:]) for x in _as_list(probe) if isinstance(x, Tensor)]
                context = "" if isinstance(error, UserError) else f" (its input at {PROBE_SIDE} px: {shapes})"
                raise UserError(f"{describe(cfg)}, row {index} ({row.name}): {first_line(error)}{context}") from error
            self.model.append(layer)
            if isinstance(probes[index], Tensor):
                self.shapes[index] = tuple(probes[index].shape[1:])
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps, module.momentum = BN_EPS, BN_MOMENTUM
        for path, settings in self.yaml.get("overrides", {}).items():
            self._override(str(path), settings)

    def add_overrides(self, overrides: Mapping[str, Mapping[str, Any]]) -> None:
        """Apply them, and keep them in `yaml`, but for any module that has some already."""
        for path, settings in overrides.items():
            if path not in self.yaml.setdefault("overrides", {}):
                self._override(path, settings)
                self.yaml["overrides"][path] = dict(settings)

    def _override(self, path: str, settings: Mapping[str, Any]) -> None:
        module = dict(self.model.named_modules()).get(path)
        for name, value in settings.items():
            if module is None or not (name == "activation" or hasattr(module, name)):
                raise UserError(f"overrides: the model has no module {path} that takes {name}")
            if name == "activation":
                self.model.set_submodule(path, activation(value))
            else:
                setattr(module, name, value)

    def load_weights(self, state: Mapping[str, Tensor]) -> None:
        try:
            self.load_state_dict(state)
        except RuntimeError as error:
            detail = str(error).splitlines()[1].strip()[:200]
            raise UserError(f"the weights do not fit their own model YAML; was a block changed? {detail}") from error

    @property
    def head(self) -> Head:
        head = self.model[-1]
        assert isinstance(head, Head)
        return head

    @property
    def layout(self) -> Layout:
        return self.head.layout

    @property
    def channels(self) -> int:
        """Of the input."""
        return self.yaml.get("ch", 3)

    @property
    def stride(self) -> Tensor:
        return self.head.stride

    def _take(self, index: int, outputs: dict[int, Any]) -> Any:
        """A row's input. Outputs that no later row reads are let go."""
        taken = _inputs(self.rows[index].sources, outputs)
        for source in [source for source in outputs if self._last_use.get(source, -1) <= index]:
            del outputs[source]
        return taken

    def features(self, images: Tensor) -> list[Tensor]:
        """The head's inputs, one a level."""
        outputs = {-1: images}
        for index, layer in enumerate(list(self.model)[:-1]):
            outputs[index] = layer(self._take(index, outputs))
        return _as_list(self._take(len(self.rows) - 1, outputs))

    def row_outputs(self, images: Tensor, wanted: Collection[int]) -> dict[int, Any]:
        """What these rows give. The rows after the last of them are not run."""
        outputs, kept = {-1: images}, {-1: images}
        for index in range(max(wanted) + 1):
            outputs[index] = self.model[index](self._take(index, outputs))
            if index in wanted:
                kept[index] = outputs[index]
        return kept

    def blocks(self, images: Tensor) -> list[Tensor]:
        """The head's undecoded output, which `layout` explains."""
        return self.head(self.features(images))

    def decode(self, grids: Sequence[Tensor]) -> Tensor:
        """Return (B, N, 5 + nc), with each row's shape family as its attribute `families`."""
        decoded = self.layout.decode(grids)
        vars(decoded)["families"] = self.layout.table(grids).family
        return decoded

    def forward(self, images: Tensor, augment: bool = False, profile: bool = False, visualize: bool = False) -> Any:
        """As in YOLOv5: the list of (B, A, H, W, V) grids in training, and (decoded, grids) in evaluation."""
        if profile or visualize:
            raise ValueError("profile and visualize are not supported; use: python models/yolo.py --profile")
        if augment:
            from asymyolo.models.runtime.ensemble import Ensemble
            from asymyolo.models.runtime.torch_runner import ModuleRunner

            return Ensemble([ModuleRunner(self)]).decoded(images, augment=True), None
        grids = self.layout.grids(self.blocks(images))
        return grids if self.training else (self.decode(grids), grids)

    def fuse(self) -> "Model":
        """Fold every batch norm into its convolution. The model is then for inference only."""
        for module in list(self.eval().modules()):
            if isinstance(module, Conv | FusionNode):
                module.fold()
        return self


DetectionModel = Model
