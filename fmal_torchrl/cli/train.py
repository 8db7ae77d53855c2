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
from fmal_torchrl.cli.overrides import load_config, load_sweep
from fmal_torchrl.runs.run import carry_out, run_name
from fmal_torchrl.runs.sweep import STOPPED, run_sweep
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
            if len(words) < len(arguments):
                jobs, launch = load_sweep(words)
                out = jobs[0].config.out or _new_folder("sweep")
                run_sweep(Path(out).expanduser().absolute(), jobs, launch)
                print(f"To compare them: {shlex.join(['fmal-report', out, '--out', f'{out}/report'])}")
            else:
                config = load_config(words)
                out = config.out = config.out or _new_folder(run_name(config))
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
