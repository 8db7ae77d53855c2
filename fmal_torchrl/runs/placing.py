"""Giving each run of a sweep its folder and its name."""

import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fmal_torchrl.config.schema import ONE_OFF, RunConfig
from fmal_torchrl.core.options import flatten, is_among
from fmal_torchrl.methods.names import short_name, without_folders
from fmal_torchrl.runs.folder import FREE_TO_CHANGE, check_folder, differences, stored_config
from fmal_torchrl.runs.job import Job
from fmal_torchrl.runs.stored_options import resolve_options


def place_runs(folder: Path, runs: Sequence[Mapping[str, str]]) -> list[Job]:
    """The distinct runs, each in the folder that already holds it, or else in one named after it."""
    configs = [resolve_options({key: text for key, text in run.items() if key != "out"}) for run in runs]
    values = [flatten(config) for config in configs]
    varied = [
        key
        for key in dict.fromkeys(key for run in runs for key in run)
        if key not in ONE_OFF
        and len({str(each.get(key, run.get(key))) for each, run in zip(values, runs, strict=True) if key in run}) > 1
    ]
    swept_setup = [key for key in varied if is_among(key, FREE_TO_CHANGE)]
    known: dict[Path, RunConfig] = {}
    for path in sorted(folder.glob("*/config.json")):
        with suppress(ValueError):  # Its own job will say what is wrong, without stopping the others.
            known[path.parent] = stored_config(path.parent)
    stored = set(known)
    placed: dict[Path, Job] = {}

    def are_same(first: RunConfig, second: RunConfig) -> bool:
        return (
            (without_folders(first.method), first.seed) == (without_folders(second.method), second.seed)
            and all(flatten(first)[key] == flatten(second)[key] for key in swept_setup)
            and not differences(first, second)
        )

    for run, config in zip(runs, configs, strict=True):
        own = {key: run[key] for key in varied if key in run}
        named = folder / _folder_name(config, own)
        out = next((path for path in (named, *known) if path in known and are_same(known[path], config)), named)
        words = {"name": _run_name(config, own), **run, "out": str(out)}
        if out in stored:
            try:
                check_folder(out, config := resolve_options(words))
            except ValueError as error:
                raise ValueError(f"{error} To add a value to a sweep, list it with the old one.") from error
        known.setdefault(out, config)
        placed.setdefault(out, Job(config, words))
    return list(placed.values())


def _folder_name(config: RunConfig, varied: Mapping[str, str]) -> str:
    rest = [f"{key}={text}" for key, text in varied.items() if key not in ("method", "seed")]
    name, short = (
        "-".join([named(config.method), f"seed{config.seed}", *rest]) for named in (without_folders, short_name)
    )
    plain = re.sub(r"[^\w.+=-]+", "_", short)[:100]
    return name if plain == name else f"{plain}-{zlib.crc32(name.encode()):08x}"


def _run_name(config: RunConfig, varied: Mapping[str, str]) -> str:
    """MLflow's list shows about 14 characters, so what varies comes first, and short values lead."""
    words = {"seed": f"s{config.seed}", "method": short_name(config.method), "preset": config.preset}
    order = sorted(varied, key=lambda key: {"seed": 0, "method": 2, "tasks": 3}.get(key, 1))
    leading = [words.get(key, varied[key]) for key in order]
    return " ".join([*leading, *(word for key, word in words.items() if key not in varied)])
