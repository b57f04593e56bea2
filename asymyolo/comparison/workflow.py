"""The compare.py workflow."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from asymyolo.comparison import tables
from asymyolo.comparison.charts import draw_charts
from asymyolo.comparison.measuring import Scorer
from asymyolo.comparison.page import page
from asymyolo.comparison.plan import Entry, freeze_alike, given_runs, hyp_identity, models_to_train, plan_runs
from asymyolo.comparison.runs import train_unfinished
from asymyolo.comparison.typesetting import as_latex, as_markdown
from asymyolo.flags import AUTO, CompareOptions, RecipeOptions, RunOptions
from asymyolo.models.runtime.ensemble import Ensemble
from asymyolo.models.runtime.opening import open_runner
from asymyolo.models.weights.file_lookup import locate
from asymyolo.models.weights.history_reader import read_training_history
from asymyolo.models.weights.model_loader import load_model
from asymyolo.models.yolo import Model
from asymyolo.training.input_size import choose_input
from asymyolo.utils.box_losses import box_loss_named
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.datasets.scan import load_splits
from asymyolo.utils.datasets.spec import DataSpec
from asymyolo.utils.devices import device_names
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.hyps import load_hyp
from asymyolo.utils.io import cache
from asymyolo.utils.io.directory_lock import lock_directory
from asymyolo.utils.io.files import csv_text
from asymyolo.utils.io.output_folder import OutputFolder
from asymyolo.validation.evaluator import announce_cap, in_classes_of, shape_subset

MARKER = "recipe.txt"  # by which a comparison knows its own folder


def _recipe_key(options: CompareOptions, splits: Sequence[Split]) -> str:
    """Everything but the model YAML and the seed that decides what a run learns. With no training, what is scored."""
    if not models_to_train(options):
        return cache.digest(splits[0].digest(), options.runs)
    names = RecipeOptions.flags().keys() - {*RunOptions.flags(), "data", "workers", "noplots", "no_cuda_graphs"}
    start = options.weights and cache.file_digest(locate(options.weights))
    settings = [(name, getattr(options, name)) for name in sorted(names)]
    (only, *others) = options.hyp or [""]
    hyp = hyp_identity(only) if only and not others else None  # several belong to their models
    # What came after release 0.1 counts only where it is used, so that a comparison from then finds its runs.
    settings = [setting for setting in settings if setting != ("tile", None)]
    return cache.digest(splits[0].digest(), settings, start, hyp)


def _folder(options: CompareOptions, recipe: str, inputs: Iterable[Path]) -> OutputFolder:
    """The first of exp, exp2, ... that holds this comparison or none."""

    def holds_this(folder: Path) -> bool:
        return (folder / MARKER).is_file() and (folder / MARKER).read_bytes() == recipe.encode()

    def may_reuse(folder: Path) -> bool:
        return options.exist_ok or holds_this(folder) or (folder.is_dir() and not any(folder.glob("[!.]*")))

    folder = OutputFolder.numbered(options.wanted_folder(), may_reuse, inputs)
    if holds_this(folder.path) and not folder.has_ledger:
        tables = (name for stem in ("models", "classes", "differences") for name in folder.names(f"{stem}*.csv"))
        folder.adopt([MARKER, *tables, *folder.names("report*.html")])
    return folder


def report(entries: Sequence[Entry], scorer: Scorer, folder: OutputFolder, setting: str, suffix: str = "") -> None:
    """Score the models, print the tables, and write them and the page."""
    names = [entry.name for entry in entries]
    entries = [
        e._replace(name=f"{e.name} ({at + 1})") if names.count(e.name) > 1 else e for at, e in enumerate(entries)
    ]
    models = [scorer.measure(entry) for entry in tqdm(entries, "Scoring", leave=False, disable=None)]
    scorer.add_costs(entries, models)
    found = tables.contrasts(models)
    classes, differences = tables.class_table(models, scorer.split.names), tables.contrast_table(found)
    for name, table in (
        ("classes", classes),
        ("models", tables.model_table(models, spreads=True)),
        ("differences", differences),
    ):
        cells = [[cell if isinstance(cell, str) else _number(cell) for cell in row] for row in table]
        folder.write(f"{name}{suffix}.csv", csv_text(cells))
    for table in ([classes] if len(classes) <= 50 else []) + [tables.model_table(models), differences]:
        log.info("\n" + tables.table_text(table))
    folder.write(f"table{suffix}.md", as_markdown(paper := tables.paper_table(models, found)))
    folder.write(f"table{suffix}.tex", as_latex(paper))
    for stem, chart in (charts := draw_charts(models, found)).items():
        folder.write(f"charts/{stem}{suffix}.svg", chart.svg)
        folder.write(f"charts/{stem}{suffix}.pdf", chart.pdf)
    path = folder.write(f"report{suffix}.html", page(models, found, charts, scorer.split, setting))
    lines = tables.conclusions(models, found) or ["Too few images have labels for any verdict."]
    log.info("\n".join(["", *lines, "", f"Open {path}"]))


def _number(cell: object) -> object:
    return (round(cell, 5) if cell == cell else "") if isinstance(cell, float) else cell


def _check_options(options: CompareOptions, given: Sequence[Entry]) -> None:
    """A mistake in the last YAML should not wait for the others to train."""
    trained = models_to_train(options)
    if len(trained) + len(given) < 2:
        raise UserError(
            "give at least two models: YAMLs with --cfg, hyp files with --hyp, or finished runs with --runs"
        )
    idle = options.given - {*RunOptions.flags(), "data", "imgsz", "single_cls", "runs", "task", "shape"}
    if not trained and (idle or options.imgsz == AUTO):
        flag = min(idle).replace("_", "-") if idle else "imgsz auto"
        raise UserError(f"--{flag} is for training, and --runs alone trains nothing")
    if options.batch_size in (-1, 0):
        raise UserError("--batch-size must be 1 or more here, so that every model gets the same")
    for _, cfg, hyp in trained:
        load_hyp(hyp)
        if cfg:
            box_loss_named(Model(cfg).layout.box_loss)
        elif not options.weights:
            raise UserError("give --weights to start from, or --cfg with --weights '' to start from nothing")


def _load_scored_split(options: CompareOptions, entries: Sequence[Entry], device: str) -> Split:
    """Return the images that none of the models was trained on."""
    spec = DataSpec(options.data, lambda: read_training_history(path for entry in entries for path in entry.weights))
    (split,) = load_splits(spec, [options.task], options.single_cls)
    if not spec.numbered and not options.single_cls:
        split = in_classes_of(Ensemble([open_runner(entries[0].weights[0], device)]), split)
    return shape_subset(split, options.shape) if options.shape else split


def compare(options: CompareOptions) -> Path:
    given, trains = [given_runs(pattern) for pattern in options.runs or []], bool(models_to_train(options))
    _check_options(options, given)
    devices = device_names(options.device)
    spec = DataSpec(options.data, lambda: read_training_history([options.weights] if trains else []))
    splits = load_splits(spec, ["train", options.task] if trains else [options.task], options.single_cls)
    if options.shape:
        shape_subset(splits[-1], options.shape)  # raises before any training if it is empty
    if options.task == "val" and any(path.stem == "best" for entry in given for path in entry.weights):
        log.warning("best.pt was picked on the val split, which flatters it; give its run folder, or use --task test")

    size = options.imgsz if options.imgsz != AUTO else None  # at which all are scored; with None, each at its own
    source = load_model(options.weights) if trains and options.weights else None
    if trains:
        own_size, own_tile = (source.imgsz, source.tile) if source else (None, None)
        options = replace(options, imgsz=choose_input(options, splits[0], own_size, own_tile)[0])
        options = freeze_alike(options, source, splits[0]) if source else options
        size = size if given else options.imgsz
    recipe = _recipe_key(options, splits)
    folder = _folder(options, recipe, [spec.path, *(path for entry in given for path in entry.weights)])
    with lock_directory(folder.path):
        folder.write(MARKER, recipe, durable=True)
        entries: list[Entry] = []
        if trains:
            entries, runs = plan_runs(options, folder.path, recipe, source.yaml if source else None, splits[0])
            train_unfinished(runs, devices)
        scored = _load_scored_split(options, entries + given, devices[0])
        scorer = Scorer(scored, size, devices[0], folder, options.single_cls)
        announce_cap(scored, scorer.nms.max_det)
        subset = f"{options.shape} subset of the " if options.shape else ""
        setting = f"{spec.title}: {subset}{options.task} split"
        setting += f", {len(scored):,} images " + (f"at {size} px." if size else "at each model's own size.")
        if trains:
            setting += f" Trained for {options.epochs} epochs, and scored at the last."
        suffix = "".join(f"-{part}" for part in (options.task, options.shape) if part not in ("val", None))
        report(entries + given, scorer, folder, setting, suffix)
    return folder.path
