"""What every kind of head is to the parser, the loss, the optimiser and the warm start."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from asymyolo.models.config import Config
from asymyolo.models.layout import Layout
from asymyolo.utils.loss import DetectionLoss


class RecipeDefaults(NamedTuple):
    """A head's contribution to the default recipes."""

    fine_tuning: Mapping[str, float]  # hyperparameters that replace those of hyp.finetune.yaml
    long_fine_tuning: str | None = None  # the hyp file towards which a long fine-tune on a small dataset moves
    max_lr_gain: float = 1  # the factor by which a fine-tune with many steps raises the learning rate below the head
    min_class_gain: float = 0  # the minimum gain of the class loss, after scaling by classes / 80


class Head(nn.Module, ABC):
    """A model's last row. It takes one feature map a level, and gives blocks that its `layout` explains."""

    loss_class: ClassVar[type[DetectionLoss]]  # the assigner and the loss terms
    recipe_defaults: ClassVar[RecipeDefaults]

    def __init__(self, nc: int, strides: Sequence[float]) -> None:
        super().__init__()
        self.nc, self.nl = nc, len(strides)
        self.stride = torch.tensor(strides, dtype=torch.float32, device="cpu")
        self.families: tuple[str, ...] = ()  # the shape of each map of a level, if the maps have shapes

    @classmethod
    @abstractmethod
    def from_config(cls, config: Config, channels: Sequence[int], strides: Sequence[float]) -> Self:
        """The head that a model YAML describes, on inputs of these widths and strides."""

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def output_layers(self) -> nn.Module:
        """The layers that give the predictions. They change most with the data, so a recipe may train them faster."""

    @abstractmethod
    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Blocks (B, A * V, H, W): one a level, or one a map when the maps differ in size."""

    def shape_settings(self) -> Config:
        """The keys of a model YAML under which a head of this kind takes all of this one's weights."""
        return {}

    def anchor_sizes(self) -> np.ndarray | None:
        """(levels, anchors, 2) in pixels; None for a head that has no anchors to fit."""
        return None

    def set_anchors(self, pixels: np.ndarray) -> None:
        raise TypeError(f"{type(self).__name__} has no anchors")


def predict(layer: nn.Module, features: Tensor) -> Tensor:
    """Apply an output layer outside mixed precision, whose eight bits of mantissa are too few for a box edge."""
    with torch.autocast(features.device.type, enabled=False):
        return layer(features.type_as(layer.get_parameter("weight")))  # a trace keeps type_as, but fixes `to`
