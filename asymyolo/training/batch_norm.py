"""Recomputing BatchNorm statistics for validation."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from asymyolo.models.yolo import Model


@torch.no_grad()
def recompute_statistics(model: Model, batches: Iterable[Tensor]) -> None:
    """Replace the running statistics of `model`, which is in evaluation mode, with their means over `batches`."""
    momenta = {module: module.momentum for module in model.modules() if isinstance(module, nn.BatchNorm2d)}
    try:
        for count, images in enumerate(batches, start=1):
            for norm in momenta:
                norm.train().momentum = 1 / count
            model.blocks(images)
    finally:
        for norm, momentum in momenta.items():
            norm.eval().momentum = momentum
