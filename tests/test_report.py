"""report.html and its tables, the thresholds that weights carry, and pre-labelling."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import asymyolo
import detect
import export
import train
import val
from asymyolo.demo import make_dataset
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.images import read_image
from tests.browser import browser_page
from tests.helpers import STORED, assert_same_rows, files, flags, python, read_split, write_video

HOSTILE = ["</script><script>window.hacked=1</script>", "=1+1 <img src=x onerror='window.hacked=1'>", "魚 FINDINGS $&"]


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def renamed(weights, **changes):
    torch.save({**torch.load(weights, weights_only=True), **changes}, weights)
    return weights


def test_the_page_agrees_with_the_table_and_keeps_names_as_text(weights, tmp_path):
    data = make_dataset(tmp_path / "set", 0, 30, 96)
    data.write_text(json.dumps({"val": "images/val", "names": HOSTILE}, ensure_ascii=False), encoding="utf-8")
    odd = "<img src=x onerror=window.hacked=1>"
    (data.parent / "images/val/000.jpg").rename(data.parent / f"images/val/{odd}.jpg")  # and it loses its labels
    printed = python("val.py", *flags(weights=renamed(weights, names=HOSTILE), data=data, project=tmp_path)).stdout
    threshold = re.search(r"P and R are at IoU 0.5 and confidence ([\d.]+)", printed)[1]
    rows = {name: re.search(re.escape(name) + r" +30 +(\d+) +(\S+) +(\S+)", printed).groups() for name in HOSTILE}
    mistakes = table(tmp_path / "exp" / "mistakes.csv")
    assert {float(row["confidence"]) for row in mistakes} == {float(threshold)}
    assert f"'{HOSTILE[1]}" in [row["class"] for row in table(tmp_path / "exp" / "classes.csv")]

    with browser_page() as page:
        trouble = []
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: trouble.append(request.url) if not request.url.startswith("data:") else None)
        page.goto(address := (tmp_path / "exp" / "report.html").as_uri())

        def cells(part):
            return page.eval_on_selector_all(
                f"#{part} tr", "rows => rows.map(r => [...r.cells].map(c => c.textContent))"
            )

        assert set(page.locator(".at").all_text_contents()) == {f"confidence {threshold} and IoU 0.5"}
        by_class, matrix = {row[0]: row for row in cells("classes")}, np.array(cells("confusion"))[1:, 1:].astype(int)
        for label, name in enumerate(HOSTILE):
            figures = [
                matrix[:, label].sum(),
                *(matrix[label, label] / part.sum() for part in (matrix[label], matrix[:, label])),
            ]
            assert list(map(float, rows[name])) == pytest.approx(figures, abs=1e-4)
            assert list(map(float, by_class[name][1:4])) == pytest.approx(figures, abs=6e-4)
        *kinds, localization = cells("costs")[1:]
        assert sum(int(row[3]) for row in kinds) == len(mistakes)
        assert localization[0] == "localization" and float(localization[1]) > 0

        assert f"{odd}.jpg" in page.locator("#suspects figcaption").first.text_content() + page.inner_text("#worst")
        page.select_option("#kind", label="background")
        page.select_option("#class", label=HOSTILE[2])
        wanted = {
            row["image"] for row in mistakes if (row["kind"], row["detected class"]) == ("background", HOSTILE[2])
        }
        assert set(page.locator("#worst b").all_text_contents()) == wanted and wanted
        assert page.evaluate("window.hacked") is None and trouble == [address]


def test_noplots_skips_the_report_and_an_unlabelled_split_has_one(weights, dataset, tmp_path):
    val.run(weights=weights, data=dataset, project=tmp_path, name="none", noplots=True)
    assert not files(tmp_path / "none")
    shutil.copytree(dataset / "images/val", dataset / "images/test")
    (dataset / "data.yaml").write_text((dataset / "data.yaml").read_text() + "test: images/test\n")
    val.run(weights=weights, data=dataset, project=tmp_path, task="test")
    assert {row["kind"] for row in table(tmp_path / "exp" / "mistakes.csv")} == {"background"}


def test_planted_faults_lead_the_suspects(weights, tmp_path):
    data, planted = make_dataset(tmp_path / "set", 0, 48, 96), set()
    for turn, path in enumerate(sorted(data.parent.glob("labels/val/*.txt"))[::4]):
        rows = np.loadtxt(path, ndmin=2)
        rows[0] += [[0] * 5, [1, 0, 0, 0, 0], [0, np.sign(0.5 - rows[0, 1]) * 0.45 * rows[0, 3], 0, 0, 0]][turn % 3]
        rows[0, 0] %= 3
        np.savetxt(path, rows[turn % 3 == 0 :], "%g")
        planted.add((f"{path.stem}.jpg", ["missing label", "wrong class", "misplaced box"][turn % 3]))
    val.run(weights=weights, data=data, project=tmp_path)
    first = {(row["image"], row["kind"]) for row in table(tmp_path / "exp" / "suspects.csv")[: len(planted)]}
    assert len(first & planted) >= 0.75 * len(planted)  # the tiny model is itself wrong at times


def test_training_stores_the_thresholds_of_its_report(weights, shapes, tmp_path):
    train.run(weights=weights, data=shapes, epochs=1, project=tmp_path)
    stored = torch.load(tmp_path / "exp/weights/best.pt", weights_only=True)["thresholds"]
    assert stored == [float(row["best confidence"]) for row in table(tmp_path / "exp" / "classes.csv")]
    assert torch.load(tmp_path / "exp/weights/last.pt", weights_only=True)["thresholds"] == stored


def test_thresholds_for_each_class_work_in_every_interface(shapes, tmp_path):
    weights, photos = shutil.copy(STORED / "format3.pt", tmp_path), sorted(shapes.parent.glob("images/val/*"))
    own = np.array(torch.load(weights, weights_only=True)["thresholds"])
    everything = np.concatenate(asymyolo.load(weights, conf=0.001)(photos).rows)
    assert len(set(own)) == 3

    def above(thresholds, classes=(0, 1, 2)):
        labels = everything[:, 5].astype(int)
        return everything[(everything[:, 4] > np.array(thresholds)[labels]) & np.isin(labels, classes)]

    for settings, wanted in [
        ({"conf": "auto"}, above(own)),
        ({"conf": {"oval": 0.02, 2: 0.99}}, above([0.25, 0.02, 0.99])),
        ({"conf": ["auto", {"Oval": 0.02}], "classes": ["oval", 0]}, above([own[0], 0.02, own[2]], (0, 1))),
    ]:
        assert_same_rows(np.concatenate(asymyolo.load(weights, **settings)(photos).rows), wanted, 1e-3)
    for name, settings in [("onnx", {}), ("torchscript", {}), ("onnx", {"nms": True, "conf_thres": "auto"})]:
        (path,) = export.run(weights=weights, include=name, **settings)
        model = asymyolo.load(path, **({} if settings else {"conf": "auto"}))
        assert_same_rows(np.concatenate(model(photos).rows), above(own), 0.01)

    options = {"conf-thres": ["0.9", "oval=0.02"], "classes": ["oval", "triangle"], "save-csv": True}
    python("detect.py", *flags(weights=weights, source=photos[0].parent, project=tmp_path, **options))
    said = sorted(row["Prediction"] for row in table(tmp_path / "exp" / "predictions.csv"))
    assert said == sorted(["", "oval", "triangle"][int(label)] for label in above([1, 0.02, 0.9])[:, 5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conf_thres": "auto"}, "these weights hold no thresholds"),
        ({"conf_thres": "ovel=0.3"}, "no class 'ovel'; the nearest valid name is 'oval'"),
        ({"conf_thres": "oval=30"}, "must be a number from 0 to 1"),
        ({"classes": [3]}, "classes are 0 to 2"),
    ],
)
def test_a_wrong_class_or_threshold_is_named(options, message, weights, photo, tmp_path):
    with pytest.raises(UserError, match=message):
        detect.run(weights=weights, source=photo, project=tmp_path, **options)
    assert not (tmp_path / "exp").exists()


def test_prelabels_read_back_as_the_detections(weights, shapes, tmp_path):
    formats, names = ["coco", "voc", "yolo", "darknet"], ["a <b> & c", "Ölfass", "no"]
    source = shutil.copytree(shapes.parent / "images", tmp_path / "new")
    shutil.move(source / "train", source / "cam 1"), shutil.move(source / "val", source / "cam 2")
    Image.new("RGB", (96, 96)).save(source / "empty.png")
    weights = renamed(weights, names=names)
    detect.run(weights=weights, source=f"{source}/**/*", save_labels=formats, project=tmp_path)
    for name in formats:
        folder = tmp_path / "exp" / f"dataset-{name}"
        split, found = read_split(folder, "all"), asymyolo.load(weights)
        assert len(split) == 37 and sorted(split.names) == sorted(names)
        for image, rows in enumerate(found(split.paths).rows):
            objects = split.objects(image)
            labels = [names.index(split.names[label]) for label in objects.classes]
            assert_same_rows(np.c_[objects.boxes, labels], rows[:, [0, 1, 2, 3, 5]], 2e-3)
        assert any(b"model-labelled" in content for content in files(folder).values())
        same = {"conf_thres": 0.25, "iou_thres": 0.45, "square": True, "plots": False}
        assert val.run(weights=weights, data=folder, task="all", project=tmp_path / "val", **same).figures[3] > 0.97


def test_prelabels_of_a_video_and_corrections_are_kept(weights, shapes, tmp_path):
    frames = [read_image(path) for path in sorted(shapes.parent.glob("images/val/*"))[:4]]
    options = {"weights": weights, "source": write_video(tmp_path / "cam.avi", frames), "project": tmp_path}
    detect.run(**options, save_labels="voc")
    detect.run(**options, save_labels="voc", vid_stride=2, exist_ok=True)
    assert [path.rpartition("/")[2] for path in read_split(tmp_path / "exp/dataset-voc", "all").paths] == [
        "cam_1.jpg",
        "cam_2.jpg",
    ]
    (corrected := tmp_path / "exp/dataset-voc/Annotations/cam_1.xml").write_text("<annotation/>")
    with pytest.raises(UserError, match=r"cam_1\.xml would be overwritten"):
        detect.run(**options, save_labels="voc", exist_ok=True)
    assert corrected.read_text() == "<annotation/>"
