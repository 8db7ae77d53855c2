from dataclasses import replace

import pytest
import torch
from tensordict import TensorDict
from toys import scripted

from fmal_torchrl import FeatureAttentionLoss, FMALLoss, TaskMemory
from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.envs import ScaleReward, make_procgen
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.training.ppo import backpropagate, make_ppo_loss, update
from fmal_torchrl.training.rollouts import collect_rollouts

CONFIG = PPOConfig(num_envs=4, rollout_steps=64, epochs=1, minibatches=2)


def outputs(agent, pixels):
    hidden = agent.hidden(agent.cnn(pixels))
    return agent.policy_output(hidden).log_softmax(-1), agent.value_output(hidden).squeeze(-1)


def gradient(agent):
    flat = torch.cat([parameter.grad.flatten() for parameter in agent.parameters()])
    agent.zero_grad()
    return flat


@pytest.fixture
def agent():
    return Agent("small", SPACES)


@pytest.fixture
def rollout(agent):
    ((rollout, _),) = collect_rollouts(agent, make_procgen("starpilot", num_envs=4), ScaleReward(), CONFIG, 1)
    with torch.no_grad():  # Far enough from the collecting policy for both clips to bite.
        agent.policy_output.weight.normal_(std=0.1)
        agent.value_output.weight.add_(torch.randn(1, 256) / 10)
    return rollout.exclude("next", "logits").reshape(-1)


@pytest.mark.parametrize("length", [64, 37])
def test_advantages_and_returns_equal_a_plain_calculation(agent, length):
    config, env = replace(CONFIG, rollout_steps=length), make_procgen("starpilot", num_envs=4)
    collected = [(each.clone(), returns) for each, returns in collect_rollouts(agent, env, ScaleReward(), config, 4)]
    actions = iter(torch.cat([rollout["action"] for rollout, _ in collected], 1).T)
    env = make_procgen("starpilot", num_envs=4).append_transform(ScaleReward())
    replay = env.rollout(4 * length, scripted(actions), break_when_any_done=False)
    assert sum(len(returns) for _, returns in collected) == replay["next", "done"].sum() > 3
    assert all(returns.equal(returns.round()) for _, returns in collected)  # Raw, not scaled.
    for (rollout, _), steps in zip(collected, replay.split(length, 1), strict=True):
        with torch.no_grad():
            log_probs, value = outputs(agent, steps["pixels"])
            _, next_value = outputs(agent, steps["next", "pixels"])
        alive, reward = ~steps["next", "done"][..., 0], steps["next", "reward"][..., 0]
        expected, running = torch.zeros(4, length), 0
        for t in reversed(range(length)):
            surprise = reward[:, t] + 0.999 * alive[:, t] * next_value[:, t] - value[:, t]
            expected[:, t] = running = surprise + 0.999 * 0.95 * alive[:, t] * running
        assert rollout["pixels"].equal(steps["pixels"])
        torch.testing.assert_close(rollout["advantage"][..., 0], expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(rollout["value_target"][..., 0], expected + value, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(rollout["action_log_prob"], log_probs.gather(2, steps["action"][..., None])[..., 0])


@pytest.mark.parametrize("chunk_size", [256, 100])
def test_loss_and_gradient_equal_a_plain_calculation(agent, rollout, chunk_size):
    log_probs, value = outputs(agent, rollout["pixels"])
    advantage, old_value, target = (rollout[key][:, 0] for key in ("advantage", "state_value", "value_target"))
    advantage = (advantage - advantage.mean()) / advantage.std()
    ratio = (log_probs[torch.arange(256), rollout["action"]] - rollout["action_log_prob"]).exp()
    clipped_value = old_value + (value - old_value).clamp(-0.2, 0.2)
    expected = {
        "loss_objective": -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean(),
        "loss_critic": 0.5 * 0.5 * torch.maximum((value - target) ** 2, (clipped_value - target) ** 2).mean(),
        "loss_entropy": 0.01 * (log_probs.exp() * log_probs).sum(1).mean(),
    }
    sum(expected.values()).backward()
    expected_gradient = gradient(agent)
    ppo, passes = make_ppo_loss(agent, CONFIG), []
    agent.cnn.register_forward_hook(lambda _, inputs, output: passes.append(len(output)))
    terms = backpropagate(ppo, ppo, rollout, chunk_size)
    assert sum(passes) == 256
    assert 0 < terms["clip_fraction"] < 1
    assert terms["value_clip_fraction"] > 0
    torch.testing.assert_close({name: terms[name] for name in expected}, expected)
    torch.testing.assert_close(gradient(agent), expected_gradient, atol=1e-5, rtol=1e-3)


def test_chunking_leaves_the_fmal_gradient_unchanged(agent, rollout):
    ppo, results = make_ppo_loss(agent, CONFIG), []
    old_actor = Agent("small", SPACES).actor()
    for chunk_size in (256, 100):
        memory = TaskMemory()
        memory.add_task(old_actor, rollout[:32], "old")
        loss = FMALLoss(ppo, FeatureAttentionLoss(ppo.actor_network, alpha=1), memory)
        results.append((backpropagate(ppo, loss, rollout, chunk_size), gradient(agent)))
    assert results[0][0]["loss_fam"] > 1
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


def test_a_diverged_update_stops_the_run(agent, rollout):
    ppo, broken = make_ppo_loss(agent, CONFIG), rollout.update(TensorDict(value_target=rollout["value_target"] / 0))
    with pytest.raises(FloatingPointError, match="loss_critic"):
        update(ppo, ppo, torch.optim.SGD(agent.parameters()), broken, CONFIG, 256)
