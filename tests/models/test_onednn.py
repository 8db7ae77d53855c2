import copy
from pathlib import Path

import pytest
import torch
from quick import Updates, experiment, learn
from tensordict import TensorDict
from torch import nn
from torch.nn.functional import cosine_similarity, max_pool2d, relu

from fmal_torchrl import FeatureAttentionLoss, FeatureMatchingLoss, TaskMemory, adapt_policy
from fmal_torchrl.core.user_code import address_for, giving
from fmal_torchrl.envs import make_procgen
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.methods import Method
from fmal_torchrl.models import agent as agent_module
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.training.hardware import Hardware

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture(scope="module")
def states():
    """Real frames, whose flat colours give the pooling exact ties."""
    played = [make_procgen(game, num_envs=4).rollout(3) for game in ("starpilot", "maze")]
    return TensorDict.cat([each.reshape(-1).select("pixels", "action") for each in played])


def twins(precision):
    agent = Agent("impala", SPACES, precision)
    with torch.no_grad():  # So that the biases are not zero.
        for parameter in agent.parameters():
            parameter.add_(torch.randn_like(parameter) / 50)
    twin = Hardware(torch.device("cpu"), precision).fastest(copy.deepcopy(agent))
    if not twin.cnn.on_onednn:
        pytest.skip("This processor has no such oneDNN kernels.")
    return agent, twin


def test_a_users_method_gets_a_cnn_that_it_can_look_into(tmp_path):
    agent = experiment(tmp_path, "network=impala", f"method={RECIPES}/custom_method.py:AnchorCnn").state.agent
    seen = []
    agent.cnn[0].register_forward_hook(lambda _, inputs, output: seen.append(output.abs().sum()))
    agent.value(torch.ones(1, 3, 64, 64, dtype=torch.uint8))
    assert seen[0] > 0


class Skip(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.conv, self.inside = nn.Conv2d(8, 8, 3, padding="same", dilation=2, bias=False), inside

    def forward(self, x):
        return x + self.conv(self.inside(self, x))


def keeping(module, x):
    module.seen = x
    return x


def users_agent(*layers):
    def network(frame):
        return nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), *layers)

    given = {}
    address = address_for(network, given)
    with giving(given):
        return Agent(address, SPACES)


@pytest.mark.parametrize(
    ("layers", "suits"),
    [
        ([nn.MaxPool2d(2), Skip(lambda _, x: relu(x)), nn.ReLU(inplace=True)], True),
        ([Skip(lambda _, x: max_pool2d(x, 3, 1, 1))], True),
        ([Skip(lambda _, x: relu(x))], False),
        (
            [nn.MaxPool2d(3, 2, ceil_mode=True), nn.Conv2d(8, 20, 2, groups=4), nn.MaxPool2d(2), nn.Conv2d(20, 5, 1)],
            True,
        ),
        ([nn.MaxPool2d(2), nn.PReLU()], False),
        ([nn.PReLU()], False),
        ([nn.MaxPool2d(2), Skip(lambda _, x: x.flip(3) if torch.rand(()) < 1e-9 else x)], False),
        ([nn.MaxPool2d(2), nn.GroupNorm(2, 8)], False),
        ([nn.MaxPool2d(2), nn.BatchNorm2d(8)], False),
        ([nn.MaxPool2d(2), Skip(lambda _, x: x.flip(3))], False),
        ([nn.MaxPool2d(2), Skip(lambda _, x: x * 2 if x.is_mkldnn else x)], False),
        ([nn.MaxPool2d(2), Skip(keeping)], False),
    ],
)
def test_a_users_cnn_gets_onednn_where_that_computes_the_same(states, layers, suits):
    plain = users_agent(*layers)
    before, stream = copy.deepcopy(plain.state_dict()), torch.get_rng_state()
    fast = Hardware.choose("cpu", "float32").fastest(copy.deepcopy(plain))
    assert fast.cnn.on_onednn == suits
    assert torch.get_rng_state().equal(stream)
    torch.testing.assert_close(fast.state_dict(), before, rtol=0, atol=0)
    results = []
    for agent in (plain, fast):
        value = agent.value(states["pixels"])
        results.append([value, *torch.autograd.grad(value.square().mean(), list(agent.cnn.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


class Curvature(Method):
    """Differentiates PPO's loss twice in its terms, and from the second update on looks inside the CNN."""

    options = {"replaces": False}

    def loss(self, rl_loss, task):
        self.run.scratch.ppo = rl_loss
        return rl_loss

    def minibatch_terms(self, batch):
        error = self.run.scratch.ppo(batch[:3])["loss_critic"]
        (slope,) = torch.autograd.grad(error, self.run.agent.cnn[0].weight, create_graph=True)
        return {"loss_curvature": slope.square().mean()}

    def observe(self, rollout):
        first = self.run.agent.cnn[0]
        if self.run.options["replaces"]:
            first.forward = lambda frames: nn.Conv2d.forward(first, frames).clamp(max=9)
        else:
            first.register_forward_hook(lambda _, inputs, output: output.clamp(max=9))


@pytest.mark.parametrize("replaces", [False, True])
def test_under_a_users_method_only_the_recipes_own_passes_are_on_onednn(tmp_path, monkeypatch, replaces):
    sizes, run_on_onednn = [], agent_module.run_on_onednn
    words = ["ppo.num_envs=4", "ppo.rollout_steps=8", "ppo.minibatches=2", "steps_per_task=64", "episode_limit=2"]
    built = experiment(
        tmp_path, "network=light", "tasks=[maze]", f"custom.replaces={replaces}", f"method={__file__}:Curvature", *words
    )
    monkeypatch.setattr(
        agent_module, "run_on_onednn", lambda cnn, frames: sizes.append(len(frames)) or run_on_onednn(cnn, frames)
    )
    learn(built, updates := Updates())
    assert [each["train/loss_curvature"] > 0 for each in updates] == [True, True]
    assert sizes == [4] * 10 + [16] * 2


def test_a_cnn_that_is_to_be_compiled_stays_on_torchs_tensors():
    assert not Hardware.choose("cpu", "float32", "default").fastest(Agent("impala", SPACES)).cnn.on_onednn


def test_adaptation_fits_the_same_logits(states):
    memory = TaskMemory()
    memory.add_task(Agent("impala", SPACES).actor(), states, "old")
    plain, fast = (adapt_policy(agent.actor(), memory, steps=3, lr=1e-5) for agent in twins(torch.float32))
    torch.testing.assert_close(*(policy(states.copy())["logits"] for policy in (plain, fast)), atol=1e-3, rtol=0)


def test_values_and_gradients_equal_those_of_torchs_kernels(states):
    results = []
    for agent in twins(torch.float32):
        value = agent.value(states["pixels"])
        results.append([value, *torch.autograd.grad(value.square().mean(), list(agent.cnn.parameters()))])
    # A bias's gradient sums 100,000 terms that mostly cancel, so single entries differ more than whole layers do.
    for expected, found in zip(*results, strict=True):
        assert (found - expected).norm() < 1e-3 * expected.norm()


def test_bf16_gradients_point_the_same_way_in_every_layer(states):
    plain, fast = (
        torch.autograd.grad(agent.value(states["pixels"]).square().mean(), list(agent.cnn.parameters()))
        for agent in twins(torch.bfloat16)
    )
    for expected, gradient in zip(plain, fast, strict=True):
        assert (gradient - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("kind", [FeatureAttentionLoss, FeatureMatchingLoss])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_map_losses_are_the_same_on_both(states, kind, precision):
    memory, results = TaskMemory(features=True), []
    memory.add_task(Agent("impala", SPACES).actor(), states, "old")
    for agent in twins(precision):
        loss, _ = kind(agent.actor(), alpha=1)(memory[:]).values()
        gradients = torch.autograd.grad(loss, [*agent.cnn.parameters(), agent.hidden.weight], materialize_grads=True)
        results.append((loss, torch.cat([each.flatten() for each in gradients])))
    (expected_loss, expected), (loss, gradient) = results
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-3)
    assert cosine_similarity(gradient, expected, 0) > 0.999
