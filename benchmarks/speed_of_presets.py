"""The part of speed.py that times each preset's training, without MLflow."""

import tempfile
from collections.abc import Iterator
from functools import partial

from speed_of_commands import time_cleanrl
from timing import Comparison, Setup, alternate, in_new_process

from fmal_torchrl.config.reading import read_words
from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.runs.stored_options import resolve_options
from fmal_torchrl.training.experiment import assemble
from fmal_torchrl.training.hardware import keep_freed_memory
from fmal_torchrl.training.sequence import learn_sequence


def presets(setup: Setup) -> Iterator[Comparison]:
    """Each run has a new process, as CleanRL's has, so that both sides pay for loading their kernels."""
    steps = setup.rollouts * PPOConfig().rollout_size
    procgen = f"tasks=[starpilot] num_levels=0 steps_per_task={steps}"
    runs = {
        "`paper`": f"preset=paper {procgen}",
        "`fast`": f"preset=fast {procgen}",
        "`atari`": f"preset=atari tasks=[envpool:Breakout-v5] cycles=1 episode_limit=100 steps_per_task={steps // 8}",
    }
    works = {name: partial(in_new_process, rate, f"{words} device={setup.device}") for name, words in runs.items()}
    if setup.cleanrl:
        works["CleanRL"] = lambda: time_cleanrl(setup.cleanrl, steps, setup.device)[0]
    rates = alternate(works, setup.repeats)
    for name, peer in (("`paper`", "CleanRL"), ("`fast`", "`paper`"), ("`atari`", "`paper`")):
        if peer in rates:
            yield Comparison(f"Training under {name}", rates[name], peer, rates[peer], "steps/s")


def rate(words: str) -> float:
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as out:
        config = resolve_options(read_words([*words.split(), "method=finetune", "eval.episodes=2", f"out={out}"]))
        learn_sequence(experiment := assemble(config))
    return round(experiment.state.results.steps_per_second, 1)
