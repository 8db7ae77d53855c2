"""The settings that no row's label shows, because the rows agree on them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fmal_torchrl.config.presets import preset_config
from fmal_torchrl.core.options import flatten
from fmal_torchrl.report.selection import Row, defaults_by_method


def shared_settings(rows: Sequence[Row]) -> dict[str, Any]:
    """Each has one value in all rows that read it."""
    found = defaultdict(list)
    for row in rows:
        for key, value in row.trials[0].settings.items():
            found[key].append(value)
    return {key: values[0] for key, values in found.items() if all(value == values[0] for value in values)}


def beyond_defaults(rows: Sequence[Row], preset: str) -> dict[str, Any]:
    """The shared built-in options that some row would not get from this preset and its method."""
    of_preset, shared = flatten(preset_config(preset)), shared_settings(rows)
    changed = {
        key
        for trial in (row.trials[0] for row in rows)
        for key, default in (of_preset | defaults_by_method(trial)).items()
        if trial.settings.get(key, default) != default
    }
    return {key: value for key, value in shared.items() if key in changed}
