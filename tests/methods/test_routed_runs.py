import json

import pytest
from games import cnn
from quick import BRIEF, TOY, experiment, train, weights

from fmal_torchrl import load_policy
from fmal_torchrl.cli import evaluate

pytestmark = pytest.mark.usefixtures("store", "no_picture")


@pytest.mark.usefixtures("short_episodes")
def test_its_file_plays_as_the_run_did_and_every_analysis_is_made(tmp_path, capsys):
    results = train(out := tmp_path / "run", "method=experts", "analysis.states=4", "analysis.clip_steps=4")
    assert "Could not make" not in capsys.readouterr().err
    assert not results["told_task"]
    assert load_policy(out).tasks == results["tasks"]
    assert len([*out.glob("analysis/clips/*.gif")]) == 2
    measures = json.loads((out / "analysis/measures.json").read_text())["tasks"]
    assert all(task["train"]["cka"][-1] > 0.99 for task in measures.values())
    evaluate.main([str(out), "--out", str(tmp_path / "returns.json")])
    replayed = [row["mean"] for row in json.loads((tmp_path / "returns.json").read_text())["tasks"]]
    assert (replayed[::2], replayed[1::2]) == (results["final"], results["final_unseen"])


def test_it_follows_a_finished_run_without_training(tmp_path):
    words = [*TOY, "memory.budget=200kB"]
    whole = train(tmp_path / "whole", *words, "method=experts")
    train(tmp_path / "lm", *words, "method=lm")
    continued = train(tmp_path / "continued", *words, "method=experts", f"continue_from={tmp_path / 'lm'}")
    assert continued["delivered"] == whole["delivered"]
    assert weights(tmp_path / "continued/policy.safetensors").equal(weights(tmp_path / "whole/policy.safetensors"))
    assert len(load_policy(tmp_path / "whole", network=cnn).experts) == 2
    with pytest.raises(ValueError, match="never imports code"):
        load_policy(tmp_path / "whole")


@pytest.mark.usefixtures("short_episodes")
@pytest.mark.slow
def test_old_deliveries_are_played_again_when_new_levels_change_the_unseen_ones(tmp_path):
    tasks = "starpilot,bossfight,{game:starpilot,start_level:5}"
    whole = train(tmp_path / "whole", *BRIEF, "method=experts", f"tasks=[{tasks}]")
    train(tmp_path / "two", *BRIEF, "method=experts")
    longer = train(
        tmp_path / "three", *BRIEF, "method=experts", f"tasks=[{tasks}]", f"continue_from={tmp_path / 'two'}"
    )
    assert [row[0] for row in longer["delivered_unseen"]] == [row[0] for row in whole["delivered_unseen"]]


@pytest.mark.parametrize(
    ("word", "message"),
    [("memory.budget=30kB", "needs a memory.budget of at least"), ("method=experts+lm", "no other")],
)
def test_what_could_not_finish_is_refused_at_once(tmp_path, word, message):
    with pytest.raises(ValueError, match=message):
        experiment(tmp_path, *TOY, "method=experts", word)
