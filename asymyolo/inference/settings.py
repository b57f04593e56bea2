"""What a user can choose about inference, from flags or from the API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from asymyolo.flags import AUTO, InferenceOptions
from asymyolo.inference.class_choices import class_confidences, class_numbers
from asymyolo.models.layout import ALIGNED_NMS_IOU
from asymyolo.models.runtime.ensemble import Ensemble
from asymyolo.utils.general import NMS


@dataclass(frozen=True)
class Settings:
    """None leaves a value to the model, and if the model has none, to the job."""

    size: Sequence[int] | None = None  # a side, or a height and a width
    conf: Any = None  # as `class_confidences` takes it
    iou: float | None = None
    max_det: int | None = None
    classes: Any = None  # by name or number
    agnostic: bool | None = None
    multi_label: bool | None = None
    nms_mode: str = "auto"
    augment: bool = False
    tile: int | None = None  # a side in image pixels; AUTO for the input's, and 0 for no tiles

    @classmethod
    def from_options(cls, options: InferenceOptions) -> Self:
        size = options.chosen("imgsz")
        return cls(
            size=[size] if isinstance(size, int) else size,
            conf=options.chosen("conf_thres"),
            iou=options.chosen("iou_thres"),
            max_det=options.chosen("max_det"),
            classes=options.chosen("classes"),
            agnostic=options.chosen("agnostic_nms"),
            nms_mode=options.nms_mode,
            augment=options.augment,
            tile=options.tile,
        )

    def tile_for(self, models: Ensemble) -> int | None:
        """A model that was trained on windows looks at tiles of their size."""
        own = next(filter(None, (runner.info.tile for runner in models.runners)), None)
        return own if self.tile is None or (self.tile == AUTO and own) else self.tile or None

    def is_finished_by(self, models: Ensemble) -> bool:
        """Whether the one model's output has been through NMS already, and nothing is merged with it."""
        return [runner.info.kind for runner in models.runners] == ["nms"] and not (
            self.augment or self.tile_for(models)
        )

    def nms(self, models: Ensemble, usual: NMS, names: Mapping[int, str]) -> NMS:
        """`usual` is the job's NMS, and `names` are those by which the user knows the classes."""
        if self.is_finished_by(models):  # its boxes pass as they are, unless the user asks for fewer
            usual = replace(usual, conf=0, iou=1)
        elif own := models.runners[0].info.nms_iou:
            merges = len(models.runners) > 1 or self.augment or self.tile_for(models)
            usual = replace(usual, iou=min(own, ALIGNED_NMS_IOU) if merges else own)
        if self.conf is not None:
            usual = usual.with_conf(class_confidences(self.conf, names, models.thresholds, usual.conf))
        if self.classes is not None:
            usual = replace(usual, classes=class_numbers(self.classes, names))
        plain = ("iou", "max_det", "agnostic", "multi_label")
        chosen = {name: value for name in plain if (value := getattr(self, name)) is not None}
        return replace(usual, four_pass=self.nms_mode == "auto", **chosen)
