"""The machines that users train on: CUDA on a mock device, Apple's GPU, spawned workers, and the wrong torch."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import torch

from asymyolo.diagnostics import parity
from asymyolo.models.runtime import torch_runner
from asymyolo.models.yolo import Model
from asymyolo.utils import torch_utils
from asymyolo.utils.errors import UserError
from tests.helpers import ONE_THREAD, ROOT, STORED, TINY, flags, python

FLOAT16_CARD, BFLOAT16_CARD = 7, 8


@pytest.fixture
def on_gpu(weights, shapes, tmp_path):
    def run(scenario, card):
        done = python("-m", "tests.cuda_scenarios", scenario, card, weights, shapes, tmp_path, env=ONE_THREAD)
        return json.loads(done.stdout.splitlines()[-1]), done.stderr

    return run


@pytest.mark.parametrize(("card", "kind"), [(FLOAT16_CARD, "torch.float16"), (BFLOAT16_CARD, "torch.bfloat16")])
def test_every_job_runs_on_cuda_as_on_the_cpu(on_gpu, card, kind):
    seen, _ = on_gpu("whole_product", card)
    assert seen["types"] == [kind, "torch.float32"] and seen["epochs"] == 2
    figures, boxes = seen["figures"], seen["boxes"]
    assert figures["cpu"] > 0.3 and figures["cuda"] == pytest.approx(figures["cpu"], abs=1e-3)
    assert figures["half"] == pytest.approx(figures["cpu"], abs=0.02) and boxes["cpu"] == boxes["cuda"] == boxes["half"]


def test_the_head_with_towers_runs_on_cuda_as_on_the_cpu(on_gpu, weights):
    shutil.copy(STORED / "format2.pt", weights)
    figures = on_gpu("whole_product", FLOAT16_CARD)[0]["figures"]
    assert figures["cpu"] > 0.3 and figures["cuda"] == pytest.approx(figures["cpu"], abs=1e-3)


def test_float32_takes_over_when_float16_fails(on_gpu):
    seen, warnings = on_gpu("faulty_float16", FLOAT16_CARD)
    assert 0 < seen["loss"] < 1 and seen["half"] > 0.3
    assert warnings.count("float32 takes over") == 2 and "lr0" not in warnings


def test_float32_takes_over_when_float16_fails_late(on_gpu):
    row, warnings = on_gpu("late_float16", FLOAT16_CARD)
    assert row["metrics/mAP_0.5:0.95"] > 0.3 and warnings.count("float32 takes over") == 1


def test_validation_takes_no_more_memory_than_a_step(on_gpu):
    seen, _ = on_gpu("memory", BFLOAT16_CARD)
    assert 0 < seen["validation"] <= seen["step"]


def test_an_automatic_batch_leaves_the_recipe_its_steps(on_gpu):
    assert on_gpu("automatic_batch", BFLOAT16_CARD)[0] == {"batch": 8}


@pytest.mark.parametrize("stored", ["format1.pt", "format2.pt"])
def test_the_host_seldom_waits(on_gpu, weights, stored):
    shutil.copy(STORED / stored, weights)
    seen, _ = on_gpu("waits", BFLOAT16_CARD)
    for stage in ("accumulate_gradients", "update_weights"):
        assert len(seen[f"train {stage}"]) >= 8 and not any(seen[f"train {stage}"])
    assert seen["train read"] == [1]
    assert all(max(seen[f"{job} detect"]) <= 2 for job in ("train", "val", "detect"))
    assert seen["val sizes"] == [12] and sorted(seen["detect sizes"]) == [4, 8]


def test_a_gpu_gets_a_larger_batch_and_skips_a_nan_step(on_gpu, tmp_path):
    assert on_gpu("default_batch", BFLOAT16_CARD)[0] == {"batch": 16}
    shutil.rmtree(tmp_path / "exp")
    row, warnings = on_gpu("one_nan_step", BFLOAT16_CARD)
    assert row["metrics/mAP_0.5:0.95"] > 0.3 and warnings.count("the step is skipped") == 1


def test_the_gpu_check_passes_on_the_mock_device_and_can_fail(weights, shapes, tmp_path, monkeypatch):
    printed = python(
        "-m", "tests.cuda_scenarios", "gpu_check", BFLOAT16_CARD, weights, shapes, tmp_path, env=ONE_THREAD
    ).stdout
    assert printed.count("\nok  ") == 16 and printed.count("images/s") == 2 and "/tmp" not in printed
    real = parity.device_detections
    monkeypatch.setattr(
        parity, "device_detections", lambda layout, blocks, nms: real(layout, blocks, replace(nms, iou=0.1))
    )
    with pytest.raises(UserError, match="boxes"):
        parity.check_model("yolov5n", torch.device("cpu"))


def test_mps_gets_one_thread_and_contiguous_tensors(monkeypatch):
    def stay_on_the_cpu(self, *arguments, **more):
        return real(self, *("cpu" if str(argument) == "mps" else argument for argument in arguments), **more)

    real = torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", stay_on_the_cpu)
    runner = torch_runner.TorchRunner(Model(TINY), "mps")
    assert runner.workers == 1 and all(p.is_contiguous() for p in runner.model.parameters())
    assert torch_utils.images_to_tensor(torch.zeros(2, 8, 8, 3, dtype=torch.uint8), torch.device("mps")).is_contiguous()


SPAWNING = """
import multiprocessing, shutil, sys
from pathlib import Path
import train
from asymyolo.training import loader, trainer

def remove_images_first(self):
    shutil.rmtree(Path(sys.argv[2]).parent / "images/train")  # so that a worker without the cache has nothing
    return real(self)

if __name__ == "__main__":
    weights, data, project, cache = sys.argv[1:]
    common = dict(weights=weights, data=data, imgsz=96, epochs=2, batch_size=2, project=project, cache=cache)
    multiprocessing.set_start_method("spawn")
    train.run(**common, noplots=True, workers=0)
    loader.cores = lambda: 4
    real, trainer.Trainer.run = trainer.Trainer.run, remove_images_first
    train.run(**common, noplots=True, workers=1)
"""


@pytest.mark.parametrize("cache", ["ram", "disk"])
def test_spawned_workers_share_the_cache(weights, dataset, tmp_path, cache):
    (script := tmp_path / "spawning.py").write_text(SPAWNING)
    python(script, weights, dataset / "data.yaml", tmp_path, cache, env={**ONE_THREAD, "PYTHONPATH": str(ROOT)})
    assert (tmp_path / "exp/results.csv").read_bytes() == (tmp_path / "exp2/results.csv").read_bytes()


@pytest.mark.skipif(torch.cuda.is_available(), reason="this torch can use the GPU")
@pytest.mark.parametrize(("card", "build"), [("GeForce GTX 1080, 6.1", "cu126"), ("GeForce RTX 4070, 8.9", "cu130")])
def test_a_card_that_torch_cannot_use_is_never_passed_over_in_silence(weights, photo, tmp_path, card, build):
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{card}'")
    program.chmod(0o755)
    arguments, machine = (
        flags(weights=weights, source=photo.parent, project=tmp_path),
        {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
    )
    for more in ([], ["--device", "0"]):
        said = python("detect.py", *arguments, *more, env=machine, ok=not more).stderr
        assert card.partition(",")[0] in said and "pip install" in said and build in said
