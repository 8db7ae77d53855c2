"""Methods whose definition has changed: how their runs are marked, and how a run from before goes on."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from fmal_torchrl.memory.task_memory import TaskMemory

# Today's definition of each. Checkpoints and results did not record the first.
DEFINITIONS = {"der": "2", "online_ewc": "2", "fmal_plus": "3"}


def marks(method: str, definitions: Mapping[str, str]) -> dict[str, str]:
    """The settings that say under which definitions a method ran: ``1+2`` for a run that began under the first."""
    return {
        f"{name}.definition": definitions.get(name, "1") for name in re.split("[+ ]", method) if name in DEFINITIONS
    }


def outdated(settings: Mapping[str, Any]) -> dict[str, str]:
    """Those of a run's marks that are not today's."""
    current = {f"{name}.definition": mark for name, mark in DEFINITIONS.items()}
    return {key: value for key, value in settings.items() if value != current.get(key, value)}


def labelled(name: str, settings: Mapping[str, Any]) -> str:
    """A method's name, with any marks of an earlier definition."""
    return " ".join([name, *(f"({key}={mark})" for key, mark in outdated(settings).items())])


def has_old_merges(settings: Mapping[str, Any]) -> bool:
    return "fmal_plus.definition" in outdated(settings)


def had_smaller_memory(settings: Mapping[str, Any]) -> bool:
    """Whether the first ``fmal_plus``, whose memory was smaller, has had a part in a run with these marks."""
    return settings.get("fmal_plus.definition", "").startswith("1")


def trained_on(definitions: Mapping[str, str], parts: Collection[str]) -> dict[str, str]:
    """A run's definitions after these parts have taken a step under today's."""
    return {
        name: f"{mark}+{DEFINITIONS[name]}" if name in parts and not mark.endswith(DEFINITIONS[name]) else mark
        for name, mark in definitions.items()
    }


def merge_options(stored: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Up to format 3, a config has the teachers' share, and defaults that suited only the first ``fmal_plus``."""
    if f"{prefix}teacher_share" not in stored:
        return dict(stored)
    first = {"states": "8192", "steps": "2500", "batch_size": "24", "lr": "0.003"}
    retired = {prefix + key for key, default in first.items() if str(stored.get(prefix + key)) == default}
    return {key: value for key, value in stored.items() if key not in (*retired, f"{prefix}teacher_share")}


def renamed(part: str, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Up to format 3, EWC's anchors had another name."""
    return {"anchors": state["fisher"]} if part in ("ewc", "online_ewc") and "fisher" in state else state


def carry_over(parts: Mapping[str, Any], memory: TaskMemory, steps: int) -> None:
    """The first DER kept each task's final states. They stand for all that the reservoir was offered so far."""
    if "der" in parts and len(memory):
        parts["der"].reservoir.fill(memory[:].select("pixels", "logits"), offered=steps)
        if not any(part.stores_states for part in parts.values()):
            memory.empty()
