"""Real runs that take a second or two."""

import json

import torch
from safetensors.torch import load_file

from fmal_torchrl.cli.train import main
from fmal_torchrl.config.reading import read_words
from fmal_torchrl.runs.stored_options import resolve_options
from fmal_torchrl.training.sequence import Experiment

QUICK = [
    "preset=smoke",
    "steps_per_task=512",
    "eval.every=0",
    "eval.episodes=2",
    "adapt.steps=2",
    "consolidate.steps=2",
    "memory.budget=1MB",
    "memory.episodes=2",
    "analysis.states=0",
    "analysis.clip_steps=0",
]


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

    def on_evaluation(self, tasks, evaluation):
        pass


def experiment(out, *words):
    """Resumed, if `out` has a checkpoint."""
    built = Experiment(load_config([*QUICK, f"out={out}", *words]))
    if built.checkpoints.exist:
        built.load_state_dict(built.checkpoints.load())
    return built


def run(out, *words):
    finished, updates = experiment(out, *words), Updates()
    finished.run([updates])
    return finished, updates


def train(out, *words):
    """Through the command, with MLflow. Returns results.json."""
    main([*QUICK, f"out={out}", *words])
    return json.loads((out / "results.json").read_text())


def weights(path):
    return torch.cat([values.flatten() for _, values in sorted(load_file(path).items())])
