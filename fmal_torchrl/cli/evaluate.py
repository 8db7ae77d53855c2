"""``fmal-eval``: the returns of a saved policy on any games and levels."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from fmal_torchrl.analysis.overlays import save_clip
from fmal_torchrl.cli.errors import explaining_failure
from fmal_torchrl.config.code import TypedCode
from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.core.checks import choice, whole_number
from fmal_torchrl.core.files import write_json
from fmal_torchrl.core.options import MOST_EPISODES
from fmal_torchrl.core.text import aligned
from fmal_torchrl.core.user_code import identity, is_address
from fmal_torchrl.envs.fitting_in import common_spaces
from fmal_torchrl.envs.games import Games, spaces_of
from fmal_torchrl.envs.procgen.engines import engine_name
from fmal_torchrl.envs.procgen.task import ProcgenTask
from fmal_torchrl.envs.tasks import OtherTask, Task, level_sets
from fmal_torchrl.models.policy_file import delivered_file, load_actor, stored_design
from fmal_torchrl.results.metrics import bootstrap_interval
from fmal_torchrl.results.results import Results
from fmal_torchrl.training.evaluator import play
from fmal_torchrl.training.hardware import Hardware, keep_freed_memory

FORMAT_VERSION = 1


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "fmal-eval",
        description="Evaluate a saved policy. By default it plays a run's own tasks, on training and unseen levels.",
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run's folder, or a policy file")
    parser.add_argument("--games", "--tasks", nargs="+", help="written as in tasks=; default: the run's")
    parser.add_argument(
        "--task", help="of a method that is told the task: the one whose policy plays; default: each game's"
    )
    parser.add_argument("--mode", help="default: the run's for that game, or easy")
    parser.add_argument("--num-levels", help="0 for all; default: the run's for that game, or all")
    parser.add_argument("--start-level", help="default: the run's for that game, or 0")
    parser.add_argument("--episodes", help="per row; default: the run's, or 128")
    parser.add_argument("--seed", help="decides the levels and actions; default: the run's, or 0")
    parser.add_argument("--greedy", action=argparse.BooleanOptionalAction, help="take the likeliest action")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--engine", help="envpool or openai; default: the run's, or envpool")
    parser.add_argument("--clips", type=Path, metavar="DIR", help="write a GIF with attention for each row")
    parser.add_argument("--clip-steps", default=300, help="the length of each clip (default: 300)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="a new JSON file for every episode's return")
    parser.add_argument("--code", nargs="+", default=[], metavar="FILE.py:NAME", help="the run's own network and games")
    args = parser.parse_args(arguments)
    with explaining_failure("fmal-eval"):
        _evaluate(args)


def _evaluate(args: argparse.Namespace) -> None:
    run = args.run.expanduser()
    results = Results.load(run) if run.is_dir() else None
    config = RunConfig.stored(results.config if results else {})
    setup = results.setup if results else {}
    episodes = config.eval.episodes if args.episodes is None else args.episodes
    episodes = whole_number("--episodes", episodes, 2, MOST_EPISODES)
    clip_steps = whole_number("--clip-steps", args.clip_steps, 1, 5000)
    seed = whole_number("--seed", config.seed if args.seed is None else args.seed, 0, 2**32 - 1)
    greedy = config.eval.greedy if args.greedy is None else args.greedy
    if args.out and args.out.exists():
        raise ValueError(f"--out {args.out} already exists. Name a new file.")
    keep_freed_memory()
    hardware = Hardware.choose(args.device, setup.get("precision", "auto"))
    planned = list(dict.fromkeys(_plan(args, results)))
    has_procgen = any(task.has_levels for *_, task in planned)
    engine = engine_name(args.engine or setup.get("engine")) if has_procgen else None
    code = TypedCode([*args.code, *filter(is_address, _typed_games(args))], config.code)
    files = {name: _policy_file(run, args.task or name) for name, _, _ in planned}
    network, spaces = stored_design(next(iter(files.values())))
    code.require(network, [task for *_, task in planned])
    planned = [(name, levels, code.task(task)) for name, levels, task in planned]
    placed = partial(hardware.placed, method=config.method)
    policies = {file: load_actor(file, placed, code.network(network)) for file in {*files.values()}}
    for name, own in spaces_of({task.description: task for *_, task in planned}, engine).items():
        if common_spaces({name: own}, config.resize).frame != spaces.frame:
            print(f"The frames of {name} are resized from {own.frame} to {spaces.frame}.", file=sys.stderr)
    print(hardware.announcement(engine), file=sys.stderr)
    games = Games(seed, engine, hardware.device, spaces, config.episode_limit)
    rows: list[dict[str, Any]] = []
    for name, levels, task in planned:
        returns = play(games, policy := policies[files[name]], task, levels, episodes, greedy)
        low, high = map(float, bootstrap_interval(returns.numpy()))
        rows.append(
            asdict(task) | {"mean": returns.mean().item(), "low": low, "high": high, "returns": returns.tolist()}
        )
        if args.clips:
            save_clip(policy, games, task, clip_steps, greedy, args.clips.expanduser() / f"{task.full_name}.gif")
    table = [
        [task.description, f"{row['mean']:.2f}", f"[{row['low']:.2f}, {row['high']:.2f}]", str(len(row["returns"]))]
        for (_, _, task), row in zip(planned, rows, strict=True)
    ]
    print(aligned([["", "mean return", "95% interval", "episodes"], *table]))
    if args.out:
        write_json(args.out, FORMAT_VERSION, {"run": str(run), "seed": seed, "greedy": greedy, "tasks": rows})


def _policy_file(run: Path, task: str) -> Path:
    try:
        return delivered_file(run, task)
    except ValueError as error:
        raise ValueError(f"This run has a policy for each task, and --task says which plays. {error}") from None


def _plan(args: argparse.Namespace, results: Results | None) -> Iterator[tuple[str, str, Task]]:
    """For each row: the run's task whose policy plays, the name of the random stream, and what is played."""
    own = dict(zip(results.tasks, results.definitions, strict=True)) if results else {}
    changes = {key: value for key in ("mode", "num_levels", "start_level") if (value := getattr(args, key)) is not None}
    if not args.games and not own:
        raise ValueError(f"{args.run} is not a run's folder. With a policy file, name the games with --games.")
    if args.task and own:
        names = {name.lower(): name for name in own}
        told = names[choice("--task", args.task, names)]
        own = own if args.games else {told: own[told]}
    if not args.games and not changes:
        for name, task in own.items():
            yield from (
                (name, levels, played)
                for levels, played in level_sets(task, results.definitions if results else []).items()
            )
        return
    for game in _typed_games(args) or [task.game for task in own.values()]:
        asked = OtherTask.checked(game) if is_address(game) else ProcgenTask.checked(game, "easy", 0, 0)
        same = [item for item in own.items() if identity(item[1].game) == identity(asked.game)]
        for name, task in same or [(asked.name, asked)]:
            yield name, "train", ProcgenTask.checked(**asdict(task) | changes) if task.has_levels else task


def _typed_games(args: argparse.Namespace) -> list[str]:
    return [game.strip() for words in args.games or () for game in words.strip("[]").split(",") if game.strip()]
