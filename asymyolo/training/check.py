"""`train.py --check`: everything that can be known of a dataset without training on it."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from asymyolo.flags import AUTO, TrainOptions
from asymyolo.inference.output_names import mirrored
from asymyolo.training.input_size import advise
from asymyolo.utils.datasets.records import ERROR, NOTES, Problem, Split
from asymyolo.utils.datasets.scan import refuse_errors, scan_splits
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.datasets.store import ImageStore
from asymyolo.utils.errors import log, tolerate_failure
from asymyolo.utils.general import FAMILIES, shape_family
from asymyolo.utils.io.cache import file_digest
from asymyolo.utils.io.images import ImageError, read_image, save_image
from asymyolo.utils.metrics.matching import SIZES
from asymyolo.utils.parallel import cores, ordered_map
from asymyolo.utils.pictures.drawing import contact_sheet
from asymyolo.utils.pictures.plots import plot_labels

TITLES = {ERROR: "errors, which stop training", **NOTES, "leak": "images that are also in train, which inflates scores"}
SHOWN = 10  # of each kind of problem on the console; the file has all


def _undecodable(split: Split) -> list[Problem]:
    """The scan reads only an image's two ends. This decodes the middle too."""

    def attempt(path: str) -> Problem | None:
        try:
            read_image(path, at_least=1)
        except ImageError as error:
            return Problem("unreadable", str(error))
        return None

    results = ordered_map(attempt, split.paths, cores())
    return [problem for problem in tqdm(results, "Decoding", len(split), leave=False, disable=None) if problem]


def _leaks(train: Split, other: Split) -> Iterator[Problem]:
    """Files with the same bytes, whatever their names."""
    by_size = defaultdict(list)
    for path in train.paths:
        by_size[os.path.getsize(path)].append(path)
    suspects = [path for path in other.paths if os.path.getsize(path) in by_size]
    known = {file_digest(path): path for size in {os.path.getsize(path) for path in suspects} for path in by_size[size]}
    for path in suspects:
        if twin := known.get(file_digest(path)):
            yield Problem("leak", path, "" if twin == path else f"the same as {twin}")


def _counts(splits: dict[str, Split], imgsz: int) -> list[str]:
    def line(title: str, cells: Sequence[object]) -> str:
        return f"{title:>30}" + "".join(f"{cell:>10}" for cell in cells)

    def shares(title: str, tests: list[np.ndarray]) -> str:
        return line(title, [f"{test.mean():.0%}" if len(test) else "-" for test in tests])

    each, names = list(splits.values()), splits["train"].names
    sizes = [split.box_sizes(imgsz) for split in each]
    classes = [np.bincount(s.labels.without_crowds().classes, minlength=len(names)) for s in each]
    lines = [line("", list(splits)), line("images", [len(s) for s in each]), line("boxes", [len(s) for s in sizes]), ""]
    lines += [line(name, [counts[label] for counts in classes]) for label, name in enumerate(names)]
    lines.append("")
    for name, (low, high) in SIZES.items():
        lines.append(shares(f"{name} at {imgsz} px", [(s.prod(1) >= low) & (s.prod(1) < high) for s in sizes]))
    lines += [shares(name, [shape_family(s) == kind for s in sizes]) for kind, name in enumerate(FAMILIES)]
    if len(sizes[0]):
        oblong, small = (shape_family(sizes[0]) > 0).mean(), (sizes[0].prod(1) < SIZES["small"][1]).mean()
        lines.append(
            f"\n{oblong:.0%} of the training boxes are wide or tall, which is what asym9 is meant for; {small:.0%} are "
            "small, which is what the keypoint head is meant for. compare.py says whether either helps."
        )
    return lines


def _problem_lines(problems: list[Problem], most: int | None) -> list[str]:
    lines = []
    for kind, title in TITLES.items():
        if found := [problem for problem in problems if problem.kind == kind]:
            lines += [f"\n{title}: {len(found):,}", *(f"  {problem}" for problem in found[:most])]
            lines += ["  ... the rest are in report.txt"] * (len(found) > len(found[:most]))
    return lines or ["\nNo problems found."]


def check_dataset(options: TrainOptions) -> Path:
    splits = scan_splits(DataSpec(options.data), ["train", "val"], options.single_cls, optional=["test"])
    problems = []
    for name, split in splits.items():
        problems += split.problems + _undecodable(split)
        problems += _leaks(splits["train"], split) if name != "train" else []
    advice = advise(splits["train"])
    imgsz = advice.imgsz if options.imgsz in (None, AUTO) else options.imgsz or 0
    problems, counts = list(dict.fromkeys(problems)), [*_counts(splits, imgsz), f"\n{advice}"]

    folder = options.new_folder([path for split in splits.values() for path in split.paths], job="check")
    folder.write("report.txt", "\n".join(counts + _problem_lines(problems, None)) + "\n")
    for name, split in splits.items():
        store, names = ImageStore(split, 400), mirrored(split.paths)
        chosen = np.random.default_rng(0).permutation(len(split))[:16].tolist()
        pictures = [(store.or_blank(at), split.objects(at).as_detections().scaled(store.gain(at))) for at in chosen]
        save_image(folder, f"{name}_samples.jpg", contact_sheet(pictures, split.names, [names[at] for at in chosen]))
    if len(splits["train"].labels):
        with tolerate_failure("labels.jpg"):
            plot_labels(splits["train"], imgsz, folder)
    log.info("\n".join([*counts, *_problem_lines(problems, SHOWN), f"\nReport and pictures saved to {folder.path}"]))
    refuse_errors(splits.values())
    return folder.path
