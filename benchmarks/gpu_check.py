"""The CUDA tests, then the speed of the GPU path. It does not need MLflow.

python benchmarks/gpu_check.py [--cleanrl 'python path/to/ppo_procgen.py'] [--results FOLDER]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from speed_of_commands import time_cleanrl

from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.core.options import from_dict
from fmal_torchrl.training.experiment import assemble
from fmal_torchrl.training.hardware import Hardware
from fmal_torchrl.training.sequence import learn_sequence

HERE = Path(__file__).parent
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--cleanrl", help="the command that runs CleanRL's ppo_procgen.py")
parser.add_argument("--results", type=Path, default=HERE / "results/speed")
parser.add_argument("--steps", type=int, default=20 * 16_384, help="of each training")
args = parser.parse_args()
Hardware.choose("cuda")  # Without a GPU, the tests would skip and pass.

tests = ["-m", "pytest", "-q", HERE.parent / "tests/training/test_devices.py"]
timings = [
    HERE / "speed.py",
    "--device=cuda",
    f"--results={args.results}",
    "--parts",
    "update",
    "collection",
    "compiled",
]
failures = sum(subprocess.run([sys.executable, *words]).returncode != 0 for words in (tests, timings))

with tempfile.TemporaryDirectory() as out:
    options = {"method": "finetune", "tasks": ["starpilot"], "num_levels": 0, "steps_per_task": args.steps, "out": out}
    experiment = assemble(from_dict(RunConfig, options | {"device": "cuda", "eval": {"episodes": 2}}))
    learn_sequence(experiment)
print(f"preset=paper: {experiment.state.results.steps_per_second:,.0f} steps/s")
if args.cleanrl:
    print(f"CleanRL: {time_cleanrl(args.cleanrl, args.steps, 'cuda')[0]:,.0f} steps/s")
sys.exit(failures)
