"""Keyword arguments in Python, as the ``key=value`` words that they stand for."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fmal_torchrl.config.syntax import parse_values, written
from fmal_torchrl.core.user_code import address_for


def words_for(options: Mapping[str, Any], code: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Classes and callables get addresses, under which they are added to ``code``. None leaves an option out."""
    for name, value in options.items():
        key = (prefix + name).lower()
        if isinstance(value, Mapping) and key != "tasks":
            yield from words_for(value, code, f"{key}.")
        elif value is not None:
            yield f"{key}={_text(key, _plain(value, code))}"


def _plain(value: Any, code: dict[str, Any]) -> Any:
    if isinstance(value, Mapping):
        # A game could tell its tuple from a list, so that is left for _text to refuse.
        return {
            key: item if isinstance(item, tuple) and key != "score_range" else _plain(item, code)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(item, code) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return address_for(value, code) if callable(value) else value.item() if isinstance(value, np.generic) else value


def _text(key: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if key == "method" and isinstance(value, list):
        return "+".join(map(str, value))
    try:
        if parse_values(text := written(value)) == [value]:
            return text
    except ValueError:
        pass
    raise ValueError(
        f"{key} cannot be {value!r}, since a run stores its options. Pass numbers, text, lists and dicts; a class or "
        "function, not an instance; and a game's other arguments, such as tuples, with functools.partial."
    )
