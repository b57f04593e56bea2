"""The head of YOLOv5u, YOLOv8, YOLO11 and YOLO26, and the papers' parts on it."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from asymyolo.models.coders import coder_named
from asymyolo.models.common import Conv, family_pools, pool_maps
from asymyolo.models.config import Config
from asymyolo.models.extra_blocks import DWConv
from asymyolo.models.head import Head, RecipeDefaults, predict
from asymyolo.models.layout import Layout
from asymyolo.models.registry import register
from asymyolo.models.yaml_rows import all_rows
from asymyolo.utils.errors import UserError
from asymyolo.utils.general import FAMILIES
from asymyolo.utils.loss import TaskAlignedLoss
from asymyolo.utils.maps import PredictionMap

TYPICAL_CELLS = 4  # a box's side, where one is wanted in an anchor's place
FIRST_DISTANCE = 2.0  # in cells, of a new head with no bins


class Tower(nn.Sequential):
    """Two stages that keep the map's size, and a 1x1 convolution that gives the predictions."""

    def __init__(self, c_in: int, hidden: int, outputs: int, depthwise: bool = False) -> None:
        stages = [
            nn.Sequential(DWConv(width, width, k=3), Conv(width, hidden)) if depthwise else Conv(width, hidden, k=3)
            for width in (c_in, hidden)
        ]
        super().__init__(*stages, nn.Conv2d(hidden, outputs, 1))

    def hidden(self, x: Tensor) -> Tensor:
        return self[1](self[0](x))

    def forward(self, x: Tensor) -> Tensor:
        return predict(self[2], self.hidden(x))


class DFL(nn.Module):
    """The value of each bin. The coder has its own; this is here because the later YOLOs' weights hold it."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(bins, 1, 1, bias=False).requires_grad_(False)
        self.conv.weight.copy_(torch.arange(bins).view_as(self.conv.weight))


@register("none")
class TowerDetect(Head):
    """One prediction a cell, with no anchor and no objectness, from a box tower (`cv2`) and a class tower (`cv3`).

    With `families`, each family has last layers of its own, and the wide and tall maps pass through AsymPool.
    """

    coder = "distances"
    loss_class = TaskAlignedLoss
    recipe_defaults = RecipeDefaults({"lr0": 0.002, "head_lr": 4, "fresh_lr": 2, "frozen_layers": 0})

    def __init__(self, config: Config, channels: Sequence[int], strides: Sequence[float]) -> None:
        super().__init__(config["nc"], strides)
        self.families, bins = tuple(config.get("families", ())), config.get("reg_max", 16)
        self.per_level, self.box_size = len(self.families) or 1, coder_named(self.coder, bins).size
        usual_widths = [max(16, channels[0] // 4, 4 * bins), max(channels[0], min(self.nc, 100))]
        self.widths: list[int] = config.get("tower_widths", usual_widths)
        from_yolo11 = any(name == "C3k2" for _, _, name, _ in all_rows(config))
        depthwise = config.get("class_tower", "depthwise" if from_yolo11 else "plain") == "depthwise"

        self.cv2 = nn.ModuleList(Tower(c_in, self.widths[0], self.per_level * self.box_size) for c_in in channels)
        self.cv3 = nn.ModuleList(Tower(c_in, self.widths[1], self.per_level * self.nc, depthwise) for c_in in channels)
        self.dfl = DFL(bins) if bins > 1 else nn.Identity()
        if config.get("end2end"):  # carried, so that YOLO26's weights load whole, but neither run nor trained
            self.one2one_cv2, self.one2one_cv3 = (copy.deepcopy(t).requires_grad_(False) for t in (self.cv2, self.cv3))
        self.pools = family_pools(self.families, config.get("pooling", "average"), self.nl, self.box_size + self.nc)
        rules = {key: config[key] for key in ("angle_loss", "box_loss") if key in config}
        self._layout = Layout(self._maps(strides), self.nc, self.coder, "aligned", objectness=False, bins=bins, **rules)
        self._start_last_layers(strides, bins)

    @classmethod
    def from_config(cls, config: Config, channels: Sequence[int], strides: Sequence[float]) -> Self:
        if idle := sorted(config.keys() & {"anchors", "scale_xy", "assigner", "ignore_iou"}):
            raise UserError(f"{idle[0]} is for a head with anchors")
        if config.get("angle_loss") and "keypoint" not in cls.coder:
            raise UserError("angle_loss needs keypoints: add 'detector: KRDetect'")
        return cls(config, channels, strides)

    def _maps(self, strides: Sequence[float]) -> tuple[PredictionMap, ...]:
        return tuple(
            PredictionMap(
                level,
                stride,
                anchor=(TYPICAL_CELLS * stride,) * 2,
                offset=getattr(self.pools[index], "offset", (0.0, 0.0)) if self.pools else (0.0, 0.0),
                family=FAMILIES.index(family),
            )
            for level, stride in enumerate(strides)
            for index, family in enumerate(self.families or FAMILIES[:1])
        )

    def last_layers(self, level: int) -> tuple[nn.Conv2d, nn.Conv2d]:
        """Of the box tower and of the class tower. Their outputs run family by family."""
        box, classes = (towers.get_submodule(f"{level}.2") for towers in (self.cv2, self.cv3))
        assert isinstance(box, nn.Conv2d) and isinstance(classes, nn.Conv2d)
        return box, classes

    @torch.no_grad()
    def _start_last_layers(self, strides: Sequence[float], bins: int) -> None:
        """Expect about 5 objects a level in a 640 px image, and any keypoint in the middle of its cell."""
        for level, stride in enumerate(strides):
            box, classes = self.last_layers(level)
            box.get_parameter("bias").fill_(FIRST_DISTANCE)
            classes.get_parameter("bias").fill_(math.log(5 / self.nc * (stride / 640) ** 2))
            for values in box.parameters():
                values.view(self.per_level, self.box_size, -1)[:, 4 * bins :] = 0

    @property
    def layout(self) -> Layout:
        return self._layout

    def output_layers(self) -> nn.Module:
        return nn.ModuleList(layer for level in range(self.nl) for layer in self.last_layers(level))

    def shape_settings(self) -> Config:
        return {"tower_widths": list(self.widths)}

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        maps = []
        for x, box_tower, class_tower in zip(features, self.cv2, self.cv3):
            boxes, classes = box_tower(x), class_tower(x)
            if self.per_level == 1:
                maps.append(torch.cat([boxes, classes], dim=1))
            else:
                by_family = zip(boxes.split(self.box_size, dim=1), classes.split(self.nc, dim=1))
                maps += [torch.cat(pair, dim=1) for pair in by_family]
        return pool_maps(self.pools, maps) if self.pools else maps


@register("none")
class KRTowerDetect(TowerDetect):
    """With two more values, which free the point that the distances start from: KR-AL-YOLO's keypoint."""

    coder = "keypoint distances"
