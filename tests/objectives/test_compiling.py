import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torchrl.objectives import ClipPPOLoss
from toys import FunctionalNet, filled_memory, make_actor, make_critic, perturb, random_states

from fmal_torchrl import FeatureAttentionLoss, FeatureMatchingLoss, FMALLoss, LogitMatchingLoss, TaskMemory


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


@pytest.fixture
def batch():
    numbers = {"advantage": torch.randn(8, 1), "value_target": torch.randn(8, 1), "action_log_prob": -torch.rand(8)}
    return random_states(8).update(numbers)


def make_loss(kind=FeatureAttentionLoss, functional=False, tasks=("a", "b"), network=None, **options):
    actor, memory = make_actor(network), TaskMemory(6, features=True, **options)
    for task in tasks:
        memory.add_task(actor, random_states(6), task)
    perturb(actor)
    ppo = ClipPPOLoss(actor, make_critic(), functional=functional)
    return FMALLoss(ppo, kind(actor, alpha=0.5), memory, batch_size=5)


def terms_and_gradients(loss, batch):
    terms = loss(batch)
    total = sum(value for name, value in terms.items() if name.startswith("loss_"))
    return terms.to_dict(), torch.autograd.grad(total, list(loss.parameters()), materialize_grads=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"functional": True, "network": FunctionalNet(), "frame_bytes": 120}, marks=pytest.mark.slow),
        pytest.param({"kind": FeatureMatchingLoss}, marks=pytest.mark.slow),
        pytest.param({"kind": LogitMatchingLoss}, marks=pytest.mark.slow),
    ],
    ids=["fam", "functional-compressed", "fm", "logits"],
)
def test_it_is_one_graph_with_eagers_samples_and_gradients(options, batch):
    eager, backend = make_loss(**options), CompileCounterWithBackend("aot_eager")
    loss = copy.deepcopy(eager)
    compiled = torch.compile(loss, fullgraph=True, backend=backend)
    for alpha in (0.5, 0.5, 2.0):
        loss.alpha = eager.alpha = alpha
        torch.testing.assert_close(*(terms_and_gradients(each, batch) for each in (compiled, eager)))
        perturb(eager)
        loss.load_state_dict(eager.state_dict())
    assert backend.frame_count == 1


def test_an_actor_never_gets_the_graph_of_another_with_the_same_layers():
    for slope in (0.1, 0.9):
        actor = make_actor(nn.Sequential(nn.Conv2d(3, 2, 9), nn.LeakyReLU(slope), nn.Flatten(), nn.Linear(16, 4)))
        rows, loss = filled_memory(actor, {"a": 4})[:], FeatureAttentionLoss(actor, alpha=1)
        perturb(actor)
        assert (torch.compile(loss, fullgraph=True, backend="aot_eager")(rows) == loss(rows)).all()


def test_a_copy_of_a_loss_compiled_in_place_trains_itself(batch):
    loss = make_loss()
    loss.compile(backend="aot_eager")
    duplicate = copy.deepcopy(loss)
    duplicate.alpha = 0
    terms, gradients = terms_and_gradients(duplicate, batch)
    assert terms["loss_fam"] == 0
    assert all(gradient.any() for gradient in gradients)


@pytest.mark.slow
def test_one_compiled_loss_follows_a_long_sequence(batch):
    eager, backend = make_loss(tasks=()), CompileCounterWithBackend("aot_eager")
    loss = copy.deepcopy(eager)
    compiled = torch.compile(loss, fullgraph=True, backend=backend)
    for task in [*range(10), 3]:
        loss.current_task = eager.current_task = task
        torch.testing.assert_close(*(terms_and_gradients(each, batch) for each in (compiled, eager)))
        teacher, states = make_actor(), random_states(6)
        for each in (loss, eager):
            each.memory.add_task(teacher, states, task)
    assert backend.frame_count == 3  # With no old task, with one, and with several.
