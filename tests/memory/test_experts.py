import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from scipy.stats import multivariate_normal
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from toys import NETWORKS, make_actor, perturb, random_states

from fmal_torchrl import ExpertMemory, TaskMemory
from fmal_torchrl.envs import make_procgen
from fmal_torchrl.memory.experts import sure_budget
from fmal_torchrl.memory.router import Router, _traits, blank_summary, with_task


def summary_of(tasks):
    summary = blank_summary(tasks[0])
    for index, frames in enumerate(tasks):
        summary = with_task(summary, index, frames)
    return summary


def tinted(task, count=300):
    states = random_states(count)
    states["pixels"][:, task] /= 4
    return states


def three_experts(network, budget=10**6):
    memory, actors = ExpertMemory(budget), [make_actor(network()) for _ in range(3)]
    for task, actor in enumerate(actors):
        memory.add_task(actor, tinted(task), f"task {task}")
    return memory, actors


def test_the_router_knows_games_on_levels_that_it_has_not_seen():
    def frames(count, **levels):
        games = ("starpilot", "bossfight", "coinrun", "ninja")  # Each pair shares its backgrounds.
        return [make_procgen(game, num_envs=count, **levels).reset()["pixels"] for game in games]

    router = Router(summary_of(frames(256, num_levels=200)))
    for game, unseen in enumerate(frames(32, start_level=1000)):
        assert (router(unseen) == game).float().mean() > 0.9


def test_it_chooses_the_likeliest_gaussian():
    tasks = [scale * torch.rand(400, 2, 7, 6) for scale in (1, 1.02, 1.04)]
    summary, frames = summary_of(tasks), 1.02 * torch.rand(200, 2, 7, 6)
    traits = [_traits(summary, each).double() for each in tasks]
    pooled = sum(each.T.cov(correction=0) for each in traits) / 3
    floor = 1e-4 * pooled.diag().mean() * torch.eye(len(pooled))
    densities = [
        multivariate_normal(each.mean(0), 0.97 * each.T.cov(correction=0) + 0.03 * pooled + floor).logpdf
        for each in traits
    ]
    expected = torch.stack([torch.tensor(density(_traits(summary, frames))) for density in densities]).argmax(0)
    assert expected.bincount().min() > 10
    assert (Router(summary)(frames) == expected).float().mean() > 0.95


@pytest.mark.parametrize(("height", "width"), [(1, 4), (7, 7), (6, 5)])
def test_where_a_thing_is_tells_tasks_apart_up_to_the_last_pixel(height, width):
    tasks = torch.zeros(3, 4, 1, height, width, dtype=torch.uint8)
    tasks[1, ..., 0, 0] = tasks[2, ..., -1, -1] = 255
    assert Router(summary_of(tasks))(tasks[:, 0]).tolist() == [0, 1, 2]


@pytest.mark.parametrize("network", NETWORKS)
def test_each_state_gets_the_logits_of_its_own_tasks_network(network):
    memory, actors = three_experts(network)
    policy, order = memory.policy(make_actor(network())), torch.randperm(120)
    states = [tinted(task, 40) for task in range(3)]
    expected = torch.cat([actor.eval()(own.copy())["logits"] for actor, own in zip(actors, states, strict=True)])[order]
    played = policy(TensorDict.cat(states)[order].exclude("action").reshape(2, 60)).reshape(-1)
    assert policy.route(played).equal(order // 40)
    assert (played["logits"] - expected).square().mean() < 0.03 * expected.var(0).mean()
    assert played["action"].shape == (120,)
    assert policy(played[5].select("pixels"))["logits"].allclose(played["logits"][5], atol=1e-5)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode, partial(torch.autocast, "cpu")])
def test_it_reopens_and_takes_a_returning_task_in_any_mode(mode):
    (memory, actors), states = three_experts(NETWORKS[0]), tinted(1)
    torch.save(memory.state_dict(), file := io.BytesIO())
    (reopened := ExpertMemory(memory.budget)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    before = memory.policy(actors[0])(states.copy())["logits"]
    perturb(actors[1])
    memory.add_task(actors[1], states, "task 1")
    stream = torch.get_rng_state()
    with mode():
        reopened.add_task(actors[1], states, "task 1")
        policy = reopened.policy(actors[0])
    assert torch.get_rng_state().equal(stream)
    assert policy.tasks == ["task 0", "task 1", "task 2"]
    assert policy(states.copy())["logits"].equal(memory.policy(actors[0])(states.copy())["logits"])
    assert not policy(states.copy())["logits"].allclose(before, atol=0.01)


@pytest.mark.parametrize("network", NETWORKS)
def test_the_sure_budget_holds_and_is_kept_to(network):
    budget = sure_budget(make_actor(network()), random_states(1), 3)
    assert 0.8 * budget < three_experts(network, budget)[0].nbytes <= budget


def test_a_task_without_room_is_refused_and_nothing_is_lost():
    memory, actors = three_experts(NETWORKS[0], 70_000)
    kept = memory.nbytes
    with pytest.raises(ValueError, match="too small for 4 experts. Raise it to"):
        memory.add_task(actors[0], tinted(0), "one more")
    assert (len(memory.tasks), memory.nbytes) == (3, kept)


def test_a_policy_takes_the_state_of_another_and_leaves_its_memory_alone():
    (memory, actors), other = three_experts(NETWORKS[0]), ExpertMemory(10**6)
    for task in range(3):
        other.add_task(actors[0], tinted(2 - task), task)
    (policy := memory.policy(actors[0])).load_state_dict((source := other.policy(actors[0])).state_dict())
    assert policy.router.whitening.equal(source.router.whitening)
    assert policy.route(tinted(0, 3)).tolist() == [2] * 3
    assert memory.policy(actors[0]).route(tinted(0, 3)).tolist() == [0] * 3


def test_rows_of_a_task_memory_stand_for_their_float_frames():
    actor, experts, rows = make_actor(), ExpertMemory(10**6), TaskMemory(300)
    for task in range(3):
        rows.add_task(actor, tinted(task), "newest")
        experts.add_task(actor, rows[:], task)
    assert experts.policy(actor).route(TensorDict.cat([tinted(task, 1) for task in range(3)])).tolist() == [0, 1, 2]
    assert experts.policy(actor).route(rows[:5]).tolist() == [2] * 5


def test_what_cannot_be_routed_is_refused():
    actor = TensorDictModule(torch.nn.Linear(3, 2), ["numbers"], ["logits"])
    with pytest.raises(ValueError, match="reads an image"):
        ExpertMemory(10**6).add_task(
            actor, TensorDict(numbers=torch.rand(4, 3), action=torch.zeros(4), batch_size=[4]), 0
        )
    with pytest.raises(ValueError, match="holds no expert"):
        ExpertMemory(10**6).policy(actor)
