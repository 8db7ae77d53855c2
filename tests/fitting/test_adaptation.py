import copy

import pytest
import torch
from toys import NETWORKS, convnet, filled_memory, make_actor, perturb

from fmal_torchrl import LogitMatchingLoss, TaskMemory, adapt_policy


@pytest.mark.parametrize("network", NETWORKS)
def test_only_a_copys_dense_layers_are_fitted(network):
    actor = make_actor(network())
    memory = filled_memory(actor, {"a": 8, "b": 3})
    perturb(actor)
    before, twin = copy.deepcopy(actor.state_dict()), copy.deepcopy(memory)
    adapted = adapt_policy(actor, memory, steps=150, batch_size=16, lr=1e-2)
    changed = [not value.equal(before[name]) for name, value in adapted.state_dict().items()]
    assert changed == [False] * (len(before) - 4) + [True] * 4
    assert all(value.equal(before[name]) for name, value in actor.state_dict().items())
    assert all(parameter.requires_grad for parameter in adapted.parameters())
    assert memory.sample(8)["index"].equal(twin.sample(8)["index"])
    error_before, error_after = (LogitMatchingLoss(policy)(memory[:])["loss_logits"] for policy in (actor, adapted))
    assert error_after < error_before / 20


def test_features_are_computed_once():
    network, frames = convnet(), []
    actor = make_actor(network)
    memory = filled_memory(actor, {"a": 200})
    network[0][0].register_forward_hook(lambda _, inputs, output: frames.append(len(output)))
    with torch.no_grad():
        adapt_policy(actor, memory, steps=50)
    assert 200 <= sum(frames) < 400


def test_frames_that_also_reach_the_logits_past_the_cnn_are_kept():
    class Shortcut(torch.nn.Sequential):
        def forward(self, frames):
            return super().forward(frames) + 5 * frames[:, 0, 0, :4]

    actor = make_actor(Shortcut(*convnet()))
    memory = filled_memory(actor, {"a": 8})
    assert LogitMatchingLoss(adapt_policy(actor, memory, steps=50), alpha=1)(memory[:])["loss_logits"] < 1e-3


def test_an_empty_memory_is_refused():
    with pytest.raises(ValueError, match="memory.record"):
        adapt_policy(make_actor(), TaskMemory())
