import torch
from torchrl.envs import SerialEnv
from toys import ClockEnv, make_actor

from fmal_torchrl import episode_returns
from fmal_torchrl.envs import make_procgen
from fmal_torchrl.models.networks import Agent


def test_short_episodes_get_no_extra_weight():
    assert episode_returns(make_actor(), ClockEnv([2, 10]), episodes=5).tolist() == [2, 10] * 3


def test_environments_with_two_batch_dimensions():
    assert episode_returns(make_actor(), SerialEnv(2, lambda: ClockEnv([2, 5])), episodes=4).tolist() == [2, 5, 2, 5]


def test_actions_are_sampled_from_a_private_stream():
    actor = Agent("small").actor()

    def play(**options):
        return episode_returns(actor, make_procgen("starpilot", num_envs=8, num_levels=1), 8, **options)

    stream = torch.get_rng_state()
    assert play(seed=1).equal(play(seed=1))
    assert len(play(seed=1).unique()) > 1
    assert len(play(greedy=True).unique()) == 1
    assert torch.get_rng_state().equal(stream)
