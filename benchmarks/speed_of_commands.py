"""The parts of speed.py that start a command."""

import json
import shlex
import statistics
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from timing import Comparison, Setup, milliseconds, run

from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.envs.tasks import level_sets
from fmal_torchrl.models.policy_file import load_actor
from fmal_torchrl.results.results import Results
from fmal_torchrl.runs.folder import stored_config
from fmal_torchrl.training.checkpoints import Checkpoints
from fmal_torchrl.training.evaluator import play, plays_in_full
from fmal_torchrl.training.experiment import assemble


def command(name: str, words: str) -> list[str]:
    return [str(Path(sys.executable).with_name(name)), *shlex.split(words)]


def seconds_to_train(words: str, folder: str) -> float:
    train = partial(run, command("fmal-train", words), folder)
    return milliseconds({"train": train}, 1, warm_up=False)["train"][0] / 1000


def phases(setup: Setup) -> Iterator[Comparison]:
    """One whole demo. What is not training includes the start, MLflow and the analyses."""
    with tempfile.TemporaryDirectory() as folder:
        whole = seconds_to_train(f"preset=demo device={setup.device} out=run", folder)
        seconds, many_tasks = Results.load(Path(folder, "run")).seconds, _with_30_tasks(Path(folder, "run"), setup)
    yield Comparison("`demo`, all but training", [whole - seconds["training"]], "The whole run", [whole], "s")
    for phase in ("evaluation", "adaptation", "recording", "checkpoints"):
        yield Comparison(f"Of that, {phase}", [seconds[phase]], "The whole run", [whole], "s")
    yield many_tasks


def _with_30_tasks(out: Path, setup: Setup, tasks: int = 30) -> Comparison:
    """Counts the evaluations of such a run, and prices them by having the finished one's policy play its tasks."""
    config, results = stored_config(out), Results.load(out)
    experiment = assemble(config)
    policy = load_actor(out, partial(experiment.hardware.placed, method=config.method))

    def play_all(episodes: int) -> None:
        for task in results.definitions:
            for levels, played in level_sets(task, results.definitions).items():
                play(experiment.games, policy, played, levels, episodes, greedy=False)

    works = {"full": partial(play_all, config.eval.episodes), "few": partial(play_all, config.eval.periodic_episodes)}
    times, count = milliseconds(works, setup.repeats, warm_up=False), len(results.tasks)
    names = [*map(str, range(tasks))]
    # The learner plays every task, and each delivered policy those so far.
    entries = [plays_in_full(names, done, name) for done in range(tasks + 1) for name in names + names[:done]]
    full, few = sum(entries), entries.count(False) + len(results.of_kind("periodic")) // count * tasks**2
    minutes = [(full * a + few * b) / count / 60_000 for a, b in zip(times["full"], times["few"], strict=True)]
    rest = (sum(results.seconds.values()) - results.seconds["evaluation"]) / count * tasks / 60
    whole = [each + rest for each in minutes]
    return Comparison(f"`demo` with {tasks} tasks, evaluation (projected)", minutes, "The whole run", whole, "min")


def paper_phases(setup: Setup) -> Iterator[Comparison]:
    """A whole run takes days on a CPU. This cuts each task to one rollout, and scales what grows with its length."""
    config = RunConfig()
    with tempfile.TemporaryDirectory() as folder:
        whole = seconds_to_train(f"preset=paper steps_per_task=1 device={setup.device} out=run", folder)
        results, checkpoints = Results.load(Path(folder, "run")), Checkpoints(Path(folder, "run"))
        write = partial(checkpoints.offer, checkpoints.load(), now=True)
        checkpoint = statistics.median(milliseconds({"write": write}, setup.repeats)["write"]) / 1000
    training = results.seconds["training"] * config.rollouts_per_task
    periodic = len(config.tasks) * ((config.steps_per_task - 1) // config.eval.every)
    episodes = sum(evaluation.episodes for evaluation in results.evaluations)
    rest = whole - results.seconds["training"]
    rest += periodic * results.seconds["evaluation"] * config.eval.periodic_episodes / episodes
    rest += checkpoint * (periodic + training / 60 / config.checkpoint_minutes)
    hours = [rest / 3600], "The whole run", [(rest + training) / 3600]
    yield Comparison("`paper`, all but training (projected)", *hours, "h")


def startup(setup: Setup) -> Iterator[Comparison]:
    works = {
        "`fmal-train --help`": partial(run, command("fmal-train", "--help")),
        "A mistyped option": partial(run, command("fmal-train", "sed=1"), fails=True),
        "`import torchrl`": partial(run, command("python", "-c 'import torchrl'")),
    }
    *ours, (peer, peer_times) = milliseconds(works, setup.repeats).items()
    return (Comparison(name, times, peer, peer_times, "ms") for name, times in ours)


def report(setup: Setup) -> Iterator[Comparison]:
    """The study's runs of five methods, repeated under new seeds."""
    stored = Path(__file__).parent / "results/small/main"
    originals = [
        json.loads((stored / f"{method}-seed{seed}/results.json").read_text())
        for seed in range(5)
        for method in ("fmal", "clear", "distill", "fm_lm", "specialists")
    ]
    with tempfile.TemporaryDirectory() as folder:
        for count in (counts := (5, 20, 200)):
            for index in range(count):
                results = originals[index % len(originals)]
                (path := Path(folder, f"{count}/{index}/results.json")).parent.mkdir(parents=True)
                path.write_text(json.dumps(results | {"config": results["config"] | {"seed": index // 5}}))
        works = {str(n): partial(run, command("fmal-report", f"{n} --out report --no-mlflow"), folder) for n in counts}
        times = milliseconds(works, setup.repeats, warm_up=False)
    yield Comparison("`fmal-report`, 200 runs", times["200"], "20 runs", times["20"], "ms")
    late, early = (
        [(more - fewer) / (high - low) for more, fewer in zip(times[str(high)], times[str(low)], strict=True)]
        for low, high in ((20, 200), (5, 20))
    )
    yield Comparison("A further run, from 20 to 200", late, "From 5 to 20", early, "ms")
