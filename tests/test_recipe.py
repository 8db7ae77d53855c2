"""The Python door, and users' code by name."""

import ast
import functools
import json
import os
import random
import re
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from games import Clock, Cue, cnn
from quick import GAMES, QUICK, TOY, weights
from torch import nn

from fmal_torchrl import load_policy, recipe
from fmal_torchrl.cli import analyse, evaluate, report
from fmal_torchrl.cli.train import main
from fmal_torchrl.config.reading import read_words

pytestmark = pytest.mark.usefixtures("store")
OPTIONS = read_words(QUICK + TOY)
METHOD = """
from fmal_torchrl.methods import Method
WEIGHT = 1
class A(Method):
    def after_step(self):
        self.run.log("weight", WEIGHT)
"""


@pytest.mark.usefixtures("no_picture")
def test_python_off_the_main_thread_gives_the_commands_run_and_leaves_torch_as_it_was(tmp_path):
    main([*QUICK, *TOY, "ppo.lr=0.002", f"out={tmp_path / 'shell'}"])
    steps, stream, threads = [], torch.get_rng_state(), torch.get_num_threads()

    def work():
        tasks, noting = (
            [{"game": Cue, "task": task} for task in (0, 1)],
            lambda step, _: steps.append(step + torch.rand(1)),
        )
        with torch.no_grad(), torch.autocast("cpu"):
            options = {
                "tasks": tasks,
                "network": cnn,
                "ppo": {"lr": 2e-3},
                "out": tmp_path / "python",
                "threads": threads,
            }
            steps.append(recipe.train(**OPTIONS | options, callbacks=[noting]))

    (thread := threading.Thread(target=work)).start()
    thread.join()
    *heard, results = steps
    assert [int(step) for step in heard] == [512, 1024]
    assert weights(tmp_path / "python/policy.safetensors").equal(weights(tmp_path / "shell/policy.safetensors"))
    assert torch.get_rng_state().equal(stream)
    table, both = results.frame("ppo.lr"), recipe.frame(tmp_path, "ppo.lr")
    assert both[: len(table)].equals(table)
    assert (len(both), {*table["ppo.lr"]}, {*table.levels}) == (2 * len(table), {0.002}, {"train"})
    stored = json.loads((tmp_path / "python/results.json").read_text())
    assert [*table.query("kind == 'delivered'")["mean"]] == [stored["delivered"][0][0], *stored["final"]]
    assert stored["delivered_unseen"] == [[None, None]] * 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"network": lambda shape: nn.Flatten()}, ValueError, r"to features \[B, K, H', W'\]"),
        ({"network": "nature"}, ValueError, r"cannot take frames \(1, 6, 6\)"),
        ({"tasks": [Cue()]}, ValueError, "not an instance"),
        ({"tasks": [{"game": Cue, "size": (6, 6)}]}, ValueError, "such as tuples"),
        ({"tasks": ["gym:CartPole-v1"]}, ValueError, "must observe an image"),
        ({"tasks": ["envpool:Brekout-v5"]}, ValueError, "Did you mean Breakout-v5"),
        ({"tasks": [Cue, Clock]}, ValueError, "frames differ: Cue 1x6x6, Clock 1x4x4.*resize="),
        ({"memory.frame_bytes": 100}, ValueError, "only 36 bytes"),
        ({"callbacks": [recipe.Callback]}, TypeError, "an instance of Callback"),
        ({"sed": 1}, ValueError, "Did you mean seed"),
    ],
)
def test_mistakes_stop_before_anything_is_written(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        recipe.train(**OPTIONS | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("no_picture")
def test_edited_code_never_gets_the_old_result_and_spelling_does_not_matter(
    tmp_path, monkeypatch, capsys, shared_store
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shared_store}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    (file := Path("m.py")).write_text(METHOD)
    first = recipe.train(**OPTIONS, method="m.py:A", out="old")
    file.write_text(f"# Only a comment.\n{METHOD}")
    for spelling in ("./m.py:A", f"{tmp_path}/m.py:A"):
        assert recipe.train(**OPTIONS, method=spelling, out="old") == first
    file.write_text(METHOD.replace("1", "2"))
    with pytest.raises(ValueError, match="the code of m.py:A .*edited_code=accept"):
        recipe.train(**OPTIONS, method="m.py:A", out="old")
    assert recipe.train(**OPTIONS, method="m.py:A", out="old", edited_code="accept") == first
    recipe.train(**OPTIONS, method="./m.py:A", out="new")
    recipe.train(**OPTIONS, method="m.py:A", out="both", continue_from="old", edited_code="accept")
    recipe.train(**OPTIONS, method="m.py:A", out="other", **{"memory.batch_size": 3})
    report.main([".", "--out", "report", "--no-mlflow"])
    assert len(re.findall(r"\nA \(.*code.m.py:A=", capsys.readouterr().out)) == 4


@pytest.mark.usefixtures("no_picture")
def test_a_game_that_draws_on_global_generators_and_fills_a_cache_repeats(tmp_path):
    cache = []

    class Careless(Cue):
        def reset(self, *, seed=None, options=None):
            cache.append(1)
            return super().reset(seed=np.random.randint(100) + random.randrange(100))

    tasks = [functools.partial(Careless, task=task) for task in (0, 1)]
    options = OPTIONS | {"tasks": tasks, "fresh_outputs": True, "ppo.lr": 0, "eval.episodes": 32, "method": "finetune"}
    first, second = (recipe.train(**options, out=tmp_path / name) for name in "ab")
    assert (first.evaluations, first.code) == (second.evaluations, second.code)
    assert weights(tmp_path / "a/stages/2.safetensors").equal(weights(tmp_path / "a/stages/0.safetensors"))  # One game.


def test_openmp_is_set_before_torch_loads():
    spy = (
        "lambda event, args: event == 'import' and args[0] == 'torch' and os._exit('GOMP_SPINCOUNT' not in os.environ)"
    )
    code = f"import os, sys; sys.addaudithook({spy}); from fmal_torchrl import recipe; sys.exit(2)"
    environment = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0


@pytest.mark.usefixtures("no_picture")
def test_a_stored_run_opens_only_with_the_code_that_the_user_names(tmp_path, capsys):
    (code := tmp_path / "mine.py").write_text(GAMES.read_text())
    out = tmp_path / "run"
    results = recipe.train(
        **OPTIONS | {"tasks": f"{code}:Cue", "network": f"{code}:cnn", "out": out, "eval.episodes": 64}
    )
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ValueError, match="network='mine.py:cnn'"):
        load_policy(out)
    for command, word, message in [
        (evaluate.main, str(out), "--code"),
        (analyse.main, str(out), "--code"),
        (main, f"out={out}", "give that again"),
        (main, f"config={out / 'config.json'}", "give that again"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command([word])
    report.main([str(out), "--out", str(tmp_path / "report"), "--no-mlflow"])
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ValueError, match="other logits"):
        load_policy(out, network=lambda shape: nn.Sequential(cnn(shape)[0], nn.Tanh()))
    code.write_text(GAMES.read_text())
    evaluate.main([str(out), "--code", f"{code}:Cue", f"{code}:cnn", "--out", str(tmp_path / "again.json")])
    assert [json.loads((tmp_path / "again.json").read_text())["tasks"][0]["mean"]] == results.evaluations[-1].train


@pytest.mark.slow
def test_unlike_games_share_one_network_and_every_figure_is_drawn(tmp_path, capsys):
    tasks = [functools.partial(Cue, actions=2, size=9), "envpool:minigrid-empty-5x5-v0", "starpilot"]
    options = {"tasks": tasks, "resize": "1x12x16", "episode_limit": 5, "analysis": {"states": 4, "clip_steps": 3}}
    results = recipe.train(
        **{key: text for key, text in OPTIONS.items() if "analysis" not in key} | options, out=tmp_path
    )
    assert (results.spaces.frame, results.spaces.actions) == ((1, 12, 16), 15)
    assert [each is None for each in results.evaluations[-1].unseen] == [True, True, False]
    assert "Could not" not in capsys.readouterr().err
    report.main([str(tmp_path), "--out", str(tmp_path / "report"), "--no-mlflow"])
    assert "Episodes were cut" in capsys.readouterr().out


@pytest.mark.usefixtures("no_picture")
def test_an_endless_game_is_cut_counted_and_warned_of(tmp_path, capsys):
    results = recipe.train(**OPTIONS | {"tasks": [{"game": Clock, "length": 0}], "episode_limit": 7, "out": tmp_path})
    assert results.evaluations[-1].train == [7]
    assert results.cut_episodes["evaluate Clock"] == 3 * 2
    assert "to record Clock, episodes are cut at episode_limit=7" in capsys.readouterr().err


@pytest.mark.usefixtures("no_picture")
def test_a_longer_run_needs_room_for_its_actions(tmp_path):
    two = [Cue, {"game": Cue, "actions": 5}]
    for actions in (0, 5):
        recipe.train(**OPTIONS | {"tasks": two[:1], "actions": actions, "out": tmp_path / str(actions)})
    with pytest.raises(ValueError, match="3 actions.*actions= leaves room"):
        recipe.train(**OPTIONS | {"tasks": two, "continue_from": tmp_path / "0", "out": tmp_path / "refused"})
    longer = recipe.train(**OPTIONS | {"tasks": two, "continue_from": tmp_path / "5", "out": tmp_path / "longer"})
    assert longer.deliveries == recipe.train(**OPTIONS | {"tasks": two, "out": tmp_path / "whole"}).deliveries


@pytest.mark.usefixtures("no_picture")
def test_the_walk_through_is_the_recipe_and_its_method_trains(tmp_path):
    script = Path(__file__).parents[1] / "recipes/walk_through.py"
    manual = (Path(__file__).parents[1] / "docs/walk_through.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert ast.dump(ast.parse("".join(blocks))) == ast.dump(ast.parse(script.read_text().split("\n", 1)[1]))
    names, losses = runpy.run_path(script), []
    tasks = [{"game": names["Catch"], "green": green} for green in (False, True)]
    options = {"tasks": tasks, "network": names["cnn"], "method": names["LwF"], "memory.budget": "1MB", "out": tmp_path}
    recipe.train(**OPTIONS | options, callbacks=[lambda _, metrics: losses.append(metrics.get("train/loss_lwf"))])
    assert losses[0] is None
    assert losses[1] > 0
