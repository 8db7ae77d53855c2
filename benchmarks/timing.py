"""Timing two works in alternation, and showing the result."""

import multiprocessing
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch


@dataclass(frozen=True)
class Setup:
    device: str
    repeats: int
    peers: Path
    cleanrl: str


@dataclass(frozen=True)
class Comparison:
    work: str
    values: Sequence[float]
    peer: str
    peer_values: Sequence[float]
    unit: str

    def row(self) -> str:
        ratio = statistics.median(self.values) / statistics.median(self.peer_values)
        cells = (
            self.work,
            self._spread(self.values),
            self.peer,
            self._spread(self.peer_values),
            f"{ratio:.{2 + (ratio < 0.15)}f}",
        )
        return f"| {' | '.join(cells)} |"

    def _spread(self, values: Sequence[float]) -> str:
        median, low, high = (f"{float(f'{pick(values):.3g}'):,g}" for pick in (statistics.median, min, max))
        return f"{median} {self.unit}" + (f" ({low} to {high})" if len(values) > 1 else "")


def alternate[Result](works: Mapping[str, Callable[[], Result]], repeats: int) -> dict[str, list[Result]]:
    rounds = [{name: work() for name, work in works.items()} for _ in range(repeats)]
    return {name: [each[name] for each in rounds] for name in works}


def milliseconds(
    works: Mapping[str, Callable[[], object]], repeats: int, warm_up: bool = True
) -> dict[str, list[float]]:
    """The time of each work in each round, by default after one that does not count."""

    def timed(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return round(1000 * (time.perf_counter() - start), 3)

    times = alternate({name: lambda work=work: timed(work) for name, work in works.items()}, repeats + warm_up)
    return {name: values[-repeats:] for name, values in times.items()}


def in_new_process[Result](work: Callable[..., Result], *arguments: object) -> Result:
    """This gives the work its own peak memory, allocator and kernels."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def run(command: Sequence[str], folder: str | None = None, fails: bool = False) -> tuple[str, float]:
    """The command's output, and its peak resident memory in GB (on Linux)."""
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if bool(status) != fails:
        raise RuntimeError(f"{shlex.join(command)} ended with status {status}:\n{output}")
    return output, round(usage.ru_maxrss * 1024 / 1e9, 2)


def ours(words: str) -> str:
    return f"{shlex.join([sys.executable, str(Path(__file__).resolve().with_name('training_rate.py'))])} {words}"


def training_runs(commands: Mapping[str, str], repeats: int) -> dict[str, list[tuple[float, float]]]:
    """The last rate that each command prints, and its peak memory."""

    def measure(command: str) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            output, peak = run(shlex.split(command), folder)
        return float(re.findall(r"SPS: ([\d.]+)", output)[-1]), peak

    return alternate({name: partial(measure, command) for name, command in commands.items()}, repeats)


def rates(commands: Mapping[str, str], repeats: int) -> dict[str, list[float]]:
    return {name: [rate for rate, _ in runs] for name, runs in training_runs(commands, repeats).items()}
