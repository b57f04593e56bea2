"""export.py, and running what it makes."""

import ast
import zipfile

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import asymyolo
import export
import val
from asymyolo.models.runtime import graphs
from asymyolo.models.weights.checkpoint_format import Checkpoint
from asymyolo.models.weights.model_loader import load_model
from asymyolo.utils.errors import UserError
from tests.helpers import TINY, assert_same_rows


@pytest.fixture(params=["Detect", "DarknetDetect", "KRDetect"])
def any_head(request, weights, tmp_path):
    (cfg := tmp_path / "head.yaml").write_text(f"extends: {TINY}\ndetector: {request.param}")
    Checkpoint.of(load_model(weights, cfg)).save(weights)
    return weights


def ap(weights, shapes, **more):
    return val.run(
        weights=weights, data=shapes, imgsz=96, square=True, plots=False, project=shapes.parent.parent / "val", **more
    ).figures[3]


def test_every_format_scores_as_its_checkpoint(any_head, shapes):
    expected = ap(any_head, shapes)
    paths = export.run(weights=any_head, include=["onnx", "torchscript", "openvino"], imgsz=96)
    assert [path.partition("tiny")[2] for path in paths] == [".onnx", ".torchscript", "_openvino_model"]
    assert expected > 0.2 and [ap(path, shapes) for path in paths] == pytest.approx([expected] * 3, abs=1e-3)
    assert ap(paths[0], shapes, dnn=True) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("variant", "formats", "tolerance"),
    [
        ({"dynamic": True}, ["onnx", "torchscript", "openvino"], 1e-3),
        ({"raw": True}, ["onnx", "torchscript", "openvino"], 1e-3),
        ({"simplify": True, "batch_size": 5}, ["onnx"], 1e-3),
        ({"half": True}, ["onnx", "torchscript", "openvino"], 0.02),
        ({"int8": True}, ["onnx", "openvino"], 0.08),
    ],
    ids=["dynamic", "raw", "simplify", "half", "int8"],
)
def test_variants_score_as_their_checkpoint(weights, shapes, variant, formats, tolerance):
    for path in export.run(weights=weights, include=formats, imgsz=96, data=shapes, **variant):
        assert ap(path, shapes) == pytest.approx(ap(weights, shapes), abs=tolerance), path


def test_the_onnx_file_keeps_yolov5s_contract(weights):
    (path,) = export.run(weights=weights, include="onnx", imgsz=[64, 96])
    session = onnxruntime.InferenceSession(path)
    ends = [(end.name, end.shape, end.type) for end in (*session.get_inputs(), *session.get_outputs())]
    rows = 8 * 12 + 8 * 11 + 7 * 12 + 4 * 6 + 4 * 5 + 3 * 6
    assert ends == [("images", [1, 3, 64, 96], "tensor(float)"), ("output0", [1, rows, 8], "tensor(float)")]
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata["stride"] == "16" and ast.literal_eval(metadata["names"]) == {0: "box", 1: "oval", 2: "triangle"}
    net, images = cv2.dnn.readNetFromONNX(path), torch.rand(1, 3, 64, 96)
    net.setInput(images.numpy())
    assert np.allclose(net.forward(), load_model(weights)(images)[0].detach(), rtol=1e-3, atol=1e-3)
    (path,) = export.run(weights=weights, include="onnx", imgsz=96, dynamic=True)
    session = onnxruntime.InferenceSession(path)
    assert session.get_inputs()[0].shape == ["batch", 3, "height", "width"]
    assert session.get_outputs()[0].shape[:2] == ["batch", "anchors"]


@pytest.mark.parametrize("mode", ["auto", "single"])
def test_the_nms_graph_gives_the_same_boxes(any_head, shapes, mode):
    (path,) = export.run(
        weights=any_head, include="onnx", imgsz=96, nms=True, conf_thres=0.01, nms_mode=mode, batch_size=2
    )
    assert [output.shape for output in onnxruntime.InferenceSession(path).get_outputs()] == [[2, 100, 6], [2]]
    images = [*sorted(shapes.parent.glob("images/val/*")), np.zeros((96, 96, 3), np.uint8)]
    expected = asymyolo.load(any_head, conf=0.01, max_det=100, nms_mode=mode)(images, 96).rows
    for got, wanted in zip(asymyolo.load(path)(images).rows, expected, strict=True):
        assert_same_rows(got, wanted[:, :6], 1e-2)


def test_a_wrong_export_fails_and_leaves_the_old_file(weights, monkeypatch):
    def spoiled(*arguments):
        proto = real(*arguments)
        kernel = proto.graph.initializer[0]
        kernel.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(kernel), kernel.name))
        return proto

    real = graphs.to_onnx
    monkeypatch.setattr(graphs, "to_onnx", spoiled)
    weights.with_suffix(".onnx").write_text("old")
    with pytest.raises(UserError, match="differs from torch"):
        export.run(weights=weights, include="onnx", imgsz=96)
    assert weights.with_suffix(".onnx").read_text() == "old" and len(list(weights.parent.iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"include": "engine"}, "trtexec"),
        ({"include": "onx"}, "'onnx'"),
        ({"nms": True}, "for --include onnx"),
        ({"iou": 0.5}, "--nms"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(weights, arguments, message):
    with pytest.raises(UserError, match=message):
        export.run(weights=weights, **arguments)


@pytest.mark.parametrize("dynamic", [False, True])
def test_torchscript_is_tied_to_no_device(weights, dynamic):
    (path,) = export.run(weights=weights, imgsz=96, dynamic=dynamic)
    with zipfile.ZipFile(path) as archive:
        code = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".py"))
    assert b"sigmoid" in code and b"cpu" not in code
