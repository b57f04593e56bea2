"""Every shipped YAML, and mistakes in one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from asymyolo.models.config import load_config
from asymyolo.models.runtime.graphs import DecodedGraph, to_onnx
from asymyolo.models.runtime.onnx_format import OnnxRunner
from asymyolo.models.summary import gflops, parameter_count
from asymyolo.models.weights.checkpoint_format import Checkpoint
from asymyolo.models.weights.model_loader import load_model
from asymyolo.utils.errors import UserError
from asymyolo.utils.hyps import HYPS, load_hyp
from models.yolo import Model
from tests.helpers import ROOT, TINY, python
from utils.loss import ComputeLoss

YAMLS = sorted(ROOT.glob("models/**/*.yaml"))


@pytest.mark.parametrize("path", YAMLS, ids=lambda path: path.stem)
def test_every_yaml(path, tmp_path):
    torch.manual_seed(0)
    config = load_config(path)
    model = Model({**config, "width_multiple": config["width_multiple"] / 16, "depth_multiple": 0.1}, nc=2)
    images = torch.rand(2, 3, 128, 192)
    for targets in (torch.tensor([[0, 1, 0.5, 0.5, 0.3, 0.4], [1, 0, 0.9, 0.9, 0.15, 0.15]]), torch.zeros(0, 6)):
        model.zero_grad()
        loss, terms = ComputeLoss(model)(model(images), targets)
        loss.backward()
        assert (terms[0] > 0) == bool(len(targets)) and len(terms) == 3 + config.get("angle_loss", False)
        assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)

    Checkpoint.of(model).save(tmp_path / "model.pt")
    loaded = load_model(tmp_path / "model.pt")
    with torch.no_grad():
        expected = model.eval()(images)[0]
        assert torch.equal(loaded(images)[0], expected)
    runner = OnnxRunner(to_onnx(DecodedGraph(loaded.fuse()), images).SerializeToString())
    assert np.allclose(runner.run(images.numpy())[0], expected, rtol=1e-3, atol=1e-3)


def test_published_sizes():
    asym9, yolov4 = Model("yolov5n-asym9.yaml").eval(), Model("yolov4.yaml")
    assert parameter_count(asym9) == 1_872_157
    assert asym9(torch.zeros(1, 3, 640, 640))[0].shape == (1, 24_920, 85)
    assert parameter_count(yolov4) == 64_363_101
    assert 4 * gflops(yolov4, 256) == pytest.approx(91.1, abs=0.2)
    assert gflops(Model("yolov4-kr-al.yaml"), 128) <= 1.05 * gflops(yolov4, 128)


def test_the_other_blocks_of_yolov5s_yamls_build():
    rows = [[-1, 1, "Focus", [8, 3]], [-1, 1, "GhostConv", [16, 3, 2]], [-1, 2, "C3Ghost", [16]], [-1, 1, "C3TR", [16]]]
    rows += [[-1, 2, "BottleneckCSP", [16]], [-1, 2, "Bottleneck", [16]], [-1, 1, "SPP", [16, [3, 5]]]]
    rows += [[-1, 1, "nn.ZeroPad2d", [[0, 1, 0, 1]]], [-1, 1, "nn.MaxPool2d", [2, 1, 0]]]
    head = [[[-1], 1, "Detect", ["nc", "anchors"]]]
    model = Model({"nc": 1, "depth_multiple": 1, "width_multiple": 1, "anchors": 2, "backbone": rows, "head": head})
    keys = ("0.conv.conv", "1.cv2.conv", "2.m.1.conv.2.cv1.conv", "3.m.tr.0.fc1", "4.cv4.conv", "5.1.cv2.bn")
    assert {f"model.{key}.weight" for key in keys} <= model.state_dict().keys()
    assert model.eval()(torch.zeros(1, 3, 32, 16))[0].shape == (1, 2 * 8 * 4, 6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("C3, [24]", "C33, [24]", r"row 3.*'C3'"),
        ("families:", "famlies:", "nearest valid name is 'families'"),
        ("[[3, 5], 1", "[[3, 9], 1", r"row 6.*'from' is 9"),
        ("[-1, 1, C3, [32]]", "[[3, 4], 1, Concat, [1]]", r"row 5 \(Concat\).*\(24, 32, 32\)"),
        ("nc: 3", "nc: 3\nactivation: __import__('os').getcwd()", "activation"),
        ("nc: 3", "nc: [3", "bad YAML"),
        ("nc: 3", "nc: 3\nangle_loss: true", "KRDetect"),
    ],
)
def test_a_mistake_in_a_model_yaml_is_named(tmp_path, old, new, message):
    (tmp_path / "bad.yaml").write_text(TINY.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        Model(tmp_path / "bad.yaml")


def test_hyp_files_are_merged_and_checked(tmp_path):
    (path := tmp_path / "hyp.yaml").write_text("lr0: 1e-3")
    assert load_hyp(path) == replace(load_hyp(), lr0=0.001)
    assert all(load_hyp(shipped).lr0 > 0 for shipped in HYPS.glob("*.yaml"))
    path.write_text("mosiac: 0")
    with pytest.raises(UserError, match=r"'mosiac'.*'mosaic'"):
        load_hyp(path)


def test_the_summary_script():
    printed = python("models/yolo.py", "--cfg", "yolov5n-asym9.yaml", "--profile", "--imgsz", 64).stdout
    assert all(part in printed for part in ("1,872,157 parameters", "GFLOPs", "8 x 7", "wide", "ms", "SPPF"))
