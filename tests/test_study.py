import json

import pytest
import study
from quick import QUICK
from study_plan import TRIALS, Run, plan, tuned

from fmal_torchrl import recipe
from fmal_torchrl.config.reading import build_config
from fmal_torchrl.core.options import flatten
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.methods.combination import Combination
from fmal_torchrl.models.agent import Agent

RESULTS = study.RESULTS / "study"


def test_every_planned_method_fits_its_budget_and_matches_what_is_stored():
    runs = [run for part in plan(RESULTS).values() for run in part]
    assert len({run.stored(RESULTS) for run in runs}) == len(runs)
    assert {*RESULTS.rglob("results.json")} <= {run.stored(RESULTS) for run in runs}
    agent = Agent("small", SPACES)
    for run in (run for run in runs if run.seed not in range(1, 5)):
        config = build_config(study.options(run))
        Combination(config, agent, len(config.tasks))
        assert study.is_stored(run, RESULTS) == run.stored(RESULTS).exists()


@pytest.mark.parametrize("method", TRIALS)
def test_the_winner_of_a_methods_trials_is_its_default(method):
    if not (best := tuned(method, RESULTS)):
        pytest.skip("its trials have not all run")
    option, value = best.split()[-1].split("=")
    assert flatten(build_config({"method": method.split()[0]}))[option] == float(value)


def test_a_run_continues_its_source_with_its_own_options_and_changed_ones_are_noticed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    protocol = " ".join([*QUICK, "tasks=[starpilot]"])
    run = Run("part", protocol, 0, "lm adapt.lr=0.05").then("part", "finetune")
    for each in (run.source, run):
        recipe.train(**study.job(each, tmp_path / "mine").words)
    study.carry_out([run], tmp_path / "mine", 1)
    config = json.loads(run.stored(tmp_path / "mine").read_text())["config"]
    assert (config["method"], config["adapt"]["lr"], config["out"]) == ("finetune", 0.001, "")
    with pytest.raises(SystemExit, match="other options: ppo.lr"):
        study.is_stored(Run("part", f"{protocol} ppo.lr=0.1", 0, "finetune"), tmp_path / "mine")
