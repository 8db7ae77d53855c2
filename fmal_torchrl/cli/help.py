"""The text of ``fmal-train --help``."""

import textwrap
from typing import Any

from fmal_torchrl.cli.overrides import load_config
from fmal_torchrl.cli.presets import DEFAULT_PRESET, PRESETS
from fmal_torchrl.config import flatten, options
from fmal_torchrl.envs.games import GAMES

_INTRODUCTION = """\
Train one agent on a sequence of Procgen tasks, and log the run to MLflow.

Usage: fmal-train [KEY=VALUE ...]
       fmal-train preset=paper method=fmal seed=1 'tasks=[starpilot,coinrun]' steps_per_task=1e6 out=runs/a
"""


def help_text() -> str:
    configs = {name: load_config([f"preset={name}"]) for name in PRESETS}
    values = {name: flatten(config) for name, config in configs.items()}
    lines = [_INTRODUCTION, "Presets:", *(f"  {name:8}{purpose}" for name, (purpose, _) in PRESETS.items())]
    lines += [
        "",
        f"Options, with their defaults under preset={DEFAULT_PRESET} and where other presets differ:",
    ]
    for key, spec, _ in options(configs[DEFAULT_PRESET]):
        presets_by_value: dict[str, list[str]] = {}
        for name in PRESETS:
            presets_by_value.setdefault(_typed(values[name][key]), []).append(name)
        default = _typed(values[DEFAULT_PRESET][key])
        others = [f"{', '.join(names)}: {value}" for value, names in presets_by_value.items() if value != default]
        choices = f" One of: {', '.join(spec.metadata['choices'])}." if spec.metadata["choices"] else ""
        lines += [f"  {key}={default}", _indented(spec.metadata["meaning"] + choices)]
        if others and key != "preset":
            lines.append(_indented(f"({'; '.join(others)})"))
    return "\n".join([*lines, "", "Games:", _indented(", ".join(GAMES))])


def _typed(value: Any) -> str:
    return f"[{','.join(value)}]" if isinstance(value, list) else str(value).lower()


def _indented(text: str) -> str:
    return textwrap.fill(text, 110, initial_indent=" " * 6, subsequent_indent=" " * 6)
