"""What a runner knows of its model, and how exports carry it."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from asymyolo.models.layout import ALIGNED_NMS_IOU, Layout
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.yaml_io import read_yaml

if TYPE_CHECKING:
    from asymyolo.models.yolo import Model

MAX_FINGERPRINT_CHARACTERS = 920_000  # those of 10,000 images; some formats keep their metadata in a YAML file
Kind = Literal[
    "raw",  # the head's blocks
    "deferred",  # its inputs: see deferred_head.py
    "decoded",  # YOLOv5's (B, N, 5 + nc)
    "nms",  # detections (B, max_det, 6), and in our exports their counts
    "columns",  # ultralytics' (B, 4 + nc, N)
    "end2end",  # its (B, 300, 6), which needs a threshold but no NMS
]


def _literal(value: Any) -> Any:
    """ONNX holds all metadata as text."""
    return ast.literal_eval(value) if isinstance(value, str) else value


@dataclass
class ModelInfo:
    """YOLOv5's exports say only their stride and their names."""

    names: dict[int, str]
    stride: int
    layout: Layout | None = None
    kind: Kind = "decoded"
    imgsz: int | None = None  # the size to run it at: the one that it was trained at, or exported for
    tile: int | None = None  # the side of the windows that it was trained on
    thresholds: list[float] | None = None  # the best confidence for each class
    max_det: int | None = None  # of the NMS that it holds
    may_be_end2end: bool = False  # an ultralytics export from before its metadata said so
    training_images: str | None = None  # their encoded fingerprints

    @classmethod
    def of(cls, model: "Model", kind: Kind) -> "ModelInfo":
        info = cls(model.names, model.layout.stride, model.layout, kind, model.imgsz, model.tile, model.thresholds)
        if len(model.training_images or "") <= MAX_FINGERPRINT_CHARACTERS:
            info.training_images = model.training_images
        return info

    @property
    def nms_iou(self) -> float | None:
        """The overlap above which NMS should drop a box, if the model has a view on it."""
        if self.layout:
            return self.layout.nms_iou
        return {"columns": ALIGNED_NMS_IOU, "end2end": 1.0}.get(self.kind)

    def to_metadata(self) -> dict[str, Any]:
        layout = self.layout.to_data() if self.layout else None
        ours = {
            "kind": self.kind,
            "imgsz": self.imgsz,
            "tile": self.tile,
            "thresholds": self.thresholds,
            "layout": layout,
            "training_images": self.training_images,
        }
        return {"stride": self.stride, "names": self.names, "asymyolo": json.dumps(ours)}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> "ModelInfo":
        names = _literal(metadata.get("names", {}))
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        info = cls({int(index): str(name) for index, name in pairs}, int(metadata.get("stride", 32)))
        if "asymyolo" in metadata:
            ours = json.loads(metadata["asymyolo"])
            info.layout = Layout.from_data(ours["layout"]) if ours.get("layout") else None
            info.kind, info.imgsz, info.tile = ours["kind"], ours.get("imgsz"), ours.get("tile")
            info.thresholds = ours.get("thresholds")
            info.training_images = ours.get("training_images")
        elif "task" in metadata:  # from ultralytics
            if metadata["task"] != "detect":
                raise UserError(f"this export's task is {metadata['task']}; only detection is supported")
            has_nms, end2end = _literal(metadata.get("args", {})).get("nms"), _literal(metadata.get("end2end"))
            info.kind = "end2end" if end2end else "nms" if has_nms else "columns"
            info.may_be_end2end = info.kind == "columns" and "end2end" not in metadata
            info.imgsz = max(_literal(metadata.get("imgsz", [0]))) or None
        return info


def metadata_beside(graph: Path) -> dict[str, Any]:
    """For a format that is a folder: the YAML that we or YOLOv5 put in it, or else ultralytics'."""
    path = next(filter(Path.exists, [graph.with_suffix(".yaml"), graph.with_name("metadata.yaml")]), None)
    return read_yaml(path) if path else {}
