"""The text of ``fmal-train --help``."""

import math
import textwrap
from dataclasses import Field
from typing import Any

from fmal_torchrl.config.presets import DEFAULT_PRESET, PRESETS, preset_config
from fmal_torchrl.config.sections import LaunchConfig
from fmal_torchrl.config.syntax import written
from fmal_torchrl.core.options import flatten, options
from fmal_torchrl.envs.procgen.task import GAMES
from fmal_torchrl.methods.names import METHODS
from fmal_torchrl.methods.own_options import own_defaults

_INTRODUCTION = """\
Train one agent on a sequence of tasks, and log the run to MLflow.

Usage: fmal-train [-m] [config=FILE.yaml] [KEY=VALUE ...]
       fmal-train preset=paper method=fmal seed=1 'tasks=[starpilot,coinrun]' steps_per_task=1e6 out=runs/a
       fmal-train -m method=finetune,fmal seed=0,1,2 out=runs/sweep
"""


def help_text() -> str:
    configs = {name: preset_config(name) for name in PRESETS}
    values = {name: flatten(config) for name, config in configs.items()}
    of_methods = {name: own_defaults(name) for name in METHODS}
    lines = [_INTRODUCTION, "Presets:", *(f"  {name:14}{purpose}" for name, (purpose, _) in PRESETS.items())]
    lines += [
        "",
        f"Options, with their defaults under preset={DEFAULT_PRESET} and where other presets or methods differ:",
    ]
    for key, spec, _ in options(configs[DEFAULT_PRESET]):
        presets_by_value: dict[str, list[str]] = {}
        for name in PRESETS:
            presets_by_value.setdefault(_typed(values[name][key]), []).append(name)
        default = _typed(values[DEFAULT_PRESET][key])
        others = [f"{', '.join(names)}: {value}" for value, names in presets_by_value.items() if value != default]
        others += [f"method={name}: {_typed(own[key])}" for name, own in of_methods.items() if key in own]
        lines += _explained(key, spec, default)
        if others and key != "preset":
            lines.append(_indented(f"({'; '.join(others)})"))
    lines += ["", "With -m, every combination of the values given with commas or as range(a,b) is run:"]
    for key, spec, owner in options(LaunchConfig()):
        lines += _explained(key, spec, _typed(getattr(owner, spec.name)))
    lines += ["", "Methods:", _indented(", ".join(METHODS)), "", "Procgen's games:", _indented(", ".join(GAMES))]
    return "\n".join(lines)


def _explained(key: str, spec: Field[Any], default: str) -> list[str]:
    choices = f" One of: {', '.join(spec.metadata['choices'])}." if spec.metadata["choices"] else ""
    if spec.type is int and spec.metadata["high"] < math.inf:
        choices = f" At most {spec.metadata['high']:,}."
    return [f"  {key}={default}", _indented(spec.metadata["meaning"] + choices)]


def _typed(value: Any) -> str:
    return value if isinstance(value, str) else written(value)


def _indented(text: str) -> str:
    return textwrap.fill(text, 110, initial_indent=" " * 6, subsequent_indent=" " * 6, break_on_hyphens=False)
