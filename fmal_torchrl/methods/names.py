"""From the text of ``method=`` to the classes that it combines."""

import functools
import pkgutil
import runpy
from collections.abc import Iterable

from fmal_torchrl.checks import choice
from fmal_torchrl.methods.base import Method
from fmal_torchrl.methods.clear import CLEAR
from fmal_torchrl.methods.consolidation import Consolidation
from fmal_torchrl.methods.ewc import EWC, OnlineEWC
from fmal_torchrl.methods.logit_matching import LogitMatching
from fmal_torchrl.methods.rehearsal import DarkExperienceReplay, Distillation, FeatureAttention, FeatureMatching
from fmal_torchrl.methods.specialists import Specialists

PARTS: dict[str, type[Method]] = {
    "fam": FeatureAttention,
    "fm": FeatureMatching,
    "distill": Distillation,
    "der": DarkExperienceReplay,
    "clear": CLEAR,
    "ewc": EWC,
    "online_ewc": OnlineEWC,
    "fmal_plus": Consolidation,
    "lm": LogitMatching,
    "specialists": Specialists,
}
ALIASES: dict[str, tuple[str, ...]] = {"fmal": ("fam", "lm"), "finetune": (), "fm_lm": ("fm", "lm")}
FINISHING = ("fmal_plus", "lm")  # These act only once all training is over.
METHODS = (*ALIASES, *PARTS)
USERS_PACKAGES = {"<run_path>"}  # What `__name__` starts with in the users' code that has been loaded.


def find_parts(text: str) -> dict[str, type[Method]]:
    """The parts of ``a+b+...`` by name, in an order that does not depend on how it was written."""
    names: set[str] = set()
    for word in map(str.strip, text.split("+")):
        name = word if ":" in word else choice("method", word.replace("-", "_"), METHODS)
        names.update(ALIASES.get(name, [name]))
    if "specialists" in names and len(names) > 1:
        raise ValueError("specialists share nothing between tasks, so they combine with no other method.")
    if {"ewc", "online_ewc"} <= names:
        raise ValueError("Choose one of ewc and online_ewc.")
    own = {name: _import_method(name) for name in sorted(names - PARTS.keys())}
    return own | {name: part for name, part in PARTS.items() if name in names}


def name_of(parts: Iterable[str]) -> str:
    """The one spelling of a combination."""
    parts = tuple(parts)
    return next((alias for alias, meaning in ALIASES.items() if meaning == parts), "+".join(parts))


def short_name(method: str) -> str:
    """With a user's own parts named by their class alone."""
    return "+".join(part.rpartition(":")[2] for part in method.split("+"))


@functools.cache
def _import_method(address: str) -> type[Method]:
    source, _, name = address.rpartition(":")
    if not source.endswith(".py"):
        USERS_PACKAGES.add(source.partition(".")[0])
    try:
        found = runpy.run_path(source).get(name) if source.endswith(".py") else pkgutil.resolve_name(address)
    except (ImportError, AttributeError, OSError) as error:
        raise ValueError(f"Cannot load the method {address}: {error}. Write file.py:Class or module:Class.") from error
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise ValueError(f"{source} has no subclass of fmal_torchrl.methods.Method named {name!r}.")
    return found
