"""Classes and their thresholds as users give them: by name or by number."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from asymyolo.options import BEST, Confidence, confidence
from asymyolo.utils.datasets.class_lists import plain_name
from asymyolo.utils.errors import UserError, nearest


def class_number(given: object, names: Mapping[int, str], digits_are_names: bool = False) -> int:
    """Digits are a class's number, as in YOLOv5. With `digits_are_names` they are a name first, if a class has it."""
    text = str(int(float(given))) if isinstance(given, Real) and float(given).is_integer() else str(given).strip()
    if digits_are_names or not text.isdecimal():
        for form in (str, plain_name):
            if numbers := [number for number, name in names.items() if form(name) == form(text)]:
                return numbers[0]
    if not text.isdecimal():
        raise UserError(f"there is no class '{text}'; {nearest(text, names.values())}")
    if names and int(text) not in names:
        raise UserError(f"there is no class {text}; this model's classes are 0 to {len(names) - 1}")
    return int(text)


def class_numbers(given: Any, names: Mapping[int, str]) -> list[int]:
    """From one class or several."""
    several = [given] if isinstance(given, str | Real) or getattr(given, "ndim", 1) == 0 else given
    return [class_number(one.item() if hasattr(one, "item") else one, names) for one in several]


def _choices(given: Any) -> list[Confidence]:
    try:
        return [choice for part in _listed(given) for choice in confidence(part)]
    except ValueError as error:
        raise UserError(f"conf {given}: {error}") from error


def on_top_of(earlier: Any, given: Any) -> Any:
    """Thresholds that name only some classes leave the others as they were."""
    return given if any(name is None for name, _ in _choices(given)) else [*_listed(earlier), *_listed(given)]


def class_confidences(given: Any, names: Mapping[int, str], own: Sequence[float] | None, usual: float) -> np.ndarray:
    """A threshold for each class, or one for all.

    `given` is a number, "auto" for the model's `own`, a map from classes to numbers, or a list of any of those and
    of "class=number". A class that it does not name has its plain number or "auto", or else the `usual` threshold.
    """
    choices = _choices(given)
    general, *more = [value for name, value in choices if name is None] or [usual]
    if more:
        raise UserError(f"conf {given}: only one value can be for all classes; name the others, as in cat=0.4")
    if general == BEST and own is None:
        raise UserError(
            "these weights hold no thresholds, as only those that asymyolo has trained do (from 0.2); val.py's "
            "report.html gives them as a flag, such as --conf-thres cat=0.4 dog=0.6"
        )
    particular = {class_number(name, names, isinstance(name, str)): v for name, v in choices if name is not None}
    if general != BEST and not particular:
        return np.array([general], float)
    values = np.array(own if general == BEST else [general] * len(names), float)
    values[list(particular)] = list(particular.values())
    return values


def _listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]
