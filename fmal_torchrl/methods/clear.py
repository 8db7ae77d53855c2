"""CLEAR, with PPO as the learner on new experience."""

from tensordict import TensorDictBase
from torchrl.objectives import LossModule

from fmal_torchrl.memory.unroll_reservoir import UnrollReservoir
from fmal_torchrl.methods.base import Method, Run
from fmal_torchrl.objectives.clear import CLEARLoss
from fmal_torchrl.objectives.composed import AddedLoss

_STORED = ("pixels", "action", "logits", "state_value", ("next", "reward"), ("next", "done"))
_BYTES_BESIDE_FRAME = 8 + 15 * 4 + 4 + 4 + 1


class CLEAR(Method):
    """Replays unrolls of all earlier rollouts, whichever task they came from."""

    reads = ("clear", "memory.budget", "memory.frame_bytes")
    has_own_store = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        unroll, memory = run.config.clear.unroll, run.config.memory
        if unroll >= run.config.ppo.rollout_steps:
            raise ValueError(f"clear.unroll must be less than ppo.rollout_steps ({run.config.ppo.rollout_steps}).")
        if run.budget < (needed := (unroll + 1) * (memory.bytes_per_frame + _BYTES_BESIDE_FRAME)):
            raise ValueError(f"memory.budget leaves CLEAR {run.budget:,} bytes, and one unroll takes {needed:,}.")
        self.reservoir = UnrollReservoir(run.budget, unroll, frame_bytes=memory.frame_bytes, seed=run.config.seed)

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        ppo, clear = self.run.config.ppo, self.run.config.clear
        replay = CLEARLoss(
            self.run.actor,
            self.run.agent.critic(),
            gamma=ppo.gamma,
            value_coeff=ppo.value_coeff,
            entropy_coeff=ppo.entropy_coeff,
            policy_cloning=clear.policy_cloning,
            value_cloning=clear.value_cloning,
        )
        unrolls = max(1, round(clear.replay_ratio * ppo.rollout_size / ppo.minibatches / clear.unroll))
        return AddedLoss(rl_loss, lambda: replay(self.reservoir.sample(unrolls)) if len(self.reservoir) else {})

    def observe(self, rollout: TensorDictBase) -> None:
        self.reservoir.extend(rollout.select(*_STORED))
