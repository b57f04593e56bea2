"""The hyperparameters and batch size of a run that names none. They follow from its length and its starting point."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from asymyolo.flags import TrainOptions
from asymyolo.models.head import RecipeDefaults
from asymyolo.utils.hyps import HYPS, Hyp, load_hyp
from asymyolo.utils.io.yaml_io import read_yaml

LONG_RUN = 2_000_000  # images seen; from here on YOLOv5's recipe has the steps that it was made for
SHORT_RUN = 50_000  # below this, the first layers can stay as they are
SMALL_STEPS = 40_000  # below this, more and smaller steps win
MILD_EPOCHS, STRONG_EPOCHS = 30, 100  # between these, augmentation grows to YOLOv5's
FEW_IMAGES, MANY_IMAGES = 1000, 5000  # between these, hyp.finetune-long.yaml gives way
DOUBLING_STEPS = (350, 700)  # between these, the learning rate below the head rises by the head's max_lr_gain
# The weight average spans e^(step / ema_steps) steps, so with too short a ramp it soon stops following the run.
RAMPS_IN_A_RUN = 5  # at most; the average then ends as one of the last 150 steps
GPU_BATCH = 16  # a GPU's host launches as many operations for any batch. The rate rises with its root
GPU_RUN = 5000  # images seen; a shorter run needs the steps of the smaller batch, and is over in seconds anyway
USUAL_OBJECTS = 7.3  # in an image of COCO
AMPLE_IMAGES = 50  # for each class; with fewer, weights that know the classes have more to forget than to learn


class Recipe(NamedTuple):
    name: str
    hyp: Hyp
    batch_size: int  # if the user gave none


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _towards(hyp: Hyp, others: Mapping[str, float], share: float) -> Hyp:
    moved = {key: _rounded((1 - share) * getattr(hyp, key) + share * other) for key, other in others.items()}
    return hyp.updated(moved) if share else hyp


def _fine_tuning(epochs: int, images: int, objects: int, steps: float, known_classes: int, head: RecipeDefaults) -> Hyp:
    hyp = load_hyp(HYPS / "hyp.finetune.yaml").updated(head.fine_tuning)
    strong = load_hyp()
    length = float(np.interp(epochs, (MILD_EPOCHS, STRONG_EPOCHS), (0, 1)))
    hyp = _towards(hyp, {key: getattr(strong, key) for key in ("scale", "hsv_s", "hsv_v")}, length)
    lr_gain = float(np.interp(steps, DOUBLING_STEPS, (1, head.max_lr_gain)))
    hyp = replace(hyp, lr0=hyp.lr0 * lr_gain, head_lr=hyp.head_lr / lr_gain, fresh_lr=hyp.fresh_lr / lr_gain)
    if head.long_fine_tuning:
        length *= float(np.interp(images, (FEW_IMAGES, MANY_IMAGES), (1, 0)))
        # The box loss is a mean over objects, but the objectness loss grows with their number, and would drown it.
        crowding = float(np.clip(objects / images / USUAL_OBJECTS, 1, 4))
        hyp = _towards(hyp, {**read_yaml(HYPS / head.long_fine_tuning), "obj": hyp.obj / crowding}, length)
    care = float(np.clip(images / known_classes / AMPLE_IMAGES, 0.1, 1)) if known_classes else 1
    return replace(
        hyp,
        frozen_layers=hyp.frozen_layers if epochs * images < SHORT_RUN and length < 0.5 else 0,
        lr0=_rounded(hyp.lr0 * care),
        head_lr=_rounded(max(hyp.head_lr * care, 1)),
        fresh_lr=_rounded(hyp.fresh_lr / care),
    )


def choose_recipe(
    options: TrainOptions,
    images: int,
    names: Sequence[str],
    pretrained_names: Iterable[str] | None,
    head: RecipeDefaults,
    on_gpu: bool = False,
    objects: int = 0,
) -> Recipe:
    seen = options.epochs * images
    if options.hyp or options.optimizer or seen >= LONG_RUN:
        name, hyp, batch_size = options.hyp or "hyp.scratch-low.yaml", load_hyp(options.hyp), 16
    else:
        batch_size = 8 if seen < SMALL_STEPS else 16
        steps = seen / (max(options.batch_size or 0, 0) or batch_size)
        if pretrained_names is None:
            name, hyp = "hyp.scratch-short.yaml", load_hyp(HYPS / "hyp.scratch-short.yaml")
        else:
            known = len(names) if list(pretrained_names) == list(names) else 0
            name, hyp = "hyp.finetune.yaml", _fine_tuning(options.epochs, images, objects, steps, known, head)
        hyp = replace(hyp, ema_steps=max(hyp.ema_steps, round(steps / RAMPS_IN_A_RUN)))
        if on_gpu and seen >= GPU_RUN and not options.batch_size:
            gain, batch_size = GPU_BATCH / batch_size, GPU_BATCH
            hyp = replace(hyp, lr0=_rounded(hyp.lr0 * gain**0.5), ema_steps=round(hyp.ema_steps / gain))
        hyp = replace(hyp, cls=max(hyp.cls, round(head.min_class_gain * 80 / len(names), 4)))
    if options.optimizer:
        hyp = replace(hyp, optimizer=options.optimizer)
    if options.label_smoothing is not None:
        hyp = replace(hyp, label_smoothing=options.label_smoothing)
    if options.freeze is not None:
        hyp = replace(hyp, frozen_layers=0)
    return Recipe(name, hyp, batch_size)
