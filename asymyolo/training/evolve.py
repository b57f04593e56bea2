"""A genetic search for hyperparameters: each generation trains one child of the best sets so far."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from asymyolo.flags import TrainOptions
from asymyolo.models.weights.model_loader import load_model
from asymyolo.training.distributed import ProcessGroup
from asymyolo.training.run_folder import METRICS, Row, read_results
from asymyolo.training.start import choices, start_run
from asymyolo.training.trainer import Trainer
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.errors import UserError, log, tolerate_failure
from asymyolo.utils.hyps import Hyp, load_hyp
from asymyolo.utils.io.directory_lock import lock_directory
from asymyolo.utils.io.files import csv_text
from asymyolo.utils.io.output_folder import OutputFolder
from asymyolo.utils.io.yaml_io import yaml_text
from asymyolo.utils.pictures.plots import plot_panels

# The range of each value that is searched. Mutation multiplies, so a value that starts at 0 stays off.
GENES = {
    **{"lr0": (1e-5, 0.1), "lrf": (0.005, 1), "momentum": (0.6, 0.98), "weight_decay": (0, 0.1), "head_lr": (1, 50)},
    **{"warmup_epochs": (0, 5), "warmup_momentum": (0, 0.95), "warmup_bias_lr": (0, 0.2), "anchor_t": (2, 4)},
    **{"box": (0.01, 0.3), "cls": (0.1, 8), "obj": (0.2, 8), "cls_pw": (0.5, 2), "obj_pw": (0.5, 2)},
    **{"hsv_h": (0, 0.1), "hsv_s": (0, 0.9), "hsv_v": (0, 0.9), "degrees": (0, 45), "translate": (0, 0.9)},
    **{"scale": (0, 0.9), "shear": (0, 10), "mosaic": (0, 1), "mixup": (0, 1), "copy_paste": (0, 1)},
}
PARENTS = 5
FILE_NAMES = ("evolve.csv", "hyp_evolve.yaml", "evolve.png")


def breed(history: list[Row], random: np.random.Generator) -> dict[str, float]:
    """Take each gene from one of two good parents, and change about half of them by some 20%."""
    ranked = sorted(history, key=lambda row: -row["fitness"])[:PARENTS]
    odds = 0.5 ** np.arange(len(ranked))
    parents = random.choice(len(ranked), 2, p=odds / odds.sum())
    child = {}
    for gene, (low, high) in GENES.items():
        factor = np.exp(random.normal(0, 0.03 if "momentum" in gene else 0.2) * (random.random() < 0.5))
        child[gene] = float(f"{np.clip(ranked[random.choice(parents)][gene] * factor, low, high):.4g}")
    return child


def _earlier_search(options: TrainOptions) -> tuple[OutputFolder, list[Row]]:
    if not options.resume_evolve:
        files = options.new_folder(job="evolve")
        files.require_free(FILE_NAMES)
        return files, []
    given = Path(options.resume_evolve)
    folder = given if given.is_dir() else given.parent
    history = read_results(folder / "evolve.csv") if (folder / "evolve.csv").exists() else []
    if not history or not history[0].keys() >= {"fitness", *GENES}:
        raise UserError(f"--resume_evolve: {folder} has no evolve.csv from asymyolo; seed a new search with --hyp")
    files = OutputFolder(folder)
    files.adopt(["evolve.csv"] if files.has_ledger else FILE_NAMES)  # its rows are all kept
    files.require_free(FILE_NAMES)
    return files, history


def evolve(options: TrainOptions, splits: list[Split], group: ProcessGroup) -> Path:
    if group.size > 1:
        raise UserError("--evolve runs in one process, not under torchrun")
    _, base, batch = choices(options, load_model(options.weights) if options.weights else None, splits[0]).recipe
    founders: list[Hyp] = [base]
    if options.evolve_population:
        founders += [load_hyp(path) for path in sorted(Path(options.evolve_population).glob("*.y*ml"))]
        if len(founders) == 1:
            raise UserError(f"--evolve_population: no hyp YAML in {options.evolve_population}")
    folder, history = _earlier_search(options)
    with lock_directory(folder.path):
        return _search(options, splits, group, founders, batch, folder, history)


def _search(
    options: TrainOptions,
    splits: list[Split],
    group: ProcessGroup,
    founders: list[Hyp],
    batch: int,
    folder: OutputFolder,
    history: list[Row],
) -> Path:
    base = founders[0]
    best_set = folder.path / "hyp_evolve.yaml"
    if history and best_set.exists():  # evolve.csv has only the genes, and scores compare only if the rest is the same
        log.info(f"The values that are not searched stay as in {best_set}")
        base = load_hyp(best_set)
    quiet = replace(options, noval=True, nosave=True)
    for generation in range(len(history), options.evolve or 300):
        random = np.random.default_rng([options.seed, generation])
        genes = asdict(founders[generation]) if generation < len(founders) else breed(history, random)
        genes = {gene: genes[gene] for gene in GENES}
        model, plan = start_run(quiet, splits[0], group.device, base.updated(genes))
        try:
            scores = Trainer(quiet, model, plan, splits, group, None).run().scores
            figures, fitness = scores.overall(), scores.fitness
        except UserError as error:  # a set that diverges is only a bad set
            log.warning(str(error))
            figures, fitness = [0.0] * 4, 0.0
        history.append({**dict(zip(METRICS, figures)), "fitness": fitness, **genes})
        best = max(history, key=lambda row: row["fitness"])
        folder.write("evolve.csv", csv_text([list(history[0]), *(list(r.values()) for r in history)]))
        folder.write("hyp_evolve.yaml", yaml_text(asdict(base.updated(best))))
        log.info(f"Generation {generation}: fitness {fitness:.4f}; the best is {best['fitness']:.4f}")
    if not options.noplots:
        fitnesses = [row["fitness"] for row in history]
        panels = {gene: ([row[gene] for row in history], fitnesses) for gene in GENES}
        with tolerate_failure("evolve.png"):
            plot_panels(panels, folder, "evolve.png", ".")
    log.info(f"Train with the best set: --hyp {best_set} --batch-size {options.batch_size or batch}")
    return folder.path
