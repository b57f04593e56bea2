"""Training and inference as CUDA graphs, on the mock device."""

import json

import pytest

from tests.helpers import ONE_THREAD, python

FLOAT16_GPU, BFLOAT16_GPU = 7, 8


@pytest.fixture
def run_scenario(shapes, tmp_path):
    def run(scenario, *arguments, capability=BFLOAT16_GPU):
        done = python("-m", "tests.graph_scenarios", scenario, capability, shapes, tmp_path, *arguments, env=ONE_THREAD)
        return json.loads(done.stdout.splitlines()[-1])

    return run


def test_the_mock_replays_without_python_and_raises_on_what_a_capture_forbids(run_scenario):
    result = run_scenario("probe_mock")
    assert result["after_capture"] == [[1, 1, 1], True]
    assert result["after_replays"] == [[6, 6, 6], 1]
    assert len(result["errors"]) == 8 and all(result["errors"].values()), result["errors"]


@pytest.mark.parametrize(
    ("variant", "precision", "tolerance"),
    [
        *((variant, "float32", 1e-5) for variant in ("anchors", "keypoints", "anchor-free", "fade-in")),
        ("keypoints", "float16", 5e-3),  # padding reorders float32 sums, and 16-bit rounding amplifies that
    ],
)
def test_twenty_replays_equal_twenty_eager_steps(run_scenario, variant, precision, tolerance):
    result = run_scenario("compare_steps", variant, precision, capability=FLOAT16_GPU)
    assert result["uses_graphs"] and result["captures"].count(0) >= 10
    assert result["captures"][10] >= 1  # the batch over capacity
    assert result["term_error"] < tolerance and result["state_error"] < tolerance


def test_a_model_that_a_graph_would_change_trains_eagerly(run_scenario):
    results = run_scenario("train_uncapturable_models")
    causes = {
        "ReadsItem": "capture failed",
        "DrawsOnHost": "a random generator on the host",
        "CountsCalls": "model.3.call_count",
        "batch_normalized": "a replay",
    }
    for name, cause in causes.items():
        assert cause in results[name]["reason"]
        assert results[name]["loss"] > 0 and results[name]["change"] > 0


def test_a_streamed_float16_run_resumes_exactly(run_scenario):
    result = run_scenario("resume_streamed_run", capability=FLOAT16_GPU)
    assert len(result["unbroken"]) == 2 and result["resumed"] == result["unbroken"]


def test_every_job_replays_graphs_and_gives_the_eager_results(run_scenario):
    result = run_scenario("run_main_job")
    replays = result["replays"]
    assert replays["train"] >= 2 * 9 and min(replays["val"], replays["detect"], replays["API"]) >= 2
    assert replays["eager val"] == replays["eager API"] == result["one_image_operations"] == 0
    replayed, eager, in_training, exported = result["figures"]
    assert replayed == eager > 0.3
    assert in_training == pytest.approx(eager, abs=0.005) and exported == pytest.approx(eager, abs=0.001)
    assert result["boxes"][0] == result["boxes"][1] and all(result["boxes"][0])
