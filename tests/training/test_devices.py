"""The GPU path. These do not need MLflow, so that they run wherever the library does."""

import multiprocessing
import os
import signal

import pytest
import torch
from quick import BRIEF, experiment, learn, run
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode

from fmal_torchrl import DistillationLoss, FeatureAttentionLoss, FMALLoss, TaskMemory
from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.core.options import from_dict
from fmal_torchrl.envs import ScaleReward, make_envpool, make_procgen
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.methods.names import METHODS, find_parts
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.training.experiment import assemble
from fmal_torchrl.training.hardware import Hardware
from fmal_torchrl.training.optimizer import AgentOptimizer
from fmal_torchrl.training.ppo import make_ppo_loss, optimise
from fmal_torchrl.training.rollouts import collect_rollouts

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PPO = PPOConfig(num_envs=16, rollout_steps=32, epochs=1, minibatches=4)


def prepared_update(device, precision=torch.float32, muon_lr=0):
    """A function that makes four optimiser steps of PPO with two replayed terms, the same on every device."""
    torch.manual_seed(0)
    numbers = {key: torch.randn(32, 1) for key in ("state_value", "advantage", "value_target")}
    pixels = torch.randint(256, (32, 3, 64, 64), dtype=torch.uint8)
    rollout = TensorDict(numbers, [32]).update({"pixels": pixels, "action": torch.randint(15, (32,))})
    rollout["action_log_prob"] = torch.full((32,), -2.7)
    memory, agent = TaskMemory(), Agent("impala", SPACES, precision)
    memory.add_task(Agent("impala", SPACES).actor(), rollout, "old")
    loss = ppo = make_ppo_loss(agent, PPO)
    for kind in (FeatureAttentionLoss, DistillationLoss):
        loss = FMALLoss(loss, kind(agent.actor()), memory, batch_size=8)
    loss.to(device)
    # Steps too small to move a weight keep the devices' terms equal.
    optimizer, rollout = AgentOptimizer(agent, PPOConfig(lr=0, muon_lr=muon_lr)), rollout.to(device)
    return lambda: optimise(ppo, loss, optimizer, rollout, PPO, 8192)


class Reads(TorchDispatchMode):
    """Notes the operators that hand a value to Python or shape their output by one. On a GPU, each would wait."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        gathers = func is torch.ops.aten.index.Tensor and all(index.dtype == torch.long for index in args[1])
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) and not gathers:
            self.operators.append(func)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("muon_lr", [0, 1e-20])
def test_an_update_reads_no_value(muon_lr):
    update = prepared_update("cpu", muon_lr=muon_lr)
    with Reads() as reads:
        terms = update()
        assert reads.operators == []
        assert terms["loss_fam"].min() > 0
    assert len(reads.operators) == 1  # The assertion above.


@needs_gpu
@pytest.mark.parametrize("muon_lr", [0, 1e-20])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_an_update_on_cuda_never_waits_and_gives_the_cpus_terms(precision, muon_lr):
    on_cpu, on_gpu = (prepared_update(device, precision, muon_lr) for device in ("cpu", "cuda"))
    on_cpu(), on_gpu()  # The first call loads kernels.
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = on_gpu()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = on_cpu()
    for name in ("loss_critic", "loss_entropy", "loss_fam"):
        assert terms[name].mean().item() == pytest.approx(expected[name].mean().item(), rel=0.02)


@pytest.mark.parametrize(
    ("device", "precision", "mode"),
    [
        ("cpu", "auto", "none"),
        pytest.param("cuda", "float32", "none", marks=needs_gpu),
        *(pytest.param("cuda", "bf16", mode, marks=needs_gpu) for mode in ("none", "default", "reduce-overhead")),
    ],
)
def test_every_term_trains_the_impala_cnn_across_a_resume(tmp_path, short_episodes, device, precision, mode):
    options = {"device": device, "precision": precision, "compile": mode, "out": str(tmp_path)}
    options |= {"method": "fmal+fm+distill+clear+ewc", "tasks": ["starpilot", "maze"], "steps_per_task": 64}
    options |= {"ppo": {"num_envs": 4, "rollout_steps": 8, "epochs": 1, "minibatches": 2}}
    options |= {"memory": {"budget": 12_000_000, "episodes": 4, "batch_size": 8}, "ewc": {"samples": 4}}
    options |= {"clear": {"unroll": 4}, "adapt": {"steps": 2, "batch_size": 8}}
    config, updates = from_dict(RunConfig, options | {"eval": {"episodes": 2}}), []

    class StopAfterThree:
        def on_activity(self, description):
            if len(updates) == 3:
                updates.append({})
                raise KeyboardInterrupt

        def on_update(self, step, metrics):
            updates.append(metrics)

    with pytest.raises(KeyboardInterrupt):
        learn(assemble(config), StopAfterThree())
    resumed = assemble(config)
    resumed.state.load_state_dict(resumed.state.checkpoints.load())
    assert next(learn(resumed, StopAfterThree()).agent.parameters()).device.type == device
    assert all(updates[4][f"train/loss_{name}"] > 0 for name in ("fam", "fm", "distill", "ewc", "policy_cloning"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize(("network", "game"), [("small", ""), ("minigrid", "MiniGrid-Empty-5x5-v0")])
def test_collection_follows_the_weights_and_draws_new_actions(device, precision, network, game):
    env = make_envpool(game, num_envs=16, device=device) if game else make_procgen("maze", num_envs=16, device=device)
    hardware = Hardware.choose(device, precision)
    agent = hardware.fastest(Agent(network, env.spaces, hardware.precision))
    for rollout, _ in collect_rollouts(agent, env, ScaleReward(), PPO, 2):
        with torch.no_grad():
            for step in rollout.unbind(1)[::8]:
                for key in ("logits", "state_value"):
                    torch.testing.assert_close(step[key], agent.act(step["pixels"])[key], atol=1e-3, rtol=0.01)
            chosen = rollout["logits"].log_softmax(-1).gather(-1, rollout["action"][..., None])[..., 0]
            torch.testing.assert_close(rollout["action_log_prob"], chosen)
            assert (rollout["action"].diff(dim=1) != 0).float().mean() > 0.6
            for weights in agent.parameters():
                weights.mul_(1.3)


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_on_cuda(tmp_path, short_episodes, method):
    budget = "1MB" if any(kind.stores_states for kind in find_parts(method).values()) else "40MB"
    words = ["steps_per_task=64", f"memory.budget={budget}", "clear.unroll=4", "ppo.muon_lr=2e-3", "device=cuda"]
    state, updates = run(tmp_path, *BRIEF, *words, f"method={method}")
    assert len(updates) == 4
    assert all(weights.is_cuda and weights.isfinite().all() for weights in state.agent.parameters())
    assert None not in state.results.evaluations[-1].unseen


def train_until_killed(out, words):
    class Kill:
        def on_update(self, step, metrics):
            if step > 1536:
                os.kill(os.getpid(), signal.SIGKILL)

    learn(experiment(out, *words), Kill())


@needs_gpu
@pytest.mark.parametrize(
    "words",
    ["network=impala ppo.muon_lr=2e-3", "network=nature tasks=[envpool:Breakout-v5,envpool:Pong-v5] episode_limit=50"],
)
@pytest.mark.parametrize("goes_on_with", ["cuda", "cpu"])
def test_a_run_that_was_killed_on_cuda_resumes(tmp_path, words, goes_on_with):
    words = [*words.split(), "steps_per_task=1024", "checkpoint_minutes=1e-6", "precision=float32"]
    process = multiprocessing.get_context("spawn").Process(
        target=train_until_killed, args=(tmp_path, [*words, "device=cuda"])
    )
    process.start(), process.join()
    assert process.exitcode == -signal.SIGKILL
    state, updates = run(tmp_path, *words, f"device={goes_on_with}")
    assert [update["train/loss_fam"] > 0 for update in updates] == [True]
    assert state.step == 2048
