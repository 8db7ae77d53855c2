"""The recipe's one door, for Python and for the command line."""

import fmal_torchrl.core.openmp  # noqa: F401

# isort: split
import os
import secrets
import shlex
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fmal_torchrl.config.arguments import words_for
from fmal_torchrl.config.code import overlooking_own_changes
from fmal_torchrl.config.reading import read_words
from fmal_torchrl.core.modules import plain_modes
from fmal_torchrl.core.seeding import private_random_stream
from fmal_torchrl.core.user_code import giving
from fmal_torchrl.methods.names import short_name
from fmal_torchrl.report.selection import Found, find_in_folders
from fmal_torchrl.results.results import Evaluation, Results, frame_of
from fmal_torchrl.runs.run import carry_out
from fmal_torchrl.runs.stored_options import inherited_changes, resolve_options
from fmal_torchrl.training.callbacks import Callback, Callbacks
from fmal_torchrl.training.hardware import keep_freed_memory
from fmal_torchrl.training.stopping import stopping_on_signals

if TYPE_CHECKING:
    import pandas

__all__ = ["Callback", "Evaluation", "Results", "frame", "train"]

_ONE_AT_A_TIME = threading.RLock()  # Threads share torch's random stream, so runs side by side would not repeat.


def train(*, callbacks: Iterable[Any] = (), **options: Any) -> Results:
    """Start, resume or extend one run, and return its results. A finished run is only read.

    Args:
        callbacks: instances of :class:`Callback`, or functions ``(step, metrics)`` to call after each update.
        options: those of ``fmal-train --help``, dotted (``**{"ppo.lr": 1e-3}``) or nested (``ppo={"lr": 1e-3}``).
            ``method``, ``network`` and a task's game also take the class or function itself, and ``method`` a
            list of parts.
    """
    Callbacks(callbacks := list(callbacks))  # This refuses a faulty one.
    code: dict[str, Any] = {}
    given = read_words(list(words_for(options, code)))
    with _ONE_AT_A_TIME, giving(code), stopping_on_signals():
        config = resolve_options(given)
        config.out = config.out or new_folder(f"{config.preset}-{short_name(config.method)}-seed{config.seed}")
        if changes := inherited_changes(config, given):
            print(f"Stored options that differ from today's defaults: {' '.join(changes)}", file=sys.stderr)
        with noting_how_to_go_on(config.out), _own_torch(config.threads), overlooking_own_changes(config):
            carry_out(config, callbacks)
    return Results.load(Path(config.out).expanduser())


def frame(folder: str | os.PathLike[str], *options: str) -> pandas.DataFrame:
    """:meth:`Results.frame` of all finished runs under ``folder``. It says which runs it leaves out."""
    find_in_folders([Path(folder).expanduser()], found := Found())
    for name, reason in found.left_out.items():
        print(f"Left out {name}: {reason}", file=sys.stderr)
    if not found.runs:
        raise ValueError(f"Found no finished run in {folder}.")
    return frame_of(list(found.runs.values()), options)


def new_folder(name: str) -> str:
    return f"runs/{datetime.now():%Y%m%d-%H%M%S}-{name}-{secrets.token_hex(2)}"


@contextmanager
def noting_how_to_go_on(out: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as stop:
        stop.add_note(f"To go on, repeat the command with {shlex.quote(f'out={out}')}.")
        raise


@contextmanager
def _own_torch(threads: int) -> Iterator[None]:
    """The caller keeps its threads and random stream, and its modes do not reach the run."""
    before = torch.get_num_threads()
    keep_freed_memory()
    if threads:
        torch.set_num_threads(threads)
    try:
        with (
            private_random_stream(),
            plain_modes(torch.device("cpu")),
            plain_modes(torch.device("cuda")),
            torch.enable_grad(),
        ):
            yield
    finally:
        if threads:
            torch.set_num_threads(before)
