"""PackNet."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase

from fmal_torchrl.core.options import option
from fmal_torchrl.methods.base import MakeEnv, Method, Run, last_training
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.models.packnet import MOST_TASKS, PackNet


class Packing(Method):
    """Each training keeps a share of the free weights for good, and an output layer of its own."""

    options = {
        "packnet.retrain_share": option(0.4, "Share of a task's steps that come after its pruning.", high=0.9),
        "packnet.room_for": option(
            0, "Trainings to divide the weights among, if the run is to be extended.", high=MOST_TASKS
        ),
    }
    reads = ("steps_per_task", "cycles")

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.room = run.options["room_for"] or min(run.trainings, MOST_TASKS)
        self._require_room()
        self.packing, self.rollouts = PackNet(run.agent, [run.agent.policy_output, run.agent.value_output]), 0
        run.require_budget(self.packing.bytes_after(run.trainings))

    def network_for(self, task: str, trained: Sequence[str]) -> int:
        return last_training(task, trained) or len(trained)

    def recall(self, count: int) -> Agent | None:
        return self.packing.network_of(count - 1) if 0 < count <= len(self.packing) else None

    def begin_task(self, task: str) -> None:
        self.rollouts = 0

    def before_step(self) -> None:
        self.packing.before_step()

    def after_step(self) -> None:
        self.packing.after_step()

    def observe(self, rollout: TensorDictBase) -> None:
        self.rollouts += 1
        if self.rollouts == self.run.rollouts_in(1 - self.run.options["retrain_share"]):
            self.packing.prune(self.room - len(self.packing) - 1)

    def remember(self, task: str, make_env: MakeEnv) -> None:
        self.packing.freeze()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._require_room()

    def _require_room(self) -> None:
        if self.run.trainings > self.room:
            raise ValueError(
                f"packnet has room for {self.room} trainings, and cycles x tasks is {self.run.trainings}. A first "
                f"run can leave room for up to {MOST_TASKS} with packnet.room_for."
            )
