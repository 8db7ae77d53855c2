"""One run in MLflow."""

import os
import shlex
import shutil
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

from fmal_torchrl.training.results import Evaluation

_LONGEST_PARAM = 6000
_SECONDS_BETWEEN_WRITES = 5


class TrackingError(Exception):
    """The tracking store cannot take a run."""


class MlflowRun:
    """Logs to ``MLFLOW_TRACKING_URI``, or to ``mlflow.db`` in the working folder.

    As a context manager it ends the run as finished, failed or killed.
    """

    def __init__(self, experiment: str, name: str) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # Read at import.
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
        import mlflow

        self._entities = mlflow.entities
        self._uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{Path('mlflow.db').resolve()}"
        self._pending: list[Any] = []
        self._written_at = time.monotonic()
        database = self._uri.removeprefix("sqlite:///")
        try:
            # Processes that create one SQLite store at the same moment leave it broken.
            with FileLock(f"{database}.lock") if database != self._uri else nullcontext():
                self._client = mlflow.MlflowClient(self._uri)
                self._experiment_id = self._find_or_create(experiment)
            self.run_id: str = self._client.create_run(self._experiment_id, run_name=name).info.run_id
        except Exception as error:
            reason = str(error).replace(urlsplit(self._uri).password or "\0", "***")
            raise TrackingError(f"MLflow cannot start a run at {self._public_uri}: {reason}") from None

    def __enter__(self) -> "MlflowRun":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        status = "FINISHED" if error is None else "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        self._write()
        self._client.set_terminated(self.run_id, status)

    def log_params(self, params: dict[str, Any]) -> None:
        entries = [self._entities.Param(key, str(value)[:_LONGEST_PARAM]) for key, value in params.items()]
        self._client.log_batch(self.run_id, params=entries)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        self._pending += [self._entities.Metric(key, value, now, step) for key, value in metrics.items()]
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self._write()

    def log_file(self, path: Path) -> None:
        self._client.log_artifact(self.run_id, str(path))

    def on_activity(self, description: str) -> None:
        pass

    on_update = log_metrics

    def on_evaluation(self, tasks: list[str], evaluation: Evaluation) -> None:
        # The delivered policy has its own names: it shares its step with the last task's unadapted result.
        prefix = "final" if evaluation.kind == "final" else "return"
        metrics = {f"{prefix}/{task}": value for task, value in zip(tasks, evaluation.train, strict=True)}
        metrics |= {f"{prefix}_unseen/{task}": value for task, value in zip(tasks, evaluation.unseen, strict=True)}
        self.log_metrics(evaluation.step, metrics)

    def how_to_open(self) -> str:
        """The run's address on a server, or the command that serves a database."""
        if self._uri.startswith("http"):
            return f"{self._public_uri.rstrip('/')}/#/experiments/{self._experiment_id}/runs/{self.run_id}"
        program = "mlflow" if shutil.which("mlflow") else str(Path(sys.executable).with_name("mlflow"))
        store = ["--backend-store-uri", self._public_uri] if os.environ.get("MLFLOW_TRACKING_URI") else []
        return shlex.join(["MLFLOW_DISABLE_TELEMETRY=true", program, "ui", *store])

    @property
    def _public_uri(self) -> str:
        netloc = urlsplit(self._uri).netloc
        return self._uri.replace(netloc, netloc.rpartition("@")[2], 1)

    def _find_or_create(self, name: str) -> str:
        if experiment := self._client.get_experiment_by_name(name):
            return experiment.experiment_id
        # The tag tells MLflow that this is model training, not work on language models.
        return self._client.create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"})

    def _write(self) -> None:
        # Cleared only afterwards, so that Ctrl-C during the write loses nothing. MLflow skips exact repeats.
        self._client.log_batch(self.run_id, metrics=self._pending)
        self._pending = []
        self._written_at = time.monotonic()
