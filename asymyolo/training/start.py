"""The model and settings with which a new run starts."""

import contextlib
import copy
import functools
import os
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from asymyolo.flags import AUTO, TrainOptions
from asymyolo.models.config import Config, load_config
from asymyolo.models.summary import parameter_count
from asymyolo.models.weights.folded_norms import settle_folded_norms
from asymyolo.models.weights.model_loader import load_model
from asymyolo.models.weights.warm_start import WarmStart, config_for, warm_start
from asymyolo.models.yolo import Model, get_head_class
from asymyolo.training.input_size import choose_input, sample_count
from asymyolo.training.new_blocks import changes_nothing, prepare_new_blocks
from asymyolo.training.recipe import LONG_RUN, Recipe, choose_recipe
from asymyolo.utils import autoanchor
from asymyolo.utils.augmentations import letterbox
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.general import check_img_size, round_up
from asymyolo.utils.hyps import Hyp, load_hyp
from asymyolo.utils.io.images import ImageError, read_image
from asymyolo.utils.maps import flatten
from asymyolo.utils.torch_utils import (
    RESIDENT_TRAINING_FRACTION,
    RESIDENT_VALIDATION_FRACTION,
    get_memory_budget,
    images_to_tensor,
    mixed_precision,
)

GPU_SHARE = 0.8  # of its memory, for --batch-size -1
SAMPLE_PIXELS = 96 * 320**2
LEAST_STEPS = 3000  # which leaves a run this many, unless the recipe's own batch would not


@dataclass
class Plan:
    """What is settled when a run starts, and stays so when it resumes."""

    hyp: Hyp
    imgsz: int
    batch_size: int
    frozen: list[int]  # layers whose pretrained weights get no gradient
    fixed_statistics: list[int]  # layers whose batch norms also keep their statistics
    fresh: list[str]  # parameters that got no pretrained weights, in a model where others did
    data: str  # a digest of the training split
    images: int = 0  # in it
    tile: int | None = None
    faded: list[int] = field(default_factory=list)  # layers that are faded in
    pretrained_share: float = 0.0
    magnitudes: dict[str, float] = field(default_factory=dict)  # each parameter's root mean square, for relative_lr

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Plan":
        return cls(**{**data, "hyp": load_hyp().updated(data["hyp"])})


def _set_anchors(model: Model, pixels: np.ndarray) -> None:
    model.head.set_anchors(pixels)
    model.yaml["anchors"] = pixels.reshape(len(pixels), -1).astype(float).round(2).clip(0.01).tolist()


def _check_anchors(model: Model, sizes: np.ndarray, hyp: Hyp, required: bool) -> None:
    anchors, anchor_t = model.head.anchor_sizes(), hyp.anchor_t
    if anchors is None:
        return
    anchors = anchors.astype(np.float64)
    levels, per_level, _ = anchors.shape
    before = autoanchor.coverage(sizes, anchors, anchor_t)
    if before > autoanchor.GOOD_COVERAGE and not required:
        log.info(f"Anchors match {before:.1%} of the boxes, and are kept")
        return
    fitted = autoanchor.stretch_anchors(sizes, anchors, anchor_t) if hyp.stretch_anchors and not required else None
    if fitted is None:
        fitted = autoanchor.fit_anchors(sizes, levels, per_level, model.head.families, anchor_t)
    after = autoanchor.coverage(sizes, fitted, anchor_t)
    if after > before or required:
        _set_anchors(model, fitted)
        log.info(f"New anchors match {after:.1%} of the boxes, against {before:.1%}: {model.yaml['anchors']}")
    else:
        log.info(f"Anchors match {before:.1%} of the boxes; new ones did no better")


def _fitting_batch(model: Model, imgsz: int, device: torch.device) -> int:
    """The batch that fills GPU_SHARE of the GPU, from the memory that two small ones take."""
    trial, peaks = copy.deepcopy(model).to(device).train(), []
    for size in (2, 4):
        torch.cuda.reset_peak_memory_stats(device)
        with torch.autocast("cuda", mixed_precision(device)):
            grids = trial(torch.zeros(size, 3, imgsz, imgsz, device=device))
        flatten(grids).square().sum().backward()  # as the loss does, it copies every cell
        peaks.append(torch.cuda.max_memory_allocated(device))
    each = max((peaks[1] - peaks[0]) / 2, 1)
    image_bytes = get_memory_budget(device, RESIDENT_TRAINING_FRACTION + RESIDENT_VALIDATION_FRACTION)
    state_bytes = 12 * parameter_count(model)  # the optimizer and the EMA
    room = GPU_SHARE * (torch.cuda.mem_get_info(device)[0] - image_bytes) - state_bytes
    return int(np.clip(room // each, 1, 1024))


def _automatic_batch(options: TrainOptions, model: Model, images: int, usual: int, device: torch.device) -> int:
    if device.type != "cuda":
        return usual
    largest = round_up((model.imgsz or 0) * (1.5 if options.multi_scale else 1), model.layout.stride)
    fitting = int(os.environ.get("WORLD_SIZE", 1)) * _fitting_batch(model, largest, device)
    return min(fitting, max(usual, options.epochs * images // LEAST_STEPS))


def _frozen_layers(options: TrainOptions, model: Model) -> list[int]:
    asked = options.freeze or [0]
    layers = asked if len(asked) > 1 else list(range(min(asked[0], len(model.rows))))
    if layers and (max(layers) >= len(model.rows) or len(set(layers)) == len(model.rows)):
        raise UserError(f"--freeze: this model has layers 0 to {len(model.rows) - 1}, and one must be left to train")
    return layers


def _intact_layers(source: Model, model: Model, start: WarmStart, most: int) -> list[int]:
    """The layers that are the source's first `most`, for as long as they compute what they did there.

    Only those are fit to freeze: a pretrained layer behind a changed one gets inputs that it has never seen.
    """
    intact: list[int] = []
    wanted = [row for row in range(len(source.yaml["backbone"])) if not changes_nothing(source, row)][:most]
    for index in range(len(model.yaml["backbone"])):
        if not wanted:
            break
        if not changes_nothing(model, index):
            old = wanted.pop(0)
            # A module prints as its kind and its settings.
            if repr(source.model[old]) != repr(model.model[index]) or start.origins.get(index, old) != old:
                break
        intact.append(index)
    return intact


def frozen_by_recipe(options: TrainOptions, source: Model, split: Split) -> int:
    """How many of the source's layers a run with these options would keep as they are."""
    config, _, _, recipe = choices(options, source, split)
    if not recipe.hyp.frozen_layers:
        return 0
    model = Model(config, nc=len(split.names))
    intact = _intact_layers(source, model, warm_start(source, model), int(recipe.hyp.frozen_layers))
    return sum(not changes_nothing(model, index) for index in intact)


def _describe_rows(model: Model, start: WarmStart) -> str:
    def describe(index: int) -> str:
        names = [name for name, _ in model.model[index].named_parameters(f"model.{index}")]
        return f"{index} ({model.rows[index].name}{'' if set(names) <= set(start.fresh) else ', in part'})"

    return ", ".join(map(describe, start.fresh_rows()))


def _new_model(
    options: TrainOptions, config: Config, source: Model | None, split: Split, hyp: Hyp, size: int, tile: int | None
) -> Model:
    """The network to train, with its anchors fitted to the data, but with no weights yet."""
    try:
        model = Model(config, nc=len(split.names), anchors=round(hyp.anchors))
    except UserError as error:
        raise UserError(f"{options.cfg or options.weights}: {error}") from error
    if model.channels != 3:
        raise UserError(f"the model has ch: {model.channels}, but images are given as three channels, grey ones too")
    model.names = dict(enumerate(split.names))
    model.imgsz = check_img_size(size, model.layout.stride, 2 * model.layout.stride)
    model.tile = model.imgsz if tile == AUTO else tile
    unfitted = isinstance(model.yaml.get("anchors"), int)
    inherited = source.head.anchor_sizes() if source and not options.cfg and not hyp.anchors else None
    if inherited is not None:
        _set_anchors(model, inherited)
        unfitted = False
    if not options.noautoanchor:
        _check_anchors(model, split.box_sizes(model.imgsz, model.tile), hyp, unfitted)
    return model


def _sample_images(split: Split, imgsz: int, tile: int | None) -> torch.Tensor:
    """As many as SAMPLE_PIXELS allows, at the scale at which they are trained on."""
    chosen = np.random.default_rng(0).permutation(len(split))[: max(SAMPLE_PIXELS // imgsz**2, 8)].tolist()
    images = []
    for index in chosen:
        with contextlib.suppress(ImageError):
            image = read_image(split.paths[index], None if tile else imgsz)[:tile, :tile]
            images.append(letterbox(image, imgsz, auto=False)[0])
    return images_to_tensor(torch.from_numpy(np.stack(images)), torch.device("cpu"))


class Choices(NamedTuple):
    config: Config
    size: int
    tile: int | None
    recipe: Recipe


def choices(options: TrainOptions, source: Model | None, split: Split, on_gpu: bool = False) -> Choices:
    """What the options, the starting weights and the data settle between them before a model is built."""
    if not source and not options.cfg:
        raise UserError("give --weights to start from, or --cfg with --weights '' to start from nothing")
    config = config_for(source, options.cfg or source.yaml) if source else load_config(options.cfg)
    size, tile = choose_input(options, split, source.imgsz if source else None, source.tile if source else None)
    samples = sample_count(split, size if tile == AUTO else tile)
    known = source.names.values() if source else None
    head = get_head_class(config).recipe_defaults
    recipe = choose_recipe(options, samples, split.names, known, head, on_gpu, len(split.labels))
    return Choices(config, size, tile, recipe)


def start_run(options: TrainOptions, split: Split, device: torch.device, hyp: Hyp | None) -> tuple[Model, Plan]:
    """`hyp`, if given, replaces the recipe's."""
    source = load_model(options.weights) if options.weights else None
    config, size, tile, recipe = choices(options, source, split, device.type == "cuda")
    hyp = hyp or recipe.hyp
    torch.manual_seed(options.seed)
    model = _new_model(options, config, source, split, hyp, size, tile)
    imgsz, samples = model.imgsz or 0, sample_count(split, model.tile)
    if model.tile:
        log.info(f"An epoch is {samples:,} windows of {model.tile} px, from {len(split):,} images")

    start, fixed, faded = WarmStart({}, [], 0.0), [], []
    if source:
        start = warm_start(source, model)
        news = f"; these rows start new: {_describe_rows(model, start)}" if start.fresh else ""
        log.info(f"{start.share:.1%} of the parameters start from the weights{news}")
        images = functools.cache(partial(_sample_images, split, imgsz, model.tile))
        settle_folded_norms(model, lambda: images()[:16])
        faded = prepare_new_blocks(source, model, start, images, device)
        fixed = _intact_layers(source, model, start, int(hyp.frozen_layers))

    batch_size = options.batch_size or recipe.batch_size
    if batch_size == AUTO:
        batch_size = _automatic_batch(options, model, samples, recipe.batch_size, device)
    log.info(
        f"{parameter_count(model):,} parameters; recipe {recipe.name}: {hyp.optimizer} at {hyp.lr0:g}, batch "
        f"{batch_size}, {imgsz} px, {options.epochs} epoch{'s' * (options.epochs > 1)} on {device}"
    )
    if fixed:
        log.info(f"Layers 0 to {fixed[-1]} are frozen; --freeze 0 trains them too")
    if options.optimizer and not options.hyp and options.epochs * samples < LONG_RUN:
        log.info("--optimizer selects YOLOv5's recipe; without it, a run of this length gets one that learns sooner")
    asked = _frozen_layers(options, model)
    if spared := sorted(set(asked) & set(start.fresh_rows())):
        log.info(
            f"--freeze leaves the new weights of row{'s' * (len(spared) > 1)} {', '.join(map(str, spared))} to train"
        )
    return model, Plan(
        hyp=hyp,
        imgsz=imgsz,
        batch_size=batch_size,
        frozen=fixed + asked,
        fixed_statistics=fixed,
        fresh=start.fresh,
        data=split.digest(),
        images=len(split),
        tile=model.tile,
        faded=faded,
        pretrained_share=start.share,
        magnitudes={name: p.detach().square().mean().sqrt().item() for name, p in model.named_parameters()},
    )
