"""The ``custom.*`` options of a user's methods."""

from collections.abc import Mapping
from dataclasses import Field
from typing import Any

from fmal_torchrl.config.values import typed_value
from fmal_torchrl.core.checks import choice
from fmal_torchrl.core.options import checked
from fmal_torchrl.methods.names import find_parts, short_name
from fmal_torchrl.methods.own_options import BUILT_IN, declared


def spellings(method: str) -> dict[str, list[tuple[str, Field[Any]]]]:
    """For each way to type one of its options, in lower case: the keys that it could mean, with their limits."""
    found: dict[str, list[tuple[str, Field[Any]]]] = {}
    for part, own in declared(find_parts(method)).items():
        for name, (key, spec) in own.items():
            for typed in () if key in BUILT_IN else (name, f"{short_name(part)}.{name}"):
                found.setdefault(f"custom.{typed}".lower(), []).append((key, spec))
    return found


def custom_values(method: str, given: Mapping[str, str], stored: Mapping[str, Any]) -> dict[str, Any]:
    """By name: the value that is given, or else the stored one, or else the default."""
    known, values = spellings(method), {}
    for key, spec in (meant for each in known.values() for meant in each):
        name = key.removeprefix("custom.")
        values[name] = stored_value(stored, name, spec.default)
    for typed in (key for key in given if key.startswith("custom.")):
        if not known:
            raise ValueError(f"{typed} is not an option of method={method}.")
        (key, spec), *others = known[choice("option", typed, known)]
        if others:
            raise ValueError(f"{typed} is an option of several methods. Write {key} or {others[0][0]}.")
        value = typed_value(key, kind := type(spec.default), given[typed])
        values[key.removeprefix("custom.")] = checked(key, value, kind, spec.metadata) if spec.metadata else value
    return values


def stored_value(stored: Mapping[str, Any], name: str, default: Any) -> Any:
    """In a config of format 1, methods that declared one name shared its value."""
    return stored.get(name, stored.get(name.partition(".")[2], default))
