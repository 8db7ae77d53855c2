import json

import bench_plan
import pytest
import small_plan
import study
from quick import QUICK
from study_runs import Run
from study_scores import Scores

from fmal_torchrl import recipe
from fmal_torchrl.config.reading import build_config
from fmal_torchrl.core.options import flatten
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.methods.combination import Combination
from fmal_torchrl.methods.redefined import DEFINITIONS, outdated
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.results.results import Evaluation, Results

RESULTS = study.RESULTS / "small"


@pytest.mark.parametrize(("name", "network"), [("small", "small"), ("bench", "light")])
def test_every_planned_method_fits_its_budget_and_matches_what_is_stored(name, network):
    results, (plan, _) = study.RESULTS / name, study.STUDIES[name]
    runs = [run for part in plan(results).values() for run in part]
    assert len({run.stored(results) for run in runs}) == len(runs)
    assert {*results.rglob("results.json")} <= {run.stored(results) for run in runs}
    agent = Agent(network, SPACES)
    for run in {(run.protocol, run.method): run for run in reversed(runs)}.values():
        config = build_config(study.options(run))
        Combination(config, agent, len(config.tasks))
        is_current = (path := run.stored(results)).exists() and not outdated(Results.load(path).settings)
        assert study.is_stored(run, results) == is_current


def test_a_result_of_an_earlier_definition_is_labelled_and_run_again(tmp_path):
    run = next(run for run in small_plan.ours() if run.method == "fmal_plus")
    document = json.loads(run.stored(RESULTS).read_text())
    run.stored(tmp_path).parent.mkdir(parents=True)
    for mark, label in (("1", "fmal_plus (fmal_plus.definition=1)"), (DEFINITIONS["fmal_plus"], "fmal_plus")):
        document["settings"]["fmal_plus.definition"] = mark
        run.stored(tmp_path).write_text(json.dumps(document))
        assert label in Scores([run], tmp_path, "train").rows
        assert study.is_stored(run, tmp_path) == (label == "fmal_plus")


def test_the_bench_reports_what_won_on_another_seed(tmp_path):
    def store(run):
        """The second trial wins, as does the other setting of fresh_outputs. DER is the better the weaker it is."""
        option, values = bench_plan.TRIALS.get(run.method.split()[0], ("", [0, 0]))
        merit = (f"{option}={values[1]:g}" in run.method.split()) + ("fresh_outputs" in run.method)
        if run.method.startswith("der"):
            merit = ("fresh_outputs" in run.method) - float(run.method.split("=")[-1])
        ends = [Evaluation(0, kind, 2, *[[mean], [0.1]] * 2) for kind, mean in (("untrained", 0), ("final", 1 + merit))]
        run.stored(tmp_path).parent.mkdir(parents=True, exist_ok=True)
        Results([], [], [], 1, ends).save(run.stored(tmp_path))

    for _ in range(4):
        for run in bench_plan.plan(tmp_path)["tuning"]:
            store(run)
    plan = bench_plan.plan(tmp_path)
    assert {run.seed for run in plan["tuning"]} == {100}
    assert {run.seed for part, runs in plan.items() for run in runs if part != "tuning"} == {0, 1, 2}
    trials = bench_plan.tuning_so_far(tmp_path).trials
    assert trials["fmal"][1] == pytest.approx((0.003, 0.03, 0.3))
    assert trials["der"][1] == pytest.approx((0.0002, 0.002, 0.02, 0.2))
    assert {"fmal fam.alpha=0.03", "der fresh_outputs=false der.alpha=0.0002"} < {run.method for run in plan["main"]}
    assert len(plan["main"]) == 3 * 12
    assert {run.method.split()[0] for run in plan["budgets"]} == {"experts", "fmal_plus", "fmal", "distill"}
    for run in (run for runs in plan.values() for run in runs if run.source and run.seed in (1, 100)):
        tasks, shared = (build_config(study.options(each)).tasks for each in (run, run.source))
        assert tasks[: len(shared)] == shared


@pytest.mark.parametrize("method", small_plan.TRIALS)
def test_the_winner_of_a_methods_trials_is_its_default(method):
    if not (best := small_plan.TUNING.tuned(method, RESULTS)):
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
