"""Finding the images that a label file names. An image that is missing is never replaced by another of its name."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

from asymyolo.utils.datasets.records import Problem
from asymyolo.utils.errors import UserError
from asymyolo.utils.io.images import IMAGE_SUFFIXES, PICTURES

SAY_WHERE = "in the data YAML, give the split as {images: FOLDER, labels: ...}"
Others = Callable[[], set[str]]  # gives the images that another split is known to have


def walk(folder: str | Path, suffixes: tuple[str, ...], marker: str | None = None) -> Iterator[str]:
    """Files below a folder, following links once. Hidden folders are left out, and those that hold a file `marker`."""
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX"))
            and os.path.realpath(os.path.join(parent, name)) not in visited
            and not (marker and os.path.exists(os.path.join(parent, name, marker)))
        ]
        yield from (parent + os.sep + name for name in files if name.lower().endswith(suffixes))


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


class _Match(NamedTuple):
    path: str
    base: str  # the folder from which the name, or as much of it as fits, leads to the path
    direct: bool  # the whole name leads there from a folder that was given


def _stems_in(folder: str) -> set[str]:
    try:
        return {os.path.splitext(name)[0].casefold() for name in os.listdir(folder or ".")}
    except (OSError, ValueError):
        return set()


def _direct(name: str, folders: Sequence[str], stems_in: Callable[[str], set[str]]) -> _Match | None:
    """An image may have been converted since it was labelled, so any suffix will do if its own is not there."""
    bare, own = os.path.splitext(name)
    places = [(folder, os.path.normpath(os.path.join(folder, bare))) for folder in folders]
    if own.lower() in PICTURES:
        for folder, path in places:
            if os.path.isfile(path + own):
                return _Match(path + own, folder, direct=True)
    likely = [place for place in places if os.path.basename(bare).casefold() in stems_in(os.path.dirname(place[1]))]
    for suffix, (folder, path) in product(IMAGE_SUFFIXES, likely):
        if os.path.isfile(path + suffix):
            return _Match(path + suffix, folder, direct=True)
    return None


class _Index:
    """The images below a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = os.path.normpath(folder)
        self._bases: dict[tuple[str, str], str | None] = {}

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in walk(self.folder, PICTURES):
            paths[stem(path)].append(path)
        return paths

    def _base(self, named: str, actual: str) -> str | None:
        """The folder from which a name's folders lead to a file's, as far as both go. None if they differ."""
        if (named, actual) not in self._bases:
            given, own = Path(named).parts, Path(actual).relative_to(self.folder).parts
            shared = min(len(given), len(own))
            agree = not shared or given[-shared:] == own[-shared:]
            self._bases[named, actual] = str(Path(actual, "_").parents[shared]) if agree else None
        return self._bases[named, actual]

    def search(self, name: str) -> _Match | None:
        """The name may lack some of the file's folders, or start with another machine's, but not contradict them."""
        parent, file = os.path.split(name)
        bases = ((path, self._base(parent, os.path.dirname(path))) for path in self._by_stem.get(stem(file), []))
        matches = [_Match(path, base, direct=False) for path, base in bases if base]
        matches = [match for match in matches if os.path.basename(match.path) == file] or matches
        if len(matches) > 1:
            raise UserError(f"{name} could be {matches[0].path} or {matches[1].path}; {SAY_WHERE}")
        return matches[0] if matches else None


def _matches(names: Sequence[str], folders: Sequence[Path]) -> list[_Match | None]:
    """If most names lead straight to their images, the others' are missing, and nothing is searched for."""
    starts, stems_in = list(dict.fromkeys(map(os.path.normpath, folders))), cache(_stems_in)
    matches = [_direct(name, starts, stems_in) for name in names]
    if 2 * matches.count(None) <= len(names):
        return matches
    indexes = list(map(_Index, folders))
    return [
        match or next(filter(None, (index.search(name) for index in indexes)), None)
        for name, match in zip(names, matches)
    ]


def _of_another_split(searched: Sequence[_Match], taken: set[str]) -> set[str]:
    """Of the images that a search of the whole dataset gave, those that only share a name with the ones sought."""
    if all(match.path in taken for match in searched):
        return {match.path for match in searched}
    ((home, _),) = Counter(match.base for match in searched).most_common(1)

    def is_foreign(match: _Match) -> bool:
        own_folders = set(Path(match.base).parts) - set(Path(home).parts)
        return match.path in taken or any(re.match(r"(?i)train|val|test", folder) for folder in own_folders)

    return {match.path for match in searched if match.base != home and is_foreign(match)}


def find_images(names: Sequence[str], folders: Sequence[Path], others: Others | None) -> list[str | Problem]:
    """For each name its image, or why it has none. No image serves two names.

    `others` is None if the folders hold this split's images alone.
    """
    matches = _matches(names, folders)
    searched = [match for match in matches if match and not match.direct]
    foreign = _of_another_split(searched, others()) if searched and others else set()
    claims = Counter(match.path for match in matches if match)
    exact = [
        bool(match and match.direct and match.path.endswith(os.path.normpath(name)))
        for name, match in zip(names, matches)
    ]
    exact_claims = Counter(match.path for match, is_exact in zip(matches, exact) if match and is_exact)

    found: list[str | Problem] = []
    for name, match, is_exact in zip(names, matches, exact):
        if match is None:
            found.append(Problem("unreadable", name, f"no such image in {folders[0]}"))
        elif match.path in foreign:
            found.append(Problem("unreadable", name, f"{match.path} seems to be another split's; if not, {SAY_WHERE}"))
        elif claims[match.path] > 1 and not (is_exact and exact_claims[match.path] == 1):
            found.append(Problem("unreadable", name, f"{claims[match.path]} entries would share {match.path}"))
        else:
            found.append(match.path)
    return found
