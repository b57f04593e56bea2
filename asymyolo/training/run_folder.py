"""What a training run writes. Each file that matters is replaced whole or not at all."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from asymyolo.models.weights.checkpoint_format import Checkpoint
from asymyolo.models.weights.file_lookup import SPLIT_RECORD
from asymyolo.utils.assign import Targets
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.datasets.training_history import format_assignments, read_assignments
from asymyolo.utils.detections import Detections
from asymyolo.utils.errors import first_line, log, tolerate_failure
from asymyolo.utils.general import xywh2xyxy
from asymyolo.utils.hyps import Hyp
from asymyolo.utils.io.atomic import SCRATCH
from asymyolo.utils.io.images import save_image
from asymyolo.utils.io.output_folder import OutputFolder
from asymyolo.utils.io.yaml_io import yaml_text
from asymyolo.utils.pictures.drawing import contact_sheet
from asymyolo.validation.report import REPORT_NAMES

METRICS = ("metrics/precision", "metrics/recall", "metrics/mAP_0.5", "metrics/mAP_0.5:0.95")
Row = dict[str, float]
LAST, BEST = "weights/last.pt", "weights/best.pt"
REPLACED = "replaced"
BATCH_PICTURES = 3
FILE_NAMES = (
    *(LAST, BEST, "opt.yaml", "hyp.yaml", "model.yaml", "results.csv", "results.png"),
    *("labels.jpg", "labels_correlogram.jpg", *(f"train_batch{number}.jpg" for number in range(BATCH_PICTURES))),
    SPLIT_RECORD,
    *REPORT_NAMES,
)


def results_row(epoch: int, train: Row, figures: Sequence[float], val: Row, rates: Sequence[float]) -> Row:
    """YOLOv5's columns in its order, then those of any further loss term, so that none of its columns moves."""
    stock = ("box", "obj", "cls")
    row = {
        "epoch": epoch,
        **{f"train/{name}_loss": train.get(name, 0.0) for name in stock},
        **dict(zip(METRICS, figures)),
    }
    row |= {f"val/{name}_loss": val.get(name, 0.0) for name in stock}
    row |= {f"x/lr{index}": rate for index, rate in enumerate(rates)}
    for name in (name for name in train if name not in stock):
        row |= {f"train/{name}_loss": train[name], f"val/{name}_loss": val.get(name, 0.0)}
    return row


def read_results(path: Path) -> list[Row]:
    """The rows of our results.csv, or of YOLOv5's."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        return [
            {key: float(value) for key, value in row.items()} for row in csv.DictReader(file, skipinitialspace=True)
        ]


def _run_files(files: OutputFolder) -> list[str]:
    periodic = [name for name in files.names("weights/epoch*.pt") if re.fullmatch(r"weights/epoch\d+\.pt", name)]
    return [*FILE_NAMES, *periodic]


def _is_from_first_release(files: OutputFolder) -> bool:
    """Whether it holds a run of ours from before the ledger. YOLOv5's opt.yaml has no `metric`."""
    options = files.path / "opt.yaml"
    return not files.has_ledger and options.is_file() and b"\nmetric: " in options.read_bytes()


class RunFolder:
    def __init__(self, files: OutputFolder, plots: bool) -> None:
        self.files, self.path, self.plots = files, files.path, plots
        for leftover in (*self.path.glob(SCRATCH), *self.path.glob(f"weights/{SCRATCH}")):
            leftover.unlink()
        self._events: Any = None
        self._tensorboard = find_spec("tensorboard") is not None

    @classmethod
    def for_new_run(cls, files: OutputFolder, plots: bool) -> "RunFolder":
        """An earlier run in the folder moves into replaced/, whole, and stays there until this one has finished."""
        earlier = [name for name in _run_files(files) if (files.path / name).exists()]
        if _is_from_first_release(files):
            files.adopt(earlier)
        files.require_free(earlier)
        if earlier:
            aside = OutputFolder.numbered(files.path / REPLACED, lambda _: False).path.name
            for name in earlier:
                files.move(name, f"{aside}/{name}")
            log.info(f"The run that was here is kept in {files.path / aside} until this one has finished")
        return cls(files, plots)

    @classmethod
    def resumed(cls, path: Path, checkpoint: Path, plots: bool) -> "RunFolder":
        files = OutputFolder(path)
        if not files.has_ledger:
            files.adopt(_run_files(files))
        if checkpoint.absolute() == path / LAST:  # it is ours by its content, even if it was copied in
            files.adopt([LAST])
        files.require_free(name for name in FILE_NAMES if not name.endswith((".yaml", SPLIT_RECORD)))  # those stay
        return cls(files, plots)

    def remove_replaced_runs(self) -> None:
        self.files.remove(self.files.names(f"{REPLACED}*/**/*"))

    def write_settings(self, options: dict[str, Any], hyp: Hyp, model: dict[str, Any]) -> None:
        self.files.write("opt.yaml", yaml_text({**options, "save_dir": str(self.path)}))
        self.files.write("hyp.yaml", yaml_text(asdict(hyp)))
        self.files.write("model.yaml", yaml_text(model, compact=True))

    def write_split(self, spec: DataSpec) -> None:
        path = self.path / SPLIT_RECORD
        if spec.holdout and not (path.exists() and set(read_assignments(path)) == set(spec.holdout.assignments)):
            self.files.write(SPLIT_RECORD, format_assignments(spec.holdout.assignments), durable=True)

    def save(self, checkpoint: Checkpoint, name: str) -> None:
        self.files.write(f"weights/{name}.pt", checkpoint.to_bytes(), durable=True)

    def save_epoch(self, history: list[Row], checkpoints: Mapping[str, Checkpoint]) -> None:
        """Write the results, then `checkpoints` by name. Until last.pt is replaced, resuming repeats the epoch."""
        self.write_results(history)
        self.log_scalars(history[-1])
        for name in sorted(checkpoints, key=lambda name: name == "last"):
            self.save(checkpoints[name], name)

    def write_results(self, history: list[Row]) -> None:
        lines = [
            [f"{key:>20}" for key in history[0]],
            *([f"{value:>20.5g}" for value in row.values()] for row in history),
        ]
        self.files.write("results.csv", "".join(",".join(line) + "\n" for line in lines), durable=True)

    def log_scalars(self, row: Row) -> None:
        """For TensorBoard, when it is installed."""
        if not self._tensorboard:
            return
        try:
            if self._events is None:
                from torch.utils.tensorboard import SummaryWriter

                self._events = SummaryWriter(str(self.path), purge_step=int(row["epoch"]))
            for key in row.keys() - {"epoch"}:
                self._events.add_scalar(key, row[key], row["epoch"])
            self._events.flush()
        except Exception as error:  # a broken install fails in any way, often through its protobuf
            log.warning(f"TensorBoard does not work ({first_line(error)}); training goes on without it")
            self._tensorboard, self._events = False, None

    @tolerate_failure("labels.jpg")
    def plot_labels(self, split: Split, imgsz: int) -> None:
        from asymyolo.utils.pictures.plots import plot_labels

        plot_labels(split, imgsz, self.files)

    @tolerate_failure("a train_batch picture")
    def plot_batch(self, images: np.ndarray, targets: Targets, names: list[str], number: int) -> None:
        pictures = []
        for index, image in enumerate(images):
            own = targets[targets.images == index]
            pictures.append((image, Detections.certain(own.classes, xywh2xyxy(own.boxes))))
        save_image(self.files, f"train_batch{number}.jpg", contact_sheet(pictures, names))

    @tolerate_failure("results.png")
    def finish(self, history: list[Row]) -> None:
        if self._events:
            self._events.close()
        if self.plots:
            from asymyolo.utils.pictures.plots import plot_panels

            validated = [row for row in history if row["val/box_loss"] or any(row[key] for key in METRICS)]
            panels = {}
            for key in (key for key in history[0] if key.startswith(("train/", "metrics/", "val/"))):
                rows = history if key.startswith("train/") else validated
                if any(row[key] for row in rows) or key in METRICS:  # a head may lack a loss term
                    panels[key] = ([int(row["epoch"]) for row in rows], [row[key] for row in rows])
            plot_panels(panels, self.files, "results.png")
