"""One run of a sweep, as a process of its own."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.config.sequence import plan_sequence
from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.envs.fitting_in import common_spaces
from fmal_torchrl.envs.games import spaces_of
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.envs.tasks import Task
from fmal_torchrl.runs.folder import is_complete
from fmal_torchrl.training.hardware import ram_needed

STOPPED = 130  # What fmal-train exits with when a signal has stopped it.


@dataclass
class Job:
    """A run, with the words that make ``fmal-train`` carry it out."""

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

    @property
    def ram_needed(self) -> int:
        first = _own_spaces(plan_sequence(self.config)[0][1])
        return ram_needed(self.config, common_spaces({"": first}, self.config.resize))

    def start(self, threads: int, **words: str) -> subprocess.Popen[bytes]:
        threads = self.config.threads or threads
        given = self.words | {"threads": str(threads)} | words
        command = [sys.executable, "-m", "fmal_torchrl.cli.train", *(f"{key}={text}" for key, text in given.items())]
        environment = (
            os.environ | self.environment | {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)}
        )
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    def failure(self, status: int) -> str:
        """Why the process that :meth:`start` began did not finish its run, or nothing if it did."""
        if status == 0:
            return "" if is_complete(self.out) else "its results are safe, but MLflow did not receive them all"
        if status < 0:
            return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
        text = self.log.read_bytes()[self._log_start :].decode(errors="replace")
        errors = re.findall(r"^fmal-train: (.*)", text, re.MULTILINE)
        return (errors or text.strip().splitlines() or [f"it exited with {status}"])[-1].strip()


@cache
def _own_spaces(task: Task) -> Spaces:
    return SPACES if task.has_levels else spaces_of({"": task}, None)[""]
