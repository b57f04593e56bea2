"""What each input's outputs are called: no two inputs share a name, and each name leads back to its input."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from asymyolo.utils.io.files import safe_name


class OutputName(NamedTuple):
    """Both are paths below the run folder."""

    file: str  # stands for the input in tables; an image's picture is saved under it
    stem: str  # labels and crops start with it

    @property
    def video(self) -> str:
        return self.file if self.file.lower().endswith(".mp4") else f"{self.stem}.mp4"


def mirrored(paths: Sequence[str], bases: Iterable[str] = ()) -> list[str]:
    """Each path from the deepest folder that holds them all, and all of `bases` too."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    folders = {own[:-1] for own in parts} | {Path(os.path.abspath(base)).parts for base in bases}
    shared = sum(1 for _ in takewhile(lambda level: len(set(level)) == 1, zip(*folders)))
    # On Windows, paths may share not even a drive.
    return ["/".join(own[shared:] if shared else (safe_name(own[0]), *own[1:])) for own in parts]


def _without_suffix(file: str) -> str:
    return file.removesuffix(PurePosixPath(file).suffix)


def output_names(files: Sequence[str], moving: Sequence[bool] | None = None) -> list[OutputName]:
    """`moving` marks videos and streams, whose labels are <stem>_<frame>.

    A stem is the name without its suffix. Where that would be mistaken for another's, it keeps the suffix. Names that
    are alike even so, as they are to a disk that ignores case, are numbered.
    """
    stems = [_without_suffix(file) for file in files]
    uses = Counter(stem.casefold() for stem in stems)
    like_frames = {found[1] for stem in uses if (found := re.fullmatch(r"(.*)_\d+", stem, re.DOTALL))}

    def is_ambiguous(stem: str, has_frames: bool) -> bool:
        like_crop = re.fullmatch(r"(.*)~\d+", stem, re.DOTALL)
        return uses[stem] > 1 or (has_frames and stem in like_frames) or bool(like_crop and like_crop[1] in uses)

    wishes = [
        OutputName(file, file if is_ambiguous(stem.casefold(), has_frames) else stem)
        for file, stem, has_frames in zip(files, stems, moving or [False] * len(files))
    ]
    reserved = {name.casefold() for wish in wishes for name in wish} | uses.keys() | like_frames
    given: Counter[str] = Counter()
    names = []
    for wish, stem, has_frames in zip(wishes, stems, moving or [False] * len(files)):
        name, key = wish, wish.stem.casefold()
        given[key] += 1
        if given[key] > 1 or (has_frames and key in like_frames):
            name = _numbered(wish.file, stem, max(given[key], 2), reserved)
        names.append(name)
    return names


def _numbered(file: str, stem: str, number: int, reserved: set[str]) -> OutputName:
    """The first of a-2.jpg, a-3.jpg, ... from `number` on that is not reserved. It then is."""
    while True:
        name = OutputName(f"{stem}-{number}{file.removeprefix(stem)}", f"{stem}-{number}")
        if reserved.isdisjoint(keys := [part.casefold() for part in name]):
            reserved.update(keys)
            return name
        number += 1


def distinct_stems(paths: Iterable[str]) -> list[str]:
    """A short name for each file, with no folder, unlike that of any other."""
    stems = [Path(path).stem for path in paths]
    reserved, seen = {stem.casefold() for stem in stems}, set()
    names = []
    for stem in stems:
        names.append(_numbered(stem, stem, 2, reserved).stem if stem.casefold() in seen else stem)
        seen.add(stem.casefold())
    return names
