"""The connection to MLflow."""

import os
import re
import shlex
import shutil
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from filelock import FileLock

from fmal_torchrl.files import replacing

_SECONDS_TO_CONNECT = 10
_SETTINGS = {
    # MLflow's warnings quote failed requests, credentials included.
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",
    # Its defaults retry for minutes. A run retries on its own, in the background.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_USER = re.compile(r"(?<=://)(?!/).*@|^(?!.*://).*@")
_SECRET_QUERY = re.compile(r"(?<=[?&;])[^=&;]*(?:pass|pwd|token|secret|key)[^=&;]*=([^&;]*)", re.IGNORECASE)


class TrackingError(Exception):
    """The tracking store cannot be used. The message holds no credentials."""


class Store:
    """An experiment at ``MLFLOW_TRACKING_URI``, or else in ``database``, or else in ``./mlflow.db``."""

    def __init__(self, experiment: str, *, create: bool = True, database: str | None = None) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # Read at import.
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # It would print the URI's password.
        os.environ.update(_SETTINGS | {name: os.environ[name] for name in _SETTINGS if name in os.environ})
        import mlflow

        self._mlflow, self.entities = mlflow, mlflow.entities
        self._local_uri, chosen = (
            f"sqlite:///{Path('mlflow.db').resolve()}",
            os.environ.get("MLFLOW_TRACKING_URI", "").strip(),
        )
        self._uri = chosen or (f"sqlite:///{database}" if database else self._local_uri)
        # What another process needs, besides inheriting our environment, to use this store.
        self.environment = {} if chosen else {"MLFLOW_TRACKING_URI": self._uri}
        self.database = Path(self._uri.removeprefix("sqlite:///")) if self._uri.startswith("sqlite:///") else None
        with self.explaining_errors():
            self.experiment_id: str = self._connect_in_time(experiment, create)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise TrackingError(f"Cannot use MLflow at {self.public_uri}: {self._hidden(str(error))}") from None

    @property
    def public_uri(self) -> str:
        return _SECRET_QUERY.sub("***", _USER.sub("", self._uri))

    def how_to_open(self, run_id: str) -> str:
        """The run's address on a server, or the command that serves a database."""
        if self._uri.startswith("http"):
            return f"{self.public_uri.rstrip('/')}/#/experiments/{self.experiment_id}/runs/{run_id}"
        program = "mlflow" if shutil.which("mlflow") else str(Path(sys.executable).with_name("mlflow"))
        store = ["--backend-store-uri", self.public_uri] if self._uri != self._local_uri else []
        return shlex.join(["MLFLOW_DISABLE_TELEMETRY=true", program, "ui", *store])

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
        with FileLock(f"{self.database}.lock") if self.database else nullcontext():
            if self.database and not self.database.exists() and "?" not in self._uri:
                # A store whose creation is cut short, or raced by another process, stays broken for good.
                with replacing(self.database) as scratch:
                    for leftover in (scratch, scratch.with_name(scratch.name + "-journal")):
                        leftover.unlink(missing_ok=True)
                    self._mlflow.MlflowClient(f"sqlite:///{scratch}").get_experiment_by_name(experiment)
            self.client = self._mlflow.MlflowClient(self._uri)
            if found := self.client.get_experiment_by_name(experiment):
                return found.experiment_id
            if not create:
                raise LookupError(f"it has no experiment named {experiment!r}")
            # The tag tells MLflow that this is model training, not work on language models.
            return self.client.create_experiment(experiment, tags={"mlflow.experimentKind": "custom_model_development"})

    def _hidden(self, text: str) -> str:
        user = match[0].removesuffix("@") if (match := _USER.search(self._uri)) else ""
        # A parser may have cut a password at any of these characters, and quoted one piece.
        pieces = [user, *re.split("[/?#@:]", user.partition(":")[2]), *_SECRET_QUERY.findall(self._uri)]
        for secret in sorted({form for piece in pieces if piece for form in (piece, unquote(piece))}, key=len)[::-1]:
            text = text.replace(secret, "***")
        return text
