"""The part of speed.py that turns the curves of learning.py into times, at rates that it measures side by side."""

import statistics
from collections.abc import Iterator

from learning import GOALS, LONG, SEEDS, SETTINGS, curve_of, smoothed, steps_to, stored
from speed_of_peers import cleanrl_on_procgen, precision
from timing import Comparison, Setup, ours, rates

OPENAI_STEPS = 1_000_000


def score(setup: Setup) -> Iterator[Comparison]:
    # Both settings get about as many seconds, so that warming up weighs the same.
    works = {
        (name, game): ours(f"{words} tasks=[{game}] num_levels=0 steps_per_task={steps} device=cpu")
        for game in GOALS
        for (name, words), steps in zip(SETTINGS.items(), (49_152, 16_384), strict=True)
    }
    speeds = rates(works | {"CleanRL": cleanrl_on_procgen(setup)}, setup.repeats)
    for game, goal in GOALS.items():
        yield Comparison(f"`fast` on {game}", speeds["fast", game], "0.4.0's", speeds["0.4.0", game], "steps/s")
        minutes = {
            name: [
                steps_to(goal, curve_of(stored(f"{name}/{game}-seed{seed}")))
                / statistics.median(speeds[name, game])
                / 60
                for seed in SEEDS
            ]
            for name in SETTINGS
        }
        peers = {
            "0.4.0's": minutes["0.4.0"],
            "CleanRL as shipped, 1M steps": [OPENAI_STEPS / each / 60 for each in speeds["CleanRL"]],
        }
        for peer, times in peers.items():
            yield Comparison(
                f"`fast`, {precision()}, to a return of {goal} on {game}", minutes["fast"], peer, times, "min"
            )
    yield from _after_2m_steps()


def _after_2m_steps() -> Iterator[Comparison]:
    for key in LONG:
        if all(runs := [stored(f"{name}/{key}-long") for name in SETTINGS]):
            new, old = ([smoothed(curve := curve_of(run), max(curve))] for run in runs)
            yield Comparison(f"`fast`, training return on {key} at 2M steps", new, "0.4.0's", old, "")
            new, old = (run["final"]["unseen"] for run in runs)
            yield Comparison("Its return on unseen levels", new, "0.4.0's", old, "")
