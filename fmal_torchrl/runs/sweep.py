"""Many runs in one folder, each a process of its own."""

import os
import re
import signal
import subprocess
import sys
import time
import zlib
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import joblib
import psutil
import torch

from fmal_torchrl.config import LaunchConfig, RunConfig, flatten
from fmal_torchrl.methods.names import short_name
from fmal_torchrl.runs.folder import differences, is_complete, locked, stored_config
from fmal_torchrl.tracking.mlflow_run import MlflowRun, is_fully_logged, open_store
from fmal_torchrl.training.hardware import ram_needed

MOST_RUNS = 1000  # Slurm's usual limit for an array.
STOPPED = 130  # What fmal-train exits with when a signal has stopped it.


class SweepError(Exception):
    """Some runs of a sweep did not finish."""


@dataclass
class Job:
    """One run of a sweep, with the words that make ``fmal-train`` carry it out."""

    config: RunConfig
    words: dict[str, str]
    environment: dict[str, str] = field(default_factory=dict)
    _log_start: int = 0

    @property
    def out(self) -> Path:
        return Path(self.words["out"])

    @property
    def log(self) -> Path:
        return self.out.parent / "logs" / f"{self.out.name}.log"

    def start(self, threads: int, **words: str) -> subprocess.Popen[bytes]:
        threads = self.config.threads or threads
        given = self.words | {"threads": str(threads)} | words
        command = [sys.executable, "-m", "fmal_torchrl.cli.train", *(f"{key}={text}" for key, text in given.items())]
        environment = (
            os.environ | self.environment | {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)}
        )
        self.log.parent.mkdir(exist_ok=True)
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    def failure(self, status: int) -> str:
        """Why the process that :meth:`start` began did not finish its run, or nothing if it did."""
        if status == 0 and is_complete(self.out):
            return ""
        if status < 0:
            return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
        text = self.log.read_bytes()[self._log_start :].decode(errors="replace")
        errors = re.findall(r"^fmal-train: (.*)", text, re.MULTILINE)
        return (errors or text.strip().splitlines() or [f"it exited with {status}"])[-1].strip()


def run_sweep(folder: Path, jobs: Sequence[Job], launch: LaunchConfig) -> None:
    """Carry out the jobs that have not finished, under one parent run in MLflow."""
    if (folder / "config.json").exists():
        raise ValueError(f"out={folder} holds a single run. Give the sweep a folder of its own.")
    jobs = _placed(folder, jobs)
    waiting = [job for job in jobs if not is_complete(job.out)]
    print(f"{len(jobs)} runs in {folder}, of which {len(jobs) - len(waiting)} have already finished.", flush=True)
    if not waiting and is_fully_logged(folder):
        return
    from fmal_torchrl.runs.slurm import run_on_slurm

    store = open_store(folder, jobs[0].config.experiment)
    with locked(folder), MlflowRun(store, folder, f"sweep {folder.name}") as parent:
        for job in waiting:
            job.words["parent_run"] = parent.run_id
            job.environment = store.environment
        launcher = run_on_slurm if launch.launcher == "slurm" else _run_locally
        failed = []
        with closing(launcher(waiting, launch)) as ended:
            for count, (job, failure) in enumerate(ended if waiting else (), 1):
                outcome = f"FAILED: {failure} (see {job.log})" if failure else "finished"
                print(f"[{count}/{len(waiting)}] {job.out.name} {outcome}", flush=True)
                failed += [job.out.name] if failure else []
        if failed:
            raise SweepError(f"{len(failed)} of {len(jobs)} runs failed: {', '.join(failed)}. Repeat to retry them.")
    print(f"To see the runs: {store.how_to_open(parent.run_id)}")


def _placed(folder: Path, jobs: Sequence[Job]) -> list[Job]:
    """The distinct jobs, each in the folder that already holds its run, or else in one named after it."""
    known: dict[Path, RunConfig] = {}
    for path in sorted(folder.glob("*/config.json")):
        try:
            known[path.parent] = stored_config(path.parent)
        except ValueError:  # Its own job will say what is wrong, without stopping the others.
            continue
    values = [flatten(job.config) for job in jobs]
    varied = [key for key in dict.fromkeys(key for job in jobs for key in job.words) if _varies(key, values)]
    placed: dict[Path, Job] = {}
    for job in jobs:
        same = (
            path
            for path, config in known.items()
            if (config.method, config.seed) == (job.config.method, job.config.seed)
            and not differences(config, job.config)
        )
        out = next(same, None) or folder / _folder_name(
            job, {key: job.words[key] for key in varied if key in job.words}
        )
        if changed := differences(known.setdefault(out, job.config), job.config):
            raise ValueError(
                f"{out} holds a run with other options: {', '.join(changed)}. To add a value, list it with the old "
                "one. Otherwise name a new out."
            )
        placed.setdefault(out, replace(job, words=job.words | {"out": str(out)}))
    return list(placed.values())


def _varies(key: str, configs: Sequence[Mapping[str, object]]) -> bool:
    return len({str(config[key]) for config in configs if key in config}) > 1


def _folder_name(job: Job, varied: Mapping[str, str]) -> str:
    rest = [f"{key}={text}" for key, text in varied.items() if key not in ("method", "seed")]
    name = "-".join([job.config.method, f"seed{job.config.seed}", *rest])
    plain = re.sub(r"[^\w.+=-]+", "_", name.replace(job.config.method, short_name(job.config.method), 1))[:100]
    return name if plain == name else f"{plain}-{zlib.crc32(name.encode()):08x}"


def _run_locally(jobs: Sequence[Job], launch: LaunchConfig) -> Generator[tuple[Job, str]]:
    """Yields each job as it ends, and why it failed, if it did."""
    cores, config = joblib.cpu_count(only_physical_cores=False), jobs[0].config
    gpus = torch.cuda.device_count() if config.device.lower() in ("auto", "cuda") else 0
    by_cores = cores // max(job.config.threads or 1 for job in jobs)
    by_ram = psutil.virtual_memory().available // max(ram_needed(job.config.memory) for job in jobs)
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
