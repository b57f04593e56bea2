"""A result is never stale, and never mixed with another run's."""

from pathlib import Path

import cv2
import torch
from torch import nn

import compare
import detect
import export
import train
from asymyolo.demo import make_dataset
from asymyolo.inference.predictor import Predictor
from asymyolo.models.registry import BLOCKS, register
from asymyolo.models.runtime.opening import open_runner
from asymyolo.models.weights.checkpoint_format import Checkpoint
from asymyolo.models.weights.model_loader import load_model
from asymyolo.models.yolo import Model
from asymyolo.training.run_folder import read_results
from asymyolo.training.trainer import Trainer
from asymyolo.utils.general import non_max_suppression
from tests.helpers import ROOT, TINY, files, flags, python

BLOCK = """
from torch import nn
from asymyolo.models.registry import register

@register("none")
class Scale(nn.Module):
    def forward(self, x):
        if not (self.training and x.requires_grad):
            return x
        from helpers_directory.gains import GAIN
        return x * GAIN
"""
PATCH = "from asymyolo.models import common\ncommon.Bottleneck.forward = lambda self, x: x * {}\n"


def test_compare_retrains_after_an_edit_to_a_helper_a_patch_or_the_pixels(weights, tmp_path):
    def run_compare():
        arguments = flags(cfg=[TINY, "own.yaml"], weights=weights, data="set/data.yaml", seeds=1, epochs=1, freeze=0)
        arguments += ["--noplots", "--import", "own.py", "patch.py", "--project", "."]
        return python(ROOT / "compare.py", *arguments, cwd=tmp_path).stdout

    images = sorted(make_dataset(tmp_path / "set", 4, 4, 64).parent.glob("images/train/*"))
    for path in images:
        cv2.imwrite(str(path.with_suffix(".bmp")), cv2.imread(str(path)))
        path.unlink()
    (tmp_path / "helpers_directory").mkdir()
    (helper := tmp_path / "helpers_directory/gains.py").write_text("GAIN = 1.0")
    (patch := tmp_path / "patch.py").write_text(PATCH.format(1))
    (tmp_path / "own.py").write_text(BLOCK)
    (tmp_path / "own.yaml").write_text(f"extends: {TINY}\ninsert: [[3, Scale]]")
    assert "2 to train" in run_compare()
    helper.write_text("GAIN = 0.5")
    assert "own is trained again, as " + str(helper) in run_compare()
    patch.write_text(PATCH.format(2))
    assert "2 to train" in run_compare()
    for path in (path.with_suffix(".bmp") for path in images):
        cv2.imwrite(str(path), 255 - cv2.imread(str(path)))
    assert "as the training images changed" in run_compare()


class StripPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.AdaptiveAvgPool2d((None, 1))
        self.columns = nn.AdaptiveMaxPool2d((1, None))

    def forward(self, x):
        return x * (self.rows(x) + self.columns(x)).sigmoid()


class Unconvertible(nn.Module):
    def forward(self, x):
        return x + 0 * torch.fft.fft(x).real


def save_with_block(block, path, monkeypatch):
    monkeypatch.setitem(BLOCKS, block.__name__, None)  # so that it is unregistered afterwards
    register("none")(block)
    path.with_suffix(".yaml").write_text(f"extends: {TINY}\ninsert: [[3, {block.__name__}]]")
    Checkpoint.of(Model(path.with_suffix(".yaml"))).save(path)
    return path


def test_pooling_along_one_axis_converts_to_onnx(tmp_path, monkeypatch):
    runner = open_runner(save_with_block(StripPooling, tmp_path / "strip.pt", monkeypatch), "cpu")
    assert type(runner).__name__ == "OnnxRunner"


def test_latencies_share_one_runtime_when_a_model_does_not_convert(weights, shapes, tmp_path, monkeypatch, capfd):
    def record_runtime(predictor, images):
        timed_runtimes.add(type(predictor.models.runners[0]).__name__)
        return real_call(predictor, images)

    timed_runtimes = set()
    real_call = Predictor.__call__
    monkeypatch.setattr(Predictor, "__call__", record_runtime)
    other = save_with_block(Unconvertible, tmp_path / "fft.pt", monkeypatch)
    compare.run(data=shapes, runs=[weights, other], imgsz=96, project=tmp_path)
    assert timed_runtimes == {"TorchRunner"} and "IR graph" not in "".join(capfd.readouterr())


def test_a_second_run_in_a_directory_is_refused_before_it_writes(weights, shapes, tmp_path, monkeypatch):
    settings = {"weights": weights, "data": shapes, "epochs": 1, "noplots": True, "project": tmp_path, "exist_ok": True}
    real_run = Trainer.run

    def start_second_run(trainer):
        before = files(tmp_path / "exp")
        assert "another run is writing" in python("train.py", *flags(**settings, seed=1), ok=False).stderr
        assert files(tmp_path / "exp") == before
        return real_run(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run", start_second_run)
        train.run(**settings)
    assert train.run(**settings).save_dir == str(tmp_path / "exp")


def test_an_int8_export_leaves_the_float_one(weights, shapes):
    (float_path,) = map(Path, export.run(weights=weights, include="onnx", imgsz=96))
    content = float_path.read_bytes()
    (int8_path,) = export.run(weights=weights, include="onnx", imgsz=96, int8=True, data=shapes)
    assert Path(int8_path).name == "tiny-int8.onnx" and float_path.read_bytes() == content


def test_prelabels_of_a_second_source_leave_those_of_the_first(weights, shapes, tmp_path):
    settings = {"weights": weights, "save_labels": "yolo", "project": tmp_path, "exist_ok": True, "nosave": True}
    for split in ("train", "val", "val"):
        run = detect.run(**settings, source=shapes.parent / "images" / split)
    assert [len(list(dataset.glob("labels/*"))) for dataset in sorted(run.glob("dataset-*"))] == [24, 12]


def test_nms_depends_only_on_its_arguments(weights):
    model = load_model(weights).eval()
    images = torch.rand(1, 3, 112, 144, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        bare = model.layout.decode(model.layout.grids(model.blocks(images))).numpy()
        before = non_max_suppression(bare, 1e-6, 0.3, max_det=2000)[0]
        output = model(images)[0]
    assert len(non_max_suppression(bare, 1e-6, 0.3, max_det=2000)[0]) == len(before)
    assert len(non_max_suppression(output, 1e-6, 0.3, max_det=2000)[0]) != len(before)


def test_validation_does_not_collapse_early_in_a_run_from_scratch(tmp_path, monkeypatch):
    """The first four epochs of `make demo`. With BatchNorm's running statistics, each has an mAP50 under 0.2."""
    monkeypatch.setattr(Trainer, "_out_of_patience", lambda trainer: trainer.progress.epoch == 4)
    data = make_dataset(tmp_path / "set")
    train.run(cfg="yolov5n-asym9.yaml", weights="", data=data, imgsz=160, epochs=25, noplots=True, project=tmp_path)
    rows = read_results(tmp_path / "exp/results.csv")
    assert len(rows) == 4 and max(row["metrics/mAP_0.5"] for row in rows) > 0.22
