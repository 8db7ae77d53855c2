"""CLEAR, with PPO as the learner on new experience."""

from tensordict import TensorDictBase
from torchrl.objectives import LossModule

from fmal_torchrl.core.options import LARGEST_BATCH, defaults_of, option
from fmal_torchrl.memory.reservoirs import UnrollReservoir
from fmal_torchrl.methods.base import Method, Run
from fmal_torchrl.objectives.clear import CLEARLoss
from fmal_torchrl.objectives.composed import AddedLoss

_DEFAULTS = defaults_of(CLEARLoss) | defaults_of(UnrollReservoir)
_STORED = ("pixels", "action", "logits", "state_value", ("next", "reward"), ("next", "done"))
_BYTES_BESIDE_FRAME_AND_LOGITS = 8 + 4 + 4 + 1


class CLEAR(Method):
    """Replays unrolls of all earlier rollouts, whichever task they came from."""

    options = {
        "clear.unroll": option(_DEFAULTS["unroll"], "Transitions of a stored unroll.", low=1, high=LARGEST_BATCH),
        "clear.replay_ratio": option(1.0, "Replayed transitions per new one in an optimiser step.", low=1e-6, high=16),
        "clear.policy_cloning": option(
            _DEFAULTS["policy_cloning"], "Weight of the KL divergence from the stored policy."
        ),
        "clear.value_cloning": option(
            _DEFAULTS["value_cloning"], "Weight of the squared difference to the stored value."
        ),
    }
    reads = ("memory.frame_bytes",)
    has_own_store = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        unroll, frame_bytes, spaces = run.options["unroll"], run.config.memory.frame_bytes, run.agent.spaces
        if unroll >= run.config.ppo.rollout_steps:
            raise ValueError(f"clear.unroll must be less than ppo.rollout_steps ({run.config.ppo.rollout_steps}).")
        step_bytes = (frame_bytes or spaces.frame_bytes) + 4 * spaces.actions + _BYTES_BESIDE_FRAME_AND_LOGITS
        if run.budget < (needed := (unroll + 1) * step_bytes):
            raise ValueError(f"memory.budget leaves CLEAR {run.budget:,} bytes, and one unroll takes {needed:,}.")
        self.reservoir = UnrollReservoir(run.budget, unroll, frame_bytes=frame_bytes, seed=run.config.seed)

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        ppo, options = self.run.config.ppo, self.run.options
        replay = CLEARLoss(
            self.run.actor,
            self.run.agent.critic(),
            gamma=ppo.gamma,
            value_coeff=ppo.value_coeff,
            entropy_coeff=ppo.entropy_coeff,
            policy_cloning=options["policy_cloning"],
            value_cloning=options["value_cloning"],
        )
        unrolls = max(1, round(options["replay_ratio"] * ppo.rollout_size / ppo.minibatches / options["unroll"]))
        return AddedLoss(rl_loss, lambda: replay(self.reservoir.sample(unrolls)) if len(self.reservoir) else {})

    def observe(self, rollout: TensorDictBase) -> None:
        steps, after = rollout.select(*_STORED), rollout["next"]
        if "truncated" in after:  # Its last frame is not kept, so a time-out's value joins its reward.
            future = self.run.config.ppo.gamma * after["state_value"] * after["truncated"]
            steps["next", "reward"] = after["reward"] + future
        self.reservoir.extend(steps)
