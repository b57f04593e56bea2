"""YOLOv5u, YOLOv8, YOLO11 and YOLO26: against ultralytics' stored answers, and through the scripts."""

import math

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import asymyolo
import export
import train
from asymyolo.models.weights.model_loader import load_model
from asymyolo.models.yolo import Model
from asymyolo.training.trainer import Trainer
from asymyolo.utils.assign import Targets
from asymyolo.utils.loss import ComputeLoss, distribution_loss
from asymyolo.utils.step_inputs import upload_inputs
from asymyolo.utils.task_aligned import list_candidates, select_positives
from tests.helpers import SHARED, STORED, TOWERS, assert_same_rows, needs_data, score

FILES, BCCD = SHARED / "later_yolos", SHARED / "bccd/data.yaml"
# Parameters, and AP under ultralytics.
REFERENCE = {"yolov5nu": (2_636_105, 0.498), "yolov8n": (3_011_433, 0.441)}
REFERENCE |= {"yolo11n": (2_590_425, 0.470), "yolo26n": (2_504_970, 0.498)}
STORED_AP = 0.8651  # of format2.pt, when it was stored
# As ultralytics publishes them, with 80 classes.
PUBLISHED = {"yolov8n": 3_157_200, "yolov8s": 11_166_560, "yolo11n": 2_624_080, "yolo11m": 20_114_688}


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@needs_data
@pytest.mark.parametrize("name", REFERENCE)
def test_outputs_and_losses_are_those_of_ultralytics(name):
    reference, model = np.load(FILES / "reference.npz"), load_model(FILES / f"{name}-bccd.pt")
    with torch.no_grad():
        decoded, grids = model(torch.from_numpy(reference["images"]).float() / 255)
    wanted = reference[f"{name}_output"].transpose(0, 2, 1)
    assert (count(model), model.imgsz) == (REFERENCE[name][0], 256)
    assert np.allclose(decoded[..., :4], wanted[..., :4], rtol=1e-3, atol=1e-3)
    assert np.allclose(decoded[..., 5:], wanted[..., 4:], atol=1e-3) and (decoded[..., 4] == 1).all()
    terms = ComputeLoss(model)(grids, torch.from_numpy(reference["labels"]))[1]
    assert terms.numpy() == pytest.approx(reference[f"{name}_loss"], rel=0.01)


@needs_data
@pytest.mark.parametrize("name", REFERENCE)
def test_ap_is_that_of_ultralytics(name, tmp_path):
    assert score(FILES / f"{name}-bccd.pt", BCCD, tmp_path) == pytest.approx(REFERENCE[name][1], abs=0.01)


@needs_data
@pytest.mark.parametrize("part, kept", [("kr-al", 0.99), ("asym9", 0.95), ("bifpn", 0.95)])
def test_the_papers_parts_keep_the_ap_with_no_training(part, kept, tmp_path):
    found = score(FILES / "yolov5nu-bccd.pt", BCCD, tmp_path, cfg=f"yolov5nu-{part}.yaml")
    assert found >= kept * REFERENCE["yolov5nu"][1]


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_letter_in_the_name_picks_the_scale(name):
    assert count(Model(f"{name}.yaml")) == PUBLISHED[name]


def test_the_distribution_loss_on_paper():
    """A true distance of 1.25 is three quarters bin 1 and one quarter bin 2."""
    logits = torch.tensor([0.1, 0.6, 0.2, 0.1]).log().expand(1, 4, 4)
    found = distribution_loss(logits, torch.full((1, 4), 1.25))
    assert float(found) == pytest.approx(-0.75 * math.log(0.6) - 0.25 * math.log(0.2))


def assign_aligned(table, targets, boxes, logits):
    candidates = upload_inputs(list_candidates(table, targets), torch.device("cpu"))
    return select_positives(candidates, boxes, logits)


def test_task_aligned_targets_on_paper():
    """Every cell predicts the object's box exactly, so a cell's target is the root of its score over the best's."""
    model = Model(TOWERS)
    table = model.layout.table(model(torch.zeros(1, 3, 64, 64)))
    box, scores = [32.0, 32, 30, 30], torch.linspace(0.1, 0.9, len(table.rows))
    targets = Targets(np.array([0]), np.array([1]), np.array([box], np.float32))
    logits = torch.logit(scores)[:, None].expand(-1, 3)
    found = assign_aligned(table, targets, torch.tensor([box] * len(scores)), logits)
    fine = [8 * y + x for y in range(2, 6) for x in range(2, 6)]  # the cells whose middle is inside it
    best = (fine + [64 + 4 * y + x for y in (1, 2) for x in (1, 2)])[:-11:-1]
    assert found.slot.tolist() == best
    assert torch.allclose(found.quality, (scores[best] / scores[best[0]]).sqrt(), atol=1e-4)


def test_a_contested_cell_goes_to_the_object_that_it_overlaps_most():
    model = Model(TOWERS)
    table = model.layout.table(model(torch.zeros(1, 3, 64, 64)))
    boxes = np.array([[32, 32, 16, 16], [32, 32, 18, 18]], np.float32)  # around the same cells
    predicted = torch.tensor(boxes[0]).expand(len(table.rows), 4)
    targets = Targets(np.array([0, 0]), np.array([0, 1]), boxes)
    found = assign_aligned(table, targets, predicted, torch.zeros(len(table.rows), 3))
    fine = found.slot < 64
    assert found.quality[fine & (found.target == 0)].tolist() == pytest.approx([1] * 4, abs=1e-4)
    assert found.quality[fine & (found.target == 1)].tolist() == [0] * 4


@pytest.fixture
def towers(tmp_path):
    """A tiny model with this head and keypoints that has learned the shapes at 96 px."""
    (tmp_path / "towers.pt").write_bytes((STORED / "format2.pt").read_bytes())
    return tmp_path / "towers.pt"


def test_a_stored_file_of_version_2_opens(towers, shapes, tmp_path):
    assert torch.load(towers, weights_only=True)["version"] == 2
    assert score(towers, shapes, tmp_path) == pytest.approx(STORED_AP, abs=0.002)


@pytest.mark.parametrize("kind, more", [("onnx", {}), ("onnx", {"nms": True}), ("torchscript", {}), ("openvino", {})])
def test_every_export_finds_what_the_weights_find(kind, more, towers, photo):
    (path,) = export.run(weights=towers, include=kind, **more)
    wanted = np.asarray(asymyolo.load(towers)(photo).xyxy[0])
    assert len(wanted)
    assert_same_rows(np.asarray(asymyolo.load(path)(photo).xyxy[0]), wanted, 0.3)


def test_an_onnx_file_in_the_form_of_ultralytics_runs(towers, photo, tmp_path):
    class TheirOutput(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = load_model(towers)

        def forward(self, images):
            rows = self.model(images)[0]
            return torch.cat([rows[..., :4], rows[..., 5:]], 2).transpose(1, 2)

    path, theirs = tmp_path / "theirs.onnx", TheirOutput().eval()
    torch.onnx.export(theirs, torch.zeros(1, 3, 96, 96), path, input_names=["images"], dynamo=False)
    graph, names = onnx.load(path), str(dict(enumerate(["a", "b", "c"])))
    facts = {"author": "Ultralytics", "task": "detect", "stride": "32", "imgsz": "[96, 96]", "names": names}
    onnx.helper.set_model_props(graph, facts)
    onnx.save(graph, path)
    found = asymyolo.load(path)(photo)
    assert set(found.pandas().xyxy[0]["name"]) <= {"a", "b", "c"}
    assert_same_rows(np.asarray(found.xyxy[0]), np.asarray(asymyolo.load(towers)(photo).xyxy[0]), 0.1)


@pytest.mark.parametrize("edit", ["", "families: [square, wide, tall]\nangle_loss: true"])
def test_training_keeps_what_was_learned_and_resumes_exactly(edit, towers, shapes, tmp_path, monkeypatch):
    def stop_once(self):
        if self.progress.epoch == 1:
            monkeypatch.undo()
            raise KeyboardInterrupt
        return real(self)

    (tmp_path / "edit.yaml").write_text(f"extends: {TOWERS}\ndetector: KRDetect\n{edit}")
    settings = {"weights": towers, "cfg": tmp_path / "edit.yaml", "data": shapes, "epochs": 3, "project": tmp_path}
    train.run(**settings, name="whole", noplots=True)
    real = Trainer._epoch
    monkeypatch.setattr(Trainer, "_epoch", stop_once)
    with pytest.raises(KeyboardInterrupt):
        train.run(**settings, name="broken", noplots=True)
    train.run(resume=tmp_path / "broken")
    assert (tmp_path / "broken/results.csv").read_text() == (tmp_path / "whole/results.csv").read_text()
    assert score(tmp_path / "whole/weights/best.pt", shapes, tmp_path) > 0.8 * STORED_AP
