"""train.py --tile and --imgsz auto."""

import cv2
import numpy as np
import pytest

import asymyolo
import train
from asymyolo.training.input_size import advise
from asymyolo.utils.datasets.windows import Windows
from asymyolo.utils.io.yaml_io import read_yaml
from tests.helpers import flags, pixel_split, python, read_split, score

SIDE, PLACES = 576, [(10, 20), (230, 250), (470, 400)]


@pytest.fixture(scope="module")
def large(shapes, tmp_path_factory):
    """The shapes, three at a time, pasted into large grey images."""
    root = tmp_path_factory.mktemp("large")
    for name in ("train", "val"):
        split = read_split(shapes, name)
        for kind in ("images", "labels"):
            (root / kind / name).mkdir(parents=True)
        for first in range(0, len(split), 3):
            canvas, rows = np.full((SIDE, SIDE, 3), 114, np.uint8), []
            for index, (x, y) in enumerate(PLACES, first):
                image, objects = cv2.imread(split.paths[index]), split.objects(index)
                canvas[y : y + image.shape[0], x : x + image.shape[1]] = image
                for kind, (x1, y1, x2, y2) in zip(objects.classes, (objects.boxes + np.array([x, y, x, y])) / SIDE):
                    rows.append(f"{kind} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}")
            cv2.imwrite(str(root / f"images/{name}/{first}.png"), canvas)
            (root / f"labels/{name}/{first}.txt").write_text("\n".join(rows))
    (root / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {list(split.names)}")
    return root / "data.yaml"


def test_windows_are_the_images_own_pixels_and_show_objects_and_background(tmp_path):
    """One white square on black, which lies across the blocks that the image is kept in."""
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    image = np.zeros((1000, 1000, 3), np.uint8)
    image[500:530, 240:280] = 255
    cv2.imwrite(str(tmp_path / "images/a.png"), image)
    (tmp_path / "labels/a.txt").write_text("0 0.26 0.515 0.04 0.03")
    (tmp_path / "data.yaml").write_text("train: images\nval: images\nnames: [square]")
    windows = Windows(read_split(tmp_path / "data.yaml"), 128, 128, seed=0)
    samples = [windows.get_sample(0, epoch) for epoch in range(60)]
    shown = [sample for sample in samples if len(sample.boxes)]
    assert 30 < len(shown) < 56 and len({tuple(sample.boxes[0]) for sample in shown}) > 25
    for sample in shown:
        pixels, boxes = windows.read_sample(sample), sample.boxes
        ys, xs = np.nonzero(pixels[..., 0] > 127)
        assert pixels.shape == (128, 128, 3)
        assert boxes[0] == pytest.approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=0.01)


def test_weights_that_were_trained_on_tiles_are_run_on_tiles(large, weights, shapes, tmp_path):
    python("train.py", *flags(weights=weights, data=large, tile=True, epochs=1, noplots=True, project=tmp_path))
    best = tmp_path / "exp/weights/best.pt"
    assert score(best, large, tmp_path) > 0.6 * score(weights, shapes, tmp_path)
    assert score(best, large, tmp_path, tile=0) < 0.1
    photo, labels = large.parent / "images/val/0.png", len(read_split(large).objects(0).boxes)
    python("export.py", "--weights", best, "--include", "onnx")
    for file in (best, best.with_suffix(".onnx")):
        python("detect.py", *flags(weights=file, source=photo, project=tmp_path, name=file.name), "--save-txt")
        rows = (tmp_path / file.name / "labels/0.txt").read_text().splitlines()
        assert len(asymyolo.load(file)(photo).xyxy[0]) == len(rows) >= labels / 2


@pytest.mark.parametrize(
    "side, box, imgsz, tile",
    [(2000, 400, 320, False), (2000, 75, 640, False), (500, 5, 512, False), (4000, 20, 1280, True)],
)
def test_the_advice_gives_small_objects_24_pixels_without_enlarging_images(side, box, imgsz, tile):
    advice = advise(pixel_split([[[0, 0, 0, box, box, 0]]] * 4, 1, side))
    assert (advice.imgsz, advice.tile) == (imgsz, tile)


def test_auto_trains_at_the_size_that_check_advises(shapes, weights, tmp_path):
    checked = python("train.py", *flags(data=shapes, check=True, project=tmp_path, name="check"))
    train.run(data=shapes, weights=weights, imgsz="auto", epochs=1, noplots=True, project=tmp_path)
    assert f"--imgsz {read_yaml(tmp_path / 'exp/opt.yaml')['imgsz']} suits" in checked.stdout + checked.stderr
