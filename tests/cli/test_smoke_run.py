import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from tensordict import TensorDict

from fmal_torchrl import LogitMatchingLoss, TaskMemory, load_policy
from fmal_torchrl.cli.train import main
from fmal_torchrl.tracking.mlflow_run import MlflowRun

TRAIN = str(Path(sys.executable).with_name("fmal-train"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke")
    process = subprocess.run([TRAIN, "preset=smoke", "out=my run"], cwd=folder, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return folder, process, json.loads((folder / "my run/results.json").read_text())


def only_run(database):
    client = MlflowClient(f"sqlite:///{database}")
    (run,) = client.search_runs([client.get_experiment_by_name("fmal").experiment_id])
    return client, run


def test_results_and_terminal(run):
    _, process, results = run
    assert results["tasks"] == ["starpilot", "dodgeball"]
    assert torch.tensor([results["untrained"], *results["returns"], results["final"]]).shape == (4, 2)
    assert results["steps_per_second"] == pytest.approx(2048 / results["seconds"]["training"])
    assert results["memory_bytes"] == 128 * 12_620
    assert f"{results['final'][0]:.2f} ({results['final_unseen'][0]:.2f})" in process.stdout.split("\nfinal")[1]
    assert process.stdout.rstrip().endswith("mlflow ui")
    assert "step/s" in process.stderr
    assert "Warning" not in process.stderr


def test_the_saved_policy_is_the_adapted_one(run):
    out = run[0] / "my run"
    policy, memory = load_policy(out), TaskMemory().load(out)
    assert memory.sizes == {"starpilot": 64, "dodgeball": 64}
    rows = memory[:]
    # The unadapted policy has just had its outputs redrawn, and is far from the first task's logits.
    assert LogitMatchingLoss(policy)(rows[:64])["loss_logits"] < rows["logits"][:64].square().mean() / 10
    assert policy(TensorDict(pixels=rows["pixels"][0]))["action"].shape == ()


def test_mlflow_has_the_whole_run(run):
    folder, _, results = run
    client, logged = only_run(folder / "mlflow.db")
    run_id = logged.info.run_id
    assert (run_id, logged.info.status) == (results["mlflow_run_id"], "FINISHED")
    assert logged.data.params["ppo.num_envs"] == "16"
    assert logged.data.params["setup.torch"] == torch.__version__
    curve = {point.step: point.value for point in client.get_metric_history(run_id, "return/starpilot")}
    assert list(curve) == [0, 512, 1024, 1536, 2048]
    assert [curve[1024], curve[2048]] == [row[0] for row in results["returns"]]
    assert logged.data.metrics["final_unseen/dodgeball"] == results["final_unseen"][1]
    assert [point.value > 0 for point in client.get_metric_history(run_id, "train/loss_fam")] == [
        False,
        False,
        True,
        True,
    ]
    assert {"forgetting.png", "policy.safetensors"} <= {file.path for file in client.list_artifacts(run_id)}


def test_a_terminated_run_is_marked_killed_in_the_chosen_store(tmp_path):
    environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/other.db"}
    recipe = Path(__file__).parents[2] / "recipes/continual_procgen.py"
    command = [sys.executable, recipe, "preset=smoke", "steps_per_task=1e6"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "(periodic)" in line)
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert not (tmp_path / "mlflow.db").exists()
    _, logged = only_run(tmp_path / "other.db")
    assert logged.info.status == "KILLED"
    assert "train/loss_objective" in logged.data.metrics


def test_a_failed_run_is_marked_failed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ZeroDivisionError), MlflowRun("fmal", "doomed"):
        raise ZeroDivisionError
    assert only_run(tmp_path / "mlflow.db")[1].info.status == "FAILED"


@pytest.mark.parametrize("written", [False, True])
def test_an_interrupted_write_neither_loses_nor_repeats_points(tmp_path, monkeypatch, written):
    monkeypatch.chdir(tmp_path)
    log_batch = MlflowClient.log_batch

    def interrupted(*args, **kwargs):
        monkeypatch.setattr(MlflowClient, "log_batch", log_batch)
        if written:
            log_batch(*args, **kwargs)
        raise KeyboardInterrupt

    monkeypatch.setattr(MlflowClient, "log_batch", interrupted)
    monkeypatch.setattr("fmal_torchrl.tracking.mlflow_run._SECONDS_BETWEEN_WRITES", -1)
    with pytest.raises(KeyboardInterrupt), MlflowRun("fmal", "stopped") as tracker:
        tracker.log_metrics(3, {"score": 1.5})
    client, _ = only_run(tmp_path / "mlflow.db")
    assert [(point.step, point.value) for point in client.get_metric_history(tracker.run_id, "score")] == [(3, 1.5)]


def test_an_unusable_store_stops_the_run_without_showing_its_password(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://me:hunter2@localhost/db")
    with pytest.raises(SystemExit, match="MLflow cannot start a run") as stopped:
        main(["preset=smoke"])
    assert "hunter2" not in str(stopped.value)
    assert not list(tmp_path.glob("runs/*/*"))  # The folder is free for the next try.
