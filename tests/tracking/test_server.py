"""Against a real `mlflow server` with a password, on loopback, behind a relay that the tests cut."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
from mlflow import MlflowClient
from quick import train

from fmal_torchrl.cli import report
from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.runs.job import Job
from fmal_torchrl.tracking import mlflow_run, store
from fmal_torchrl.tracking.credentials import public_part, without_secrets
from fmal_torchrl.tracking.terminal import Progress

# Long enough for an outage to span several writes.
ONE_TASK = ["method=finetune", "tasks=starpilot", "steps_per_task=2048"]
PASSWORD = "hunter2-and-longer"

pytestmark = pytest.mark.usefixtures("short_episodes", "no_picture")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", f"--port={port}", "--workers=1", "--app-name=basic-auth"]
    folder = tmp_path_factory.mktemp("server")
    settings = (
        "default_permission=READ",
        "database_uri=sqlite:///auth.db",
        "admin_username=me",
        f"admin_password={PASSWORD}",
        "auth_cache_ttl_seconds=3600",  # Otherwise the server hashes the password for every request.
    )
    (folder / "auth.ini").write_text("\n".join(["[mlflow]", *settings]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        patch.setenv("MLFLOW_AUTH_CONFIG_PATH", str(folder / "auth.ini"))
        patch.setenv("MLFLOW_FLASK_SERVER_SECRET_KEY", "only for this test")
        process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.2)
    MlflowClient(f"http://me:{PASSWORD}@127.0.0.1:{port}").search_experiments()
    yield port
    for each in [*process.children(recursive=True), process]:
        each.kill()


class Relay:
    """Passes bytes on while `up`. Otherwise it drops each connection, or with `hangs` keeps it waiting."""

    def __init__(self, port):
        self.up, self.hangs, self.listener = True, False, socket.create_server(("127.0.0.1", 0))
        self.uri = f"http://me:{PASSWORD}@127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, args=[port], daemon=True).start()

    def accept(self, port):
        with suppress(OSError):
            while True:
                ends = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self.pass_on, args=pair, daemon=True).start()

    def pass_on(self, source, target):
        with suppress(OSError), source:
            while data := source.recv(65536):
                while self.hangs and not self.up:
                    time.sleep(0.05)
                if not self.up:
                    break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay(server, monkeypatch):
    relay = Relay(server)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", relay.uri)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(mlflow_run, "_SECONDS_BETWEEN_WRITES", 0.05)
    yield relay
    relay.up = True
    relay.listener.close()


def logged(server, results):
    client, run_id = MlflowClient(f"http://me:{PASSWORD}@127.0.0.1:{server}"), results["mlflow_run_id"]
    run = client.get_run(run_id)
    assert "hunter2" not in str(run.to_dictionary())
    return run.info.status, [point.step for point in client.get_metric_history(run_id, "train/task")]


@pytest.mark.parametrize("hangs", [False, True])
def test_training_goes_on_while_the_server_is_down(server, relay, tmp_path, monkeypatch, capfd, hangs):
    relay.hangs = hangs  # It comes back only if training goes on.
    monkeypatch.setattr(Progress, "on_update", lambda _, step, metrics: setattr(relay, "up", step == 2048))
    assert logged(server, train(tmp_path, *ONE_TASK)) == ("FINISHED", [512, 1024, 1536, 2048])
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"hunter2" not in written + "".join(capfd.readouterr()).encode()


def test_what_the_server_missed_to_the_end_reaches_it_on_a_repeat(server, relay, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Progress, "on_update", lambda *_: setattr(relay, "up", False))
    results = train(tmp_path, *ONE_TASK)
    assert "repeat the command" in capsys.readouterr().err
    assert train(tmp_path, *ONE_TASK) == results
    assert logged(server, results)[0] == "RUNNING"
    relay.up = True
    assert train(tmp_path, *ONE_TASK) == results
    assert logged(server, results) == ("FINISHED", [512, 1024, 1536, 2048])


def test_a_failed_upload_leaves_the_run_unfinished_and_fails_it_in_a_sweep(server, relay, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MlflowClient, "log_artifact", lambda *_: 1 / 0)
        results = train(tmp_path, *ONE_TASK)
    job = Job(RunConfig(), {"out": str(tmp_path)})
    assert (logged(server, results)[0], "MLflow did not receive" in job.failure(0)) == ("RUNNING", True)
    train(tmp_path, *ONE_TASK)
    assert (logged(server, results)[0], job.failure(0)) == ("FINISHED", "")


def test_a_password_from_the_environment_serves_training_and_reports(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server}")
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "me")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "a wrong one")
    with pytest.raises(SystemExit, match="Cannot use MLflow.*401"):
        train(tmp_path / "run", *ONE_TASK, "experiment=guarded")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
    train(tmp_path / "run", *ONE_TASK, "experiment=guarded")
    report.main(["--experiment", "guarded", "--out", "report"])
    assert f"To see it in MLflow: http://127.0.0.1:{server}/#/" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"run", "report"}


@pytest.mark.parametrize("hangs", [False, True])
def test_a_server_that_is_down_at_the_start_stops_the_run(relay, tmp_path, monkeypatch, hangs):
    relay.up, relay.hangs = False, hangs
    monkeypatch.setattr(store, "_SECONDS_TO_CONNECT", 0.5)
    with pytest.raises(SystemExit, match=r"Cannot use MLflow at http://127\.0\.0\.1") as stopped:
        train(tmp_path, *ONE_TASK)
    assert "hunter2" not in str(stopped.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "uri",
    [
        "me:hunter2@localhost/db",
        "me:a/b%40hunter2#c@localhost",
        "localhost/db?password=hunter2",
        "localhost?x=1&auth=hunter2",
        "localhost/?hunter2",
        "localhost/#hunter2",
    ],
)
def test_no_form_of_password_is_shown(uri, monkeypatch):
    for scheme in ["nonsense://", *[""] * uri.startswith("me:")]:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", scheme + uri)
        with pytest.raises(store.TrackingError, match=f"at {scheme}localhost") as stopped:
            store.Store("fmal")
        assert "hunter2" not in str(stopped.value)


def test_an_at_sign_in_a_token_shows_none_of_it():
    uri = "https://host/?auth=me@hunter2"
    assert "hunter2" not in public_part(uri) + without_secrets(f"No answer from {uri}, or from hunter2", uri)
