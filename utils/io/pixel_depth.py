"""The one rule by which an image of any depth becomes bytes. docs/datasets.md states it for users."""

import numpy as np

DEPTHS = (8, 10, 12, 14, 16)  # in bits. A 12-bit camera's values lie unscaled in a 16-bit file, which does not say so
LARGEST_FRACTION = 1.5  # floats up to here run from 0 to 1, with some overshoot
SLIGHTLY_NEGATIVE = -0.1  # as a part of the largest value: undershoot, and not a signed scale
NO_DATA = -9999  # maps mark missing pixels with this, or with less
STRAY_SHARE = 0.0002


def _range(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest, a few hot or dead pixels aside."""
    if not values.size:
        return 0.0, 0.0
    stray = max(int(values.size * STRAY_SHARE), 3) if values.size > 2000 else 0
    ordered = np.partition(values, (stray, values.size - 1 - stray))
    return float(ordered[stray]), float(ordered[-1 - stray])


def to_bytes(values: np.ndarray) -> np.ndarray:
    """White is the top of the smallest usual range that holds the image. If none does, its own range is used."""
    if values.dtype == np.uint8:
        return values
    is_fractional = values.dtype.kind in "fb"
    values = values.astype(np.float32)
    low, high = _range(values[np.isfinite(values) & (values > NO_DATA)])
    depth = next((bits for bits in DEPTHS if high < 2**bits * (1.1 if is_fractional else 1)), None)
    if depth is None or low < SLIGHTLY_NEGATIVE * abs(high):
        scaled = np.rint((values - low) * (255 / ((high - low) or 1)))
    elif is_fractional:
        scaled = np.rint(values * (255 if high <= LARGEST_FRACTION else 255 / (2**depth - 1)))
    else:
        scaled = values / 2 ** (depth - 8)  # cut off below, as dropping the lower bits would
    return np.nan_to_num(scaled, nan=0, posinf=255, neginf=0).clip(0, 255).astype(np.uint8)
