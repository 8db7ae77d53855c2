"""The options of a run that resumes or continues another: those that were not typed are the stored ones."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fmal_torchrl.config.code import require_typed
from fmal_torchrl.config.reading import build_config
from fmal_torchrl.config.schema import ONE_OFF, RunConfig
from fmal_torchrl.config.sequence import plan_sequence
from fmal_torchrl.config.syntax import unquoted, written
from fmal_torchrl.core.options import flatten, is_among
from fmal_torchrl.runs.extension import obstacles_to_continuing
from fmal_torchrl.runs.folder import differences, stored_config
from fmal_torchrl.training.checkpoints import Checkpoints

_IDENTITY = ("seed", "tasks")  # With the method, these pick a run from a folder of runs, and so are not inherited.


def resolve_options(given: Mapping[str, str]) -> RunConfig:
    """The configuration that ``fmal-train`` runs with these options."""
    out, source = (unquoted(given.get(key, "")) for key in ("out", "continue_from"))
    own = Path(out).expanduser()
    has_begun = Checkpoints(own).exist or (own / "results.json").exists()
    if out and (own / "config.json").is_file() and (has_begun or not source):
        return _inheriting(given, stored_config(own), f"out={out}")
    if not source:
        return build_config(given)
    folder = Path(source).expanduser()
    if (folder / "config.json").is_file():
        return _continuing(given, folder)
    return _continuing_one_of(given, folder)


def inherited_changes(config: RunConfig, given: Mapping[str, str]) -> list[str]:
    """The options that were not typed, and differ from today's defaults."""
    defaults = flatten(build_config({"preset": config.preset, "method": config.method}))
    return [
        f"{key}={written(value)}"
        for key, value in flatten(config).items()
        if key not in given and not is_among(key, (*ONE_OFF, "code")) and value != defaults.get(key)
    ]


def _inheriting(given: Mapping[str, str], stored: RunConfig, where: str) -> RunConfig:
    require_typed(stored, given, where)
    config = build_config(given, stored)
    if config.preset != stored.preset:
        raise ValueError(f"{where} holds a run of preset={stored.preset}, not preset={config.preset}.")
    return config


def _continuing(given: Mapping[str, str], source: Path, **own: Any) -> RunConfig:
    stored = replace(stored_config(source), **{key: getattr(RunConfig, key) for key in ONE_OFF} | own)
    return replace(_inheriting(given, stored, f"continue_from={source}"), continue_from=str(source))


def _continuing_one_of(given: Mapping[str, str], folder: Path) -> RunConfig:
    """The run that fits with the fewest inherited changes, and of those the longest."""
    sources = sorted(path.parent for path in folder.glob("*/config.json"))
    if not sources:
        raise ValueError(f"continue_from={folder} is neither a run nor a folder of runs.")
    typed = build_config(given)
    identity = {key: getattr(typed, key) for key in _IDENTITY}
    given = {"method": typed.method, **given}
    fitting, obstacles = [], {}
    for source in sources:
        try:
            config = _continuing(given, source, **identity)
            obstacles[source] = obstacles_to_continuing(source, config)
        except ValueError as error:
            obstacles[source] = [str(error).rstrip(".")]
        if not obstacles[source]:
            fitting.append(((len(differences(typed, config)), -len(plan_sequence(stored_config(source)))), config))
    if not fitting:
        nearest = min(sources, key=lambda source: len(obstacles[source]))  # It is likely the one that was meant.
        raise ValueError(f"Cannot continue from {nearest}: {'; '.join(obstacles[nearest])}.")
    first, *others = (config for rank, config in fitting if rank == min(rank for rank, _ in fitting))
    for other in others:
        if changed := differences(first, other):
            raise ValueError(
                f"Both {first.continue_from} and {other.continue_from} could be continued, and they differ in "
                f"{', '.join(changed)}. Give that option, or name one run."
            )
    return first
