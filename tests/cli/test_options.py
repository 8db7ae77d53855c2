import pytest

from fmal_torchrl.cli.overrides import load_config
from fmal_torchrl.cli.presets import PRESETS
from fmal_torchrl.cli.train import main
from fmal_torchrl.config import RunConfig, flatten
from fmal_torchrl.envs.games import Task
from fmal_torchrl.training.tasks import plan_sequence


def planned(*words):
    return plan_sequence(load_config(words))


@pytest.mark.parametrize("text", ["5000000", "5e6", "5E+6", "5_000_000", "5M", "5000k", "5000000.0", "0.5e7\r"])
def test_counts_as_people_type_them(text):
    assert load_config([f"steps_per_task={text}"]).steps_per_task == 5_000_000


@pytest.mark.parametrize("text", ["runs/my run", "é,[x]", "a'b", "${oc.env:HOME}", "C:\\runs\\", "x=1", "007", "???"])
def test_paths_stay_text(text):
    assert load_config([f"out={text}"]).out == text


def test_letter_case_and_brackets_do_not_matter():
    clean = load_config(["preset=paper", "method=finetune", "tasks=[starpilot]", "fresh_outputs=false"])
    typed = load_config(["Preset=Paper", "method=FineTune", "tasks=StarPilot", "fresh_outputs=Off"])
    assert plan_sequence(typed) == plan_sequence(clean)
    assert flatten(typed) | {"tasks": None} == flatten(clean) | {"tasks": None}


def test_tasks_set_their_own_mode_and_levels_and_can_cycle():
    tasks = "tasks=[maze, {game:maze,mode:hard,num_levels:1e1,start_level:7}, {game:ninja,mode:exploration}]"
    assert planned(tasks, "cycles=2") == 2 * [
        ("maze_easy_0-4", Task("maze", "easy", 5, 0)),
        ("maze_hard_7-16", Task("maze", "hard", 10, 7)),
        ("ninja", Task("ninja", "exploration")),
    ]


def test_presets():
    assert load_config().preset == "demo"
    assert [task.game for _, task in planned("preset=paper")] == [
        "starpilot",
        "bossfight",
        "coinrun",
        "bigfish",
        "plunder",
    ]
    assert [task.levels for _, task in planned("preset=levels", "num_levels=9")] == [
        range(i, i + 9) for i in range(0, 45, 9)
    ]
    assert len(planned("preset=cora")) == 30
    assert all(load_config([f"preset={name}"]).eval.episodes >= 128 for name in PRESETS if name != "smoke")


def test_help_explains_every_option_and_preset(capsys):
    main(["--help"])
    text = capsys.readouterr().out
    assert all(f"\n  {key}=" in text for key in flatten(RunConfig()))
    assert all(purpose in text for purpose, _ in PRESETS.values())


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("tasks=[starpilot,pong]", "Unknown game 'pong'.*bigfish, bossfight"),
        ("tasks=[]", "at least one game"),
        ("tasks=[maze", "A list of tasks looks like"),
        ("tasks=[{game:maze,levels:3}]", "Did you mean num_levels"),
        ("tasks=[{mode:hard}]", "names no game"),
        ("mode=memory", "easy, hard, extreme"),
        ("method=ewc", "fmal, finetune"),
        ("preset=big", "smoke, demo, paper"),
        ("step_per_task=5", "Did you mean steps_per_task"),
        ("steps_per_task=0", "at least 1"),
        ("steps_per_task=1.5", "whole number"),
        ("seed=0,1", "one whole number"),
        ("seed=-1", "seed must be"),
        ("fam.alpha=nan", "finite"),
        ("ppo.gamma=2", "from 0 to 1"),
        ("ppo.minibatches=4096", "at most 2048"),
        ("memory.total=1", "number of tasks"),
        ("device=tpu", "auto, cpu"),
        ("starpilot", "key=value"),
    ],
)
def test_mistakes_stop_before_anything_is_written(word, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main([word])
    assert not list(tmp_path.iterdir())


def test_an_earlier_run_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "results.json").write_text("{}")
    with pytest.raises(SystemExit, match="never overwrites"):
        main([f"out={tmp_path}"])
    assert (tmp_path / "results.json").read_text() == "{}"
