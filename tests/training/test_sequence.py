import pytest
import torch
from quick import BRIEF, Updates, experiment, learn, run, weights
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounterWithBackend

pytestmark = pytest.mark.usefixtures("short_episodes")


def test_evaluation_and_recording_never_change_training(tmp_path):
    run(tmp_path / "plain", *BRIEF, "steps_per_task=64", "method=finetune")
    run(tmp_path / "busy", *BRIEF, "steps_per_task=64", "fam.alpha=0", "eval.every=32", "eval.episodes=3")
    assert weights(tmp_path / "busy/stages/2.safetensors").equal(weights(tmp_path / "plain/stages/2.safetensors"))


def test_a_revisited_task_is_not_held_to_its_own_maps(tmp_path):
    finished, updates = run(tmp_path, *BRIEF, "tasks=[starpilot,starpilot,bossfight,starpilot]")
    assert [update["train/loss_fam"] > 0 for update in updates] == [False, False, True, True]
    assert finished.method.memory.sizes == {"starpilot": 39, "bossfight": 39}
    assert finished.results.tasks == ["starpilot", "bossfight"]
    assert [row.step for row in finished.results.of_kind("after_task")] == [32, 64, 96, 128]


@pytest.mark.parametrize(
    ("words", "redrawn"),
    [
        (["method=fmal"], True),
        (["method=finetune"], True),
        (["method=finetune", "fresh_outputs=false"], False),
        (["method=finetune", "tasks=[starpilot,{game:starpilot,start_level:5}]"], False),
    ],
)
def test_output_layers_are_redrawn_when_the_game_changes(tmp_path, words, redrawn):
    run(tmp_path, *BRIEF, "ppo.lr=0", *words)
    before, after = (load_file(tmp_path / f"stages/{stage}.safetensors") for stage in (0, 2))
    changed = {name for name, value in after.items() if not value.equal(before[name])}
    assert changed == ({"policy_output.weight", "value_output.weight"} if redrawn else set())


@pytest.mark.parametrize("method", ["fm+clear+online_ewc+lm", "specialists"])
def test_a_run_stopped_in_every_phase_but_training_equals_one_that_never_stopped(tmp_path, method):
    words = [*BRIEF, f"method={method}", "memory.budget=6MB", "cycles=2", "clear.unroll=4"]
    whole, _ = run(tmp_path / "whole", *words)
    stops = [
        ("evaluating", 0),
        ("evaluating", 1),
        ("recording", 1),
        ("adapting", 1),
        ("task 2", 1),
        ("task 4", 3),
        ("adapting", 4),
    ]
    for phase, step in stops:
        stopped = experiment(tmp_path / "stopped", *words)
        with pytest.raises(KeyboardInterrupt):
            learn(stopped, Updates(lambda doing, _: doing.startswith(phase) and stopped.state.step == 32 * step))  # noqa: B023
    resumed, updates = run(tmp_path / "stopped", *words)
    assert not updates
    assert resumed.results.evaluations == whole.results.evaluations
    assert resumed.results.deliveries == whole.results.deliveries
    assert resumed.results.memory_bytes == whole.results.memory_bytes
    for path in [*(tmp_path / "whole").glob("polic*/*"), *(tmp_path / "whole").glob("policy.*")]:
        assert weights(path).equal(weights(tmp_path / "stopped" / path.relative_to(tmp_path / "whole")))


def test_within_a_task_adam_and_the_reward_scale_go_on(tmp_path, monkeypatch):
    words = ["method=finetune", "tasks=starpilot", "steps_per_task=1536"]
    with pytest.raises(KeyboardInterrupt):
        learn(experiment(tmp_path, *words), Updates(lambda _, updates: updates == 1))
    resumed = experiment(tmp_path, *words)
    saved = resumed.state.within_task["optimizer"]["state"]
    step, checked = torch.optim.Adam.step, []

    def checked_step(optimizer):
        parameter = optimizer.param_groups[0]["params"][2]  # A convolution, whose layout the file does not keep.
        if not checked:
            expected = 0.9 * saved[2]["exp_avg"] + 0.1 * parameter.grad
            step(optimizer)
            checked.append(optimizer.state[parameter]["exp_avg"].allclose(expected, atol=1e-8))
        else:
            step(optimizer)

    monkeypatch.setattr(torch.optim.Adam, "step", checked_step)
    with pytest.raises(KeyboardInterrupt):
        learn(resumed, Updates(lambda _, updates: updates == 1))
    state = resumed.state.checkpoints.load()
    assert checked == [True]
    assert (state["step"], state["within_task"]["optimizer"]["state"][0]["step"]) == (1024, 8)
    assert state["within_task"]["reward_moments"][0] == pytest.approx(1024, abs=0.01)


@pytest.mark.slow
def test_a_compiled_run_learns_what_an_eager_one_does(tmp_path, short_episodes):
    _, expected = run(tmp_path / "eager", *BRIEF, "precision=float32")
    with torch.compiler.set_stance(force_backend=(backend := CompileCounterWithBackend("aot_eager"))):
        _, updates = run(tmp_path / "compiled", *BRIEF, "precision=float32", "compile=default")
    assert backend.frame_count == 2  # One graph a task.
    for name in ("loss_fam", "loss_critic", "grad_norm"):
        assert updates[-1][f"train/{name}"] == pytest.approx(expected[-1][f"train/{name}"], rel=1e-3)
