"""The connection to MLflow."""

import os
import shlex
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from fmal_torchrl.core.text import in_markdown
from fmal_torchrl.tracking.credentials import public_part, without_secrets
from fmal_torchrl.tracking.local_database import creating, database_at, relocate_artifacts, uri_of

_SECONDS_TO_CONNECT = 10
_SETTINGS = {
    # MLflow's warnings quote failed requests, credentials included.
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",
    # Its defaults retry for minutes. A run retries on its own, in the background.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_LONGEST_DESCRIPTION = 5000
_UI = "http://127.0.0.1:5000"


class TrackingError(Exception):
    """The tracking store cannot be used. The message holds no credentials."""


class Store:
    """An experiment at ``MLFLOW_TRACKING_URI``, or else in ``database``, or else in ``./mlflow.db``."""

    def __init__(self, experiment: str, *, create: bool = True, database: Path | None = None) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # Read at import.
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # It would print the URI's password.
        os.environ.update(_SETTINGS | {name: os.environ[name] for name in _SETTINGS if name in os.environ})
        import mlflow

        self._mlflow, self.entities = mlflow, mlflow.entities
        chosen = os.environ.get("MLFLOW_TRACKING_URI", "").strip()
        self._uri, self._is_default = chosen or uri_of((database or Path("mlflow.db")).resolve()), not chosen
        # What another process needs, besides inheriting our environment, to use this store.
        self.environment = {} if chosen else {"MLFLOW_TRACKING_URI": self._uri}
        with self.explaining_errors():
            self.database = database_at(self._uri)
            self.experiment_id: str = self._connect_in_time(experiment, create)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = without_secrets(str(error), self._uri)
            raise TrackingError(f"Cannot use MLflow at {public_part(self._uri)}: {reason}") from None

    def how_to_open(self, run_id: str, tab: str = "model-metrics") -> str:
        """The run's address, after the command that serves it if the store is no server."""
        page = f"/#/experiments/{self.experiment_id}/runs/{run_id}/{tab}?workflowType=machine_learning"
        if self._uri.startswith("http"):
            return public_part(self._uri).rstrip("/") + page
        program = "mlflow" if shutil.which("mlflow") else str(Path(sys.executable).with_name("mlflow"))
        is_here = self.database == Path("mlflow.db").resolve()
        store = [] if is_here else ["--backend-store-uri", public_part(self._uri)]
        return f"{shlex.join(['MLFLOW_DISABLE_TELEMETRY=true', program, 'ui', *store])}\nand open {_UI}{page}"

    def create_run(self, name: str, description: str, tags: Mapping[str, str] | None = None) -> Any:
        note = {"mlflow.note.content": in_markdown(description)[:_LONGEST_DESCRIPTION]}
        return self.client.create_run(self.experiment_id, run_name=name[:250], tags={**note, **(tags or {})})

    def runs(self, query: str = "") -> Iterator[Any]:
        token = None
        while True:
            page = self.client.search_runs([self.experiment_id], query, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _connect_in_time(self, experiment: str, create: bool) -> str:
        if self.database:  # A file always answers, though it may first take its turn behind other processes.
            return self._connect(experiment, create)
        answer: Future[str] = Future()

        def connect() -> None:
            try:
                answer.set_result(self._connect(experiment, create))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        if not wait([answer], _SECONDS_TO_CONNECT).done:
            raise TimeoutError(f"it did not answer within {_SECONDS_TO_CONNECT} s")
        return answer.result()

    def _connect(self, experiment: str, create: bool) -> str:
        if not self.database:
            return self._find(experiment, create)
        if not create and not self.database.exists():
            raise LookupError("there is no such database. Work in the project's folder, or set MLFLOW_TRACKING_URI")
        # Otherwise MLflow keeps the file open, and Windows renames no open file.
        os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
        with FileLock(f"{self.database}.lock"):  # Two processes that create it at once break it.
            if not self.database.exists() and "?" not in self._uri:
                with creating(self.database) as uri:
                    self._mlflow.MlflowClient(uri).get_experiment_by_name(experiment)
            experiment_id = self._find(experiment, create)
            relocate_artifacts(self.database, is_default=self._is_default)
        return experiment_id

    def _find(self, experiment: str, create: bool) -> str:
        self.client = self._mlflow.MlflowClient(self._uri)
        if found := self.client.get_experiment_by_name(experiment):
            if found.lifecycle_stage == "deleted":
                raise LookupError(
                    f"its experiment {experiment!r} was deleted. Name another with experiment=, or restore it with "
                    f"`mlflow experiments restore --experiment-id {found.experiment_id}`."
                )
            return found.experiment_id
        if not create:
            raise LookupError(f"it has no experiment named {experiment!r}")
        # The tag tells MLflow that this is model training, not work on language models.
        return self.client.create_experiment(experiment, tags={"mlflow.experimentKind": "custom_model_development"})
