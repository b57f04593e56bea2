"""Timings from inside a process, run by either side's interpreter in its checkout. Each prints its figure last."""

import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

OURS = os.path.isdir("asymyolo")


def _milliseconds(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return 1000 * (time.perf_counter() - start)


def _detector(weights: str, device: str) -> Callable[[Any], Any]:
    """From an image or a list to its boxes, at 640 px."""
    if not os.path.exists("hubconf.py"):
        later = import_module("ultralytics").YOLO(weights)
        return lambda images: [one.boxes.xyxy for one in later(images, imgsz=640, device=device, verbose=False)]
    import torch

    model = torch.hub.load(".", "custom", weights, source="local", device=device)
    return lambda images: model(images, size=640).xyxy


def api(weights: str, photos: str, device: str, pass_count: str = "1") -> None:
    detect, paths = _detector(weights, device), sorted(Path(photos).iterdir())
    times = [_milliseconds(detect, path) for path in paths[:10] + paths * int(pass_count)]
    first, last = (sum(part) / len(paths) for part in (times[10 : 10 + len(paths)], times[-len(paths) :]))
    print(last if pass_count == "1" else f"{last} first pass {first:.1f}")


def api_list(weights: str, photos: str, device: str) -> None:
    detect, paths = _detector(weights, device), sorted(Path(photos).iterdir())
    detect(paths[:4])
    print(_milliseconds(detect, list(paths)) / len(paths))


def yolo(*arguments: str) -> None:
    sys.argv = ["yolo", *arguments]
    import_module("ultralytics.cfg").entrypoint()


def scan(data: str) -> None:
    """Reading every label and checking every image, with no cache."""
    if OURS:
        from asymyolo.utils.datasets import scan, spec

        print(_milliseconds(lambda: scan.load_splits(spec.DataSpec(data), ["train"])) / 1000)
    else:
        Path(data).with_name("labels.cache").unlink(missing_ok=True)
        dataset = import_module("utils.dataloaders").LoadImagesAndLabels
        print(f"\n{_milliseconds(dataset, str(Path(data).with_name('images'))) / 1000}")


def _our_batches(data: str, method: str) -> tuple[Any, list[Any]]:
    from asymyolo.utils.batching.host_batches import HostBatches
    from asymyolo.utils.batching.order import order_epoch
    from asymyolo.utils.datasets import samples, scan, spec, store
    from asymyolo.utils.hyps import load_hyp

    (split,) = scan.load_splits(spec.DataSpec(data), ["train"])
    source = samples.WholeImages(store.ImageStore(split, 640, "auto", for_spawned=method == "spawn"))
    return HostBatches(source, load_hyp(), 0), order_epoch(source, 0, 0, 16)


def loader(data: str, method: str) -> None:
    """The time for an augmented 640 px sample from one worker process, with each side's default caching."""
    import yaml
    from torch.utils.data import DataLoader

    if OURS:
        from asymyolo.training.loader import start_worker

        dataset, plans = _our_batches(data, method)
        settings: dict[str, Any] = {"batch_size": None, "sampler": plans, "worker_init_fn": start_worker}
    else:
        hyp = yaml.safe_load(Path("data/hyps/hyp.scratch-low.yaml").read_text())
        images = str(Path(data).with_name("images") / "train")
        dataset = import_module("utils.dataloaders").LoadImagesAndLabels(images, 640, 16, augment=True, hyp=hyp)
        settings = {"batch_size": 16, "shuffle": True, "collate_fn": dataset.collate_fn}
    batches = DataLoader(dataset, num_workers=1, persistent_workers=True, multiprocessing_context=method, **settings)
    for _ in range(2):  # the first epoch starts the worker
        start, count = time.perf_counter(), sum(len(batch[0]) for batch in batches)
    print(f"\n{1000 * (time.perf_counter() - start) / count}")


def head(weights: str, photos: str, device: str, cfg: str) -> None:
    """Forward pass and NMS as a percentage of the stock head's, at two confidences. The heads take turns."""
    import numpy as np

    from asymyolo.inference.predictor import Predictor
    from asymyolo.inference.settings import Settings
    from asymyolo.models.runtime.ensemble import Ensemble
    from asymyolo.models.runtime.opening import open_runner
    from asymyolo.utils.general import NMS
    from asymyolo.utils.io.images import read_image

    runners = [open_runner(weights, device, cfg=name, alone=True) for name in (None, cfg)]
    images, shares = [read_image(path) for path in sorted(Path(photos).iterdir())[::4]], []
    for nms in (NMS(), NMS(0.001, 0.6, multi_label=True)):
        both = [Predictor(Ensemble([runner]), Settings([640]), nms) for runner in runners]
        times = [[[_milliseconds(predictor, [image]) for predictor in both] for image in images] for _ in range(4)]
        stock, new = np.min(times, axis=0).sum(0)
        shares.append(100 * new / stock)
    print(f"{shares[0]} {shares[1]:.1f}% at confidence 0.001")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
