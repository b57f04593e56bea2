"""Exports in other runtimes: NCNN, LiteRT, OpenCV, a browser, the operators of TensorRT and RKNN, and no torch."""

import ast
import csv
import json
import os
import re
import subprocess
import sys
import zipfile

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import asymyolo
import export
from asymyolo.models.runtime.runner import to_planes
from asymyolo.models.weights.checkpoint_format import Checkpoint
from asymyolo.models.weights.model_loader import load_model
from asymyolo.models.yolo import Model
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.yaml_io import read_yaml
from tests.browser import browser_page
from tests.helpers import ROOT, STORED, TINY, assert_same_rows, flags, python, score

OPERATORS = {name: set(text.split()) for name, text in read_yaml(ROOT / "tests" / "operators.yaml").items()}
NANO = sorted(path.name for path in ROOT.glob("models/**/*.yaml") if re.match(r"yolo(v5|v8|11|26)n", path.name))
WEB_RUNTIME = ROOT / ".venv" / "onnxruntime-web"
RUN_IN_OPENCV = """
import sys, cv2, numpy as np
for path in sys.argv[1:]:
    net, stored = cv2.dnn.readNetFromONNX(path), np.load(path + ".npz")
    net.setInput(stored["input"])
    assert np.allclose(net.forward(), stored["output"], rtol=1e-3, atol=1e-3), path
print(cv2.__version__[0])
"""


@pytest.fixture(params=["pooled keypoints", "towers"])
def trained(request, weights, tmp_path):
    """Between them they have every kind of operation that a shipped head has."""
    (cfg := tmp_path / "head.yaml").write_text(f"extends: {TINY}\ndetector: KRDetect")
    model = load_model(STORED / "format2.pt") if request.param == "towers" else load_model(weights, cfg)
    Checkpoint.of(model).save(weights)
    return weights


def test_ncnn_and_tflite_score_as_their_checkpoint(trained, shapes, tmp_path):
    pytest.importorskip("pnnx"), pytest.importorskip("litert_torch")
    paths = export.run(weights=trained, include=["ncnn", "tflite"], imgsz=[96, 128])
    assert [path.partition("tiny")[2] for path in paths] == ["_ncnn_model", "-fp32.tflite", "-fp16.tflite"]
    expected = score(export.run(weights=trained, include="onnx", imgsz=[96, 128])[0], shapes, tmp_path)
    assert expected > 0.2 and [score(path, shapes, tmp_path) for path in paths] == pytest.approx(
        [expected] * 3, abs=3e-3
    )
    assert export.run(weights=trained, include="ncnn", half=True, raw=True) == paths[:1]  # it replaces its own
    assert score(paths[0], shapes, tmp_path) == pytest.approx(score(trained, shapes, tmp_path, square=True), abs=0.01)


def test_the_int8_tflite_file_is_as_yolov5s(weights, shapes, photo, tmp_path):
    pytest.importorskip("litert_torch")
    from ai_edge_litert.interpreter import Interpreter

    printed = python(
        "export.py", *flags(weights=weights, include="tflite", int8=True, data=shapes, imgsz=[64, 96])
    ).stdout
    before, after = map(
        float, re.search(r"AP on 12 val images: (\S+) as the checkpoint, (\S+) in int8", printed).groups()
    )
    path = tmp_path / "tiny-int8.tflite"
    assert "ms in int8" in printed and score(path, shapes, tmp_path) == pytest.approx(after, abs=1e-4)
    assert after > before - 0.05 > 0.2
    with zipfile.ZipFile(path) as attached:
        assert ast.literal_eval(attached.read(attached.namelist()[0]).decode())["names"][1] == "oval"

    interpreter = Interpreter(str(path))  # as an Android program does it
    interpreter.allocate_tensors()
    (given,), (output,) = interpreter.get_input_details(), interpreter.get_output_details()
    assert given["shape"].tolist() == [1, 64, 96, 3] and given["dtype"] == output["dtype"] == np.uint8
    interpreter.set_tensor(given["index"], (image := cv2.imread(str(photo))[:64, :, ::-1].copy())[None])
    interpreter.invoke()
    rows = interpreter.get_tensor(output["index"])[0] * output["quantization"][0]
    centre = rows[rows[:, 4].argmax(), :2] * (96, 64)
    assert abs(asymyolo.load(weights)(image).xywh[0][:, :2].numpy() - centre).max(1).min() < 2


def operators_of(path):
    graph = onnx.load(path).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:  # equal weights are stored once
        if node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return graph.node, {name: onnx.numpy_helper.to_array(tensor) for name, tensor in constants.items()}


def test_every_nano_model_suits_opencv_tensorrt_and_rknn(tmp_path):
    paths = []
    for name in NANO:
        torch.manual_seed(0)
        Checkpoint.of(model := Model(name, nc=2).eval()).save(weights := tmp_path / name.replace("yaml", "pt"))
        paths += export.run(weights=weights, include="onnx", imgsz=128, opset=17)
        images = torch.rand(1, 3, 128, 128)
        np.savez(paths[-1] + ".npz", input=images, output=model(images)[0].detach())
        nodes, constants = operators_of(paths[-1])
        assert {node.op_type for node in nodes} <= OPERATORS["TensorRT 10.0"] & OPERATORS["RKNN-Toolkit2 2.3.0"], name
        assert all(node.input[1] in constants for node in nodes if node.op_type == "Conv"), name
    assert len(paths) > 20 and python("-c", RUN_IN_OPENCV, *paths).stdout == f"{cv2.__version__[0]}\n"
    if not (older := ROOT / ".venv" / "opencv4").is_dir():
        pytest.skip("OpenCV 4 is not in .venv/opencv4")
    assert python("-c", RUN_IN_OPENCV, *paths, env={"PYTHONPATH": str(older)}).stdout == "4\n"


@pytest.mark.parametrize("variant", [{"nms": True}, {"nms": True, "dynamic": True}, {"int8": True}], ids=str)
def test_tensorrts_limits_are_kept(trained, shapes, variant):
    nodes, constants = operators_of(*export.run(weights=trained, include="onnx", data=shapes, opset=17, **variant))
    assert {node.op_type for node in nodes} <= OPERATORS["TensorRT 10.0"]
    counts = [constants[node.input[1]].item() for node in nodes if node.op_type == "TopK"]
    zero_points = [constants[node.input[2]] for node in nodes if node.op_type.endswith("uantizeLinear")]
    assert len(counts) == ("nms" in variant) and all(count < 3840 for count in counts)
    assert bool(zero_points) == ("int8" in variant)
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zero_points)


def test_an_unsigned_int8_file_computes_the_same(weights, shapes, photo):
    def found(**more):
        (path,) = export.run(weights=weights, include="onnx", int8=True, data=shapes, **more)
        kinds = {value.dtype for value in operators_of(path)[1].values()}
        session = onnxruntime.InferenceSession(path)
        return np.dtype(np.uint8) in kinds, session.run(None, {"images": to_planes([cv2.imread(str(photo))])})[0]

    (was_unsigned, before), (is_unsigned, after) = found(), found(unsigned=True)
    assert is_unsigned and not was_unsigned and abs(before - after)[..., 4].max() < 0.05


def test_opencv_runs_a_dynamic_export_rightly_or_refuses(weights, shapes, tmp_path):
    (path,) = export.run(weights=weights, include="onnx", dynamic=True)
    for version in ({}, {"PYTHONPATH": str(ROOT / ".venv" / "opencv4")}):
        command = [
            sys.executable,
            "val.py",
            *flags(weights=path, data=shapes, dnn=True, noplots=True, project=tmp_path),
        ]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | version, capture_output=True, text=True)
        assert f"{score(path, shapes, tmp_path):.4f}\n" in done.stdout or "leave out --dnn" in done.stderr, done.stderr


def test_torchscript_survives_half(trained):
    module, images = torch.jit.load(*export.run(weights=trained, imgsz=96)), torch.rand(1, 3, 96, 96)
    expected, got = module(images)[0], module.half()(images.half())[0]
    assert got.dtype == torch.float16 and torch.allclose(got.float(), expected, rtol=0.03, atol=0.2)


def test_ncnn_refuses_what_it_cannot_do(weights):
    for flag, message in (({"int8": True}, "ncnn2int8"), ({"batch_size": 2}, "--batch-size is for")):
        with pytest.raises(UserError, match=message):
            export.run(weights=weights, include="ncnn", **flag)


@pytest.mark.skipif(not WEB_RUNTIME.is_dir(), reason="`make test` fetches onnxruntime-web, where there is npm")
def test_the_example_page_gives_detects_boxes(weights, shapes, tmp_path):
    names = ["it's", "a \"b\", 1: 'c'", "<b>魚"]
    torch.save({**torch.load(weights, weights_only=True), "names": names}, weights)
    (path,) = export.run(weights=weights, include="onnx", nms=True)
    photos = sorted(shapes.parent.glob("images/val/*"))
    for photo, size in zip(photos, [(96, 96), (301, 200), (70, 90)]):
        cv2.imwrite(str(tmp_path / photo.name), cv2.resize(cv2.imread(str(photo)), size))
    python("detect.py", *flags(weights=path, source=tmp_path, project=tmp_path / "runs", **{"save-csv": True}))
    table = list(csv.reader((tmp_path / "runs/exp/predictions.csv").open(encoding="utf-8")))

    with browser_page() as page:
        page.route(
            re.compile("^https://"),
            lambda route: route.fulfill(
                path=WEB_RUNTIME / route.request.url.rpartition("/")[2], headers={"Access-Control-Allow-Origin": "*"}
            ),
        )
        page.goto((ROOT / "docs" / "browser.html").as_uri())
        page.set_input_files("#model", path)
        for photo in photos[:3]:
            page.set_input_files("#image", tmp_path / photo.name)
            page.wait_for_selector(f"#status:has-text('{photo.name}')")
            got = [
                [*one["box"], 20 * one["score"], 9 * names.index(one["name"])]
                for one in json.loads(page.inner_text("#found"))
            ]
            wanted = [[*row[5:9], 20 * float(row[2]), 9 * names.index(row[1])] for row in table if row[0] == photo.name]
            assert wanted
            assert_same_rows(np.array(got), np.array(wanted, float), 0.7)  # the table has whole pixels


def test_exports_run_with_only_the_small_install(weights, shapes, photo, tmp_path):
    (path,) = export.run(weights=weights, include="onnx")
    absent = re.findall(r"(?m)^[a-z]+", (ROOT / "requirements.txt").read_text())
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    env, common = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}, {"project": tmp_path / "runs"}
    assert (
        "torch" in absent
        and "report.html" in python("val.py", *flags(weights=path, data=shapes, **common), env=env).stdout
    )
    assert "image 1/1" in python("detect.py", *flags(weights=path, source=photo, **common), env=env).stdout
    program = f"import asymyolo; print(asymyolo.load({path!r})({str(photo)!r}).xyxy[0].cpu().numpy().shape[1])"
    assert python("-c", program, env=env).stdout == "6\n"
    for script, more in (("detect.py", {"source": photo}), ("train.py", {"data": shapes})):
        refusal = python(
            script, *flags(weights=weights, **more, **common), env=env | {"ASYMYOLO_CACHE": str(tmp_path)}, ok=False
        )
        assert "needs torch, which the small install leaves out" in refusal.stderr
