"""The loss against YOLOv5's own, and against values worked out on paper."""

import math

import numpy as np
import pytest
import torch

from asymyolo.models.layout import Layout
from asymyolo.models.yolo import Model
from asymyolo.utils.assign import Targets
from asymyolo.utils.hyps import load_hyp
from asymyolo.utils.loss import AnchorLoss, ComputeLoss, cross_entropy
from asymyolo.utils.maps import PredictionMap
from asymyolo.utils.step_inputs import VariableLength, upload_inputs
from tests.helpers import STORED
from tests.loss_cases import CASES, create_case, differentiate_terms

# yolov5_loss.npz has random head outputs for two 64x96 images, four labels, and what YOLOv5's ComputeLoss (commit
# 5081342f) made of them under hyp.scratch-low.yaml with these changes.
CHANGES = {"plain": {}, "tuned": {"fl_gamma": 1.5, "label_smoothing": 0.1, "cls_pw": 1.3, "obj_pw": 0.7, "anchor_t": 3}}


@pytest.mark.parametrize("name", CHANGES)
def test_values_and_gradients_are_yolov5s(name):
    stored, model = np.load(STORED / "yolov5_loss.npz"), Model("yolov5n.yaml", nc=3)
    model.hyp = CHANGES[name]
    grids = [torch.from_numpy(stored[f"grid{level}"]).float().requires_grad_() for level in range(3)]
    total, terms = ComputeLoss(model)(grids, torch.from_numpy(stored["targets"]))
    total.backward()
    np.testing.assert_allclose(total.detach(), stored[f"{name}_total"], rtol=1e-5)
    np.testing.assert_allclose(terms, stored[f"{name}_terms"], rtol=1e-5)
    for level, grid in enumerate(grids):
        np.testing.assert_allclose(grid.grad, stored[f"{name}_gradient{level}"], rtol=1e-3, atol=1e-7)


def test_focal_loss_on_paper():
    # p = 0.8. A positive has alpha 0.25 and misses by 0.2; a negative has 0.75 and misses by 0.8.
    got = cross_entropy(torch.full((2,), math.log(4)), torch.tensor([1.0, 0]), 1, gamma=2)
    assert got.tolist() == pytest.approx([0.25 * 0.2**2 * -math.log(0.8), 0.75 * 0.8**2 * -math.log(0.2)])


@pytest.mark.parametrize(("ignore_iou", "punished"), [(1.0, 4), (0.7, 4), (0.5, 3), (0.3, 2)])
def test_ignore_iou_on_paper(ignore_iou, punished):
    # Four cells in a row draw 32 px boxes 8 px apart, and the object is the first's box: IoU 1, 3/5, 1/3 and 1/7.
    # With a logit of 0 every cell costs ln 2 whatever its target, and the positive is never excused.
    layout = Layout((PredictionMap(0, 8, (32, 32)),), 1, "darknet", "centre", ignore_iou=ignore_iou)
    targets = Targets(np.zeros(1, int), np.zeros(1, int), np.array([[4, 4, 32, 32]], np.float32))
    terms = AnchorLoss(layout, load_hyp())([torch.zeros(1, 1, 1, 4, 6)], targets)
    assert float(terms["obj"]) == pytest.approx(4 * punished / 4 * math.log(2))


def test_gains_are_scaled_on_paper():
    gains = AnchorLoss.from_nominal_gains(Model("yolov5n6.yaml", nc=20).layout, load_hyp(), 320).hyp
    assert (gains.box, gains.cls, gains.obj) == pytest.approx((0.05 * 3 / 4, 0.5 / 4 * 3 / 4, 1 / 4 * 3 / 4))


def compute_padded_terms(loss, grids, targets):
    """Append zero rows to every variable-length array, as a CUDA graph does."""
    padded = {
        name: np.concatenate([value.rows, np.zeros((700, *value.rows.shape[1:]), value.rows.dtype)])
        if isinstance(value, VariableLength)
        else value
        for name, value in loss.assign(loss.layout.table(grids), targets).items()
    }
    return loss.compute(grids, upload_inputs(padded, torch.device("cpu")))


@pytest.mark.parametrize("case", CASES)
def test_terms_and_gradients_equal_those_of_release_09c1578_with_and_without_padding(case):
    head, hyp, grids, targets = create_case(case)
    loss = head.loss_class.from_nominal_gains(head.layout, hyp, 128)
    stored = np.load(STORED / "release_losses.npz")
    expected_gradient = stored[f"{case} gradient"]
    for terms in (loss(grids, targets), compute_padded_terms(loss, grids, targets)):
        values, gradient = differentiate_terms(terms, grids)
        np.testing.assert_allclose(values, stored[f"{case} terms"], rtol=1e-5)
        assert abs(gradient - expected_gradient).max() <= 1e-5 * abs(expected_gradient).max()


@pytest.mark.parametrize(
    "case", ["yolov4.yaml", "yolov5n-kr-al.yaml tuned", "yolo11n-kr-al.yaml tuned", "yolo26n.yaml"]
)
def test_a_batch_of_only_padding_has_the_loss_of_a_batch_without_objects(case):
    head, hyp, grids, targets = create_case(case)
    loss = head.loss_class.from_nominal_gains(head.layout, hyp, 128)
    no_targets = targets[np.arange(0)]
    expected = differentiate_terms(loss(grids, no_targets), grids)
    for actual, unpadded in zip(differentiate_terms(compute_padded_terms(loss, grids, no_targets), grids), expected):
        assert np.isfinite(actual).all()
        np.testing.assert_allclose(actual, unpadded, rtol=1e-6)
