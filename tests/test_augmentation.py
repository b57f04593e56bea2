"""The augmentation plan's labels, and the agreement of its two renderers. The device's runs on the CPU here."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asymyolo.utils.assign import Targets
from asymyolo.utils.batching import device_pixels, device_renderer
from asymyolo.utils.batching.device_batches import ResidentBatches
from asymyolo.utils.batching.host_batches import HostBatches
from asymyolo.utils.batching.host_renderer import apply_hsv_gains, render_on_host
from asymyolo.utils.batching.order import order_epoch
from asymyolo.utils.batching.plan import (
    AugmentationPlan,
    SceneLabels,
    plan_augmentation,
    sample_copy_paste,
    sample_flips,
    sample_views,
)
from asymyolo.utils.batching.projection import compute_visible_boxes
from asymyolo.utils.batching.resizing import plan_quads, resize_batch
from asymyolo.utils.datasets.samples import Sample, WholeImages
from asymyolo.utils.datasets.store import ImageStore
from asymyolo.utils.datasets.windows import Windows
from asymyolo.utils.general import xywh2xyxy
from asymyolo.utils.hyps import load_hyp
from asymyolo.utils.step_inputs import upload_inputs
from asymyolo.utils.torch_utils import images_to_tensor
from tests.helpers import SHARED, needs_data, read_split

CPU = torch.device("cpu")
NO_AUGMENTATION = load_hyp("hyp.no-augmentation.yaml")
AUGMENTATIONS = {
    "none": {},
    "hsv": {"hsv_h": 0.1, "hsv_s": 0.7, "hsv_v": 0.4},
    "scale and translation": {"scale": 0.9, "translate": 0.3},
    "rotation": {"degrees": 180},
    "shear": {"shear": 10},
    "perspective": {"perspective": 0.001},
    "flips": {"fliplr": 0.5, "flipud": 0.5},
    "mosaic": {"mosaic": 0.7},
    "mixup": {"mosaic": 1, "mixup": 0.5},
    "copy-paste": {"copy_paste": 1},
}
AUGMENTATIONS["all"] = {key: value for changes in AUGMENTATIONS.values() for key, value in changes.items()}
seeds = st.integers(0, 10_000)


def find_bounding_box(mask):
    ys, xs = np.nonzero(mask)
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], float)


@pytest.fixture(scope="module")
def polygon_split(tmp_path_factory):
    """Eight smooth color gradients of different shapes, each with one triangle that is labelled as a polygon."""
    directory = tmp_path_factory.mktemp("polygons")
    rng = np.random.default_rng(0)
    for index in range(8):
        size = rng.integers(150, 400, 2)
        image = cv2.resize(rng.integers(0, 256, (5, 5, 3), np.uint8), size)
        triangle = rng.uniform(0, 0.1, (3, 2)) + np.array([[0.05, 0.1], [0.35, 0.2], [0.1, 0.7]])
        cv2.fillPoly(image, [(triangle * size).astype(np.int32)], (255, 255, 255))
        cv2.imwrite(str(directory / f"{index}.png"), image)
        (directory / f"{index}.txt").write_text(" ".join(map(str, [0, *triangle.ravel()])))
    return read_split(directory, "all")


def assert_renderers_agree(source, hyp, rect=None):
    spec = order_epoch(source, seed=0, epoch=1, batch_size=8, rect=rect)[0]
    source.cached = True  # so that both draw mosaic partners from all samples
    expected = HostBatches(source, hyp, seed=0).render_batch(spec)
    batches = ResidentBatches(source, hyp, seed=0, device=CPU)
    inputs, targets, _ = next(batches.load_batches([spec]))
    images = batches.renderer.render(upload_inputs(inputs, CPU), spec.shape)
    grey_levels = 255 * (images - images_to_tensor(expected.images, CPU)).abs().mean((1, 2, 3))
    assert grey_levels.max() < 2, grey_levels
    assert len(targets) and all(map(np.array_equal, vars(targets).values(), vars(expected.targets).values()))
    return inputs


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_the_renderers_agree(polygon_split, name):
    source = WholeImages(ImageStore(polygon_split, 256, "ram"))
    inputs = assert_renderers_agree(source, NO_AUGMENTATION.updated(AUGMENTATIONS[name]))
    assert name != "copy-paste" or inputs["paste_masks"].any()


@needs_data
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_the_renderers_agree_on_photos(name):
    data = SHARED / ("pothole_polygons" if name == "copy-paste" else "aquarium")
    split = read_split(data, "all" if name == "copy-paste" else "val")
    source = WholeImages(ImageStore(split.select(range(6)), 320, "ram"))
    assert_renderers_agree(source, NO_AUGMENTATION.updated(AUGMENTATIONS[name]))


@pytest.mark.parametrize("tile", [96, 160, 256])
def test_the_renderers_agree_on_tiles(polygon_split, tile):
    assert_renderers_agree(Windows(polygon_split, tile, 160, seed=0), load_hyp())


def test_the_renderers_agree_on_larger_stored_images_and_rectangular_batches_in_chunks(polygon_split, monkeypatch):
    monkeypatch.setattr(device_renderer, "CANVAS_CHUNK_PIXELS", 500_000)
    source = WholeImages(ImageStore(polygon_split.select([0, 0, 0]), 200, "ram"), 128)
    assert_renderers_agree(source, load_hyp(), rect=(16, 32))


def test_the_pool_keeps_the_most_recent_samples(polygon_split, monkeypatch):
    monkeypatch.setattr(device_pixels, "POOL_BYTES", 3 * 4 * 64**2)
    source = WholeImages(ImageStore(polygon_split, 64))
    pool = device_pixels.PixelPool(source, batch_size=2, device=CPU)
    for index in (0, 1, 2, 3, 2, 5):
        sample = source.get_sample(index, 0)
        pool.add_sample(sample, device_pixels.pack_pixels(source.read_sample(sample)))
    assert [sample.image for sample in pool.samples] == [3, 2, 5]
    for sample in pool.samples:
        expected = device_pixels.pack_pixels(source.read_sample(sample))
        offset, stride = pool.locate_sample(sample)
        assert stride == sample.size[0] and torch.equal(pool.buffer[offset : offset + len(expected)], expected)


@given(seed=seeds, warped=st.booleans())
def test_boxes_stay_on_their_objects(seed, warped):
    rng = np.random.default_rng(seed)
    hyp = NO_AUGMENTATION.updated({"mosaic": 1, "scale": 0.5, "translate": 0.1, "fliplr": 0.5, "flipud": 0.5})
    hyp = hyp.updated({"degrees": 30, "shear": 8, "perspective": 0.0005} if warped else {})
    samples, images = [], []
    for label in range(4):
        left, top, right, bottom = box = rng.integers(20, 40, 4) + np.r_[0, 0, 50, 40]
        images.append(np.zeros((96, 128, 3), np.uint8))
        images[-1][top:bottom, left:right] = 255 * np.unpackbits(np.uint8(label + 1))[-3:]
        polygons = {0: np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float)} if warped else {}
        samples.append(Sample(label, label, (0, 0), (128, 96), np.array([label]), box[None].astype(float), polygons))
    spec = SimpleNamespace(epoch=0, position=0, indices=[0], shape=(128, 128), mosaic=True)
    source = SimpleNamespace(side=128, stored_side=128)
    remaining = iter(samples)
    plan, targets = plan_augmentation(spec, source, hyp, seed, np.arange(4), lambda _: next(remaining))
    (image,) = render_on_host(plan, images)
    for label, box in zip(targets.classes, xywh2xyxy(targets.boxes)):
        drawn = find_bounding_box(((image > 127) * [4, 2, 1]).sum(2) == label + 1)
        assert (drawn[:2] >= box[:2] - 1).all() and (drawn[2:] <= box[2:] + 1).all()
        assert abs(drawn - box).max() <= (12 if warped else 1)  # a thin corner at the frame's edge covers no pixel


def test_the_visible_box_of_a_polygon_on_paper():
    polygons = [
        [[10, 10], [30, 10], [20, 25]],  # inside
        [[-20, 0], [20, 20], [-20, 40]],  # its edges cross x = 0 at y = 10 and y = 30
        [[-10, -10], [200, -10], [200, 200], [-10, 200]],  # it contains the frame
        [[80, 70], [120, 70], [120, 30]],  # it touches only the corner (100, 50)
        [[-50, -50], [80, -50], [-50, 80]],  # x + y < 30, which contains the corner (0, 0)
        [[110, 0], [130, 0], [120, 20]],  # outside
    ]
    expected = [[10, 10, 30, 25], [0, 10, 20, 30], [0, 0, 100, 50], [100, 50, 100, 50], [0, 0, 30, 30], [0, 0, 0, 0]]
    assert compute_visible_boxes([np.array(p, float) for p in polygons], 100, 50) == pytest.approx(np.array(expected))


def test_hue_wraps_and_value_saturates():
    image = np.full((8, 64, 3), (9, 0, 250), np.uint8)  # a red whose hue is 179
    apply_hsv_gains(image, np.array([1.1, 1, 1.4]))
    assert abs(image.astype(int) - (0, 255 * 17 / 30, 255)).max() <= 2  # 197 is 17, and yellow is 30


def create_identity_plan(scene_images, mixup_weights=(), pasted_polygons=None):
    """Each scene is one 40 x 20 tile that fills the output."""
    count = len(scene_images)
    tiles = [Sample(0, 0, (0, 0), (40, 20), None, None, {})] * count
    geometry = (np.arange(count), np.full(count, 3), np.tile(np.eye(3), (count, 1, 1)))
    blending = (pasted_polygons or {}, np.array(scene_images), np.array(mixup_weights))
    return AugmentationPlan((20, 40), tiles, *geometry, *blending, None)


def draw_box(shade, box):
    image = np.zeros((20, 40, 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = shade
    return image


def test_mixup_on_paper():
    pixels = [draw_box(200, [0, 0, 20, 10]), draw_box(80, [10, 0, 30, 10])]
    (mixed,) = render_on_host(create_identity_plan([0, 0], [0.25]), pixels)
    assert mixed[0, [5, 15, 25, 35], 0].tolist() == [150, 170, 20, 0]


def test_mixup_has_its_probability_and_keeps_the_labels_of_both_scenes(polygon_split):
    source = WholeImages(ImageStore(polygon_split, 64))
    hyp = NO_AUGMENTATION.updated({"mosaic": 1, "mixup": 0.3})
    mixed, label_counts = [], []
    for epoch in range(200):
        (spec,) = order_epoch(source, 0, epoch, 8)
        plan, targets = plan_augmentation(spec, source, hyp, 0, np.arange(8), lambda index: source.get_sample(index, 0))
        mixed.append(np.bincount(plan.scene_images) == 2)
        label_counts.append(np.bincount(targets.images, minlength=8))
    mixed, label_counts = np.array(mixed), np.array(label_counts)
    assert set(mixed.sum(1)) == {2, 3} and mixed.mean(0) == pytest.approx([0.3] * 8, abs=0.1)
    assert label_counts[mixed].mean() / label_counts[~mixed].mean() == pytest.approx(2, abs=0.2)


def test_copy_paste_on_paper():
    def paste(left, probability):
        polygon = np.array([[left, 4], [left + 8, 4], [left + 8, 12], [left, 12]], float)
        labels = SceneLabels(np.array([0]), np.array([2]), np.array([[left, 4, left + 8, 12]], float), {0: polygon})
        return sample_copy_paste(SimpleNamespace(random=lambda count: np.full(count, 0.5)), labels, 40, probability)

    labels, polygons = paste(2, probability=0.6)
    assert labels.classes.tolist() == [2, 2] and labels.boxes.tolist() == [[2, 4, 10, 12], [30, 4, 38, 12]]
    (image,) = render_on_host(create_identity_plan([0], pasted_polygons=polygons), [draw_box(255, [2, 4, 10, 12])])
    assert (find_bounding_box(image[:, 20:, 0] > 0) + np.array([20, 0, 20, 0])).tolist() == [30, 4, 38, 12]
    assert len(paste(2, probability=0.4)[0].boxes) == 1
    assert len(paste(14, probability=0.6)[0].boxes) == 1  # its mirror image, 18 to 26, would cover half of it
    assert len(paste(13, probability=0.6)[0].boxes) == 2  # 19 to 27 covers a quarter


def test_each_flip_and_the_rotation_follow_their_own_hyp():
    rng, point = np.random.default_rng(0), np.array([10, 20, 1])
    assert (sample_flips(rng, load_hyp({"fliplr": 1, "flipud": 0}), (50, 80), 1) @ point).tolist() == [[70, 20, 1]]
    assert (sample_flips(rng, load_hyp({"fliplr": 0, "flipud": 1}), (50, 80), 1) @ point).tolist() == [[10, 30, 1]]
    hyp = load_hyp({"degrees": 90, "scale": 0, "translate": 0})
    (view,), _ = sample_views(SimpleNamespace(uniform=lambda *_: np.ones((8, 1))), hyp, (50, 80), 1)
    assert view @ point == pytest.approx([40 + 20, 25 - 10, 1])


@given(seed=seeds, image_count=st.integers(1, 9))
def test_quads_keep_boxes_on_their_objects(seed, image_count):
    boxes = np.array([[2 * index, 4, 2 * index + 10, 12] for index in range(image_count)])
    images = images_to_tensor(torch.from_numpy(np.stack([draw_box(255, box) for box in boxes])), CPU)
    targets = Targets.of([(np.array([0]), box[None]) for box in boxes])
    inputs, merged = plan_quads(np.random.default_rng(seed), targets, image_count, (20, 40))
    quads = resize_batch(images, upload_inputs(inputs, CPU), (40, 80))
    expected = np.zeros((-(-image_count // 4), 40, 80), bool)
    for image, (left, top, right, bottom) in zip(merged.images, xywh2xyxy(merged.boxes).astype(int)):
        expected[image, top:bottom, left:right] = True
    assert np.array_equal(quads[:, 0] > 0.5, expected)
