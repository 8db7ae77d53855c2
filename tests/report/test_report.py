import csv
from dataclasses import asdict, replace

import pytest
from quick import load_config
from scipy import stats

from fmal_torchrl.analysis.style import method_styles
from fmal_torchrl.cli import report
from fmal_torchrl.envs.procgen.task import ProcgenTask
from fmal_torchrl.methods.names import METHODS
from fmal_torchrl.report.figures import save_scores
from fmal_torchrl.report.selection import Found, find_in_folders, make_rows
from fmal_torchrl.results.results import Evaluation, Results

HOSTILE = r"=<b>$\x_1{&%|"
SETUP = dict.fromkeys(["device", "threads", "precision", "engine", "fmal-torchrl"], "any")


def write_run(folder, method, seed, returns, final, *words, names=(HOSTILE, "coinrun"), **entries):
    """Untrained, the two tasks score 2.5 and 5: the zeros of Procgen's scale, whose ones are 64 and 10."""
    rows = [
        (0, "untrained", [2.5, 5]),
        (100, "after_task", returns[0]),
        (200, "after_task", returns[1]),
        (200, "final", final),
    ]
    evaluations = [Evaluation(step, kind, 128, row, [0.1, 0.1], [2.5, 5], [0.1, 0.1]) for step, kind, row in rows]
    seconds = {"training": 60, "recording": 30, "adaptation": 30}
    entries = {"settings": {}, "config": asdict(load_config([f"seed={seed}", *words])), "setup": SETUP} | entries
    definitions = [ProcgenTask("starpilot"), ProcgenTask("coinrun")]
    results = Results(list(names), list(names), definitions, 100, evaluations, 1, seconds, method, **entries)
    first = Evaluation(100, "delivered", 128, [returns[0][0], None], [0.1, None], [2.5, None], [0.1, None])
    results.deliveries = entries.get("deliveries", [first, replace(evaluations[-1], kind="delivered")])
    results.save(folder / "results.json")


def table(out, name):
    with (out / f"tables/{name}.csv").open(encoding="utf-8-sig") as file:
        return {next(iter(row.values())): row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")
    write_run(runs / "0", "specialists", 0, [[12.5, 5], [12.5, 9]], [12.5, 9])
    unadapted = {"method": "finetune", "settings": {}, "memory_bytes": 0}
    for seed, kept in enumerate([7.5, 10.5]):
        write_run(
            runs / f"lm/{seed}", "lm", seed, [[12.5, 6], [2.5, 10]], [kept, 9], memory_bytes=3e6, unadapted=unadapted
        )
    write_run(runs / "lm/again", "lm", 1, [[0, 0], [0, 0]], [0, 0])
    write_run(runs / HOSTILE, "lm", 2, [[0, 0], [0, 0]], [0, 0], "network=impala")
    for name, file in [("unfinished", "config.json"), ("cut", "results.json")]:
        (runs / name).mkdir()
        (runs / name / file).write_text("{")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(runs)
        report.main([".", "lm", "--compare", "LM", "finetune", "--out", "report", "--no-mlflow"])
    return runs / "report"


def test_a_worked_example(out):
    means = table(out, "mean")
    expected = {
        "Seeds": 2,
        "Specialist score": (0.75 + 0.9) / 2,
        "Specialist score low": 0.75,
        "Specialist score high": 0.9,
        "Worst task": 0.65,
        "Plasticity": (1 + 5 / 4) / 2,
        "Share of peak": (0.65 + 4 / 5) / 2,
        "Least share of peak": 0.65,
        "Normalised performance": (6.5 / 61.5 + 4 / 5) / 2,
        "Backward transfer": -3.5 / 61.5,
        "Forward transfer": 1 / 5,
        "CORA forgetting": 10 * 3.5 / 12.5,
        "CORA zero-shot transfer": 10 * 1 / 10,
        "MB kept": 3,
        "Minutes": 2,
    }
    assert {key: float(means["lm"][key]) for key in expected} == pytest.approx(expected)
    assert [float(means["finetune"][key]) for key in ("Specialist score", "MB kept", "Minutes")] == [0.625, 0, 1]
    assert float(means["finetune"]["CORA forgetting"]) == 10 * 10 / 12.5
    assert (means["specialists"]["Specialist score"], means["specialists"]["Specialist score low"]) == ("1.0", "")
    assert [*map(float, [*table(out, "peaks")["lm"].values()][2::3])] == pytest.approx([0.65, 0.8])
    assert [*map(float, [*table(out, "tasks")["lm"].values()][2:])] == pytest.approx([0.65, 0.5, 0.8, 1, 1, 1])
    assert table(out, "mean_unseen")["lm"]["Specialist score"] == "undefined"


def test_it_says_what_it_left_out(out):
    reasons = {run: row["Reason"] for run, row in table(out, "left_out").items()}
    assert len(reasons) == 4
    assert reasons[f"'{HOSTILE}"] == "its protocol differs: network is impala, not small"
    assert reasons["lm/again"].endswith("seed of lm/1")
    assert reasons["unfinished"] == "it has not finished"
    assert "damaged" in reasons["cut"]


def test_names_stay_text_and_the_page_stands_alone(out):
    page = (out / "index.html").read_text()
    assert "<b>" not in page
    assert "=&lt;b&gt;" in page
    assert page.count("src=") == page.count('src="data:image/png;base64,iVBOR') == 3
    assert f"'{HOSTILE}" in table(out, "returns")["lm"]
    for name in ("returns", "left_out"):
        escaped = r"=\textless{}b\textgreater{}\$\textbackslash{}x\_1\{\&\%\textbar{}"
        assert escaped in (out / f"tables/{name}.tex").read_text()
        assert r"=\<b\>\$\\x\_1{\&%\|" in (out / f"tables/{name}.md").read_text()
    assert (out / "figures/curves.pdf").read_bytes().startswith(b"%PDF")


def test_a_report_leads_with_the_levels_that_got_all_episodes(tmp_path, capsys):
    write_run(tmp_path / "run", "specialists", 0, [[12.5, 5], [12.5, 9]], [12.5, 9], "eval.in_full=score")
    report.main([str(tmp_path / "run"), "--out", str(tmp_path / "report"), "--no-mlflow"])
    said = capsys.readouterr().out
    assert said.startswith("Means on unseen levels") and "gained nothing clear" in said and "1.00" not in said
    page = (tmp_path / "report/index.html").read_text()
    assert "<h2>Means on unseen levels" in page and "<summary>Means on training levels" in page


def test_settings_make_rows_of_their_own(tmp_path):
    for index, (alpha, fresh) in enumerate([(0.1, True), (0.2, True), (0.1, False)]):
        settings = {"fresh_outputs": fresh, "fam.alpha": alpha, "fam.p": 1}
        write_run(tmp_path / str(index), "fam", 0, [[0, 0], [0, 0]], [0, 0], settings=settings)
    find_in_folders([tmp_path], found := Found())
    labels = [row.label for row in make_rows(found)]
    assert labels == ["fam (fam.alpha=0.1)", "fam (fam.alpha=0.2)", "fam (fresh_outputs=false, fam.alpha=0.1)"]


def test_seeds_from_before_an_option_existed_share_a_row_with_newer_ones(tmp_path):
    old, new = {"memory.budget": 10**8}, {"memory.budget": 10**8, "memory.frame_bytes": 0, "memory.selection": "even"}
    for seed, settings in enumerate([old, new, new | {"memory.frame_bytes": 384}]):
        write_run(tmp_path / str(seed), "distill", seed, [[0, 0], [0, 0]], [0, 0], settings=settings)
    find_in_folders([tmp_path], found := Found())
    assert {row.label: len(row.trials) for row in make_rows(found)} == {
        "distill (memory.frame_bytes=0)": 2,
        "distill (memory.frame_bytes=384)": 1,
    }


def test_the_page_explains_an_unadapted_row_and_leads_with_results(out):
    page = (out / "index.html").read_text()
    assert "finetune</strong> is the network that the runs of lm trained" in page
    assert page.index("Means on training levels") < page.index("Runs left out")


def test_a_sweep_over_ppos_options_is_scored_against_its_best_specialists(tmp_path, capsys):
    for rate, final in [(0.001, [7.5, 7]), (0.01, [12.5, 9])]:
        for method in ("specialists", "finetune"):
            write_run(tmp_path / f"{method}{rate}", method, 0, [final, final], final, f"ppo.lr={rate}")
    report.main([str(tmp_path), "--out", str(tmp_path / "report"), "--no-mlflow"])
    scores = {name: float(row["Specialist score"]) for name, row in table(tmp_path / "report", "mean").items()}
    assert (scores["finetune (ppo.lr=0.001)"], scores["finetune (ppo.lr=0.01)"]) == (0.5, 1)
    assert "best specialists, specialists (ppo.lr=0.01)" in capsys.readouterr().out


def test_no_two_rows_share_a_marker():
    methods = [*METHODS, "fmal", "fmal", *(f"Mine{number}" for number in range(8))]
    styles = method_styles(methods)
    assert len({style["marker"] for style in styles}) == len(methods)
    assert styles[3] == method_styles([methods[3]])[0]


def test_two_methods_are_compared_seed_by_seed(out):
    with (out / "tables/differences.csv").open(encoding="utf-8-sig") as file:
        rows = {row["In"]: row for row in csv.DictReader(file)}
    row, test = rows[f"Return on {HOSTILE}"], stats.ttest_rel([7.5, 10.5], [2.5, 2.5])
    assert [float(row[key]) for key in ("Mean low", "Mean high")] == pytest.approx(test.confidence_interval())
    assert (row["Mean"], row["Seeds above zero"], row["Each seed"]) == ("6.5", "2 of 2", "0: +5.00, 1: +8.00")
    with pytest.raises(SystemExit, match="not 'der': finetune; lm; specialists"):
        report.main([str(out.parent), "--compare", "lm", "der", "--out", str(out), "--no-mlflow"])


def test_what_an_older_run_did_not_measure_is_undefined_and_a_passed_budget_is_named(tmp_path, capsys):
    unadapted = {"method": "finetune", "settings": {}, "memory_bytes": 0}
    write_run(tmp_path / "a", "lm", 0, [[12.5, 6], [2.5, 10]], [9, 9], unadapted=unadapted, deliveries=[])
    write_run(tmp_path / "b", "m.py:Big", 0, [[12.5, 6], [2.5, 10]], [2.5, 10], over_budget=1)
    report.main([str(tmp_path), "--out", str(tmp_path / "report"), "--no-mlflow"])
    forgetting = {name: row["CORA forgetting"] for name, row in table(tmp_path / "report", "mean").items()}
    assert forgetting == {"finetune": "8.0", "lm": "undefined", "Big": "8.0"}
    assert "more than their memory.budget: Big." in capsys.readouterr().out


def test_coras_scale_is_shared_by_a_methods_seeds_and_continual_worlds_area_needs_a_curve(tmp_path, out):
    runs = {"a": ("finetune", 0, 14.8, 7), "b": ("finetune", 1, 27.1, 7), "c": ("specialists", 0, 14.8, 6)}
    for name, (method, seed, peak, halfway) in runs.items():
        write_run(tmp_path / name, method, seed, [[peak, 6], [2.5, 9]], [2.5, 9])
        results = Results.load(tmp_path / name)
        for place, (step, row) in enumerate([(50, [2.5, 5]), (150, [2.5, halfway])]):
            results.evaluations.insert(1 + 2 * place, Evaluation(step, "periodic", 8, row, [9, 9], row, [9, 9]))
        results.save(tmp_path / name / "results.json")
    report.main([str(tmp_path), "--out", str(tmp_path / "report"), "--no-mlflow"])
    means = table(tmp_path / "report", "mean")["finetune"]
    assert float(means["CORA forgetting"]) == pytest.approx(10 * (12.3 + 24.6) / 2 / 27.1)
    # The areas are 0.1 and 0.2 against 0.1 on the first task, and 0.6 against 0.5 on the second.
    assert float(means["Continual World transfer"]) == pytest.approx((0.05 / 0.9 + 0.1 / 0.5) / 2)
    assert table(out, "mean")["lm"]["Continual World transfer"] == "undefined"


def test_a_methods_own_default_is_not_in_its_label(tmp_path):
    for index, (method, rate) in enumerate([("fmal", 0.001), ("lm", 0.01), ("fm_lm", 0.01)]):
        write_run(tmp_path / str(index), method, 0, [[0, 0], [0, 0]], [0, 0], settings={"adapt.lr": rate})
    find_in_folders([tmp_path], found := Found())
    assert [row.label for row in make_rows(found)] == ["fmal", "fm_lm (adapt.lr=0.01)", "lm"]


@pytest.mark.parametrize(("seeds", "labels"), [(1, ["fmal (n=2)", "lm (n=1)"]), (2, ["fmal", "lm"])])
def test_the_figure_of_scores_counts_seeds_where_rows_differ_in_them(tmp_path, monkeypatch, no_picture, seeds, labels):
    for method, seed in [("fmal", 0), ("fmal", 1), ("lm", 0), ("lm", 1)][: 2 + seeds]:
        write_run(tmp_path / f"{method}{seed}", method, seed, [[3, 5], [3, 6]], [3, 6])
    find_in_folders([tmp_path], found := Found())
    shown = []
    monkeypatch.setattr("matplotlib.axes.Axes.set_yticks", lambda _, places, names: shown.extend(names))
    save_scores(make_rows(found), {"a": [[0, 1], [0] * seeds], "b": [[0, 1], [0] * seeds]}, tmp_path / "scores")
    assert shown == labels


def test_a_run_of_an_unknown_preset_is_named_as_the_cause(tmp_path, no_picture):
    write_run(tmp_path, "lm", 0, [[3, 5], [3, 6]], [3, 6])
    (path,) = tmp_path.rglob("results.json")
    path.write_text(path.read_text().replace('"demo"', '"later"'))
    with pytest.raises(SystemExit, match="Unknown preset 'later'"):
        report.main([str(tmp_path), "--out", str(tmp_path / "report"), "--no-mlflow"])


def test_options_that_the_rows_agree_on_are_listed_and_named_unless_default(tmp_path, capsys, no_picture):
    def note(**by_method):
        for method, settings in by_method.items():
            words = [f"{key}={value}" for key, value in settings.items()]
            write_run(tmp_path / method, method, 0, [[3, 5], [3, 6]], [3, 6], "ppo.epochs=7", *words, settings=settings)
        report.main([str(tmp_path), "--out", str(tmp_path / "report"), "--no-mlflow"])
        return capsys.readouterr().out.partition("changed from preset=demo: ")[2].splitlines()[0]

    assert note(lm={"adapt.lr": 0.01}) == "ppo.epochs=7."  # That rate is its own default.
    fmal = {"adapt.lr": 0.01, "fam.alpha": 0.03, "fam.p": 1.0}
    assert {*note(fmal=fmal).removesuffix(".").split()} == {"ppo.epochs=7", "adapt.lr=0.01", "fam.alpha=0.03"}
    assert list(table(tmp_path / "report", "mean")) == ["fmal", "lm"]
    assert {key: float(table(tmp_path / "report", "protocol")[key]["Value"]) for key in fmal} == fmal
