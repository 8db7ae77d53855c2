import pytest
import torch
from torch import nn
from toys import ACTIONS, ClockEnv, FunctionalNet, filled_memory, make_actor, perturb, random_states

from fmal_torchrl import consolidate_policy
from fmal_torchrl.fitting.hidden_units import HiddenMatching, with_hidden_units


def units_of(network, inputs):
    return with_hidden_units(network, ACTIONS, len(inputs), lambda: network(inputs))[1]


def test_they_are_the_input_of_the_last_layer_with_an_output_for_each_action():
    network = nn.Sequential(nn.Linear(3, ACTIONS), nn.Linear(ACTIONS, 7), nn.Tanh(), nn.Linear(7, ACTIONS))
    inputs = torch.randn(5, 3)
    assert units_of(network, inputs).equal(network[:3](inputs))
    assert not any(layer._forward_pre_hooks for layer in network)


def test_of_a_wide_layer_evenly_spaced_units_are_taken():
    inputs = torch.randn(2, 1500)
    assert units_of(nn.Linear(1500, ACTIONS), inputs).equal(inputs[:, ::3])


def test_a_policy_without_a_dense_output_is_merged_on_its_logits_alone():
    pooled = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    previous, actor = (make_actor(nn.Sequential(nn.Conv2d(3, ACTIONS, 3), *pooled)) for _ in range(2))
    memory, sizes = filled_memory(previous, {"old": 4}), {"states": 8, "episodes": 1, "steps": 3, "batch_size": 8}
    matched, unmatched = (
        consolidate_policy(actor, memory, ClockEnv([8]), "new", previous=previous, hidden_weight=weight, **sizes)
        for weight in (1, 0)
    )
    assert all(map(torch.equal, matched.parameters(), unmatched.parameters(), strict=True))
    assert not next(matched.parameters()).equal(next(previous.parameters()))


@pytest.mark.parametrize("scale", [1e-3, 1, 50])
def test_the_distance_is_a_share_of_the_teachers_mean_square(scale):
    student, teacher = torch.randn(2, 6, 9) * scale
    expected = (student - teacher).square().mean(1) / teacher.square().mean()
    torch.testing.assert_close(HiddenMatching(teacher)(student, teacher), expected)
    assert HiddenMatching(teacher, 4)(student[:, :4], teacher).mean().item() == pytest.approx(1)
    assert not HiddenMatching(0 * teacher)(student, 0 * teacher).any()


def test_a_merge_keeps_the_hidden_units_of_an_old_task_beyond_its_stored_states():
    previous, actor = make_actor(old := FunctionalNet()), make_actor(FunctionalNet())
    perturb(previous, 0.2)
    memory, unseen = filled_memory(previous, {"old": 16}), random_states(200)["pixels"]

    def drift(weight):
        sizes = {"states": 16, "episodes": 2, "steps": 100, "batch_size": 8, "hidden_weight": weight}
        merged = consolidate_policy(actor, memory, ClockEnv([8, 8]), "new", previous=previous, **sizes)
        (network,) = (part for part in merged.modules() if isinstance(part, FunctionalNet))
        return (units_of(network, unseen) - units_of(old, unseen)).square().mean()

    assert drift(1) < drift(0) / 2
