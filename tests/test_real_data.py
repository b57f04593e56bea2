"""Official weights and real data, against YOLOv5's outputs, pycocotools and the paper's counts."""

import csv
import json
import shutil
import tarfile

import cv2
import numpy as np
import pytest
import torch

import detect
import export
import train
import val
from asymyolo.models.weights.model_loader import load_model
from asymyolo.training.run_folder import read_results
from asymyolo.utils.datasets.records import Objects, Split, Vocabulary
from asymyolo.utils.datasets.yolo import read_yolo
from asymyolo.validation.evaluator import shape_subset
from tests.helpers import SHARED, needs_data, pycocotools_stats, read_split

pytestmark = needs_data
WEIGHTS, COCO100 = SHARED / "yolov5n.pt", SHARED / "coco100/data.yaml"
STOCK_AP = 0.2953


def ap(tmp_path, weights=WEIGHTS, data=COCO100, **more):
    return val.run(weights=weights, data=data, project=tmp_path, plots=False, **more).figures[3]


def test_the_forward_pass_is_yolov5s():
    reference = np.load(SHARED / "reference/forward.npz")
    image = torch.from_numpy(reference["image"]).float() / 255
    output = load_model(WEIGHTS)(image.reshape(-1, *image.shape[-3:]))[0].detach().numpy()
    assert (abs(output - reference["output"]) <= 1e-3 * np.maximum(abs(reference["output"]), 1)).all()


def test_detections_are_yolov5s(tmp_path):
    folder = detect.run(
        weights=WEIGHTS,
        source=SHARED / "coco100/images/val",
        project=tmp_path,
        save_txt=True,
        save_conf=True,
        nosave=True,
    )
    ours = {path.stem: np.loadtxt(path, ndmin=2) for path in folder.glob("labels/*")}
    _, *reference = csv.reader((SHARED / "reference/detect_coco100.csv").read_text().splitlines())
    found = sum(abs(ours[image] - np.array(row, float)).max(1).min() <= 0.005 for image, *row in reference)
    print(found, sum(map(len, ours.values())))
    assert found >= 0.99 * 399 and sum(map(len, ours.values())) - found <= 0.01 * 399


def test_val_equals_pycocotools_on_a_coco_file_with_crowds(tmp_path):
    labels = next(SHARED.glob("coco100/annotations/*.json"))
    (data := tmp_path / "data.yaml").write_text(f"val: {{images: {SHARED / 'coco100/images/val'}, labels: {labels}}}")
    ours, truth = ap(tmp_path, data=data, save_json=True), json.loads(labels.read_text())
    assert any(item["iscrowd"] for item in truth["annotations"])
    results = json.loads((tmp_path / "exp/yolov5n_predictions.json").read_text())
    assert ours == pytest.approx(pycocotools_stats(truth, results)[0], abs=1e-6)


def test_val_gives_yolov5s_figure_under_its_metric(tmp_path):
    assert ap(tmp_path, metric="yolov5") == pytest.approx(0.287, abs=0.001)


@pytest.mark.parametrize(("cfg", "share"), [(None, 0.999), ("yolov5n-asym9.yaml", 0.88), ("yolov5n-kr-al.yaml", 0.7)])
def test_a_new_head_keeps_most_of_the_ap_with_no_training(tmp_path, cfg, share):
    assert ap(tmp_path, cfg=cfg) >= share * STOCK_AP


def test_exports_score_as_the_checkpoint(tmp_path):
    weights = shutil.copy(WEIGHTS, tmp_path)
    expected = ap(tmp_path, imgsz=320, square=True)
    for more, tolerance in (({}, 0.003), ({"int8": True, "data": COCO100}, 0.02)):
        (path,) = export.run(weights=weights, include="onnx", imgsz=320, **more)
        assert ap(tmp_path, path) == pytest.approx(expected, abs=tolerance)


def test_tiles_at_least_double_the_ap_on_large_images(tmp_path):
    split, rows = read_split(COCO100), []
    canvas = np.full((2560, 2560, 3), 114, np.uint8)
    for index in range(16):
        image, corner, objects = (
            cv2.imread(split.paths[index]),
            np.multiply(divmod(index, 4), 640),
            split.objects(index),
        )
        canvas[corner[1] : corner[1] + image.shape[0], corner[0] : corner[0] + image.shape[1]] = image
        boxes = (objects.boxes + np.tile(corner, 2)) / 2560
        rows.append(np.c_[objects.classes, (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    cv2.imwrite(str(tmp_path / "large.jpg"), canvas)
    np.savetxt(tmp_path / "large.txt", np.concatenate(rows))
    (data := tmp_path / "data.yaml").write_text(json.dumps({"val": "large.jpg", "names": split.names}))
    assert ap(tmp_path, data=data, tile=True) >= 2 * ap(tmp_path, data=data) > 0


def test_the_papers_subset_counts(tmp_path):
    with tarfile.open(SHARED / "coco_val2017_labels.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    each = [read_yolo(str(path), Vocabulary([], 80)).rows for path in tmp_path.rglob("*.txt")]
    rows, starts = np.array([row for rows in each for row in rows]), np.r_[0, np.cumsum(list(map(len, each)))]
    split = Split([], [""] * len(each), np.ones((len(each), 2)), Objects.from_table(rows), starts)
    square, wide, tall = (shape_subset(split, family) for family in ("square", "wide", "tall"))
    assert (len(square), len(wide), len(wide.labels), len(tall), len(tall.labels)) == (2988, 3158, 8522, 4061, 21578)


@pytest.mark.parametrize("cfg", ["yolov5n-asym9.yaml", "yolov5n-kr-al.yaml"])
def test_a_short_fine_tuning_learns_blood_cells(tmp_path, cfg):
    train.run(
        cfg=cfg,
        weights=WEIGHTS,
        data=SHARED / "bccd/data.yaml",
        imgsz=192,
        epochs=3,
        project=tmp_path,
        noplots=True,
        noval=True,
    )
    assert read_results(tmp_path / "exp/results.csv")[-1]["metrics/mAP_0.5"] > 0.5
