"""``fmal-train``: one run of the recipe, or a sweep."""

import secrets
import shlex
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import torch

from fmal_torchrl.cli.errors import explaining_failure
from fmal_torchrl.cli.help import help_text
from fmal_torchrl.config.reading import expand_sweep, read_words
from fmal_torchrl.config.syntax import unquoted
from fmal_torchrl.methods.names import short_name
from fmal_torchrl.runs.job import STOPPED
from fmal_torchrl.runs.run import carry_out
from fmal_torchrl.runs.stored_options import inherited_changes, resolve_options
from fmal_torchrl.runs.sweep import run_sweep
from fmal_torchrl.training.hardware import keep_freed_memory
from fmal_torchrl.training.stopping import stopping_on_signals

_SWEEP_FLAGS = {"-m", "--multirun"}


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
    if {"-h", "--help"} & set(arguments):
        with explaining_failure("fmal-train"):
            print(help_text())
        return
    words = [word for word in arguments if word not in _SWEEP_FLAGS]
    with explaining_failure("fmal-train"), stopping_on_signals():
        out = ""
        try:
            given = read_words(words)
            if len(words) < len(arguments):
                out = unquoted(given.get("out", "")) or _new_folder("sweep")
                run_sweep(Path(out).expanduser().absolute(), *expand_sweep(given))
                print(f"To compare them: {shlex.join(['fmal-report', out, '--out', f'{out}/report'])}")
            else:
                config = resolve_options(given)
                name = f"{config.preset}-{short_name(config.method)}-seed{config.seed}"
                out = config.out = config.out or _new_folder(name)
                if changes := inherited_changes(config, given):
                    print(f"Stored options that differ from today's defaults: {' '.join(changes)}", file=sys.stderr)
                if config.threads:
                    torch.set_num_threads(config.threads)
                keep_freed_memory()
                carry_out(config)
        except KeyboardInterrupt:
            advice = f" To go on, repeat the command with {shlex.quote(f'out={out}')}." if out else ""
            print(f"fmal-train: stopped.{advice}", file=sys.stderr)
            sys.exit(STOPPED)


def _new_folder(name: str) -> str:
    return f"runs/{datetime.now():%Y%m%d-%H%M%S}-{name}-{secrets.token_hex(2)}"


if __name__ == "__main__":
    main()
