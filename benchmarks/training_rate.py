"""Prints the steps per second of one task's training, from its first step on. It needs no MLflow.

python benchmarks/training_rate.py KEY=VALUE ...
"""

import fmal_torchrl.core.openmp  # noqa: F401

# isort: split
import sys
import tempfile

from fmal_torchrl.config.reading import read_words
from fmal_torchrl.runs.stored_options import resolve_options
from fmal_torchrl.training.experiment import assemble
from fmal_torchrl.training.hardware import keep_freed_memory
from fmal_torchrl.training.sequence import learn_sequence

keep_freed_memory()
with tempfile.TemporaryDirectory() as out:
    given = read_words(["method=finetune", "eval.episodes=2", "episode_limit=1", f"out={out}"])
    learn_sequence(experiment := assemble(resolve_options(given | read_words(sys.argv[1:]))))
print(f"SPS: {experiment.state.results.steps_per_second:.1f}")
