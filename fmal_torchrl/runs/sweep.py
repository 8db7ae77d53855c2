"""Many runs in one folder, each a process of its own."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from fmal_torchrl.config.sections import LaunchConfig
from fmal_torchrl.runs.folder import is_complete, locked
from fmal_torchrl.runs.local import run_locally
from fmal_torchrl.runs.placing import place_runs
from fmal_torchrl.runs.slurm import run_on_slurm
from fmal_torchrl.tracking.mlflow_run import MlflowRun, is_fully_logged, open_store


class SweepError(Exception):
    """Some runs of a sweep did not finish."""


def run_sweep(folder: Path, runs: Sequence[Mapping[str, str]], launch: LaunchConfig) -> None:
    """Carry out the runs that have not finished, under one parent run in MLflow."""
    if (folder / "config.json").exists():
        raise ValueError(f"out={folder} holds a single run. Give the sweep a folder of its own.")
    jobs = place_runs(folder, runs)
    waiting = [job for job in jobs if not is_complete(job.out)]
    print(f"{len(jobs)} runs in {folder}, of which {len(jobs) - len(waiting)} have already finished.", flush=True)
    if not waiting and is_fully_logged(folder):
        return
    store = open_store(folder, jobs[0].config.experiment)
    typed = {key: dict.fromkeys(run[key] for run in runs if key in run) for run in runs[-1:] for key in run}
    listed = " ".join(f"{key}={','.join(values)}" for key, values in typed.items())
    description = f"A sweep of {len(jobs)} runs, begun as: {listed}. Its files are in {folder}."
    with locked(folder), MlflowRun(store, folder, f"{folder.name} sweep", description) as parent:
        for job in waiting:
            job.words["parent_run"] = parent.run_id
            job.environment = store.environment
        launcher = run_on_slurm if launch.launcher == "slurm" else run_locally
        failed = []
        with closing(launcher(waiting, launch)) as ended:
            for count, (job, failure) in enumerate(ended if waiting else (), 1):
                outcome = f"FAILED: {failure} (see {job.log})" if failure else "finished"
                print(f"[{count}/{len(waiting)}] {job.out.name} {outcome}", flush=True)
                failed += [job.out.name] if failure else []
        if failed:
            raise SweepError(f"{len(failed)} of {len(jobs)} runs failed: {', '.join(failed)}. Repeat to retry them.")
    print(f"To see the runs: {store.how_to_open(parent.run_id, 'overview')}")
