"""How the commands end when something is wrong."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fmal_torchrl.runs.sweep import SweepError
from fmal_torchrl.tracking.store import TrackingError


@contextmanager
def explaining_failure(command: str) -> Iterator[None]:
    """Exit with one message for faults that the user can mend. Others keep their traceback."""
    try:
        yield
    except (ValueError, ImportError, FloatingPointError, TrackingError, SweepError) as error:
        sys.exit(f"{command}: {error}")
    except OSError as error:
        sys.exit(f"{command}: {error}. Whatever was saved before is intact: mend this and repeat the command.")
