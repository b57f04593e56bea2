"""The training loop."""

import time
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from tqdm import tqdm

from asymyolo.flags import TrainOptions
from asymyolo.models.runtime.graph_cache import prepare_graph
from asymyolo.models.weights.checkpoint_format import Checkpoint, copy_state_to_host, read_checkpoint
from asymyolo.models.yolo import Model
from asymyolo.training.distributed import ProcessGroup
from asymyolo.training.loader import create_loader
from asymyolo.training.run_folder import BATCH_PICTURES, BEST, Row, RunFolder, results_row
from asymyolo.training.schedule import Schedule
from asymyolo.training.start import Plan
from asymyolo.training.step import TrainingStep
from asymyolo.training.step_watch import StepWatch
from asymyolo.training.validator import Validation, Validator
from asymyolo.utils.datasets.records import Split
from asymyolo.utils.errors import UserError, log
from asymyolo.utils.parallel import BackgroundQueue
from asymyolo.utils.torch_utils import to_device
from asymyolo.validation.console import print_scores
from asymyolo.validation.evaluator import announce_cap
from asymyolo.validation.report import save_report

# Early in a run from scratch the weights change faster than BatchNorm's running statistics follow, so validation would
# collapse. The statistics are then recomputed before it.
MIN_PRETRAINED_SHARE = 0.5
UNSETTLED_STEPS = 1000
STATISTICS_BATCHES = 8


@dataclass
class Progress:
    class_ap: list[float]
    epoch: int = 0  # the next to run
    best_fitness: float = -1.0
    best_epoch: int = 0
    history: list[Row] = field(default_factory=list)
    float32: bool = False  # float16 has failed


class Trainer:
    """`folder` is None in every process but the main one, and for a run that saves nothing."""

    def __init__(
        self,
        options: TrainOptions,
        model: Model,
        plan: Plan,
        splits: list[Split],
        group: ProcessGroup,
        folder: RunFolder | None,
    ) -> None:
        if plan.batch_size < group.size:
            raise UserError(f"a batch of {plan.batch_size} cannot be shared among {group.size} processes")
        self.options, self.plan, self.group, self.folder = options, plan, group, folder
        self.model = to_device(model, group.device)
        for index in plan.frozen:
            for name, parameter in model.model[index].named_parameters(f"model.{index}"):
                parameter.requires_grad_(name in plan.fresh)
        self.loader = create_loader(splits[0], options, plan, model.layout, group)
        self.step = TrainingStep(model, self.loader, options, plan, group)
        self.schedule = Schedule(plan.hyp, plan.batch_size, options.epochs, len(self.loader), options.cos_lr)
        self.validate = Validator(splits[1], options, plan, self.step.loss, group)
        self.progress = Progress([0.0] * model.nc)
        self.watch = StepWatch(self.step.loss.names)
        self._has_logged_header = False
        # A GPU trains on while files are written. On a CPU the network leaves no core for that.
        self._writer = BackgroundQueue(enabled=group.device.type != "cpu")

    def checkpoint(self, averaged: Checkpoint | None = None) -> Checkpoint:
        """Return a copy of all that resuming needs. `averaged` is the current EMA model's, if it is at hand."""
        training = {
            "options": self.options.values(),
            "plan": asdict(self.plan),
            "progress": {**asdict(self.progress), "skipped_steps": self.watch.skipped},
            "model": copy_state_to_host(self.model),
            "average_updates": self.step.ema.update_count,
            "optimizer": self.step.optimizer.get_state(),
            "scaler": self.step.scaler.get_state(),
        }
        return replace(averaged or Checkpoint.of(self.step.ema.model), training=training)

    def restore(self, training: dict[str, Any]) -> None:
        """The model that the trainer was built with is the EMA; this restores the rest."""
        self.model.load_state_dict(training["model"])
        self.step.ema.update_count = training["average_updates"]
        self.step.optimizer.load_state(training["optimizer"])
        self.step.scaler.load_state(training["scaler"])
        progress = dict(training["progress"])
        self.watch = StepWatch(self.step.loss.names, progress.pop("skipped_steps"))
        self.progress = Progress(**progress)
        if self.progress.float32 and self._uses_float16:
            self._fall_back_to_float32()

    @property
    def _uses_float16(self) -> bool:
        return self.step.precision == torch.float16

    def run(self) -> Validation:
        """Train to the end, and return the best epoch's validation."""
        options, progress, started = self.options, self.progress, time.perf_counter()
        if self.folder and progress.epoch == 0 and not options.nosave:
            self.folder.save(self.checkpoint(), "last")
        if options.metric == "coco":
            announce_cap(self.validate.evaluator.split, self.validate.nms.max_det)
        best: tuple[Checkpoint, Validation] | None = None
        with self._writer:
            while progress.epoch < options.epochs and not self._out_of_patience():
                best = self._epoch() or best
        if self._out_of_patience():
            log.info(f"Stopped early: no gain in the {options.patience} epochs after epoch {progress.best_epoch}")
        log.info(f"{progress.epoch} epochs done; this took {time.perf_counter() - started:.0f} s")
        return self._finish(best)

    def _out_of_patience(self) -> bool:
        stale = self.progress.epoch - 1 - self.progress.best_epoch
        return 0 < self.options.patience <= stale and not self.options.noval

    def _epoch(self) -> tuple[Checkpoint, Validation] | None:
        """Train, validate and save. Returns the weights and their validation if they are the best so far."""
        options, progress, started = self.options, self.progress, time.perf_counter()
        epoch, best = progress.epoch, None
        losses = self.train_epoch(epoch)
        ema = self.step.ema
        validates = not options.noval or epoch == options.epochs - 1
        if validates and self.plan.pretrained_share < MIN_PRETRAINED_SHARE and ema.update_count < UNSETTLED_STEPS:
            batches = islice(self.loader.iterate_epoch(epoch, progress.class_ap), STATISTICS_BATCHES)
            self.step.recompute_ema_statistics(batches)
        self.group.share_statistics(ema.model)
        if not ema.is_finite():
            raise UserError(f"the weights became NaN or infinite in epoch {epoch}; lower lr0. Saved weights are intact")
        figures, val_losses = [0.0] * 4, {}
        if validates:
            result = self.validate(ema.model, self.step.uses_graphs)
            figures, val_losses = result.scores.overall(), result.losses
            ema.model.thresholds = result.scores.class_thresholds
            progress.class_ap = np.nan_to_num(result.scores.by_class()[:, 3], nan=figures[3]).tolist()
            if result.scores.fitness >= progress.best_fitness:
                best = Checkpoint.of(ema.model), result
            if result.scores.fitness > progress.best_fitness:
                progress.best_fitness, progress.best_epoch = result.scores.fitness, epoch
        learning_rates = self.schedule.get_settings(epoch, len(self.loader) - 1).learning_rates
        progress.history.append(results_row(epoch, losses, figures, val_losses, learning_rates))
        progress.epoch += 1

        if self.folder:
            self._save_epoch(self.folder, epoch, best[0] if best else None)
        self._log_epoch(epoch, losses, figures if val_losses else [], time.perf_counter() - started)
        if self.folder and self.folder.plots and epoch == 0:  # not before it: seaborn takes a second to import
            self._writer.submit(partial(self.folder.plot_labels, self.loader.source.split, self.plan.imgsz))
        return best

    def _save_epoch(self, folder: RunFolder, epoch: int, best: Checkpoint | None) -> None:
        options = self.options
        checkpoints = {"best": best} if best and not options.nosave else {}
        resumable_names = [f"epoch{epoch}"] if options.save_period > 0 and epoch % options.save_period == 0 else []
        if not options.nosave:
            resumable_names.append("last")
        if resumable_names:
            checkpoints |= dict.fromkeys(resumable_names, self.checkpoint(best))
        self._writer.submit(partial(folder.save_epoch, list(self.progress.history), checkpoints))

    def _log_epoch(self, epoch: int, losses: Row, metrics: list[float], seconds: float) -> None:
        if not self._has_logged_header:  # after the first step's messages, which would split the table
            titles = ["Epoch", *(f"{name}_loss" for name in losses), "P", "R", "mAP50", "mAP50-95", "seconds"]
            log.info("".join(f"{title:>11}" for title in titles))
            self._has_logged_header = True
        values = [f"{value:.4f}" for value in (*losses.values(), *metrics)] + [""] * (4 - len(metrics))
        log.info("".join(f"{cell:>11}" for cell in (f"{epoch}/{self.options.epochs - 1}", *values, f"{seconds:.1f}")))

    def train_epoch(self, epoch: int) -> dict[str, float]:
        torch.manual_seed(int(np.random.default_rng([self.options.seed, epoch, self.group.rank]).integers(2**62)))
        torch.backends.cudnn.benchmark = not (self.options.multi_scale or self.options.rect)
        self.model.train()
        for index in self.plan.fixed_statistics:
            self.model.model[index].eval()
        each_step = []
        pending_batches = 0
        batches = self.loader.iterate_epoch(epoch, self.progress.class_ap)
        bar = tqdm(
            batches, f"Epoch {epoch}", len(self.loader), leave=False, disable=None if self.group.is_main else True
        )
        for number, batch in enumerate(bar):
            if self.folder and self.folder.plots and epoch == 0 and number < BATCH_PICTURES:
                images = self.loader.render_to_host(batch)
                self.folder.plot_batch(images, batch.targets, self.loader.source.split.names, number)
            settings = self.schedule.get_settings(epoch, number)
            step_index = epoch * len(self.loader) + number
            terms = self.step.accumulate_gradients(batch, step_index)
            pending_batches += 1
            # No gradient is pending at an epoch's end.
            if pending_batches >= settings.accumulation or number == len(self.loader) - 1:
                self.watch.note(terms, self.step.update_weights(settings))
                if self.watch.is_due(self._uses_float16) and self._check_pending_steps(epoch):
                    terms = self.step.accumulate_gradients(batch, step_index)
                    self.watch.note(terms, self.step.update_weights(settings))
                pending_batches = 0
            each_step.append(terms)
        self._check_pending_steps(epoch)
        terms = torch.stack(each_step).cpu()
        totals = functional.pad(terms[terms.isfinite().all(1)], (0, 1), value=1).sum(0)  # the terms, then how many
        summed = np.sum(self.group.gather(totals.tolist()), axis=0)
        if not summed[-1]:
            raise UserError(
                f"the loss was NaN or infinite throughout epoch {epoch}; lower lr0. Saved weights are intact"
            )
        return dict(zip(self.step.loss.names, (summed[:-1] / summed[-1]).tolist()))

    def _check_pending_steps(self, epoch: int) -> bool:
        """Read the steps so far, in every process at once. Return whether float16 failed and was replaced."""
        has_failed = self.watch.read(epoch, self._uses_float16)
        if has_failed := self._uses_float16 and any(self.group.gather(has_failed)):
            log.warning(f"float16 gave NaN or infinity on {self.group.device}; float32 takes over")
            self._fall_back_to_float32()
        return has_failed

    def _fall_back_to_float32(self) -> None:
        self.step.fall_back_to_float32()
        self.progress.float32 = True
        self.watch.skipped = 0

    def _finish(self, best: tuple[Checkpoint, Validation] | None) -> Validation:
        folder = self.folder
        if best is None:  # it came before the run was resumed
            path = folder.path / BEST if folder else None
            saved = self.group.on_main(lambda: read_checkpoint(path) if path and path.exists() else self.checkpoint())
            best = saved, self.validate(to_device(saved.model().eval(), self.group.device))
        checkpoint, result = best
        checkpoint.thresholds = result.scores.class_thresholds  # one from an earlier release has none
        checkpoint.training_images = self.model.training_images
        scores = self.validate.score(result.store, result.detections, breakdown=True)
        if folder:
            folder.save(checkpoint, "best")
            print_scores(scores, result.store.split, by_class=self.model.nc < 50)
            folder.finish(self.progress.history)
            if folder.plots:
                subject = f"best.pt of {folder.path.name}, from epoch {self.progress.best_epoch}, val"
                save_report(result.store, result.detections, scores, folder.files, subject)
            folder.save(Checkpoint.of(self.step.ema.model), "last")  # with no training state, it marks the run as done
            folder.remove_replaced_runs()
            if self.group.device.type == "cpu":
                prepare_graph(folder.path / BEST)
            log.info(f"Results saved to {folder.path}")
        return result._replace(scores=scores)
