"""Images as users bring them, through every interface."""

import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

import asymyolo
import detect
import train
import val
from asymyolo.utils.io.images import probe_image, read_image
from tests.helpers import SHARED, files, flags, needs_data, python

TURN = Image.Transpose
STORED_AS = {2: TURN.FLIP_LEFT_RIGHT, 3: TURN.ROTATE_180, 4: TURN.FLIP_TOP_BOTTOM, 5: TURN.TRANSPOSE}
STORED_AS |= {6: TURN.ROTATE_90, 7: TURN.TRANSVERSE, 8: TURN.ROTATE_270}


def variants(upright, folder):
    folder.mkdir(parents=True)
    upright.save(folder / "clean.png")
    for orientation, turn in STORED_AS.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        for suffix in ("jpg", "png", "webp", "tif")[: 4 if orientation == 6 else 1]:
            path = folder / f"exif{orientation}{suffix}.{suffix}"
            quality = {} if suffix == "tif" else {"quality": 100, "subsampling": 0}
            upright.transpose(turn).save(path, exif=exif, **quality)
            assert ImageOps.exif_transpose(Image.open(path)).size == upright.size
    upright.convert("CMYK").save(folder / "cmyk.jpg", quality=100)
    upright.convert("RGBA").save(folder / "alpha.png")
    upright.quantize(256).save(folder / "palette.png")
    upright.save(folder / "фото [1] a.JPG", quality=100, subsampling=0)
    upright.save(folder / "lossless.webp", lossless=True)
    cv2.imwrite(str(folder / "deep.png"), np.asarray(upright)[..., ::-1].astype(np.uint16) * 257)
    (folder / "trailing.jpg").write_bytes((folder / "фото [1] a.JPG").read_bytes() + b"more bytes")
    return sorted(folder.iterdir())


def test_every_kind_of_image_is_the_same_in_every_interface(tmp_path, weights, photo):
    images = tmp_path / "my [set]" / "images"
    paths = variants(Image.open(photo).crop((0, 0, 96, 88)), images)
    before, model = [path.read_bytes() for path in paths], asymyolo.load(weights)
    clean = model(images / "clean.png", 96).xywhn[0][0].numpy()
    for path in paths:
        (images / f"{path.stem}.txt").write_text(" ".join(map(str, [int(clean[5]), *clean[:4]])))
    (data := images.parent / "data.yaml").write_text("val: images\nnames: [box, oval, triangle]")
    val.run(weights=weights, data=data, imgsz=96, project=tmp_path, name="val", save_json=True, plots=False)
    validated = json.loads((tmp_path / "val/tiny_predictions.json").read_text())
    folder = detect.run(weights=weights, source=images, imgsz=96, project=tmp_path, save_txt=True)

    def has(boxes, box, tolerance):
        return abs(np.asarray(boxes) - box).max(1).min() < tolerance

    for path in paths:
        assert probe_image(path) == (88, 96), path
        assert abs(read_image(path).astype(int) - read_image(images / "clean.png")).mean() < 3, path
        assert all(has(model(given, 96).xywhn[0][:, :4], clean[:4], 0.02) for given in (path, Image.open(path))), path
        assert has(np.loadtxt(folder / "labels" / f"{path.stem}.txt", ndmin=2)[:, 1:], clean[:4], 0.03), path
        best = next(row["bbox"] for row in validated if row["image_id"] == "clean")
        assert has([row["bbox"] for row in validated if row["image_id"] == path.stem], best, 2), path
    assert [path.read_bytes() for path in paths] == before


@needs_data
def test_pngsuite_equals_opencv():
    paths = sorted((SHARED / "pngsuite").glob("*.png"))
    assert len(paths) == 21
    for path in paths:
        assert abs(read_image(path).astype(int) - cv2.imread(str(path))).max() <= 1, path


def test_unreadable_images_are_named_and_the_rest_processed(tmp_path, weights, photo):
    (source := tmp_path / "in").mkdir()
    shutil.copy(photo, source / "good.jpg")
    (source / "._good.jpg").write_bytes(b"\0\5\x16\7")
    arguments = ["detect.py", *flags(weights=weights, source=source, imgsz=96, project=tmp_path)]
    assert "Hidden files left out: 1" in python(*arguments).stdout
    bad = {"empty.jpg": b"", "cut.jpg": photo.read_bytes()[:900], "phone.heic": b"data", "clip.mp4": b"data"}
    for name, content in bad.items():
        (source / name).write_bytes(content)
    errors = python(*arguments, ok=False).stderr
    assert all(name in errors for name in bad) and "4 of 5" in errors
    assert list(files(tmp_path / "exp2")) == ["good.jpg"]


@pytest.mark.parametrize("imgsz", [1, 96])
def test_extreme_sizes_work(tmp_path, weights, dataset, imgsz):
    for split in ("train", "val"):
        for index, size in enumerate([(1, 1), (20, 3000), (8000, 6000) if imgsz > 1 else (3000, 20)]):
            Image.new("RGB", size, "red").save(dataset / "images" / split / f"00{index}.jpg")
    common = {"weights": weights, "imgsz": imgsz, "project": tmp_path}
    run = train.run(data=dataset / "data.yaml", epochs=1, noplots=True, **common)
    assert np.isfinite(np.loadtxt(f"{run.save_dir}/results.csv", delimiter=",", skiprows=1)).all()
    assert 0 <= val.run(data=dataset / "data.yaml", plots=False, **common).figures[3] <= 1
    folder = detect.run(source=dataset / "images/val", conf_thres=0, max_det=3, save_crop=True, augment=True, **common)
    assert probe_image(folder / "001.jpg") == (3000, 20)
    assert len(asymyolo.load(weights)(sorted((dataset / "images/val").iterdir())[:2], imgsz)) == 2
