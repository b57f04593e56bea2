"""The API in a service or a notebook, and tracking."""

import csv
import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

import asymyolo
import detect
from asymyolo.demo import _draw
from asymyolo.detection import sightings
from asymyolo.utils.errors import UserError
from tests.helpers import files, flags, python, write_video


def test_encoded_bytes_give_what_their_file_does(weights, photo):
    model, content = asymyolo.load(weights), photo.read_bytes()
    with photo.open("rb") as file:
        results = model([photo, content, bytearray(content), memoryview(content), io.BytesIO(content), file])
    assert len(results.rows[0]) and all(np.array_equal(rows, results.rows[0]) for rows in results.rows)
    for bad, message in ((b"", "empty"), (b"<html>", "not an image"), (content[:900], "truncated")):
        with pytest.raises(UserError, match=message):
            model(bad)


def test_a_folder_and_a_video_are_lazy_and_give_what_detect_does(weights, shapes, tmp_path, monkeypatch):
    folder, model, read = shapes.parent / "images" / "train", asymyolo.load(weights), []
    video = write_video(tmp_path / "v.avi", [cv2.imread(str(path)) for path in sorted(folder.iterdir())])
    for source in (folder, video):
        run = detect.run(weights=weights, source=source, save_csv=True, nosave=True, project=tmp_path)
        table = [row[1:] for row in csv.reader((run / "predictions.csv").open())][1:]
        rows = [
            [one["name"], f"{one['confidence']:.2f}", *map(str, (r.frame, round(r.time, 3)) if r.frame else ("", ""))]
            + [str(round(one[edge])) for edge in ("xmin", "ymin", "xmax", "ymax")]
            for r in model(source)
            for one in r.records()[0][::-1]
        ]
        assert rows == [row[:-1] for row in table] and len(rows) > 24
    assert table[-1][2:4] == ["24", "2.3"]

    real = sightings.read_image
    monkeypatch.setattr(sightings, "read_image", lambda path: (read.append(path), real(path))[1])
    stream = model(folder, conf=0.5)
    assert not read and next(stream).files == ["000.jpg"]
    stream.close()
    assert len(read) < 12


def test_a_bad_file_in_a_folder_is_an_error_after_the_others(weights, dataset):
    (dataset / "images/val/001.jpg").write_text("no image")
    seen = []
    with pytest.raises(UserError, match=r"1 of 4 files .*001\.jpg"):
        seen.extend(results.files[0] for results in asymyolo.load(weights)(dataset / "images/val"))
    assert seen == ["000.jpg", "002.jpg", "003.jpg"]


def test_settings_for_one_call_do_not_leak_between_threads(weights, photo):
    model = asymyolo.load(weights, size=128)
    choices = [{}, {"conf": 0.001}, {"classes": ["oval"], "conf": 0.01}, {"size": 64}, {"max_det": 1, "augment": True}]
    expected = [asymyolo.load(weights, **{"size": 128, **own})(photo).rows[0] for own in choices]
    with ThreadPoolExecutor(5) as pool:
        got = list(pool.map(lambda own: model(photo, **own).rows[0], choices * 8))
    assert all(np.array_equal(rows, wanted) for rows, wanted in zip(got, expected * 8))
    assert (
        len(asymyolo.load(weights, conf=0.999)(photo, conf={"oval": 0.9999}, classes=[torch.tensor(0), 1]).rows[0]) == 0
    )
    assert len({rows.tobytes() for rows in expected}) == 5 and model(photo).s == (1, 3, 128, 128) and model.conf == 0.25
    with pytest.raises(UserError, match="the valid names are size, conf"):
        model(photo, confidence=0.5)


def test_results_as_json_label_files_and_in_a_notebook(weights, photo, tmp_path, monkeypatch):
    model = asymyolo.load(weights)
    model.names = ["<script>"] * 3
    results = model([photo, np.zeros((40, 96, 3), np.uint8)])
    first, second = json.loads(results.to_json())
    assert first["detections"] == results.pandas().xyxy[0].to_dict("records") != []
    assert second == {"file": "image1.jpg", "width": 96, "height": 40, "detections": []}
    saved = files(results.save_txt(save_conf=True, save_dir=tmp_path / "out"))
    assert np.loadtxt(io.BytesIO(saved["labels/000.txt"]))[:, [1, 2, 3, 4, 5, 0]] == pytest.approx(
        results.xywhn[0], abs=1e-5
    )
    assert saved["labels/image1.txt"] == b""

    shown, page = [], results._repr_html_()
    assert page.count("<img") == 2 and "&lt;script&gt;" in page and "<script" not in page
    display = SimpleNamespace(display=lambda bundle, raw: shown.append(bundle))
    notebook = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1), display=display)
    monkeypatch.setitem(sys.modules, "IPython", notebook)
    results.show()
    assert shown == [{"text/html": page}]


def test_supervision_reads_results(weights, photo):
    results = asymyolo.load(weights)(photo)
    found = pytest.importorskip("supervision").Detections.from_yolov5(results)
    assert len(found) and np.array_equal(np.c_[found.xyxy, found.confidence, found.class_id], results.rows[0])


def crossing(path):
    """Two boxes cross, a triangle goes behind a pillar for half a second, and an oval comes late."""
    frames = []
    for frame in range(90):
        image, step = np.full((192, 288, 3), 50, np.uint8), 5 + round(2.7 * frame)
        _draw(image, 0, [step, 10, step + 26, 36], [255, 80, 80])
        _draw(image, 0, [262 - step, 18, 288 - step, 44], [80, 255, 80])
        if not 38 <= frame < 53:
            _draw(image, 2, [step, 80, step + 28, 108], [80, 80, 255])
        if frame > 30:
            _draw(image, 1, [250 - 2 * frame, 140, 282 - 2 * frame, 164], [255, 255, 80])
        frames.append(image)
    return write_video(path, frames, 30)


def test_objects_that_cross_or_hide_are_counted_once(weights, tmp_path):
    pytest.importorskip("trackers")
    video, more = crossing(tmp_path / "v.avi"), {"save-csv": True, "save-txt": True}
    printed = python(
        "detect.py", *flags(weights=weights, source=video, imgsz=288, track=True, project=tmp_path, **more)
    ).stdout
    counts = dict(list(csv.reader((tmp_path / "exp/counts.csv").open()))[1:])
    assert counts == {"box": "2", "triangle": "1", "oval": "1"} and "Distinct objects: 2 boxs, " in printed
    rows = [row for row in csv.DictReader((tmp_path / "exp/predictions.csv").open()) if row["ID"]]
    for number in {row["ID"] for row in rows}:  # each keeps to its own line: they did not swap as they crossed
        tops = [int(row["ymin"]) for row in rows if row["ID"] == number]
        assert abs(tops[0] - tops[-1]) <= 3
    assert set(np.loadtxt(tmp_path / "exp/labels/v_90.txt")[:, 5]) - {-1} == {1, 2, 3, 4}

    stream = asymyolo.load(weights)(video, size=288, track=True)
    *_, last = stream
    assert stream.counts == {name: int(count) for name, count in counts.items()} and set(last.ids[0]) >= {1, 2, 3, 4}
    (folder := tmp_path / "frames").mkdir()
    for results in asymyolo.load(weights)(video):
        cv2.imwrite(str(folder / f"{results.frame}.png"), results.ims[0][..., ::-1])
    frames = asymyolo.load(weights)(folder, size=288, track=True)
    assert [one.files[0] for one in frames][:3] == ["1.jpg", "2.jpg", "3.jpg"] and frames.counts == stream.counts
    ids, last.pred[0] = last.ids[0], last.pred[0][1:]
    assert [one["id"] for one in last.records()[0]] == ids[1:]
