import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch.distributions import Categorical, kl_divergence
from toys import FunctionalNet, filled_memory, make_actor, perturb

from fmal_torchrl import AGEM, GEM
from fmal_torchrl.objectives.projection import projected_gradient


def by_the_dual(gradient, constraints, margin):
    """Equation 11 of the GEM paper, with a general solver."""
    g, rows = gradient.double().numpy(), constraints.double().numpy()
    square, linear = rows @ rows.T, rows @ g
    solution = minimize(
        lambda v: (v @ square @ v / 2 + linear @ v, square @ v + linear),
        np.ones(len(rows)),
        jac=True,
        bounds=[(margin, None)] * len(rows),
        tol=1e-14,
    )
    return torch.from_numpy(g + solution.x @ rows).float()


@pytest.mark.parametrize("margin", [0, 0.5])
@pytest.mark.parametrize("seed", range(12))
def test_the_projection_solves_the_papers_program(seed, margin):
    torch.manual_seed(seed)
    gradient, constraints = torch.randn(9), torch.randn(1 + seed % 5, 9)
    constraints = torch.cat([constraints, constraints[: seed % 2], torch.zeros(seed % 3 // 2, 9)])
    projected = projected_gradient(gradient, constraints, margin)
    if (constraints @ gradient >= 0).all():
        assert projected is gradient
    else:
        torch.testing.assert_close(projected, by_the_dual(gradient, constraints, margin), atol=1e-4, rtol=0)
        assert (constraints @ projected > -1e-5).all()


def test_a_tiny_constraint_binds_as_a_large_one_does():
    projected = projected_gradient(torch.tensor([-1.0, -2, 3]), torch.tensor([[1e-12, 0, 0], [0, 1e3, 0]]))
    torch.testing.assert_close(projected, torch.tensor([0.0, 0, 3]))


@pytest.mark.parametrize("kind", [AGEM, GEM])
def test_each_old_task_constrains_the_actors_gradient(kind):
    actor = make_actor(network := FunctionalNet())
    memory, parameters = filled_memory(actor, {"a": 1, "b": 1, "now": 1}), list(network.parameters())
    perturb(network, 0.3)
    rows, projection = memory[:2], kind(actor, memory, batch_size=4)
    losses = kl_divergence(Categorical(logits=rows["logits"]), Categorical(logits=network(rows["pixels"] / 255)))
    old = [torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True) for loss in losses]
    old = torch.stack([torch.cat([part.flatten() for part in each]) for each in old])

    def projected(gradient):
        for parameter, part in zip(parameters, gradient.split([each.numel() for each in parameters]), strict=True):
            parameter.grad = part.view(parameter.shape).clone()
        return projection.project("now"), torch.cat([each.grad.flatten() for each in parameters])

    gradient, mean = 0.01 * torch.randn(old.shape[1]) - old.mean(0), old.mean(0)
    expected = gradient - gradient @ mean / (mean @ mean) * mean
    expected = by_the_dual(gradient, old, projection.margin) if kind is GEM else expected
    torch.testing.assert_close(projected(gradient), (True, expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(projected(harmless := old.pinverse().sum(1)), (False, harmless), atol=0, rtol=0)
