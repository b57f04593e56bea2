"""Darknet's .weights files for YOLOv4: a short header, then each convolution's floats in the cfg's order."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

from asymyolo.models.common import BN_EPS, Conv
from asymyolo.models.yolo import Model
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.files import find_file
from asymyolo.utils.io.yaml_io import read_yaml

DARKNET_EPS = 1e-5


def _convolutions(model: Model) -> Iterator[nn.Module]:
    """In Darknet's order, where each level's output convolution follows the row that it reads."""
    sources = model.rows[-1].sources
    outputs = dict(zip(sources if isinstance(sources, list) else [sources], model.head.output_layers().children()))
    for index, layer in enumerate(list(model.model)[:-1]):
        yield from (module for module in layer.modules() if isinstance(module, Conv))
        if index in outputs:
            yield outputs[index]


def _tensors(model: Model) -> list[torch.Tensor]:
    order = ("bn.bias", "bn.weight", "bn.running_mean", "bn.running_var", "conv.weight", "bias", "weight")
    states = [module.state_dict() for module in _convolutions(model)]
    return [state[key] for state in states for key in order if key in state]


def read_darknet(content: bytes, path: Path) -> Model:
    """Load a file for yolov4.cfg. It holds no shapes, so its length gives the number of classes."""
    if len(content) < 20 or len(content) % 4:
        raise UserError(f"{path} is truncated")
    major, minor, _ = np.frombuffer(content, "<i4", 3).tolist()
    values = np.frombuffer(content, "<f4", offset=20 if major * 10 + minor >= 2 else 16)
    model = Model("yolov4.yaml")
    per_class = sum(p.numel() for p in model.head.output_layers().parameters()) // model.layout.values
    extra, remainder = divmod(len(values) - sum(tensor.numel() for tensor in _tensors(model)), per_class)
    if remainder or model.nc + extra < 1:
        raise UserError(f"{path} is truncated, or is not for yolov4.cfg: no class count gives {len(values):,} values")
    if extra:
        model = Model("yolov4.yaml", nc=model.nc + extra)
    else:
        model.names = dict(enumerate(read_yaml(find_file("data/coco.yaml", "data YAML"))["names"]))
    tensors = _tensors(model)
    for tensor, part in zip(tensors, torch.tensor(values).split([tensor.numel() for tensor in tensors])):
        tensor.copy_(part.view_as(tensor))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and module.running_var is not None:
            module.weight.data *= ((module.running_var + BN_EPS) / (module.running_var + DARKNET_EPS)).sqrt()
    return model
