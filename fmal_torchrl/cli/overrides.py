"""From ``key=value`` words, as people type them, to a checked configuration."""

import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fmal_torchrl.checks import choice
from fmal_torchrl.cli.presets import DEFAULT_PRESET, PRESETS
from fmal_torchrl.config import RunConfig, options

_COUNT = re.compile(r"(-?\d[\d_]*\.?\d*(?:e\+?\d{1,2})?)([km]?)", re.IGNORECASE)
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6}
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def load_config(words: Sequence[str] = ()) -> RunConfig:
    """The configuration that ``fmal-train`` would run with these arguments."""
    types = {key: spec.type for key, spec, _ in options(RunConfig())}
    given = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise ValueError(f"Cannot read {word!r}. Write options as key=value, and quote a list with spaces.")
        given[choice("option", key.lstrip("+-"), types)] = text.strip()
    preset = choice("preset", given.pop("preset", DEFAULT_PRESET), PRESETS)
    # Paths and names bypass Hydra's grammar, in which commas, brackets and ${...} have meanings.
    words_and_paths: dict[str, Any] = {key: _unquoted(given.pop(key)) for key in list(given) if types[key] is str}
    overrides = [f"{key}={_as_hydra_reads_it(key, types[key], text)}" for key, text in given.items()]
    ConfigStore.instance().store(
        "fmal_run", OmegaConf.merge(OmegaConf.structured(RunConfig(preset=preset)), PRESETS[preset][1])
    )
    try:
        with initialize(version_base="1.3", config_path=None):
            config = OmegaConf.to_object(compose("fmal_run", overrides))
    except (HydraException, OmegaConfBaseException) as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise ValueError(
            f"Cannot read the options: {reason}. A list of tasks looks like "
            "'tasks=[starpilot,{game:coinrun,num_levels:50}]'."
        ) from error
    assert isinstance(config, RunConfig)
    config = replace(config, **words_and_paths)
    config.check()
    return config


def _as_hydra_reads_it(key: str, kind: Any, text: str) -> str:
    if kind is bool:
        return str(choice(f"value of {key}", text, _YES + _NO) in _YES)
    if kind is int:
        match = _COUNT.fullmatch(text)
        count = match and Decimal(match[1]) * _MULTIPLES[match[2].lower()]
        if count is None or count != int(count):
            raise ValueError(f"{key} must be one whole number, such as 200, 5e6 or 5M, not {text!r}.")
        return str(int(count))
    if kind is float:
        try:
            return repr(float(text))
        except ValueError:
            raise ValueError(f"{key} must be one number, such as 0.01 or 5e-4, not {text!r}.") from None
    return text if text.startswith("[") else f"[{text}]"


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
