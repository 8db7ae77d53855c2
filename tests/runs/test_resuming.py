import errno
import importlib.metadata
import json
import os
import re
import signal
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from quick import BRIEF, ONE_TASK, QUICK, experiment, load_config, train, weights

from fmal_torchrl import TaskMemory
from fmal_torchrl.analysis import run_analysis
from fmal_torchrl.cli import report
from fmal_torchrl.cli.train import main
from fmal_torchrl.config.presets import PRESETS
from fmal_torchrl.config.reading import expand_sweep, read_words
from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.memory import task_memory
from fmal_torchrl.results.results import Results
from fmal_torchrl.runs.folder import store_config
from fmal_torchrl.runs.placing import place_runs
from fmal_torchrl.tracking.terminal import Progress
from fmal_torchrl.training import hardware, ppo
from fmal_torchrl.training.checkpoints import Checkpoints

pytestmark = pytest.mark.usefixtures("store", "short_episodes", "no_picture")


def contents(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def logged_run(store, out):
    key = json.loads((out / "tracking.json").read_text())["key"]
    experiment_id = store.get_experiment_by_name("fmal").experiment_id
    (run,) = store.search_runs([experiment_id], f"tags.`fmal.key` = '{key}'")
    return run.info.status, [point.step for point in store.get_metric_history(run.info.run_id, "train/task")]


def unpack(name, folder):
    with tarfile.open(Path(__file__).parents[1] / f"data/{name}/runs.tar.xz") as archive:
        archive.extractall(folder)


def in_update(patch, count, action):
    """Has `action` change the terms of that many-th minibatch."""
    original, calls = ppo.backpropagate, iter(range(1, 10**6))
    patch.setattr(ppo, "backpropagate", lambda *args: (action if next(calls) == count else dict)(original(*args)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR2], ids=str)
def test_a_signal_saves_first_and_the_same_mlflow_run_goes_on(tmp_path, store, number, capsys, monkeypatch):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        in_update(patch, 10, lambda _: signal.raise_signal(number))
        train(tmp_path, *ONE_TASK)
    assert logged_run(store, tmp_path) == ("KILLED", [32, 64])
    monkeypatch.chdir(tmp_path)  # Where the default store would be another.
    train(tmp_path, *ONE_TASK, "device=cpu", "tasks=[StarPilot]")
    assert "at step 64" in capsys.readouterr().err
    assert logged_run(store, tmp_path) == ("FINISHED", [32, 64, 96, 128])


def test_a_damaged_checkpoint_costs_steps_but_repeats_no_point(tmp_path, store, capsys):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        in_update(patch, 13, lambda _: signal.raise_signal(signal.SIGTERM))
        train(tmp_path, *ONE_TASK, "checkpoint_minutes=0")
    os.truncate(max((tmp_path / "checkpoints").iterdir()), 1000)
    with (tmp_path / "metrics.jsonl").open("a") as journal:
        journal.write('{"step": 20')
    train(tmp_path, *ONE_TASK)
    said = capsys.readouterr().err
    assert "Falling back" in said
    assert "at step 64" in said
    assert logged_run(store, tmp_path) == ("FINISHED", [32, 64, 96, 128])


def test_a_finished_run_is_left_alone(tmp_path, capsys):
    train(tmp_path, *ONE_TASK)
    before = contents(tmp_path)
    main([f"out={tmp_path}"])
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"seed \(0 there, 1 here\), ppo.lr \(0.0005 there, 0.1 here\)\."):
        train(tmp_path, *ONE_TASK, "seed=1", "ppo.lr=0.1", "device=cpu")
    assert load_config([f"config={tmp_path / 'config.json'}"]).out == ""
    assert contents(tmp_path) == before


def stop(out, minibatch, *words):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        in_update(patch, minibatch, lambda _: signal.raise_signal(signal.SIGTERM))
        train(out, *words)


def test_options_that_are_not_typed_are_the_stored_ones(tmp_path, capsys, monkeypatch):
    stop(tmp_path / "one", 6, *ONE_TASK, "ppo.lr=0.002", "seed=3")
    monkeypatch.setitem(PRESETS["smoke"][1], "num_levels", 7)  # A later release changes a default.
    with pytest.raises(SystemExit, match="preset=smoke, not preset=demo"):
        main([f"out={tmp_path / 'one'}", "preset=demo"])
    main([f"out={tmp_path / 'one'}"])
    assert re.search(r"today's defaults: .* num_levels=5 .* ppo.lr=0.002 ", capsys.readouterr().err)
    main([f"continue_from={tmp_path / 'one'}", "tasks=[starpilot,maze]", f"out={tmp_path / 'two'}"])
    one, two = (Results.load(tmp_path / name).config for name in ("one", "two"))
    assert {key for key in one if one[key] != two[key]} == {"tasks", "out", "continue_from"}
    assert (one["num_levels"], one["seed"]) == (5, 3)


def test_a_sweep_finds_its_runs_after_a_default_has_changed(tmp_path, monkeypatch):
    train(tmp_path / "finetune-seed0", *ONE_TASK)
    monkeypatch.setitem(PRESETS["smoke"][1], "num_levels", 7)
    runs, _ = expand_sweep(read_words([*QUICK, *ONE_TASK, "tasks=[starpilot]", "seed=0,1"]))
    placed = [(job.out.name, job.config.num_levels) for job in place_runs(tmp_path, runs)]
    assert placed == [("finetune-seed0", 5), ("finetune-seed1", 7)]


def test_a_sweep_that_continues_another_is_named_by_what_was_swept(tmp_path):
    for seed in (0, 1):
        train(tmp_path / f"first/{seed}", *BRIEF, "tasks=starpilot", f"seed={seed}")
    runs, _ = expand_sweep(read_words([*QUICK, *BRIEF, "seed=0,1", f"continue_from={tmp_path / 'first'}"]))
    placed = [(job.out.name, job.config.continue_from[-1]) for job in place_runs(tmp_path / "next", runs)]
    assert placed == [("fmal-seed0", "0"), ("fmal-seed1", "1")]


def test_stored_options_never_run_code(tmp_path):
    (code := tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    store_config(tmp_path / "run", RunConfig(method=f"{code}:Mine"))
    for word in ("out", "continue_from"):
        with pytest.raises(SystemExit, match="give that again"):
            main([f"{word}={tmp_path / 'run'}"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("minibatch", "changes", "too_late"),
    [
        (1, ["ppo.lr=0.002", "method=fmal+ewc", "memory.budget=9MB", "steps_per_task=64"], "seed=1"),
        (5, ["fam.alpha=0.3", "fresh_outputs=false", "adapt.lr=0.1", "cycles=2"], "memory.selection=coverage"),
        (9, ["adapt.steps=3", "experiment=other"], "fam.alpha=0.3"),
    ],
)
def test_an_option_that_has_had_no_effect_may_change(tmp_path, store, minibatch, changes, too_late):
    tasks = "tasks=[starpilot,bossfight,bigfish]" if minibatch == 9 else "tasks=[starpilot,bossfight]"
    whole = train(tmp_path / "whole", *BRIEF, tasks, *changes)
    stop(tmp_path / "changed", minibatch, *BRIEF, tasks)
    with pytest.raises(SystemExit, match=f"other options: {too_late.partition('=')[0]} [^)]*.[.] Leave"):
        main([f"out={tmp_path / 'changed'}", *changes, too_late])
    changed = train(tmp_path / "changed", *BRIEF, tasks, *changes)
    assert changed["deliveries"] == whole["deliveries"]
    assert weights(tmp_path / "changed/policy.safetensors").equal(weights(tmp_path / "whole/policy.safetensors"))
    key, value = changes[0].split("=")
    assert store.get_run(changed["mlflow_run_id"]).data.params[key] == value
    assert store.get_metric_history(changed["mlflow_run_id"], "train/task")[0].step == 32


def test_a_failing_figure_costs_nothing_else(tmp_path, store, monkeypatch, capsys):
    monkeypatch.setattr(run_analysis, "save_measures", lambda *_: 1 / 0)
    kept = iter([12, 5])  # Memories of earlier releases may have unequal numbers of states.
    monkeypatch.setattr(task_memory, "covering_states", lambda _, states, __: states[: next(kept)])
    results = train(tmp_path, "method=lm", "memory.budget=300kB", "analysis.states=64")
    assert len(set(TaskMemory().load(tmp_path).sizes.values())) == 2
    assert re.findall("Could not make .*", capsys.readouterr().err) == [
        "Could not make the drift picture: ZeroDivisionError: division by zero"
    ]
    assert (tmp_path / "analysis/embeddings.png").exists()
    assert logged_run(store, tmp_path)[0] == "FINISHED"
    assert "results.json" in [file.path for file in store.list_artifacts(results["mlflow_run_id"])]


def test_specialists_are_analysed_each_on_its_own_network(tmp_path):
    train(tmp_path, "method=specialists", "analysis.states=4")
    measures = json.loads((tmp_path / "analysis/measures.json").read_text())["tasks"]
    first, second = (measures[task]["train"]["drift"] for task in ("starpilot", "bossfight"))
    assert first[0] > 0.1 > first[1] == first[2]
    assert second[0] == second[1] > 0.1 > second[2]


def test_the_release_on_record_is_the_codes_whatever_was_installed(tmp_path, monkeypatch):
    newest = re.search(r"## (\S+)", (Path(__file__).parents[2] / "CHANGELOG.md").read_text())[1]
    installed = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.1" if "fmal" in name else installed(name))
    assert train(tmp_path, *BRIEF, "tasks=starpilot")["setup"]["fmal-torchrl"] == newest


def test_a_second_process_is_turned_away(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(SystemExit, match="Another process is using"):
        train(tmp_path, *ONE_TASK)
    assert not (tmp_path / "config.json").exists()


def test_an_unwritable_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match=r"Not a directory.*file/run"):
        train(tmp_path / "file/run", *ONE_TASK)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, store):
    (tmp_path / "out").mkdir()

    def fill_disk(self, step, metrics):
        if step == 96:
            newest = max((tmp_path / "out/checkpoints").iterdir())
            newest.with_name(f"{int(newest.stem) + 1:06}.safetensors.partial").symlink_to("/dev/full")

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(SystemExit, match=f"{os.strerror(errno.ENOSPC)}.*checkpoints"),
    ):
        patch.setattr(Progress, "on_update", fill_disk)
        train(tmp_path / "out", *ONE_TASK, "checkpoint_minutes=0")
    assert Checkpoints(tmp_path / "out").load()["step"] == 64
    train(tmp_path / "out", *ONE_TASK)
    assert logged_run(store, tmp_path / "out") == ("FINISHED", [32, 64, 96, 128])


def test_a_non_finite_loss_reaches_no_checkpoint(tmp_path, store, monkeypatch):
    in_update(monkeypatch, 6, lambda terms: terms | {"loss_critic": torch.tensor(torch.inf)})
    with pytest.raises(SystemExit, match="not finite in loss_critic"):
        train(tmp_path, *ONE_TASK, "checkpoint_minutes=0")
    assert Checkpoints(tmp_path).load()["step"] == 32
    assert logged_run(store, tmp_path) == ("FAILED", [32])


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_non_finite_weight_reaches_no_checkpoint(tmp_path, value):
    state = experiment(tmp_path, *ONE_TASK).state
    state.agent.hidden.weight.data[3, 5] = value
    with pytest.raises(FloatingPointError, match="weights are not finite"):
        state.save(now=True)
    assert not state.checkpoints.exist


def test_an_extended_run_equals_one_that_had_all_tasks_from_the_start(tmp_path, store):
    two, tasks = "tasks=[starpilot,bossfight]", "tasks=[starpilot,bossfight,bigfish]"
    whole = train(tmp_path / "whole", *BRIEF, tasks)
    train(tmp_path / "sweep/one", *BRIEF, "method=finetune", "tasks=starpilot")
    # One task serves any method.
    train(tmp_path / "sweep/two", *BRIEF, "method=fmal", f"continue_from={tmp_path / 'sweep/one'}", two)
    before = contents(tmp_path / "sweep")
    extended = train(tmp_path / "three", *BRIEF, tasks, f"continue_from={tmp_path / 'sweep'}")
    assert contents(tmp_path / "sweep") == before
    assert all(extended[key] == whole[key] for key in ("evaluations", "deliveries", "memory_bytes"))
    assert weights(tmp_path / "three/policy.safetensors").equal(weights(tmp_path / "whole/policy.safetensors"))
    assert logged_run(store, tmp_path / "three") == ("FINISHED", [32, 64, 96])
    times = [
        json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[line])["time"]
        for name, line in [("sweep/one", 1), ("three", 0)]
    ]
    assert times[0] == times[1]  # The first task was not trained again.
    for word, message in [
        ("method=lm", "method"),
        ("seed=1", "seed"),
        ("tasks=[bossfight,starpilot,maze]", "must begin"),
    ]:
        with pytest.raises(SystemExit, match=f"Cannot continue.*{message}"):
            train(tmp_path / "refused", *BRIEF, tasks, word, f"continue_from={tmp_path / 'sweep/two'}")
    assert not (tmp_path / "refused").exists()


def test_another_last_step_needs_no_new_training(tmp_path):
    words = [*BRIEF, "tasks=[starpilot,bossfight,bigfish]", "memory.budget=400kB"]
    whole = train(tmp_path / "whole", *words, "method=fmal_plus")
    train(tmp_path / "source", *words, "method=lm", "memory.budget=50kB")
    # Its own memory has given up states to the last task, so even the same method must record again.
    for source in ("source", "whole"):
        out = tmp_path / f"after {source}"
        continued = train(out, *words, "method=fmal_plus", f"continue_from={tmp_path / source}")
        assert (continued["evaluations"], continued["deliveries"]) == (whole["evaluations"], whole["deliveries"])
        assert weights(out / "policy.safetensors").equal(weights(tmp_path / "whole/policy.safetensors"))
    assert continued["seconds"]["training"] == whole["seconds"]["training"]


def test_another_last_step_and_more_tasks_replay_as_the_whole_run_does(tmp_path):
    tasks = "tasks=[starpilot,bossfight,bigfish]"
    train(tmp_path / "whole", *BRIEF, tasks, "method=fmal")
    train(tmp_path / "two", *BRIEF, "method=fam")
    train(tmp_path / "three", *BRIEF, tasks, "method=fmal", f"continue_from={tmp_path / 'two'}")
    assert weights(tmp_path / "three/policy.safetensors").equal(weights(tmp_path / "whole/policy.safetensors"))


def test_what_would_have_changed_the_training_cannot_continue_it(tmp_path):
    train(tmp_path / "source", *BRIEF, "method=distill")
    for word in ("distill.alpha=1", "memory.budget=2MB", "fresh_outputs=false", "method=distill+fmal_plus"):
        with pytest.raises(SystemExit, match=f"differs in {word.partition('=')[0]}"):
            train(tmp_path / "refused", *BRIEF, "method=distill+lm", word, f"continue_from={tmp_path / 'source'}")
    # An option that it does not read is no difference.
    train(tmp_path / "source", *BRIEF, "method=distill", "fam.alpha=1")


def test_new_levels_of_an_old_game_keep_its_name_and_leave_its_unseen_levels(tmp_path):
    words = [*BRIEF, "eval.every=32", "steps_per_task=64", "shift_levels=true"]
    train(tmp_path / "one", *words, "tasks=starpilot")
    extended = train(tmp_path / "two", *words, "tasks=[starpilot,starpilot]", f"continue_from={tmp_path / 'one'}")
    assert extended["tasks"] == TaskMemory().load(tmp_path / "two").tasks == ["starpilot", "starpilot_easy_5-9"]
    train(tmp_path / "whole", *words, "tasks=[starpilot,starpilot]")
    assert weights(tmp_path / "two/policy.safetensors").equal(weights(tmp_path / "whole/policy.safetensors"))
    assert extended["evaluations"][1]["unseen"] == [None, None]
    assert (
        None not in extended["untrained_unseen"] + extended["returns_unseen"][0] + extended["delivered_unseen"][0][:1]
    )


@pytest.mark.parametrize(("version", "packed"), [(1, []), (2, ["starpilot", "bossfight"])])
def test_a_stored_run_opens_and_resumes(tmp_path, store, capsys, version, packed):
    unpack(f"format_{version}", tmp_path)
    stored = json.loads((tmp_path / "finished/results.json").read_text())
    assert Results.load(tmp_path / "finished").evaluations[-1].train == stored["final"]
    main([f"out={tmp_path / 'finished'}"])
    assert "already finished" in capsys.readouterr().out
    main([f"out={tmp_path / 'stopped'}"])
    assert "at step 1,536" in capsys.readouterr().err
    resumed = Results.load(tmp_path / "stopped")
    assert resumed.of_kind("after_task")[0].train == stored["returns"][0]
    assert resumed.memory_bytes == stored["memory_bytes"] or packed
    assert (resumed.over_budget, resumed.settings.get("fmal_plus.definition")) == (0, "1+3" if packed else None)
    whole, carried = (TaskMemory().load(tmp_path / name) for name in ("finished", "stopped"))
    first = slice(min(each.sizes["starpilot"] for each in (whole, carried)))
    assert (whole[first] == carried[first]).all()
    assert (list(whole.packed_networks), carried.packed_networks) == (packed, {})
    assert logged_run(store, tmp_path / "stopped") == ("FINISHED", [512, 1024, 1536, 2048])


@pytest.mark.parametrize("logged", [True, False])
def test_a_run_killed_under_release_0_4_resumes_and_records_both_setups(tmp_path, store, capsys, logged):
    unpack("release_0_4", tmp_path)
    out, old = tmp_path / "killed", Results.load(tmp_path / "finished").setup
    record = json.loads((out / "tracking.json").read_text()) | {"key": f"{logged:032x}"}
    (out / "tracking.json").write_text(json.dumps(record))
    if logged:  # As that release left it.
        run = store.create_run(store.get_experiment_by_name("fmal").experiment_id, tags={"fmal.key": record["key"]})
        for key, value in old.items():
            store.log_param(run.info.run_id, f"setup.{key}", value)
    main([f"out={out}"])
    said, results = capsys.readouterr().err, Results.load(out)
    assert "at step 1,536" in said
    assert f"envpool {'1.2.5' if logged else 'unrecorded'} -> {results.setup['envpool']}" in said
    first = old if logged else {"fmal-torchrl": "0.4.0 or earlier"}
    assert results.setups == [first | {"from_step": 0}, results.setup | {"from_step": 1536}]
    params = store.get_run(results.mlflow_run_id).data.params
    assert (params["setup.fmal-torchrl"], params["setup.2.torch"]) == (first["fmal-torchrl"], torch.__version__)
    assert logged_run(store, out) == ("FINISHED", [512, 1024, 1536, 2048])


def test_a_run_finished_under_release_0_4_extends_on_its_frames_and_reports(tmp_path, capsys, openai_engine):
    unpack("release_0_4", tmp_path)
    old, longer = tmp_path / "finished", tmp_path / "longer"
    words = ["tasks=[starpilot,bossfight,bigfish]", "engine=openai"]
    main([*words, f"continue_from={old}", f"out={longer}"])
    setups = [(each["from_step"], each["engine"], each["python"][:4]) for each in Results.load(longer).setups]
    assert setups == [(0, "envpool", "3.11"), (2048, "openai", sys.version[:4])]
    report.main([str(old), "--out", str(tmp_path / "report"), "--no-mlflow"])
    assert "\nfmal " in capsys.readouterr().out
    report.main([str(longer), "--out", str(tmp_path / "report"), "--no-mlflow"])
    assert "differ in engine (envpool, openai)" in capsys.readouterr().out


def test_auto_keeps_the_precision_and_engine_that_a_run_began_with(tmp_path, monkeypatch, openai_engine):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setenv("FMAL_ENGINE", "openai")
        patch.setattr(hardware, "_has_fast_bf16", lambda _: False)
        in_update(patch, 6, lambda _: signal.raise_signal(signal.SIGTERM))
        train(tmp_path / "one", *ONE_TASK)
    monkeypatch.delenv("FMAL_ENGINE", raising=False)
    monkeypatch.setattr(hardware, "_has_fast_bf16", lambda _: True)
    train(tmp_path / "one", *ONE_TASK)
    longer = train(tmp_path / "two", *ONE_TASK, "tasks=[starpilot,maze]", f"continue_from={tmp_path / 'one'}")
    assert [(each["precision"], each["engine"]) for each in longer["setups"]] == [("float32", "openai")]
