"""Users' classes and functions, by address: ``file.py:name`` or ``module:name``."""

import functools
import os
import pkgutil
import re
import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path, PurePath
from typing import Any

USERS_PACKAGES = {"<run_path>"}  # What `__name__` starts with in the users' code that has been loaded.
_GIVEN: ContextVar[Mapping[str, Any]] = ContextVar("given")


def is_address(text: str) -> bool:
    return ":" in text


def normalised(address: str) -> str:
    """One spelling for a file: relative if it is under the working folder."""
    source, _, name = address.rpartition(":")
    if not source.endswith(".py"):
        return address
    path = Path(source).expanduser().resolve()
    with suppress(ValueError):
        path = path.relative_to(Path.cwd())
    return f"{path.as_posix()}:{name}"


def identity(address: str) -> str:
    """Without the file's folder, which depends on where a command is run. Fingerprints tell namesakes apart."""
    source, _, name = address.rpartition(":")
    return f"{PurePath(source).name}:{name}" if source.endswith(".py") else address


def load(address: str, what: str) -> Any:
    """Runs the code at ``address``, so it must come from the user and never from a stored file."""
    if address in (given := _GIVEN.get({})):
        return given[address]
    source, _, name = address.rpartition(":")
    try:
        if not source.endswith(".py"):
            USERS_PACKAGES.add(source.partition(".")[0])
            _search_too(Path.cwd())
            return pkgutil.resolve_name(address)
        path = Path(source).expanduser().resolve()
        names = _run_file(path, path.read_bytes())
    except (ImportError, AttributeError, OSError) as error:
        raise ValueError(f"Cannot load the {what} {address}: {error}. Write file.py:name or module:name.") from error
    if name not in names:
        raise ValueError(f"Cannot load the {what} {address}: {source} defines no {name!r}.")
    return names[name]


def address_for(value: Any, given: dict[str, Any]) -> str:
    """Adds a class or callable to ``given``, under the address that a shell would know it by, if there is one."""
    named = _unwrapped(value)
    name = getattr(named, "__name__", type(named).__name__).strip("<>")
    source = named.__module__
    if source == "__main__":
        source = getattr(sys.modules[source], "__file__", source)
    first = normalised(f"{source}:{name}")
    mark = "#" if _unwrapped(given.get(first)) is named else "_"  # Only arguments tell those with a # apart.
    spellings = (first + f"{mark}{number}" * (number > 1) for number in range(1, len(given) + 2))
    address = next(each for each in spellings if given.get(each, value) is value)
    given[address] = value
    return address


@contextmanager
def giving(objects: Mapping[str, Any]) -> Iterator[None]:
    """In this block and thread, :func:`load` answers with these."""
    with _GIVEN.set(objects):
        yield


def without_arguments(address: str) -> str:
    return re.sub(r"#\d+$", "", address)


def _unwrapped(value: Any) -> Any:
    return value.func if isinstance(value, functools.partial) else value


@functools.cache
def _run_file(path: Path, content: bytes) -> dict[str, Any]:
    """``content`` is in the cache's key, so that an edited file runs again."""
    _search_too(path.parent)
    return runpy.run_path(os.fspath(path))


def _search_too(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
