"""Training and evaluation images never mix, and every image that is found is either used or reported."""

import csv
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import compare
import detect
import export
import train
import val
from asymyolo.demo import make_dataset
from asymyolo.utils.datasets.scan import load_splits
from asymyolo.utils.datasets.spec import DataSpec
from tests.helpers import SHARED, TINY, needs_data, read_split
from tests.labelled_folders import VOC, YOLO, images, lay_out, names_in, pets

QUICK_TRAINING = {"imgsz": 64, "epochs": 1, "noplots": True}
SIDE = 64


def divide(directory):
    return load_splits(DataSpec(directory), ["train", "val"])


def draw_texture(rng, height=SIDE, width=SIDE):
    return cv2.resize(rng.integers(0, 256, (height // 16 + 1, width // 16 + 1, 3), np.uint8), (width, height))


def write_example(path, background, rng, label=0, center=None):
    """Write `background` with sensor noise and a small disc, and its label file."""
    x, y = center or rng.integers(4, SIDE - 4, 2).tolist()
    image = (background + rng.normal(0, 2, background.shape)).clip(0, 255).astype(np.uint8)
    cv2.imwrite(str(path), cv2.circle(image, (x, y), 2, (30, 30, 220), -1))
    path.with_suffix(".txt").write_text(f"{label} {x / SIDE} {y / SIDE} {4 / SIDE} {4 / SIDE}\n")


def generate_dataset(directory, kind, count, seed):
    """Return the source of each image by its file name. A source's images must stay together."""
    rng = np.random.default_rng(seed)
    scene = draw_texture(rng, SIDE, SIDE + count)
    sources = {}
    while (index := len(sources)) < count:
        name = f"{rng.integers(2**40):010x}p"
        if kind == "video frames":
            write_example(directory / f"clip_{index}.jpg", scene[:, index : index + SIDE], rng, center=(30, 30))
            sources[f"clip_{index}.jpg"] = index
        elif kind == "tiles":
            for tile in range(min(rng.integers(2, 7), count - index)):
                write_example(directory / f"{name}_{tile}.jpg", draw_texture(rng), rng)
                sources[f"{name}_{tile}.jpg"] = index
        else:
            background = scene[:, :SIDE] if kind in ("fixed camera", "static scene") else draw_texture(rng)
            label = min(int(rng.pareto(1)), 9) if kind == "rare classes" else 0
            write_example(directory / f"{name}.jpg", background, rng, label, (9, 9) if kind == "static scene" else None)
            sources[f"{name}.jpg"] = index
        for _ in range(min(rng.integers(4), count - len(sources)) if kind in ("copies", "re-encodings") else 0):
            copy = (
                directory / f"{rng.integers(2**40):010x}c{rng.choice(['.jpg', '.png']) if kind != 'copies' else '.jpg'}"
            )
            shutil.copy(directory / f"{name}.txt", copy.with_suffix(".txt"))
            if kind == "copies":
                shutil.copy(directory / f"{name}.jpg", copy)
            else:
                side = int(rng.choice([48, 64, 100]))
                resized = cv2.resize(
                    cv2.imread(str(directory / f"{name}.jpg")), (side, side), interpolation=cv2.INTER_AREA
                )
                cv2.imwrite(str(copy), resized, [cv2.IMWRITE_JPEG_QUALITY, 80] if copy.suffix == ".jpg" else [])
            sources[copy.name] = index
    return sources


@pytest.mark.parametrize(
    "kind", ["fixed camera", "static scene", "copies", "re-encodings", "video frames", "tiles", "rare classes"]
)
@settings(max_examples=3)
@given(count=st.integers(50, 400), seed=st.integers(0, 1000))
@example(count=2000, seed=0)
def test_a_fifth_is_held_out_in_whole_groups_and_no_image_is_lost(kind, count, seed):
    with tempfile.TemporaryDirectory() as directory:
        sources = generate_dataset(Path(directory), kind, count, seed)
        cv2.imwrite(f"{directory}/not labelled.jpg", np.zeros((9, 9, 3), np.uint8))
        training, validation = divide(directory)
        train_names, val_names = (set(names_in(split, directory)) for split in (training, validation))
    assert 0.15 <= len(val_names) / count <= 0.25
    train_sources, val_sources = ({sources[name] for name in names} for names in (train_names, val_names))
    assert not train_sources & val_sources
    if kind == "video frames":
        assert not train_sources & {frame + step for frame in val_sources for step in (-1, 1)}
    assert set(training.labels.classes) >= set(validation.labels.classes)
    reported = {Path(problem.where).name for problem in training.problems}
    assert train_names | val_names | reported == {*sources, "not labelled.jpg"}
    assert len(train_names) + len(val_names) + len(reported) == count + 1


def test_a_group_of_copies_is_held_out_one_time_in_five(tmp_path):
    rng = np.random.default_rng(0)
    for group in range(150):
        write_example(tmp_path / f"{group:x}single.jpg", draw_texture(rng), rng)
        write_example(original := tmp_path / f"{group:x}a.jpg", draw_texture(rng), rng)
        for quality, letter in enumerate("bcdef", start=90):
            copy = tmp_path / f"{group:x}{letter}copy.jpg"
            cv2.imwrite(str(copy), cv2.imread(str(original)), [cv2.IMWRITE_JPEG_QUALITY, quality])
            shutil.copy(original.with_suffix(".txt"), copy.with_suffix(".txt"))
    held = names_in(divide(tmp_path)[1], tmp_path)
    assert sum("copy" in name for name in held) / 750 == pytest.approx(0.2, abs=0.03)
    assert sum("single" in name for name in held) / 150 == pytest.approx(0.2, abs=0.1)


def test_the_run_says_why_a_fifth_cannot_be_held_out(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for group in range(2):
        write_example(original := tmp_path / f"{group}.jpg", draw_texture(rng), rng)
        for copy, suffix in ((copy, suffix) for copy in "abcdefgh" for suffix in (".jpg", ".txt")):
            shutil.copy(original.with_suffix(suffix), tmp_path / f"{group}{copy}{suffix}")
    assert list(map(len, divide(tmp_path))) == [9, 9]
    assert "not 15 to 25%, because the images form 2 groups" in capsys.readouterr().out


def test_images_that_are_named_by_class_are_not_taken_for_tiles(tmp_path):
    rng = np.random.default_rng(0)
    for label, index in np.ndindex(8, 10):
        write_example(tmp_path / f"{'abcdefgh'[label]}breed_{index}.jpg", draw_texture(rng), rng, label)
    assert set(divide(tmp_path)[1].labels.classes) == set(range(8))


@needs_data
def test_the_tiles_of_a_photo_stay_together(tmp_path):
    for path in [*SHARED.glob("pears/images/*/*"), *SHARED.glob("pears/labels/*/*.txt")]:
        (tmp_path / path.name).symlink_to(path)
    training, validation = divide(tmp_path)
    photos = [{path.rpartition("_")[0] for path in split.paths} for split in (training, validation)]
    assert not photos[0] & photos[1] and 0.15 <= len(validation) / 349 <= 0.25


@needs_data
def test_no_held_out_frame_of_a_prelabelled_video_has_a_neighbor_in_train(tmp_path):
    settings = {"weights": SHARED / "yolov5n.pt", "imgsz": [256], "conf_thres": 0.1, "nosave": True}
    run = detect.run(**settings, source=SHARED / "car-detection.mp4", save_labels="yolo", project=tmp_path)
    frames = [
        {int(Path(path).stem.rpartition("_")[2]) for path in split.paths} for split in divide(run / "dataset-yolo")
    ]
    assert len(frames[1]) >= 10 and not frames[0] & {frame + step for frame in frames[1] for step in (-1, 0, 1)}


def test_beside_an_explicit_train_directory_nothing_else_is_trained_on(tmp_path):
    stems = ["train/a", "val/b", "test_night/c"]
    lay_out(tmp_path, images(*(f"{stem}.jpg" for stem in stems)) | {f"{stem}.xml": VOC for stem in stems})
    training = divide(tmp_path)[0]
    assert names_in(training, tmp_path) == ["train/a.jpg"]
    assert [(problem.kind, Path(problem.where).name) for problem in training.problems] == [("unlisted", "c.jpg")]


def list_scored_stems(weights, data, tmp_path):
    val.run(weights=weights, data=data, project=tmp_path / "val", exist_ok=True)
    with open(tmp_path / "val/exp/images.csv") as file:
        return {Path(row["image"]).stem for row in csv.DictReader(file)}


@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_of_changes_lets_a_training_image_be_scored(tmp_path, seed):
    rng = np.random.default_rng(seed)
    (data := tmp_path / "data").mkdir()
    trained = set()
    weights = ""

    def add_images():
        for _ in range(15):
            write_example(data / f"{rng.integers(2**40):010x}p.jpg", draw_texture(rng), rng)

    def reencode_images():
        for path in [*data.glob("*.jpg"), *data.glob("*.png")]:
            image = cv2.imread(str(path))
            path.unlink()
            cv2.imwrite(str(path.with_suffix(rng.choice([".jpg", ".png"]))), cv2.resize(image, (72, 72)))

    def copy_weights():
        nonlocal weights
        weights = Path(shutil.copy(weights, tmp_path / f"copy{rng.integers(2**40)}.pt"))

    def train_on():
        nonlocal weights
        run = Path(train.run(data=data, cfg=TINY, weights=weights, project=tmp_path, **QUICK_TRAINING).save_dir)
        with open(run / "split.csv") as file:
            trained.update(Path(row["image"]).stem for row in csv.DictReader(file) if row["split"] == "train")
        weights = run / "weights/best.pt"

    changes = [copy_weights, reencode_images, add_images, train_on]
    for change in [add_images, add_images, train_on, *rng.permutation(changes), *rng.permutation(changes)[:2]]:
        change()
        if weights:
            assert list_scored_stems(weights, data, tmp_path) == {path.stem for path in data.glob("*.txt")} - trained
    exported = shutil.copy(export.run(weights=weights, include="onnx")[0], tmp_path / "moved.onnx")
    assert not list_scored_stems(exported, data, tmp_path) & trained


def test_renamed_and_reencoded_training_images_are_not_scored(tmp_path):
    data = pets(tmp_path / "pets", range(2, 22))
    train.run(data=data, cfg=TINY, weights="", project=tmp_path, **QUICK_TRAINING)
    weights = shutil.copy(tmp_path / "exp/weights/best.pt", tmp_path / "copy.pt")
    expected = {f"new{stem}" for stem in list_scored_stems(weights, data, tmp_path)}
    (renamed := tmp_path / "renamed").mkdir()
    for path in data.glob("*.jpg"):
        cv2.imwrite(str(renamed / f"new{path.stem}.png"), cv2.imread(str(path)))
        shutil.copy(path.with_suffix(".xml"), renamed / f"new{path.stem}.xml")
    assert list_scored_stems(weights, renamed, tmp_path) == expected and len(expected) == 4
    unseen = pets(tmp_path / "unseen", range(100, 140))
    assert len(list_scored_stems(weights, unseen, tmp_path)) == 40


def test_compared_runs_are_scored_on_what_neither_has_seen_in_either_order(tmp_path, capsys):
    data = pets(tmp_path / "pets", range(2, 42))
    for name, first in (("old", 100), ("new", 200)):
        train.run(data=data, cfg=TINY, weights="", project=tmp_path, name=name, **QUICK_TRAINING)
        pets(data, range(first, first + 10))
    trained = set()
    for name in ("old", "new"):
        with open(tmp_path / name / "split.csv") as file:
            trained |= {row["image"] for row in csv.DictReader(file) if row["split"] == "train"}
    for order in (["old", "new"], ["new", "old"]):
        directory = compare.run(
            data=data, runs=[tmp_path / name for name in order], project=tmp_path, name=order[0] * 2
        )
        assert f"split, {60 - len(trained)} images" in (directory / "report.html").read_text()


@pytest.mark.parametrize("distinct_count", [0, 2])
def test_copies_of_training_images_are_left_out_of_val_while_others_remain(tmp_path, capsys, distinct_count):
    data = make_dataset(tmp_path / "set", 6, distinct_count, 64)
    for path in data.parent.glob("*/train/*"):
        (path.parents[1] / "val").mkdir(exist_ok=True)
        shutil.copy(path, path.parents[1] / "val" / f"copy{path.name}")
    train.run(data=data, cfg=TINY, weights="", project=tmp_path, **QUICK_TRAINING)
    output = capsys.readouterr()
    assert f"val: {distinct_count or 6} images" in output.out
    assert ("left out: 6" in output.out) if distinct_count else ("6 of the 6 images of val are training" in output.err)


def test_model_labels_are_trained_on_but_not_held_out_until_they_are_corrected(weights, shapes, tmp_path):
    data = tmp_path / "data"
    human = make_dataset(tmp_path / "human", 0, 30, 80).parent
    for kind in ("images", "labels"):
        shutil.copytree(human / kind / "val", data / "people" / kind)
    photos = shutil.copytree(shapes.parent / "images/train", tmp_path / "photos")
    cv2.imwrite(str(photos / "blank.jpg"), np.full((96, 96, 3), 114, np.uint8))
    run = detect.run(weights=weights, source=photos, save_labels="yolo", project=data, imgsz=[96])
    training, validation = divide(data)
    assert len(training) + len(validation) == 54 and all("/people/" in path for path in validation.paths)
    kinds = [problem.kind for problem in training.problems]
    assert (kinds.count("model-labelled"), kinds.count("undetected"), kinds.count("results")) == (24, 1, 25)
    for path in run.glob("dataset-yolo/labels/*"):
        path.write_text(path.read_text() + YOLO)
    assert any("dataset-yolo" in path for path in divide(data)[1].paths)


def test_images_after_the_point_where_labelling_stopped_are_not_background(tmp_path):
    content = images(*(f"{index}.jpg" for index in range(60))) | {f"{index}.txt": YOLO for index in range(45)}
    split = read_split(lay_out(tmp_path, content | {"45.txt": ""}), "all")
    assert len(split) == 46 and [problem.kind for problem in split.problems].count("unlabelled") == 14
