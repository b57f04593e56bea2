"""Recognizing the labels that `detect.py --save-labels` wrote and that nobody has changed since."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from asymyolo.utils.io.output_folder import LEDGER, OutputFolder

DATASET_PREFIX = "dataset-"  # of the directory of each format
MARKER = ".model-labelled"  # identifies such a directory after it has been renamed


def is_model_labelled_directory(directory: Path) -> bool:
    """Release 0.2 wrote no marker."""
    is_in_run = directory.name.startswith(DATASET_PREFIX) and (directory.parent / LEDGER).exists()
    return is_in_run or (directory / MARKER).exists()


def find_uncorrected(label_files: Iterable[str]) -> set[str]:
    @cache
    def open_manifest(directory: Path) -> OutputFolder | None:
        if is_model_labelled_directory(directory):
            return OutputFolder(directory if (directory / LEDGER).exists() else directory.parent)
        return open_manifest(directory.parent) if directory != directory.parent else None

    def is_uncorrected(path: Path) -> bool:
        manifest = open_manifest(path.parent)
        return manifest is not None and manifest.is_ours(path.relative_to(manifest.path).as_posix())

    return {path for path in set(label_files) if is_uncorrected(Path(path))}
