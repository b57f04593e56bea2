"""Keeping training and evaluation images apart. Every image that is left out is recorded as a problem of a split."""

from dataclasses import replace

import numpy as np

from asymyolo.utils.datasets.fingerprints import (
    compute_fingerprints,
    encode_fingerprints,
    mark_generic,
    match_fingerprints,
)
from asymyolo.utils.datasets.holdout import find_seen_images, hold_out
from asymyolo.utils.datasets.model_labels import find_uncorrected
from asymyolo.utils.datasets.records import ERROR, Problem, Split
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.errors import log


def _leave_out(split: Split, is_left_out: np.ndarray, kind: str) -> Split:
    """`kind` is the key of the reason in NOTES."""
    if not is_left_out.any():
        return split
    problems = [Problem(kind, path) for path in dict.fromkeys(np.array(split.paths)[is_left_out].tolist())]
    left_out_paths = {problem.where for problem in problems}
    kept_problems = [problem for problem in split.problems if problem.where not in left_out_paths]
    return replace(split.select(np.flatnonzero(~is_left_out).tolist()), problems=kept_problems + problems)


def _find_model_labelled(split: Split) -> np.ndarray:
    uncorrected = find_uncorrected(split.label_files.values())
    return np.array([split.label_files.get(path) in uncorrected for path in split.paths])


def drop_empty_model_labels(split: Split) -> Split:
    """That a model found nothing in an image does not make the image background."""
    is_empty = _find_model_labelled(split) & (np.diff(split.starts) == 0)
    return split if is_empty.all() else _leave_out(split, is_empty, "undetected")


def divide_dataset(spec: DataSpec, whole: Split) -> dict[str, Split]:
    """Return train and val, for a dataset that has no val split."""
    unique = whole.without_repeats()
    is_model_labelled = _find_model_labelled(unique)
    model_labelled_problems = [Problem("model-labelled", path) for path in np.array(unique.paths)[is_model_labelled]]
    if is_model_labelled.all():
        log.warning("all labels are a model's uncorrected detections, so the scores measure agreement with that model")
        is_model_labelled[:] = False
        model_labelled_problems = []
    spec.holdout = holdout = hold_out(unique, spec.home, spec.history, is_model_labelled)
    whole = replace(whole, problems=whole.problems + model_labelled_problems)
    if not holdout.in_val.any():
        if not any(problem.kind == ERROR for problem in whole.problems):  # which would be the cause
            log.warning(f"no image can be held out, so the scores are of the training images: {holdout.deviation}")
        return {"train": whole, "val": replace(unique.select(range(len(unique))), problems=[])}
    log.info(f"There is no val split, so {holdout.in_val.sum():,} of the {len(unique):,} images are held out for one")
    if holdout.deviation:
        log.info(f"That is not 15 to 25%, because {holdout.deviation}")
    val = replace(unique.select(np.flatnonzero(holdout.in_val).tolist()), problems=[])
    val_paths = set(val.paths)
    margin_paths = set(np.array(unique.paths)[holdout.in_margin].tolist())
    train = whole.select([index for index, path in enumerate(whole.paths) if path not in val_paths])
    in_margin = np.array([path in margin_paths for path in train.paths])
    has_other_labels = np.diff(train.starts)[~in_margin].any()
    return {"train": _leave_out(train, in_margin & has_other_labels, "margin"), "val": val}


def select_unseen_images(spec: DataSpec, whole: Split) -> Split:
    """Return the images to score of a dataset that has no val split: all that the weights have not seen."""
    whole = whole.without_repeats()
    is_model_labelled = _find_model_labelled(whole)
    is_seen = find_seen_images(whole, spec.home, spec.history) if spec.history else np.zeros(len(whole), bool)
    is_scorable = ~is_seen & ~is_model_labelled
    if is_scorable.any():
        whole = _leave_out(whole, is_model_labelled, "unverified")
        is_seen = is_seen[~is_model_labelled]
    return _drop_seen(whole, is_seen, "val")


def _fingerprint_training_images(spec: DataSpec, train: Split) -> np.ndarray:
    return mark_generic(compute_fingerprints(train.without_repeats(), spec.home))


def drop_trained_images(spec: DataSpec, name: str, split: Split, train: Split | None) -> Split:
    """Return the dataset's own evaluation split `name`, without images that are in `train` or in `spec.history`."""
    if train is None and not spec.history:
        return split
    fingerprints = compute_fingerprints(split, spec.home)
    is_trained = spec.history.find_trained(split, fingerprints, spec.home)
    if train is not None:
        is_trained |= match_fingerprints(fingerprints, _fingerprint_training_images(spec, train))
    return _drop_seen(split, is_trained, name)


def _drop_seen(split: Split, is_seen: np.ndarray, name: str) -> Split:
    if is_seen.any() and not np.diff(split.starts)[~is_seen].any():
        log.warning(
            f"{is_seen.sum():,} of the {len(split):,} images of {name} are training images or copies of them, and no "
            "other has labels; they are scored, which inflates the metrics"
        )
        return split
    return _leave_out(split, is_seen, "trained")


def record_training_images(spec: DataSpec, train: Split) -> str:
    """Return the encoded fingerprints of `spec.history` and of `train`, for a checkpoint."""
    # A frame in the margin is not trained on, but it must not be scored either.
    current = spec.holdout.fingerprints if spec.holdout else _fingerprint_training_images(spec, train)
    return encode_fingerprints(np.concatenate([spec.history.fingerprints, current]))
