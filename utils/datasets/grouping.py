"""Which images must stay on one side of a split: copies, images that are named after one source, and video frames."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from asymyolo.utils.datasets.fingerprints import label_components, link_copies, link_equal_keys
from asymyolo.utils.datasets.records import Split

MAX_GROUP_FRACTION = 0.25  # of the images; a name that more of them share is the dataset's, and not one source's
MAX_FRAME_DIFFERENCE = 12  # mean grey levels between the thumbnails of consecutive frames
BLOCK_FRACTION, MAX_BLOCK_FRAMES = 0.1, 100  # the length of the blocks into which a long video is cut
_NUMBERED_SUFFIX = re.compile(r"([ _.(-]+[a-z]{0,5})?\d+\)?$", re.IGNORECASE)  # _3, -tile3, _x640, " (2)"
_ROBOFLOW_SUFFIX = re.compile(r"(_[a-z]{3,4})?\.rf\.\w+$", re.IGNORECASE)  # a copy of a.jpg is a_jpg.rf.<hash>


def _get_original_stem(path: str) -> str:
    return _ROBOFLOW_SUFFIX.sub("", os.path.splitext(path)[0])


def _list_name_prefixes(path: str) -> list[str]:
    """Return photo, photo_3 and photo_3_640 for photo_3_640.jpg, each with the directory."""
    directory, name = os.path.split(_get_original_stem(path))
    names = [name]
    while suffix := _NUMBERED_SUFFIX.search(names[-1]):
        names.append(names[-1][: suffix.start()])
    return [f"{directory}/{name}" for name in reversed(names)]


def _link_named_sources(paths: Sequence[str]) -> np.ndarray:
    prefix_lists = list(map(_list_name_prefixes, paths))
    counts = Counter(prefix for prefixes in prefix_lists for prefix in prefixes)
    max_count = MAX_GROUP_FRACTION * len(paths)
    keys = [
        next((prefix for prefix in prefixes if counts[prefix] <= max_count), prefixes[-1]) for prefixes in prefix_lists
    ]
    return link_equal_keys(np.array(keys))


def _count_confined_classes(split: Split, groups: np.ndarray) -> int:
    classes = np.unique(np.column_stack([split.labels.classes, groups[split.owners]]), axis=0)[:, 0]
    return int((np.bincount(classes) == 1).sum())


def group_images(split: Split, fingerprints: np.ndarray) -> np.ndarray:
    """Return each image's group: its copies, and the tiles or short clip whose names differ only in a final number."""
    originals = [
        os.path.basename(_get_original_stem(path)) if ".rf." in os.path.basename(path) else path for path in split.paths
    ]
    copy_pairs = (link_copies(fingerprints), link_equal_keys(np.array(originals)))
    copy_groups = label_components(len(split), *copy_pairs)
    groups = label_components(len(split), *copy_pairs, _link_named_sources(split.paths))
    newly_confined = _count_confined_classes(split, groups) - _count_confined_classes(split, copy_groups)
    names_are_classes = 2 * newly_confined > len(np.unique(split.labels.classes))  # cat_1.jpg, dog_1.jpg
    return copy_groups if names_are_classes else groups


def find_videos(paths: Sequence[str], fingerprints: np.ndarray) -> list[np.ndarray]:
    """Return the runs of images, as indices in frame order, that are numbered alike and each resemble the last.

    A series in which most do is one run, since fast motion or a change of exposure does not end a video.
    """
    matches = (re.fullmatch(r"(.*?)(\d{1,18})", _get_original_stem(path), re.DOTALL) for path in paths)
    frames = sorted((match[1], int(match[2]), index) for index, match in enumerate(matches) if match)
    if not frames:
        return []
    prefixes, _, indices = map(np.array, zip(*frames))
    videos = []
    for series in np.split(indices, np.flatnonzero(prefixes[1:] != prefixes[:-1]) + 1):
        is_cut = abs(np.diff(fingerprints["thumbnail"][series].astype(int), axis=0)).mean(1) > MAX_FRAME_DIFFERENCE
        videos += np.split(series, np.flatnonzero(is_cut) + 1) if 2 * is_cut.sum() >= len(is_cut) else [series]
    return [video for video in videos if len(video) > 1]


def get_block_length(image_count: int) -> int:
    return min(math.ceil(BLOCK_FRACTION * image_count), MAX_BLOCK_FRAMES)


def merge_frame_blocks(groups: np.ndarray, videos: Sequence[np.ndarray], is_free: np.ndarray) -> np.ndarray:
    """Return `groups` with the consecutive `is_free` frames of each video joined in blocks."""
    block_length = get_block_length(len(groups))
    pair_lists = [link_equal_keys(groups)]
    for video in videos:
        frames = video[is_free[video]]
        pair_lists.append(np.column_stack([frames, frames[np.arange(len(frames)) // block_length * block_length]]))
    return label_components(len(groups), *pair_lists)
