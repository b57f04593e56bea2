"""Rendering an augmentation plan with OpenCV."""

from collections.abc import Sequence

import cv2
import numpy as np

from asymyolo.utils.augmentations import GREY
from asymyolo.utils.batching.plan import AugmentationPlan
from asymyolo.utils.batching.projection import MIN_DEPTH


def _create_translation(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], np.float64)


def _project_frame(width: int, height: int, matrix: np.ndarray) -> tuple[float, float, float, float]:
    """Return the box around a projected frame. For one box, Python floats are many times as fast as `project_boxes`."""
    corners = (matrix @ ((0, width, 0, width), (0, 0, height, height), (1, 1, 1, 1))).tolist()
    xs, ys = ([value / max(depth, MIN_DEPTH) for value, depth in zip(axis, corners[2])] for axis in corners[:2])
    return min(xs), min(ys), max(xs), max(ys)


def _warp_into(output: np.ndarray, image: np.ndarray, matrix: np.ndarray) -> None:
    """Warp `image` onto the region of `output` that it covers, so that no mosaic canvas is allocated."""
    height, width = image.shape[:2]
    left, top, right, bottom = map(round, _project_frame(width, height, matrix))
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, output.shape[1]), min(bottom, output.shape[0])
    if right <= left or bottom <= top:
        return
    region = output[top:bottom, left:right]
    size = (right - left, bottom - top)
    # The plan's coordinates count pixel edges, and OpenCV's count pixel centers.
    local = _create_translation(-left - 0.5, -top - 0.5) @ matrix @ _create_translation(0.5, 0.5)
    if local[2, 0] or local[2, 1]:
        cv2.warpPerspective(image, local, size, dst=region, borderMode=cv2.BORDER_TRANSPARENT)
        return
    # The image is seldom in the CPU cache. Copying the visible part loads it much faster than the warp's reads would.
    x1, y1, x2, y2 = _project_frame(*size, cv2.invert(local)[1])
    x1, y1 = min(max(int(x1 - 2), 0), width - 1), min(max(int(y1 - 2), 0), height - 1)
    visible = image[y1 : max(int(y2 + 2), y1 + 1), x1 : max(int(x2 + 2), x1 + 1)].copy()
    border = cv2.BORDER_TRANSPARENT if local[0, 1] or local[1, 0] else cv2.BORDER_REPLICATE
    cv2.warpAffine(visible, (local @ _create_translation(x1, y1))[:2], size, dst=region, borderMode=border)


def apply_hsv_gains(image: np.ndarray, gains: np.ndarray) -> None:
    """Multiply the hue, saturation and value of a BGR `image` by `gains`, in place."""
    cv2.cvtColor(image, cv2.COLOR_BGR2HSV, dst=image)
    cv2.transform(image, np.diag(gains).astype(np.float32), dst=image)  # three times as fast as a lookup table
    cv2.cvtColor(image, cv2.COLOR_HSV2BGR, dst=image)  # wraps the hue


def render_on_host(plan: AugmentationPlan, tile_pixels: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the batch's BGR images. `tile_pixels` corresponds to `plan.tiles`."""
    origins = plan.get_tile_origins().tolist()

    def render_scene(scene: int) -> np.ndarray:
        output = np.full((*plan.shape, 3), GREY, np.uint8)
        for tile in np.flatnonzero(plan.tile_scenes == scene).tolist():
            _warp_into(output, tile_pixels[tile], plan.matrices[scene] @ _create_translation(*origins[tile]))
        if scene in plan.pasted_polygons:
            cv2.copyTo(cv2.flip(output, 1), plan.draw_paste_mask(scene), output)
        return output

    mixup_scenes = {image: scene for scene, image in enumerate(plan.scene_images.tolist()) if scene != image}
    images = []
    for index in range(plan.image_count):  # an image at a time, while it is in the CPU cache
        image = render_scene(index)
        if index in mixup_scenes:
            weight = plan.mixup_weights[mixup_scenes[index] - plan.image_count]
            cv2.addWeighted(image, 1 - weight, render_scene(mixup_scenes[index]), weight, 0, dst=image)
        if plan.hsv_gains is not None:
            apply_hsv_gains(image, plan.hsv_gains[index])
        images.append(image)
    return images
