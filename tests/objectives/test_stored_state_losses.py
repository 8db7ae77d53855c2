import copy

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import GRUModule, ProbabilisticActor, TanhNormal
from toys import NETWORKS, FunctionalNet, convnet, filled_memory, make_actor, perturb, random_states

from fmal_torchrl import FeatureAttentionLoss, LogitMatchingLoss, TaskMemory
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.models.agent import Agent

LOSSES = [(FeatureAttentionLoss, "loss_fam"), (LogitMatchingLoss, "loss_logits")]


@pytest.mark.parametrize("network", NETWORKS)
def test_fam_is_zero_until_the_network_changes_and_then_trains_the_first_convolution(network):
    actor = make_actor(network())
    batch, loss = filled_memory(actor, {"a": 16}).sample(8), FeatureAttentionLoss(actor, alpha=1)
    before, untouched = copy.deepcopy(actor.state_dict()), batch.clone()
    assert loss(batch)["loss_fam"] < 1e-4
    assert all(value.equal(before[name]) for name, value in actor.state_dict().items())
    assert all(module.training for module in actor.modules())
    perturb(actor)
    value = loss(batch)["loss_fam"]
    value.backward()
    assert value > 0.1
    first_convolution = getattr(actor.module[0].module, "right", None) or actor  # Of the branch that is held.
    assert next(first_convolution.parameters()).grad.abs().max() > 1e-3
    assert (batch == untouched).all()


@pytest.mark.parametrize("network", ["impala", "small"])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_an_unchanged_network_has_no_fam_loss_in_either_precision(network, precision):
    actor, memory = Agent(network, SPACES, precision).actor(), TaskMemory()
    memory.add_task(actor, random_states(24).set("pixels", torch.randint(256, (24, 3, 64, 64), dtype=torch.uint8)), 0)
    with torch.autocast("cpu"):
        terms = FeatureAttentionLoss(actor)(memory.sample(7))
    assert terms["loss_fam"].dtype == torch.float32
    assert terms["fam_distance"] < 0.02  # Unrelated maps are about 9 apart.


def test_the_modules_gradient_equals_finite_differences():
    actor = make_actor(FunctionalNet()).double()
    states, memory = random_states(3), TaskMemory()
    memory.add_task(actor, states.set("pixels", states["pixels"].double()), "a")
    perturb(actor)
    loss, network = FeatureAttentionLoss(actor, alpha=1), actor.module[0].module
    # gradcheck nudges its inputs in place, so the module sees each nudge.
    parameters = (network.stem.bias, network.hidden.bias, network.output.weight)
    assert torch.autograd.gradcheck(lambda *_: loss(memory[:])["loss_fam"], parameters)


def test_logit_matching_weighs_tasks_equally():
    actor = make_actor()
    batch = filled_memory(actor, {"a": 9, "b": 1})[:].clone()
    batch["logits"] += torch.where(batch["task"] == 0, 1.0, 3.0)[:, None]
    assert LogitMatchingLoss(actor, alpha=1)(batch)["loss_logits"].item() == pytest.approx((1 + 9) / 2)
    assert LogitMatchingLoss(actor, alpha=1)(batch.exclude("task"))["loss_logits"].item() == pytest.approx((9 + 9) / 10)


@pytest.mark.parametrize(("kind", "key"), LOSSES)
def test_reductions_alpha_and_state_dict(kind, key):
    actor = make_actor()
    batch = filled_memory(actor, {"a": 6})[:]
    perturb(actor)
    each = kind(actor, alpha=1, reduction="none")(batch.reshape(2, 3))[key]
    assert each.shape == (2, 3)
    torch.testing.assert_close(kind(actor, alpha=1, reduction="sum")(batch)[key], each.sum())
    loss = kind(actor, alpha=1)
    loss.alpha = 0.25
    restored = kind(make_actor())
    restored.load_state_dict(loss.state_dict())
    for module in (loss, restored, copy.deepcopy(loss)):
        assert set(module(batch).keys()) == set(module.out_keys)
        torch.testing.assert_close(module(batch)[key], each.mean() / 4)
    with torch.no_grad():
        assert not loss(batch)[key].requires_grad


def test_logit_matching_ignores_actions_masked_with_minus_infinity():
    network = convnet()
    network.register_forward_hook(lambda _, inputs, logits: logits + torch.tensor([0, 0, 0, -torch.inf]))
    actor, states, memory = make_actor(network), random_states(4), TaskMemory()
    memory.add_task(actor, states.set("action", states["action"] % 3), "a")
    network[1][-1].bias.data += 2
    value = LogitMatchingLoss(actor, alpha=1)(memory[:])["loss_logits"]
    value.backward()
    assert value.item() == pytest.approx(3 * 2**2 / 4)
    assert all(parameter.grad.isfinite().all() for parameter in actor.parameters())


def test_keys_can_be_renamed():
    module = TensorDictModule(convnet(), [("camera", "front")], ["scores"])
    actor = ProbabilisticActor(module, in_keys={"logits": "scores"}, distribution_class=torch.distributions.Categorical)
    memory = TaskMemory()
    memory.add_task(actor, random_states(4).rename_key_("pixels", ("camera", "front")), "a")
    perturb(actor)
    renamed = memory[:].rename_key_("attention_map", "q").rename_key_("action", "c").rename_key_("logits", "old")
    fam, matching = FeatureAttentionLoss(actor), LogitMatchingLoss(actor)
    expected = fam(memory[:])["loss_fam"], matching(memory[:])["loss_logits"]
    fam.set_keys(attention_map="q", action="c")
    matching.set_keys(stored_logits="old")
    assert fam.in_keys == [("camera", "front"), "c", "q"]
    assert (fam(renamed)["loss_fam"], matching(renamed)["loss_logits"]) == expected


def test_misuse_says_how_to_fix_it():
    network = FunctionalNet()
    actor = make_actor(network)
    batch = filled_memory(actor, {"a": 4})[:]
    for key in ("pixels", "action", "attention_map"):
        with pytest.raises(KeyError, match=f"no '{key}'.*set_keys"):
            FeatureAttentionLoss(actor)(batch.exclude(key))
    with pytest.raises(ValueError, match="Record the memory with the actor and layer"):
        FeatureAttentionLoss(make_actor())(batch)
    with pytest.raises(ValueError, match="never calls it"):
        FeatureAttentionLoss(actor, layer=network.unused)(batch)
    with pytest.raises(ValueError, match="includes a dense layer"):
        FeatureAttentionLoss(actor, layer=network.hidden)(batch)
    with pytest.raises(ValueError, match="recurrent"):
        FeatureAttentionLoss(TensorDictSequential(GRUModule(4, 4, in_key="x", out_key="pixels"), actor))
    with pytest.raises(ValueError, match="not part of the actor"):
        FeatureAttentionLoss(actor, layer=nn.Conv2d(1, 1, 1))
    with pytest.raises(ValueError, match="needs a CNN"):
        FeatureAttentionLoss(make_actor(nn.Sequential(nn.Flatten(), nn.Linear(360, 4))))(batch)
    with pytest.raises(ValueError, match="same actions"):
        LogitMatchingLoss(make_actor(convnet(7)))(batch)
    with pytest.raises(TypeError, match="Wrap a plain network"):
        FeatureAttentionLoss(network)
    with pytest.raises(ValueError, match="alpha"):
        FeatureAttentionLoss(actor, alpha=-1)
    with pytest.raises(ValueError, match="alpha"):
        FeatureAttentionLoss(actor).alpha = -1
    module = TensorDictModule(network, ["pixels"], ["loc", "scale"])
    with pytest.raises(ValueError, match="discretise continuous actions"):
        FeatureAttentionLoss(ProbabilisticActor(module, in_keys=["loc", "scale"], distribution_class=TanhNormal))
