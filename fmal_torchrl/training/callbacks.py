"""Watching a run."""

from collections.abc import Iterable
from typing import Any

from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.core.seeding import private_random_stream
from fmal_torchrl.results.results import Evaluation


class Callback:
    """Override the events that you want. To stop a run so that it can resume, raise ``KeyboardInterrupt``.

    After a resume, a callback hears again of earlier evaluations, and perhaps of some updates.
    """

    def on_activity(self, description: str) -> None:
        """A piece of work begins, such as ``evaluating``."""

    def on_update(self, step: int, metrics: dict[str, float]) -> None:
        """After each rollout's update, with the metrics that MLflow gets."""

    def on_evaluation(self, tasks: list[str], evaluation: Evaluation) -> None:
        """``evaluation.train`` has the mean return of each task, and ``evaluation.kind`` says of which policy."""

    def on_delivery(self, step: int, policy: TensorDictModuleBase) -> None:
        """After each task, with the policy for all tasks so far."""


class Callbacks:
    """Passes an event to each object that has a method for it. A plain function stands for ``on_update``."""

    def __init__(self, callbacks: Iterable[Any] = ()) -> None:
        self._hearing: list[tuple[str, Any]] = []
        for each in callbacks:
            events = [name for name in vars(Callback) if name.startswith("on_") and hasattr(each, name)]
            if isinstance(each, type) or not (events or callable(each)):
                raise TypeError(f"A callback is an instance of Callback, or a function (step, metrics), not {each!r}.")
            self._hearing += [(name, getattr(each, name)) for name in events] or [("on_update", each)]

    def tell(self, event: str, *details: Any) -> None:
        for hear in (hear for name, hear in self._hearing if name == event):
            with private_random_stream():  # What a callback draws must not change the run.
                hear(*details)
