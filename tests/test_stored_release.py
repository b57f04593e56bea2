"""What users made with release 0.1 opens, and gives the figures that it gave there."""

import csv
import json
import zipfile
from pathlib import Path

import pytest

import compare
import export
import train
from asymyolo.comparison.plan import hyp_identity
from asymyolo.models.weights.model_loader import load_model
from asymyolo.training.run_folder import read_results
from asymyolo.utils.io.cache import digest
from tests.helpers import STORED, score


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Release 0.1 made these files from its own `tiny.pt` and `set/`, and scored them in `figures.json`."""
    with zipfile.ZipFile(STORED / "release-0.1.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_checkpoints_and_exports_score_the_same(tmp_path):
    figures = json.loads(Path("figures.json").read_text())
    assert {name: score(name, "set/data.yaml", tmp_path) for name in figures} == pytest.approx(figures, abs=1e-4)
    assert len(figures) == 5 and min(figures.values()) > 0.2


def test_its_exports_can_be_made_again():
    before = Path("tiny.onnx").read_bytes()
    export.run(weights="tiny.pt", include=["onnx", "torchscript", "openvino"], imgsz=64)
    assert Path("tiny.onnx").read_bytes() != before


def test_a_width_that_it_left_unscaled_stays_so():
    assert [layer.conv.out_channels for layer in load_model("unscaled.pt").model[:3]] == [8, 8, 24]


def test_an_unfinished_run_goes_on():
    (first,) = read_results(Path("unfinished/results.csv"))
    train.run(resume="unfinished", data="set/data.yaml")
    rows = read_results(Path("unfinished/results.csv"))
    assert rows[0] == first and len(rows) == 2 and rows[1]["metrics/mAP_0.5"] > 0.5


def test_a_comparison_goes_on_and_trains_nothing_again(capsys):
    def figures():
        return [
            (row["model"], row["AP"]) for row in csv.DictReader(Path("comparison/models.csv").read_text().splitlines())
        ]

    before, recipe = figures(), {"weights": "tiny.pt", "data": "set/data.yaml", "imgsz": 96, "epochs": 1, "seeds": 1}
    Path("comparison/models.csv").unlink()
    compare.run(**recipe, cfg=["tiny.yaml", "kr.yaml"], project=".", name="comparison")
    assert "2 finished, 0 to train" in capsys.readouterr().out and figures() == before


def test_a_hyp_file_names_the_comparison_that_it_named_there():
    assert digest(hyp_identity("hyp.scratch-high.yaml")) == "3b214eaad90e3b0d3ff9a1d74f543c873b074c00"
    Path("own.yaml").write_text("balance: 0.5")
    assert hyp_identity("own.yaml")["balance"] == 0.5
