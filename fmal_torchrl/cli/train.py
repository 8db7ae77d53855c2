"""``fmal-train``: one run of the recipe, or a sweep."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fmal_torchrl import recipe
from fmal_torchrl.cli.errors import explaining_failure
from fmal_torchrl.cli.help import help_text
from fmal_torchrl.config.reading import expand_sweep, read_words
from fmal_torchrl.config.syntax import unquoted
from fmal_torchrl.runs.job import STOPPED
from fmal_torchrl.runs.sweep import run_sweep
from fmal_torchrl.training.stopping import stopping_on_signals

_SWEEP_FLAGS = {"-m", "--multirun"}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    words = [word for word in arguments if word not in _SWEEP_FLAGS]
    with explaining_failure("fmal-train"):
        if {"-h", "--help"} & set(words):
            print(help_text())
            return
        try:
            given: dict[str, Any] = read_words(words)
            if len(words) < len(arguments):
                _sweep(given)
            else:
                recipe.train(**given)
        except KeyboardInterrupt as stop:
            print("fmal-train: stopped.", *getattr(stop, "__notes__", ()), file=sys.stderr)
            sys.exit(STOPPED)


def _sweep(given: Mapping[str, str]) -> None:
    out = unquoted(given.get("out", "")) or recipe.new_folder("sweep")
    with stopping_on_signals(), recipe.noting_how_to_go_on(out):
        run_sweep(Path(out).expanduser().absolute(), *expand_sweep(given))
    print(f"To compare them: {shlex.join(['fmal-report', out, '--out', f'{out}/report'])}")


if __name__ == "__main__":
    main()
