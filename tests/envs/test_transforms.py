import numpy as np
from torchrl.envs import Compose, TransformedEnv, check_env_specs
from toys import scripted

from fmal_torchrl.envs import RewardSum, ScaleReward, make_procgen


def test_scaled_rewards_and_raw_returns_equal_a_plain_calculation():
    env = TransformedEnv(make_procgen("starpilot", num_envs=8), Compose(RewardSum(), ScaleReward(0.9, clip=6)))
    batch = env.rollout(300, break_when_any_done=False)
    raw = make_procgen("starpilot", num_envs=8).rollout(300, scripted(batch["action"].T), break_when_any_done=False)
    discounted, total, seen = np.zeros(8), np.zeros(8), []
    for time in range(300):
        reward, done = (raw["next", key][:, time, 0].numpy() for key in ("reward", "done"))
        discounted, total = 0.9 * discounted + reward, total + reward
        seen.append(discounted)
        expected = np.clip(reward / np.sqrt(np.var(seen) + 1e-8), -6, 6)
        np.testing.assert_allclose(batch["next", "reward"][:, time, 0], expected, rtol=1e-3)
        np.testing.assert_allclose(batch["next", "episode_reward"][:, time, 0], total)
        discounted, total = discounted * ~done, total * ~done
    assert raw["next", "done"].sum() > 8
    assert ((batch["next", "reward"] > 0) & (batch["next", "reward"] < 6)).any()
    check_env_specs(env)
