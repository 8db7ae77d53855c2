"""submitit against stand-ins for Slurm's commands. scripts/slurm_trial.py runs a real Slurm."""

import os

import submitit

from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.config.sections import LaunchConfig, SlurmConfig
from fmal_torchrl.runs import slurm
from fmal_torchrl.runs.job import Job


def test_a_job_is_awaited_through_every_state_that_is_no_end(tmp_path, monkeypatch):
    for name, answer in {"srun": "", "squeue": "", "sacct": "", "sbatch": "Submitted batch job 7"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {answer}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    states = ["CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUE_HOLD", "RESIZING", "CANCELLED by 0"]
    monkeypatch.setattr(submitit.slurm.slurm.SlurmInfoWatcher, "get_state", lambda *_, **__: states[0])
    monkeypatch.setattr(submitit.SlurmJob, "_results_timeout_s", 0)
    monkeypatch.setattr(slurm, "time", type("Clock", (), {"sleep": lambda _: states.pop(0)}))
    job = Job(RunConfig(), {"out": str(tmp_path / "sweep/run")})
    ended = slurm.run_on_slurm([job], LaunchConfig(slurm=SlurmConfig(flags="-A lab")))
    assert next(ended) == (job, "Slurm ended it as CANCELLED by 0")
    assert "#SBATCH --account=lab\n" in next(tmp_path.rglob("*submission.sh")).read_text()
