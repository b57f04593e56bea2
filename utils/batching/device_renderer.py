"""Rendering an augmentation plan with torch, from pixels in device memory.

`encode_plan` runs on the host. `render` has fixed shapes and no host-device synchronization, so a CUDA graph can
capture it. Shape letters: B images, S scenes, H and W the output's size, R half of the canvas's side.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from asymyolo.utils.augmentations import GREY, Shape
from asymyolo.utils.batching.device_pixels import DevicePixels
from asymyolo.utils.batching.plan import AugmentationPlan
from asymyolo.utils.hyps import Hyp
from asymyolo.utils.step_inputs import DeviceInputs

GREY_PIXEL = GREY * 0x010101
CANVAS_CHUNK_PIXELS = 40_000_000  # bounds the temporary memory to about 700 MB
EPSILON = 1e-6


def _create_sampling_grid(matrices: Tensor, shape: Shape) -> Tensor:
    """Return (S, H, W, 2): each output pixel's center under `matrices` (S, 3, 3)."""
    y, x = (torch.arange(side, device=matrices.device) + 0.5 for side in shape)
    across = matrices[:, None, :, 0] * x[:, None]
    down = matrices[:, None, :, 1] * y[:, None] + matrices[:, None, :, 2]
    points = across[:, None] + down[:, :, None]
    return points[..., :2] / points[..., 2:].clamp(min=EPSILON)


def _apply_hsv_gains(images: Tensor, gains: Tensor) -> Tensor:
    """Multiply the hue, saturation and value of RGB `images` (B, 3, H, W), from 0 to 255, by `gains` (B, 3)."""
    red, green, blue = images.split(1, dim=1)
    hue_gain, saturation_gain, value_gain = gains[:, :, None, None].split(1, dim=1)
    minimum, value = images.aminmax(dim=1, keepdim=True)
    chroma = (value - minimum).clamp_(min=EPSILON)
    # Hue runs from 0 to 6. On the way from red to cyan, green or blue rises, red falls, and then the other one rises,
    # each by `chroma`. The sum of the three changes is the distance from red, and green - blue gives the direction.
    distance = (value - red).add_(green).add_(blue).sub_(minimum, alpha=2).div_(chroma)
    hue = torch.where(green >= blue, distance, 6 - distance).mul_(hue_gain)
    saturation = chroma.div_(value.clamp(min=EPSILON)).mul_(saturation_gain).clamp_(max=1)
    value = value.mul_(value_gain).clamp_(max=255)
    # Red, green and blue peak at hues 0, 2 and 4, and fall to their minimum between 1 and 2 away from there.
    peaks = torch.arange(0, 6, 2, device=images.device)[:, None, None]
    nearness = (hue - peaks).remainder_(6).sub_(3).abs_().clamp_(1, 2).sub_(2)
    return torch.addcmul(value, nearness, saturation.mul_(value))


class DeviceRenderer:
    def __init__(self, pixels: DevicePixels, hyp: Hyp) -> None:
        self.pixels = pixels
        self._mixup_fraction = hyp.mixup if hyp.mosaic else 0
        self._can_paste = bool(hyp.copy_paste and pixels.source.split.outlines)

    def encode_plan(self, plan: AugmentationPlan) -> dict[str, np.ndarray]:
        """Return the inputs of `render`. Their shapes depend only on the batch's size and shape."""
        image_count = plan.image_count
        scene_count = image_count + math.ceil(self._mixup_fraction * image_count)
        tiles = np.zeros((scene_count, 4, 4), np.int64)  # by quadrant: offset, row stride, width, height
        locations = [(*self.pixels.locate_sample(tile), *tile.size) for tile in plan.tiles]
        tiles[plan.tile_scenes, plan.tile_quadrants] = locations
        matrices = np.zeros((scene_count, 3, 3), np.float32)  # from the output to the canvas, which spans -1 to 1
        radius = self.pixels.row_length
        matrices[: len(plan.matrices)] = np.linalg.inv(plan.matrices) / [[radius], [radius], [1]]
        inputs: dict[str, np.ndarray] = {"tiles": tiles, "matrices": matrices}
        if self._can_paste:
            inputs["paste_masks"] = np.zeros((scene_count, math.ceil(math.prod(plan.shape) / 8)), np.uint8)
            for scene in plan.pasted_polygons:
                inputs["paste_masks"][scene] = np.packbits(plan.draw_paste_mask(scene), bitorder="little")
        if scene_count > image_count:
            mixed_images = plan.scene_images[image_count:]
            inputs["mixup_scenes"] = np.arange(image_count)
            inputs["mixup_scenes"][mixed_images] = np.arange(image_count, len(plan.matrices))
            inputs["mixup_weights"] = np.zeros(image_count, np.float32)
            inputs["mixup_weights"][mixed_images] = plan.mixup_weights
        if plan.hsv_gains is not None:
            inputs["hsv_gains"] = plan.hsv_gains.astype(np.float32)
        return inputs

    def _gather_canvases(self, tiles: Tensor) -> Tensor:
        """Return (S, 3, 2R, 2R): the tiles around the center, on grey. The outermost pixels are always grey."""
        radius = self.pixels.row_length
        # Each is (S, 2, 1, 2): the upper or lower half, a row of it, and the left or right half.
        offset, stride, width, height = tiles.view(-1, 2, 1, 2, 4).unbind(4)
        coordinates = torch.arange(-radius, radius, device=tiles.device).view(2, radius)
        distances = coordinates.where(coordinates >= 0, -coordinates - 1)  # from the center lines
        is_first_half = coordinates[:, 0] < 0
        has_row = distances[:, :, None] < height
        rows = coordinates[:, :, None] + height * is_first_half[:, None, None]
        starts = (offset + rows * stride + (width - radius) * is_first_half) * has_row
        canvases = self.pixels.buffer.unfold(0, radius, 1)[starts]  # (S, 2, R, 2, R)
        canvases.masked_fill_(distances.int() >= (width * has_row).int()[..., None], GREY_PIXEL)
        channels = canvases.view(torch.uint8).view(-1, 2 * radius, 2 * radius, 4)[..., :3]
        return channels.float().permute(0, 3, 1, 2)

    def _render_scenes(self, tiles: Tensor, matrices: Tensor, shape: Shape) -> Tensor:
        grid = _create_sampling_grid(matrices, shape)
        return functional.grid_sample(self._gather_canvases(tiles), grid, padding_mode="border", align_corners=False)

    def render(self, inputs: DeviceInputs, shape: Shape) -> Tensor:
        """Return the batch as RGB (B, 3, H, W) from 0 to 1, in channels-last order."""
        chunk_size = max(CANVAS_CHUNK_PIXELS // (2 * self.pixels.row_length) ** 2, 1)
        chunks = [
            self._render_scenes(tiles, matrices, shape)
            for tiles, matrices in zip(inputs["tiles"].split(chunk_size), inputs["matrices"].split(chunk_size))
        ]
        images = chunks[0] if len(chunks) == 1 else torch.cat(chunks)
        del chunks
        if "paste_masks" in inputs:
            shifts = torch.arange(8, dtype=torch.uint8, device=images.device)
            bits = (inputs["paste_masks"][..., None] >> shifts).bitwise_and_(1).flatten(1)[:, : math.prod(shape)]
            images = images.flip(3).where(bits.reshape(-1, 1, *shape) > 0, images)
        if "mixup_scenes" in inputs:
            weights = inputs["mixup_weights"][:, None, None, None]
            images = images[: len(weights)].lerp(images.index_select(0, inputs["mixup_scenes"]), weights)
        if "hsv_gains" in inputs:
            images = _apply_hsv_gains(images, inputs["hsv_gains"])
        return images.contiguous(memory_format=torch.channels_last).div_(255)
