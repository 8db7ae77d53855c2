"""Actors and modes that users bring. Each works to the end, or is refused at the first recording."""

import copy
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchrl.modules import MaskedCategorical, ProbabilisticActor, QValueActor
from torchrl.objectives import ClipPPOLoss, DQNLoss, HardUpdate, SoftUpdate
from toys import (
    ACTIONS,
    ClockEnv,
    FunctionalNet,
    batch_norm_net,
    convnet,
    filled_memory,
    make_actor,
    make_critic,
    perturb,
    random_states,
)

from fmal_torchrl import (
    AddedLoss,
    CLEARLoss,
    DistillationLoss,
    EWCLoss,
    ExpertMemory,
    FeatureAttentionLoss,
    FeatureMatchingLoss,
    FisherMemory,
    FMALLoss,
    LogitMatchingLoss,
    TaskMemory,
    UnrollReservoir,
    adapt_policy,
    consolidate_policy,
    describe_layer,
)
from fmal_torchrl.memory.importance import diagonal_fisher


def plain(wrap=lambda layer: layer):
    layers = [wrap(nn.Conv2d(3, 4, 4, 2)), nn.ReLU(), nn.Flatten(), wrap(nn.Linear(80, 16)), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(16, ACTIONS))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn, self.output = nn.Conv2d(3, 8, 4, 2), nn.Linear(8, ACTIONS)
        self.mix = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, pixels):
        return self.output(self.mix(self.cnn(pixels).relu().flatten(2).transpose(1, 2)).mean(1))


@pytest.fixture(scope="module")
def process_group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


NETWORKS = {
    "self-attention": SelfAttention,
    "ddp": lambda: nn.parallel.DistributedDataParallel(plain()),
    "weight norm": lambda: plain(parametrizations.weight_norm),
    "spectral norm": lambda: plain(parametrizations.spectral_norm),
    "hooked spectral norm": lambda: plain(nn.utils.spectral_norm),
    "pruned": lambda: plain(lambda layer: prune.l1_unstructured(layer, "weight", 0.3)),
    "batch norm": batch_norm_net,
}
MODES = {"inference": torch.inference_mode, "autocast": partial(torch.autocast, "cpu"), "no grad": torch.no_grad}


def whole_sequence(network, mode=nullcontext):
    """Records, trains and delivers, with all but the training inside `mode`. Returns what that computed."""
    actor, env = make_actor(network), ClockEnv([5, 7])
    memory, fisher = TaskMemory(64), FisherMemory()
    with mode():
        states = random_states(64)
        memory.add_task(actor, states, "old")
        fisher.add_task(actor, states[:4], "old")
        assert FeatureAttentionLoss(actor)(memory[:])["fam_distance"] < 1e-5
    memory.add_task(actor, states, "made inside")
    with mode():
        (experts := ExpertMemory(10**6)).add_task(actor, states, "old")
        (previous,) = experts.policy(actor).experts
    perturb(actor, 0.02)
    entropy = actor.get_dist(random_states(2)).entropy().mean()
    terms = FeatureAttentionLoss(actor)(memory[:]).update(EWCLoss(actor, fisher)())
    (terms["loss_fam"] + terms["loss_ewc"] + entropy).backward()
    gradient = torch.cat([weights.grad.flatten() for weights in actor.parameters()])
    with mode():
        adapted = adapt_policy(actor, memory, steps=20, batch_size=16)
        consolidated = consolidate_policy(
            actor, memory, env, "new", previous=previous, states=8, episodes=2, steps=3, batch_size=4
        )
    assert not any(part.training for policy in (adapted, consolidated) for part in policy.modules())
    assert actor.training
    errors = [LogitMatchingLoss(policy)(memory[:])["loss_logits"] for policy in (actor, adapted, consolidated)]
    assert terms["loss_fam"] > 0 and terms["loss_ewc"] > 0 and errors[1] < errors[0]
    return torch.cat([gradient, torch.stack(errors)])


@pytest.mark.parametrize("name", NETWORKS)
def test_it_works_from_the_recording_to_the_delivery(name, process_group):
    assert whole_sequence(NETWORKS[name]()).isfinite().all()


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_mode_changes_no_digit(mode):
    expected = whole_sequence(plain())
    torch.manual_seed(0)
    assert whole_sequence(plain(), MODES[mode]).equal(expected)


def test_an_unchanged_network_has_no_gradient_under_autocast():
    actor = make_actor(plain())
    memory = filled_memory(actor, {"old": 16})
    with torch.autocast("cpu"):
        terms = FeatureAttentionLoss(actor)(memory[:])
    terms["loss_fam"].backward()
    assert terms["fam_distance"] == 0
    assert not any(weights.grad.any() for weights in actor.parameters() if weights.grad is not None)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient


def test_what_cannot_work_is_refused_at_the_first_recording():
    once, locked = plain(), plain()
    once[3].register_forward_hook(lambda _, inputs, output: Once.apply(output))
    locked.lock = threading.Lock()
    for network, message in [(once, "second derivatives.*maps=False"), (locked, "cannot be copied")]:
        with pytest.raises(ValueError, match=message):
            TaskMemory(8).record(make_actor(network), ClockEnv([3]), "task")
        with pytest.raises(ValueError, match=message):
            filled_memory(make_actor(network), {"task": 2})
    TaskMemory(maps=False).add_task(make_actor(once), random_states(2), "task")


def test_a_cnn_that_ends_at_one_point_needs_its_layer_named():
    cnn = [nn.Conv2d(3, 4, 4, 2), nn.ReLU(), nn.Conv2d(4, 8, (5, 4)), nn.ReLU()]
    actor = make_actor(nn.Sequential(*cnn, nn.Flatten(), nn.Linear(8, ACTIONS)))
    with pytest.raises(ValueError, match=r"\[4, 5, 4\] into 1x1.*layer="):
        filled_memory(actor, {"task": 2})
    with pytest.raises(ValueError, match="1x1 attention map"):
        filled_memory(actor, {"task": 2}, layer=cnn[3])
    assert filled_memory(actor, {"task": 2}, layer=cnn[1])[:]["attention_map"].shape == (2, 5, 4)


def test_users_can_see_which_layer_is_used():
    states = random_states(2)
    assert describe_layer(make_actor(batch_norm_net()), states) == (
        "[5, 5, 4], the output of 'module.0.module.3' (MaxPool2d)"
    )
    assert describe_layer(make_actor(FunctionalNet()), states) == (
        "[5, 5, 4], computed by functions after 'module.0.module.branch' (Conv2d)"
    )


def masked_actor(network, form):
    module = TensorDictModule(network, ["pixels"], ["logits"])
    keys = {"logits": "logits", form: "legal"}
    kwargs = {"padding_value": -1} if form == "indices" else {}
    return ProbabilisticActor(module, in_keys=keys, distribution_class=MaskedCategorical, distribution_kwargs=kwargs)


def with_mask(states, form):
    """The last action is never legal."""
    legal = torch.tensor([0, 1, 2, -1]) if form == "indices" else torch.arange(ACTIONS) < 3
    return states.update({"legal": legal.expand(*states.shape, -1), "action": states["action"] % 3})


@pytest.mark.parametrize("stored_raw", [False, True])
@pytest.mark.parametrize("form", ["mask", "indices"])
def test_a_masked_actor_equals_one_that_has_only_the_legal_actions(form, stored_raw):
    network, states = plain(), with_mask(random_states(12), form)
    network[-1].bias.data[3] = 8
    actors = [masked_actor(network, form), make_actor(nn.Sequential(network, nn.ConstantPad1d((0, -1), 0)))]
    memories = [TaskMemory(), TaskMemory()]
    for actor, memory in zip(actors, memories, strict=True):
        memory.add_task(actor, states, "old")
    if stored_raw:  # As a collector stores them, and as releases up to 0.4.0 did.
        memories[0]["logits"] = network(states["pixels"])
    perturb(network)
    critic, reward = make_critic(), torch.rand(3, 4, 1)
    seen = []
    for actor, memory in zip(actors, memories, strict=True):
        rows, actions = memory[:], memory[:]["logits"].shape[1]
        unrolls = states.clone().set("logits", rows["logits"]).reshape(3, 4)
        unrolls.update({"state_value": reward, "next": {"reward": reward, "done": reward > 0.8}})
        terms = [
            DistillationLoss(actor, alpha=1)(rows)["loss_distill"],
            LogitMatchingLoss(actor, alpha=1)(rows)["loss_logits"] * actions,
            *CLEARLoss(actor, critic)(unrolls).values(),
        ]
        gradients = torch.autograd.grad(sum(terms), network.parameters())
        seen.append(torch.cat([torch.stack(terms), *map(torch.flatten, gradients), diagonal_fisher(actor, states)]))
    torch.testing.assert_close(*seen)


def test_dqn_learns_and_is_held_and_its_target_follows():
    values = TensorDictModule(network := plain(), ["pixels"], ["action_value"])
    actor = QValueActor(values, action_space="categorical", action_mask_key="legal")
    dqn, memory = DQNLoss(actor, action_space="categorical"), TaskMemory()
    loss = AddedLoss(FMALLoss(dqn, FeatureAttentionLoss(actor), memory), dict)
    updater, batch = SoftUpdate(loss, eps=0.5), with_mask(random_states(16), "mask")
    memory.add_task(actor, batch, "old")
    assert memory[:]["logits"][:, :3].allclose(network(batch["pixels"])[:, :3])
    assert memory[:]["logits"][:, 3].isneginf().all()
    done = torch.ones(16, 1, dtype=torch.bool)
    batch["next"] = batch.exclude("action").update({"reward": done.float(), "done": done, "terminated": done})
    optimizer, first = torch.optim.Adam(loss.parameters(), 1e-2), network[-1].bias.detach().clone()
    for _ in range(60):
        terms = loss(batch.clone())
        optimizer.zero_grad()
        sum(value for name, value in terms.items() if name.startswith("loss")).backward()
        optimizer.step()
    assert terms["loss"] < 0.05 and terms["loss_fam"] > 0
    updater.step()
    target = [*dqn.target_value_network_params.values(True, True)]
    assert any(each.shape == first.shape and each.allclose((first + network[-1].bias) / 2) for each in target)


def test_a_copy_of_the_loss_has_targets_of_its_own():
    actor = make_actor()
    ppo = ClipPPOLoss(actor, make_critic(), delay_actor=True)
    twin = copy.deepcopy(FMALLoss(ppo, FeatureAttentionLoss(actor), TaskMemory()))
    updater, _ = (HardUpdate(loss, value_network_update_interval=0) for loss in (twin, ppo))
    before = ppo.target_actor_network_params.clone()
    perturb(twin.fam_loss)
    updater.step()
    assert (twin.target_actor_network_params.data == twin.actor_network_params.data).all()
    assert (ppo.target_actor_network_params.data == before.data).all()


def test_select_out_keys():
    actor, memory = make_actor(convnet()), TaskMemory(features=True)
    memory.add_task(actor, random_states(1), "old")
    perturb(actor)
    batch = actor(random_states(4)).detach().update({key: torch.ones(4, 1) for key in ("advantage", "value_target")})
    losses = [kind(actor) for kind in (FeatureAttentionLoss, FeatureMatchingLoss, LogitMatchingLoss, DistillationLoss)]
    composed = FMALLoss(ClipPPOLoss(actor, make_critic()), FeatureAttentionLoss(actor), memory)
    for loss, given in [*((loss, memory[:]) for loss in losses), (composed, batch)]:
        everything = loss(given)
        for key in list(loss.out_keys):
            terms = loss.select_out_keys(key)(given)
            assert set(terms.keys()) & set(loss.out_keys_source) == {key}
            assert terms[key] == everything[key]
            assert set(loss.reset_out_keys()(given).keys()) == set(everything.keys())


def test_a_reservoir_begun_in_inference_mode_goes_on_outside_it():
    reservoir = UnrollReservoir(10**6, unroll=2)
    with torch.inference_mode():
        reservoir.extend(random_states(6).reshape(2, 3))
    reservoir.extend(random_states(6).reshape(2, 3))
    assert len(reservoir) == 4
