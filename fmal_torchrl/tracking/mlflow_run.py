"""One run in MLflow, fed in the background from the run's journal."""

import itertools
import os
import secrets
import sys
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from fmal_torchrl.core.files import read_json, write_json
from fmal_torchrl.results.results import Evaluation
from fmal_torchrl.tracking.journal import Journal, plain_key
from fmal_torchrl.tracking.store import Store, TrackingError

FORMAT_VERSION = 1
_LONGEST_PARAM = 6000
_LINES_PER_WRITE = 500
_SECONDS_BETWEEN_WRITES = 5
_SECONDS_TO_FINISH = 120
_SECONDS_TO_STOP = 10


def is_fully_logged(out: Path) -> bool:
    """Whether MLflow has received all of the finished run in ``out``."""
    return (out / "tracking.json").exists() and read_json(out / "tracking.json", FORMAT_VERSION)["fully_logged"]


def database_of(out: Path) -> Path | None:
    """The SQLite file that the run in ``out`` logs to, also after the two were moved together."""
    record = read_json(out / "tracking.json", FORMAT_VERSION) if (out / "tracking.json").exists() else {}
    places = (out / record[key] for key in ("relative_database", "database") if record.get(key))
    return next((place.resolve() for place in places if place.is_file()), None)


def open_store(out: Path, experiment: str) -> Store:
    """Without ``MLFLOW_TRACKING_URI``, a run stays with its database whichever folder it is resumed from."""
    return Store(experiment, database=database_of(out))


def supersede(store: Store, out: Path) -> None:
    """MLflow cannot change a parameter, so a run whose options change leaves its MLflow run for a new one."""
    with store.explaining_errors():
        if run := _find_run(store, _key_of(out)):
            store.client.update_run(run.info.run_id, status="KILLED", name=f"superseded {run.info.run_name}")
            store.client.delete_tag(run.info.run_id, "fmal.key")


def logged_params(store: Store, out: Path) -> dict[str, str]:
    """The parameters that ``store`` has of the run in ``out``, if any."""
    with store.explaining_errors():
        run = _find_run(store, _key_of(out))
    return run.data.params if run else {}


def _key_of(out: Path) -> str:
    record = out / "tracking.json"
    key = read_json(record, FORMAT_VERSION)["key"] if record.exists() else secrets.token_hex(16)
    return f"{int(key, 16):032x}"  # It goes into a query.


def _find_run(store: Store, key: str) -> Any:
    return next(store.runs(f"tags.`fmal.key` = '{key}'"), None)


class MlflowRun:
    """The MLflow run of the folder ``out``: the one that it already has, or a new one.

    Use it as a context manager, which ends the run as finished, failed or killed. Inside, nothing waits for MLflow.
    With ``only_adding``, a run that has finished keeps its status and its duration.
    """

    def __init__(
        self, store: Store, out: Path, name: str, description: str, parent: str = "", *, only_adding: bool = False
    ) -> None:
        self._store, self._out = store, out
        self._journal = Journal(out)
        # The key is on disk before the run exists, so a kill in between cannot lead to a second run.
        self._key = _key_of(out)
        self._write_record(fully_logged=False)
        with store.explaining_errors():
            tags = {"fmal.key": self._key} | ({"mlflow.parentRunId": parent} if parent else {})
            run = _find_run(store, self._key)
            run = run or store.create_run(name, description, tags)
            self.run_id: str = run.info.run_id
            self._stays_finished = only_adding and run.info.status == "FINISHED"
            self._known_params = set(run.data.params)
            self._sent_steps = {
                key: max(point.step for point in store.client.get_metric_history(self.run_id, key))
                for key in run.data.metrics
            }
        self._sent_bytes = 0
        self._files: list[Path] = []
        self._status = "RUNNING"
        self._ending, self._all_sent = threading.Event(), False
        self._sender = threading.Thread(target=self._keep_sending, daemon=True)

    def __enter__(self) -> Self:
        with self._store.explaining_errors():
            if not self._stays_finished:
                self._store.client.update_run(self.run_id, status="RUNNING")
        self._sender.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._status = "FINISHED" if error is None else "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        self._ending.set()
        self._sender.join(_SECONDS_TO_FINISH if error is None else _SECONDS_TO_STOP)
        if not self._all_sent:
            print(f"MLflow lacks the end of this run. It is safe in {self._out}: repeat the command.", file=sys.stderr)
        if error is None:
            self._write_record(self._all_sent)

    def log_params(self, params: Mapping[str, Any]) -> None:
        """MLflow cannot change a parameter, so a resumed run keeps those that it began with."""
        params = {plain_key(key, "."): value for key, value in params.items()}
        new = {key: str(value)[:_LONGEST_PARAM] for key, value in params.items() if key not in self._known_params}
        with self._store.explaining_errors():
            self._store.client.log_batch(
                self.run_id, params=[self._store.entities.Param(*item) for item in new.items()]
            )

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._journal.append(step, metrics)

    def log_files(self, paths: Iterable[Path]) -> None:
        """Files and folders to upload when the run ends."""
        self._files += paths

    on_update = log_metrics

    def on_evaluation(self, tasks: list[str], evaluation: Evaluation) -> None:
        # The delivered policy shares its step with the last task's result, and periodic samples are smaller.
        prefix = {"final": "final", "delivered": "delivered", "periodic": "return_periodic"}.get(
            evaluation.kind, "return"
        )
        metrics = {f"{prefix}/{task}": value for task, value in zip(tasks, evaluation.train, strict=True)}
        metrics |= {f"{prefix}_unseen/{task}": value for task, value in zip(tasks, evaluation.unseen, strict=True)}
        self.log_metrics(evaluation.step, {key: value for key, value in metrics.items() if value is not None})

    def _write_record(self, fully_logged: bool) -> None:
        record: dict[str, Any] = {"key": self._key, "database": None, "fully_logged": fully_logged}
        if database := self._store.database:
            record["database"] = str(database)
            if database.anchor == self._out.resolve().anchor:
                record["relative_database"] = os.path.relpath(database, self._out.resolve())
        write_json(self._out / "tracking.json", FORMAT_VERSION, record)

    def _keep_sending(self) -> None:
        failing, tries_left = False, 3
        while tries_left and not self._all_sent:
            ending = self._ending.wait(_SECONDS_BETWEEN_WRITES)
            tries_left -= ending
            try:
                with self._store.explaining_errors():
                    self._send_metrics()
                    if ending:
                        self._send_end()
                failing = False
            except TrackingError as error:
                if not failing:
                    print(f"\n{error}\nThe run goes on, and its metrics will be sent later.", file=sys.stderr)
                failing = True

    def _send_metrics(self) -> None:
        for lines in itertools.batched(self._journal.read(self._sent_bytes), _LINES_PER_WRITE, strict=False):
            points = [
                self._store.entities.Metric(key, value, line["time"], line["step"])
                for _, line in lines
                for key, value in line["metrics"].items()
                if line["step"] > self._sent_steps.get(key, -1)
            ]
            # If this fails halfway, the next try repeats points exactly, and MLflow skips those.
            self._store.client.log_batch(self.run_id, metrics=points)
            self._sent_bytes = lines[-1][0]

    def _send_end(self) -> None:
        for path in self._files:
            self._store.client.log_artifact(self.run_id, str(path))
        if not self._stays_finished:
            self._store.client.set_terminated(self.run_id, self._status)
        self._all_sent = True
