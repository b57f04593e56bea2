"""Whether two lists of class names number their classes alike."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from asymyolo.utils import limits
from asymyolo.utils.datasets.records import ERROR, Problem
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.files import read_lines, read_text

# In these, labelling tools say what their numbers mean.
CLASS_LISTS = ("classes.txt", "labels.txt", "obj.names", "_darknet.labels")


def read_class_list(path: str) -> list[str]:
    """Label Studio's classes.txt is sorted by name, and its notes.json has the indices that the rows use."""
    names = read_lines(path, limits.LABEL_BYTES)
    with contextlib.suppress(OSError, UserError, ValueError, LookupError, TypeError):  # any other notes.json
        notes = json.loads(read_text(os.path.join(os.path.dirname(path), "notes.json"), limits.LABEL_BYTES))
        by_index = {int(category["id"]): category["name"].strip() for category in notes["categories"]}
        if sorted(by_index.values()) == sorted(names) and 0 <= min(by_index) <= max(by_index) < limits.CLASSES:
            return [by_index.get(index, str(index)) for index in range(max(by_index) + 1)]
    return names


def plain_name(name: str) -> str:
    """`Traffic_light` and `traffic light` are one class."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def renumbered_class(first: Sequence[str], second: Sequence[str]) -> str | None:
    """A name that both have, under different numbers."""
    ours, theirs = list(map(plain_name, first)), list(map(plain_name, second))
    shared = set(ours) & set(theirs)
    agreed = {name for name, other in zip(ours, theirs) if name == other}
    return next((name for name, plain in zip(first, ours) if plain in shared - agreed), None)


def numbers_among(names: Sequence[str], known: Sequence[str]) -> list[int]:
    """The number in `known` of each name, or -1. Names that are just 0, 1, 2, ... stand for themselves."""
    if list(names) == list(map(str, range(len(names)))) and not set(names) <= set(known):
        return [number if number < len(known) else -1 for number in range(len(names))]
    numbers = {plain_name(name): number for number, name in enumerate(known)}
    numbers |= {name: number for number, name in enumerate(known)}
    return [numbers.get(name, numbers.get(plain_name(name), -1)) for name in names]


def disagreements(label_files: Iterable[str], home: str, names: Sequence[str]) -> Iterator[Problem]:
    """The class lists that contradict the data YAML: in its folder, `home`, or beside or above YOLO label files."""
    folders = {os.path.dirname(path) for path in label_files if path.lower().endswith(".txt")}
    for _ in range(2):  # from labels/train to labels, and on to the folder that holds labels
        folders |= {os.path.dirname(one) for one in folders if re.search(r"(labels|obj_\w+)([/\\][^/\\]+)?$", one)}
    folders |= {home} if folders else set()
    for path in sorted(os.path.join(folder, name) for folder in folders for name in CLASS_LISTS):
        if os.path.isfile(path) and renumbered_class(listed := read_class_list(path), names):
            detail = f"the labels number their classes {listed[:20]}, but the data YAML's names are {list(names[:20])}"
            yield Problem(ERROR, path, f"{detail}; correct the one that is wrong")
