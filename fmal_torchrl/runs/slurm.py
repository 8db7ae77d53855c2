"""A sweep's runs as a Slurm job array, through submitit."""

import os
import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
import submitit

from fmal_torchrl.config import LaunchConfig
from fmal_torchrl.runs.sweep import STOPPED, Job

_SECONDS_TO_AWAIT_SLURM = 600
_MOST_TIME_OUTS = 100


class _Requeuing:
    """Runs one job. On Slurm's warning, submitit calls :meth:`checkpoint` and requeues what that returns."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._child: psutil.Process | None = None

    def __call__(self) -> bool:
        process = self.job.start(int(os.environ["SLURM_CPUS_PER_TASK"]))
        # A signal handler could not wait for a Popen that is already being waited for.
        self._child = psutil.Process(process.pid)
        status = self._child.wait()
        if status == STOPPED or status < 0:
            # Pre-emption signals the run too. Returning now would report a failure for a job that is requeued.
            time.sleep(_SECONDS_TO_AWAIT_SLURM if status != -9 else 10)
        return status == 0

    def checkpoint(self) -> Any:
        if self._child is not None and self._child.is_running():
            self._child.terminate()
            self._child.wait()
        return submitit.helpers.DelayedSubmission(_Requeuing(self.job))


def run_on_slurm(jobs: Sequence[Job], launch: LaunchConfig) -> Iterator[tuple[Job, bool]]:
    """Yields each job as it ends, and whether it succeeded. Jobs stay queued if this process stops."""
    slurm = launch.slurm
    flags = dict(flag.lstrip("-").partition("=")[::2] for flag in shlex.split(slurm.flags))
    try:
        executor = submitit.SlurmExecutor(jobs[0].log.parent / "slurm", max_num_timeout=_MOST_TIME_OUTS)
        executor.update_parameters(
            job_name=f"fmal-{jobs[0].out.parent.name}",
            partition=slurm.partition or None,
            time=slurm.minutes,
            cpus_per_task=slurm.cpus,
            gpus_per_node=slurm.gpus or None,
            mem=f"{slurm.memory_gb}G",
            array_parallelism=launch.jobs or len(jobs),
            wckey=None,
            additional_parameters={"requeue": True} | {name: value or True for name, value in flags.items()},
        )
        queued = dict(zip(executor.submit_array([_Requeuing(job) for job in jobs]), jobs, strict=True))
    except RuntimeError as error:
        raise ValueError(f"Slurm did not take the sweep: {error}") from error
    array = next(iter(queued)).job_id.partition("_")[0]
    print(f"Submitted as Slurm job {array}. It goes on without this command; `scancel {array}` stops it.", flush=True)
    for ended in submitit.helpers.as_completed(list(queued), poll_frequency=2):
        yield queued[ended], ended.exception() is None and ended.result()
