import copy

import pytest
import torch
from torchrl.objectives import A2CLoss, ClipPPOLoss
from toys import filled_memory, make_actor, make_critic, perturb, random_states

from fmal_torchrl import FeatureAttentionLoss, FMALLoss, TaskMemory


@pytest.fixture(params=[(ClipPPOLoss, True), (ClipPPOLoss, False), (A2CLoss, True), (A2CLoss, False)], ids=str)
def loss(request):
    kind, functional = request.param
    actor = make_actor()
    memory = filled_memory(actor, {"old": 1})  # With one state, every sample is the same.
    perturb(actor)
    return FMALLoss(kind(actor, make_critic(), functional=functional), FeatureAttentionLoss(actor, alpha=0.5), memory)


@pytest.fixture
def batch():
    numbers = {"advantage": torch.randn(8, 1), "value_target": torch.randn(8, 1), "action_log_prob": -torch.rand(8)}
    return random_states(8).update(numbers)


def gradient(terms, module):
    total = sum(value for name, value in terms.items() if name.startswith("loss_"))
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(total, list(module.parameters()), materialize_grads=True)]
    )


def test_with_nothing_to_replay_it_is_exactly_the_rl_loss(loss, batch):
    expected = loss.rl_loss(batch)
    expected_gradient = gradient(expected, loss)
    revisiting, empty = loss, FMALLoss(loss.rl_loss, loss.fam_loss, TaskMemory())
    revisiting.current_task = "old"
    for module in (revisiting, empty):
        terms = module(batch)
        assert terms["loss_fam"] == 0
        assert (terms.exclude("loss_fam", "fam_distance") == expected).all()
        assert gradient(terms, loss).equal(expected_gradient)


def test_it_is_the_sum_of_its_parts(loss, batch):
    stream = torch.get_rng_state()
    terms, fam = loss(batch), loss.fam_loss(loss.memory[:])
    assert torch.get_rng_state().equal(stream)
    assert terms["loss_fam"].item() == pytest.approx(0.5 * fam["fam_distance"].item(), rel=1e-4)
    expected = gradient(loss.rl_loss(batch), loss) + gradient(fam, loss)
    torch.testing.assert_close(gradient(terms, loss), expected, atol=1e-4, rtol=1e-3)
    assert set(loss.parameters()) == set(loss.rl_loss.parameters())


def test_a_copy_is_independent_and_its_parts_stay_tied(loss, batch):
    duplicate, before = copy.deepcopy(loss), loss(batch)
    assert set(duplicate.parameters()).isdisjoint(loss.parameters())
    assert len(list(duplicate.parameters())) == len(list(loss.parameters()))
    torch.testing.assert_close(gradient(duplicate(batch), duplicate), gradient(loss(batch), loss))
    perturb(duplicate.rl_loss)
    assert duplicate(batch)["loss_fam"] != before["loss_fam"]
    assert (loss(batch) == before).all()


def test_state_dict_and_to(loss, batch):
    other = copy.deepcopy(loss)
    perturb(other)
    other.alpha = 2
    other.load_state_dict(loss.state_dict())
    assert (other(batch) == loss(batch)).all()
    other.to(torch.float64)
    assert len(list(other.parameters())) == len(list(loss.parameters()))
    terms = other(batch.apply(lambda values: values.double() if values.is_floating_point() else values))
    assert terms["loss_fam"].dtype == torch.float64
    assert terms["loss_fam"].item() == pytest.approx(loss(batch)["loss_fam"].item(), rel=1e-4)


def test_settings_reach_the_right_part(loss, batch):
    before = loss(batch)
    loss.alpha = 1
    loss.entropy_coeff = 0.02
    loss.set_keys(advantage="adv", action="act")
    terms = loss(batch.rename_key_("advantage", "adv").rename_key_("action", "act"))
    for key in ("loss_fam", "loss_entropy"):
        torch.testing.assert_close(terms[key], 2 * before[key])
    assert "act" in loss.in_keys
    assert loss.critic_network is loss.rl_loss.critic_network
    loss.reduction, loss.loss_mask_key = "none", "valid"
    terms = loss(batch.set("valid", torch.arange(8) < 3))
    assert terms["loss_fam"].shape == (64,)
    assert terms["loss_objective"].count_nonzero() == 3
    loss.entropy_bonus, loss.p = False, 2
    assert "loss_entropy" not in loss(batch)
    assert loss.fam_loss.p == 2
    with pytest.raises(ValueError, match="not an accepted"):
        loss.set_keys(advantag="x")


def test_misuse_says_how_to_fix_it(batch):
    actor = make_actor()
    ppo = ClipPPOLoss(actor, make_critic())
    with pytest.raises(ValueError, match="same actor"):
        FMALLoss(ppo, FeatureAttentionLoss(make_actor()), TaskMemory())
    with pytest.raises(TypeError, match="Build it as"):
        FMALLoss(ppo, TaskMemory(), FeatureAttentionLoss(actor))
    same_shape_as_the_default = filled_memory(actor, {"a": 2}, layer="module.0.module.0.2")
    with pytest.raises(ValueError, match="same layer"):
        FMALLoss(ppo, FeatureAttentionLoss(actor), same_shape_as_the_default)(batch)
