"""Properties of NMS, letterboxing and tiling."""

import numpy as np
import onnx.parser
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import batched_nms

from asymyolo.inference import tiling
from asymyolo.inference.label_files import label_text
from asymyolo.utils import augmentations as aug
from asymyolo.utils import host_kernels
from asymyolo.utils.detections import Detections
from asymyolo.utils.general import NMS, Candidates, non_max_suppression, scale_boxes, xyxy2xywh
from tests.helpers import detections, random_boxes

seeds = st.integers(0, 10_000)


def torchvision_nms(boxes, scores, groups, among):
    return among[batched_nms(*(torch.tensor(column[among]) for column in (boxes, scores, groups)), 0.45).numpy()]


@given(seed=seeds, four_pass=st.booleans(), max_det=st.sampled_from([3, 300]))
def test_nms_equals_torchvision(seed, four_pass, max_det):
    random = np.random.default_rng(seed)
    boxes, scores = random_boxes(random, 200, 130).astype(np.float32), random.permutation(200).astype(np.float32) / 200
    classes, families = random.integers(0, 3, (2, 200))
    kept = np.flatnonzero(scores > 0.25)
    if four_pass:
        kept = np.concatenate([torchvision_nms(boxes, scores, classes, kept[families[kept] == f]) for f in range(3)])
    kept = torchvision_nms(boxes, scores, classes, kept)[:max_det]
    found = Candidates.from_detections(Detections(boxes, scores, classes), 3)._replace(families=families)
    assert np.allclose(NMS(max_det=max_det, four_pass=four_pass)(found).to_rows(), np.c_[boxes, scores, classes][kept])


def test_four_passes_differ_from_one():
    # A beats B, and B beats C. B and C are of one family, so C is gone before B falls to A.
    boxes = np.array([[0.0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]])
    rows = torch.tensor(np.c_[xyxy2xywh(boxes), [0.9, 0.8, 0.7], np.ones(3)])[None]
    assert non_max_suppression(rows)[0][:, 0].tolist() == [0, 6]
    assert non_max_suppression(rows, families=np.array([0, 1, 1]))[0][:, 0].tolist() == [0]


def test_nms_never_looks_at_the_clock(monkeypatch):
    rows = torch.rand(3, 4000, 7, generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [600, 600, 50, 50, 1, 1, 1]
    )
    idle = non_max_suppression(rows, 0.001, multi_label=True)
    ticks = iter(range(0, 10**9, 1000))
    for clock in ("time", "monotonic", "perf_counter"):
        monkeypatch.setattr(f"time.{clock}", lambda: next(ticks))
    busy = non_max_suppression(rows, 0.001, multi_label=True)
    assert all(len(a) == 300 and torch.equal(a, b) for a, b in zip(idle, busy))


def lit_box(mask):
    ys, xs = np.nonzero(mask)
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], float)


@given(height=st.integers(60, 900), width=st.integers(60, 900), auto=st.booleans())
def test_letterbox_and_its_inverse(height, width, auto):
    image, box = np.zeros((height, width, 3), np.uint8), [width // 4, height // 3, width // 2, height - 9]
    image[box[1] : box[3], box[0] : box[2]] = 255
    boxed, (gain, _), _ = aug.letterbox(image, 320, auto=auto)
    assert max(boxed.shape) == 320 and boxed.shape[0] % 32 == boxed.shape[1] % 32 == 0
    back = scale_boxes(boxed.shape[:2], lit_box(boxed[..., 0] > 127), image.shape)
    assert abs(back - box).max() <= 1.5 / gain + 0.5


@given(height=st.integers(1, 3000), width=st.integers(1, 3000))
def test_tiles_cover_the_image(height, width):
    covered = np.zeros((height, width), bool)
    for left, top, right, bottom in tiling.windows((height, width), 640):
        assert (right - left, bottom - top) == (min(width, 640), min(height, 640))
        covered[top:bottom, left:right] = True
    assert covered.all()


def test_a_piece_cut_by_a_tile_gives_way_to_the_whole_object():
    parts = detections([85, 10, 100, 30, 0.9, 0], [10, 10, 60, 30, 0.8, 0])
    merged = tiling.merge(Detections.empty(), parts, [(0, 0, 100, 100), (75, 0, 175, 100)], (100, 175), NMS())
    assert merged.to_rows() == pytest.approx(np.array([[85, 10, 135, 30, 0.8, 0]]))


def test_agnostic_nms_lets_classes_suppress_each_other():
    found = Candidates.from_rows(np.array([[20, 20, 10, 10, 1, 0.9, 0], [21, 20, 10, 10, 1, 0, 0.8]]), 0.25)
    assert (NMS()(found).classes.tolist(), NMS(agnostic=True)(found).classes.tolist()) == ([0, 1], [0])


def test_a_box_cut_by_a_tile_has_half_its_score():
    parts = detections([[80, 10, 100, 30, 0.8, 0], [10, 10, 30, 30, 0.7, 0]])
    merged = tiling.merge(Detections.empty(), parts, [(0, 0, 100, 100)], (100, 175), NMS())
    assert merged.scores == pytest.approx([0.7, 0.4])


def test_label_rows_are_parts_of_the_width_and_of_the_height():
    assert label_text(detections([20, 10, 60, 30, 0.5, 2])[0], (100, 200), scores=True) == "2 0.2 0.2 0.2 0.2 0.5\n"


def test_the_kernels_graph_is_what_its_text_says():
    assert onnx.load_from_string(host_kernels.NMS_GRAPH) == onnx.parser.parse_model(host_kernels.NMS_TEXT)
    assert onnx.load_from_string(host_kernels.PRODUCT_GRAPH) == onnx.parser.parse_model(host_kernels.PRODUCT_TEXT)


@pytest.mark.parametrize("leading", [(0,), (1,), (2, 3, 4)])
def test_the_hosts_product_is_numpys(leading):
    rows, matrix = (np.random.default_rng(0).random(shape, np.float32) for shape in ((*leading, 7), (7, 5)))
    np.testing.assert_allclose(host_kernels.product(rows, matrix), rows @ matrix, rtol=1e-5, strict=True)
