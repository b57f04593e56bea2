"""Datasets as users bring them."""

import io
import json
import os
import shutil
import tarfile
import time
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import train
from asymyolo.utils.datasets import scan
from asymyolo.utils.datasets.entries import dataset_names
from asymyolo.utils.datasets.records import ERROR, Vocabulary
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.datasets.yolo import read_yolo
from asymyolo.utils.errors import UserError
from asymyolo.utils.pictures.drawing import draw_detections
from asymyolo.utils.pictures.fonts import legible
from tests.helpers import ROOT, SHARED, TINY, detections, needs_data, read_split, serve

NAMES = "names: [box, oval, triangle]\n"


def with_yaml(folder, text):
    (folder / "data.yaml").write_text(text, encoding="utf-8")
    return folder / "data.yaml"


def with_label(folder, content, split="val"):
    (folder / "labels" / split / "000.txt").write_bytes(content.encode())
    return folder / "data.yaml"


def first_rows(data):
    split = read_split(data)
    return split.labels.to_table()[: split.starts[1], :5].round(6).tolist()


def kinds(split):
    return Counter(problem.kind for problem in split.problems)


@pytest.mark.parametrize(
    "entry", ["val: images/val", "val: ../images/val", "path: images\nval: val", r"val: .\images\val"]
)
def test_relative_paths_work_from_any_folder(dataset, entry, monkeypatch):
    monkeypatch.chdir("/")
    data = with_yaml(dataset, f"{entry}\ntest: ../test/images\n{NAMES}")
    assert len(scan.load_splits(DataSpec(data), ["val"], check_all=True)[0]) == 4


def test_a_missing_split_lists_what_was_tried(dataset):
    with pytest.raises(UserError) as refusal:
        read_split(with_yaml(dataset, f"val: gone\n{NAMES}"))
    assert f"tried {dataset / 'gone'}, {ROOT / 'gone'}" in str(refusal.value)


def test_names_as_list_or_map(dataset):
    for names in ("[no, 007, 猫]", "{1: 007, 0: no, 2: 猫}"):
        assert dataset_names(DataSpec(with_yaml(dataset, f"\ufeffnames: {names}\r\nnc: 3"))) == ["no", "007", "猫"]
    with pytest.raises(UserError, match="nc is 2, but there are 3"):
        dataset_names(DataSpec(with_yaml(dataset, f"nc: 2\n{NAMES}")))


def test_names_in_any_script_are_legible():
    (box,) = detections([5, 40, 90, 90, 1, 0])
    drawn = {draw_detections(np.zeros((99, 99, 3), np.uint8), box, [n]).tobytes() for n in ("кот", "пёс", "猫", "犬")}
    assert len(drawn) == 4 and legible("кот")[0] == "кот"


@pytest.mark.parametrize("script", ["touch {}", "open('{}', 'w')", "https://127.0.0.1/a.zip; touch {}"])
def test_download_scripts_are_never_run(dataset, script):
    with pytest.raises(UserError, match="never run"):
        read_split(with_yaml(dataset, f"val: gone\n{NAMES}download: |\n  {script.format(dataset / 'ran')}"))
    assert not (dataset / "ran").exists()


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_downloaded_or_given_directly(dataset, tmp_path, kind, monkeypatch):
    archive = Path(shutil.make_archive(str(tmp_path / "packed"), kind, tmp_path, "set"))
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    with serve(tmp_path) as address:
        data = with_yaml(home, f"path: {home / 'set'}\nval: images/val\n{NAMES}download: {address}/{archive.name}")
        assert read_split(data).digest() == read_split(archive).digest() == read_split(dataset / "data.yaml").digest()


def test_an_archive_cannot_write_outside_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("../../../escaped", "")
    with tarfile.open("b.tar", "w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("link/escaped"), io.BytesIO())
    for name in ("a.zip", "b.tar"):
        with pytest.raises(UserError, match="outside"):
            DataSpec(name)
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    "content",
    ["\ufeff1 0.5 0.5 0.2 0.4\r\n", "\n1\t0.5  0.5\t0.2 0.4  \n\n", "1.0 5e-1 .5 0.2 4E-1", "1 0.5 0.5 0.2 0.4 0.87\r"],
)
def test_label_files_as_saved_by_any_tool(dataset, content):
    assert first_rows(with_label(dataset, content)) == [[1, 0.4, 0.3, 0.6, 0.7]]


def test_list_files_as_saved_by_any_tool(dataset):
    lines = ["\ufeff.\\images\\val\\000.jpg ", "", "images/val/001.jpg\t", f'"{dataset}/images/val/002.jpg"']
    (dataset / "val.txt").write_bytes("\r\n".join(lines).encode())
    split = read_split(with_yaml(dataset, f"val: val.txt\n{NAMES}"))
    assert [Path(path).stem for path in split.paths] == ["000", "001", "002"] and not split.problems


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0,0.5,0.5,0.2,0.2", "commas"),
        ("0 0,5 0,5 0,2 0,2", "commas"),
        ("0 48 48 20 20", "pixels"),
        ("box 0.5 0.5 0.2 0.2", "not its name"),
        ("0 nan 0.5 0.2 0.2", "NaN"),
        ("3 0.5 0.5 0.2 0.2", "start from 1"),
        ("0 0.5 0.5 0.2", "needs 5"),
    ],
)
def test_bad_rows_in_any_split_are_refused_before_training(dataset, tmp_path, row, message):
    for split in ("train", "val"):
        data = with_label(dataset, f"0 0.5 0.5 0.2 0.2\n{row}", split)
    with pytest.raises(UserError, match=rf"000.txt, line 2: .*{message}.*in 2 files"):
        train.run(data=data, cfg=TINY, weights="", project=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def test_an_unused_test_split_is_checked_too(dataset):
    shutil.copytree(dataset / "images/val", dataset / "images/test")
    (dataset / "images/test/000.txt").write_text("7 0.5 0.5 0.2 0.2")
    with pytest.raises(UserError, match="class 7"):
        scan.load_splits(
            DataSpec(with_yaml(dataset, f"val: images/val\ntest: images/test\n{NAMES}")), ["val"], check_all=True
        )


def test_loose_boxes_are_tidied_and_counted(dataset, capsys):
    data = with_label(dataset, "0 0.5 0.5 1.002 0.4\n1 0.5 0.5 0 0.1\n2 0.5 0.5 0.2 0.2\n2 0.5 0.5 0.2 0.2")
    assert first_rows(data) == [[0, 0, 0.3, 1, 0.7], [2, 0.4, 0.4, 0.6, 0.6]]
    printed = capsys.readouterr().out
    assert all(f"{note}: 1" in printed for note in ("clipped to the image", "dropped", "counted once"))


def test_polygons_and_boxes_are_decided_row_by_row(dataset):
    data = with_label(dataset, "0 0.1 0.2 0.5 0.1 0.3 0.6\n1 0.5 0.5 0.2 0.2")
    assert first_rows(data) == [[0, 0.1, 0.1, 0.5, 0.6], [1, 0.4, 0.4, 0.6, 0.6]]


@given(
    boxes=st.lists(st.tuples(*[st.integers(30, 70)] * 2, *[st.integers(1, 50)] * 2), unique=True),
    gap=st.sampled_from([" ", "\t", "  "]),
    end=st.sampled_from(["\n", "\r\n", " \n\n"]),
    form=st.sampled_from(["{}", "{:e}", "{:.6f}"]),
)
def test_any_spelling_of_any_boxes_reads_back(tmp_path_factory, boxes, gap, end, form):
    path = tmp_path_factory.getbasetemp() / "spelled.txt"
    path.write_bytes("".join(gap.join(["0", *(form.format(v / 100) for v in box)]) + end for box in boxes).encode())
    expected = [(x - w / 2, y - h / 2, x + w / 2, y + h / 2) for x, y, w, h in boxes]
    assert np.allclose([np.multiply(row[1:5], 100) for row in read_yolo(str(path), Vocabulary([], 1)).rows], expected)


@given(text=st.text("0123456789 .,-einaf\n", max_size=40))
def test_no_row_is_lost_without_a_word(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "noise.txt").write_text(text)
    labels = read_yolo(str(path), Vocabulary([], 5))
    dropped = sum(problem.kind in (ERROR, "zero", "repeated") for problem in labels.problems)
    assert len(labels.rows) + dropped == sum(bool(line.strip()) for line in text.split("\n"))


def test_odd_files_are_counted_apart(dataset):
    labels, images = dataset / "labels/val", dataset / "images/val"
    (labels / "000.txt").rename(labels / "000.jpg.txt")
    (labels / "001.txt").write_text("")
    (labels / "classes.txt").write_text("box\n")
    shutil.copy(images / "002.jpg", images / "002.png")
    (images / "._003.jpg").write_bytes(b"\0\5\x16\7")
    (images / "cut.jpg").write_bytes((images / "003.jpg").read_bytes()[:900])
    (images / "empty.jpg").touch()
    split = read_split(dataset / "data.yaml")
    assert kinds(split) == {
        "missing": 1,
        "empty": 1,
        "orphan": 1,
        "class list": 1,
        "shared": 2,
        "hidden": 1,
        "unreadable": 2,
    }
    assert len(split) == 5


def test_no_labels_at_all_shows_where_they_were_sought(dataset):
    shutil.rmtree(dataset / "labels")
    with pytest.raises(UserError, match=r"images/val/000.jpg were sought in .*labels/val/000.txt"):
        read_split(dataset / "data.yaml")


def test_changes_are_seen_and_nothing_is_written_into_the_dataset(dataset, monkeypatch):
    data, label = with_label(dataset, "0 0.5 0.5 0.2 0.2"), dataset / "labels/val/000.txt"
    files, stamp = sorted(dataset.rglob("*")), label.stat()
    time.sleep(0.2)
    first_rows(data)
    with monkeypatch.context() as patch:
        patch.setattr(scan, "probe_image", None)  # a second scan opens no image
        assert first_rows(data)[0][0] == 0
    label.write_text("1 0.5 0.5 0.2 0.2")
    os.utime(label, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    time.sleep(0.2)
    assert first_rows(data)[0][0] == 1
    from PIL import Image

    Image.new("RGB", (30, 20)).save(dataset / "images/val/000.jpg")
    time.sleep(0.2)
    assert read_split(data).shapes[0].tolist() == [20, 30] and sorted(dataset.rglob("*")) == files


def write_coco(path, prefix="", **changes):
    annotation = {"id": 1, "image_id": 7, "category_id": 5, "bbox": [24, 12, 48, 36], **changes}
    images = [{"id": 7, "file_name": f"{prefix}000.jpg", "width": 96, "height": 96}]
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        json.dumps({"images": images, "annotations": [annotation], "categories": [{"id": 5, "name": "oval"}]})
    )


VOC = """<annotation><size><width>96</width><height>96</height></size><object><name>{}</name>
<bndbox><xmin>24</xmin><ymin>12</ymin><xmax>72</xmax><ymax>48</ymax></bndbox></object></annotation>"""


@pytest.mark.parametrize(
    ("entry", "labels", "prefix"),
    [
        ("images/val/_annotations.coco.json", "images/val/_annotations.coco.json", ""),
        ("{images: images/val, labels: annotations/instances_val.json}", "annotations/instances_val.json", ""),
        ("result.json", "result.json", "images\\val\\"),
        ("{images: images/val, labels: xml}", "xml/000.xml", ""),
        ("images/val", "images/val/000.xml", ""),
    ],
    ids=["Roboflow", "CVAT", "Label Studio", "LabelImg apart", "LabelImg beside"],
)
def test_the_exports_of_labelling_tools(dataset, entry, labels, prefix):
    shutil.rmtree(dataset / "labels")
    write_coco(dataset / labels, prefix)
    if labels.endswith(".xml"):
        (dataset / labels).write_text(VOC.format("oval"))
    assert first_rows(with_yaml(dataset, f"val: {entry}\n{NAMES}")) == [[1, 0.25, 0.125, 0.75, 0.5]]


def test_mistakes_in_coco_and_voc_files_are_named(dataset):
    write_coco(dataset / "a.json", "images/val/", bbox=[1, 2, 3])
    with pytest.raises(UserError, match=r"a.json, image 7, annotation 1: bbox"):
        read_split(with_yaml(dataset, f"val: a.json\n{NAMES}"))
    (dataset / "xml").mkdir()
    for text, message in ((VOC.format("Oval"), "'oval'"), ('<!DOCTYPE a [<!ENTITY b "c">]><annotation/>', "not plain")):
        (dataset / "xml/000.xml").write_text(text)
        with pytest.raises(UserError, match=f"000.xml.*{message}"):
            read_split(with_yaml(dataset, f"val: {{images: images/val, labels: xml}}\n{NAMES}"))


def test_check_reports_problems_and_leaks(dataset, tmp_path):
    shutil.copy(dataset / "images/train/001.jpg", dataset / "images/val/twin.jpg")
    with pytest.raises(UserError, match="line 2"):
        train.run(data=with_label(dataset, "0 0.5 0.5 0.2 0.2\n9 0.5 0.5 0.2 0.2"), check=True, project=tmp_path)
    report = (tmp_path / "exp/report.txt").read_text()
    assert all(
        part in report
        for part in ("000.txt, line 2", "val/twin.jpg", "were trained on", "triangle", "wide", "small at")
    )
    assert (tmp_path / "exp/train_samples.jpg").stat().st_size > 5000


@needs_data
def test_real_exports_read_as_they_are_saved():
    assert len(read_split(SHARED / "aquarium/data.yaml").labels) == 909
    potholes = read_split(SHARED / "pothole_polygons/data.yaml")
    assert len(potholes) == len(potholes.outlines) == 6


@needs_data
@pytest.mark.parametrize(("name", "labels"), [("bccd", "voc_val"), ("coco100", "annotations/*.json")])
def test_voc_and_coco_give_the_boxes_of_the_yolo_labels(tmp_path, name, labels):
    yolo = read_split(SHARED / name / "data.yaml")
    entry = {"images": str(SHARED / name / "images/val"), "labels": str(next((SHARED / name).glob(labels)))}
    other = read_split(with_yaml(tmp_path, json.dumps({"val": entry, "names": yolo.names})))
    shared = np.isin(list(map(os.path.realpath, yolo.paths)), list(map(os.path.realpath, other.paths)))
    assert shared.sum() == len(other) == {"bccd": 87, "coco100": 31}[name]
    assert np.allclose(
        other.labels.without_crowds().to_table()[:, :5], yolo.labels[shared[yolo.owners]].to_table()[:, :5], atol=1e-5
    )


def test_an_unused_test_split_with_no_images_is_no_obstacle(dataset):
    (dataset / "test.txt").write_text("./images/test/gone.jpg")
    data = with_yaml(dataset, f"val: images/val\ntest: test.txt\n{NAMES}")
    assert len(scan.load_splits(DataSpec(data), ["val"], check_all=True)[0]) == 4


@pytest.mark.parametrize("choice", ["images: images/val, ids: ids.txt", "images: list.txt"])
def test_a_list_picks_images_from_a_coco_file(dataset, choice):
    write_coco(dataset / "all.json")
    content = json.loads((dataset / "all.json").read_text())
    content["images"].append({"id": 8, "file_name": "001.jpg"})
    for name, text in {"all.json": json.dumps(content), "ids.txt": "000", "list.txt": "images/val/000.jpg"}.items():
        (dataset / name).write_text(text)
    assert len(read_split(with_yaml(dataset, f"val: {{{choice}, labels: all.json}}\n{NAMES}"))) == 1


def test_single_cls_takes_any_class_number(dataset):
    (split,) = scan.load_splits(
        DataSpec(with_yaml(dataset, "val: images/val\nnames: [thing]")), ["val"], single_cls=True
    )
    assert split.names == ["thing"] and len(split.labels) and not split.labels.classes.any()
