"""Which models a comparison has, and in which folder each one's runs are."""

import glob
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from asymyolo.comparison.code_digest import compute_package_digests, compute_source_digest, compute_user_digests
from asymyolo.flags import CompareOptions, RecipeOptions, TrainOptions
from asymyolo.inference.output_names import distinct_stems
from asymyolo.models.config import Config, load_config
from asymyolo.models.weights.checkpoint_format import read_checkpoint
from asymyolo.models.yolo import Model
from asymyolo.training.run_folder import LAST
from asymyolo.training.start import frozen_by_recipe
from asymyolo.user_modules import import_user_modules
from asymyolo.utils.datasets.fingerprints import compute_file_digests
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.hyps import load_hyp
from asymyolo.utils.io import cache
from asymyolo.utils.io.output_folder import OutputFolder

CODE = "code.json"
MAX_LOGGED_CHANGES = 5
LATER_HYPS = ("backbone_lr", "relative_lr", "ema_share", "detail", "balance", "dfl")  # which release 0.1 did not have
DEFAULT_RECIPES = ("finetune", "finetune-long", "scratch-short", "scratch-low")
NOT_LEARNING = tuple(  # what a run uses, but that has no say in its last weights
    f"asymyolo.{module}"
    for module in (
        *("api", "cli", "comparison", "demo", "detection", "diagnostics", "exporting", "flag_reference", "inspection"),
        *("flags", "options", "inference", "validation", "training.run_folder", "training.validator"),
        *("models.runtime", "models.summary", "models.weights.file_lookup"),
        *("utils.errors", "utils.secrets", "utils.limits", "utils.metrics", "utils.pictures", "utils.parallel"),
        *("utils.io.output_folder", "utils.io.atomic", "utils.io.cache", "utils.io.files", "utils.io.downloads"),
    )
)


class Entry(NamedTuple):
    """One model of a comparison."""

    name: str
    weights: list[Path]  # one for each run


def run_folder(run: TrainOptions) -> Path:
    return Path(run.project or "", run.name)


def hyp_identity(path: str) -> dict[str, object]:
    """A hyp file's values. One that is new counts only where it is used, so that older comparisons find their runs."""
    usual = asdict(load_hyp())
    return {key: value for key, value in asdict(load_hyp(path)).items() if key not in LATER_HYPS or value != usual[key]}


def compute_input_digests(split: Split, imported: Sequence[str]) -> dict[str, str]:
    """Return the digests of what decides how a model learns, beside its YAML and the flags. Files go by their paths."""
    recipes = [asdict(load_hyp(f"hyp.{name}.yaml")) for name in DEFAULT_RECIPES]
    return {
        **compute_package_digests(NOT_LEARNING),
        **compute_user_digests(imported),
        "the list of --import": cache.digest(imported),
        "the default recipes": cache.digest(recipes),
        "the training images": cache.digest(compute_file_digests(split)),
    }


def record_loaded_modules(run: TrainOptions) -> None:
    """Add the user's modules that only training has imported to the record of the run's model."""
    directory = OutputFolder(Path(run.project or ""))
    stored = json.loads((directory.path / CODE).read_bytes())
    if added := compute_user_digests(import_user_modules(run.imports or [])).items() - stored.items():
        directory.write(CODE, json.dumps(dict(added) | stored, indent=1), durable=True)


def _find_changed_inputs(directory: Path, current: dict[str, str]) -> list[str]:
    if not (directory / CODE).is_file():  # release 0.1 kept no record
        return []
    stored = json.loads((directory / CODE).read_bytes())
    not_loaded = {path: compute_source_digest(path) for path in stored.keys() - current.keys() if os.path.isabs(path)}
    return sorted({name for name, _ in (current | not_loaded).items() ^ stored.items()})


def _open_model_directory(requested: Path, name: str, inputs: dict[str, str]) -> Path:
    """Return the first of the model's directories whose runs had these `inputs`, or else a new one."""
    changed: list[str] = []

    def is_reusable(directory: Path) -> bool:
        changed[:] = _find_changed_inputs(directory, inputs)
        return not changed

    directory = OutputFolder.numbered(requested, is_reusable)
    if changed:
        causes = ", ".join(changed[:MAX_LOGGED_CHANGES]) + (" and more" if len(changed) > MAX_LOGGED_CHANGES else "")
        log.info(f"{name} is trained again, as {causes} changed. Its earlier runs stay in {requested.parent}")
    if not (directory.path / CODE).exists():
        directory.write(CODE, json.dumps(inputs, indent=1), durable=True)
    return directory.path


def models_to_train(options: CompareOptions) -> list[tuple[str, str, str | None]]:
    """The name, the model YAML and the hyp file of each: every YAML with every file."""
    cfgs, hyps = options.cfg or [], [hyp or None for hyp in options.hyp or [""]]
    if len(hyps) == 1:
        return [(name, cfg, hyps[0]) for name, cfg in zip(distinct_stems(cfgs), cfgs)]
    return [
        (hyp_name if len(cfgs) < 2 else f"{cfg_name}+{hyp_name}", cfg, hyp)
        for cfg_name, cfg in zip(distinct_stems(cfgs or ["own"]), cfgs or [""])
        for hyp_name, hyp in zip(distinct_stems(hyp or "default" for hyp in hyps), hyps)
    ]


def _train_options(options: CompareOptions, cfg: str, hyp: str | None) -> TrainOptions:
    shared = {name: getattr(options, name) for name in RecipeOptions.flags()}
    return TrainOptions(**shared, weights=options.weights, cfg=cfg, hyp=hyp, patience=0)


def freeze_alike(options: CompareOptions, source: Model, split: Split) -> CompareOptions:
    """A recipe freezes no layer behind a changed one. If that would set the models apart, nothing is frozen in any."""
    depths = defaultdict(set)
    for _, cfg, hyp in models_to_train(options):
        depths[hyp].add(frozen_by_recipe(_train_options(options, cfg, hyp), source, split))
    if all(len(found) == 1 for found in depths.values()):
        return options
    log.info("The models differ in their first layers, so none of them has any frozen")
    return replace(options, freeze=[0])


def plan_runs(
    options: CompareOptions, folder: Path, recipe: str, own_config: Config | None, split: Split
) -> tuple[list[Entry], list[TrainOptions]]:
    """A model's folder is named for its resolved YAML and its recipe, so that an edit to either trains it anew."""
    entries, runs = [], []
    inputs = compute_input_digests(split, import_user_modules(options.imports or []))
    for name, cfg, hyp in models_to_train(options):
        config = load_config(cfg or own_config or "")
        varied = [hyp_identity(hyp)] if hyp and len(options.hyp or []) > 1 else []
        wanted = folder / f"{name}-{cache.digest(config, recipe, *varied)[:8]}"
        project = _open_model_directory(wanted, name, inputs)
        run = replace(_train_options(options, cfg, hyp), project=str(project), exist_ok=True)
        runs.append([replace(run, seed=seed, name=f"seed{seed}") for seed in range(options.seeds)])
        entries.append(Entry(name, [run_folder(run) / LAST for run in runs[-1]]))
    return entries, [run for same_seed in zip(*runs) for run in same_seed]


def given_runs(pattern: str) -> Entry:
    """A run folder, a weights file, or a glob of either. A folder stands for its last epoch."""
    pattern = os.path.expanduser(pattern)
    paths = [Path(path) for path in ([pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern)))]
    weights = [path / LAST if (path / LAST).is_file() else path for path in paths]
    if not weights or not all(path.is_file() for path in weights):
        raise UserError(f"--runs {pattern}: expected weights, or run folders that hold weights/last.pt")
    for path in weights:
        if path.name == "last.pt" and read_checkpoint(path).training:
            raise UserError(f"--runs {pattern}: {path} has not finished; go on with train.py --resume")
    parts = [part for part in Path(pattern).parts if part not in ("weights", "last.pt")]
    return Entry("/".join(parts[-2:]) if parts[-1].startswith(("best.", "seed")) else parts[-1], weights)
