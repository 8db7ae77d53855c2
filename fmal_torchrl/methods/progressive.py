"""Progressive networks."""

import math
from collections.abc import Sequence

from fmal_torchrl.core.options import option
from fmal_torchrl.methods.base import MakeEnv, Method, Run, last_training
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.models.columns import DEFAULT_SCALE


class Progressive(Method):
    """Each training has a new column, which reads all earlier ones and changes none."""

    options = {"progressive.scale": option(DEFAULT_SCALE, "Largest factor that a lateral input starts with.")}
    plain_first_task = starts_fresh = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.learned = 0
        one, two = (run.agent.bytes_with(earlier) for earlier in (1, 2))
        # Each column reads one more than the last, and so is larger by the same amount.
        run.require_budget((run.trainings - 1) * one + math.comb(run.trainings - 1, 2) * (two - 2 * one))

    def network_for(self, task: str, trained: Sequence[str]) -> int:
        return last_training(task, trained) or len(trained)

    def recall(self, count: int) -> Agent | None:
        return self.run.agent.column(count - 1) if 0 < count <= self.learned else None

    def begin_task(self, task: str) -> None:
        if self.learned:
            self.run.agent.add_column(self.run.agent.fresh(), **self.run.options)

    def remember(self, task: str, make_env: MakeEnv) -> None:
        self.learned += 1

    @property
    def nbytes(self) -> int:
        return self.run.agent.column_bytes
