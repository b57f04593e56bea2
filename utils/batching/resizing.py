"""--quad and --multi-scale, which rearrange a rendered batch. They are applied with torch, after either renderer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from asymyolo.utils.assign import Targets
from asymyolo.utils.augmentations import Shape
from asymyolo.utils.general import round_up
from asymyolo.utils.step_inputs import DeviceInputs

QUAD_OFFSETS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])


class BatchGeometry(NamedTuple):
    """The shapes of a batch's images."""

    rendered_shape: Shape
    input_shape: Shape  # of the network
    input_count: int


def plan_quads(
    rng: np.random.Generator, targets: Targets, image_count: int, shape: Shape
) -> tuple[dict[str, np.ndarray], Targets]:
    """Merge every four images into one of twice the side: a 2x2 grid or, half of the time, the first one enlarged."""
    members = np.arange(4 * -(-image_count // 4)).reshape(-1, 4) % image_count
    is_enlarged = rng.random(len(members)) < 0.5
    quads, cells, labels = np.nonzero(members[..., None] == targets.images)
    boxes = targets.boxes[labels] * np.where(is_enlarged[quads], 2, 1)[:, None]
    boxes[:, :2] += QUAD_OFFSETS[cells] * shape[::-1]
    merged = Targets(quads, targets.classes[labels], boxes.astype(np.float32))
    return {"quad_members": members, "quad_enlarged": is_enlarged}, merged[~is_enlarged[quads] | (cells == 0)]


def sample_multi_scale_shape(rng: np.random.Generator, shape: Shape, stride: int) -> Shape:
    zoom = rng.uniform(0.5, 1.5)
    height, width = (max(round_up(side * zoom - stride / 2, stride), 2 * stride) for side in shape)
    return height, width


def resize_batch(images: Tensor, inputs: DeviceInputs, input_shape: Shape) -> Tensor:
    """Apply the result of `plan_quads`, if `inputs` has it, and resize `images` (B, 3, H, W) to `input_shape`."""
    if "quad_members" in inputs:
        first, second, third, fourth = (images.index_select(0, members) for members in inputs["quad_members"].unbind(1))
        grids = torch.cat([torch.cat([first, second], 3), torch.cat([third, fourth], 3)], 2)
        enlarged = functional.interpolate(first, scale_factor=2.0, mode="bilinear")
        images = enlarged.where(inputs["quad_enlarged"][:, None, None, None], grids)
    return images if images.shape[2:] == input_shape else functional.interpolate(images, input_shape, mode="bilinear")
