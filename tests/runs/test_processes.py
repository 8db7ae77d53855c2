"""Sweeps and kills, which need processes of their own."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient
from quick import QUICK, TOY

from fmal_torchrl.cli import report
from fmal_torchrl.cli.train import main

FLAKY = """
import atexit, os
from fmal_torchrl.methods import Method

class Flaky(Method):
    def remember(self, task, make_env):
        if not os.path.exists("mended"):
            atexit.register(print, "a library's last words")
            raise ValueError("not mended yet")
"""


def test_a_sweep_outlives_a_failed_run_and_repeats_only_that(tmp_path, monkeypatch, capsys, no_picture):
    monkeypatch.chdir(tmp_path)
    Path("flaky.py").write_text(FLAKY)
    command = ["-m", *QUICK, *TOY, "method=flaky.py:Flaky,lm,finetune+lm", "out=my sweep", "jobs=2"]
    with pytest.raises(SystemExit, match="1 of 2 runs failed: Flaky-seed0"):
        main(command)
    assert "FAILED: ValueError: not mended yet (see" in capsys.readouterr().out
    log = Path("my sweep/logs/lm-seed0.log").read_bytes()
    Path("mended").touch()
    main(command)
    assert Path("my sweep/logs/lm-seed0.log").read_bytes() == log
    with pytest.raises(SystemExit, match=r"other options: ppo.lr \(0.0005 there, 0.1 here\)"):
        main([*command, "ppo.lr=0.1"])
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    *children, parent = client.search_runs([client.get_experiment_by_name("fmal").experiment_id])
    assert [(run.info.status, run.data.tags["mlflow.parentRunId"]) for run in children] == [
        ("FINISHED", parent.info.run_id)
    ] * 2

    report.main(["--experiment", "fmal", "--out", "report"])
    with Path("report/tables/mean.csv").open() as file:
        assert [row["Method"] for row in csv.DictReader(file)] == ["finetune", "lm", "Flaky"]
    newest = client.search_runs([parent.info.experiment_id])[0]
    assert {file.path for file in client.list_artifacts(newest.info.run_id)} == {"index.html", "tables", "figures"}


@pytest.mark.slow
def test_killed_runs_resume_to_complete_results():
    script = Path(__file__).parents[2] / "scripts/kill_and_resume.py"
    process = subprocess.run([sys.executable, script, "--kills=4", "--methods", "fmal"], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "4 kills" in process.stdout
