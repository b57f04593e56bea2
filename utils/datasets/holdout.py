"""Making a validation split for a dataset that has none.

Groups of related images are ordered by a hash of their bytes, and held out in that order until a fifth of the images
is. Before that, each class keeps one group for training and, if it has another, gives one to validation. Images that
the starting weights were trained on are never held out.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asymyolo.utils.datasets.fingerprints import (
    compute_file_digests,
    compute_fingerprints,
    format_relative_path,
    mark_generic,
)
from asymyolo.utils.datasets.grouping import find_videos, get_block_length, group_images, merge_frame_blocks
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.training_history import SplitAssignment, TrainingHistory
from asymyolo.utils.io import cache

MIN_FRACTION, TARGET_FRACTION, MAX_FRACTION = 0.15, 0.2, 0.25  # of the images, held out
MAX_MARGIN_FRAMES = 5


class Holdout(NamedTuple):
    in_val: np.ndarray  # for each image
    in_margin: np.ndarray  # frames next to a held-out one, which are used for neither side
    assignments: list[SplitAssignment]  # of these images, and of an earlier run's that are absent and may return
    fingerprints: np.ndarray  # of the images that are not held out
    deviation: str  # why the held-out fraction is outside its bounds, if it is


def select_groups(
    sizes: np.ndarray, classes: Sequence[set[int]], order: Sequence[int], in_val: np.ndarray, is_free: np.ndarray
) -> np.ndarray:
    """Return which groups are held out: those `in_val` already, and some that are `is_free`, by their `order`."""
    in_val, is_free = in_val.copy(), is_free.copy()
    target_size, max_size = (fraction * sizes.sum() for fraction in (TARGET_FRACTION, MAX_FRACTION))
    held_size = sizes[in_val].sum()
    groups_by_class = defaultdict(list)
    for group in order:
        for label in classes[group]:
            groups_by_class[label].append(group)
    rarest_first = [np.array(groups) for groups in sorted(groups_by_class.values(), key=len)]
    labeled_groups = [group for group in order if classes[group]]
    fallback = next((group for group in labeled_groups if is_free[group]), None)

    for groups in rarest_first:
        candidates = groups[~in_val[groups]]
        if len(candidates) and is_free[candidates].all():
            is_free[candidates[-1]] = False
    for groups in rarest_first:
        candidates = groups[is_free[groups] & (held_size + sizes[groups] <= max_size)]
        if len(candidates) and not in_val[groups].any():
            in_val[candidates[0]] = True
            held_size += sizes[candidates[0]]
    for group in order:
        is_closer = held_size + sizes[group] / 2 < target_size
        if is_free[group] and not in_val[group] and is_closer and held_size + sizes[group] <= max_size:
            in_val[group] = True
            held_size += sizes[group]

    if not in_val[labeled_groups].any():  # the bounds cannot be met, and any labeled validation image beats none
        if fallback is None or len(labeled_groups) < 2:
            return np.zeros_like(in_val)
        spare_groups = [group for group in labeled_groups if is_free[group]] or [fallback]
        in_val[min(spare_groups, key=sizes.__getitem__)] = True
    return in_val


def _spread_over_groups(flags: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return (np.bincount(groups, flags) > 0)[groups]


def find_seen_images(split: Split, home: Path, history: TrainingHistory) -> np.ndarray:
    """Return which images the weights were trained on, or share a group with one that they were trained on."""
    fingerprints = compute_fingerprints(split, home)
    is_trained = history.find_trained(split, fingerprints, home)
    if not is_trained.any():
        return is_trained
    return _spread_over_groups(is_trained, group_images(split, mark_generic(fingerprints)))


def _find_margins(in_val: np.ndarray, videos: Sequence[np.ndarray]) -> np.ndarray:
    in_margin = np.zeros_like(in_val)
    frame_count = min(max(get_block_length(len(in_val)) // 8, 1), MAX_MARGIN_FRAMES)
    for video in videos:
        for distance in range(1, frame_count + 1):
            in_margin[video[distance:]] |= in_val[video[:-distance]]
            in_margin[video[:-distance]] |= in_val[video[distance:]]
    return in_margin & ~in_val


def _explain_deviation(in_val: np.ndarray, groups: np.ndarray, is_seen: np.ndarray, is_excluded: np.ndarray) -> str:
    if MIN_FRACTION <= in_val.mean() <= MAX_FRACTION:
        return ""
    if in_val.mean() < MIN_FRACTION and (is_seen | is_excluded).any():
        return (
            f"the weights were trained on {is_seen.sum():,} of the images or on related ones, and "
            f"{is_excluded.sum():,} have uncorrected model labels"
        )
    sizes = np.bincount(groups)
    return (
        f"the images form {len(sizes):,} groups of copies, tiles or frames, the largest of {sizes.max():,}; groups "
        "stay together, every class is trained on, and an earlier run's split is kept"
    )


def hold_out(split: Split, home: Path, history: TrainingHistory, is_excluded: np.ndarray) -> Holdout:
    """Divide `split`, which lists each image once. Images that are `is_excluded` are never held out."""
    fingerprints = mark_generic(compute_fingerprints(split, home))
    digests = compute_file_digests(split)
    groups = group_images(split, fingerprints)
    is_seen = _spread_over_groups(history.find_trained(split, fingerprints, home), groups)
    must_train = is_seen | _spread_over_groups(is_excluded, groups)
    was_held_out = _spread_over_groups(history.find_held_out(split), groups) & ~must_train
    is_free = ~must_train & ~was_held_out
    videos = find_videos(split.paths, fingerprints)
    groups = merge_frame_blocks(groups, videos, is_free)

    group_count = groups.max() + 1
    min_digests = ["g"] * group_count
    for group, digest in zip(groups.tolist(), digests):
        min_digests[group] = min(min_digests[group], digest)
    # Hashed again, since the minimum of many digests tends to be small.
    order = sorted(range(group_count), key=lambda group: cache.digest(min_digests[group]))
    classes: list[set[int]] = [set() for _ in range(group_count)]
    counted = ~split.labels.crowd
    for group, label in zip(groups[split.owners[counted]].tolist(), split.labels.classes[counted].tolist()):
        classes[group].add(label)
    group_flags = (np.bincount(groups, flags) > 0 for flags in (was_held_out, is_free))
    in_val = select_groups(np.bincount(groups), classes, order, *group_flags)[groups]

    names = [format_relative_path(path, home) for path in split.paths]
    sides = np.where(in_val, "val", "train").tolist()
    present = {*names, *digests}
    absent = [row for row in history.assignments if present.isdisjoint((row.image, row.sha256))]
    assignments = [*map(SplitAssignment, names, sides, digests), *absent]
    deviation = _explain_deviation(in_val, groups, is_seen, is_excluded)
    return Holdout(in_val, _find_margins(in_val, videos), assignments, fingerprints[~in_val], deviation)
