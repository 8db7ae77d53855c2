"""A sweep's runs on this machine."""

import subprocess
import time
from collections.abc import Generator, Sequence

import joblib
import psutil
import torch

from fmal_torchrl.config.sections import LaunchConfig
from fmal_torchrl.runs.job import Job


def run_locally(jobs: Sequence[Job], launch: LaunchConfig) -> Generator[tuple[Job, str]]:
    """Yields each job as it ends, and why it failed, if it did."""
    cores, config = joblib.cpu_count(only_physical_cores=False), jobs[0].config
    gpus = torch.cuda.device_count() if config.device.lower() in ("auto", "cuda") else 0
    by_cores = cores // max(job.config.threads or 1 for job in jobs)
    by_ram = psutil.virtual_memory().available // max(job.ram_needed for job in jobs)
    slots = min(len(jobs), launch.jobs or gpus or max(1, min(by_cores, by_ram)))
    print(f"Running {slots} at a time. Their output is in {jobs[0].log.parent}.", flush=True)
    waiting = list(jobs)
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
    try:
        while waiting or running:
            for slot in range(slots):
                if slot in running and running[slot][1].poll() is not None:
                    job, process = running.pop(slot)
                    yield job, job.failure(process.returncode)
                if slot not in running and waiting:
                    job = waiting.pop(0)
                    device = {"device": f"cuda:{slot % gpus}"} if gpus else {}
                    running[slot] = job, job.start(max(1, cores // slots), **device)
            time.sleep(0.2)
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.wait()
