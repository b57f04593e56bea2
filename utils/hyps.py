"""Hyperparameters, and their files: partial ones are merged with the defaults, and every value is checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from asymyolo.utils.errors import UserError, nearest
from asymyolo.utils.io.files import SHIPPED, find_file
from asymyolo.utils.io.yaml_io import read_yaml

OPTIMIZERS = ("SGD", "Adam", "AdamW")
RENAMED = {"giou": "box"}
HYPS = SHIPPED / "data" / "hyps"
_FRACTIONS = {
    *("momentum", "warmup_momentum", "beta2", "flipud", "fliplr", "mosaic", "mixup", "copy_paste", "close_mosaic"),
    *("label_smoothing", "hsv_h", "hsv_s", "hsv_v", "translate", "scale", "relative_lr", "ema_share", "balance"),
}


@dataclass(frozen=True)
class Hyp:
    """hyp.scratch-low.yaml explains each of these, and holds its default."""

    lr0: float
    lrf: float
    momentum: float
    weight_decay: float
    warmup_epochs: float
    warmup_momentum: float
    warmup_bias_lr: float

    box: float
    cls: float
    cls_pw: float
    obj: float
    obj_pw: float
    iou_t: float
    anchor_t: float
    fl_gamma: float
    label_smoothing: float
    anchors: float

    hsv_h: float
    hsv_s: float
    hsv_v: float
    degrees: float
    translate: float
    scale: float
    shear: float
    perspective: float
    flipud: float
    fliplr: float
    mosaic: float
    mixup: float
    copy_paste: float

    optimizer: str
    beta2: float
    head_lr: float
    fresh_lr: float
    backbone_lr: float
    relative_lr: float
    nominal_batch: float
    warmup_steps: float
    smooth_schedule: float
    ema_steps: float
    ema_share: float
    frozen_layers: float
    close_mosaic: float
    stretch_anchors: float
    detail: float
    balance: float
    angle: float
    dfl: float

    def updated(self, values: Mapping[str, Any]) -> "Hyp":
        """With those of `values` that are hyperparameters in place of its own, unchecked."""
        return replace(self, **{key: value for key, value in values.items() if key in vars(self)})


def _checked(key: str, value: Any, source: object) -> Any:
    if key == "optimizer":
        if value not in OPTIMIZERS:
            raise UserError(f"{source}: unknown optimizer '{value}'; {nearest(value, OPTIMIZERS)}")
        return value
    try:
        number = float(value)  # YAML 1.1 reads 1e-3 as text
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf or (key in _FRACTIONS and number > 1):
        bounds = "from 0 to 1" if key in _FRACTIONS else "of 0 or more"
        raise UserError(f"{source}: {key} is '{value}', but must be a number {bounds}, written with a point")
    return number


def load_hyp(source: str | Path | Mapping[str, Any] | None = None) -> Hyp:
    """The defaults (hyp.scratch-low.yaml), with the values of a file or mapping in their place."""
    hyp = read_yaml(HYPS / "hyp.scratch-low.yaml")
    if source is not None:
        given = source if isinstance(source, Mapping) else read_yaml(find_file(source, "hyp YAML"))
        where = "hyp" if isinstance(source, Mapping) else source
        if {"task", "mode"} <= given.keys():
            raise UserError(
                f"{where}: an ultralytics args.yaml is not supported as a hyp file; copy the hyperparameters that you "
                "changed, such as lr0, into a file of their own"
            )
        for key, value in given.items():
            if key not in hyp:
                hint = f"YOLOv5 has since renamed it '{RENAMED[key]}'" if key in RENAMED else nearest(key, hyp)
                raise UserError(f"{where}: unknown key '{key}'; {hint}")
            hyp[key] = _checked(key, value, where)
    return Hyp(**hyp)
