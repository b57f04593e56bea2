"""The text files in a folder that say which images each split has: Darknet's obj.data, train.txt and their like."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from asymyolo.utils.datasets.folder_files import SPLIT_WORDS, FolderFiles, Unclear
from asymyolo.utils.datasets.image_lookup import stem
from asymyolo.utils.datasets.listing import ListFile
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.images import PICTURES

Settings = dict[str, list[str]]


def darknet_settings(files: FolderFiles) -> Settings:
    """The files that any obj.data names, under the keys train, valid and names."""
    found: Settings = defaultdict(list)
    for path in map(Path, files.darknet):
        with contextlib.suppress(UserError):  # other programs' files end in .data too
            listed = ListFile(path)
            for key, _, text in (map(str.strip, line.partition("=")) for line in listed.lines):
                named = listed.path_of(text)  # it often holds the paths of the machine that it was written on
                if key in ("train", "valid", "names"):
                    found[key] += [*filter(os.path.isfile, (named, str(path.parent / os.path.basename(named))))][:1]
    return {key: paths for key, paths in found.items() if paths}


def _lists(files: FolderFiles, darknet: Settings) -> list[tuple[str, str]]:
    """Each list after its split, in order of precedence: those of obj.data, or else those that are named for one."""
    if "train" in darknet:
        return [(SPLIT_WORDS[key], path) for key in ("train", "valid") for path in darknet.get(key, [])]
    texts = [path for path in files.others if path.lower().endswith(".txt")]
    texts = [path for path in texts if Path(path).parent.name not in ("Segmentation", "Layout", "Action")]  # VOC's
    texts = [path for path in texts if stem(path).lower() in SPLIT_WORDS] or texts  # VOC also has one for each class
    named = [(split, path) for path in texts if (split := files.split_named([stem(path)]))]
    return sorted(named, key=lambda one: ("trainval" in stem(one[1]).lower(), ("train", "val", "test").index(one[0])))


def _list_path_endings(path: str) -> list[tuple[str, ...]]:
    """Return (a,), (day, a) and (images, day, a) for images/day/a.jpg."""
    parts = tuple(os.path.splitext(path)[0].replace("\\", "/").split("/"))
    return [parts[-length:] for length in range(1, len(parts) + 1)]


def listed_splits(files: FolderFiles, darknet: Settings, images: Iterable[str]) -> dict[str, str]:
    """The first split that lists each image. A line is a stem, or a path that may start as on another machine."""
    lists = _lists(files, darknet)
    by_ending = defaultdict(list)
    for image in images if lists else ():
        for ending in _list_path_endings(image):
            by_ending[ending].append(image)
    directory_names = {os.path.basename(os.path.dirname(image)) for image in files.images}
    splits: dict[str, str] = {}
    for split, path in lists:
        listed = ListFile(Path(path))
        for line in listed.lines:
            # A directory that the line names must agree, if the dataset has one of that name.
            min_length = 2 if PureWindowsPath(line).parent.name in directory_names else 1
            line = listed.path_of(line if line.lower().endswith(PICTURES) else f"{line}.jpg")
            longest_first = _list_path_endings(line)[min_length - 1 :][::-1]
            best = next((by_ending[ending] for ending in longest_first if ending in by_ending), [])
            if len(set(map(os.path.dirname, best))) > 1:
                raise Unclear(f"{stem(line)} in {files.shown(path)} could be {' or '.join(map(files.shown, best[:2]))}")
            for image in best:
                splits.setdefault(image, split)
    return splits
