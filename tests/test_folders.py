"""`--data FOLDER`: each labelling tool's export with no YAML."""

import json
import shutil

import numpy as np
import pytest

import train
import val
from asymyolo.demo import make_dataset
from asymyolo.utils.datasets.scan import load_splits
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.errors import UserError
from tests.helpers import FAULTS, SHARED, TINY, needs_data, read_split
from tests.labelled_folders import BOXES, LABELME, VOC, YOLO, coco, cvat, images, labelme, lay_out, names_in, pets

# Each has a training image and then a validation image. Both have a cat, and where they can they share their name.
LAYOUTS = {
    "YOLOv5": {
        **images("images/train/a.jpg", "images/val/a.jpg"),
        "labels/train/a.txt": YOLO,
        "labels/val/a.txt": YOLO,
        "classes.txt": "cat",
    },
    "Roboflow Darknet": {
        **images("train/a.jpg", "valid/a.jpg"),
        "train/a.txt": YOLO,
        "valid/a.txt": YOLO,
        "train/_darknet.labels": "cat",
        "README.roboflow.txt": "hello",
    },
    "Roboflow COCO": {
        **images("train/a.jpg", "valid/a.jpg"),
        "train/_annotations.coco.json": coco("a.jpg"),
        "valid/_annotations.coco.json": coco("a.jpg"),
    },
    "COCO": {
        **images("train2017/a.jpg", "val2017/a.jpg"),
        "annotations/instances_train2017.json": coco("a.jpg"),
        "annotations/instances_val2017.json": coco("a.jpg"),
        "annotations/person_keypoints_val2017.json": coco("a.jpg"),
    },
    "CVAT COCO": {
        **images("images/Train/a.jpg", "images/Validation/a.jpg"),
        "annotations/instances_Train.json": coco("a.jpg"),
        "annotations/instances_Validation.json": coco("a.jpg"),
    },
    "CVAT project": {
        **images("images/Train/a.jpg", "images/Validation/a.jpg"),
        "annotations.xml": cvat(("a.jpg", "Train"), ("a.jpg", "Validation")),
    },
    "VOCdevkit": {
        **images("VOC2007/JPEGImages/a.jpg", "VOC2007/JPEGImages/b.jpg", "VOC2007/SegmentationClass/a.png"),
        "VOC2007/Annotations/a.xml": VOC,
        "VOC2007/Annotations/b.xml": VOC,
        "VOC2007/ImageSets/Main/train.txt": "a",
        "VOC2007/ImageSets/Main/val.txt": "b",
        "VOC2007/ImageSets/Main/trainval.txt": "a\nb",
    },
    "VOC by split": {**images("train/img/a.jpg", "val/img/a.jpg"), "train/ann/a.xml": VOC, "val/ann/a.xml": VOC},
    "VOC, split by its labels": {
        **images("photos/a.jpg", "photos/b.jpg"),
        "voc_train/a.xml": VOC,
        "voc_val/b.xml": VOC,
    },
    "named alike": {
        **images("fruit_train/a.jpg", "fruit_val/train/a.jpg"),
        "fruit_train/a.xml": VOC,
        "fruit_val/train/A.xml": VOC,
    },
    "one COCO file": {
        **images("TrainImages/a.jpg", "valset/a.jpg"),
        "all.json": coco("TrainImages/a.jpg", "valset/a.jpg"),
    },
    "COCO with lists": {
        **images("a.jpg", "b.jpg"),
        "all.json": coco("a.jpg", "b.jpg"),
        "autosplit_train.txt": "./a.jpg",
        "autosplit_val.txt": "./b.jpg",
    },
    "COCO by split": {
        **images("train/images/a.jpg", "val/images/a.jpg"),
        "train/annotations/x.json": coco("a.jpg"),
        "val/annotations/x.json": coco("a.jpg"),
    },
    "a YAML from Kaggle": {
        **images("x/y/train/a.jpg", "x/y/val/a.jpg"),
        **dict.fromkeys(("x/y/train/a.txt", "x/y/val/a.txt"), YOLO),
        "x/y/data.yaml": "train: /kaggle/input/train\nval: /kaggle/input/val\nnames: [cat]",
    },
    "LabelMe": {**images("train/a.jpg", "val/a.jpg"), "train/a.json": LABELME, "val/a.json": LABELME},
    "Darknet": {
        **images("obj/a.jpg", "obj/b.jpg"),
        "obj/a.txt": YOLO,
        "obj/b.txt": YOLO,
        "my.names": "cat",
        "coco.names": "person",
        "obj.data": "classes= 1\r\ntrain  = /content/data/train.txt\r\nvalid  = data/test.txt\r\nnames = data/my.names",
        "train.txt": "C:\\darknet\\data\\obj\\a.jpg",
        "test.txt": "data/obj/b.jpg",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("packed", [False, True])
def test_an_export_is_read_with_no_yaml(layout, packed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = lay_out(tmp_path / "test" / "my set", LAYOUTS[layout])
    data = shutil.make_archive(tmp_path / "set", "zip", folder.parent) if packed else folder
    wanted = [name for name, text in LAYOUTS[layout].items() if text is None]
    for split, image in zip(load_splits(DataSpec(data), ["train", "val"]), wanted):
        assert len(split) == 1 and split.paths[0].endswith(image) and split.names == ["cat"]
        assert split.objects(0).boxes == pytest.approx(np.array([BOXES["cat"]]))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ({"a.txt": YOLO, "a.xml": VOC, "classes.txt": "cat"}, "has labels in both a.txt and a.xml"),
        ({"old/a.xml": VOC, "new/a.xml": VOC}, "new/a.xml and old/a.xml could both be for a.jpg"),
        ({"a.xml": VOC, "result.json": coco("a.jpg")}, "labels both in files such as a.xml and in result.json"),
        ({"one.json": coco("a.jpg"), "two.json": coco("a.jpg")}, "a.jpg has labels in both one.json and two.json"),
        ({"a.txt": YOLO, "classes.txt": "cat", "obj.names": "dog"}, r"has \['dog'\], but classes.txt has \['cat'\]"),
    ],
)
def test_an_unclear_folder_is_refused_with_a_yaml_that_works(content, reason, tmp_path):
    lay_out(tmp_path, images("a.jpg") | content)
    with pytest.raises(UserError, match=f"{reason}.* It has 1 images, ") as refusal:
        DataSpec(tmp_path)
    (tmp_path / "obj.names").unlink(missing_ok=True)
    for text in str(refusal.value).partition("\n")[2].split("or\n"):
        (tmp_path / "data.yaml").write_text(text)
        assert read_split(tmp_path, "all").objects(0).boxes == pytest.approx(np.array([BOXES["cat"]]))


def test_a_folder_with_no_labels_or_no_images_says_so(tmp_path):
    with pytest.raises(UserError, match="no label file has an image's name"):
        DataSpec(lay_out(tmp_path / "photos", images("a.jpg") | {"b.txt": YOLO}))
    with pytest.raises(UserError, match="export it again with its images"):
        DataSpec(lay_out(tmp_path / "labels", {"a.xml": VOC}))


def test_every_part_of_a_folder_is_used_or_it_is_refused(tmp_path):
    parts = ("test1", "test2", "blood_test")
    content = images(*(f"{part}/images/a.jpg" for part in parts))
    content |= {f"{part}/annotations/{name}.json": coco("a.jpg") for part, name in zip(parts, ("instances", "b", "c"))}
    assert DataSpec(lay_out(tmp_path, content)).splits == ["train"] and len(read_split(tmp_path, "all")) == 3
    (tmp_path / "test1" / "data.yaml").write_text("train: annotations/instances.json")
    with pytest.raises(UserError, match="describes only a part"):
        DataSpec(tmp_path)
    (tmp_path / "test2" / "data.yaml").write_text("train: annotations/b.json")
    with pytest.raises(UserError, match="several data YAMLs"):
        DataSpec(tmp_path)


def test_a_class_list_may_not_contradict_a_yaml_of_names_alone(tmp_path):
    content = {"a.txt": YOLO, "classes.txt": "cat\ndog", "data.yaml": "names: [dog, cat]"}
    with pytest.raises(UserError, match="correct the one that is wrong"):
        read_split(lay_out(tmp_path, images("a.jpg") | content), "all")


def test_other_yamls_in_a_folder_are_not_its_data_yaml(tmp_path):
    others = {"model/metadata.yaml": "stride: 32\nnames: [dog]", "runs/args.yaml": "val: true\nsave_dir: runs"}
    assert read_split(lay_out(tmp_path, images("a.jpg") | {"a.xml": VOC} | others), "all").names == ["cat"]


def test_a_dataset_that_asymyolo_wrote_counts_only_where_there_is_no_other(tmp_path):
    make_dataset(tmp_path / "shapes", 2, 2, 64)
    assert DataSpec(tmp_path).path == tmp_path / "shapes/data.yaml"
    assert read_split(lay_out(tmp_path, images("a.jpg") | {"a.xml": VOC}), "all").names == ["cat"]
    (tmp_path / "a.jpg").unlink()
    lay_out(tmp_path, {"config/data.yaml": "train: ../shapes/images/train\nnames: [a, b, c]"})
    assert DataSpec(tmp_path).path == tmp_path / "config/data.yaml"


def test_a_line_for_a_missing_image_does_not_claim_its_namesake(tmp_path):
    content = images("day/a.jpg", "night/b.jpg") | {"day/a.txt": YOLO, "night/b.txt": YOLO}
    lay_out(tmp_path, content | {"train.txt": "day/a.jpg\nday/b.jpg", "val.txt": "night/b.jpg"})
    assert [names_in(read_split(tmp_path, name), tmp_path) for name in ("train", "val")] == [
        ["day/a.jpg"],
        ["night/b.jpg"],
    ]


@pytest.mark.parametrize("start", ["", "images/"])
def test_coco_names_may_repeat_in_a_subfolder(start, tmp_path):
    content = images("images/a.jpg", "images/day2/a.jpg") | {"all.json": coco(f"{start}a.jpg", f"{start}day2/a.jpg")}
    assert names_in(read_split(lay_out(tmp_path, content), "all"), tmp_path) == ["images/a.jpg", "images/day2/a.jpg"]


def test_a_coco_polygon_needs_no_bbox(tmp_path):
    text = coco("a.jpg").replace('"bbox": [10, 20, 40, 40]', '"segmentation": [[10, 20, 30, 25, 9.5, 40], [50, 60]]')
    split = read_split(lay_out(tmp_path, images("a.jpg") | {"all.json": text}), "all")
    assert split.objects(0).boxes == pytest.approx(np.array([[9.5, 20, 50, 60]]))


def test_a_label_never_goes_to_another_splits_image(tmp_path):
    content = images("train/images/a.jpg", *(f"val/images/{name}.jpg" for name in "bcde"))
    content |= {f"train/labels/{name}.txt": YOLO for name in "ab"} | {f"val/labels/{name}.txt": YOLO for name in "cde"}
    assert names_in(read_split(lay_out(tmp_path, content)), tmp_path) == [f"val/images/{name}.jpg" for name in "cde"]


def test_images_that_are_not_labelled_yet_are_not_background(tmp_path):
    done = images(*(f"done/{at}.jpg" for at in range(5))) | {f"done/{at}.xml": VOC for at in range(4)}
    begun = images(*(f"begun/{at}.jpg" for at in range(5)), "untouched/9.jpg") | {"begun/0.xml": VOC}
    split = read_split(lay_out(tmp_path, done | begun), "all")
    assert names_in(split, tmp_path) == ["begun/0.jpg", *(f"done/{at}.jpg" for at in range(4))]
    assert sum(problem.kind == "unlabelled" for problem in split.problems) == 6


def test_labelme_shapes_give_the_boxes_around_them(tmp_path):
    shapes = [
        {"label": "class10", "shape_type": "circle", "points": [[50, 40], [53, 44]]},
        {"label": "class9", "shape_type": "polygon", "group_id": 1, "points": [[0, 0], [9, 0], [5, 9]]},
        {"label": "class9", "shape_type": "polygon", "group_id": 1, "points": [[20, 20], [30, 20], [25, 35]]},
        {"label": "nose", "shape_type": "point", "points": [[1, 1]]},
    ]
    split = read_split(lay_out(tmp_path, images("a.jpg") | {"a.json": labelme(*shapes)}), "all")
    assert split.names == ["class9", "class10"] and split.labels.classes.tolist() == [1, 0]
    assert split.objects(0).boxes == pytest.approx(np.array([[45, 35, 55, 45], [0, 0, 30, 35]]))
    assert [problem.kind for problem in split.problems] == ["no area"]
    (tmp_path / "a.json").write_text(labelme({"label": "class9", "points": [["1,5", 2], [3, 4]]}))
    with pytest.raises(UserError, match=r"a\.json, shape 1: points must be"):
        read_split(tmp_path, "all")


def test_cvat_shapes_and_tracks_give_the_boxes_around_them(tmp_path):
    meta = "<meta><task><labels><label><name>dog</name></label><label><name>cat</name></label></labels></task></meta>"
    shapes = (
        '<box label="cat" xtl="20" ytl="35" xbr="80" ybr="45" rotation="90"/><tag label="indoors"/>'
        '<ellipse label="dog" cx="50" cy="40" rx="20" ry="10" rotation="90"/><polyline label="dog" points="1,1;5,5"/>'
        '<polygon label="dog" points="1,2;9,3;4,8"/>'
        '<mask label="cat" rle="0, 12" left="5" top="6" width="3" height="4"/>'
    )
    text = f'<annotations>{meta}<image name="a.jpg" width="100" height="80">{shapes}</image></annotations>'
    split = read_split(lay_out(tmp_path / "images", images("images/a.jpg") | {"annotations.xml": text}), "all")
    assert split.names == ["dog", "cat"] and split.labels.classes.tolist() == [1, 0, 0, 1]
    assert split.objects(0).boxes == pytest.approx(
        np.array([[45, 10, 55, 70], [40, 20, 60, 60], [1, 2, 9, 8], [5, 6, 8, 10]])
    )

    box = '<box frame="{}" outside="{}" xtl="10" ytl="20" xbr="50" ybr="60"/>'
    text = f'<annotations><track label="cat">{box.format(3, 0)}{box.format(4, 1)}</track></annotations>'
    folder = lay_out(
        tmp_path / "video", images("images/frame_000003.png", "images/frame_000004.png") | {"annotations.xml": text}
    )
    assert names_in(read_split(folder, "all"), folder) == ["images/frame_000003.png"]


def test_val_numbers_a_folders_classes_as_the_weights_do(weights, tmp_path):
    data = make_dataset(tmp_path / "shapes", 0, 12, 96)
    split = read_split(data)
    wanted = val.run(weights=weights, data=data, project=tmp_path, plots=False).by_class[2]
    for image, path in enumerate(split.paths):
        objects = split.objects(image)
        shapes = [
            {"label": "Triangle", "points": box.reshape(2, 2).tolist()} for box in objects.boxes[objects.classes == 2]
        ]
        lay_out(tmp_path / "triangles", {f"{image}.json": json.dumps({"shapes": shapes})})
        shutil.copy(path, tmp_path / "triangles" / f"{image}.jpg")
    result = val.run(weights=weights, data=tmp_path / "triangles", task="all", project=tmp_path, plots=False)
    assert result.figures[3] == pytest.approx(wanted) and wanted > 0.2
    with pytest.raises(UserError, match=r"\['cat', 'dog'\], which the weights lack"):
        val.run(weights=weights, data=pets(tmp_path / "pets", range(3)), task="all", project=tmp_path)


@needs_data
@pytest.mark.parametrize(
    "sample", ["cvat-xml", "labelme-json", "darknet-obj-data", "cvat-rotated-box", "clean", "bccd"]
)
def test_the_samples_train_from_their_folder_alone(sample, tmp_path):
    folder = tmp_path / sample
    if sample == "bccd":
        shutil.copytree(SHARED / "bccd" / "voc_val", folder / "voc_val")
        shutil.copytree(SHARED / "bccd" / "images", folder / "images")
        assert len(read_split(folder, "all").labels) == len(read_split(SHARED / "bccd").labels) == 1137
    else:
        shutil.copytree(FAULTS / sample, folder, ignore=shutil.ignore_patterns("data.yaml"))
        assert len(read_split(FAULTS / sample, "all").labels) == len(read_split(folder, "all").labels) > 0
    run = train.run(data=folder, cfg=TINY, weights="", imgsz=64, epochs=1, project=tmp_path, noplots=True)
    assert (tmp_path / "exp" / "weights" / "best.pt").exists() and run.data == str(folder)
