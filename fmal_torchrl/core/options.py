"""Options as the fields of nested dataclasses."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import Field, field, fields, is_dataclass
from typing import Any

from fmal_torchrl.core.checks import choice, real_number, whole_number

MOST_EPISODES, LARGEST_BATCH = 100_000, 65_536


def option(default: Any, meaning: str, *, low: float = 0, high: float = math.inf, choices: Any = ()) -> Any:
    """A field with its line of help, and the bounds of a number or the choices of a word."""
    metadata = {"meaning": meaning, "low": low, "high": high, "choices": choices}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    """So that an option has the default of the argument that it becomes."""
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def options(config: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """Each option's dotted name, its field, and the dataclass that holds its value."""
    for spec in fields(config):
        if is_dataclass(value := getattr(config, spec.name)):
            yield from options(value, f"{prefix}{spec.name}.")
        elif spec.metadata:
            yield prefix + spec.name, spec, config


def check_options(config: Any) -> None:
    for key, spec, owner in options(config):
        setattr(owner, spec.name, checked(key, getattr(owner, spec.name), spec.type, spec.metadata))


def checked(key: str, value: Any, kind: Any, limits: Mapping[str, Any]) -> Any:
    """Refuses an impossible value, and brings a word to lower case."""
    if limits["choices"]:
        return choice(key, value, limits["choices"])
    if kind in (int, float):
        return (whole_number if kind is int else real_number)(key, value, limits["low"], limits["high"])
    return value


def flatten(config: Any) -> dict[str, Any]:
    """The values of all options by dotted name, and the entries of the fields that are dictionaries."""
    values = {key: getattr(owner, spec.name) for key, spec, owner in options(config)}
    tables = {name: table for name, table in vars(config).items() if isinstance(table, dict)}
    return values | {f"{name}.{key}": value for name, table in tables.items() for key, value in table.items()}


def is_among(key: str, keys_and_sections: Collection[str]) -> bool:
    return key in keys_and_sections or key.partition(".")[0] in keys_and_sections


def from_dict(kind: Any, values: Mapping[str, Any]) -> Any:
    """Undo ``asdict``. Options that ``values`` lacks take their defaults."""
    sections = {spec.name: spec.type for spec in fields(kind) if is_dataclass(spec.type)}
    return kind(**{key: from_dict(sections[key], item) if key in sections else item for key, item in values.items()})
