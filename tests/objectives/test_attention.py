import numpy as np
import pytest
import torch
from captum.attr import LayerGradientXActivation
from torch.nn import functional as F
from toys import ACTIONS, SHAPE, FunctionalNet, PermutingNet, convnet, make_actor, random_states

from fmal_torchrl import TaskMemory, attention_distance, attention_map
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.models.agent import Agent


def recorded_maps(actor, states, **options):
    memory = TaskMemory()
    memory.add_task(actor, states, "a", **options)
    return memory[:]["attention_map"]


@pytest.mark.parametrize("network", ["impala", "small"])
def test_the_recipes_maps_agree_with_captum(network):
    agent = Agent(network, SPACES)
    states = random_states(5).set("pixels", torch.randint(256, (5, 3, 64, 64), dtype=torch.uint8))
    oracle = LayerGradientXActivation(
        lambda frames: agent.policy_output(agent.hidden(agent.cnn(frames.to(torch.uint8)))), agent.cnn
    )
    expected = oracle.attribute(states["pixels"].float(), target=states["action"]).sum(1)
    assert expected.shape == (5, 8, 8)
    torch.testing.assert_close(recorded_maps(agent.actor(), states), expected, atol=1e-8, rtol=1e-3)


@pytest.mark.parametrize(
    ("given", "meant"),
    [(lambda cnn: None, 3), (lambda cnn: cnn, 3), (lambda cnn: cnn[1], 1), (lambda cnn: "module.0.module.0.2", 2)],
)
def test_a_convnets_maps_agree_with_captum(given, meant):
    network, states = convnet(), random_states(5)
    oracle = LayerGradientXActivation(network, network[0][meant])
    expected = oracle.attribute(states["pixels"], target=states["action"]).sum(1)
    torch.testing.assert_close(recorded_maps(make_actor(network), states, layer=given(network[0])), expected)


@pytest.mark.parametrize("kind", [FunctionalNet, PermutingNet])
def test_a_feature_map_that_no_module_returns_is_found(kind):
    network, states = kind(), random_states(5)
    features = network.features(states["pixels"]).detach()
    jacobians = torch.vmap(torch.func.jacrev(lambda one: network.head(one[None])[0]))(features)
    expected = (jacobians[torch.arange(5), states["action"]] * features).sum(1)
    torch.testing.assert_close(recorded_maps(make_actor(network), states), expected)


def test_a_frozen_cnn_has_the_same_maps():
    network, states = convnet(), random_states(5)
    expected = recorded_maps(make_actor(network), states)
    assert recorded_maps(make_actor(network.requires_grad_(False)), states).equal(expected)


@pytest.mark.parametrize("p", [1, 2])
def test_gradcheck_through_both_factors(p):
    action, stored = torch.tensor([2, 0]), torch.randn(2, 2, 3, dtype=torch.float64)

    def distance(frames, kernel, hidden, output):
        features = F.conv2d(frames, kernel).tanh()
        logits = (features.flatten(1) @ hidden).tanh() @ output
        with torch.enable_grad():
            return attention_distance(attention_map(features, logits, action), stored, p)

    shapes = [(2, 1, 3, 4), (2, 1, 2, 2), (12, 3), (3, 3)]
    assert torch.autograd.gradcheck(distance, [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes])


@pytest.mark.parametrize("seed", range(10))
def test_distance_equals_the_formula_and_ignores_scale(seed):
    random = np.random.default_rng(seed)
    current, stored = random.normal(size=(2, *random.integers(1, 7, size=3)))
    p = random.choice([1, 1.5, 2])
    expected = [
        (np.abs(a / np.sqrt((a**2).sum()) - b / np.sqrt((b**2).sum())) ** p).sum() ** (1 / p)
        for a, b in zip(current, stored, strict=True)
    ]
    scaled = torch.tensor(current) * 10 ** random.uniform(-8, 8)
    np.testing.assert_allclose(attention_distance(scaled, torch.tensor(stored), p), expected, atol=1e-12)


def test_a_blank_map_passes_no_gradient():
    current, stored = torch.randn(3, 4, 4), torch.randn(3, 4, 4)
    current[0] = stored[1] = 0
    attention_distance(current.requires_grad_(), stored).sum().backward()
    assert current.grad[:2].count_nonzero() == 0
    assert 0 < current.grad[2].abs().max() < 10


def test_bf16_inputs_are_reduced_in_float32():
    features = torch.randn(2, 8, 3, 3, dtype=torch.bfloat16, requires_grad=True)
    maps = attention_map(features, features.flatten(1)[:, :4], torch.tensor([0, 1]))
    assert maps.dtype == attention_distance(maps.bfloat16(), maps.bfloat16()).dtype == torch.float32


def test_actions_may_be_indices_columns_or_one_hot():
    network = FunctionalNet()
    features, action = network.features(torch.rand(ACTIONS, *SHAPE)), torch.tensor([3, 0, 1, 1])
    logits = network.head(features)
    for form in (action[:, None], action.int(), F.one_hot(action), F.one_hot(action).float()):
        assert attention_map(features, logits, form).equal(attention_map(features, logits, action))


def test_misuse_says_how_to_fix_it():
    network = FunctionalNet()
    features, action = network.features(torch.rand(2, *SHAPE)), torch.tensor([0, 1])
    logits = network.head(features)
    for arguments, message in [
        ((features, logits, torch.rand(2, ACTIONS)), "Discretise"),
        ((features, logits, torch.rand(2)), "Discretise"),
        ((features * 2, logits, action), "do not depend"),
        ((features.flatten(1), logits, action), "before it is flattened"),
        ((features.detach(), logits, action), "no_grad"),
    ]:
        with pytest.raises(ValueError, match=message):
            attention_map(*arguments)
    with pytest.raises(ValueError, match="both must be the same"):
        attention_distance(torch.rand(2, 4, 4), torch.rand(2, 2, 8))
