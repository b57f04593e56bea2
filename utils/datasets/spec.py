"""What `--data` names: a data YAML, or a folder or archive. It has the classes, and each split's sources."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from asymyolo.utils import limits
from asymyolo.utils.datasets.discovery import Found, discover
from asymyolo.utils.datasets.folder_files import FolderFiles
from asymyolo.utils.datasets.holdout import Holdout
from asymyolo.utils.datasets.image_lookup import walk
from asymyolo.utils.datasets.label_formats import (
    ANNOTATION_SUFFIXES,
    FILE_FORMATS,
    clear_format_cache,
    detect_annotation_format,
)
from asymyolo.utils.datasets.listing import Source
from asymyolo.utils.datasets.training_history import TrainingHistory
from asymyolo.utils.errors import UserError, log, nearest
from asymyolo.utils.io.files import find_data, root
from asymyolo.utils.io.images import PICTURES
from asymyolo.utils.io.output_folder import LEDGER
from asymyolo.utils.io.yaml_io import read_yaml
from asymyolo.utils.secrets import is_url, note_secrets

SPLITS = ("train", "val", "test")
ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")
LABEL_FILES = (*ANNOTATION_SUFFIXES, ".data")  # that may be named in place of their folder
_SPELLINGS = {"Train": "train", "Test": "test", **dict.fromkeys(("valid", "validation", "Validation"), "val")}
_NULLS = ("", "~", "null", "Null", "NULL", None)


class MissingPath(UserError):
    """A path in the data YAML leads nowhere."""


def _names(content: dict[str, Any], path: Path) -> list[str] | None:
    given, count = content.get("names"), content.get("nc")
    if count is not None and not str(count).isdigit():
        raise UserError(f"{path}: nc is '{count}', but must be a whole number")
    limits.require_within(int(count or 0), limits.CLASSES, f"{path}: classes")
    if given is None:
        return [str(index) for index in range(int(count))] if count else None
    if isinstance(given, dict):
        if set(given) != {str(index) for index in range(len(given))}:
            raise UserError(f"{path}: the keys of names must run from 0 to {len(given) - 1}, not {', '.join(given)}")
        given = [given[str(index)] for index in range(len(given))]
    if not given or not isinstance(given, list) or not all(isinstance(name, str) for name in given):
        raise UserError(f"{path}: names must be a list such as [cat, dog], or a map from class numbers to names")
    if count is not None and int(count) != len(given):
        raise UserError(f"{path}: nc is {count}, but there are {len(given)} names; correct or remove nc")
    limits.require_within(len(given), limits.CLASSES, f"{path}: classes")
    return given


def _keypoint_values(content: dict[str, Any], path: Path) -> int:
    """How many values follow the box in each row of a pose dataset."""
    shape = content.get("kpt_shape", ["0", "0"])
    if not (isinstance(shape, list) and len(shape) == 2 and all(str(count).isdecimal() for count in shape)):
        raise UserError(f"{path}: kpt_shape is {shape}, but must be [keypoints, values of each]")
    return int(shape[0]) * int(shape[1])


def _unpacked(archive: Path) -> Path:
    """Unpack a dataset once, into datasets/ under the working folder."""
    from asymyolo.utils.io.cache import file_digest
    from asymyolo.utils.io.downloads import unpack

    folder = Path("datasets", f"{archive.name.partition('.')[0]}-{file_digest(archive)[:8]}")
    if not folder.exists():
        unpack(archive, folder)
    return folder


def _is_data_yaml(path: Path) -> bool:
    """A file that is named as one is taken for one even if it is broken, so that its error is shown."""
    if path.name.startswith(".") or not path.is_file():
        return False
    if path.stem in ("data", "dataset"):
        return True
    with contextlib.suppress(UserError):
        keys = read_yaml(path, as_text=True).keys()
        # An export's metadata has names too, and the options of an ultralytics run have val.
        return bool(keys & {"train", "val", "names"}) and not keys & {"stride", "save_dir"}
    return False


def _yamls_below(folder: Path, marker: str | None) -> list[Path]:
    return sorted(filter(_is_data_yaml, map(Path, walk(folder, (".yaml", ".yml"), marker))))


def _yaml_in(folder: Path) -> Path | None:
    """The data YAML at a folder's top, or else anywhere below it.

    Folders that asymyolo wrote are passed over, unless there is nothing else, as in a zip of the demo's.
    """
    found = sorted(filter(_is_data_yaml, folder.glob("*.y*ml")))
    found = found or _yamls_below(folder, LEDGER)
    if not found and not any(walk(folder, PICTURES, LEDGER)):
        found = _yamls_below(folder, None)
    if len(found) > 1:
        raise UserError(f"{folder} has several data YAMLs; give one of them as --data: {', '.join(map(str, found))}")
    if found and found[0].parent != folder:
        files, own = FolderFiles(folder), os.path.join(found[0].parent, "")
        others = [path for path in files.labels + files.catalogues if not path.startswith(own)]
        if others and any(image.startswith(own) for image in files.images):
            raise UserError(
                f"{found[0]} describes only a part of {folder}, which also has labels such as {others[0]}; give that "
                "YAML as --data, or write one at the top that lists every part"
            )
    return found[0] if found else None


def _local(text: str) -> Path:
    note_secrets(text)
    return Path(text.replace("\\", "/")).expanduser()


class DataSpec:
    def __init__(self, data: str | Path, read_history: Callable[[], TrainingHistory] = TrainingHistory) -> None:
        clear_format_cache()
        path = find_data(data)
        path = _unpacked(path) if path.is_file() and path.name.lower().endswith(ARCHIVES) else path
        path = Path(os.path.abspath(path))
        self.path = (path.is_dir() and _yaml_in(path)) or path
        self.home = self.path if self.path.is_dir() else self.path.parent
        self._read_history = read_history
        self.holdout: Holdout | None = None  # once a validation split has been made

        is_yaml = self.path.is_file() and self.path.suffix.lower() not in LABEL_FILES
        content = read_yaml(self.path, as_text=True) if is_yaml or self._is_json_yaml() else {}
        self.content = {key: value for key, value in content.items() if value not in _NULLS}
        for spelling, split in _SPELLINGS.items():
            if spelling in self.content:
                self.content.setdefault(split, self.content[spelling])
        if not self.content and self.path.is_file() and self.home.name.lower() == "annotations":
            self.home = self.home.parent  # the images are beside that folder
        given = _local(str(self.content.get("path", "")))
        self.roots = list(dict.fromkeys(Path(os.path.normpath(base / given)) for base in (self.home, root())))
        if self.path != path:
            log.info(f"The dataset is described by {self.path}")
        if self.path != path or "roboflow" in self.content:
            self._forget_stale_paths()
        self.names = _names(self.content, self.path) or (self.found.names if self.found else None)
        self.numbered = self.names is not None  # whether the classes' order is the user's, and not only ours
        self.keypoint_values = _keypoint_values(self.content, self.path)

    @cached_property
    def history(self) -> TrainingHistory:
        """Of the weights in use; no image in it is held out or scored. It is read late, as that may download them."""
        return self._read_history()

    def _forget_stale_paths(self) -> None:
        """A YAML that came with a dataset may have another machine's paths, or name a split that was not exported."""
        if "download" in self.content or self.found:
            return
        try:
            for split in {"train", "val"} & set(self.splits):
                self.sources(split, fetch=False)
        except MissingPath as error:
            if not any(walk(self.home, PICTURES)):
                return
            log.info(f"{error}. Its names are used, and the images beside it")
            self.content = {key: value for key, value in self.content.items() if key not in (*SPLITS, "path")}
            self.path, self.roots = self.home, [self.home]  # which is what a run must record, to find it again
            del self.found

    def _is_json_yaml(self) -> bool:
        """JSON is YAML too."""
        return (
            self.path.suffix.lower() == ".json" and self.path.is_file() and not detect_annotation_format(str(self.path))
        )

    @cached_property
    def found(self) -> Found | None:
        """What the folder holds, if no YAML says where the splits are."""
        if self.content.keys() & set(SPLITS):
            return None
        if self.path.is_dir() or self.content:
            return discover(self.home)
        if self.path.suffix.lower() not in LABEL_FILES:
            raise UserError(f"{self.path} names no split; add a line such as: train: images")
        return discover(self.home, self.path)

    @property
    def title(self) -> str:
        """A name for it that gives away no more of its path than needed."""
        return self.path.name if self.path.is_dir() else f"{self.path.parent.name}/{self.path.name}"

    @property
    def splits(self) -> list[str]:
        """Those that the dataset itself has."""
        return [name for name in SPLITS if name in (self.found.splits if self.found else self.content)]

    def _find(self, text: Any, split: str) -> Path:
        if not isinstance(text, str):
            raise UserError(f"{self.path}: {split} must name a folder or a file, not {text}")
        given = _local(text)
        # Roboflow writes ../train/images for a folder that is beside the YAML. That reading goes first, so that
        # another export unpacked one level up is never taken for this one.
        forms = [Path(*given.parts[1:]), given] if given.parts[:1] == ("..",) else [given]
        if "roboflow" not in self.content and not (len(given.parts) == 3 and given.name == "images"):
            forms.reverse()
        tried = list(dict.fromkeys(Path(os.path.normpath(base / form)) for base in self.roots for form in forms))
        for candidate in tried:
            if os.path.exists(candidate):
                return candidate
        raise MissingPath(f"{self.path}: {split} '{text}' not found; tried {', '.join(map(str, tried))}")

    def _source(self, entry: Any, split: str) -> Source:
        if not isinstance(entry, dict):
            path = self._find(entry, split)
            return Source(None, path) if path.suffix.lower() in ANNOTATION_SUFFIXES else Source(path)
        keys = ("images", "labels", "ids", "format")
        for key in entry:
            if key not in keys:
                raise UserError(f"{self.path}: unknown key '{key}' in {split}; {nearest(key, keys)}")
        if "images" not in entry and "labels" not in entry:
            raise UserError(f"{self.path}: {split} needs images or labels")
        suffixes = tuple(row.suffix for row in FILE_FORMATS if str(entry.get("format", row.name)).lower() == row.name)
        if not suffixes:
            known = ", ".join(row.name for row in FILE_FORMATS)
            raise UserError(f"{self.path}: the format of {split} is '{entry['format']}', but must be one of {known}")
        suffixes = tuple(dict.fromkeys(suffixes))
        images, labels, ids = (self._find(entry[key], split) if key in entry else None for key in keys[:3])
        return Source(images, labels, ids, suffixes)

    def sources(self, split: str, fetch: bool = True) -> list[Source]:
        """A split's entries. With `fetch`, missing data is downloaded if the YAML says where from."""
        if split not in self.splits:
            raise MissingPath(f"{self.path} has no '{split}' split")
        if self.found:
            return self.found.splits[split]
        entries = self.content[split] if isinstance(self.content[split], list) else [self.content[split]]
        try:
            return [self._source(entry, split) for entry in entries]
        except MissingPath as error:
            if not fetch or split == "test" or "download" not in self.content:
                raise
            self._download(list(self._archives(error)))
        return self.sources(split, fetch=False)

    def present_sources(self) -> dict[str, list[Source]]:
        """The entries of the first split, which must exist, and of any other that does."""
        present = {self.splits[0]: self.sources(self.splits[0])}
        for split in self.splits[1:]:
            with contextlib.suppress(MissingPath):
                present[split] = self.sources(split, fetch=False)
        return present

    def _archives(self, cause: MissingPath) -> Iterator[tuple[str, Path]]:
        entries = self.content["download"]
        for entry in entries if isinstance(entries, list) else [entries]:
            url, into = (entry.get("url", ""), entry.get("into", "")) if isinstance(entry, dict) else (entry, "")
            if not is_url(url) or len(url.split()) > 1:
                raise MissingPath(f"{cause}. Its download entry is a script, and scripts are never run")
            folder = _local(str(into))
            if folder.anchor or ".." in folder.parts:
                raise UserError(f"{self.path}: download's 'into' must be a folder inside the dataset, not {into}")
            yield url.strip(), folder

    def _download(self, archives: list[tuple[str, Path]]) -> None:
        """Fetch everything before any of it appears, so that a broken download never passes for a dataset."""
        from asymyolo.utils.io.cache import digest
        from asymyolo.utils.io.downloads import download, move_new, unpack

        target = self.roots[-1] if "path" in self.content else self.roots[0]
        kept = target.with_name(f".{target.name}.downloading")  # what has arrived waits here for the next attempt
        files = [kept / f"archive-{digest(url)[:8]}" for url, _ in archives]
        for (url, _), file in zip(archives, files):
            if not file.exists():
                download(url, file, limits.ARCHIVE_BYTES)
        with tempfile.TemporaryDirectory(dir=kept) as scratch:
            staged = Path(scratch, target.name)
            for (_, into), file in zip(archives, files):
                try:
                    unpack(file, staged / into)
                except UserError:
                    file.unlink()
                    raise
            move_new(staged, target)
        shutil.rmtree(kept)
