"""Image fingerprints, which identify an image after it has been renamed, resized or re-encoded.

A checkpoint stores those of its training images, so the layout of FINGERPRINT and `_fingerprint_image` are part of the
checkpoint format.
"""

import base64
import contextlib
import hashlib
import os
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from asymyolo.utils.datasets.records import Split
from asymyolo.utils.io import cache
from asymyolo.utils.io.images import ImageError, read_image
from asymyolo.utils.parallel import cores, ordered_map

THUMBNAIL_SIDE = 6
FINGERPRINT = np.dtype(
    [
        ("digest", "<u8"),  # the first bytes of the file's SHA-256
        ("name", "<u4"),  # a hash of the path within the dataset, without the suffix
        ("thumbnail", "u1", THUMBNAIL_SIDE**2),  # grey
        ("labels", "<f4", 5),  # the sums of the boxes' normalized corners, and their number
        ("is_generic", "?"),  # so many images look the same, as in a static scene, that appearance identifies none
    ]
)
MAX_GREY_DIFFERENCE = 4.0  # between the thumbnails of two copies, in any cell
MAX_LABEL_DIFFERENCE = 0.004  # between their label sums
NEIGHBOR_COUNT = 4  # links per image; further copies are connected through them
GENERIC_FRACTION, MIN_GENERIC_COUNT = 0.1, 30  # of a split's images; more that look the same are not copies


def format_relative_path(path: str, home: Path) -> str:
    on_one_drive = Path(path).anchor == home.anchor
    return Path(os.path.relpath(path, home) if on_one_drive else path).as_posix()


def _fingerprint_image(path: str) -> tuple[str, str]:
    """Return the file's SHA-256 and its thumbnail, both in hexadecimal."""
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()  # an unreadable image is reported where it is used
    with contextlib.suppress(ImageError, OSError):
        digest = cache.file_digest(path)
        grey = cv2.cvtColor(read_image(path, at_least=96), cv2.COLOR_BGR2GRAY)  # JPEG preserves color less well
        return digest, cv2.resize(grey, (THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA).tobytes().hex()
    return digest, hashlib.shake_128(digest.encode()).hexdigest(THUMBNAIL_SIDE**2)


def _read_images(split: Split) -> list[tuple[str, str]]:
    def read() -> list[tuple[str, str]]:
        results = ordered_map(_fingerprint_image, split.paths, cores())
        return list(tqdm(results, "Finding copies", len(split), leave=False, delay=1, disable=None))

    return cache.remembered([*split.paths, __file__], read)


def compute_file_digests(split: Split) -> list[str]:
    """Return the SHA-256 of each image file."""
    return [digest for digest, _ in _read_images(split)]


def _scale_features(fingerprints: np.ndarray) -> np.ndarray:
    """Return points whose coordinates differ by less than 1 between copies."""
    return np.hstack([fingerprints["thumbnail"] / MAX_GREY_DIFFERENCE, fingerprints["labels"] / MAX_LABEL_DIFFERENCE])


def link_equal_keys(keys: np.ndarray) -> np.ndarray:
    """Return (n, 2) pairs that link each index to the first one with its key."""
    _, first_indices, key_indices = np.unique(keys, return_index=True, return_inverse=True)
    return np.column_stack([np.arange(len(keys)), first_indices[key_indices]])


def label_components(count: int, *pair_lists: np.ndarray) -> np.ndarray:
    """Return the connected component of each of `count` nodes."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    pairs = np.concatenate(pair_lists)
    return connected_components(coo_array((np.ones(len(pairs)), pairs.T), (count, count)), directed=False)[1]


def _link_similar(fingerprints: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree

    # Equal points are linked directly: a tree cannot separate them, and its search would be quadratic.
    features = np.ascontiguousarray(_scale_features(fingerprints))
    equal_pairs = link_equal_keys(features.view(f"V{features.itemsize * features.shape[1]}").ravel())
    distinct = np.unique(equal_pairs[:, 1])
    tree = KDTree(features[distinct])
    neighbors = tree.query(tree.data, NEIGHBOR_COUNT, p=np.inf, distance_upper_bound=1)[1]
    indices, ranks = np.nonzero(neighbors < len(distinct))
    return np.concatenate([equal_pairs, distinct[np.column_stack([indices, neighbors[indices, ranks]])]])


def compute_fingerprints(split: Split, home: Path) -> np.ndarray:
    """Return a FINGERPRINT for each image. `home` is the dataset's directory. `mark_generic` completes them."""
    digests, thumbnails = zip(*_read_images(split))
    fingerprints = np.zeros(len(split), FINGERPRINT)
    fingerprints["digest"] = [int(digest[:16], 16) for digest in digests]
    fingerprints["thumbnail"] = np.frombuffer(bytes.fromhex("".join(thumbnails)), np.uint8).reshape(len(split), -1)
    names = (os.path.splitext(format_relative_path(path, home))[0] for path in split.paths)
    fingerprints["name"] = [int(cache.digest(name)[:8], 16) for name in names]
    for column, values in enumerate([*split.labels.boxes.T, None]):
        fingerprints["labels"][:, column] = np.bincount(split.owners, values, len(split))
    return fingerprints


def mark_generic(fingerprints: np.ndarray) -> np.ndarray:
    """Set `is_generic` in the `fingerprints` of one split, and return them."""
    components = label_components(len(fingerprints), _link_similar(fingerprints))
    max_copy_count = max(GENERIC_FRACTION * len(fingerprints), MIN_GENERIC_COUNT)
    fingerprints["is_generic"] = np.bincount(components)[components] > max_copy_count
    return fingerprints


def link_copies(fingerprints: np.ndarray) -> np.ndarray:
    """Return pairs of images that have the same bytes, or the same appearance and labels."""
    similar_pairs = _link_similar(fingerprints)
    is_specific = ~fingerprints["is_generic"][similar_pairs[:, 0]]
    return np.concatenate([link_equal_keys(fingerprints["digest"]), similar_pairs[is_specific]])


def _match_within_windows(points: np.ndarray, known_points: np.ndarray) -> np.ndarray:
    """Return which `points` differ by less than 1 in every coordinate from one of `known_points`.

    It avoids SciPy, which validation would otherwise have to import and the install without torch lacks.
    """
    if not len(known_points):
        return np.zeros(len(points), bool)
    axis = known_points.std(0).argmax()
    known_points = known_points[known_points[:, axis].argsort()]
    starts, ends = (known_points[:, axis].searchsorted(points[:, axis] + offset) for offset in (-1, 1))
    windows = (known_points[start:end] for start, end in zip(starts.tolist(), ends.tolist()))
    return np.array([(abs(window - point).max(1) < 1).any() for point, window in zip(points, windows)])


def match_fingerprints(fingerprints: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return which `fingerprints` are `known`: by their bytes, or by appearance with either the labels or the name."""
    by_labels = _match_within_windows(_scale_features(fingerprints), _scale_features(known[~known["is_generic"]]))
    named_points = (
        np.column_stack([rows["thumbnail"] / MAX_GREY_DIFFERENCE, 2.0 * rows["name"]]) for rows in (fingerprints, known)
    )
    return np.isin(fingerprints["digest"], known["digest"]) | by_labels | _match_within_windows(*named_points)


def encode_fingerprints(fingerprints: np.ndarray) -> str:
    return base64.b64encode(np.unique(fingerprints.view(f"V{FINGERPRINT.itemsize}")).tobytes()).decode()


def decode_fingerprints(text: str | None) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text or ""), FINGERPRINT)
