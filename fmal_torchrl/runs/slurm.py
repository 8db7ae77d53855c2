"""A sweep's runs as a Slurm job array, through submitit."""

import math
import os
import shlex
import subprocess
import time
from collections.abc import Generator, Sequence
from typing import Any

import psutil
import submitit

from fmal_torchrl.config.reading import MOST_RUNS
from fmal_torchrl.config.sections import LaunchConfig
from fmal_torchrl.core.files import read_json, write_json
from fmal_torchrl.runs.job import STOPPED, Job

FORMAT_VERSION = 1
_SECONDS_TO_AWAIT_SLURM = 600
_MOST_TIME_OUTS = 100
# submitit takes every state that it does not know for an end, SUSPENDED and CONFIGURING among them.
_ENDS = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT")
_LONG_FLAGS = {
    "A": "account",
    "C": "constraint",
    "G": "gpus",
    "J": "job-name",
    "L": "licenses",
    "M": "clusters",
    "c": "cpus-per-task",
    "d": "dependency",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}


class _Requeuing:
    """Runs one job. On Slurm's warning, submitit calls :meth:`checkpoint` and requeues what that returns."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._child: psutil.Process | None = None

    def __call__(self) -> str:
        process = self.job.start(int(os.environ["SLURM_CPUS_PER_TASK"]))
        # A signal handler could not wait for a Popen that is already being waited for.
        self._child = psutil.Process(process.pid)
        status = self._child.wait()
        if status == STOPPED or status < 0:
            # Pre-emption signals the run too. Returning now would report a failure for a job that is requeued.
            time.sleep(_SECONDS_TO_AWAIT_SLURM)
        return self.job.failure(status)

    def checkpoint(self) -> Any:
        if self._child is not None and self._child.is_running():
            self._child.terminate()
            self._child.wait()
        return submitit.helpers.DelayedSubmission(_Requeuing(self.job))


def run_on_slurm(jobs: Sequence[Job], launch: LaunchConfig) -> Generator[tuple[Job, str]]:
    """Yields each job as it ends, and why it failed, if it did.

    Jobs stay queued if this process stops, and a later call waits for those instead of submitting them again.
    """
    for job in jobs:
        if (needed := job.ram_needed) > launch.slurm.memory_gb * 2**30:
            raise ValueError(f"These runs need slurm.memory_gb={math.ceil(needed / 2**30)} or more.")
    folder = jobs[0].log.parent / "slurm"
    record = folder / "jobs.json"
    try:
        executor = submitit.SlurmExecutor(folder, max_num_timeout=_MOST_TIME_OUTS)
        listing = ["squeue", "--me", "--array", "--noheader", "--format=%i"]
        live = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()
        earlier = read_json(record, FORMAT_VERSION)["ids"] if record.exists() else {}
        ids = {name: job_id for name, job_id in earlier.items() if job_id in live}
        if new := [job for job in jobs if job.out.name not in ids]:
            executor.update_parameters(**_sbatch_options(launch, f"fmal-{jobs[0].out.parent.name}"))
            submitted = executor.submit_array([_Requeuing(job) for job in new])
            ids |= {job.out.name: each.job_id for job, each in zip(new, submitted, strict=True)}
            write_json(record, FORMAT_VERSION, {"ids": ids})
    except (RuntimeError, subprocess.CalledProcessError) as error:
        raise ValueError(f"Slurm did not take the sweep: {getattr(error, 'stderr', error)}") from error
    queued = {submitit.SlurmJob(folder, ids[job.out.name]): job for job in jobs}
    arrays = " ".join(sorted({job_id.partition("_")[0] for job_id in ids.values()}))
    print(f"Submitted {len(new)} runs. They go on without this command; `scancel {arrays}` stops them.", flush=True)
    while queued:
        for ended in [each for each in queued if each.paths.result_pickle.exists() or each.state.startswith(_ENDS)]:
            yield queued.pop(ended), f"Slurm ended it as {ended.state}" if ended.exception() else ended.result()
        time.sleep(2 * bool(queued))


def sbatch_flags(text: str) -> dict[str, str | bool]:
    """By their long names, which are all that submitit writes."""
    flags: dict[str, str | bool] = {}
    for word in shlex.split(text):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
        elif word.startswith("-") and word[1:2] in _LONG_FLAGS:
            name, value = _LONG_FLAGS[word[1]], word[2:].removeprefix("=")
        elif not word.startswith("-") and flags and flags[name := next(reversed(flags))] is True:
            value = word
        else:
            raise ValueError(f"Cannot read {word!r} in slurm.flags. Write it in its long form, as in --account=lab.")
        flags[name] = value or True
    return flags


def _sbatch_options(launch: LaunchConfig, name: str) -> dict[str, Any]:
    slurm = launch.slurm
    return {
        "job_name": name,
        "partition": slurm.partition or None,
        "time": slurm.minutes,
        "cpus_per_task": slurm.cpus,
        "gpus_per_node": slurm.gpus or None,
        "mem": f"{slurm.memory_gb}G",
        "array_parallelism": launch.jobs or MOST_RUNS,
        "wckey": None,
        "additional_parameters": {"requeue": True} | sbatch_flags(slurm.flags),
    }
