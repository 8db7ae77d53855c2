import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from toys import NETWORKS, make_actor, random_states

from fmal_torchrl import PackNet


def train(network, packing, optimizer):
    for _ in range(3):
        states = random_states(4)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network.train()(states["pixels"]), states["action"]).backward()
        packing.before_step()
        optimizer.step()
        packing.after_step()


@pytest.mark.parametrize("build", NETWORKS)
def test_a_task_stays_bit_identical_under_momentum_and_weight_decay(build):
    actor, states, then = make_actor(network := build()), random_states(5), []
    packing = PackNet(actor, [[part for part in network.modules() if isinstance(part, nn.Linear)][-1]])
    optimizer = torch.optim.AdamW(actor.parameters(), 0.01, weight_decay=0.1)
    for tasks_left in (2, 1, 0):
        train(network, packing, optimizer)
        packing.prune(tasks_left)
        train(network, packing, optimizer)
        packing.freeze()
        then.append(actor.eval()(states.copy())["logits"])
    assert all(packing.network_of(task)(states.copy())["logits"].equal(then[task]) for task in range(3))


def test_norms_and_a_frozen_backbone_are_not_pruned():
    network = nn.Sequential(nn.Conv2d(3, 2, 3).requires_grad_(False), nn.LayerNorm([2, 10, 8]), nn.Linear(8, 3))
    PackNet(network).prune(2)
    assert [layer.weight.count_nonzero() for layer in network] == [54, 160, 8]


def test_pruning_is_torchs_own_by_magnitude_and_later_tasks_train_only_the_rest():
    network = nn.Sequential(nn.Flatten(), layer := nn.Linear(360, 4))
    packing, optimizer = PackNet(network), torch.optim.Adam(network.parameters(), 0.01)
    expected = prune.l1_unstructured(copy.deepcopy(layer), "weight", 2 / 3)
    packing.prune(2)
    assert layer.weight.equal(expected.weight)
    train(network, packing, optimizer)
    assert (layer.weight != expected.weight).equal(expected.weight_mask.bool())
    packing.freeze()
    first = copy.deepcopy(layer)
    train(network, packing, optimizer)
    assert (layer.weight != first.weight).equal(~expected.weight_mask.bool())
    assert layer.bias.equal(first.bias)
    assert not layer.weight.grad[expected.weight_mask.bool()].any()  # Or clipping would count them.
    second = prune.custom_from_mask(copy.deepcopy(layer), "weight", 1 - expected.weight_mask)
    prune.l1_unstructured(second, "weight", 1 / 2)
    packing.prune(1)
    assert layer.weight.equal(first.weight + second.weight)
