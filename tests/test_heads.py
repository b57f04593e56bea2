"""Coders, assigners, the loss and autoanchor, against values worked out on paper."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import complete_box_iou_loss

from asymyolo.models.common import AsymPool, FusionNode
from asymyolo.models.runtime.ensemble import Ensemble
from asymyolo.models.runtime.opening import open_runner
from asymyolo.models.runtime.runner import to_planes
from asymyolo.models.weights.checkpoint_format import Checkpoint
from asymyolo.models.yolo import Model
from asymyolo.utils import autoanchor
from asymyolo.utils.assign import ASSIGNERS, Targets
from asymyolo.utils.box_losses import complete_iou
from asymyolo.utils.general import FAMILIES, shape_family, xywh2xyxy, xyxy2xywh
from asymyolo.utils.hyps import load_hyp
from asymyolo.utils.io.yaml_io import read_yaml
from asymyolo.utils.loss import AnchorLoss, angle_loss
from asymyolo.utils.maps import Cells
from tests.helpers import TINY, random_boxes

HEADS = ("Detect", "DarknetDetect", "KRDetect")
seeds = st.integers(0, 10_000)


@pytest.fixture(scope="module", params=[(head, pooling) for head in HEADS for pooling in ("none", "average")], ids=str)
def layout(request):
    return Model({**read_yaml(TINY), "detector": request.param[0], "pooling": request.param[1]}).layout


@given(seed=seeds)
def test_a_box_in_any_cell_comes_back(layout, seed):
    table, random = layout.table_at(96, 160), np.random.default_rng(seed)
    cells = Cells(table.rows.astype(float))  # all of them, the last row and column of each pooled map included
    centres = (cells.corner + random.uniform(0.05, 0.95, (len(table.rows), 2))) * cells.stride
    boxes = np.c_[centres, cells.anchor * random.uniform(0.3, 3.5, centres.shape)]
    assert np.allclose(layout.coder.decode(layout.coder.encode(boxes, cells), cells), boxes, atol=1e-6)


@given(seed=seeds)
def test_every_coder_reaches_what_it_is_assigned(layout, seed):
    table, boxes = layout.table_at(96, 96), xyxy2xywh(random_boxes(np.random.default_rng(seed), 12, 96, 60))
    found = AnchorLoss(layout, load_hyp()).find_positives(table, Targets(np.arange(12), np.zeros(12, int), boxes))
    cells, wanted = Cells(table.rows[found.row].astype(float)), boxes[found.target]
    assert len(set(found.target)) >= 10
    assert np.allclose(layout.coder.decode(layout.coder.encode(wanted, cells), cells), wanted, atol=1e-2)


def test_pooled_cells_lie_between_their_sources():
    layout = Model("yolov5n-asym9.yaml").layout
    table = layout.table_at(640, 640)
    assert table.extent[:3].tolist() == [[80, 80], [79, 80], [80, 79]]
    last = Cells(table.rows[table.start[2:4] - 1])
    assert layout.coder.decode(np.zeros((2, 4)), last).tolist() == [[632, 636, 40, 20], [636, 632, 20, 40]]


@pytest.mark.parametrize("learned", [False, True])
def test_pools_average_neighbours(learned):
    x = torch.tensor([[[[0.0, 2, 6], [4, 8, 2]]]])
    assert AsymPool(1, "wide", learned)(x).tolist() == [[[[1, 4], [6, 5]]]]
    assert AsymPool(1, "tall", learned)(x).tolist() == [[[[2, 5, 4]]]]


def test_fusion_weights_are_rectified_and_normalised():
    node = FusionNode([1, 1, 1], 2, 1, enlarge=False)
    for edge in node.edges:
        edge.weight.data.fill_(1)
    node.fusion.data = torch.tensor([1.0, 3, -2])
    fused = node.fuse([torch.full((1, 1, 1, 1), value) for value in (2.0, 6.0, 100.0)])
    assert fused.flatten().tolist() == pytest.approx([20 / 4.0001] * 2)


def test_nearest_takes_the_centre_cell_and_two_neighbours():
    table = Model("yolov5n.yaml").layout.table_at(64, 64)
    found = ASSIGNERS["nearest"](table, np.zeros(1, int), np.array([[17.0, 30, 4, 4]]), 4)
    assert sorted(table.rows[found.row, :5].tolist()) == [[1, 3, 8, 10, 13], [2, 3, 8, 10, 13], [2, 4, 8, 10, 13]]


def test_inside_gives_contested_cells_to_the_smaller_box_and_weighs_by_object():
    table = Model("yolov5n-kr.yaml").layout.table_at(64, 64)
    found = ASSIGNERS["inside"](
        table, np.zeros(3, int), np.array([[16.0, 16, 32, 32], [12, 12, 7, 7], [49, 49, 2, 2]]), 4
    )
    first_map = found.row < 64
    cells = [{tuple(c) for c in table.rows[found.row[first_map & (found.target == t)], :2].tolist()} for t in range(3)]
    assert cells == [{(x, y) for x in range(4) for y in range(4)} - {(1, 1)}, {(1, 1)}, {(6, 6)}]
    assert found.weight[first_map & (found.target == 0)].sum() == pytest.approx(3, abs=0.1)


@given(seed=seeds)
def test_ciou_equals_torchvision(seed):
    a, b = torch.tensor(random_boxes(np.random.default_rng(seed), 40)).split(20)
    assert torch.allclose(1 - complete_iou(xyxy2xywh(a), xyxy2xywh(b)), complete_box_iou_loss(a, b), atol=1e-5)


def test_angle_loss_on_paper():
    # Predicted l, t, r, b = 3, 4, 4, 3 gives cos = 24 / 25. The true 3, 4, 3, 4 gives 1, and 3, 4, 12, 5 gives 56 / 65.
    keypoints, predicted = torch.zeros(2, 2), torch.tensor([[-3.0, -4, 4, 3]] * 2)
    true = torch.tensor([[-3.0, -4, 3, 4], [-3, -4, 12, 5]])
    expected = [(2 * (1 - 24 / 25)) ** 2, (2 * (56 / 65 - 24 / 25)) ** 2]
    assert angle_loss(keypoints, predicted, true, 2).tolist() == pytest.approx(expected, rel=1e-4)


def test_angle_loss_is_zero_for_a_perfect_box_wherever_its_keypoint_is():
    boxes = torch.tensor([[10.0, 20, 50, 90]] * 3)
    assert not angle_loss(torch.tensor([[11.0, 80], [30, 55], [49, 21]]), boxes, boxes).any()


@pytest.mark.parametrize("box", [[5, 5, 5, 5], [5, 5, 9, 9], [5, 0, 5, 9], [-1e4, -1e4, 1e4, 1e4]])
def test_angle_loss_has_a_finite_gradient_for_degenerate_boxes(box):
    keypoints, predicted = torch.full((2, 2), 5.0, requires_grad=True), torch.tensor([box] * 2).float().requires_grad_()
    angle_loss(keypoints, predicted, torch.tensor([[0.0, 0, 9, 4], [5, 5, 5, 5]])).sum().backward()
    assert keypoints.grad.isfinite().all() and predicted.grad.isfinite().all()


@pytest.mark.parametrize("cfg", ["yolov5n.yaml", "yolov5n-asym9.yaml"])
def test_objectness_keeps_yolov5s_scale(cfg):
    model = Model(cfg, nc=2)
    grids = [torch.zeros_like(grid) for grid in model(torch.zeros(2, 3, 64, 64))]
    terms = AnchorLoss(model.layout, load_hyp())(grids, Targets.of([(np.zeros(0, int), np.zeros((0, 4)))]))
    assert float(terms["obj"]) == pytest.approx((4 + 1 + 0.4) * math.log(2))
    assert terms["box"] == terms["cls"] == 0


def test_a_new_keypoint_head_draws_its_anchors():
    layout = Model("yolov5n-kr.yaml").layout
    box = layout.coder.decode(np.array(layout.coder.initial), Cells(layout.table_at(64, 64).rows[0]))
    assert xywh2xyxy(box) == pytest.approx([-1, -2.5, 9, 10.5])


@pytest.mark.parametrize("aspect", [(1, 1), (6, 1), (1, 3)])
def test_autoanchor_keeps_each_family_in_shape(aspect):
    sizes = np.exp(np.random.default_rng(0).normal(2, 0.4, (300, 2))) * aspect
    anchors = autoanchor.fit_anchors(sizes, 3, 3, FAMILIES, 4)
    assert shape_family(anchors).tolist() == [[0, 1, 2]] * 3
    assert autoanchor.coverage(sizes, anchors, 4) > 0.99


@pytest.mark.parametrize(
    "cfg", ["yolov5n.yaml", "yolov5n-asym9-kr-al.yaml", "yolov5n-asym9-conv.yaml", "yolo11n-asym9.yaml"]
)
def test_scoring_only_likely_cells_changes_nothing(cfg, tmp_path):
    torch.manual_seed(0)
    model = Model(cfg, nc=30)
    model.train()(torch.rand(2, 3, 64, 64) * 40)  # so that its cells differ
    Checkpoint.of(model.eval()).save(path := tmp_path / "many.pt")
    runner, images = open_runner(path), list(np.random.default_rng(0).integers(0, 256, (2, 96, 128, 3), np.uint8))
    assert runner.info.kind == ("raw" if "conv" in cfg else "deferred")
    planes, conf = torch.from_numpy(to_planes(images)), 0.004 if model.layout.objectness else 0.0001
    with torch.no_grad():
        assert torch.allclose(Ensemble([runner]).decoded(planes), model(planes)[0], atol=1e-3)
        expected = model.layout.candidates(model.blocks(planes), conf)
    for got, wanted in zip(runner.candidates(runner.forward(images), (96, 128), conf), expected, strict=True):
        assert 0 < len(got.boxes) < 700 and np.array_equal(got.families, wanted.families)
        assert np.allclose(got.boxes, wanted.boxes, atol=1e-3) and np.allclose(got.scores, wanted.scores, atol=1e-6)
