"""How the commands end when something is wrong."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fmal_torchrl.core.user_code import USERS_PACKAGES
from fmal_torchrl.runs.sweep import SweepError
from fmal_torchrl.tracking.store import TrackingError

_MENDABLE = (ValueError, ImportError, FloatingPointError, OSError, TrackingError, SweepError)
_PIPE_CLOSED = 141  # What a shell reports for SIGPIPE.


@contextmanager
def explaining_failure(command: str) -> Iterator[None]:
    """Exit with one message, which a sweep repeats. Faults in code, the user's or ours, keep their traceback."""
    try:
        yield
        sys.stdout.flush()
    except Exception as error:
        expected = isinstance(error, _MENDABLE) and not _passed_users_code(error)
        if expected and isinstance(error, BrokenPipeError):  # The reader, such as `head`, has seen enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # The flush at exit would fail too.
            sys.exit(_PIPE_CLOSED)
        if not expected:
            traceback.print_exc()
            sys.exit(f"{command}: {type(error).__name__}: {error}")
        advice = ". Whatever was saved before is intact: mend this and repeat the command."
        sys.exit(f"{command}: {error}{advice if isinstance(error, OSError) else ''}")


def _passed_users_code(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(module.partition(".")[0] in USERS_PACKAGES for module in modules):
        return True
    return error.__cause__ is not None and _passed_users_code(error.__cause__)
