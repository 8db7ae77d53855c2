import json

import pytest
import study
from quick import QUICK, load_config
from study_plan import PARTS, Run

from fmal_torchrl.methods.combination import Combination
from fmal_torchrl.models.networks import Agent

RESULTS = study.RESULTS / "study"


def test_every_planned_method_fits_its_budget_and_matches_what_is_stored():
    runs = [run for part in PARTS.values() for run in part()]
    assert len({study.stored(run, RESULTS) for run in runs}) == len(runs)
    assert {*RESULTS.rglob("results.json")} <= {study.stored(run, RESULTS) for run in runs}
    agent = Agent("small")
    for run in (run for run in runs if run.seed not in range(1, 5)):
        config = load_config(study.options(run))
        Combination(config, agent, len(config.tasks))
        assert study.is_stored(run, RESULTS) == study.stored(run, RESULTS).exists()


def test_a_failed_run_stops_no_other_and_changed_options_are_noticed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    protocol = " ".join([*QUICK, "tasks=[starpilot]"])
    good, bad = (Run("part", protocol, 0, method) for method in ("finetune", "ewc"))
    with pytest.raises(SystemExit, match="2 runs did not finish"):
        study.carry_out([bad, bad.then("part", "lm"), good], tmp_path / "mine", 2)
    assert json.loads(study.stored(good, tmp_path / "mine").read_text())["method"] == "finetune"
    assert (tmp_path / "runs/mine/part/finetune-seed0/results.json").exists()
    with pytest.raises(SystemExit, match="other options: ppo.lr"):
        study.is_stored(Run("part", f"{protocol} ppo.lr=0.1", 0, "finetune"), tmp_path / "mine")
