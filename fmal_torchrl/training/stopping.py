"""Stopping on a signal, at a moment when the run's state is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

# Slurm warns of a time limit or pre-emption with USR1 or USR2.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
_stop = SimpleNamespace(asked=False, held=False)


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Turn the first signal into a ``KeyboardInterrupt``, and ignore later ones so that saving can finish."""

    def ask(*_: object) -> None:
        first, _stop.asked = not _stop.asked, True
        if first and not _stop.held:
            raise KeyboardInterrupt

    handled = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, ask) or signal.SIG_DFL for number in handled}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _stop.asked = False


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back a stop until the block ends. This also renews one that a destructor swallowed."""
    _stop.held = True
    try:
        yield
    finally:
        _stop.held = False
    if _stop.asked:
        raise KeyboardInterrupt
