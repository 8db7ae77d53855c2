"""The settings that no row's label shows, because the rows agree on them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fmal_torchrl.config.presets import PRESETS
from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.core.options import flatten, from_dict
from fmal_torchrl.report.selection import BY_METHOD, Row, is_tuned


def shared_settings(rows: Sequence[Row]) -> dict[str, Any]:
    """Each has one value in all rows that read it."""
    found = defaultdict(list)
    for row in rows:
        for key, value in row.trials[0].settings.items():
            found[key].append(value)
    return {key: values[0] for key, values in found.items() if all(value == values[0] for value in values)}


def beyond_defaults(rows: Sequence[Row], preset: str) -> dict[str, Any]:
    """The shared built-in options that some row would not get from this preset and its method."""
    defaults, trials = flatten(from_dict(RunConfig, PRESETS[preset][1])), [row.trials[0] for row in rows]

    def is_default(key: str, value: Any) -> bool:
        if key in BY_METHOD:
            return all(is_tuned(trial, key) for trial in trials if key in trial.settings)
        return value == defaults.get(key, value)

    return {key: value for key, value in shared_settings(rows).items() if not is_default(key, value)}
