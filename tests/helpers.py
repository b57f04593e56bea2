"""Paths and small tools that the tests share."""

import contextlib
import functools
import http.server
import io
import os
import subprocess
import sys
import threading
import types
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import val
from asymyolo.utils.datasets.records import Objects, Split
from asymyolo.utils.datasets.scan import load_splits
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.detections import Detections
from asymyolo.utils.io.directory_lock import LOCK_FILENAME
from asymyolo.utils.io.output_folder import LEDGER

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("ASYMYOLO_TEST_DATA", ROOT.parent / "shared" / "data"))
FAULTS = SHARED / "faults"
TINY = ROOT / "tests" / "tiny.yaml"
TOWERS = ROOT / "tests" / "tiny-towers.yaml"
STORED = ROOT / "tests" / "stored"
needs_data = pytest.mark.skipif(not SHARED.is_dir(), reason=f"the real test data is not in {SHARED}")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def python(*arguments, ok=True, cwd=ROOT, env=None, prefix=(), **more):
    """Run the interpreter, and check how it ended."""
    command = [*prefix, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=True, text=True, **more)
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def flags(**values):
    """Keywords as a command line."""
    pairs = [[f"--{name}", *([] if v is True else v if isinstance(v, list) else [v])] for name, v in values.items()]
    return [str(part) for pair in pairs for part in pair]


def read_split(data, name="val"):
    return load_splits(DataSpec(data), [name])[0]


def pixel_split(labels, nc, side=200):
    """A split with no files. `labels` has, for each image, rows of class, x1, y1, x2, y2, crowd."""
    table = np.concatenate([np.reshape(rows, (-1, 6)) for rows in labels]).astype(float)
    rows = np.c_[table[:, 0], table[:, 1:5] / side, table[:, 5], np.full((len(table), 2), -1)]
    starts = np.r_[0, np.cumsum([len(rows) for rows in labels])]
    paths = [f"{index}.jpg" for index in range(len(labels))]
    return Split(list(map(str, range(nc))), paths, np.full((len(labels), 2), side), Objects.from_table(rows), starts)


def detections(*images):
    """For each image, rows of x1, y1, x2, y2, score, class as a record."""
    return [Detections.from_rows(np.reshape(rows, (-1, 6)).astype(float)) for rows in images]


def files(folder):
    """The content of each file below a folder, less the ledger of what was written there."""
    found = (path for path in folder.rglob("*") if path.is_file() and path.name not in (LEDGER, LOCK_FILENAME))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def assert_same_rows(got, wanted, tolerance):
    """Each row of one is a row of the other, whole, in whatever order near ties fell."""
    assert got.shape == wanted.shape
    if len(got):
        distance = abs(got[:, None] - wanted).max(2)
        assert distance.min(0).max() <= tolerance and distance.min(1).max() <= tolerance


def random_boxes(random, count, side=200, largest=120):
    sizes = random.uniform(4, largest, (count, 2))
    corners = random.uniform(0, side - sizes)
    return np.c_[corners, corners + sizes]


def pycocotools_stats(truth, results, cap=100):
    """AP, AP50, and AP of small, medium and large objects."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {"info": {}, **truth}
        coco.createIndex()
        run = COCOeval(coco, coco.loadRes(results), "bbox")
        run.params.maxDets = [cap]
        run.evaluate()
        run.accumulate()
    precision = run.eval["precision"][..., 0]
    parts = [precision[..., 0], precision[0, ..., 0], *(precision[..., size] for size in (1, 2, 3))]
    return [part[part > -1].mean() if (part > -1).any() else np.nan for part in parts]


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(folder, handler=QuietHandler):
    """A server on loopback. Yields its address."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=str(folder)))
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def score(weights, data, tmp_path, **more):
    """val.py's mAP50-95."""
    return val.run(weights=weights, data=data, project=tmp_path / "val", plots=False, **more).figures[3]


def as_pickled_by(home, module, monkeypatch):
    """A copy of a module whose classes claim to be in `home`, with the attributes that YOLOv5's have."""
    kind = type(module)
    if not kind.__module__.startswith("torch."):
        if getattr(sys.modules.get(home), "__file__", "real"):
            parts = home.split(".")
            for name in (".".join(parts[: end + 1]) for end in range(len(parts))):
                monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
                sys.modules[name].__file__ = ""
        kind = vars(sys.modules[home]).setdefault(kind.__name__, type(kind.__name__, (), {"__module__": home}))
    copy, plain = kind.__new__(kind), (int, float, str, tuple, dict)
    vars(copy).update({"add" if k == "residual" else k: v for k, v in vars(module).items() if isinstance(v, plain)})
    vars(copy)["_modules"] = {name: as_pickled_by(home, child, monkeypatch) for name, child in module._modules.items()}
    return copy


def save_as_yolov5(model, path, home="models.yolo", **extras):
    with pytest.MonkeyPatch.context() as patch:
        torch.save({"model": as_pickled_by(home, model, patch), **extras}, path)
    return path


def write_video(path, frames, fps=10):
    """With OpenCV, which shares no code of ours."""
    codec = cv2.VideoWriter.fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(str(path), codec, fps, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path
