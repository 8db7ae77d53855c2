"""From the text of ``method=`` to the classes that it combines."""

import difflib
import re
import warnings
from collections.abc import Iterable

from fmal_torchrl.core.checks import choice
from fmal_torchrl.core.user_code import identity, is_address, load, normalised
from fmal_torchrl.methods import (
    agem,
    clear,
    der,
    distill,
    ewc,
    experts,
    fam,
    fm,
    fmal_plus,
    gem,
    l2,
    lm,
    lwf,
    mas,
    online_ewc,
    packnet,
    pnc,
    progressive,
    si,
    specialists,
)
from fmal_torchrl.methods.base import Method
from fmal_torchrl.methods.rehearsal import Rehearsal

PARTS: dict[str, type[Method]] = {
    "fam": fam.FeatureAttention,
    "fm": fm.FeatureMatching,
    "distill": distill.Distillation,
    "der": der.DarkExperienceReplay,
    "clear": clear.CLEAR,
    "gem": gem.GradientEpisodicMemory,
    "agem": agem.AveragedGEM,
    "ewc": ewc.EWC,
    "online_ewc": online_ewc.OnlineEWC,
    "l2": l2.L2,
    "si": si.SynapticIntelligence,
    "mas": mas.MAS,
    "lwf": lwf.LwF,
    "pnc": pnc.ProgressAndCompress,
    "packnet": packnet.Packing,
    "progressive": progressive.Progressive,
    "fmal_plus": fmal_plus.Consolidation,
    "experts": experts.Experts,
    "lm": lm.LogitMatching,
    "specialists": specialists.Specialists,
}
ALIASES: dict[str, tuple[str, ...]] = {"fmal": ("fam", "lm"), "finetune": (), "fm_lm": ("fm", "lm")}
FINISHING = ("fmal_plus", "experts", "lm")  # These change what is delivered, and never the training.
_ALONE = ("pnc", "packnet", "progressive", "experts", "specialists")
METHODS = (*ALIASES, *PARTS)
_WORD = re.compile(r"[^+]*[/\\][^:]*:[^+]*|[^+]+")  # A folder's name may have a plus in it.


def part_names(method: str) -> list[str]:
    """The names and addresses in ``a+b+...``, in an order that does not depend on how it was written."""
    names: set[str] = set()
    for word in map(str.strip, _WORD.findall(method) or [method]):
        name = normalised(word) if is_address(word) else choice("method", word.replace("-", "_"), METHODS)
        names.update(ALIASES.get(name, [name]))
    if len(names) > 1 and (alone := next((name for name in _ALONE if name in names), None)):
        raise ValueError(f"Methods that choose which network plays, as {alone} does, combine with no other.")
    for rivals in (("ewc", "online_ewc"), ("gem", "agem")):
        if names >= {*rivals}:
            raise ValueError(f"Choose one of {' and '.join(rivals)}.")
    if len({*map(identity, names)}) < len(names):
        raise ValueError(f"method={method} has two parts with one file name and class name. Rename one.")
    return sorted(names - PARTS.keys(), key=identity) + [name for name in PARTS if name in names]


def find_parts(method: str) -> dict[str, type[Method]]:
    """The classes by name. This runs a user's code, which is named without its folder."""
    return {identity(name): PARTS.get(name) or _load_method(name) for name in part_names(method)}


def is_built_in(method: str) -> bool:
    """Only of a built-in method do we know which options it reads, and what it does to the network."""
    return not is_address(method)


def can_record_anew(method: str) -> bool:
    """Whether all that the method keeps follows from the networks after each task."""
    parts = find_parts(method).items() if is_built_in(method) else None
    return parts is not None and all(name in FINISHING or issubclass(kind, Rehearsal) for name, kind in parts)


def name_of(parts: Iterable[str]) -> str:
    """The one spelling of a combination."""
    parts = tuple(parts)
    return next((alias for alias, meaning in ALIASES.items() if meaning == parts), "+".join(parts))


def without_folders(method: str) -> str:
    return "+".join(map(identity, _WORD.findall(method)))


def short_name(method: str) -> str:
    """With a user's own parts named by their class alone."""
    return "+".join(word.rpartition(":")[2] for word in _WORD.findall(method))


def _load_method(address: str) -> type[Method]:
    found = load(address, "method")
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise ValueError(f"{address} is no subclass of fmal_torchrl.methods.Method.")
    hooks = [name for name in vars(Method) if getattr(found, name) is getattr(Method, name) and name[0] != "_"]
    for name in (name for name in vars(found) if not hasattr(Method, name) and name[0] != "_"):
        for hook in difflib.get_close_matches(name, hooks, n=1, cutoff=0.85):
            warnings.warn(f"Nothing calls {address}.{name}. Did you mean {hook}?", stacklevel=1)
    return found
