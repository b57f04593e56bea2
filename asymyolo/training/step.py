"""The training step: rendering, forward pass, loss and backward pass, then the optimizer and the EMA.

The step has two device computations, since gradients may accumulate over several batches. Everything that changes
between steps enters them as an input array, so the same code runs eagerly or as a CUDA graph.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from asymyolo.flags import TrainOptions
from asymyolo.models.yolo import Model
from asymyolo.training.batch_norm import recompute_statistics
from asymyolo.training.distributed import ProcessGroup
from asymyolo.training.ema import ModelEMA
from asymyolo.training.loader import Batch, TrainLoader
from asymyolo.training.loss_scaler import LossScaler
from asymyolo.training.new_blocks import FadeIn
from asymyolo.training.optimizer import create_optimizer
from asymyolo.training.schedule import StepSettings
from asymyolo.training.start import Plan
from asymyolo.training.step_graphs import StepGraphs
from asymyolo.utils.batching.resizing import BatchGeometry
from asymyolo.utils.errors import log
from asymyolo.utils.step_inputs import DeviceInputs, HostInputs, upload_inputs
from asymyolo.utils.torch_utils import mixed_precision


class TrainingStep:
    def __init__(
        self, model: Model, loader: TrainLoader, options: TrainOptions, plan: Plan, group: ProcessGroup
    ) -> None:
        """`model` is on the group's device, and its frozen parameters are marked."""
        step_count = options.epochs * len(loader)
        self.model = model
        self.device = group.device
        self.ema = ModelEMA(model, plan.hyp.ema_steps, plan.hyp.ema_share * step_count)
        if options.sync_bn:
            torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.loss = model.head.loss_class.from_nominal_gains(model.layout, plan.hyp, plan.imgsz)
        self.precision = mixed_precision(group.device)
        self.optimizer = create_optimizer(model, plan)
        self.scaler = LossScaler(group.device, enabled=self.precision == torch.float16)
        self._network = group.wrap(model)
        self._render = loader.render
        self._loss_gain = group.size * (4 if options.quad else 1)
        self._fade = FadeIn(model, plan.faded, step_count)  # its hooks must not be copied into the EMA
        self.graphs: StepGraphs | None = None
        if group.device.type == "cuda" and not options.no_cuda_graphs:
            if group.size == 1:
                self.graphs = StepGraphs(model, group.device)
            else:
                log.info("The training step runs eagerly: CUDA graphs are not used under torchrun")

    @property
    def uses_graphs(self) -> bool:
        return self.graphs is not None and not self.graphs.rejection_reason

    def accumulate_gradients(self, batch: Batch, step_index: int) -> Tensor:
        """Add the gradients of `batch`, and return its loss terms. `step_index` counts the run's batches."""
        table = self.model.layout.table_at(*batch.geometry.input_shape)
        inputs = {**batch.inputs, **self.loss.assign(table, batch.targets)}
        if (fade_weight := self._fade.get_weight(step_index)) < 1:
            inputs["fade_weight"] = np.array(fade_weight, np.float32)
        key = (batch.geometry, tuple(inputs), *(array.shape for array in batch.inputs.values()))
        return self._run(key, partial(self._compute_gradients, batch.geometry), inputs, self._get_gradient_state)

    def update_weights(self, settings: StepSettings) -> Tensor:
        """Apply the accumulated gradients, and return whether they were finite."""
        inputs = self.optimizer.encode_settings(settings)
        inputs["ema_weight"] = np.array(self.ema.advance_schedule(), np.float32)
        return self._run("update", self._compute_update, inputs, self._get_update_state)

    def recompute_ema_statistics(self, batches: Iterable[Batch]) -> None:
        images = (self._render(upload_inputs(batch.inputs, self.device), batch.geometry) for batch in batches)
        with self._autocast():
            recompute_statistics(self.ema.model, images)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.precision, enabled=self.precision is not None, cache_enabled=False)

    def fall_back_to_float32(self) -> None:
        self.precision = None
        self.scaler.disable()
        if self.graphs:
            self.graphs.clear()

    def _run(
        self,
        key: Hashable,
        compute: Callable[[DeviceInputs], Tensor],
        inputs: HostInputs,
        get_state: Callable[[], dict[str, list[Tensor]]],
    ) -> Tensor:
        replayed = self.graphs.replay(key, compute, inputs, get_state) if self.graphs else None
        return compute(upload_inputs(inputs, self.device)) if replayed is None else replayed

    def _compute_gradients(self, geometry: BatchGeometry, inputs: DeviceInputs) -> Tensor:
        images = self._render(inputs, geometry)
        self._fade.weight = inputs.get("fade_weight")
        with self._autocast():
            grids = self._network(images)
        terms = torch.stack(list(self.loss.compute(grids, inputs).values()))
        (terms.sum() * self.scaler.scale * (len(images) * self._loss_gain)).backward()
        return terms.detach()

    def _compute_update(self, inputs: DeviceInputs) -> Tensor:
        is_finite = self.optimizer.step(inputs, self.scaler.scale)
        self.scaler.update(is_finite)
        if is_finite.is_cuda or not is_finite:  # reading the flag from a GPU would synchronize
            self.ema.repair_statistics()
        self.ema.update(inputs["ema_weight"])
        return is_finite

    def _get_gradient_state(self) -> dict[str, list[Tensor]]:
        """Return the tensors that `_compute_gradients` may modify."""
        return {
            "gradients": [self.optimizer.gradients.flat],
            "buffers": list(self.model.buffers()),
            "parameters": list(self.model.parameters()),
        }

    def _get_update_state(self) -> dict[str, list[Tensor]]:
        """Return the tensors that `_compute_update` may modify."""
        return {
            **self._get_gradient_state(),
            **{f"optimizer's {name}": [buffer.flat] for name, buffer in self.optimizer.state.items()},
            "EMA weights": self.ema.averages,
            "loss scale": [self.scaler.scale, self.scaler.finite_steps],
        }
