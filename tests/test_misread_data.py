"""Labels and pixels that are easily misread: each gives the right result, or a message with the cause."""

import json
import re
import shutil
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import asymyolo
import train
from asymyolo.demo import make_dataset
from asymyolo.training.run_folder import RunFolder, read_results
from asymyolo.training.step import TrainingStep
from asymyolo.utils.datasets import coco
from asymyolo.utils.datasets.entries import dataset_names
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.errors import UserError
from asymyolo.utils.hyps import load_hyp
from asymyolo.utils.io.images import probe_image, read_image
from tests.helpers import FAULTS, needs_data, read_split, score

NAMES = "names: [box, oval, triangle]\n"


def write_coco(path, files):
    """One box an image, whose left edge is the image's id."""
    images = [{"id": number, "file_name": name} for number, name in enumerate(files, start=1)]
    boxes = [{"image_id": image["id"], "category_id": 1, "bbox": [image["id"], 0, 9, 9]} for image in images]
    path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "box"}]}))


@pytest.mark.parametrize(
    ("present", "named", "entry", "expected"),
    [
        (["cam1/1.jpg"], ["cam1/1.jpg", "cam2/1.jpg"], "{images: all, labels: a.json}", {"cam1/1.jpg": 1}),
        (["cam1/1.jpg", "cam2/2.jpg"], ["cam2/1.jpg", "cam2/2.jpg"], "a.json", {"cam2/2.jpg": 2}),
        (["1.jpg", "masks/2.png"], ["1.jpg", "2.jpg"], "{images: all, labels: a.json}", {"1.jpg": 1}),
        (["cam1/1.jpg", "2.jpg"], ["cam1/1.jpg", "cam2/2.jpg"], "{images: all, labels: a.json}", {"cam1/1.jpg": 1}),
        (["day/1.jpg", "night/2.jpg"], ["1.jpg", "2.jpg", "3.jpg"], "a.json", {"day/1.jpg": 1, "night/2.jpg": 2}),
        (["1.jpg"], ["cam2/1.jpg", "1.jpg"], "{images: all, labels: a.json}", {"1.jpg": 2}),
        (["1.jpg", "2.jpg"], ["1.jpg", "1.jpg", "2.jpg"], "{images: all, labels: a.json}", {"2.jpg": 3}),
        (
            ["train/1.jpg", "val/2.jpg", "val/3.jpg"],
            ["1.jpg", "2.jpg", "3.jpg"],
            "a.json",
            {"val/2.jpg": 2, "val/3.jpg": 3},
        ),
    ],
)
def test_a_missing_image_is_named_and_never_replaced(tmp_path, photo, capsys, present, named, entry, expected):
    for name in present:
        (tmp_path / "all" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, tmp_path / "all" / name)
    write_coco(tmp_path / "a.json", named)
    (tmp_path / "data.yaml").write_text(f"val: {entry}")
    split = read_split(tmp_path / "data.yaml")
    found = {
        Path(path).relative_to(tmp_path / "all").as_posix(): round(split.objects(at).boxes[0, 0])
        for at, path in enumerate(split.paths)
    }
    assert found == expected and "unreadable images, left out" in capsys.readouterr().out


def test_a_split_whose_images_are_all_missing_never_takes_the_training_images(dataset):
    shutil.rmtree(dataset / "images/val")
    write_coco(dataset / "a.json", ["000.jpg", "001.jpg"])
    (dataset / "data.yaml").write_text(f"train: images/train\nval: a.json\n{NAMES}")
    with pytest.raises(UserError, match="another split's"):
        read_split(dataset / "data.yaml")


@pytest.mark.parametrize(
    ("kind", "white", "stray"), [("float32", 1, 1.6), ("float32", 1, -9999), ("uint16", 4095, 65535)]
)
def test_one_stray_pixel_does_not_change_the_rest(weights, photo, kind, white, stray):
    clean = read_image(photo)[..., 1]
    values = (clean / 255 * white).astype(kind)
    values[0, 0] = stray
    assert abs(asymyolo.load(weights)(values).ims[0][1:, :, 0].astype(int) - clean[1:]).max() <= 1


@pytest.mark.parametrize("form", [{"restart_marker_blocks": 2}, {"progressive": True}])
def test_a_jpeg_that_is_cut_between_two_parts_is_truncated(tmp_path, photo, form):
    Image.open(photo).save(path := tmp_path / "a.jpg", **form)
    content = path.read_bytes()
    cuts = [found.start() for found in re.finditer(rb"\xff[\xd0-\xd7\xc4]", content)][-6:-2]
    for cut in cuts:
        path.write_bytes(content[:cut])
        with pytest.raises(UserError, match="truncated"):
            read_image(path)
    assert len(cuts) == 4


def test_one_label_file_never_serves_images_of_two_folders(dataset):
    (dataset / "data.yaml").write_text(f"val: {{images: images, labels: labels/val}}\n{NAMES}")
    with pytest.raises(UserError, match=r"000.txt: it could be for .*train/000.jpg or .*val/000.jpg"):
        read_split(dataset / "data.yaml")


def test_a_second_scan_does_not_parse_a_coco_file(dataset, monkeypatch):
    write_coco(dataset / "a.json", ["images/val/000.jpg"])
    (dataset / "data.yaml").write_text("val: a.json")
    time.sleep(0.2)
    first = read_split(dataset / "data.yaml").digest()
    monkeypatch.setattr(coco, "read_text", None)
    assert read_split(dataset / "data.yaml").digest() == first


@pytest.fixture
def vanishing(tmp_path, weights, monkeypatch):
    """Train with no cache, while some images are gone in the second of three epochs. Gives each step's labels."""
    data, seen, real_step, real_write = (
        make_dataset(tmp_path / "set", 24, 12, 96),
        [],
        TrainingStep.accumulate_gradients,
        RunFolder.write_results,
    )

    def watched(self, batch, step_index):
        seen.append((batch.geometry.input_count, batch.targets))
        return real_step(self, batch, step_index)

    def run(pattern):
        def after_epoch(self, history):
            old, new = {1: (".jpg", ".gone"), 2: (".gone", ".jpg")}.get(len(history), (".none", ""))
            for path in list(data.parent.glob(f"images/{pattern}{old}")):
                path.rename(path.with_suffix(new))
            real_write(self, history)

        with monkeypatch.context() as patch:
            patch.setattr(RunFolder, "write_results", after_epoch)
            patch.setattr(TrainingStep, "accumulate_gradients", watched)
            settings = {"hyp": "hyp.no-augmentation.yaml", "cache": "none", "noplots": True, "project": tmp_path}
            train.run(weights=weights, data=data, imgsz=96, epochs=3, **settings)
        return seen

    return run


def test_an_image_that_vanishes_is_not_trained_on_and_is_tried_again(vanishing, capsys):
    seen = vanishing("train/00[01]")
    assert all(len(set(targets.images)) == count for count, targets in seen)  # no sample without its objects
    first, second, third = (
        sum(len(targets) for _, targets in seen[at : at + len(seen) // 3]) for at in range(0, len(seen), len(seen) // 3)
    )
    assert first == third != second and capsys.readouterr().err.count("another image takes its place") == 2


def test_an_image_that_vanishes_is_not_scored(vanishing, tmp_path, capsys):
    vanishing("val/000")
    recalls = [row["metrics/mAP_0.5"] for row in read_results(tmp_path / "exp/results.csv")]
    assert (
        "000.jpg: No such file or directory; it is not scored" in capsys.readouterr().err
        and recalls[1] > recalls[0] - 0.04
    )


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_run_stops_when_many_images_vanish_and_resumes_when_they_are_back(vanishing, tmp_path, split):
    with pytest.raises(UserError, match="cannot be read"):
        vanishing(f"{split}/00*")
    if split == "train":
        with pytest.raises(UserError, match="10 of the 24 images that the run began with"):
            train.run(resume=tmp_path / "exp")
    for path in list(tmp_path.glob("set/images/*/*.gone")):
        path.rename(path.with_suffix(".jpg"))
    train.run(resume=tmp_path / "exp")
    assert len(read_results(tmp_path / "exp/results.csv")) == 3


@pytest.mark.parametrize("names", ["[oval, box, Triangle]", "[Oval, other, another]", "[x, y, BOX]"])
def test_a_shared_name_with_another_number_is_refused(weights, dataset, tmp_path, names):
    (dataset / "data.yaml").write_text(f"val: images/val\nnames: {names}")
    with pytest.raises(UserError, match="has another number"):
        score(weights, dataset / "data.yaml", tmp_path, imgsz=96)


@needs_data
@pytest.mark.parametrize(("folder", "tolerance"), [("tiff-12bit", 0.02), ("tiff-float", 0.02), ("pose-rows", 0.001)])
def test_other_forms_of_the_clean_data_score_as_it_does(tmp_path, folder, tolerance):
    figure = score(FAULTS / "clean/best.pt", FAULTS / folder / "data.yaml", tmp_path, imgsz=96)
    assert figure == pytest.approx(0.701, abs=tolerance)


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize(
    ("suffix", "kind", "white"),
    [
        ("png", "uint16", 4095),
        ("tif", "uint16", 1023),
        ("tif", "uint16", 65535),
        ("tif", "float32", 255),
        ("tif", "float32", 1),
        ("pfm", "float32", 1),
    ],
)
def test_deep_images_are_read_by_one_rule_in_every_interface(tmp_path, weights, photo, grey, suffix, kind, white):
    clean = read_image(photo)[..., [1, 1, 1]] if grey else read_image(photo)
    values = (clean[..., 0] if grey else clean) / 255 * white
    cv2.imwrite(
        str(path := tmp_path / f"deep.{suffix}"),
        values := values.astype(kind),
        [cv2.IMWRITE_TIFF_COMPRESSION, 1] * (suffix == "tif"),
    )
    inputs = [path, values if grey else values[..., ::-1], *([Image.open(path)] if grey or kind == "uint16" else [])]
    assert probe_image(path) == (96, 96)
    assert all(abs(image.astype(int) - clean[..., ::-1]).max() <= 1 for image in asymyolo.load(weights)(inputs).ims)


@needs_data
def test_a_box_that_cvat_turned_is_the_box_around_it():
    assert read_split(FAULTS / "cvat-rotated-box/data.yaml").objects(0).boxes == pytest.approx(
        np.array([[43, 18, 53, 78]])
    )


def test_a_turned_box_in_voc_too(dataset):
    (dataset / "images/val/000.xml").write_text(
        "<annotation><object><name>box</name><bndbox><xmin>40</xmin><ymin>40</ymin><xmax>60</xmax><ymax>60</ymax></bndbox>"
        "<attributes><attribute><name>rotation</name><value>45</value></attribute></attributes></object></annotation>"
    )
    (dataset / "labels/val/000.txt").unlink()
    assert read_split(dataset / "data.yaml").objects(0).boxes[0] == pytest.approx(
        50 + 200**0.5 * np.array([-1, -1, 1, 1])
    )


@pytest.mark.parametrize("place", ["labels/val", "labels", "."])
def test_a_class_list_that_disagrees_is_refused_showing_both(dataset, place):
    (dataset / place / "classes.txt").write_text("box\noval\ntriangle\nunused\n")
    assert len(read_split(dataset / "data.yaml")) == 4
    (dataset / place / "classes.txt").write_text("Oval\nbox\ntriangle\n")
    with pytest.raises(UserError, match=r"classes.txt: .*\['Oval', 'box', 'triangle'\].*\['box', 'oval', 'triangle'\]"):
        read_split(dataset / "data.yaml")


@pytest.mark.parametrize("entry", ["list.txt", "[images/train/000.jpg, images/train/001.jpg, images/train/001.jpg]"])
def test_repeats_are_trained_on_as_often_as_listed_and_scored_once(dataset, entry):
    (dataset / "list.txt").write_text("".join(f"images/train/00{number}.jpg\n" for number in (1, 0, 1)))
    (dataset / "data.yaml").write_text(f"train: {entry}\nval: {entry}\n{NAMES}")
    train_split, val_split = (read_split(dataset / "data.yaml", name) for name in ("train", "val"))
    assert [Path(path).stem for path in train_split.paths] == ["000", "001", "001"] and len(val_split) == 2
    assert not train_split.problems and np.array_equal(train_split.objects(1).boxes, train_split.objects(2).boxes)


@pytest.mark.parametrize("part", ["emptied", "{images: emptied, labels: labels/val, ids: ids.txt}", "gone.txt"])
def test_a_part_of_a_split_that_is_wholly_missing_is_an_error(dataset, part):
    (dataset / "emptied").mkdir()
    (dataset / "ids.txt").write_text("000\n001")
    (dataset / "gone.txt").write_text("moved/000.jpg")
    (dataset / "data.yaml").write_text(f"train: [images/train, {part}]\n{NAMES}")
    with pytest.raises(UserError, match=r"no readable images in .*(emptied|gone.txt)"):
        read_split(dataset / "data.yaml", "train")


@given(cut=st.integers(1, 600), progressive=st.booleans())
def test_a_jpeg_is_read_if_it_lacks_only_its_end_marker(tmp_path_factory, shapes, cut, progressive):
    path = tmp_path_factory.getbasetemp() / "cut.jpg"
    Image.open(shapes.parent / "images/val/000.jpg").save(path, quality=95, progressive=progressive)
    whole, content = read_image(path), path.read_bytes()
    path.write_bytes(content[: -(1 + cut % 2)])
    assert np.array_equal(read_image(path), whole) and probe_image(path) == (96, 96)
    path.write_bytes(content[: -(cut + 30)])
    if not progressive:  # one that is cut between two scans has every pixel, only less exactly
        with pytest.raises(UserError, match="truncated"):
            read_image(path)


def test_a_key_given_twice_is_refused_only_if_it_differs(tmp_path):
    (path := tmp_path / "data.yaml").write_text("nc: 2\nnames: [a, b]\nnc: 2\nnames:\n  - a\n  - b\n")
    assert dataset_names(DataSpec(path)) == ["a", "b"]
    path.write_text("names: [a, b]\nnames: [b, a]")
    with pytest.raises(UserError, match="line 2: the key 'names' is given twice"):
        dataset_names(DataSpec(path))


def test_an_old_hyp_file_is_told_the_new_name():
    with pytest.raises(UserError, match=r"'giou'.*'box'"):
        load_hyp({"giou": 0.05})


@pytest.mark.parametrize("declaration", ['<?xml version="1.0" encoding="GB2312"?>', ""])
def test_xml_in_another_encoding_is_told_so(dataset, declaration):
    (dataset / "labels/val/000.txt").unlink()
    (dataset / "labels/val/000.xml").write_bytes(
        f"{declaration}<annotation><folder>血细胞</folder></annotation>".encode("gb2312")
    )
    with pytest.raises(UserError, match=r"000.xml: .*save it as UTF-8"):
        read_split(dataset / "data.yaml")
