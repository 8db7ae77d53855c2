"""Dark experience replay."""

from tensordict import TensorDictBase
from torchrl.objectives import LossModule

from fmal_torchrl.core.options import option
from fmal_torchrl.memory.reservoirs import StateReservoir
from fmal_torchrl.methods.base import Method, Run
from fmal_torchrl.objectives.composed import AddedLoss
from fmal_torchrl.objectives.logit_matching import DEFAULT_ALPHA, LogitMatchingLoss


class DarkExperienceReplay(Method):
    """Holds a uniform sample of all states so far to the logits that they had when they were played."""

    options = {"der.alpha": option(DEFAULT_ALPHA, "Weight of the mean squared error to the stored logits.")}
    reads = ("memory.frame_bytes", "memory.batch_size")
    has_own_store = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        frame_bytes, spaces = run.config.memory.frame_bytes, run.agent.spaces
        if run.budget < (needed := (frame_bytes or spaces.frame_bytes) + 4 * spaces.actions):
            raise ValueError(f"memory.budget leaves DER {run.budget:,} bytes, and one state takes {needed:,}.")
        self.reservoir = StateReservoir(run.budget, frame_bytes=frame_bytes, seed=run.config.seed)

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        term, size = LogitMatchingLoss(self.run.actor, **self.run.options), self.run.config.memory.batch_size
        return AddedLoss(rl_loss, lambda: term(self.reservoir.sample(size)) if len(self.reservoir) else {})

    def observe(self, rollout: TensorDictBase) -> None:
        self.reservoir.extend(rollout.select("pixels", "logits"))
