"""mAP against pycocotools, and against values worked out on paper."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asymyolo.utils.metrics.matching import match
from asymyolo.utils.metrics.precision import coco_ap, score
from asymyolo.validation.evaluator import scoring_cap, scoring_nms
from tests.helpers import detections, pixel_split, pycocotools_stats, random_boxes


def scene(seed, images=6, objects=8):
    random, labels, found = np.random.default_rng(seed), [], []
    for image in range(images):
        count = random.integers(image == 0, objects)
        crowd = (random.random(count) < 0.2) & (np.arange(count) > 0)
        labels.append(np.c_[random.integers(0, 3, count), random_boxes(random, count), crowd])
        near = np.repeat(labels[-1], 2, axis=0)
        boxes = np.r_[near[:, 1:5] + random.uniform(-1.9, 1.9, (len(near), 4)), random_boxes(random, 5)]
        found.append(np.c_[boxes, random.random(len(boxes)).round(1), np.r_[near[:, 0], random.integers(0, 4, 5)]])
    return labels, found


def oracle(labels, found, cap):
    def entry(image, label, box):
        return {"image_id": image, "category_id": int(label), "bbox": [*box[:2], *(box[2:4] - box[:2])]}

    truth = [
        {**entry(image, row[0], row[1:5]), "iscrowd": int(row[5]), "area": (row[3:5] - row[1:3]).prod()}
        for image, rows in enumerate(labels)
        for row in rows
    ]
    document = {
        "images": [{"id": image} for image in range(len(labels))],
        "categories": [{"id": label} for label in range(4)],
        "annotations": [{**item, "id": number} for number, item in enumerate(truth, 1)],
    }
    results = [{**entry(image, r[5], r[:4]), "score": r[4]} for image, rows in enumerate(found) for r in rows]
    return pycocotools_stats(document, results, cap)


@given(seed=st.integers(0, 10_000), cap=st.sampled_from([2, 100]))
def test_ap_equals_pycocotools(seed, cap):
    labels, found = scene(seed)
    scores = score(match(pixel_split(labels, 4), detections(*found), cap=cap), 4)
    ours = [scores.overall()[3], scores.overall()[2], *list(scores.by_range().values())[:3]]
    assert np.allclose(ours, oracle(labels, found, cap), atol=1e-9, equal_nan=True)


def test_leaving_a_block_out_equals_scoring_the_rest():
    labels, found = scene(1, images=9)
    ap = coco_ap(match(pixel_split(labels, 4), detections(*found)), 4, np.arange(9) // 3)
    rest = coco_ap(match(pixel_split(labels[3:], 4), detections(*found[3:])), 4)
    assert np.allclose(ap[1], rest[0], equal_nan=True)


def test_dense_images_raise_the_cap():
    corners = np.array([(x, y) for x in range(0, 200, 10) for y in range(0, 200, 10)], float)
    boxes = np.c_[corners, corners + 8]
    split = pixel_split([np.c_[np.zeros(400), boxes, np.zeros(400)]], 1)
    cap = scoring_cap(split, scoring_nms(split).max_det)
    assert score(match(split, detections(np.c_[boxes, np.ones(400), np.zeros(400)]), cap=cap), 1).overall()[3] == 1


def test_yolov5s_metric_credits_recall_that_was_never_reached():
    split, half = (
        pixel_split([[[0, 0, 0, 50, 50, 0], [0, 100, 100, 150, 150, 0]]], 1),
        detections([0, 0, 50, 50, 0.9, 0]),
    )
    assert score(match(split, half), 1).overall()[3] == pytest.approx(51 / 101)
    assert score(match(split, half, "yolov5"), 1, "yolov5").overall()[3] == pytest.approx(0.75)


def test_shape_figures_ignore_the_other_shapes():
    split = pixel_split([[[0, 0, 0, 80, 20, 0], [0, 100, 100, 120, 180, 0]]], 1)
    figures = score(match(split, detections([100, 100, 120, 180, 0.9, 0])), 1).by_range()
    assert (figures["tall"], figures["wide"]) == (1, 0) and np.isnan(figures["square"])
