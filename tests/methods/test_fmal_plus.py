import tarfile
from dataclasses import asdict
from pathlib import Path
from unittest.mock import Mock

import pytest
from quick import GAMES, TOY, Updates, experiment, learn, load_config, run, weights
from safetensors.torch import load_file

from fmal_torchrl import TaskMemory
from fmal_torchrl.cli.train import main
from fmal_torchrl.results.results import Results
from fmal_torchrl.runs.unused_options import unused_so_far


@pytest.mark.parametrize("held_share", [0.9, 0.01], ids=["exact", "packed"])
def test_a_merge_after_a_resume_starts_from_the_policy_that_was_held(tmp_path, held_share):
    words = [*TOY, "method=fmal_plus", "memory.budget=200kB", f"consolidate.held_share={held_share}", "cycles=2"]
    run(tmp_path / "whole", *words, "consolidate.lr=0.01")
    stopped = experiment(tmp_path / "stopped", *words, "consolidate.lr=0.01")
    with pytest.raises(KeyboardInterrupt):
        learn(stopped, Updates(lambda doing, _: doing.startswith("task 3")))
    run(tmp_path / "stopped", *words, "consolidate.lr=0.01")
    assert weights(tmp_path / "stopped/policy.safetensors").equal(weights(tmp_path / "whole/policy.safetensors"))


def test_without_fitting_every_delivery_is_the_first_learner(tmp_path):
    held_exactly = ["memory.budget=200kB", "consolidate.held_share=0.9"]
    run(tmp_path, *TOY, "method=fmal_plus", *held_exactly, "consolidate.lr=0", "cycles=2")
    first, last, learner = (
        load_file(tmp_path / f"{name}.safetensors")["hidden.weight"] for name in ("stages/1", "policy", "stages/4")
    )
    assert last.equal(first)
    assert not last.equal(learner)


@pytest.mark.parametrize(("method", "may_change"), [("fmal_plus", True), ("l2+fmal_plus", False)])
def test_the_options_of_merges_change_only_if_all_can_be_made_again(tmp_path, method, may_change):
    stopped = experiment(tmp_path, *TOY, f"method={method}", "memory.budget=300kB", "cycles=2")
    with pytest.raises(KeyboardInterrupt):
        learn(stopped, Updates(lambda doing, _: doing.startswith("task 3")))
    unused = unused_so_far(stopped.state.checkpoints.load(), stopped.config, stopped.config)
    assert ("consolidate.steps" in unused) == may_change
    (state := stopped.state.checkpoints.load())["method"]["definitions"] = {"fmal_plus": "2"}  # With the same memory.
    assert ("consolidate.hidden_weight" in unused_so_far(state, stopped.config, stopped.config)) == may_change
    state["method"]["definitions"] = {}  # As release 0.7 left it.
    assert "consolidate.steps" not in unused_so_far(state, stopped.config, stopped.config)


def test_a_merge_leaves_the_definition_of_the_training_before_it(tmp_path):
    state = experiment(tmp_path, *TOY, "method=der+fmal_plus", "memory.budget=300kB").state
    state.method.load_state_dict(state.method.state_dict() | {"definitions": {}})
    state.method.conclude(state.agent.actor(), "first", make_env=Mock())
    assert state.method.state_dict()["definitions"] == {"der": "1", "fmal_plus": "1+3"}


def unpacked(release, folder):
    """Returns the options that name the code which the stored runs had."""
    with tarfile.open(Path(__file__).parents[1] / f"data/release_{release}/runs.tar.xz") as archive:
        archive.extractall(folder)
    return [f"tasks=[{{game:{GAMES}:Cue,size:3}},{{game:{GAMES}:Cue,size:3,task:1}}]", f"network={GAMES}:cnn"]


def test_a_run_of_release_0_7_opens_whole_and_is_merged_anew_when_it_is_continued(tmp_path, store, no_picture):
    code, out = unpacked("0_7", tmp_path), tmp_path / "fmal_plus"
    main([*code, "edited_code=accept", f"continue_from={out}", f"out={tmp_path / 'again'}"])
    old, new = Results.load(out), Results.load(tmp_path / "again")
    assert (TaskMemory().load(out).nbytes, list(TaskMemory().load(out).packed_networks)) == (
        old.memory_bytes,
        old.tasks,
    )
    assert [each.settings["fmal_plus.definition"] for each in (old, new)] == ["1", "3"]
    expected = load_config(["preset=smoke", "consolidate.steps=2"]).consolidate
    assert new.config["consolidate"] == asdict(expected) != old.config["consolidate"]
    assert load_config([f"config={out / 'config.json'}", *code]).consolidate == expected
    assert new.of_kind("after_task") == old.of_kind("after_task")
    assert not weights(out / "policy.safetensors").equal(weights(tmp_path / "again/policy.safetensors"))


def test_runs_of_release_0_8_are_marked_unless_all_their_merges_are_made_anew(tmp_path, store, no_picture):
    code = [*unpacked("0_8", tmp_path), "edited_code=accept"]
    main([*code, f"continue_from={tmp_path / 'finished'}", f"out={tmp_path / 'again'}"])
    main([*code, f"out={tmp_path / 'stopped'}"])
    old, new, resumed = (Results.load(tmp_path / name) for name in ("finished", "again", "stopped"))
    assert [each.settings["fmal_plus.definition"] for each in (old, new, resumed)] == ["2", "3", "2+3"]
    assert new.of_kind("after_task") == old.of_kind("after_task") == resumed.of_kind("after_task")[:2]
    assert not weights(tmp_path / "finished/policy.safetensors").equal(weights(tmp_path / "again/policy.safetensors"))
