"""The validation split that is made for a dataset with none, and a run's record of it."""

import csv
import shutil
from pathlib import Path

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import train
import val
from asymyolo.utils.datasets.holdout import select_groups
from asymyolo.utils.datasets.scan import load_splits
from asymyolo.utils.datasets.spec import DataSpec
from tests.helpers import TINY, files, flags, python
from tests.labelled_folders import VOC, images, lay_out, names_in, pets


def held_out(folder):
    return set(names_in(load_splits(DataSpec(folder), ["train", "val"])[1], folder))


def test_the_frames_of_a_video_are_held_out_in_blocks(tmp_path):
    for frame in range(300):
        left, image = frame % 60, np.full((80, 100, 3), 30 + frame // 2, np.uint8)
        cv2.imwrite(
            str(tmp_path / f"cam_{frame}.png"), cv2.rectangle(image, (left, 20), (left + 30, 50), (0, 0, 255), -1)
        )
        (tmp_path / f"cam_{frame}.txt").write_text(f"0 {(left + 15) / 100} 0.44 0.3 0.38" * (frame % 150 < 120))
    held = {int(name[4:-4]) for name in held_out(tmp_path)}
    assert 45 <= len(held) <= 75 and len({frame for frame in held if frame - 1 not in held}) <= 3


def test_the_made_split_is_stable_and_has_every_class_on_both_sides(tmp_path):
    first = held_out(pets(tmp_path / "a", range(60)))
    assert len(first) == 12 and len(first & {"0.jpg", "1.jpg"}) == 1
    assert held_out(pets(tmp_path / "elsewhere", range(60))) == first
    assert len(held_out(pets(tmp_path / "a", range(60, 90))) & first) >= 9
    for path in list((tmp_path / "elsewhere").iterdir()):
        path.rename(path.with_name(f"new{path.name}"))
    assert held_out(tmp_path / "elsewhere") == {f"new{name}" for name in first}


def test_copies_of_an_image_stay_on_its_side(tmp_path):
    before = held_out(pets(tmp_path, range(2, 32)))
    for at in range(2, 32):
        image = cv2.imread(str(tmp_path / f"{at}.jpg"))
        shutil.copy(tmp_path / f"{at}.jpg", tmp_path / f"{at} same.jpg")
        cv2.imwrite(str(tmp_path / f"{at} resaved.png"), image)
        cv2.imwrite(str(tmp_path / f"{at} small.jpg"), cv2.resize(image, (50, 50), interpolation=cv2.INTER_AREA))
        sized = VOC.replace("<object>", "<size><width>100</width><height>80</height></size><object>")
        lay_out(tmp_path, {f"{at} {kind}.xml": sized for kind in ("same", "resaved", "small")})
    ends = (".jpg", " same.jpg", " resaved.png", " small.jpg")
    held = held_out(tmp_path)
    assert len(held) == 4 * len(before)
    assert held == {f"{at}{end}" for at in range(2, 32) if f"{at}.jpg" in held for end in ends}

    stems = [f"{at}_jpg.rf.{copy}abc" for at in range(15) for copy in range(3)]
    folder = lay_out(
        tmp_path / ".roboflow", images(*(f"{stem}.jpg" for stem in stems)) | {f"{stem}.xml": VOC for stem in stems}
    )
    originals = [name.partition(".")[0] for name in held_out(folder)]
    assert originals and len(originals) == 3 * len(set(originals))


@given(st.lists(st.sets(st.integers(0, 4), max_size=2), min_size=1, max_size=12), st.integers(0, 1000))
def test_every_class_is_trained_on_and_none_leaves_val_needlessly(classes, seed):
    classes = classes + [{5}] * 40
    order = np.random.default_rng(seed).permutation(len(classes)).tolist()
    in_val = select_groups(
        np.ones(len(order), int), classes, order, np.zeros(len(order), bool), np.ones(len(order), bool)
    )
    for label in set().union(*classes):
        sides = {bool(held) for own, held in zip(classes, in_val) if label in own}
        assert False in sides
        assert True in sides or sum(own == {label} for own in classes) < 2


def test_a_run_records_its_split_and_val_keeps_to_it(tmp_path):
    folder = pets(tmp_path / "pets", range(12))
    before = files(folder)
    done = python("train.py", *flags(data=folder, cfg=TINY, weights="", imgsz=64, epochs=1, project=tmp_path))
    assert files(folder) == before and "Pascal VOC labels, of cat, dog" in done.stdout
    record, weights = tmp_path / "exp" / "split.csv", tmp_path / "exp" / "weights" / "best.pt"
    rows = list(csv.DictReader(record.open()))
    assert {row["image"] for row in rows if row["split"] == "val"} == held_out(folder) and len(rows) == 12
    assert (tmp_path / "exp" / "report.html").exists()

    # Re-encoded images that the weights were trained on are not scored.
    for path in sorted(folder.glob("*.jpg"))[::2]:
        cv2.imwrite(str(path), cv2.imread(str(path)), [cv2.IMWRITE_JPEG_QUALITY, 80])
    val.run(weights=weights, project=tmp_path, name="val")
    scored = {row["image"] for row in csv.DictReader((tmp_path / "val" / "images.csv").open())}
    assert scored == {row["image"] for row in rows if row["split"] == "val"}


def test_what_was_trained_on_is_remembered_however_the_dataset_changes(tmp_path):
    def scored(weights):
        val.run(weights=weights, data=folder, project=tmp_path / "val", exist_ok=True)
        return {Path(row["image"]).name for row in csv.DictReader((tmp_path / "val/exp/images.csv").open())}

    folder, common = pets(tmp_path / "pets", range(2, 22)), {"imgsz": 64, "epochs": 1, "noplots": True}
    train.run(data=folder, cfg=TINY, weights="", project=tmp_path, **common)
    record, held = tmp_path / "exp/split.csv", held_out(folder)
    away, stays = sorted(held)[:2]
    record.write_text(record.read_text().replace(f"\n{away},val", f"\n{away},train"))
    renamed = (tmp_path / "exp/weights/best.pt").rename(tmp_path / "exp/pets.pt")
    assert scored(renamed) == held - {away}

    (folder / away).rename(tmp_path / away)
    train.run(data=folder, weights=renamed, project=tmp_path, **common)
    (tmp_path / away).rename(folder / away)
    assert scored(tmp_path / "exp2/weights/best.pt") == held - {away}

    for path in list(folder.iterdir()):
        (side := folder / ("val" if f"{path.stem}.jpg" in (away, stays) else "train")).mkdir(exist_ok=True)
        path.rename(side / path.name)
    assert scored(renamed) == {stays}


def test_a_run_resumes_with_a_split_that_a_spreadsheet_has_saved(tmp_path):
    common = {"imgsz": 64, "epochs": 2, "noplots": True, "save_period": 1}
    train.run(data=pets(tmp_path / "pets", range(12)), cfg=TINY, weights="", project=tmp_path, **common)
    record = tmp_path / "exp/split.csv"
    record.write_bytes(saved := record.read_text().replace("\n", ",note\r\n").encode("utf-8-sig"))
    train.run(resume=tmp_path / "exp/weights/epoch0.pt")
    assert record.read_bytes() == saved
