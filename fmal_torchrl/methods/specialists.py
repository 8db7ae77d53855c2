"""The reference: no sharing between tasks."""

from collections.abc import Sequence

from fmal_torchrl.methods.base import Method, last_training


class Specialists(Method):
    """Each task has a network of its own, which starts from the run's untrained weights."""

    plain_first_task = True

    def network_for(self, task: str, trained: Sequence[str]) -> int:
        return last_training(task, trained)
