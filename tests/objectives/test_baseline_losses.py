"""Each term's value and gradient against a calculation that shares no code with it."""

import copy
from collections import Counter

import pytest
import torch
from tensordict import TensorDict
from torch.distributions import Categorical, kl_divergence
from torch.func import functional_call, grad, vmap
from torchrl.objectives import ClipPPOLoss
from toys import ACTIONS, FunctionalNet, filled_memory, make_actor, make_critic, perturb, random_states

from fmal_torchrl import (
    AddedLoss,
    CLEARLoss,
    DistillationLoss,
    EWCLoss,
    FeatureAttentionLoss,
    FeatureMatchingLoss,
    FisherMemory,
    FMALLoss,
    LogitMatchingLoss,
    PathIntegral,
    TaskMemory,
    TeacherLoss,
    WeightMemory,
    WeightPenaltyLoss,
    output_sensitivity,
)


def assert_same(value, expected, *modules, tolerance=1e-4):
    parameters = [parameter for module in modules for parameter in module.parameters()]
    ours, theirs = (
        torch.cat(
            [g.flatten() for g in torch.autograd.grad(each, parameters, retain_graph=True, materialize_grads=True)]
        )
        for each in (value, expected)
    )
    assert value.item() == pytest.approx(expected.item(), rel=tolerance)
    assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("p", [1, 2])
def test_feature_matching(p):
    old, states = FunctionalNet(), random_states(6)
    memory = TaskMemory(features=True)
    memory.add_task(make_actor(old), states, "old")
    assert FeatureMatchingLoss(make_actor(old), alpha=1, p=p)(memory[:])["loss_fm"] < 0.005
    perturb(network := copy.deepcopy(old), 0.5)
    now, then = (each.features(states["pixels"]).flatten(1) for each in (network, old))
    difference = now / now.norm(dim=1, keepdim=True) - (then / then.norm(dim=1, keepdim=True)).detach()
    loss = FeatureMatchingLoss(make_actor(network), alpha=0.3, p=p)
    assert_same(loss(memory[:])["loss_fm"], 0.3 * difference.norm(p, dim=1).mean(), network, tolerance=2e-3)
    with pytest.raises(KeyError, match="features=True"):
        loss(memory[:].exclude("features"))


@pytest.mark.parametrize(
    ("kind", "key", "error"),
    [
        (
            DistillationLoss,
            "loss_distill",
            lambda new, old: kl_divergence(Categorical(logits=old), Categorical(logits=new)),
        ),
        (LogitMatchingLoss, "loss_logits", lambda new, old: ((new - old) ** 2).sum(1) / ACTIONS),
    ],
)
def test_distillation_and_logit_matching(kind, key, error):
    actor = make_actor(network := FunctionalNet())
    rows = filled_memory(actor, {"a": 2, "b": 5})[:]
    perturb(network, 0.5)
    errors = error(network(rows["pixels"] / 255), rows["logits"])
    assert_same(kind(actor, alpha=0.3)(rows)[key], 0.3 * (errors[:2].mean() + errors[2:].mean()) / 2, network)


def fisher_and_weights(network, states):
    weights = {name: parameter.detach().clone() for name, parameter in network.named_parameters()}

    def log_prob(weights, pixels, action):
        return functional_call(network, weights, pixels[None])[0].log_softmax(0).gather(0, action[None])[0]

    gradients = vmap(grad(log_prob), (None, 0, 0))(weights, states["pixels"], states["action"])
    return {name: (each**2).mean(0) for name, each in gradients.items()}, weights


@pytest.mark.parametrize("decay", [None, 0.5])
def test_ewc(decay):
    actor, memory, kept = make_actor(network := FunctionalNet()), FisherMemory(decay), []
    loss = EWCLoss(actor, memory, alpha=7)
    assert loss()["loss_ewc"] == 0
    for task in ("a", "b"):
        memory.add_task(actor, states := random_states(9), task)
        fisher, weights = fisher_and_weights(network, states)
        norm = 1 if decay is None else sum(each.square().sum() for each in fisher.values()) ** 0.5
        kept.append(({name: each / norm for name, each in fisher.items()}, weights))
        perturb(network)

    def penalty(fisher, anchor):
        return 3.5 * sum((fisher[name] * (now - anchor[name]) ** 2).sum() for name, now in network.named_parameters())

    first = penalty(*kept[0]) if decay is None else decay * penalty(kept[0][0], kept[1][1])
    assert_same(loss()["loss_ewc"], first + penalty(*kept[1]), network)
    assert memory.nbytes == (4 if decay is None else 2) * sum(parameter.nbytes for parameter in network.parameters())
    loss.current_task = "a"
    assert_same(loss()["loss_ewc"], penalty(*kept[1]) + (0 if decay is None else first), network)


def squared_changes(network, importance, anchor):
    return sum((importance[name] * (now - anchor[name]) ** 2).sum() for name, now in network.named_parameters())


def test_l2_and_mas_sum_their_importances_and_keep_the_newest_weights():
    actor, plain, sensitive, sums = make_actor(network := FunctionalNet()), WeightMemory(), WeightMemory(), Counter()
    for _ in range(2):
        states, weights = random_states(5), copy.deepcopy(network.state_dict())
        plain.keep(actor, 1.0)
        sensitive.keep(actor, output_sensitivity(actor, states))
        norm = grad(lambda weights, pixels: functional_call(network, weights, pixels[None]).square().sum())
        for name, each in vmap(norm, (None, 0))(weights, states["pixels"]).items():
            sums[name] += each.abs().mean(0)
        perturb(network)
    for memory, importance in [(plain, dict.fromkeys(sums, 2)), (sensitive, sums)]:
        loss = WeightPenaltyLoss(actor, memory, alpha=3, name="any")
        assert_same(loss()["loss_any"], 3 * squared_changes(network, importance, weights), network)


def test_si_follows_the_tasks_own_gradient_through_clipping_and_a_penalty():
    actor, memory, sums = make_actor(network := FunctionalNet()), WeightMemory(), Counter()
    path, penalty, named = (
        PathIntegral(actor, 0.01),
        WeightPenaltyLoss(actor, memory, alpha=50),
        dict(network.named_parameters()),
    )
    for _ in range(2):
        path.restart()
        optimizer, start, gains = (
            torch.optim.Adam(actor.parameters(), 0.01),
            copy.deepcopy(network.state_dict()),
            Counter(),
        )
        for _ in range(6):
            states, before = random_states(4), copy.deepcopy(network.state_dict())
            task_loss = torch.nn.functional.cross_entropy(network(states["pixels"]), states["action"])
            own = torch.autograd.grad(task_loss, named, retain_graph=True, materialize_grads=True)
            optimizer.zero_grad()
            (task_loss + penalty()["loss_penalty"]).backward()
            path.before_step(penalty)
            torch.nn.utils.clip_grad_norm_(actor.parameters(), 0.1)
            optimizer.step()
            path.after_step()
            for name, now in network.state_dict().items():
                gains[name] -= own[name] * (now - before[name])
        memory.keep(actor, path.importance())
        weights = copy.deepcopy(network.state_dict())
        for name, gain in gains.items():
            sums[name] = (sums[name] + gain / ((weights[name] - start[name]) ** 2 + 0.01)).relu()
    assert gains["hidden.weight"].min() < 0
    perturb(network)
    assert_same(penalty()["loss_penalty"], 50 * squared_changes(network, sums, weights), network, tolerance=1e-3)


def test_lwf():
    actor, states = make_actor(network := FunctionalNet()), random_states(6)
    loss = TeacherLoss(actor, make_actor(old := copy.deepcopy(network)), alpha=0.3)
    perturb(network, 0.5)
    then, now = (Categorical(logits=each(states["pixels"])) for each in (old, network))
    assert_same(loss(states.reshape(2, 3))["loss_teacher"], 0.3 * kl_divergence(then, now).mean(), network)
    assert set(loss.parameters()) == set(network.parameters())
    with pytest.raises(ValueError, match="deep copy"):
        TeacherLoss(actor, actor)


def test_clear():
    actor, critic, games, length = make_actor(network := FunctionalNet()), make_critic(), 3, 7
    unrolls = random_states(games * length).reshape(games, length)
    after = {"reward": torch.randn(games, length, 1), "done": torch.rand(games, length, 1) < 0.25}
    unrolls.update(
        {"logits": torch.randn(games, length, ACTIONS), "state_value": torch.randn(games, length, 1), "next": after}
    )
    expected = dict.fromkeys(["loss_vtrace", "loss_policy_cloning", "loss_value_cloning"], 0)
    for unroll in unrolls:
        now, then = Categorical(logits=network(unroll["pixels"])), Categorical(logits=unroll["logits"])
        value, log_prob = critic.module(unroll["pixels"])[:, 0], now.log_prob(unroll["action"])
        weight = (log_prob - then.log_prob(unroll["action"])).exp().clamp(max=1).detach()
        discount, reward, known = 0.9 * ~unroll["next", "done"][:, 0], unroll["next", "reward"][:, 0], value.detach()
        surprise = weight[:-1] * (reward[:-1] + discount[:-1] * known[1:] - known[:-1])
        # Equation 1 of the IMPALA paper, as its sum and not its recursion.
        target = [
            known[s] + sum((discount * weight)[s:t].prod() * surprise[t] for t in range(s, length - 1))
            for s in range(length)
        ]
        for t in range(length - 1):
            advantage = weight[t] * (reward[t] + discount[t] * target[t + 1] - known[t])
            expected["loss_vtrace"] += (
                -advantage * log_prob[t] + 0.25 * (value[t] - target[t]) ** 2 - 0.01 * now.entropy()[t]
            )
            expected["loss_policy_cloning"] += 0.3 * kl_divergence(then, now)[t]
            expected["loss_value_cloning"] += 0.2 * (value[t] - unroll["state_value"][t, 0]) ** 2
    terms = CLEARLoss(actor, critic, gamma=0.9, policy_cloning=0.3, value_cloning=0.2)(unrolls)
    assert unrolls["next", "done"][:, :-1].any()
    for name, total in expected.items():
        assert_same(terms[name], total / (games * (length - 1)), network, critic)


def test_terms_stack_and_each_keeps_its_own_settings():
    actor, fisher = make_actor(), FisherMemory()
    first, second = filled_memory(actor, {"old": 1}), filled_memory(actor, {"old": 1})
    fisher.add_task(actor, random_states(2), "old")
    perturb(actor)
    inner = FMALLoss(ClipPPOLoss(actor, make_critic()), FeatureAttentionLoss(actor, alpha=2), first, batch_size=3)
    loss = FMALLoss(AddedLoss(inner, penalty := EWCLoss(actor, fisher)), DistillationLoss(actor), second)
    loss.alpha, loss.entropy_coeff = 5, 0.5
    loss.set_keys(advantage="adv")
    assert (inner.alpha, penalty.alpha, loss.alpha, inner.rl_loss.entropy_coeff) == (2, 10, 5, 0.5)
    assert (inner.memory, inner.batch_size, loss.memory, loss.batch_size) == (first, 3, second, 64)
    batch = random_states(4).update(
        TensorDict(adv=torch.ones(4, 1), value_target=torch.ones(4, 1), action_log_prob=-torch.ones(4))
    )
    terms = copy.deepcopy(loss)(batch)
    assert set(terms.keys()) >= {"loss_objective", "loss_fam", "loss_ewc", "loss_distill"} <= set(loss.out_keys)
    torch.testing.assert_close(terms["loss_distill"], DistillationLoss(actor, alpha=5)(second[:])["loss_distill"])
    loss.current_task = "old"
    assert [loss(batch)[name] for name in ("loss_fam", "loss_ewc", "loss_distill")] == [0, 0, 0]
    for name, message in [("loss_fam", "would replace"), ("penalty", "would be trained on")]:
        with pytest.raises(KeyError, match=message):
            AddedLoss(loss, lambda name=name: {name: torch.zeros(())})(batch)
