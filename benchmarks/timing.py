"""Running one command of a job, and reading its time and peak memory."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

# The whole process; one that must fail; the figure that it prints last; the time between rows of its results.csv; and
# the same over the later half of a training that is stopped after STEADY_SECONDS.
Measure = Literal["process", "failure", "printed", "epoch", "steady epoch"]
STEADY_SECONDS = 8  # from the end of the first epoch, and at least two further epochs
OFFLINE = {
    "YOLO_OFFLINE": "1",
    "YOLOv5_AUTOINSTALL": "false",
    "YOLO_AUTOINSTALL": "false",
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
}


class CommandError(Exception):
    pass


class Sample(NamedTuple):
    value: float
    megabytes: float  # of the largest process
    note: str = ""


class _EpochLog:
    """The times at which a training's results.csv reached each number of rows."""

    def __init__(self, runs_directory: Path) -> None:
        self._path = runs_directory / "exp/results.csv"
        self._times: dict[int, float] = {}

    def poll(self) -> None:
        if self._path.exists():
            modified = self._path.stat().st_mtime
            row_count = len(self._path.read_bytes().splitlines()) - 1
            if row_count > 0 and modified == self._path.stat().st_mtime:
                self._times.setdefault(row_count, modified)

    def is_steady(self) -> bool:
        return len(self._times) > 2 and max(self._times.values()) - min(self._times.values()) > STEADY_SECONDS

    def compute_epoch_seconds(self, later_half: bool) -> float:
        rows = sorted(self._times)
        first = rows[(len(rows) - 1) // 2 if later_half else 0]
        return (self._times[rows[-1]] - self._times[first]) / (rows[-1] - first)


class Side(NamedTuple):
    checkout: Path
    python: Path
    work: Path

    def _create_environment(self) -> dict[str, str]:
        config = str(self.work / "config")
        environment = {**os.environ, **OFFLINE, "YOLOV5_CONFIG_DIR": config, "YOLO_CONFIG_DIR": config}
        environment["PYTHONPATH"] = str(self.checkout.absolute())
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # containers set it, and a checkout is then compiled every run
        return environment

    def run(self, command: Sequence[object], measure: Measure = "process", core_count: int | None = None) -> Sample:
        """`core_count` pins the process to that many cores, on Linux."""
        shutil.rmtree(self.work / "runs", ignore_errors=True)
        arguments = list(map(str, [self.python, *command]))
        if core_count:
            allowed_cores = sorted(os.sched_getaffinity(0))[:core_count]
            arguments = ["taskset", "--cpu-list", ",".join(map(str, allowed_cores)), *arguments]
        epochs = _EpochLog(self.work / "runs")
        was_stopped = False
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            start = time.perf_counter()
            process = subprocess.Popen(
                arguments, cwd=self.checkout, env=self._create_environment(), stdout=output, stderr=output
            )
            while not (ended := os.wait4(process.pid, os.WNOHANG if "epoch" in measure else 0))[0]:
                time.sleep(0.05)
                epochs.poll()
                if measure == "steady epoch" and epochs.is_steady():
                    os.kill(process.pid, signal.SIGKILL)  # loader processes exit with their parent
                    was_stopped = True
            seconds = time.perf_counter() - start
            process.returncode = os.waitstatus_to_exitcode(ended[1])
            output.seek(0)
            printed = output.read()
        if bool(process.returncode) != (measure == "failure") and not was_stopped:
            raise CommandError(f"{' '.join(arguments)} ended with {process.returncode}:\n{printed[-2000:]}")
        megabytes = ended[2].ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        if measure == "printed":
            line = [line for line in printed.splitlines() if re.match(r"\d+\.\d+( |$)", line)][-1]
            value, _, note = line.partition(" ")
            return Sample(float(value), megabytes, note)
        if "epoch" in measure:
            epochs.poll()
            return Sample(epochs.compute_epoch_seconds(later_half=measure == "steady epoch"), megabytes)
        scores = re.findall(r"^ +all .* (\S+)$", printed, re.MULTILINE) if {"train.py", "train"} & set(command) else []
        return Sample(seconds, megabytes, f"mAP {scores[-1]}" if scores else "")
