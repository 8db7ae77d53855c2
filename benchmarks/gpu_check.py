"""The CUDA tests, then the speed of the GPU path, within ten minutes. It needs neither a network nor MLflow.

python benchmarks/gpu_check.py [--cleanrl 'python /path/to/ppo_procgen.py'] [--results FOLDER]
"""

import argparse
import subprocess
import sys
from pathlib import Path

from fmal_torchrl.training.hardware import Hardware

HERE = Path(__file__).parent
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--cleanrl", default="", help="the command that runs CleanRL's ppo_procgen.py")
parser.add_argument("--results", type=Path, default=HERE / "results/speed")
args = parser.parse_args()
Hardware.choose("cuda")  # Without a GPU, the tests would skip and pass.

tests = ["-m", "pytest", "-q", "--numprocesses=4", HERE.parent / "tests/training/test_devices.py"]
timings = [HERE / "speed.py", "--device=cuda", f"--results={args.results}", f"--cleanrl={args.cleanrl}"]
timings += ["--parts", "presets", "update", "collection"]
sys.exit(sum(subprocess.run([sys.executable, *words]).returncode != 0 for words in (tests, timings)))
