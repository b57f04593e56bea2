"""What test_cuda_graphs.py runs on the mock GPU, in a process of its own: python -m tests.graph_scenarios ...

It prints its observations as a last line of JSON.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import asymyolo
import detect
import train
import val
from asymyolo.diagnostics.training import open_trainer
from asymyolo.models.registry import register
from asymyolo.training.run_folder import read_results
from asymyolo.training.schedule import StepSettings
from asymyolo.utils.batching import device_pixels
from asymyolo.utils.box_losses import register_box_loss
from asymyolo.utils.cuda_graphs import GraphPool
from asymyolo.utils.io.yaml_io import yaml_text
from tests import fake_cuda
from tests.helpers import STORED, TINY, TOWERS, python

STEP_COUNT = 20


@register("none")
class ReadsItem(nn.Module):
    def forward(self, x):
        return x / max(x.abs().max().item(), 1e3) * 1e3


@register("none")
class DrawsOnHost(nn.Module):
    def forward(self, x):
        return x if random.random() < 0.999 else x * 0


@register("none")
class CountsCalls(nn.Module):
    call_count = 0

    def forward(self, x):
        self.call_count += 1
        return x * min(self.call_count, 1)


@register_box_loss()
def batch_normalized(predicted, true):
    errors = (predicted - true).abs().sum(1)
    return errors / errors.mean().detach()


def write_config(path, base, **changes):
    path.write_text(yaml_text({"extends": str(base), **changes}))
    return path


def run_steps(data, in_float32, **settings):
    """Run STEP_COUNT steps with a changing learning rate. The batch at step 10 has 20 times its objects."""
    with open_trainer("0", data, imgsz=64, batch_size=5, **settings) as trainer:
        step = trainer.step
        if in_float32:
            step.fall_back_to_float32()
        trainer.model.train()
        torch.manual_seed(0)
        batches = (batch for epoch in range(STEP_COUNT) for batch in trainer.loader.iterate_epoch(epoch, []))
        terms, captures = [], []
        for index, batch in zip(range(STEP_COUNT), batches):
            if index == 10:
                batch = batch._replace(targets=batch.targets[np.arange(len(batch.targets)).repeat(20)])
            capture_count = fake_cuda.counts["captures"]
            terms.append(step.accumulate_gradients(batch, index).tolist())
            if index % 3:
                step.update_weights(StepSettings([0.0002 * (index + 1)] * 3, 0.8 + index / 200, 1))
            captures.append(fake_cuda.counts["captures"] - capture_count)
        checkpoint = trainer.checkpoint()
    tensors = [*checkpoint.state.values(), *checkpoint.training["model"].values()]
    return np.array(terms), torch.cat([tensor.flatten().float() for tensor in tensors]), captures, step.uses_graphs


def compare_steps(data, directory, variant, precision):
    warm_start = {"weights": STORED / "format1.pt"}
    settings = {
        "anchors": {"cfg": write_config(directory / "a.yaml", TINY, detector="DarknetDetect", ignore_iou=0.5)},
        "keypoints": {
            "cfg": write_config(directory / "b.yaml", TINY, detector="KRDetect", angle_loss=True, box_loss="WIoUv3"),
            "optimizer": "SGD",
            "cache": "none",
        },
        "anchor-free": {"cfg": TOWERS, "tile": 64},
        "fade-in": {
            "cfg": write_config(directory / "c.yaml", TINY, insert=[[3, "SE"], [4, "nn.Dropout", [0.1]]]),
            "freeze": 2,
            "epochs": 4,
            **warm_start,
        },
    }[variant]
    expected_terms, expected_state, *_ = run_steps(data, precision == "float32", **settings, no_cuda_graphs=True)
    terms, state, captures, uses_graphs = run_steps(data, precision == "float32", **settings)
    return {
        "uses_graphs": uses_graphs,
        "captures": captures,
        "term_error": float(abs(terms / expected_terms - 1).max()),
        "state_error": float((state - expected_state).abs().max()),
    }


def train_uncapturable_models(data, directory):
    results = {}
    for name in ("ReadsItem", "DrawsOnHost", "CountsCalls", "batch_normalized"):
        changes = {"box_loss": name} if name.islower() else {"insert": [[2, name]]}
        cfg = write_config(directory / f"{name}.yaml", TINY, **changes)
        with open_trainer("0", data, cfg=cfg, imgsz=64, batch_size=12, epochs=2) as trainer:
            before = trainer.model.head.m[0].weight.detach().cpu()
            losses = trainer.train_epoch(0)
            change = float((trainer.model.head.m[0].weight.detach().cpu() - before).abs().max())
        results[name] = {"reason": trainer.step.graphs.rejection_reason, "loss": losses["box"], "change": change}
    return results


def resume_streamed_run(data, directory):
    device_pixels.POOL_BYTES = 10 * device_pixels.PIXEL_BYTES * 64**2
    settings = {"weights": STORED / "format1.pt", "data": data, "imgsz": 64, "batch_size": 6, "project": directory}
    train.run(**settings, epochs=2, cache="none", optimizer="SGD", save_period=1, noplots=True)
    unbroken = read_results(directory / "exp/results.csv")
    train.run(resume=directory / "exp/weights/epoch0.pt")
    return {"unbroken": unbroken, "resumed": read_results(directory / "exp/results.csv")}


def run_main_job(data, directory):
    """Train, validate, export, detect and call the API, and count each one's replays."""
    replays = {}

    def count_replays(name, function, **settings):
        before = fake_cuda.counts["replays"]
        result = function(**settings)
        replays[name] = fake_cuda.counts["replays"] - before
        return result

    common = {"data": data, "project": directory}
    count_replays("train", train.run, weights=STORED / "format1.pt", imgsz=96, epochs=3, noplots=True, **common)
    best = directory / "exp/weights/best.pt"
    python("export.py", "--weights", best, "--include", "onnx", "--dynamic")  # the mock cannot trace
    common |= {"weights": best, "batch_size": 2, "plots": False}
    figures = [
        count_replays("val", val.run, **common).figures[3],
        count_replays("eager val", val.run, **common, no_cuda_graphs=True).figures[3],
        max(row["metrics/mAP_0.5:0.95"] for row in read_results(directory / "exp/results.csv")),
        val.run(**common | {"weights": best.with_suffix(".onnx")}).figures[3],
    ]
    photos = sorted(data.parent.glob("images/val/*"))
    (source := directory / "source").mkdir()
    for index, photo in enumerate(photos * 3):
        shutil.copy(photo, source / f"{index}.jpg")
    count_replays("detect", detect.run, weights=best, source=source, project=directory, nosave=True)
    operation_count = fake_cuda.counts["ops"]
    detect.run(weights=best, source=photos[0], project=directory)
    one_image_operations = fake_cuda.counts["ops"] - operation_count
    models = {"API": asymyolo.load(best), "eager API": asymyolo.load(best, cuda_graphs=False)}
    boxes = [
        count_replays(name, lambda model: [model(photo).rows[0].tolist() for photo in photos[:6]], model=model)
        for name, model in models.items()
    ]
    return {"replays": replays, "figures": figures, "boxes": boxes, "one_image_operations": one_image_operations}


def probe_mock(data, directory):
    """Exercise the mock's own rules."""
    pool = GraphPool(fake_cuda.CUDA)
    values = torch.ones(3, device="cuda")
    python_calls = []

    def increment():
        python_calls.append(1)
        return values.add_(1) * 2

    graph, doubled = pool.capture(increment)
    after_capture = [values.tolist(), doubled.isnan().all().item()]
    graph.replay()
    graph.replay()
    result = {"after_capture": after_capture, "after_replays": [doubled.tolist(), len(python_calls)], "errors": {}}
    temporary = [torch.ones(3, device="cuda")]
    stale_graph = pool.capture(lambda: temporary[0] + 1)[0]
    temporary.clear()
    actions = {
        "item": lambda: pool.capture(lambda: values.sum().item()),
        "nonzero": lambda: pool.capture(values.nonzero),
        "boolean index": lambda: pool.capture(lambda: values[values > 0]),
        "upload": lambda: pool.capture(lambda: torch.ones(3).to("cuda", non_blocking=True)),
        "download": lambda: pool.capture(values.cpu),
        "synchronize": lambda: pool.capture(torch.cuda.synchronize),
        "default stream": torch.cuda.CUDAGraph().capture_begin,
        "freed memory": stale_graph.replay,
    }
    for name, action in actions.items():
        try:
            action()
            result["errors"][name] = ""
        except RuntimeError as error:
            result["errors"][name] = str(error)
    return result


if __name__ == "__main__":
    scenario, capability, data_path, directory_path, *arguments = sys.argv[1:]
    fake_cuda.install(int(capability))
    print(json.dumps(globals()[scenario](Path(data_path), Path(directory_path), *arguments)))
