"""Time this checkout and its two peers in turn on the same inputs, and print the ratios as a Markdown table."""

import argparse
import os
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from statistics import median

from benchmarks.jobs import ROOT, Job, Jobs
from benchmarks.timing import CommandError, Sample, Side


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data", help="see docs/speed.md")
    parser.add_argument("--peer", type=Path, help="a YOLOv5 checkout; without one, only asymyolo is timed")
    parser.add_argument(
        "--peer-python",
        type=Path,
        help="its interpreter, which has ultralytics too; by default in .venv or venv, in or beside it",
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--jobs",
        nargs="+",
        default=["main/*"],
        help="patterns: main/*, first/*, later/*, train/*, loader/*, to-ap/*, heads/*, large/*, export/*, host/*, "
        "gpu/*, gpu-full/*",
    )
    parser.add_argument("--repeats", type=int, default=3, help="after a first run; 0 makes the first the only one")
    arguments = parser.parse_args()
    if not (arguments.data / "yolov5n.pt").is_file():
        parser.error(f"--data: no yolov5n.pt in {arguments.data}")
    if arguments.peer and not arguments.peer_python:
        peer = arguments.peer.absolute()
        tried = [base / name / "bin/python" for base in (peer, peer.parent) for name in (".venv", "venv")]
        arguments.peer_python = next(filter(Path.exists, tried), None) or parser.error("give --peer-python")
    return arguments


def _cell(samples: list[Sample], unit: str) -> str:
    repeats = samples[1:] or samples
    note = samples[-1].note.removeprefix(f"{unit}; ")
    notes = [f"first {samples[0].value:.3g}"] * (len(samples) > 1 and unit == "s") + ([note] if note else [])
    detail = f" ({'; '.join(notes)})" if notes else ""
    return f"{median(s.value for s in repeats):.4g} {unit}{detail} | {max(s.megabytes for s in repeats):.0f}"


def _row(job: Job, ours: Side, peer: Side | None, repeats: int) -> str:
    if peer and job.against == "ultralytics":
        peer = peer._replace(checkout=peer.work)  # an installed package needs none
    elif job.against == "asymyolo":
        peer = ours
    pairs = [(ours, job.ours), *([(peer, job.peer)] if peer and job.peer else [])]
    with tempfile.TemporaryDirectory() as caches:
        os.environ["ASYMYOLO_CACHE"], rounds = caches, []  # empty, so that the first run is a first run
        for (side, _), setup in zip(pairs, (job.setup, job.peer_setup)):
            if setup:
                side.run(setup)
        for number in range(1 if job.runs_once else 1 + repeats):
            if job.always_first:
                os.environ["ASYMYOLO_CACHE"] = os.path.join(caches, str(number))
            rounds.append([side.run(command, job.measure, job.core_count) for side, command in pairs])
    cells = [_cell(list(samples), job.unit) for samples in zip(*rounds)]
    if len(pairs) == 1:
        return f"| {job.name} | {cells[0]} | | | | |"
    ratios = [theirs.value / own.value for own, theirs in rounds[1:] or rounds]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"| {job.name} | {cells[0]} | {job.against} | {cells[1]} | **{median(ratios):.2f}x**{spread} |"


def main() -> None:
    arguments = _arguments()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        jobs = [job for job in Jobs(work, arguments.device) if any(fnmatch(job.name, p) for p in arguments.jobs)]
        # In a process of its own, since a child's peak memory starts from its parent's.
        groups = {job.name.partition("/")[0] for job in jobs}
        subprocess.run(
            [sys.executable, "-m", "benchmarks.inputs", arguments.data.absolute(), work, *groups], cwd=ROOT, check=True
        )
        ours = Side(ROOT, Path(sys.executable), work)
        peer = Side(arguments.peer, arguments.peer_python.absolute(), work) if arguments.peer else None
        print("| Job | asymyolo | MB | Peer | Its figure | MB | Ratio |\n|---|---|---|---|---|---|---|")
        errors = []
        for job in jobs:
            try:
                print(_row(job, ours, peer, arguments.repeats), flush=True)
            except CommandError as error:
                print(f"| {job.name} | failed | | | | | |", flush=True)
                errors.append(str(error))
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main()
