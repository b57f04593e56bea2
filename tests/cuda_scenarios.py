"""What test_devices.py runs on the mock GPU, in a process of its own: python -m tests.cuda_scenarios ...

It prints what it saw as a last line of JSON.
"""

import json
import sys
import threading
from collections import defaultdict
from pathlib import Path

import torch

import asymyolo
import detect
import train
import val
from asymyolo import cli
from asymyolo.inference.predictor import Predictor
from asymyolo.training import recipe
from asymyolo.training.run_folder import read_results
from asymyolo.training.step import TrainingStep
from asymyolo.training.step_watch import StepWatch
from asymyolo.training.trainer import Trainer
from asymyolo.training.validator import Validator
from asymyolo.utils.io.yaml_io import read_yaml
from asymyolo.utils.loss import AnchorLoss
from tests import fake_cuda


def whole_product(common, work):
    """Train, stop, resume, validate, detect and call the API."""

    def stop_once(self):
        if self.progress.epoch == 1:
            Trainer._epoch = real
            raise KeyboardInterrupt
        return real(self)

    real, Trainer._epoch, types = Trainer._epoch, stop_once, set()
    fake_cuda.operation_hooks.append(lambda op, result: "convolution.d" in str(op) and types.add(str(result.dtype)))
    try:
        train.run(**common, epochs=2, noplots=True, workers=0)
    except KeyboardInterrupt:
        train.run(resume=work / "exp")
    trained_in, best = sorted(types), work / "exp/weights/best.pt"
    photo = Path(common["data"]).parent / "images/val/000.jpg"
    figures, boxes = {}, {}
    for name, device, half in (("cpu", "cpu", False), ("cuda", "0", False), ("half", "0", True)):
        figures[name] = val.run(**{**common, "weights": best}, device=device, half=half, plots=False).figures[3]
        folder = detect.run(weights=best, source=photo, device=device, half=half, save_txt=True, project=work)
        found = asymyolo.load(best, device=device, amp=half)([photo] * 2, augment=True)
        boxes[name] = [len((folder / "labels/000.txt").read_text().splitlines()), len(found.xyxy[1])]
    return {
        "types": trained_in,
        "epochs": len(read_results(work / "exp/results.csv")),
        "figures": figures,
        "boxes": boxes,
    }


def faulty_float16(common, work):
    """A card whose float16 convolutions give NaN."""

    def spoil(op, result):
        if "convolution.d" in str(op) and result.dtype == torch.float16:
            result.fill_(torch.nan)

    fake_cuda.operation_hooks.append(spoil)
    train.run(**common, epochs=1, batch_size=24, noplots=True, workers=0)
    (row,) = read_results(work / "exp/results.csv")
    return {"loss": row["train/box_loss"], "half": val.run(**common, half=True, plots=False).figures[3]}


def late_float16(common, work):
    """float16 works for a few steps, and then fails for so many that its loss scale is gone."""

    def spoil(self, batch, step_index):
        terms = real(self, batch, step_index)
        if self.precision == torch.float16 and step_index >= 8:
            self.scaler.scale.zero_()
            return terms * torch.nan
        return terms

    real, TrainingStep.accumulate_gradients = TrainingStep.accumulate_gradients, spoil
    train.run(**common, epochs=3, batch_size=2, noplots=True, workers=0)
    return read_results(work / "exp/results.csv")[-1]


def memory(common, work):
    peaks = {}

    def measure(owner, name):
        def measured(*arguments):
            torch.cuda.reset_peak_memory_stats()
            result = real(*arguments)
            peaks[name] = torch.cuda.max_memory_allocated()
            return result

        real = getattr(owner, name)
        setattr(owner, name, measured)

    measure(Trainer, "train_epoch")
    measure(Validator, "__call__")
    train.run(
        **{**common, "imgsz": 256, "weights": ""},
        cfg="yolov5n.yaml",
        batch_size=8,
        epochs=1,
        noplots=True,
        workers=0,
        metric="yolov5",
        no_cuda_graphs=True,
    )
    return {"step": peaks["train_epoch"], "validation": peaks["__call__"]}


def automatic_batch(common, work):
    train.run(**common, epochs=1, batch_size=-1, noplots=True, workers=0)
    return {"batch": read_yaml(work / "exp/opt.yaml")["batch_size"]}


def waits(common, work):
    """Count the syncs in each training step and inference batch that captures no graph, and the images in a batch."""
    seen = defaultdict(list)

    def count(owner, name):
        def counted(*arguments, **more):
            with lock:
                before, result = fake_cuda.counts.copy(), real(*arguments, **more)
                added = fake_cuda.counts - before
                if not added["captures"]:
                    seen[f"{job} {name}"].append(added["sync"])
            seen[f"{job} sizes"] += [len(arguments[1])] if name == "detect" else []
            return result

        real, lock = getattr(owner, name), threading.Lock()
        setattr(owner, name, counted)

    count(TrainingStep, "accumulate_gradients")
    count(TrainingStep, "update_weights")
    count(StepWatch, "read")
    count(Predictor, "detect")
    job = "train"
    train.run(**common, epochs=1, batch_size=2, noplots=True, workers=0)
    job = "val"
    val.run(**common, half=True, plots=False)
    job = "detect"
    detect.run(weights=common["weights"], source=Path(common["data"]).parent / "images/val", project=work)
    return seen


def gpu_check(common, work):
    cli.main(["check-gpu", "--imgsz", "64", "--images", "16", "--epochs", "1"])
    return {}


def default_batch(common, work):
    recipe.GPU_RUN = 0
    train.run(**common, epochs=1, noplots=True, workers=0, no_cuda_graphs=True)
    return {"batch": read_yaml(work / "exp/opt.yaml")["batch_size"]}


def one_nan_step(common, work):
    def spoil_second(self, table, targets):
        calls.append(1)
        if len(calls) != 2:
            return real(self, table, targets)
        next(b for b in trainers[0].model.buffers() if b.ndim == 1).fill_(torch.nan)
        assignment = real(self, table, targets)
        assignment["positive_fractions"].rows[:] = torch.nan
        return assignment

    calls, trainers, real, run = [], [], AnchorLoss.assign, Trainer.run
    AnchorLoss.assign, Trainer.run = spoil_second, lambda self: (trainers.append(self), run(self))[1]
    train.run(**common, epochs=1, batch_size=4, noplots=True, workers=0)
    return read_results(work / "exp/results.csv")[0]


if __name__ == "__main__":
    scenario, capability, weights, data, work = sys.argv[1:]
    fake_cuda.install(int(capability))
    print(json.dumps(globals()[scenario]({"weights": weights, "data": data, "imgsz": 96, "project": work}, Path(work))))
