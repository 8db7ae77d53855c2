"""From ``key=value`` words, as people type them, to checked configurations."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fmal_torchrl.checks import choice, parse_count
from fmal_torchrl.cli.config_file import read_config_file
from fmal_torchrl.cli.presets import DEFAULT_PRESET, PRESETS
from fmal_torchrl.config import LaunchConfig, RunConfig, check_options, options
from fmal_torchrl.methods.names import find_parts, name_of
from fmal_torchrl.runs.sweep import MOST_RUNS, Job
from fmal_torchrl.training.tasks import plan_sequence

_RUN_TYPES = {key: spec.type for key, spec, _ in options(RunConfig())}
_LAUNCH_TYPES = {key: spec.type for key, spec, _ in options(LaunchConfig())}
_NEVER_SWEPT = ("out", "continue_from", "experiment", "parent_run", "device")
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def load_config(words: Sequence[str] = ()) -> RunConfig:
    """The configuration that ``fmal-train`` would run with these arguments."""
    given = _read_words(words)
    if launching := [key for key in given if key in _LAUNCH_TYPES]:
        raise ValueError(f"{launching[0]} is an option of sweeps. Add -m, even for one run.")
    return _run_config(given)


def load_sweep(words: Sequence[str]) -> tuple[list[Job], LaunchConfig]:
    """A job for each combination of the values given with commas or as ``range(a,b)``, seed by seed."""
    given = _read_words(words)
    launch = _compose(LaunchConfig(), {}, {key: given.pop(key) for key in list(given) if key in _LAUNCH_TYPES})
    check_options(launch)
    choices = {key: _swept_values(key, given[key]) for key in sorted(given, key=lambda key: key != "seed")}
    if (count := math.prod(map(len, choices.values()))) > MOST_RUNS:
        raise ValueError(f"A sweep can have {MOST_RUNS} runs, and this has at least {count}. Split it.")
    runs = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    # A custom option goes only to the methods that have it, as long as one does.
    own = [_custom_defaults(run.get("method", RunConfig.method)) for run in runs]
    known = {key for defaults in own for key in defaults}
    runs = [{k: v for k, v in run.items() if k in mine or k not in known} for run, mine in zip(runs, own, strict=True)]
    return [Job(_run_config(run), run) for run in runs], launch


def _read_words(words: Sequence[str]) -> dict[str, str]:
    typed = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise ValueError(f"Cannot read {word!r}. Write options as key=value, and quote a list with spaces.")
        typed[_option_name(key)] = text.strip()
    from_file = read_config_file(Path(_unquoted(typed.pop("config")))) if "config" in typed else {}
    if "config" in map(_option_name, from_file):
        raise ValueError("A config file cannot name another with `config`.")
    return {_option_name(key): text.strip() for key, text in from_file.items()} | typed


def _option_name(key: str) -> str:
    key = key.strip().lstrip("+-")
    if key.lower().startswith("custom."):
        return key.lower()
    return choice("option", key, [*_RUN_TYPES, *_LAUNCH_TYPES, "config"], listed="See fmal-train --help.")


def _swept_values(key: str, text: str) -> list[str]:
    if key in _NEVER_SWEPT:
        return [text]
    if key != "tasks" and not text.startswith("range("):
        return [value.strip() for value in text.strip("[]").split(",")]
    try:
        override = OverridesParser.create().parse_override(f"{key}={text}")
    except HydraException as error:
        raise ValueError(f"Cannot read {key}={text}: {str(error).splitlines()[0]}.") from error
    if not override.is_sweep_override():
        return [text]
    values = list(itertools.islice(override.sweep_string_iterator(), MOST_RUNS + 1))
    if not values:
        raise ValueError(f"{key}={text} has no values.")
    if key == "tasks" and not all(value.startswith("[") for value in values):
        raise ValueError("In a sweep, write one sequence as 'tasks=[a,b]' and several as 'tasks=[a,b],[b,a]'.")
    return values


def _run_config(words: Mapping[str, str]) -> RunConfig:
    given = {key: text for key, text in words.items() if not key.startswith("custom.")}
    preset = choice("preset", given.pop("preset", DEFAULT_PRESET), PRESETS)
    config = _compose(RunConfig(preset=preset), PRESETS[preset][1], given)
    config.method = name_of(find_parts(config.method))
    custom = _custom_defaults(config.method)
    for key in sorted(words.keys() - given.keys() - {"preset"}):
        if not custom:
            raise ValueError(f"{key} is not an option of method={config.method}.")
        custom[key] = _typed(key, type(custom[choice("option", key, custom)]), words[key])
    config.custom = {key.removeprefix("custom."): value for key, value in custom.items()}
    config.check()
    plan_sequence(config)
    return config


def _custom_defaults(method: str) -> dict[str, Any]:
    return {f"custom.{name}": value for part in find_parts(method).values() for name, value in part.options.items()}


def _compose[Config: (RunConfig, LaunchConfig)](
    defaults: Config, preset: Mapping[str, Any], given: Mapping[str, str]
) -> Config:
    types = _RUN_TYPES | _LAUNCH_TYPES
    values = {key: _typed(key, types[key], text) for key, text in given.items()}
    ConfigStore.instance().store("fmal", OmegaConf.merge(OmegaConf.structured(defaults), preset))
    try:
        with initialize(version_base="1.3", config_path=None):
            overrides = [f"{key}={value}" for key, value in values.items() if types[key] is not str]
            config = OmegaConf.to_object(compose("fmal", overrides))
    except (HydraException, OmegaConfBaseException) as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise ValueError(
            f"Cannot read the options: {reason}. A list of tasks looks like "
            "'tasks=[starpilot,{game:coinrun,num_levels:50}]'."
        ) from error
    assert isinstance(config, type(defaults))
    # Paths and names bypass Hydra's grammar, in which commas, brackets and ${...} have meanings.
    for key, spec, owner in options(config):
        if key in values and spec.type is str:
            setattr(owner, spec.name, values[key])
    return config


def _typed(key: str, kind: Any, text: str) -> Any:
    if kind is str:
        return _unquoted(text)
    if kind is bool:
        return choice(f"value of {key}", text, _YES + _NO) in _YES
    if kind is int:
        return parse_count(key, text, of_bytes=key == "memory.budget")
    if kind is float:
        try:
            return float(text)
        except ValueError:
            raise ValueError(f"{key} must be one number, such as 0.01 or 5e-4, not {text!r}.") from None
    return text if text.startswith("[") else f"[{text}]"


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
