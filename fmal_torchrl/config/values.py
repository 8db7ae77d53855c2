"""An option's value from its text."""

from typing import Any

from fmal_torchrl.config.syntax import parse_values, unquoted
from fmal_torchrl.core.checks import choice, parse_count

_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def typed_value(key: str, kind: Any, text: str) -> Any:
    if kind is str:
        return unquoted(text)
    if kind is bool:
        return choice(f"value of {key}", text, _YES + _NO) in _YES
    if kind is int:
        return parse_count(key, text, of_bytes=key == "memory.budget")
    if kind is float:
        try:
            return float(text)
        except ValueError:
            raise ValueError(f"{key} must be one number, such as 0.01 or 5e-4, not {text!r}.") from None
    values = task_values(text)
    if len(values) > 1 and any(isinstance(each, list) for each in values):
        raise ValueError(f"{key}={text} is several sequences. Add -m for a sweep.")
    return values[0] if values and isinstance(values[0], list) else values


def task_values(text: str) -> list[Any]:
    try:
        return parse_values(text)
    except ValueError as error:
        raise ValueError(
            f"Cannot read tasks={text[:200]}: {error}. A list of tasks looks like "
            "'tasks=[starpilot,{game:coinrun,num_levels:50}]'."
        ) from None
