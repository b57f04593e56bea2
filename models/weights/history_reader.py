"""Reading what weights were trained on, without importing torch."""

import contextlib
import io
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from asymyolo.models.runtime.formats import format_of
from asymyolo.models.runtime.opening import open_runner
from asymyolo.models.weights.file_lookup import locate, split_in_run_folder
from asymyolo.utils import limits
from asymyolo.utils.datasets.fingerprints import decode_fingerprints
from asymyolo.utils.datasets.training_history import TrainingHistory, read_assignments

KEY = "training_images"  # in a checkpoint


class _Stub(dict[Any, Any]):
    """Replaces every class and function that a pickle names, so none of them runs."""

    def __init__(self, *_: object) -> None:
        pass


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Stub]:
        return _Stub

    def persistent_load(self, identifier: object) -> None:
        return None


def _read_encoded_fingerprints(path: Path) -> str | None:
    if format_of(path):
        return open_runner(path, "cpu").info.training_images
    # A file that is damaged, or is no checkpoint of ours, is reported when its model is loaded.
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        (entry,) = (entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl"))
        content = archive.read(entry) if entry.file_size <= limits.LIST_BYTES else b""
        if KEY.encode() in content:
            return _PlainDataUnpickler(io.BytesIO(content)).load()[KEY]
    return None


def read_training_history(all_weights: Iterable[str | Path]) -> TrainingHistory:
    """Return the union of the histories of checkpoints or exports. An empty name stands for no weights."""
    fingerprints = [decode_fingerprints(None)]
    assignments = []
    named_images: set[str] = set()
    for path in map(locate, filter(None, all_weights)):
        fingerprints.append(decode_fingerprints(_read_encoded_fingerprints(path)))
        if split_file := split_in_run_folder(path):
            rows = read_assignments(split_file)
            assignments += rows
            if not len(fingerprints[-1]):
                named_images |= {row.image for row in rows if row.split == "train"}
    return TrainingHistory(np.concatenate(fingerprints), assignments, frozenset(named_images))
