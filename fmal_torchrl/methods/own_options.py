"""The options that methods declare, and the names under which a run knows them."""

from collections.abc import Mapping
from dataclasses import Field, field
from typing import Any

from fmal_torchrl.core.options import flatten, is_among
from fmal_torchrl.methods.base import Method
from fmal_torchrl.methods.names import PARTS, find_parts, short_name

type Parts = Mapping[str, type[Method]]
BUILT_IN = {key: spec for part in PARTS.values() for key, spec in part.options.items()}
_RECORDING = {"memory.budget", "memory.episodes", "memory.frame_bytes", "memory.selection"}


def declared(parts: Parts) -> dict[str, dict[str, tuple[str, Field[Any]]]]:
    """For each part and each of its options: the run's key for that option, and its default and limits.

    A user's option is ``custom.NAME``, or ``custom.Class.NAME`` where two parts have that name.
    """
    names = [name.lower() for part in parts.values() for name in part.options]

    def entry(part: str, name: str, spec: Any) -> tuple[str, Field[Any]]:
        spec = spec if isinstance(spec, Field) else field(default=spec)
        if not isinstance(spec.default, int | float | str):
            raise ValueError(f"The option {name!r} of {part} needs a number, text, True or False as its default.")
        if name in BUILT_IN:
            return name, spec
        return f"custom.{f'{short_name(part)}.' * (names.count(name.lower()) > 1)}{name}", spec

    found = {
        part: {
            name.rpartition(".")[2] if name in BUILT_IN else name: entry(part, name, spec)
            for name, spec in kind.options.items()
        }
        for part, kind in parts.items()
    }
    keys = [key.lower() for own in found.values() for key, _ in own.values() if key not in BUILT_IN]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"Two methods have the option {repeated[0]}. Rename one's class or option.")
    return found


def own_defaults(method: str) -> dict[str, Any]:
    """The options whose default is another under this method."""
    parts = find_parts(method)
    defaults = {
        key: value for name, kind in parts.items() for key, value in kind.defaults(parts.keys() - {name}).items()
    }
    if unknown := sorted(defaults.keys() - BUILT_IN.keys()):
        raise ValueError(f"defaults() of method={method} names {unknown[0]}, which is no option of a built-in method.")
    return defaults


def deciding_settings(config: Any, parts: Parts, among: Parts | None = None) -> dict[str, Any]:
    """The options outside the protocol that the results of ``parts`` depend on, as parts of ``among``."""
    read = set() if any(kind.starts_fresh for kind in parts.values()) else {"fresh_outputs"}
    own = declared(among or parts)
    for name, kind in parts.items():
        read |= {*kind.reads, f"code.{name}", *(key for key, _ in own[name].values())}
        read |= _RECORDING if kind.stores_states else set()
        read |= {"memory.budget"} if kind.has_own_store else set()
    return {key: value for key, value in flatten(config).items() if is_among(key, read)}
