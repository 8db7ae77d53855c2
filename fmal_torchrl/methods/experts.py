"""``experts``: plain PPO, and then a packed network for each task."""

from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.memory.experts import ExpertMemory, sure_budget
from fmal_torchrl.memory.packing import fitted_states
from fmal_torchrl.methods.base import MakeEnv, Method, Run
from fmal_torchrl.methods.budget import blank_state


class Experts(Method):
    """Delivers all of them behind a router that sees only the frame, and so is never told the task."""

    reads = ("memory.budget", "memory.episodes")
    plain_first_task = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        run.require_budget(sure_budget(run.actor, blank_state(run.agent), run.tasks))
        self.experts = ExpertMemory(run.budget)

    def remember(self, task: str, make_env: MakeEnv) -> None:
        states = self.run.play(make_env, fitted_states(self.run.config.memory.episodes))
        self.experts.add_task(self.run.actor, states, task)

    def deliver(self, actor: TensorDictModuleBase) -> TensorDictModuleBase:
        return self.experts.policy(actor)
