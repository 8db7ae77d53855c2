"""Telling whether a user's code is still what a run began with."""

import dis
import functools
import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

_LIBRARIES = (*(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))
_LAYOUT = {"__doc__", "__firstlineno__", "__module__", "__qualname__"}  # What the body of a class stores by itself.


def fingerprint(definition: Any) -> str:
    """A hash of a class or callable, with the user's other definitions and the constants that it refers to.

    It is taken from the code in memory, so comments, layout and the rest of a file do not count.
    """
    package = str(getattr(definition, "__module__", "")).partition(".")[0]
    pieces = _pieces(definition, "" if package == "fmal_torchrl" else package, {})
    return hashlib.sha256("\n".join(pieces).encode(errors="replace")).hexdigest()[:8]


def _pieces(value: Any, package: str, seen: dict[int, Any]) -> Iterator[str]:
    if value is None or isinstance(value, int | float | str | bytes | Path | np.generic):
        yield repr(value)
    elif isinstance(value, Tensor | np.ndarray):
        yield str(value.tolist())
    elif isinstance(value, set | frozenset):
        yield from sorted("".join(_pieces(item, package, seen)) for item in value)
    elif id(value) not in seen:
        seen[id(value)] = value  # This also keeps its id from being reused.
        for part in _parts(value, package):
            yield from _pieces(part, package, seen)


def _parts(value: Any, package: str) -> list[Any]:
    match value:
        case list() | tuple():
            return [*value]
        case dict():
            return [*value, *value.values()]
        case CodeType():
            steps = [step for step in dis.get_instructions(value) if step.opname not in ("NOP", "EXTENDED_ARG")]
            pairs = zip(steps, [*steps[1:], steps[0]], strict=True)
            kept = (step for step, following in pairs if _LAYOUT.isdisjoint((_stored(step), _stored(following))))
            return [(step.opname, step.argval) for step in kept]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case staticmethod() | classmethod() | MethodType():
            return [value.__func__, getattr(value, "__self__", None)]
        case property():
            return [value.fget]
        case FunctionType() if _is_users(value.__module__, package):
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *_referred_to(value, package)]
        case type() if _is_users(value.__module__, package):
            body = {name: item for name, item in vars(value).items() if callable(item) or not name.startswith("__")}
            return [*value.__bases__, {name: item for name, item in body.items() if "annotate" not in name}]
        case FunctionType() | type() | ModuleType():
            return [value.__name__, getattr(value, "__wrapped__", None)]
    if isinstance(value, SimpleNamespace) or _is_users(type(value).__module__, package):
        return [type(value), getattr(value, "__dict__", None)]
    # A library's object, such as a slice, a space or a layer, counts as it prints itself.
    return [type(value), re.sub(r"0x[0-9a-fA-F]+", "", repr(value)), getattr(value, "__wrapped__", None)]


def _stored(step: dis.Instruction) -> str:
    return step.argval if step.opname == "STORE_NAME" else ""


def _referred_to(function: FunctionType, package: str) -> list[Any]:
    steps: list[dis.Instruction] = []
    codes = [function.__code__]
    for code in codes:
        steps += dis.get_instructions(code)
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    found = [function.__globals__.get(step.argval) for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    found += [cell.cell_contents for cell in function.__closure__ or ()]
    modules = [each for each in found if isinstance(each, ModuleType) and _is_users(each.__name__, package)]
    return found + [vars(module).get(step.argval) for module in modules for step in steps if step.opname == "LOAD_ATTR"]


def _is_users(module: str | None, package: str) -> bool:
    if str(module).partition(".")[0] in (package, "__main__", "<run_path>"):
        return True
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    return file is not None and not file.startswith(_LIBRARIES)
