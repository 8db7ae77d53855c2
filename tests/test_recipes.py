import copy
import re
import runpy
import subprocess
import sys
from functools import partial, partialmethod
from pathlib import Path

import pytest
import torch
from torchrl.objectives import ClipPPOLoss
from toys import ClockEnv, convnet, make_actor, make_critic, random_states

import fmal_torchrl
from fmal_torchrl import ProgressiveNetwork, TaskMemory, envs

ROOT = Path(__file__).parents[1]


@pytest.fixture
def printed_by(monkeypatch, capsys):
    def run(command):
        script, *words = command.split()
        monkeypatch.setattr(sys, "argv", [script, *words])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_importing_the_library_loads_no_tracker_and_no_engine():
    code = "import sys, fmal_torchrl, fmal_torchrl.envs; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fmal_torchrl" in modules
    assert {"mlflow", "envpool", "procgen", "gym"}.isdisjoint(modules)


def test_the_readmes_lines_add_fmal_to_a_ppo_script(monkeypatch):
    monkeypatch.setattr(fmal_torchrl, "adapt_policy", partial(fmal_torchrl.adapt_policy, steps=20))
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert len([line for line in code.splitlines() if line.strip()]) <= 10
    actor, fam_losses = make_actor(), []

    def train(loss, env):
        rollout = env.rollout(8, actor, break_when_any_done=False).detach().reshape(-1)
        rollout["advantage"] = rollout["value_target"] = rollout["next", "reward"]
        for _ in range(2):
            terms = loss(rollout)
            loss.zero_grad()
            sum(value for name, value in terms.items() if name.startswith("loss_")).backward()
            for parameter in loss.parameters():
                parameter.data -= 0.01 * parameter.grad
        fam_losses.append(terms["loss_fam"].item())

    games = {"first": ClockEnv([40] * 64), "second": ClockEnv([50] * 64)}
    script = {"actor": actor, "loss": ClipPPOLoss(actor, make_critic()), "envs": games, "train": train}
    exec(code, script)
    assert fam_losses[0] == 0 < fam_losses[1]
    assert script["memory"].tasks == ["first", "second"]
    assert script["policy"] is not actor


def cut_short(env):
    env.games.limit = 20, lambda _: None
    return env


def test_compose_loss(printed_by, monkeypatch):
    monkeypatch.setattr(TaskMemory, "record", partialmethod(TaskMemory.record, episodes=8))
    monkeypatch.setattr(fmal_torchrl, "TaskMemory", lambda per_task: TaskMemory(per_task // 16))
    make = envs.make_procgen
    monkeypatch.setattr(envs, "make_procgen", lambda *game, **options: cut_short(make(*game, **options)))
    output = printed_by(
        "recipes/compose_loss.py --steps-per-task=512 --num-envs=8 --adapt-steps=20 --games starpilot bossfight"
    )
    first, second = map(float, re.findall(r"'loss_fam': ([\d.]+)", output))
    assert first == 0 < second
    assert output.count("before adaptation") == 2


@pytest.mark.slow
def test_custom_env_learns_and_keeps_both_tasks(printed_by):
    rows = re.findall(r"plain (\S+), reversed (\S+)", printed_by("recipes/custom_env.py"))
    first, second, adapted = (list(map(float, row)) for row in rows)
    learned = [first[0], second[1]]
    assert min(learned) > -0.1  # Chance is -0.5. How far PPO gets in this time turns on the processor's rounding.
    assert adapted == pytest.approx(learned, abs=0.35)


@pytest.mark.parametrize(
    "code",
    re.findall(r"```python\n(.*?)```", (ROOT / "docs/own_loop.md").read_text(), re.DOTALL),
    ids=lambda code: code[-24:],
)
def test_the_related_methods_in_a_loop_of_ones_own(code):
    def train(loss, env, before=tuple, after=tuple, observe=len, terms=None):
        # Longer steps overshoot, so that PPO itself turns back and GEM has only rounding errors to correct.
        optimizer = torch.optim.Adam(loss.parameters(), 0.001)
        rollout = env.rollout(4, actor, break_when_any_done=False).detach().reshape(-1)
        rollout["advantage"] = rollout["value_target"] = torch.randn(len(rollout), 1)
        for _ in range(3):
            optimizer.zero_grad()
            found = loss(rollout).update(terms(rollout) if terms else {})
            sum(value for name, value in found.items() if name.startswith("loss")).backward()
            before(), optimizer.step(), after()
        observe(rollout)

    def after_two_tasks(once, each):
        nonlocal actor
        torch.manual_seed(0)
        pixels, grows = random_states(2)["pixels"], "add_column" in code
        actor = make_actor(network := ProgressiveNetwork(convnet(), pixels) if grows else convnet())
        names = {name: getattr(fmal_torchrl, name) for name in dir(fmal_torchrl)} | {"copy": copy, "train": train}
        names |= {"actor": actor, "loss": ClipPPOLoss(actor, make_critic(), functional=not grows), "task": "a"}
        names |= {"network": network, "build": convnet, "example_pixels": pixels, "make_actor": make_actor}
        names["consolidate_policy"] = partial(fmal_torchrl.consolidate_policy, states=8, steps=2)
        exec(once.replace("total=3000", "total=4"), names := names | {"output_layer": [*network.modules()][-1]})
        for task, tasks_left in [("a", 1), ("b", 0)]:
            names |= {"task": task, "tasks_left": tasks_left, "env": ClockEnv([5] * 64)}
            exec(each, names)
        return (
            names["policy"](random_states(2))["logits"]
            if "policy" in names and "packnet" not in code
            else network(pixels)
        )

    actor = None
    once, each = code.split("\n\n")
    logits, bare = after_two_tasks(once, each), re.sub(r"(?m)^train\(.*", "train(loss, env)", each)
    if "add_column" in code:
        bare = "train(loss, env)"
    elif "experts" in code or "consolidate" in code:
        bare = each.replace("train(loss, env)", "")
    assert logits.isfinite().all()
    assert not logits.equal(after_two_tasks(once, bare))
