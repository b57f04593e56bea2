"""A head whose last convolution is left to the host, which applies it only to the cells that can pass the threshold.

With many classes, or three boxes of 64 values a cell, that convolution is up to a tenth of a nano model's time, and
nearly all of its output is thrown away. A graph of this kind gives three arrays for each level in its place: the
scores (B, A * K, H, W) before any pooling, the features (B, H, W, C), and the kernels (A, C + 1, V), whose last row is
the bias. The scores are the objectness, and the kernels give all of a cell's values; or, for a head with no
objectness, they are the classes, and the kernels give the box. Average pooling is linear, so a pooled cell is the
kernel applied to the mean of its two sources.
"""

from collections.abc import Sequence

import numpy as np

from asymyolo.models.layout import Layout, Where
from asymyolo.utils.general import Candidates
from asymyolo.utils.host_kernels import product


class DeferredHead:
    def __init__(self, layout: Layout, outputs: Sequence[np.ndarray]) -> None:
        self.layout, self.features, self.kernels = layout, outputs[1::3], outputs[2::3]
        self.anchors = len(layout.maps) // layout.levels
        self.steps = [(round(2 * m.offset[1]), round(2 * m.offset[0])) for m in layout.maps]  # to the second source
        self.scores = []  # (B, K, H, W) for each map
        unpooled = (own for level in outputs[::3] for own in np.split(level, self.anchors, axis=1))
        for planes, (down, across) in zip(unpooled, self.steps):
            height, width = planes.shape[2] - down, planes.shape[3] - across
            self.scores.append(
                (planes[..., :height, :width] + planes[..., down:, across:]) / 2 if down or across else planes
            )
        self.presences = [planes.max(1, keepdims=True) for planes in self.scores]

    def _values(self, at: int, where: Where) -> np.ndarray:
        (level, anchor), (down, across), (image, _, y, x) = divmod(at, self.anchors), self.steps[at], where
        (_, height, width, channels), kernel = self.features[level].shape, self.kernels[level][anchor]
        every, cells = self.features[level].reshape(-1, channels), (image * height + y) * width + x
        features, weights = every.take(cells, axis=0), kernel[:-1]
        if down or across:
            features += every.take(cells + down * width + across, axis=0)
            weights = weights / 2
        values = product(features, weights)
        values += kernel[-1]
        return values if self.layout.objectness else np.concatenate([values, self.scores[at][image, :, y, x]], axis=-1)

    def candidates(self, conf: float) -> list[Candidates]:
        return self.layout.candidates_among(self.presences, self._values, conf)

    def grids(self) -> list[np.ndarray]:
        """Every cell's values, a map at a time."""
        return [self._values(at, tuple(np.indices(presence.shape))) for at, presence in enumerate(self.presences)]
