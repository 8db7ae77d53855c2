"""Argument checks whose messages say what would be valid."""

import difflib
import math
import re
from collections.abc import Collection
from decimal import Decimal
from numbers import Integral

_COUNT = re.compile(r"(-?\d[\d_]*\.?\d*(?:e[+-]?\d{1,2})?) ?([kmgt]?)(i?b)?", re.IGNORECASE)


def choice(name: str, value: object, choices: Collection[str], *, listed: str = "") -> str:
    """Return the member of ``choices`` that ``value`` spells, in any letter case."""
    text = str(value).strip().lower()
    if text in choices:
        return text
    nearest = difflib.get_close_matches(text, choices, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise ValueError(f"Unknown {name} {value!r}.{hint} " + (listed or f"Choose from: {', '.join(choices)}."))


def parse_count(name: str, text: str, *, of_bytes: bool = False) -> int:
    """A whole number written as ``5000000``, ``5_000_000``, ``5e6`` or ``5M``; of bytes also ``5MB`` or ``5MiB``."""
    if (match := _COUNT.fullmatch(text.strip())) and (of_bytes or not match[3]):
        base = 1024 if (match[3] or "").lower() == "ib" else 1000
        count = Decimal(match[1]) * base ** " kmgt".index(match[2].lower() or " ")
        if count == int(count) or base == 1024:
            return int(count)
    examples = "50MB, 1.5GB or 5e7" if of_bytes else "200, 5e6 or 5M"
    raise ValueError(f"{name} must be one whole number, such as {examples}, not {text!r}.")


def whole_number(name: str, value: object, low: float = 1, high: float = math.inf) -> int:
    """Return ``value`` as an int in ``[low, high]``. A float such as ``5e6`` counts, as does text such as ``5M``."""
    if isinstance(value, str):
        value = parse_count(name, value)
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
