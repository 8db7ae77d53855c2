import copy
import lzma
from pathlib import Path

import pytest
import torch
from quick import Updates, experiment, learn, run

from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.fitting.muon import MuonAndAdam
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.training.checkpoints import Checkpoints
from fmal_torchrl.training.optimizer import AgentOptimizer


def step_with(optimizer, agent, seed):
    """Takes a step on random gradients. Returns each parameter's gradient and change."""
    generator, before = torch.Generator().manual_seed(seed), copy.deepcopy(agent.state_dict())
    gradients = {name: torch.randn(value.shape, generator=generator) for name, value in before.items()}
    for name, parameter in agent.named_parameters():
        parameter.grad = torch.empty_like(parameter).copy_(gradients[name]) if parameter.requires_grad else None
    optimizer.step()
    return {name: (gradients[name], value - before[name]) for name, value in agent.state_dict().items()}


def test_without_muon_it_is_adam():
    ours = Agent("small", SPACES)
    plain = copy.deepcopy(ours)
    optimizer, adam = AgentOptimizer(ours, PPOConfig()), torch.optim.Adam(plain.parameters(), 5e-4, eps=1e-5)
    for seed in range(3):
        step_with(optimizer, ours, seed), step_with(adam, plain, seed)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)
    assert optimizer.state_dict().keys() == adam.state_dict().keys()


@pytest.mark.parametrize("network", ["small", "impala"])
def test_inner_weights_move_against_the_gradients_polar_factor_and_the_rest_as_under_adam(network):
    agent = Agent(network, SPACES)
    steps = step_with(AgentOptimizer(agent, PPOConfig(lr=0.1, muon_lr=0.002)), agent, 0)
    for name, (gradient, change) in steps.items():
        if name.endswith("bias") or "_output" in name:
            torch.testing.assert_close(change, -0.1 * gradient / (gradient.abs() + 1e-5))
            continue
        left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
        # Five Newton-Schulz steps leave singular values between 0.68 and 1.2.
        assert torch.cosine_similarity(change.flatten(), -(left @ right).flatten(), 0) > 0.96
        assert 0.68 < change.square().mean().sqrt() / (0.2 * 0.002) < 1.2


@pytest.mark.parametrize("shape", [(8, 16), (16, 8)])
def test_a_dead_unit_brings_no_subnormal_number_into_a_product(shape, monkeypatch):
    weight, addmm, factors = torch.zeros(shape), torch.Tensor.addmm, []
    monkeypatch.setattr(torch.Tensor, "addmm", lambda *each, **scales: factors.extend(each) or addmm(*each, **scales))
    optimizer = MuonAndAdam([weight], [weight], lr=0, muon_lr=0.01, momentum=0.5)
    for step in range(160):  # Halving a momentum this often passes the smallest float32.
        weight.grad = torch.randn(shape)
        weight.grad[0] *= step == 0
        optimizer.step()
    sizes = torch.cat([each.flatten() for each in factors]).abs()
    assert sizes[sizes > 0].min() >= torch.finfo().tiny
    weight.grad = torch.full(shape, torch.nan)
    optimizer.step()
    assert weight.isnan().all()  # Divergence still shows.


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_its_steps_are_those_of_torchs_muon(precision):
    agent, name = Agent("small", SPACES, precision), "cnn.4.weight"
    agent.hidden.requires_grad_(False)  # Its size makes bf16 slow on most CPUs.
    optimizer, matrix = AgentOptimizer(agent, PPOConfig(muon_lr=0.002)), torch.zeros(32, 288)
    muon = torch.optim.Muon([matrix], 0.002, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for seed in range(3):
        gradient, change = step_with(optimizer, agent, seed)[name]
        matrix.zero_().grad = gradient.flatten(1)
        muon.step()
        assert (change.flatten(1) - matrix).norm() < 0.03 * matrix.norm()


def test_a_frozen_weight_stays():
    agent = Agent("small", SPACES)
    optimizer = AgentOptimizer(agent, PPOConfig(muon_lr=0.002))
    step_with(optimizer, agent, 0)
    agent.hidden.weight.requires_grad_(False)
    steps = step_with(optimizer, agent, 1)
    assert [name for name, (_, change) in steps.items() if not change.any()] == ["hidden.weight"]


@pytest.mark.parametrize("muon_lr", [0, 0.002])
def test_it_goes_on_from_a_checkpoint_as_if_it_had_not_stopped(tmp_path, muon_lr):
    agent, config = Agent("small", SPACES), PPOConfig(muon_lr=muon_lr)
    optimizer = AgentOptimizer(agent, config)
    step_with(optimizer, agent, 0)
    Checkpoints(tmp_path).offer(optimizer.state_dict(), now=True)
    twin = copy.deepcopy(agent)
    resumed = AgentOptimizer(twin, config)
    resumed.load_state_dict(Checkpoints(tmp_path).load())
    step_with(optimizer, agent, 1), step_with(resumed, twin, 1)
    torch.testing.assert_close(twin.state_dict(), agent.state_dict(), atol=0, rtol=0)


def test_a_stored_state_of_muon_opens(tmp_path):
    stored = Path(__file__).parents[1] / "data/format_2/muon.safetensors.xz"
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/000001.safetensors").write_bytes(lzma.decompress(stored.read_bytes()))
    optimizer = AgentOptimizer(Agent("small", SPACES), PPOConfig(muon_lr=0.002))
    optimizer.load_state_dict(Checkpoints(tmp_path).load())
    state = optimizer.state_dict()
    assert (len(state["muon"]), len(state["state"])) == (4, 8)
    for average in (*state["muon"], *(moments["exp_avg"] for moments in state["state"].values())):
        torch.testing.assert_close(average.flatten(), 0.1 * (torch.arange(average.numel()) % 7))


def test_a_run_with_muon_trains_the_cnn_on_every_task_and_resumes(tmp_path, short_episodes):
    words = ["ppo.lr=0", "ppo.muon_lr=2e-3", "steps_per_task=1024"]
    with pytest.raises(KeyboardInterrupt):
        learn(experiment(tmp_path, *words), Updates(lambda _, updates: updates == 3))
    stopped = experiment(tmp_path, *words).state
    finished, updates = run(tmp_path, *words)
    assert [update["train/loss_fam"] > 0 for update in updates] == [True]
    before, after = stopped.agent.state_dict(), finished.agent.state_dict()
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == {"cnn.0.weight", "cnn.2.weight", "cnn.4.weight", "hidden.weight"}
