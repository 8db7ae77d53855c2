import pytest

from fmal_torchrl.cli.overrides import load_config, load_sweep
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


@pytest.mark.parametrize(
    ("text", "count"), [("50MB", 5e7), ("50 mb", 5e7), ("5e7", 5e7), ("1.5G", 1.5e9), ("1KiB", 1024)]
)
def test_bytes_as_people_type_them(text, count):
    assert load_config([f"memory.budget={text}"]).memory.budget == count


@pytest.mark.parametrize(("text", "name"), [("LM + fam", "fmal"), ("finetune+lm", "lm"), ("ewc+fmal", "fam+ewc+lm")])
def test_a_combination_has_one_name(text, name):
    assert load_config([f"method={text}"]).method == name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_yaml_file_as_editors_save_it(tmp_path, encoding):
    lines = ["Preset: paper", "seed: 3", "steps_per_task: 5e6 # each", "out: mes essais/é", "ppo:", "  lr: 1e-4"]
    lines += ["fresh_outputs: no", "tasks:", "  - StarPilot", "  - game: maze", "    num_levels: 1k"]
    (tmp_path / "my options.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    read = load_config(["seed=4", f"config={tmp_path / 'my options.yaml'}"])
    words = ["preset=paper", "seed=4", "steps_per_task=5M", "out=mes essais/é", "ppo.lr=.0001", "fresh_outputs=false"]
    typed = load_config([*words, "tasks=[starpilot,{game:maze,num_levels:1000}]"])
    assert plan_sequence(read) == plan_sequence(typed)
    assert flatten(read) | {"tasks": None} == flatten(typed) | {"tasks": None}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\nSeed: 2", "twice"),
        (b"ppo:\n  gama: 1", "Did you mean ppo.gamma"),
        (b"seed=1", "a space after the colon"),
        (b"out: caf\xe9", "UTF-8"),
    ],
)
def test_a_mistaken_yaml_file(tmp_path, content, message):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_config([f"config={tmp_path / 'a.yaml'}"])


def test_a_sweep_is_every_combination():
    jobs, launch = load_sweep(["method=fmal,LM", "seed=range(0,3)", "tasks=[maze,ninja],[ninja]", "out=a,b", "jobs=3"])
    assert len({(job.config.method, job.config.seed, *job.config.tasks) for job in jobs}) == len(jobs) == 12
    assert {job.config.out for job in jobs} == {"a,b"}
    assert launch.jobs == 3
    for word, message in [("tasks=maze,ninja", "one sequence as"), ("seed=range(0,99999999)", "Split it")]:
        with pytest.raises(ValueError, match=message):
            load_sweep([word])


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
        ("method=ewk", "Did you mean ewc.*fmal, finetune"),
        ("method=specialists+lm", "combine with no other"),
        ("method=absent.py:Mine", "Cannot load the method"),
        ("method=json:JSONDecoder", "no subclass"),
        ("custom.weight=1", "not an option of method=fmal"),
        ("launcher=slurm", "Add -m"),
        ("continue_from=nowhere", "neither a run nor"),
        ("config=absent.yaml", "Cannot read config=absent.yaml"),
        ("memory.budget=900TB", "GB of RAM"),
        ("preset=big", "smoke, demo, small"),
        ("step_per_task=5", "Did you mean steps_per_task"),
        ("steps_per_task=0", "at least 1"),
        ("steps_per_task=1.5", "whole number"),
        ("seed=0,1", "one whole number"),
        ("seed=-1", "seed must be"),
        ("fam.alpha=nan", "finite"),
        ("ppo.gamma=2", "from 0 to 1"),
        ("ppo.minibatches=4096", "at most 2048"),
        ("memory.budget=20kB", "at least 25,240 bytes"),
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
