import json
import os
import random
import subprocess
import sys

import pytest
from quick import load_config

from fmal_torchrl.cli.train import main
from fmal_torchrl.config.presets import PRESETS
from fmal_torchrl.config.reading import expand_sweep, read_words
from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.config.sequence import plan_sequence
from fmal_torchrl.config.syntax import parse_values, written
from fmal_torchrl.core.options import flatten
from fmal_torchrl.envs.procgen.task import ProcgenTask
from fmal_torchrl.runs.placing import place_runs
from fmal_torchrl.runs.slurm import sbatch_flags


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
        ("maze_easy_0-4", ProcgenTask("maze", "easy", 5, 0)),
        ("maze_hard_7-16", ProcgenTask("maze", "hard", 10, 7)),
        ("ninja", ProcgenTask("ninja", "exploration")),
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
        (b"tasks: &a [*a]", "refers to itself"),
        (b"ppo: &a {<<: *a}", "refers to itself"),
        (b"tasks: " + b"[" * 5000, "nested more than"),
        (b"#" * 100_001, "larger than 100 kB"),
        ("".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9 if n else 1}]\n" for n in range(12)).encode(), "20,000 values"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistaken_yaml_file(tmp_path, content, message):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_config([f"config={tmp_path / 'a.yaml'}"])


def test_merge_keys_emoji_and_empty_files(tmp_path):
    path = tmp_path / "a.yaml"
    path.write_text("fam: &shared {alpha: 2, p: 2}\nfm: {<<: *shared, alpha: 3}\nout: 🎮\n", encoding="utf-8")
    config = load_config([f"config={path}"])
    assert (config.fam.alpha, config.fm.alpha, config.fm.p, config.out) == (2, 3, 2, "🎮")
    path.write_text(json.dumps({"experiment": "a 🎮"}))
    assert load_config([f"config={path}"]).experiment == "a 🎮"
    for nothing in ("", "# Later.\r\n", "---\n"):
        path.write_text(nothing)
        assert load_config([f"config={path}"]) == load_config()


@pytest.mark.parametrize("seed", range(20))
def test_written_values_read_back(seed):
    rng = random.Random(seed)

    def value(depth):
        texts = ["maze", "gym:A-v0", "a,b", "[x]", "7", "true", "", " padded ", "it's", "C:\\my games\\g.py:make"]
        if depth == 3 or rng.random() < 0.4:
            return rng.choice([*texts, 3, -0.5, 1e-4, True, None])
        items = [value(depth + 1) for _ in range(rng.randrange(4))]
        return items if rng.random() < 0.5 else dict(zip("abc", items, strict=False))

    values = [value(0) for _ in range(5)]
    assert parse_values(",".join(map(written, values))) == values


def planned_sweep(folder, *words):
    runs, launch = expand_sweep(read_words(words))
    return place_runs(folder, runs), launch


def test_a_sweep_is_every_combination(tmp_path):
    jobs, launch = planned_sweep(tmp_path, "method=fmal,LM", "seed=range(0,3)", "tasks=[maze,ninja],[ninja]", "jobs=3")
    assert len({(job.config.method, job.config.seed, *job.config.tasks) for job in jobs}) == len(jobs) == 12
    assert launch.jobs == 3
    runs, _ = expand_sweep({"out": "a,b", "ppo.gamma": "range(0.7,1,0.1)"})
    assert runs == [{"out": "a,b", "ppo.gamma": gamma} for gamma in ("0.7", "0.8", "0.9")]
    for word, message in [("tasks=maze,ninja", "one sequence as"), ("seed=range(0,99999999)", "Split it")]:
        with pytest.raises(ValueError, match=message):
            planned_sweep(tmp_path, word)


def test_a_sweeps_names_begin_with_what_varies(tmp_path):
    jobs, _ = planned_sweep(tmp_path, "method=finetune,fmal", "fam.alpha=0.003,0.03", "seed=0,1")
    assert len({job.words["name"][:14] for job in jobs}) == len(jobs) == 6  # finetune does not read the weight.


@pytest.mark.parametrize(
    "word", ["threads=1,2", "compile=none,default", "engine=envpool,openai", "analysis.states=0,8"]
)
def test_a_sweep_over_the_setup_makes_a_run_of_each(tmp_path, word):
    assert len({job.out for job in planned_sweep(tmp_path, word)[0]}) == 2


@pytest.mark.parametrize("text", ["-A lab", "-Alab", "--account lab", "--account=lab", "-A 'lab'"])
def test_slurm_flags_as_sbatch_takes_them(text):
    assert sbatch_flags(f"--exclusive {text} -q long") == {"exclusive": True, "account": "lab", "qos": "long"}
    with pytest.raises(ValueError, match="Cannot read 'stray'"):
        sbatch_flags(f"{text} stray")


def test_help_into_a_closed_pipe_is_no_error_and_openmp_is_set_before_torch_loads():
    report = "print(os.environ['GOMP_SPINCOUNT'], file=sys.stderr)"
    spy = f"lambda event, args: event == 'import' and args[0] == 'torch' and {report}"
    code = f"import os, sys; sys.addaudithook({spy}); from fmal_torchrl.cli.train import main; main(['--help'])"
    reader, writer = os.pipe()
    os.close(reader)
    environment = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    process = subprocess.run([sys.executable, "-c", code], stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert process.stderr.strip().isdigit()


def test_an_error_in_the_users_code_keeps_its_traceback(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def parse():\n    return int('x')\nparse()")
    with pytest.raises(SystemExit, match="ValueError: invalid literal"):
        main([f"method={tmp_path / 'mine.py'}:Mine"])
    assert 'mine.py", line 2, in parse' in capsys.readouterr().err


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
    assert all(
        load_config([f"preset={name}"]).eval.episodes >= 128 for name in PRESETS if name not in ("smoke", "atari")
    )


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
        ("eval.episodes=1e9", "from 2 to 100000"),
        ("memory.batch_size=1e9", "from 1 to 65536"),
        ("ppo.rollout_steps=1e9", "from 1 to 65536"),
        ("cycles=9000", "cycles x tasks must be at most 10000"),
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
