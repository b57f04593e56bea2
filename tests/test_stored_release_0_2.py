"""What users made with release 0.2 (09c1578) opens, and gives the figures that it gave there."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import cv2
import pytest
import torch

import compare
import train
import val
from asymyolo.models.weights.checkpoint_format import read_checkpoint
from asymyolo.training.run_folder import read_results
from asymyolo.training.trainer import Trainer
from tests.helpers import STORED, score


@pytest.fixture(autouse=True)
def extract_release_files(tmp_path, monkeypatch):
    """The release made these files from `tiny.pt`, `set/` and `photos/`, and scored them in `figures.json`."""
    with zipfile.ZipFile(STORED / "release-0.2.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_checkpoints_and_exports_score_the_same(tmp_path):
    expected = json.loads(Path("figures.json").read_text())
    actual = {name: score(name, "set/data.yaml", tmp_path) for name in expected if name != "made-split"}
    actual["made-split"] = score("made-split/weights/best.pt", "photos", tmp_path)
    assert actual == pytest.approx(expected, abs=1e-4) and len(actual) == 5


@pytest.mark.parametrize(("run", "data"), [("unfinished-adamw", "photos"), ("unfinished-sgd", "set/data.yaml")])
def test_an_unfinished_run_resumes_with_its_optimizer_state(run, data, monkeypatch):
    stored = read_checkpoint(Path(run, "weights/last.pt")).training["optimizer"]
    (first_row,) = read_results(Path(run, "results.csv"))
    restored = []
    real_run = Trainer.run

    def record_state(trainer):
        restored.append(trainer.step.optimizer.get_state())
        return real_run(trainer)

    monkeypatch.setattr(Trainer, "run", record_state)
    train.run(resume=run, data=data)
    torch.testing.assert_close(restored[0]["state"], stored["state"], rtol=0, atol=0)
    for actual, expected in zip(restored[0]["param_groups"], stored["param_groups"], strict=True):
        assert all(actual[key] == expected[key] for key in ("params", "kind", "boost", "weight_decay"))
    rows = read_results(Path(run, "results.csv"))
    assert rows[0] == first_row and len(rows) == 2 and rows[1]["metrics/mAP_0.5"] > 0.5


def test_a_comparison_keeps_its_figures():
    def read_ap(directory):
        return [float(row["AP"]) for row in csv.DictReader(Path(directory, "models.csv").read_text().splitlines())]

    runs = ["comparison/tiny-*/seed0", "comparison/kr-*/seed0"]
    compare.run(runs=runs, data="set/data.yaml", project=".", name="rescored")
    assert read_ap("rescored") == pytest.approx(read_ap("comparison"), abs=1e-4)


def test_a_format_4_checkpoint_recognizes_its_training_images_after_reencoding(capsys):
    """format4.pt is `tiny.pt` after an epoch on 24 of the 30 `photos/`, with 0.7612 AP on the others."""
    Path("converted").mkdir()
    for index, path in enumerate(sorted(Path("photos").glob("*.jpg"))):
        cv2.imwrite(f"converted/{29 - index}.png", cv2.imread(str(path)))
        shutil.copy(path.with_suffix(".txt"), f"converted/{29 - index}.txt")
    result = val.run(weights=STORED / "format4.pt", data="converted", project="val", plots=False)
    assert "val: 6 images" in capsys.readouterr().out and result.figures[3] == pytest.approx(0.7612, abs=1e-3)
