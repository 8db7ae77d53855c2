"""The options that name a user's code. It runs only if it was typed, and never because a stored file names it."""

import shlex
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.config.sequence import plan_sequence
from fmal_torchrl.config.syntax import written
from fmal_torchrl.core.fingerprints import fingerprint
from fmal_torchrl.core.user_code import identity, is_address, load, normalised
from fmal_torchrl.envs.tasks import OtherTask, Task
from fmal_torchrl.methods.names import part_names

_WHAT = {"method": "method", "network": "network", "tasks": "game"}
_BEFORE_RUNNING: dict[str, str] = {}


def addresses(config: RunConfig) -> dict[str, str]:
    """Each address in ``config``, with the option that it is in."""
    found = dict.fromkeys(part_names(config.method), "method") | {config.network: "network"}
    found |= {task.code: "tasks" for _, task in plan_sequence(replace(config, cycles=1))}
    return {address: key for address, key in found.items() if is_address(address)}


def fingerprints(config: RunConfig) -> dict[str, str]:
    found: dict[str, str] = {}
    for address, key in addresses(config).items():
        if not address.startswith("gym:"):
            mark = fingerprint(load(address, _WHAT[key]))
            mark = _BEFORE_RUNNING.get(mark, mark)
            if found.setdefault(identity(address), mark) != mark:
                raise ValueError(f"Two different files give {identity(address)}. Rename one.")
    return found


@contextmanager
def overlooking_own_changes(config: RunConfig) -> Iterator[None]:
    """Code that fills a global cache as it runs has not been edited."""
    loaded = [
        (load(each, "code"), config.code[identity(each)]) for each in addresses(config) if identity(each) in config.code
    ]
    try:
        yield
    finally:
        _BEFORE_RUNNING.update({fingerprint(definition): mark for definition, mark in loaded})


def require_typed(stored: RunConfig, typed: Collection[str], where: str) -> None:
    if untyped := {key for key in addresses(stored).values() if key not in typed}:
        words = " ".join(f"{key}={written(getattr(stored, key))}" for key in sorted(untyped))
        raise ValueError(f"{where} ran {words}. A stored file never runs code, so give that again.")


class TypedCode:
    """The addresses that a user typed for a finished run, to stand in for the stored ones."""

    def __init__(self, typed: Iterable[str], stored_fingerprints: Mapping[str, str]) -> None:
        self._typed = {identity(address): normalised(address) for address in typed}
        for name in self._typed.keys() & stored_fingerprints.keys():
            if fingerprint(load(self._typed[name], "code")) != stored_fingerprints[name]:
                print(f"Warning: {name} has been edited since this run.", file=sys.stderr)

    def require(self, network: str, tasks: Iterable[Task]) -> None:
        needed = dict.fromkeys(each for each in (network, *(task.code for task in tasks)) if is_address(each))
        if any(identity(each) not in self._typed for each in needed):
            raise ValueError(f"A stored file never runs code. Name the run's own with --code {shlex.join(needed)}")

    def network(self, stored: str) -> str:
        return self._instead_of(stored) if is_address(stored) else stored

    def task(self, stored: Task) -> Task:
        if isinstance(stored, OtherTask) and stored.code:
            return replace(stored, game=self._instead_of(stored.code))
        return stored

    def _instead_of(self, stored: str) -> str:
        self.require(stored, ())
        return self._typed[identity(stored)]
