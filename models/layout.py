"""What a head's output means. A layout is plain data and needs no torch, so exports can carry it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from asymyolo.models.coders import BoxCoder, coder_named
from asymyolo.utils.arrays import Array, constant, join, like, namespace, sigmoid, to_float32, to_numpy
from asymyolo.utils.general import Candidates, xywh2xyxy
from asymyolo.utils.maps import Cells, PredictionMap, Table, as_grids, flatten, sizes_of, table_for

if TYPE_CHECKING:
    from torch import Tensor

Where = tuple[np.ndarray, ...]  # the image, anchor, y and x of some cells of a grid
ALIGNED_NMS_IOU = 0.7  # task-aligned training leaves few loose boxes, so NMS can spare close neighbours


@dataclass(frozen=True)
class Layout:
    maps: tuple[PredictionMap, ...]
    nc: int
    coder_name: str
    assigner: str
    angle_loss: bool = False
    ignore_iou: float = 1.0  # predictions that overlap an object by more are not negatives
    objectness: bool = True  # whether a cell says that it has an object, apart from saying which
    bins: int = 1  # of each of a box's distances, for a coder that has them
    box_loss: str = "CIoU"  # a name that utils/box_losses.py knows by the time the model is trained

    @property
    def coder(self) -> BoxCoder:
        return coder_named(self.coder_name, self.bins)

    @property
    def nms_iou(self) -> float | None:
        """The overlap that suits this head, if not the job's."""
        return ALIGNED_NMS_IOU if self.assigner == "aligned" else None

    @property
    def values(self) -> int:
        """A cell's values: the box, objectness if there is any, then the classes."""
        return self.first_class + self.nc

    @property
    def first_class(self) -> int:
        return self.coder.size + self.objectness

    @property
    def pooled(self) -> bool:
        return any(any(m.offset) for m in self.maps)

    @property
    def blocks(self) -> int:
        """How many arrays the head gives."""
        return len(self.maps) if self.pooled or not self.objectness else self.levels

    @property
    def levels(self) -> int:
        return self.maps[-1].level + 1

    @property
    def stride(self) -> int:
        """Input sides must be multiples of this."""
        return int(max(m.stride for m in self.maps))

    @property
    def min_side(self) -> int:
        """The smallest input side at which no map is empty."""
        return self.stride * (2 if self.pooled else 1)

    @property
    def has_keypoints(self) -> bool:
        return self.coder.has_keypoints

    def grids(self, blocks: Sequence[Array]) -> list[Array]:
        return [as_grids(block, self.values) for block in blocks]

    def table(self, grids: Sequence[Array]) -> Table:
        return table_for(self.maps, sizes_of(grids))

    def table_at(self, height: int, width: int) -> Table:
        """The table for an input of this size. Pooling shifts a map by half a cell and shortens it by one."""
        sizes = [(height // m.stride - 2 * m.offset[1], width // m.stride - 2 * m.offset[0]) for m in self.maps]
        return table_for(self.maps, tuple((int(rows), int(columns)) for rows, columns in sizes))

    def input_shape(self, grids: Sequence[Array]) -> tuple[float, float]:
        first, (rows, columns) = self.maps[0], grids[0].shape[2:4]
        return (rows + 2 * first.offset[1]) * first.stride, (columns + 2 * first.offset[0]) * first.stride

    def decode(self, grids: Sequence["Tensor"], rows: "Tensor | None" = None) -> "Tensor":
        """YOLOv5's output (B, N, 5 + nc): centre, size, objectness, and class scores not yet multiplied by it.

        `rows` replaces the table's, for a graph that works them out from its input.
        """
        raw = flatten(grids).float()
        cells = Cells((constant(self.table(grids).rows, raw) if rows is None else rows)[None])
        boxes, scores = self.coder.decode(raw, cells), sigmoid(raw[..., self.coder.size :])
        return join([boxes, scores] if self.objectness else [boxes, boxes[..., :1].clamp(1, 1), scores])

    def _presence(self, grid: Array) -> Array:
        """A logit that no score of a cell exceeds: its objectness, or else its best class's."""
        return (
            grid[..., self.coder.size] if self.objectness else namespace(grid).amax(grid[..., self.first_class :], -1)
        )

    def candidates(self, blocks: Sequence[Array], conf: float) -> list[Candidates]:
        """Each image's predictions that may score above `conf`. Only those are gathered and decoded."""
        grids = self.grids(blocks)

        def gather(at: int, where: Where) -> Array:
            return grids[at][tuple(like(axis, grids[at]) for axis in where)]

        return self.candidates_among(list(map(self._presence, grids)), gather, conf)

    def candidates_among(
        self, presences: Sequence[Array], gather: Callable[[int, Where], Array], conf: float
    ) -> list[Candidates]:
        """From each grid's presence (B, A, H, W), and a function that gives the values of some of a grid's cells."""
        table, batch = self.table(presences), len(presences[0])
        # They are compared as logits, a little generously; NMS applies the exact threshold to the scores.
        floor = float(np.log(conf / (1 - conf))) - 1e-3 if 0 < conf < 1 else (conf - 0.5) * np.inf
        # One mask for all the grids, so that a device is waited for once.
        masks = to_numpy(join([(presence > floor).reshape(batch, -1) for presence in presences]))
        picked, images, rows, start = [], [], [], 0
        for at, presence in enumerate(presences):
            passed = masks[:, start : start + math.prod(presence.shape[1:])].reshape(presence.shape)
            flat = np.flatnonzero(passed)
            where = np.unravel_index(flat, passed.shape)
            picked.append(gather(at, where))
            images.append(where[0])
            rows.append(start + flat % passed[0].size)
            start += passed[0].size
        raw = to_float32(join(picked, 0))
        image, row = np.concatenate(images), np.concatenate(rows)

        cells = Cells(table.rows[row])
        boxes, scores = xywh2xyxy(self.coder.decode(raw, cells)), sigmoid(raw[:, self.coder.size :])
        keypoints = self.coder.keypoints(raw, cells) if self.has_keypoints else None
        found = Candidates(
            boxes, scores[:, 1:] * scores[:, :1] if self.objectness else scores, table.family[row], keypoints
        )
        if batch == 1:
            return [found]
        return [found.select(image == index) for index in range(batch)]

    def to_data(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Layout":
        maps = (
            PredictionMap(**{**m, "anchor": tuple(m["anchor"]), "offset": tuple(m["offset"])}) for m in data["maps"]
        )
        return cls(**{**data, "maps": tuple(maps)})
