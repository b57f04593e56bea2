"""A model's size, classes and data travel with it, and are used unless the user says otherwise."""

import csv
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import asymyolo
import compare
import detect
import export
import train
import val
from asymyolo.models.runtime.multibackend import DetectMultiBackend
from asymyolo.models.weights.checkpoint_format import read_checkpoint
from asymyolo.models.weights.model_loader import load_model
from asymyolo.utils.errors import UserError
from tests.helpers import assert_same_rows, files, save_as_yolov5, score


def test_every_interface_runs_weights_at_their_own_size(weights, shapes, photo, tmp_path):
    assert score(weights, shapes, tmp_path) == score(weights, shapes, tmp_path, imgsz=96) > 0.3
    unsized, sized = (
        files(detect.run(weights=weights, source=photo, save_txt=True, project=tmp_path, **size))
        for size in ({}, {"imgsz": 96})
    )
    assert unsized == sized
    assert asymyolo.load(weights)(photo).s == (1, 3, 96, 96) != asymyolo.load(weights)(photo, 128).s


@pytest.mark.parametrize(("flags", "side"), [({}, 96), ({"dynamic": True}, 96), ({"dynamic": True, "imgsz": 128}, 128)])
def test_exports_carry_their_size(weights, photo, flags, side):
    for path in export.run(weights=weights, include=["onnx", "torchscript", "openvino"], **flags):
        assert asymyolo.load(path)(photo).s == (1, 3, side, side), path


def test_yolov5s_weights_have_their_size_in_them_or_in_their_run_folder(weights, photo, tmp_path):
    inside = save_as_yolov5(load_model(weights), tmp_path / "new.pt", opt={"imgsz": 128})
    (tmp_path / "run/weights").mkdir(parents=True)
    (tmp_path / "run/opt.yaml").write_text("imgsz: 160")
    beside = save_as_yolov5(load_model(weights), tmp_path / "run/weights/best.pt")
    unknown = shutil.copy(beside, tmp_path / "old.pt")
    assert [asymyolo.load(path)(photo).s[2] for path in (inside, beside, unknown)] == [128, 160, 640]


@pytest.fixture
def at_192(weights, tmp_path):
    checkpoint = read_checkpoint(weights)
    checkpoint.imgsz = 192
    checkpoint.save(tmp_path / "larger.pt")
    return tmp_path / "larger.pt"


def test_a_comparison_scores_each_at_its_own_size(weights, at_192, shapes, tmp_path):
    folder = compare.run(data=shapes, runs=[weights, at_192], project=tmp_path)
    figures = [float(row["AP"]) for row in csv.DictReader((folder / "models.csv").read_text().splitlines())]
    assert figures == pytest.approx([score(weights, shapes, tmp_path, imgsz=side) for side in (96, 192)], abs=1e-4)


def test_an_ensembles_members_each_see_their_own_size(weights, at_192, photo):
    blind = read_checkpoint(at_192)
    for level in (0, 1):
        blind.state[f"model.6.m.{level}.weight"] *= 0
    blind.save(at_192)
    together, alone = (asymyolo.load(these, conf=0.4)(photo).rows[0] for these in ([weights, at_192], weights))
    assert len(alone)
    assert_same_rows(together, alone, 1)


def test_a_run_keeps_the_size_of_its_weights_and_passes_on_its_data(weights, shapes, tmp_path):
    best = Path(
        train.run(weights=weights, data=shapes, epochs=1, project=tmp_path, noplots=True).save_dir, "weights/best.pt"
    )
    assert read_checkpoint(best).imgsz == 96
    assert val.run(weights=best, project=tmp_path, plots=False).figures[3] == score(best, shapes, tmp_path)
    (path,) = export.run(weights=best, include="onnx", int8=True)
    assert score(path, shapes, tmp_path) > 0.3


def test_int8_is_never_calibrated_on_other_data(weights):
    with pytest.raises(UserError, match="name them with --data"):
        export.run(weights=weights, include="onnx", int8=True)


def test_an_export_with_no_names_gives_numbers_unless_data_names_them(weights, shapes, photo, tmp_path):
    (path,) = export.run(weights=weights, include="onnx", imgsz=96)
    proto = onnx.load(path)
    del proto.metadata_props[:]
    onnx.save(proto, path)

    def predicted(**more):
        folder = detect.run(weights=path, source=photo.parent, save_csv=True, nosave=True, project=tmp_path, **more)
        return {row[1] for row in csv.reader((folder / "predictions.csv").read_text().splitlines()[1:])}

    assert predicted() == {"0", "1", "2"} and predicted(data=shapes) == {"box", "oval", "triangle"}
    assert asymyolo.load(path).names == DetectMultiBackend(path).names == {0: "0", 1: "1", 2: "2"}
    with pytest.raises(UserError, match="have 3 classes, but"):
        predicted(data="coco128.yaml")


def test_the_cap_grows_with_the_tiles_and_reaching_one_is_said(weights, photo, tmp_path, capsys):
    large = np.tile(np.asarray(Image.open(photo)), (22, 22, 1))
    assert len(asymyolo.load(weights, tile=True)(large, 96).rows[0]) > 1000 and not capsys.readouterr().err
    assert len(asymyolo.load(weights, tile=True, max_det=20)(large[:480, :480], 96).rows[0]) == 20
    assert "cap of 20 detections" in capsys.readouterr().err
    detect.run(weights=weights, source=photo.parent, max_det=2, project=tmp_path)
    assert capsys.readouterr().err.count("cap of 2 detections") == 1
    (path,) = export.run(weights=weights, include="onnx", nms=True, topk_all=2)
    detect.run(weights=path, source=photo.parent, project=tmp_path)
    assert "--topk-all" in capsys.readouterr().err


def test_names_can_be_set_as_a_list(weights, photo):
    model = asymyolo.load(weights)
    model.names = ["a", "b", "c"]
    assert set((results := model(photo, 96)).pandas().xyxy[0]["name"]) <= set("abc") and "image 1/1" in str(results)
    with pytest.raises(UserError, match="none for class 2"):
        model.names = ["a", "b"]


def test_an_export_of_fixed_size_takes_augment(weights):
    (path,) = export.run(weights=weights, include="onnx", imgsz=96)
    images = torch.rand(1, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    plain, augmented = (DetectMultiBackend(path)(images, augment=augment) for augment in (False, True))
    assert augmented.shape[1] == 3 * plain.shape[1] and torch.equal(augmented[:, : plain.shape[1]], plain)
