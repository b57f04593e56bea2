"""Sampling a batch's augmentation and transforming its labels. No pixel is read; a renderer executes the plan.

A *scene* is up to four tiles, one in each quadrant around the origin of a canvas, seen through a matrix. Scene i
belongs to image i of the batch, and further scenes are blended into some of those by mixup.

Shape letters: B images, S scenes, T tiles.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from asymyolo.utils.assign import Targets
from asymyolo.utils.augmentations import Shape
from asymyolo.utils.batching import projection
from asymyolo.utils.batching.order import BatchSpec
from asymyolo.utils.datasets.samples import Sample, SampleSource
from asymyolo.utils.general import box_area, intersection, xyxy2xywh
from asymyolo.utils.hyps import Hyp

# A tile's top-left corner on the canvas is its size times its quadrant's row.
QUADRANT_ORIGINS = np.array([[-1, -1], [0, -1], [-1, 0], [0, 0]])
MIN_BOX_SIDE, MAX_ASPECT_RATIO = 2, 100
MIN_VISIBLE_BOX, MIN_VISIBLE_POLYGON = 0.1, 0.01  # fractions of the box's area
MAX_PASTE_OCCLUSION = 0.3  # the fraction of any other box that a pasted object may cover


class AugmentationPlan(NamedTuple):
    shape: Shape
    tiles: list[Sample]
    tile_scenes: np.ndarray  # (T,)
    tile_quadrants: np.ndarray  # (T,) rows of QUADRANT_ORIGINS
    matrices: np.ndarray  # (S, 3, 3) from the canvas to the output, in coordinates that count pixel edges
    pasted_polygons: dict[int, list[np.ndarray]]  # by scene: the regions that are taken from its mirror image
    scene_images: np.ndarray  # (S,) the image that each scene belongs to
    mixup_weights: np.ndarray  # (S - B,) the weight of each further scene
    hsv_gains: np.ndarray | None  # (B, 3)

    @property
    def image_count(self) -> int:
        return len(self.matrices) - len(self.mixup_weights)

    def get_tile_sizes(self) -> np.ndarray:
        return np.array([tile.size for tile in self.tiles])

    def get_tile_origins(self) -> np.ndarray:
        return self.get_tile_sizes() * QUADRANT_ORIGINS[self.tile_quadrants]

    def draw_paste_mask(self, scene: int) -> np.ndarray:
        """Return (H, W) bytes that are 1 inside the scene's pasted polygons."""
        mask = np.zeros(self.shape, np.uint8)
        for polygon in self.pasted_polygons.get(scene, []):
            cv2.fillPoly(mask, [np.rint(polygon - 0.5).astype(np.int32)], 1)
        return mask


class SceneLabels(NamedTuple):
    scenes: np.ndarray  # (n,)
    classes: np.ndarray  # (n,)
    boxes: np.ndarray  # (n, 4) corners in output pixels
    polygons: dict[int, np.ndarray]  # by label index


def sample_views(rng: np.random.Generator, hyp: Hyp, shape: Shape, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` matrices that map the origin to about the center of an output of `shape`, and their zooms."""
    tilt_x, tilt_y, rotation, zoom, shear_x, shear_y, move_x, move_y = rng.uniform(-1, 1, (8, count))
    zoom = np.maximum(1 + zoom * hyp.scale, 0.05)
    angle = np.radians(rotation * hyp.degrees)
    tilts, rotations, shears = np.tile(np.eye(3), (3, count, 1, 1))
    tilts[:, 2, 0] = tilt_x * hyp.perspective
    tilts[:, 2, 1] = tilt_y * hyp.perspective
    rotations[:, 0, 0] = rotations[:, 1, 1] = zoom * np.cos(angle)
    rotations[:, 0, 1] = zoom * np.sin(angle)
    rotations[:, 1, 0] = -rotations[:, 0, 1]
    shears[:, 0, 1] = np.tan(np.radians(shear_x * hyp.shear))
    shears[:, 1, 0] = np.tan(np.radians(shear_y * hyp.shear))
    offsets = (0.5 + np.column_stack([move_x, move_y]) * hyp.translate) * shape[::-1]
    return projection.create_translations(offsets) @ shears @ rotations @ tilts, zoom


def sample_flips(rng: np.random.Generator, hyp: Hyp, shape: Shape, count: int) -> np.ndarray:
    """Return `count` flips of an output of `shape` as matrices, so that they are part of the warp."""
    flipped = rng.random((count, 2)) < (hyp.fliplr, hyp.flipud)
    matrices = projection.create_translations(flipped * shape[::-1])
    matrices[:, [0, 1], [0, 1]] = np.where(flipped, -1, 1)
    return matrices


def transform_labels(plan: AugmentationPlan, zooms: np.ndarray) -> SceneLabels:
    """Project the tiles' labels into their scenes, and drop those that are barely visible. `zooms` is (S,)."""
    counts = np.array([len(tile.classes) for tile in plan.tiles])
    scenes = plan.tile_scenes.repeat(counts)
    tile_matrices = plan.matrices[plan.tile_scenes] @ projection.create_translations(plan.get_tile_origins())
    matrices = tile_matrices.repeat(counts, 0)
    source_boxes = np.concatenate([tile.boxes for tile in plan.tiles])
    height, width = plan.shape
    boxes = projection.project_boxes(source_boxes, matrices).clip(0, (width, height, width, height))
    min_visible = np.full(len(boxes), MIN_VISIBLE_BOX)

    first_indices = (counts.cumsum() - counts).tolist()
    polygons = {
        first + row: points for first, tile in zip(first_indices, plan.tiles) for row, points in tile.polygons.items()
    }
    if indices := list(polygons):
        projected = projection.project_polygons(list(polygons.values()), matrices[indices])
        polygons = dict(zip(indices, projected))
        boxes[indices] = projection.compute_visible_boxes(projected, width, height)
        min_visible[indices] = MIN_VISIBLE_POLYGON

    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    short_sides = np.minimum(widths, heights)
    keep = (short_sides > MIN_BOX_SIDE) & (np.maximum(widths, heights) < MAX_ASPECT_RATIO * short_sides)
    keep &= widths * heights > min_visible * box_area(source_boxes) * zooms[scenes] ** 2
    new_indices = np.cumsum(keep) - 1
    polygons = {int(new_indices[index]): points for index, points in polygons.items() if keep[index]}
    return SceneLabels(scenes[keep], np.concatenate([tile.classes for tile in plan.tiles])[keep], boxes[keep], polygons)


def sample_copy_paste(
    rng: np.random.Generator, labels: SceneLabels, width: int, probability: float
) -> tuple[SceneLabels, dict[int, list[np.ndarray]]]:
    """Mirror some polygon objects within their scenes. Return the extended labels and the new polygons by scene."""
    scenes, classes, boxes, polygons = labels
    pasted = defaultdict(list)
    for index, draw in zip(polygons, rng.random(len(polygons))):
        if draw >= probability:
            continue
        mirrored = boxes[index, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0)
        neighbors = boxes[scenes == scenes[index]]
        if (intersection(neighbors, mirrored) < MAX_PASTE_OCCLUSION * box_area(neighbors)).all():
            pasted[int(scenes[index])].append(polygons[index] * (-1, 1) + (width, 0))
            scenes = np.append(scenes, scenes[index])
            classes = np.append(classes, classes[index])
            boxes = np.vstack([boxes, mirrored])
    return SceneLabels(scenes, classes, boxes, polygons), dict(pasted)


def plan_augmentation(
    spec: BatchSpec,
    source: SampleSource,
    hyp: Hyp,
    seed: int,
    partners: np.ndarray,
    load_sample: Callable[[int], Sample],
) -> tuple[AugmentationPlan, Targets]:
    """Plan one batch. The result depends only on `seed` and the arguments' values, which keeps resuming exact.

    Mosaics draw their other tiles from the sample indices in `partners`. `load_sample` resolves an index.
    """
    rng = np.random.default_rng([seed, spec.epoch, spec.position, 1])
    image_count = len(spec.indices)
    is_mosaic = (rng.random(image_count) < hyp.mosaic) & spec.mosaic
    # Systematic sampling bounds the number of mixups by ceil(hyp.mixup * B), which fixes the device renderer's shapes.
    is_mixed = is_mosaic & (rng.permutation(image_count) + rng.random() < hyp.mixup * image_count)
    scene_images = np.concatenate([np.arange(image_count), np.flatnonzero(is_mixed)])
    scene_count = len(scene_images)
    is_mosaic = is_mosaic[scene_images]

    tile_indices = partners[rng.integers(len(partners), size=(scene_count, 4))]
    own_quadrants = np.where(is_mosaic[:image_count], rng.integers(4, size=image_count), 3)
    tile_indices[np.arange(image_count), own_quadrants] = spec.indices
    tile_scenes, tile_quadrants = np.nonzero(is_mosaic[:, None] | (np.arange(4) == 3))
    tiles = [load_sample(index) for index in tile_indices[tile_scenes, tile_quadrants].tolist()]

    # A mosaic's tiles meet at a random point. A single tile, which lies in the last quadrant, is centered.
    side = source.stored_side
    last_sizes = np.array([tile.size for tile in tiles])[tile_quadrants == 3]
    junctions = rng.integers(-side // 2, side // 2, (scene_count, 2), endpoint=True)
    junctions = np.where(is_mosaic[:, None], junctions, -(last_sizes // 2))
    scale = source.side / side
    views, zooms = sample_views(rng, hyp, spec.shape, scene_count)
    flips = sample_flips(rng, hyp, spec.shape, image_count)[scene_images]
    matrices = flips @ views @ np.diag([scale, scale, 1]) @ projection.create_translations(junctions)

    mixup_weights = rng.beta(32, 32, scene_count - image_count)
    hsv_ranges = np.array([hyp.hsv_h, hyp.hsv_s, hyp.hsv_v])
    hsv_gains = 1 + hsv_ranges * rng.uniform(-1, 1, (image_count, 3)) if hsv_ranges.any() else None
    plan = AugmentationPlan(
        spec.shape, tiles, tile_scenes, tile_quadrants, matrices, {}, scene_images, mixup_weights, hsv_gains
    )
    labels, pasted = sample_copy_paste(rng, transform_labels(plan, zooms * scale), spec.shape[1], hyp.copy_paste)
    label_images = scene_images[labels.scenes]
    targets = Targets(label_images, labels.classes, xyxy2xywh(labels.boxes).astype(np.float32))
    return plan._replace(pasted_polygons=pasted), targets[np.argsort(label_images, kind="stable")]
