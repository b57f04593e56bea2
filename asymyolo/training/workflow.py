"""The train.py workflow: a new run, a resumed one, a search, or a check of the data."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from asymyolo.flags import AUTO, TrainOptions
from asymyolo.models.weights.history_reader import read_training_history
from asymyolo.utils.box_losses import box_loss_named
from asymyolo.utils.datasets.class_lists import numbers_among
from asymyolo.utils.datasets.partition import record_training_images
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.scan import load_splits
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.datasets.store import require_readable
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.secrets import redact

if TYPE_CHECKING:
    from asymyolo.training.distributed import ProcessGroup

# These do not change what a run learns, so a resumed run may set them anew. `data` is for a dataset that has moved.
RESUME_MAY_CHANGE = {
    "resume",
    "device",
    "workers",
    "no_cuda_graphs",
    "local_rank",
    "patience",
    "save_period",
    "noplots",
    "data",
    "imports",
}


def load_data(options: TrainOptions, group: "ProcessGroup", weights: str | Path) -> tuple[DataSpec, list[Split]]:
    """Train and val, for a run that goes on from `weights`. The main process is first, so that a scan happens once."""

    def load() -> tuple[DataSpec, list[Split]]:
        spec = DataSpec(options.data, lambda: read_training_history([weights]))
        return spec, load_splits(spec, ["train", "val"], options.single_cls, check_all=True)

    loaded = load() if group.is_main else None
    group.gather(None)
    return loaded or load()


def _lock_on_main(directory: Path, group: "ProcessGroup") -> contextlib.AbstractContextManager[None]:
    from asymyolo.utils.io.directory_lock import lock_directory

    return lock_directory(directory) if group.is_main else contextlib.nullcontext()


def _start(options: TrainOptions, group: "ProcessGroup") -> Path:
    from asymyolo.training.run_folder import RunFolder
    from asymyolo.training.start import start_run
    from asymyolo.training.trainer import Trainer

    spec, splits = load_data(options, group, options.weights)
    model, plan = group.on_main(lambda: start_run(options, splits[0], group.device, None))
    model.training_images = record_training_images(spec, splits[0])
    box_loss_named(model.layout.box_loss)  # a mistyped one is refused before there is a run folder
    name = Path(options.cfg or options.weights).stem if options.name == "cfg" else options.name
    options = replace(options, name=name, data=str(spec.path), weights=redact(options.weights))
    options = replace(options, imgsz=plan.imgsz if options.imgsz in (None, AUTO) else options.imgsz)
    files = options.new_folder() if group.is_main else None
    path = group.on_main(lambda: files.path if files else Path())
    with _lock_on_main(path, group):
        folder = RunFolder.for_new_run(files, not options.noplots) if files else None
        if folder:
            chosen = {"batch_size": plan.batch_size, "pretrained_share": round(plan.pretrained_share, 4)}
            folder.write_settings({**options.values(), **chosen}, plan.hyp, model.yaml)
            folder.write_split(spec)
        Trainer(options, model, plan, splits, group, folder).run()
    return path


def _find_last(given: str) -> Path:
    if given and not Path(given).is_dir():
        if not Path(given).is_file():
            raise UserError(f"checkpoint not found: {given}")
        return Path(given)
    found = []
    for parent, folders, files in os.walk(given or "."):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in files if name.startswith("last") and name.endswith(".pt")]
    if not found:
        raise UserError(f"--resume found no last.pt below {Path(given).absolute()}")
    return max(found, key=os.path.getmtime)


def _resumed_options(options: TrainOptions, saved: dict[str, object], batch_size: int) -> TrainOptions:
    for name in sorted(options.given - RESUME_MAY_CHANGE):
        saved.setdefault(name, None)  # the run may be older than the flag
        also_fine = {"batch_size": batch_size, "imgsz": AUTO}  # as the run settled it, and as it was typed
        if getattr(options, name) not in (saved[name], also_fine.get(name, saved[name])):
            raise UserError(
                f"--{name.replace('_', '-')} cannot change when resuming (the run has {saved[name]!r}). Leave it out, "
                "or start a new run with --weights set to this checkpoint"
            )
    return TrainOptions(**{**saved, **{name: getattr(options, name) for name in options.given & RESUME_MAY_CHANGE}})


def _resume(options: TrainOptions) -> tuple[TrainOptions, Path]:
    last = _find_last(options.resume or "")
    from asymyolo.models.weights.checkpoint_format import read_checkpoint
    from asymyolo.training.distributed import join_group
    from asymyolo.training.run_folder import RunFolder
    from asymyolo.training.start import Plan
    from asymyolo.training.trainer import Trainer

    checkpoint, parent = read_checkpoint(last), last.absolute().parent
    path, training = parent.parent if parent.name == "weights" else parent, checkpoint.training
    if training is None:
        if options.given - RESUME_MAY_CHANGE or not (last.name == "last.pt" and (path / "model.yaml").exists()):
            raise UserError(
                f"{last} is finished or is YOLOv5's, and cannot be resumed; train on from it with --weights"
            )
        log.info(f"{path} has finished already; to train on from it, pass {last} as --weights")
        return options, path
    plan = Plan.from_data(training["plan"])
    given, options = options.given, _resumed_options(options, training["options"], plan.batch_size)
    with join_group(options) as group, _lock_on_main(path, group):
        spec, splits = load_data(options, group, last)
        if not spec.numbered and set(splits[0].names) <= set(checkpoint.names):  # the order is ours, and may differ
            splits = [
                split.renumbered(checkpoint.names, numbers_among(split.names, checkpoint.names)) for split in splits
            ]
        if splits[0].names != checkpoint.names:
            raise UserError(f"the classes of {options.data} are no longer those that {last} was trained on")
        if "data" not in given:  # whoever names the data again means it as it is
            require_readable(
                plan.images - len(splits[0]), max(plan.images, len(splits[0])), "images that the run began with"
            )
        if splits[0].digest() != plan.data:
            log.warning("the training images or labels have changed since the run began; it goes on with the new ones")
        options = replace(options, data=str(spec.path))
        folder = RunFolder.resumed(path, last, not options.noplots) if group.is_main else None
        if folder:
            folder.write_split(spec)
        checkpoint.training_images = record_training_images(spec, splits[0])
        trainer = Trainer(options, checkpoint.model(), plan, splits, group, folder)
        trainer.restore(training)
        log.info(f"Resuming {path} at epoch {trainer.progress.epoch} of {options.epochs}")
        trainer.run()
    return options, path


def train(options: TrainOptions) -> SimpleNamespace:
    if options.batch_size == 0:
        raise UserError("--batch-size 0: must be -1, or 1 or more")
    if options.rect and options.image_weights:
        raise UserError("--rect fixes the order of the images, so it cannot be combined with --image-weights")
    searching = options.evolve or options.resume_evolve
    if options.evolve_population and not searching:
        raise UserError("--evolve_population needs --evolve")
    if options.resume is not None:
        options, path = _resume(options)
    elif options.check:
        from asymyolo.training.check import check_dataset

        path = check_dataset(options)
    else:
        from asymyolo.training.distributed import join_group
        from asymyolo.training.evolve import evolve

        with join_group(options) as group:
            if searching:
                path = evolve(options, load_data(options, group, options.weights)[1], group)
            else:
                path = _start(options, group)
    return SimpleNamespace(**options.values(), save_dir=str(path))
