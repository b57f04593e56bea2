"""What runs is the network that the file or the YAML says, or it is refused."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import asymyolo
import export
import train
from asymyolo.models.config import load_config
from asymyolo.models.runtime import graphs
from asymyolo.models.runtime.multibackend import DetectMultiBackend
from asymyolo.models.weights.checkpoint_format import Checkpoint
from asymyolo.models.weights.model_loader import load_model
from asymyolo.models.yolo import Model
from asymyolo.training.run_folder import read_results
from asymyolo.utils.errors import UserError
from asymyolo.utils.general import non_max_suppression
from asymyolo.utils.io.images import read_image
from tests.helpers import FAULTS, TINY, assert_same_rows, needs_data, save_as_yolov5, score

IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@needs_data
def test_a_v6_bottleneck_csp_keeps_its_leaky_relu(tmp_path):
    folder = FAULTS / "csp-leakyrelu"
    figure = score(folder / "best.pt", folder / "data.yaml", tmp_path, imgsz=96, metric="yolov5")
    assert figure == pytest.approx(0.626, abs=0.002)


@needs_data
def test_a_fused_checkpoint_scores_as_the_unfused_one(tmp_path):
    figure = score(FAULTS / "fused-checkpoint/best.pt", FAULTS / "clean/data.yaml", tmp_path, imgsz=96)
    assert figure == pytest.approx(0.701, abs=0.005)


@needs_data
def test_a_fused_checkpoint_can_be_trained_on(tmp_path):
    settings = {"data": FAULTS / "clean/data.yaml", "imgsz": 96, "epochs": 12, "project": tmp_path, "noplots": True}
    fused, unfused = (
        read_results(Path(train.run(weights=FAULTS / name / "best.pt", freeze=0, **settings).save_dir, "results.csv"))
        for name in ("fused-checkpoint", "clean")
    )
    assert fused[0]["train/box_loss"] < 1.3 * unfused[0]["train/box_loss"] and fused[-1]["metrics/mAP_0.5"] > 0.8


def test_classes_pickled_under_another_package_load(weights, tmp_path):
    model = load_model(weights)
    assert torch.equal(
        load_model(save_as_yolov5(model, tmp_path / "a.pt", "yolov5.models.yolo"))(IMAGES)[0], model(IMAGES)[0]
    )


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: setattr(rows[3].cv2, "act", nn.LeakyReLU(0.2)),
        lambda rows: setattr(rows[0], "act", nn.Hardswish()),
        lambda rows: setattr(rows[2], "act", nn.Identity()),
        lambda rows: setattr(rows[1].bn, "eps", 0.1),
        lambda rows: setattr(rows[3].m[0], "residual", False),
    ],
)
def test_a_difference_from_the_yaml_is_followed_and_kept(weights, tmp_path, edit):
    model = load_model(weights)
    before = model(IMAGES)[0]
    edit(model.model)
    loaded = load_model(save_as_yolov5(model, tmp_path / "edited.pt"))
    assert torch.equal(loaded(IMAGES)[0], model(IMAGES)[0]) and not torch.allclose(model(IMAGES)[0], before)
    Checkpoint.of(loaded).save(tmp_path / "ours.pt")
    assert torch.equal(load_model(tmp_path / "ours.pt")(IMAGES)[0], model(IMAGES)[0])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: setattr(rows[3].m[0].cv2.conv, "dilation", (2, 2)), "has dilation 2"),
        (lambda rows: setattr(rows[1].conv, "padding_mode", "reflect"), "padding_mode reflect"),
        (lambda rows: rows[3].add_module("gate", nn.Softmax(1)), "3.gate is a Softmax"),
        (lambda rows: setattr(rows[2], "act", nn.Softsign()), "2.act is a Softsign"),
        (lambda rows: setattr(rows[4], "f", 2), "row 4 reads 2"),
    ],
)
def test_a_difference_that_cannot_be_followed_is_refused(weights, tmp_path, edit, message):
    edit((model := load_model(weights)).model)
    with pytest.raises(UserError, match=message):
        load_model(save_as_yolov5(model, tmp_path / "edited.pt"))


def test_a_yaml_with_one_channel_is_never_given_three(shapes, photo, tmp_path):
    (cfg := tmp_path / "grey.yaml").write_text(f"extends: {TINY}\nch: 1")
    with pytest.raises(UserError, match="ch: 1"):
        train.run(cfg=cfg, weights="", data=shapes, imgsz=64, epochs=1, project=tmp_path)
    Checkpoint.of(Model(cfg)).save(tmp_path / "grey.pt")
    assert asymyolo.load(tmp_path / "grey.pt")(torch.zeros(1, 1, 32, 32)).shape == (1, 48, 8)
    assert len(asymyolo.load(tmp_path / "grey.pt", conf=0, max_det=5)(photo, 96).rows[0]) == 5


def with_rows(*rows):
    backbone = [[-1, 1, "Conv", [64, 3, 2]], *rows]
    return Model(
        {**load_config(TINY), "anchors": 1, "families": None, "backbone": backbone, "head": [[[-1], 1, "Detect", []]]}
    )


@pytest.mark.parametrize(
    ("row", "parameters", "side"),  # the parameters are those that YOLOv5 counts
    [
        ([-1, 1, "C3SPP", [64]], 11_104, 32),
        ([-1, 2, "C3SPP", [64, [3, 5]]], 21_184, 32),
        ([-1, 2, "C3x", [64]], 20_992, 32),
        ([-1, 2, "CrossConv", [64, 3, 1]], 49_664, 32),
        ([-1, 1, "MixConv2d", [64, [1, 3], 2]], 2 * 32 * (1 + 9) + 128, 16),
        ([-1, 1, "DWConvTranspose2d", [64, 2, 2]], 64 * 4 + 64, 64),
        ([-1, 1, "Contract", [2]], 0, 16),
        ([-1, 1, "Expand", [2]], 0, 64),
    ],
    ids=lambda value: value[2] if isinstance(value, list) else "",
)
def test_the_rarer_blocks_build(row, parameters, side):
    model = with_rows(row)
    assert sum(p.numel() for p in model.model[1].parameters()) == parameters
    assert model(IMAGES)[0].shape[2:4] == (side, side)


def test_contract_and_expand_order_values_as_yolov5_does():
    contract, expand = with_rows([-1, 1, "Contract", [2]], [-1, 1, "Expand", [2]]).model[1:3]
    assert contract(torch.arange(8.0).view(1, 2, 2, 2)).flatten().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    assert expand(torch.arange(8.0).view(1, 8, 1, 1)).flatten().tolist() == [0, 2, 4, 6, 1, 3, 5, 7]


@pytest.mark.parametrize(("cfg", "nc"), [("yolov5n-asym3-wide.yaml", 59), ("yolov5n6.yaml", 251)])
def test_no_class_count_changes_a_width(cfg, nc):
    odd, usual = ([p.shape for p in Model(cfg, nc=count).model[:-1].parameters()] for count in (nc, 80))
    assert odd == usual


@pytest.mark.parametrize("loader", [load_model, DetectMultiBackend])
def test_nms_gives_four_passes_for_a_models_output_or_with_its_families(weights, photo, loader):
    image = read_image(photo)[:64]
    images = torch.from_numpy(image[..., ::-1].transpose(2, 0, 1).copy())[None] / 255
    model = loader(weights)
    with torch.no_grad():
        output = model(images.repeat(2, 1, 1, 1))[0]
        model(images.transpose(2, 3))  # as many rows, but of other families
    four, one = (
        asymyolo.load(weights, conf=1e-5, iou=0.3, nms_mode=mode)(image[..., ::-1]).rows[0]
        for mode in ("auto", "single")
    )
    assert len(four) < len(one)
    copies = (output.clone(), output[1:], output.numpy().copy(), output.double())
    for argument, families in [(output, None), *((copy, output.families) for copy in copies)]:
        rows = np.asarray(non_max_suppression(argument, 1e-5, 0.3, families=families)[0])
        rows[:, :4] = rows[:, :4].clip(0, (96, 64, 96, 64))
        assert_same_rows(rows, four, 0.1)
    assert np.array_equal(output.families, load_model(weights).layout.table_at(64, 96).family)


def test_a_stock_head_with_as_many_rows_gets_one_pass():
    torch.manual_seed(0)
    stock, control = (Model(name, nc=1).eval() for name in ("yolov5n.yaml", "yolov5n-asym9-unpooled.yaml"))
    with torch.no_grad():
        first, second = stock(IMAGES)[0], control(IMAGES)[0]
    for output, families in ((first, np.zeros(252, int)), (second, control.layout.table_at(64, 64).family)):
        assert torch.equal(*(non_max_suppression(output, 0, 0.3, families=given)[0] for given in (None, families)))


@pytest.mark.parametrize("broken", ["the network", "the suppression"])
def test_the_check_of_an_nms_export_cannot_pass_on_nothing(weights, monkeypatch, broken):
    def spoiled_forward(self, images):
        return real(self, images.flip(1))

    real = graphs.NmsGraph.forward
    if broken == "the network":
        monkeypatch.setattr(graphs.NmsGraph, "forward", spoiled_forward)
    else:
        monkeypatch.setattr(graphs, "xywh2xyxy", lambda boxes: boxes)
    with pytest.raises(UserError, match=r"export failed: it (differs|gives)"):
        export.run(weights=weights, include="onnx", nms=True, conf_thres=0.999)
