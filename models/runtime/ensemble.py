"""One model or several, each shown one view or several, with all their predictions pooled before NMS."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from asymyolo.models.runtime.deferred_head import DeferredHead
from asymyolo.models.runtime.runner import USUAL_SIZE, Observer, Runner
from asymyolo.models.runtime.views import AUGMENTED, PLAIN, View
from asymyolo.utils.arrays import to_float32
from asymyolo.utils.augmentations import Shape
from asymyolo.utils.errors import UserError
from asymyolo.utils.general import Candidates

if TYPE_CHECKING:
    from torch import Tensor


class Ensemble:
    """Images go through `candidates`, and YOLOv5's tensor interfaces through `decoded`."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self.runners = runners
        self.sizes = [max(runner.shape or [runner.info.imgsz or USUAL_SIZE]) for runner in runners]  # each one's own
        self.names = runners[0].info.names
        self.stride = max(runner.info.stride for runner in runners)
        self.min_side = max(runner.min_side for runner in runners)
        self.workers = min(runner.workers for runner in runners)
        fixed = {runner.shape for runner in runners if runner.shape}
        if len(fixed) > 1 or any(runner.info.names != self.names for runner in runners):
            raise UserError("an ensemble's models must have the same classes and, if exported, the same input size")
        self.fixed_shape = fixed.pop() if fixed else None

    @property
    def suppressor(self) -> Runner | None:
        """The runner that does NMS on its device, if one does. Several models' predictions meet on the host."""
        return self.runners[0] if len(self.runners) == 1 and self.runners[0].suppresses else None

    def shared(self) -> "Ensemble":
        return Ensemble([runner.shared() for runner in self.runners])

    @property
    def thresholds(self) -> list[float] | None:
        """The best confidence for each class: for several models, the mean of theirs."""
        each = [runner.info.thresholds for runner in self.runners if runner.info.thresholds]
        return np.mean(each, axis=0).tolist() if len(each) == len(self.runners) else None

    def class_names(self, data: str | Path | None) -> dict[int, str]:
        """The models' own. An export that has none takes those of a data YAML, or else its classes' numbers."""
        if self.names:
            return self.names
        from asymyolo.utils.datasets.entries import dataset_names
        from asymyolo.utils.datasets.spec import DataSpec

        blank = np.zeros((*(self.fixed_shape or (self.min_side,) * 2), 3), np.uint8)
        count = self.candidates([blank], conf=1)[0].scores.shape[1]
        names = dataset_names(DataSpec(data)) if data else list(map(str, range(count)))
        if len(names) != count:
            raise UserError(f"the weights have {count} classes, but {data} names {len(names)}")
        return dict(enumerate(names))

    def _looks(self, shape: Shape, augment: bool, own_sizes: bool = False) -> Iterator[tuple[Runner, View]]:
        for scale, mirrored in AUGMENTED if augment else PLAIN:
            for runner, size in zip(self.runners, self.sizes):
                shrink = size / max(self.sizes) if own_sizes else 1
                view = View.scaled(shape, scale * shrink, mirrored, self.stride, self.min_side)
                yield runner, view._replace(padded=runner.shape or view.padded)

    def candidates(
        self,
        inputs: Sequence[np.ndarray],
        conf: float,
        augment: bool = False,
        own_sizes: bool = False,
        observe: Observer | None = None,
    ) -> list[Candidates]:
        """For BGR inputs of one size, each one's predictions above `conf`. `observe` is shown the raw outputs.

        With `own_sizes` the inputs are at the largest of the models' sizes, and are shrunk for the others.
        """
        found = []
        for runner, view in self._looks((inputs[0].shape[0], inputs[0].shape[1]), augment, own_sizes):
            with runner.turn:
                outputs = runner.forward(view.of_images(inputs))
                found.append([view.restore(one) for one in runner.candidates(outputs, view.padded, conf)])
                if observe:
                    observe(outputs)
                del outputs  # before the next thread's turn on the device
        return [Candidates.merge(parts) for parts in zip(*found)]

    def decoded(self, planes: "Tensor", augment: bool = False) -> "Tensor":
        """YOLOv5's output (B, N, 5 + nc), on the device of `planes`, with `families` as `Model.decode` has them."""
        import torch

        looks = list(self._looks((planes.shape[2], planes.shape[3]), augment))
        parts = [view.restore_rows(_decoded(runner, view.of_tensor(planes))) for runner, view in looks]
        decoded = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        families = [
            runner.info.layout.table_at(*view.padded).family if runner.info.layout else np.zeros(part.shape[1], int)
            for (runner, view), part in zip(looks, parts)
        ]
        vars(decoded)["families"] = np.concatenate(families)
        return decoded


def _decoded(runner: Runner, planes: "Tensor") -> "Tensor":
    import torch

    layout = runner.info.layout
    if runner.info.kind in ("nms", "end2end"):
        raise UserError(
            "an export with NMS, or end to end, gives finished detections, not predictions; use asymyolo.load"
        )
    with runner.turn:
        outputs = runner.run(planes if runner.takes_tensors else to_float32(planes))
    if layout and runner.info.kind == "deferred":
        return layout.decode(list(map(torch.as_tensor, DeferredHead(layout, outputs).grids()))).to(planes.device)
    if layout and runner.info.kind == "raw":
        return layout.decode(layout.grids(list(map(torch.as_tensor, outputs)))).to(planes.device)
    return torch.as_tensor(runner.decoded_rows(outputs[0])).to(planes.device)
