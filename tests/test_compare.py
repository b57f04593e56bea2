"""compare.py, and its statistics on simulated results."""

import csv
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import compare
from asymyolo.comparison.statistics import difference
from asymyolo.models.weights.checkpoint_format import read_checkpoint
from tests.helpers import ONE_THREAD, ROOT, TINY, flags, python

TRIALS = int(os.environ.get("ASYMYOLO_TEST_TRIALS", 500))
# How much a figure varies with: the seed, how the images suit the model, and how they suit one run.
NOISES = [(0.01, 0.002, 0.002), (0.002, 0.01, 0.002), (0.004, 0.004, 0.004), (0, 0.002, 0.01)]


def simulate(random, noise, gains, seeds=3, blocks=40):
    """Figures that are means over blocks of images, so that the truth is known."""
    shared = random.normal(0.4, 0.2, blocks)
    for gain in gains:
        by_block = random.normal(0, noise[1], blocks) + random.normal(0, noise[2], (seeds, blocks))
        values = shared + gain + random.normal(0, noise[0], (seeds, 1)) + by_block * blocks**0.5
        yield np.c_[values.mean(1), (values.sum(1, keepdims=True) - values) / (blocks - 1)]


@pytest.mark.parametrize("noise", NOISES, ids=str)
def test_the_interval_covers_and_the_detectable_difference_is_found(noise):
    random = np.random.default_rng(0)
    found = [difference(*simulate(random, noise, [0, 0.02])) for _ in range(TRIALS)]
    coverage, stated = np.mean([d.low <= 0.02 <= d.high for d in found]), np.median([d.detectable for d in found])
    power = np.mean([difference(*simulate(random, noise, [0, stated])).verdict == "better" for _ in range(TRIALS)])
    print(f"coverage {coverage:.3f}, power {power:.3f}")
    assert 0.92 <= coverage <= 0.985 and 0.7 <= power <= 0.9


@pytest.mark.parametrize("noise", NOISES, ids=str)
def test_equal_models_rarely_get_a_verdict_however_many_there_are(noise):
    random, alarms = np.random.default_rng(1), []
    for _ in range(TRIALS):
        first, *others = simulate(random, noise, [0] * 4)
        alarms.append(any(difference(first, other, 3).verdict != "cannot tell" for other in others))
    print(f"false verdicts {np.mean(alarms):.3f}")
    assert np.mean(alarms) <= 0.07


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_a_killed_comparison_goes_on_and_gives_the_same_table(shapes, weights, tmp_path):
    (tmp_path / "kr.yaml").write_text(f"extends: {TINY}\ndetector: KRDetect")
    settings = {"data": shapes, "weights": weights, "cfg": [TINY, tmp_path / "kr.yaml"], "seeds": 2, "epochs": 4}
    arguments = ["compare.py", *flags(**settings, imgsz=96, noplots=True, project=tmp_path)]
    assert "Estimated" in python(*arguments, "--name", "whole", "--device", "cpu,cpu", env=ONE_THREAD).stdout
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env={**os.environ, **ONE_THREAD}) as process:
        while process.poll() is None and not list(tmp_path.glob("exp/tiny-*/seed1/results.csv")):
            time.sleep(0.005)
        process.kill()
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("exp/*/seed0/weights/last.pt")}
    assert "2 finished, 2 to train" in python(*arguments, env=ONE_THREAD).stdout
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    assert table(tmp_path / "exp/differences.csv") == table(tmp_path / "whole/differences.csv") != []

    again = compare.run(data=shapes, project=tmp_path, runs=[f"{tmp_path}/exp/{n}-*/seed*" for n in ("tiny", "kr")])
    assert again.name == "exp2"
    assert [row["AP"] for row in table(again / "models.csv")] == [
        row["AP"] for row in table(tmp_path / "exp/models.csv")
    ]


def test_weights_are_scored_and_names_stay_text(dataset, weights, tmp_path, capsys):
    (dataset / "data.yaml").write_text("val: [images/val, images/train]\nnames: ['=1+1', '<b>', '$\\x$']")
    spoiled = read_checkpoint(weights)
    spoiled.state["model.6.m.0.weight"] *= 0
    spoiled.state["model.6.m.1.weight"] *= 0
    spoiled.save(tmp_path / "<i>$x$.pt")
    folder = compare.run(data=dataset / "data.yaml", runs=[weights, tmp_path / "<i>$x$.pt"], imgsz=96, project=tmp_path)
    assert "is worse than tiny.pt" in (printed := capsys.readouterr().out) and "one run each" in printed
    page = (folder / "report.html").read_text()
    assert "&lt;b&gt;" in page and not any(text in page for text in ("<b>", "<i>", "http:", "https:", "<script"))
    assert table(folder / "classes.csv")[0]["class"] == "'=1+1"
