"""The Python API, torch.hub, and the imports that YOLOv5 scripts start with."""

import shutil

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import asymyolo
import export
from asymyolo.utils.errors import UserError
from tests.helpers import ROOT, files, serve


def test_every_kind_of_input_gives_the_same(weights, photo):
    model, rgb = asymyolo.load(weights), np.asarray(Image.open(photo))
    with serve(photo.parent) as address:
        inputs = [photo, str(photo), f"{address}/000.jpg", Image.open(photo), rgb, rgb.transpose(2, 0, 1), rgb / 255]
        results = model([*inputs, np.dstack([rgb, rgb[..., 0]])], size=96)
    assert len(results.xyxy[0]) and all(torch.equal(rows, results.xyxy[0]) for rows in results.xyxy)
    assert results.files[2:5] == ["000.jpg", "000.jpg", "image4.jpg"] and results.s == (8, 3, 96, 96)
    assert torch.equal(*model([rgb[..., 1], rgb[..., [1, 1, 1]]], 96).xyxy)
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 48, 8)


def test_results_have_yolov5s_attributes(weights, photo, tmp_path):
    results = asymyolo.load(weights)([photo, np.zeros((40, 96, 3), np.uint8)], 96)
    (x1, y1, x2, y2, score, label), tables = results.xyxy[0][0].tolist(), results.pandas()
    assert results.xywhn[0][0].tolist() == pytest.approx(
        [(x1 + x2) / 192, (y1 + y2) / 192, (x2 - x1) / 96, (y2 - y1) / 96, score, label]
    )
    assert list(tables.xyxy[1]) == ["xmin", "ymin", "xmax", "ymax", "confidence", "class", "name"]
    assert tables.xywh[0].loc[0, ["width", "name"]].tolist() == [pytest.approx(x2 - x1), results.names[label]]
    assert "image 2/2: 40x96 (no detections)" in str(results) and [len(one) for one in results.tolist()] == [1, 1]
    assert not np.array_equal(results.ims[0].copy(), results.render()[0])
    results.save(save_dir=tmp_path / "saved")
    crops = results.crop(save_dir=tmp_path / "crops")
    assert sorted(files(tmp_path / "saved")) == ["000.jpg", "image1.jpg"]
    assert len(crops) == len(results.pred[0]) == len(list(tmp_path.glob("crops/crops/*/*.jpg")))
    results.pred[0] = results.pred[0][:1]
    assert len(results.pandas().xyxy[0]) == 1


def test_settings_take_effect_at_any_time(weights, photo):
    model = asymyolo.load(weights).eval().cpu()
    usual = len(model(photo, 96).xyxy[0])
    model.conf, model.classes, model.max_det = 0.0001, [2], usual + 1
    assert model(photo, 96, augment=True).xyxy[0][:, 5].tolist() == [2] * (usual + 1)
    with pytest.raises(UserError, match="the valid names are size, conf"):
        asymyolo.load(weights, confidence=0.5)


def test_tiles_asked_for_in_one_call_are_merged_as_if_asked_for_at_first(weights, photo):
    (path,) = export.run(weights=weights, include="onnx", nms=True)
    large = np.tile(np.asarray(Image.open(photo)), (3, 3, 1))
    wanted = asymyolo.load(path, tile=True)(large).rows[0]
    assert len(wanted) and np.array_equal(asymyolo.load(path)(large, tile=True).rows[0], wanted)


def test_an_ensemble_of_twins_finds_what_one_does(weights, photo):
    assert np.array_equal(asymyolo.load([weights] * 2)(photo, 96).rows[0], asymyolo.load(weights)(photo, 96).rows[0])


def test_tiles_find_what_is_too_small_in_the_whole(weights, photo):
    large = np.tile(np.asarray(Image.open(photo)), (6, 6, 1))
    alone, whole, tiled = (
        len(asymyolo.load(weights, tile=t)(i, 96).rows[0]) for i, t in ((photo, None), (large, None), (large, True))
    )
    assert whole < 18 * alone < 36 * alone <= tiled < 72 * alone


def test_torch_hub(weights, photo, tmp_path, monkeypatch):
    expected = asymyolo.load(weights)(photo, 96).xyxy[0]
    monkeypatch.chdir(tmp_path)
    shutil.copy(weights, "yolov5n6.pt")
    for entry in (("custom", weights), ("yolov5n6",)):
        assert torch.equal(torch.hub.load(str(ROOT), *entry, source="local")(photo, 96).xyxy[0], expected)
    blank = torch.hub.load(str(ROOT), "yolov5n", source="local", pretrained=False, channels=4, classes=2)
    assert blank(torch.zeros(2, 4, 64, 64))[0].shape == (2, 3, 8, 8, 7)


@pytest.mark.parametrize("loader", ["DetectMultiBackend", "attempt_load"])
def test_a_yolov5_script_runs_as_it_is(weights, photo, loader):
    from models.common import DetectMultiBackend
    from models.experimental import attempt_load
    from utils.augmentations import letterbox
    from utils.general import check_img_size, non_max_suppression, scale_boxes
    from utils.torch_utils import select_device

    model = {"DetectMultiBackend": DetectMultiBackend, "attempt_load": attempt_load}[loader](
        weights, select_device("cpu")
    )
    original = cv2.resize(cv2.imread(str(photo)), (200, 150))
    boxed = letterbox(original, check_img_size(90, s=16), stride=16)[0]
    images = torch.from_numpy(boxed[..., ::-1].transpose(2, 0, 1).copy())[None] / 255
    (rows,) = non_max_suppression(model(images), 0.01)
    scale_boxes(images.shape[2:], rows[:, :4], original.shape)
    assert torch.allclose(rows, asymyolo.load(weights, conf=0.01)(original[..., ::-1], 96).xyxy[0], atol=1e-2)
