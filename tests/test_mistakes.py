"""The error breakdown, thresholds and suspect labels, against values worked out on paper."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asymyolo.utils.metrics.mistakes import MISTAKES, Kind
from asymyolo.validation.evaluator import score_detections
from asymyolo.validation.findings import Findings
from tests.helpers import detections, pixel_split, random_boxes

A, B, FAR = [0, 0, 40, 40], [100, 0, 140, 40], [0, 150, 40, 190]
NEAR_B = [120, 0, 160, 40]  # IoU 1/3
HALF = 51 / 101  # COCO's AP when half of the labels are found with no mistake: the recalls 0 to 0.5 of its 101


def findings_of(labels, found, nc=2, metric="coco"):
    split, found = pixel_split(labels, nc), detections(*found)
    return Findings.of(split, found, score_detections(split, found, metric, 300))


@pytest.mark.parametrize(
    ("found", "kind", "cost"),
    [
        # Class 0 has the labels A and B. A is found at 0.8.
        ([[*B, 0.9, 1]], Kind.WRONG_CLASS, 1 - HALF),  # mended, it finds B
        ([[*NEAR_B, 0.9, 0]], Kind.LOOSE_BOX, 1 - HALF / 2),  # it also halved the precision at A
        ([[*B, 0.5, 0], [*A, 0.7, 0]], Kind.DUPLICATE, 50 / 101 / 3),  # B is found at precision 2/3
        ([[*B, 0.5, 0], [*FAR, 0.9, 0]], Kind.BACKGROUND, 1 / 3),  # the envelope is 2/3 throughout
        ([], Kind.MISSED, 1 - HALF),
        ([[*B, 0.5, 0], [*FAR, 0.1, 0]], Kind.BACKGROUND, 0),  # after the last right one it costs nothing
        ([[*B, 0.5, 0], [*NEAR_B, 0.9, 0]], Kind.LOOSE_BOX, 1 / 3),  # B is found anyway, so it is only dropped
    ],
)
def test_each_kind_costs_what_it_does_on_paper(found, kind, cost):
    findings = findings_of([[[0, *A, 0], [0, *B, 0]]], [[[*A, 0.8, 0], *found]])
    assert findings.costs[:, 0] == pytest.approx([cost * (other == kind) for other in MISTAKES])
    assert findings.mean_costs[kind] == pytest.approx(cost) and np.isnan(findings.costs[:, 1]).all()
    assert findings.diagnosis.mistakes(0).kinds.tolist() == [kind]


def test_a_wrong_class_and_box_covers_no_label_and_a_crowd_is_no_mistake():
    labels = [[[0, *B, 0], [1, *A, 0], [1, *FAR, 1]]]
    findings = findings_of(labels, [[[*NEAR_B, 0.9, 1], [*FAR, 0.85, 1], [*A, 0.8, 1]]])
    assert findings.diagnosis.mistakes(0).kinds.tolist() == [Kind.CLASS_AND_BOX, Kind.MISSED]
    assert findings.costs[Kind.CLASS_AND_BOX] == pytest.approx([0, 0.5])
    assert findings.costs[Kind.MISSED] == pytest.approx([1, 0])
    assert findings.diagnosis.confusion(0).tolist() == [[0, 0, 0], [0, 1, 1], [1, 0, 0]]


def test_only_the_best_detection_of_a_label_is_mended():
    findings = findings_of([[[0, *B, 0]]], [[[*B, 0.9, 1], [*NEAR_B, 0.8, 0]]])
    assert findings.costs[[Kind.WRONG_CLASS, Kind.LOOSE_BOX], 0] == pytest.approx([1, 0])
    assert findings.diagnosis.confusion(0.85).tolist() == [[0, 0, 0], [1, 0, 0], [0, 0, 0]]


def test_the_best_threshold_is_midway_between_the_right_and_the_wrong():
    labels = [[[0, *A, 0], [1, *B, 0]]] * 5 + [[[2, *A, 0]]]
    found = [[[*A, 0.8, 0], [*FAR, 0.6, 0], [*B, 0.3, 1], [*FAR, 0.1, 1]]] * 5 + [[[*A, 0.9, 2]]]
    scores = findings_of(labels, found, 3).scores
    # In common, 0.1 to 0.3 gives F1 of 2/3, 1 and 1. The last class has too few labels for a threshold of its own.
    assert scores.class_thresholds == pytest.approx([0.7, 0.2, 0.2], abs=0.0011)
    assert scores.by_class()[:, :2].tolist() == [[0.5, 1], [1, 1], [1, 1]]


@given(st.integers(0, 10**6), st.sampled_from(["coco", "yolov5"]))
def test_the_table_the_matrix_and_the_breakdown_agree(seed, metric):
    random, labels, found = np.random.default_rng(seed), [], []
    for count in random.integers(1, 7, 4):
        boxes, classes = random_boxes(random, count), random.integers(3, size=count)
        labels.append(np.c_[classes, boxes, random.random(count) < 0.1])
        seen = random.integers(count, size=random.integers(10))
        said = np.where(random.random(len(seen)) < 0.7, classes[seen], random.integers(3, size=len(seen)))
        found.append(
            np.c_[boxes[seen] + random.normal(0, 9, (len(seen), 2))[:, [0, 1, 0, 1]], random.random(len(seen)), said]
        )
    findings = findings_of(labels, found, 3, metric)
    scores, matrix = findings.scores, findings.confusion
    present, right = scores.present, matrix.diagonal()[:3]
    assert findings.diagnosis.ap50(metric) == pytest.approx(scores.ap[0, :, 0], nan_ok=True)
    assert matrix.sum(0)[:3].tolist() == scores.labels.tolist()
    assert np.count_nonzero(findings.mistakes.detections >= 0) == matrix[:3].sum() - right.sum()
    assert (findings.costs[:, present] >= -1e-9).all()
    if metric == "coco":  # YOLOv5's P and R are interpolated
        assert scores.by_class()[present, 0] == pytest.approx((right / matrix.sum(1)[:3].clip(1))[present])
        assert scores.by_class()[present, 1] == pytest.approx(right[present] / scores.labels[present])


def test_each_way_in_which_a_label_can_be_wrong_is_suspected_once():
    labels = [[[0, *A, 0]], [[1, *B, 0]], [[0, *NEAR_B, 0]], [], [[0, *FAR, 1]], *[[[0, *A, 0]]] * 20, [[0, *FAR, 0]]]
    found = [
        [[*A, 0.9, 0], [*A, 0.2, 1]],
        [[*B, 0.9, 0]],
        [[*B, 0.6, 0]],
        [[*B, 0.7, 0], [*B, 0.6, 1]],
        [[*FAR, 0.9, 0]],
        *[[[*A, 0.9, 0]]] * 20,
        [],
    ]
    suspects = [(one.image, one.kind) for one in findings_of(labels, found).suspects]
    assert suspects == [(1, "wrong class"), (2, "misplaced box"), (3, "missing label"), (25, "nothing there")]


@pytest.mark.parametrize(("found_count", "expected_kinds"), [(20, ["missing label"]), (5, [])])
def test_a_weak_detection_is_suspected_only_if_the_model_is_accurate(found_count, expected_kinds):
    labels = [[], *[[[0, *A, 0]]] * 20]
    found = [[[*B, 0.4, 0]], *[[[*A, 0.9, 0]]] * found_count, *[[]] * (20 - found_count)]
    assert [one.kind for one in findings_of(labels, found).suspects] == expected_kinds
