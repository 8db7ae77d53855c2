"""Argument checks whose messages say what would be valid."""

import difflib
import math
from collections.abc import Collection
from numbers import Integral


def choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return the member of ``choices`` that ``value`` spells, in any letter case."""
    text = str(value).strip().lower()
    if text in choices:
        return text
    nearest = difflib.get_close_matches(text, choices, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise ValueError(f"Unknown {name} {value!r}.{hint} Choose from: {', '.join(choices)}.")


def whole_number(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    """Return ``value`` as an int in ``[low, high]``. A float such as ``5e6`` counts as whole."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be a whole number {_span(low, high)}, not {value!r}.")
    return int(value)


def real_number(name: str, value: float, low: float = 0, high: float = math.inf) -> float:
    """Return ``value`` as a finite float in ``[low, high]``."""
    if not (math.isfinite(value) and low <= value <= high):
        raise ValueError(f"{name} must be a finite number {_span(low, high)}, not {value!r}.")
    return float(value)


def _span(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"
