import itertools

import envpool
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from quick import GAMES, load_config
from torchrl.envs import check_env_specs
from toys import scripted

from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.config.sequence import plan_sequence
from fmal_torchrl.core.seeding import derive_seed
from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.envs import GameEnv, ScaleReward, make_envpool
from fmal_torchrl.envs.games import spaces_of
from fmal_torchrl.envs.observations import Observations
from fmal_torchrl.envs.tasks import OtherTask
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.training.rollouts import collect_rollouts


@pytest.mark.parametrize("truncates", [True, False])
@pytest.mark.parametrize("length", [3, 4])  # The second also ends with the rollout.
def test_only_a_truncated_episode_bootstraps_and_from_its_own_last_frame(truncates, length):
    env = GameEnv(OtherTask.checked(f"{GAMES}:Clock", length=length, truncates=truncates), 2, 0)
    agent, config = Agent(f"{GAMES}:cnn", env.spaces), PPOConfig(2, 8, gamma=0.5, gae_lambda=1, scale_rewards=False)
    last = agent.value(torch.full((1, 1, 4, 4), 50 * length).byte()).item() * truncates
    for rollout, scores in collect_rollouts(agent, env, ScaleReward(), config, length):
        ends = rollout["next", "done"]
        assert rollout["value_target"][ends].tolist() == pytest.approx([1 + 0.5 * last] * ends.sum(), abs=1e-6)
        assert scores.tolist() == [length] * ends.sum()


def always(action, num_envs=1):
    return scripted(itertools.repeat(torch.full([num_envs], action)))


@pytest.mark.slow
def test_atari_learns_from_clipped_lives_and_scores_whole_raw_games():
    env = make_envpool("SpaceInvaders-v5", training=True)
    played = env.rollout(1000, always(1), break_when_any_done=False)[0]["next"]
    plain = envpool.make_gymnasium("SpaceInvaders-v5", seed=[derive_seed(0, "game", 0)], episodic_life=True)
    plain.reset()
    score, steps = 0, 0
    while not (info := plain.step(np.array([1]))[-1])["terminated"][0]:
        score, steps = score + info["reward"][0], steps + 1
    assert env.scores[0] == score > 50
    assert played["reward"].unique().tolist() == [0, 1]
    assert played["done"].nonzero()[2, 0] == steps - 2  # EnvPool spends a step on each new life.
    whole = make_envpool("SpaceInvaders-v5")
    assert [whole.rollout(1000, always(1))["next", "reward"].sum()] == [*whole.scores] > [50]


def test_envpool_wastes_no_step_on_a_reset_and_marks_its_time_outs():
    env = make_envpool("MiniGrid-Empty-5x5-v0", num_envs=2)
    check_env_specs(env)
    played = env.rollout(200, always(0, 2), break_when_any_done=False)
    assert played["next", "truncated"][0, :, 0].nonzero().flatten().tolist() == [99, 199]
    assert not played["next", "terminated"].any()
    assert played["pixels"][:, :100].equal(played["pixels"][:, 100:])


@pytest.mark.parametrize(
    ("preset", "expected"), [("atari", Spaces((4, 84, 84), 18)), ("minigrid", Spaces((3, 7, 7), 7))]
)
def test_the_presets_games_open_and_ignore_the_level_options(preset, expected):
    tasks = dict(plan_sequence(config := load_config([f"preset={preset}"])))
    assert (
        dict(plan_sequence(load_config([f"preset={preset}", "num_levels=3", "mode=hard", "shift_levels=1"]))) == tasks
    )
    assert set(spaces_of(tasks, None).values()) == {expected}
    assert Agent(config.network, expected).value(torch.zeros(2, *expected.frame).byte()).shape == (2, 1)


@pytest.mark.parametrize(
    ("shape", "frame"),
    [((8, 6), (1, 8, 6)), ((8, 6, 3), (3, 8, 6)), ((4, 8, 6), (4, 8, 6)), ((2, 8, 6, 3), (6, 8, 6))],
)
@pytest.mark.parametrize("high", [1, 255])
def test_images_as_games_give_them(shape, frame, high):
    box = spaces.Box(0, high, shape, np.float32 if high == 1 else np.uint8)
    seen = Observations("game", spaces.Dict(image=box, direction=spaces.Discrete(4)), spaces.Discrete(2))
    image = np.zeros((1, *shape), box.dtype)
    image.flat[-1] = high
    assert seen.spaces.frame == frame
    assert (seen.frames(image)[0, -1, -1, -1], seen.frames(image).sum()) == (255, 255)


def test_a_registered_game_gets_its_arguments_and_spare_actions_wrap_around():
    gymnasium.register("Cue-v0", "games:Cue")
    env = GameEnv(OtherTask.checked("gym:Cue-v0", actions=2), 16, 0, spaces=Spaces((1, 6, 6), 5))
    cues = (state := env.reset())["pixels"][:, 0, :, -1].argmax(1)
    assert env.step(state.set("action", cues + 2))["next", "reward"].all()
    assert len(set(cues.tolist())) == 2
