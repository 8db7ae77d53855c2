"""``fmal-eval``: the returns of a saved policy on any games and levels."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fmal_torchrl.analysis.metrics import bootstrap_interval
from fmal_torchrl.analysis.overlays import save_clip
from fmal_torchrl.checks import whole_number
from fmal_torchrl.cli.errors import explaining_failure
from fmal_torchrl.config.schema import MOST_EPISODES, RunConfig, from_dict
from fmal_torchrl.envs.engines import engine_name
from fmal_torchrl.envs.games import Task
from fmal_torchrl.files import write_json
from fmal_torchrl.models.policy_file import delivered_file, load_agent
from fmal_torchrl.text import aligned
from fmal_torchrl.training.games import Games, level_sets
from fmal_torchrl.training.hardware import Hardware, keep_freed_memory
from fmal_torchrl.training.results import Results

FORMAT_VERSION = 1


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "fmal-eval",
        description="Evaluate a saved policy. By default it plays a run's own tasks, on training and unseen levels.",
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run's folder, or a policy file")
    parser.add_argument("--games", "--tasks", nargs="+", help="default: the run's")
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
    args = parser.parse_args(arguments)
    with explaining_failure("fmal-eval"):
        _evaluate(args)


def _evaluate(args: argparse.Namespace) -> None:
    run = args.run.expanduser()
    results = Results.load(run) if run.is_dir() else None
    config = from_dict(RunConfig, results.config if results else {})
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
    engine = engine_name(args.engine or setup.get("engine"))
    print(hardware.announcement(engine), file=sys.stderr)
    games, planned = Games(seed, engine, hardware.device), list(dict.fromkeys(_plan(args, results)))
    agents = {name: load_agent(delivered_file(run, name), hardware.precision) for name, _, _ in planned}
    rows: list[dict[str, Any]] = []
    for name, levels, task in planned:
        policy = hardware.fastest(agents[name]).actor()
        returns = games.returns(policy, task, levels, episodes, greedy)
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


def _plan(args: argparse.Namespace, results: Results | None) -> Iterator[tuple[str, str, Task]]:
    """For each row: the run's task whose policy plays, the name of the random stream, and what is played."""
    own = dict(zip(results.tasks, results.definitions, strict=True)) if results else {}
    changes = {key: value for key in ("mode", "num_levels", "start_level") if (value := getattr(args, key)) is not None}
    if not args.games and not own:
        raise ValueError(f"{args.run} is not a run's folder. With a policy file, name the games with --games.")
    if not args.games and not changes:
        for name, task in own.items():
            yield from ((name, levels, played) for levels, played in level_sets(task, list(own.values())).items())
        return
    typed = [game for words in args.games or () for game in words.strip("[]").split(",") if game.strip()]
    for game in [Task.checked(game, "easy", 0, 0).game for game in typed] or [task.game for task in own.values()]:
        for name, task in [item for item in own.items() if item[1].game == game] or [(game, Task(game))]:
            yield name, "train", Task.checked(**asdict(task) | changes)
