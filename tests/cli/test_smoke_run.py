import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from PIL import Image
from quick import train
from safetensors.torch import save
from tensordict import TensorDict

from fmal_torchrl import LogitMatchingLoss, TaskMemory, load_policy
from fmal_torchrl.cli import analyse, evaluate

TRAIN = str(Path(sys.executable).with_name("fmal-train"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke")
    process = subprocess.run([TRAIN, "preset=smoke", "out=my run"], cwd=folder, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return folder, process, json.loads((folder / "my run/results.json").read_text())


def noise(stderr):
    """The lines of standard error that are not the run's own progress."""
    ours = re.compile(r"\s*$|.*step/s|.*s/step|step [\d,]+ \(|analysing$|Running on ")
    return [line for line in stderr.splitlines() if not ours.match(line)]


def only_run(database):
    client = MlflowClient(f"sqlite:///{database}")
    (run,) = client.search_runs([client.get_experiment_by_name("fmal").experiment_id])
    return client, run


def test_results_and_terminal(run):
    _, process, results = run
    assert results["tasks"] == ["starpilot", "bossfight"]
    assert torch.tensor([results["untrained"], *results["returns"], results["final"]]).shape == (4, 2)
    assert results["steps_per_second"] == pytest.approx(2048 / results["seconds"]["training"])
    assert results["memory_bytes"] == 950 * 12_620
    assert f"{results['final'][0]:.2f} ({results['final_unseen'][0]:.2f})" in process.stdout.split("\nfinal")[1]
    assert "mlflow ui\n" in process.stdout
    assert process.stdout.endswith(f"/runs/{results['mlflow_run_id']}/model-metrics?workflowType=machine_learning\n")
    assert re.search("Running on cpu in {precision}, .* engine=envpool".format_map(results["setup"]), process.stderr)
    assert "step/s" in process.stderr
    assert noise(process.stderr) == []


# pytest keeps warnings from standard error, where a user would see these.
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning", "error::FutureWarning")
@pytest.mark.slow
def test_openais_engine_runs_as_quietly(tmp_path, store, openai_engine, short_episodes, no_picture, capfd):
    assert train(tmp_path, "engine=openai")["setup"]["procgen"] == "0.10.7"
    assert noise(capfd.readouterr().err) == []
    code = "from fmal_torchrl.envs import make_procgen; make_procgen('maze', engine='openai').rollout(2)"
    assert subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.STDOUT) == b""


def test_the_saved_policy_is_the_adapted_one(run):
    out = run[0] / "my run"
    policy, memory = load_policy(out), TaskMemory().load(out)
    assert memory.sizes == {"starpilot": 475, "bossfight": 475}
    rows = memory[:]
    # The unadapted policy has just had its outputs redrawn, and is far from the first task's logits.
    assert LogitMatchingLoss(policy, alpha=1)(rows[:475])["loss_logits"] < rows["logits"][:475].square().mean() / 10
    assert policy(TensorDict(pixels=rows["pixels"][0]))["action"].shape == ()


def test_mlflow_has_the_whole_run(run):
    folder, _, results = run
    client, logged = only_run(folder / "mlflow.db")
    run_id = logged.info.run_id
    assert (run_id, logged.info.status) == (results["mlflow_run_id"], "FINISHED")
    assert logged.data.params["ppo.num_envs"] == "16"
    assert logged.data.params["setup.torch"] == torch.__version__
    curve = {point.step: point.value for point in client.get_metric_history(run_id, "return/starpilot")}
    assert list(curve) == [0, 1024, 2048]
    assert [point.step for point in client.get_metric_history(run_id, "return_periodic/starpilot")] == [512, 1536]
    sections = sorted({key.rpartition("/")[0] for key in logged.data.metrics} - {""})  # As MLflow orders its charts.
    assert sections[:5] == ["delivered", "delivered_unseen", "final", "final_unseen", "return"]
    assert "starpilot (easy, levels 0-4)" in logged.data.tags["mlflow.note.content"]
    assert [curve[1024], curve[2048]] == [row[0] for row in results["returns"]]
    assert logged.data.metrics["final_unseen/bossfight"] == results["final_unseen"][1]
    assert [point.value > 0 for point in client.get_metric_history(run_id, "train/loss_fam")] == [
        False,
        False,
        True,
        True,
    ]
    assert {"forgetting.png", "policy.safetensors"} <= {file.path for file in client.list_artifacts(run_id)}


def test_the_analyses(run):
    folder, _, results = run
    measures = json.loads((folder / "my run/analysis/measures.json").read_text())
    assert measures["stages"] == ["untrained", "after starpilot", "after bossfight", "adapted"]
    for end, task in enumerate(results["tasks"], 1):
        for measured in measures["tasks"][task].values():
            assert measured["drift"][end] < 0.1 < 1 < measured["drift"][0]
            assert measured["cka"][end] == pytest.approx(1)
            assert measured["cka"][3] == pytest.approx(measured["cka"][2])  # Adaptation leaves the CNN alone.
    with Image.open(folder / "my run/analysis/clips/starpilot.gif") as clip:
        assert clip.n_frames > 1
    client, logged = only_run(folder / "mlflow.db")
    drift = client.get_metric_history(logged.info.run_id, "states/drift_unseen/bossfight")
    assert [point.value for point in drift] == pytest.approx(measures["tasks"]["bossfight"]["unseen"]["drift"][:3])
    files = {file.path for file in client.list_artifacts(logged.info.run_id, "analysis")}
    assert {
        f"analysis/{name}" for name in ("attention", "clips", "drift.pdf", "embeddings.png", "returns.png")
    } <= files


def test_fmal_analyse_draws_them_again_in_the_same_mlflow_run(run, monkeypatch):
    monkeypatch.chdir(run[0])
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    before = (measures := Path("my run/analysis/measures.json")).read_text()
    measures.unlink()
    logged = only_run(run[0] / "mlflow.db")[1].info
    analyse.main(["my run", "--states", "8", "--clip-steps", "0"])
    assert measures.read_text() == before
    assert only_run(run[0] / "mlflow.db")[1].info == logged


def test_fmal_eval_repeats_the_final_returns_and_plays_other_games(run, tmp_path, capsys):
    out, results = str(run[0] / "my run"), run[2]
    evaluate.main([out, "--out", str(tmp_path / "own.json")])
    means = [row["mean"] for row in json.loads((tmp_path / "own.json").read_text())["tasks"]]
    assert (means[::2], means[1::2]) == (results["final"], results["final_unseen"])
    options = "--games BigFish --mode hard --num-levels 3 --start-level 1e2 --episodes 3 --clip-steps 4 --clips"
    evaluate.main([f"{out}/policy.safetensors", *options.split(), str(tmp_path)])
    assert re.search(r"bigfish \(hard, levels 100-102\) +\S+ +\[\S+, \S+\] +3\n", capsys.readouterr().out)
    assert (tmp_path / "bigfish_hard_100-102.gif").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-100], "damaged"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: b"", "damaged"),
        (lambda content: save({"weight": torch.zeros(1)}), "is not a (policy|memory) saved by"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(run, tmp_path, damage, message):
    for name in ("policy.safetensors", "memory.safetensors"):
        (tmp_path / name).write_bytes(damage((run[0] / "my run" / name).read_bytes()))
    with pytest.raises(SystemExit, match=message):
        evaluate.main([str(tmp_path / "policy.safetensors"), "--games", "maze"])
    with pytest.raises(ValueError, match=message):
        TaskMemory().load(tmp_path)
