"""Real runs that take a second or two."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from fmal_torchrl.cli.train import main
from fmal_torchrl.config.reading import read_words
from fmal_torchrl.runs.stored_options import resolve_options
from fmal_torchrl.training.callbacks import Callbacks
from fmal_torchrl.training.experiment import assemble
from fmal_torchrl.training.sequence import learn_sequence

QUICK = [
    "preset=smoke",
    "steps_per_task=512",
    "eval.every=0",
    "eval.episodes=2",
    "adapt.steps=2",
    "consolidate.steps=2",
    "memory.budget=1MB",
    "memory.episodes=8",
    "analysis.states=0",
    "analysis.clip_steps=0",
]
BRIEF = ["ppo.num_envs=4", "ppo.rollout_steps=8", "steps_per_task=32", "memory.episodes=4", "adapt.batch_size=8"]
ONE_TASK = [*BRIEF, "method=finetune", "tasks=starpilot", "steps_per_task=128"]  # Four updates.


def load_config(words=()):
    return resolve_options(read_words(words))


class Updates(list):
    """Collects each update's metrics, and stops the run like Ctrl-C when `stop_at` is first heard of."""

    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def on_update(self, step, metrics):
        self.append(metrics)

    def on_activity(self, description):
        if self.stop_at and self.stop_at(description, len(self)):
            raise KeyboardInterrupt


def experiment(out, *words):
    """Resumed, if `out` has a checkpoint."""
    built = assemble(load_config([*QUICK, f"out={out}", *words]))
    if built.state.checkpoints.exist:
        built.state.load_state_dict(built.state.checkpoints.load())
    return built


def learn(built, *callbacks):
    built.state.callbacks = Callbacks(callbacks)
    learn_sequence(built)
    return built.state


def run(out, *words):
    """The state that the run ends in, and its updates."""
    return learn(experiment(out, *words), updates := Updates()), updates


def train(out, *words):
    """Through the command, with MLflow. Returns results.json."""
    main([*QUICK, f"out={out}", *words])
    return json.loads((out / "results.json").read_text())


def weights(path):
    return torch.cat([values.flatten() for _, values in sorted(load_file(path).items())])


GAMES = Path(__file__).with_name("games.py")
TOY = [
    f"tasks=[{{game:{GAMES}:Cue,task:0}},{{game:{GAMES}:Cue,task:1}}]",
    f"network={GAMES}:cnn",
    "memory.budget=20kB",
    "precision=float32",
    "fresh_outputs=false",
]
