import gymnasium
import torch
from torchrl.envs import GymWrapper, SerialEnv, ToTensorImage, TransformedEnv
from torchrl.modules import OneHotCategorical
from toys import ClockEnv, make_actor

from fmal_torchrl import TaskMemory, episode_returns
from fmal_torchrl.envs import make_procgen
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.models.agent import Agent


def test_short_episodes_get_no_extra_weight():
    assert episode_returns(make_actor(), ClockEnv([2, 10]), episodes=5).tolist() == [2, 10] * 3


def test_environments_with_two_batch_dimensions():
    assert episode_returns(make_actor(), SerialEnv(2, lambda: ClockEnv([2, 5])), episodes=4).tolist() == [2, 5, 2, 5]


class Countdown(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (12, 10, 3), "uint8")
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.left = self.length
        return self.observation_space.sample(), {}

    def step(self, action):
        self.left -= 1
        return self.observation_space.sample(), 1.0, self.left == 0, False, {}


def test_gymnasium_games_of_unequal_length_one_by_one_and_side_by_side():
    actor = make_actor(distribution=OneHotCategorical)
    workers = SerialEnv(2, [lambda: GymWrapper(Countdown(2)), lambda: GymWrapper(Countdown(5))])
    for base, expected in ((workers, [2, 5, 2, 5]), (GymWrapper(Countdown(3)), [3, 3, 3, 3])):
        env, memory = TransformedEnv(base, ToTensorImage()), TaskMemory(10)
        assert episode_returns(actor, env, episodes=4).tolist() == expected
        memory.record(actor, env, "a", episodes=2)
        assert memory[:]["action"].shape == (10,)


def test_actions_are_sampled_from_a_private_stream():
    actor = Agent("small", SPACES).actor()

    def play(**options):
        return episode_returns(actor, make_procgen("starpilot", num_envs=8, num_levels=1), 8, **options)

    stream = torch.get_rng_state()
    assert play(seed=1).equal(play(seed=1))
    assert len(play(seed=1).unique()) > 1
    assert len(play(greedy=True).unique()) == 1
    assert torch.get_rng_state().equal(stream)


def test_a_bare_game_gives_the_returns_of_torchrls_steps(engine):
    actor = Agent("small", SPACES).actor()
    bare, wrapped = (wrap(make_procgen("starpilot", num_envs=6)) for wrap in (lambda env: env, TransformedEnv))
    returns = episode_returns(actor, bare, 12)
    assert len(returns.unique()) > 2
    assert returns.equal(episode_returns(actor, wrapped, 12))
