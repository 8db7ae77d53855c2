"""From ``key=value`` words, as people type them, to checked configurations."""

import copy
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from fmal_torchrl.config.code import fingerprints, require_typed
from fmal_torchrl.config.custom import custom_values, spellings
from fmal_torchrl.config.file import read_config_file
from fmal_torchrl.config.presets import DEFAULT_PRESET, preset_config
from fmal_torchrl.config.schema import ONE_OFF, RunConfig
from fmal_torchrl.config.sections import LaunchConfig
from fmal_torchrl.config.sequence import plan_sequence
from fmal_torchrl.config.syntax import unquoted, written
from fmal_torchrl.config.values import task_values, typed_value
from fmal_torchrl.core.checks import choice
from fmal_torchrl.core.options import check_options, is_among, options
from fmal_torchrl.methods.names import is_built_in, name_of, part_names
from fmal_torchrl.methods.own_options import BUILT_IN, own_defaults
from fmal_torchrl.methods.redefined import merge_options
from fmal_torchrl.models.cnns import network_name

MOST_RUNS = 1000  # Slurm's usual limit for an array.
_RUN_OPTIONS = [key for key, _, _ in options(RunConfig())]
_LAUNCH_OPTIONS = [key for key, _, _ in options(LaunchConfig())]
_NEVER_SWEPT = (*ONE_OFF, "experiment", "device")


def read_words(words: Sequence[str]) -> dict[str, str]:
    """The text of each option that is given, on the command line or in its ``config`` file."""
    typed = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise ValueError(f"Cannot read {word!r}. Write options as key=value, and quote a list with spaces.")
        typed[_option_name(key)] = text.strip()
    path = unquoted(typed.pop("config")) if "config" in typed else None
    from_file = {} if path is None else read_config_file(Path(path))
    if from_file.pop("format_version", None):  # A run's config.json.
        from_file = {key: text for key, text in from_file.items() if not is_among(key, (*ONE_OFF, "code"))}
        from_file = merge_options(from_file, "consolidate.")
        _assign(stored := RunConfig(), from_file)
        require_typed(stored, typed, f"config={path}")
    if "config" in map(_option_name, from_file):
        raise ValueError("A config file cannot name another with `config`.")
    return {_option_name(key): text.strip() for key, text in from_file.items()} | typed


def build_config(given: Mapping[str, str], stored: RunConfig | None = None) -> RunConfig:
    """The options that are not ``given`` come from ``stored``, or without it from the preset."""
    if launching := [key for key in given if key in _LAUNCH_OPTIONS]:
        raise ValueError(f"{launching[0]} is an option of sweeps. Add -m, even for one run.")
    of_preset = preset_config(given.get("preset", DEFAULT_PRESET))
    config = copy.deepcopy(stored or of_preset)
    _assign(config, given)
    config.preset = stored.preset if stored and "preset" not in given else of_preset.preset
    config.edited_code = config.edited_code if "edited_code" in given else RunConfig.edited_code
    config.method, config.network = name_of(part_names(config.method)), network_name(config.network)
    _take_own_defaults(config, given, stored)
    config.custom = custom_values(config.method, given, config.custom)
    config.check()
    plan_sequence(config)
    config.code = fingerprints(config)
    return config


def expand_sweep(given: Mapping[str, str]) -> tuple[list[dict[str, str]], LaunchConfig]:
    """Each combination of the values given with commas or as ``range(a,b)``, seed by seed."""
    _assign(launch := LaunchConfig(), given)
    check_options(launch)
    keys = sorted((key for key in given if key not in _LAUNCH_OPTIONS), key=lambda key: key != "seed")
    choices = {key: _swept_values(key, given[key]) for key in keys}
    if (count := math.prod(map(len, choices.values()))) > MOST_RUNS:
        raise ValueError(f"A sweep can have {MOST_RUNS} runs, and this has at least {count}. Split it.")
    runs = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    # A custom option goes only to the methods that have it, as long as one does.
    own = [spellings(run.get("method", RunConfig.method)) for run in runs]
    known = {key for mine in own for key in mine}
    runs = [{k: v for k, v in run.items() if k in mine or k not in known} for run, mine in zip(runs, own, strict=True)]
    return runs, launch


def _take_own_defaults(config: RunConfig, given: Mapping[str, str], stored: RunConfig | None) -> None:
    """A stored value stays, unless it was only the default of the stored method and this run has another."""
    now = own_defaults(config.method)
    # A stored config may name a user's file, which is never run for that.
    before = now if stored and stored.method == config.method else {}
    before |= own_defaults(stored.method) if stored and is_built_in(stored.method) else {}
    for key, spec, owner in options(config):
        if key in BUILT_IN and key not in given and getattr(owner, spec.name) == before.get(key, spec.default):
            setattr(owner, spec.name, now.get(key, spec.default))


def _option_name(key: str) -> str:
    key = key.strip().lstrip("+-")
    if key.lower().startswith("custom."):
        return key.lower()
    return choice("option", key, [*_RUN_OPTIONS, *_LAUNCH_OPTIONS, "config"], listed="See fmal-train --help.")


def _swept_values(key: str, text: str) -> list[str]:
    if key in _NEVER_SWEPT:
        return [text]
    if key == "tasks":
        sequences = task_values(text)
        if len(sequences) > 1 and not all(isinstance(each, list) for each in sequences):
            raise ValueError("In a sweep, write one sequence as 'tasks=[a,b]' and several as 'tasks=[a,b],[b,a]'.")
        return [written(each) for each in sequences] or [text]
    if not (match := re.fullmatch(r"range\((.*)\)", text, re.IGNORECASE)):
        return [value.strip() for value in text.strip("[]").split(",")]
    try:
        bounds = [Decimal(bound) for bound in match[1].split(",")]
        start, stop, step = [Decimal(0)] * (len(bounds) == 1) + bounds + [Decimal(1)] * (len(bounds) < 3)
        count = min(math.ceil((stop - start) / step), MOST_RUNS + 1)
    except ArithmeticError, ValueError:
        raise ValueError(f"Cannot read {key}={text}. Write range(start,stop) or range(start,stop,step).") from None
    if count < 1:
        raise ValueError(f"{key}={text} has no values.")
    return [str(start + index * step) for index in range(count)]


def _assign(config: Any, given: Mapping[str, str]) -> None:
    for key, spec, owner in options(config):
        if key in given:
            setattr(owner, spec.name, typed_value(key, spec.type, given[key]))
