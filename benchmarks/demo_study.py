"""The methods on `preset=demo`. Runs that have finished are kept, and one that was stopped resumes.

python benchmarks/demo_study.py [--parts PART ...] [--jobs N]
fmal-report benchmarks/results/demo --out report
"""

import argparse
import json
from pathlib import Path

from fmal_torchrl.cli.train import main as train

RESULTS = Path(__file__).parent / "results"
UNWATCHED = "eval.every=0 analysis.states=0 analysis.clip_steps=0"
# Each part: the options of all its runs, and its sweeps. A run that adapts gives its unadapted row too.
PARTS = {
    "tuning": (f"seed=100 {UNWATCHED}", ["method=ewc ewc.alpha=1,10,100"]),
    "demo/main": ("seed=0,1,2", ["method=fmal,lm,specialists"]),
    "demo/baselines": (
        "seed=0 ewc.alpha=100 clear.policy_cloning=0.01",
        ["method=clear continue_from=", "method=distill,der,ewc,online_ewc"],
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default all")
    parser.add_argument("--jobs", default=0, help="runs at a time, with one thread each")
    args = parser.parse_args()
    for part in args.parts or PARTS:
        shared, sweeps = PARTS[part]
        common, first = f"-m preset=demo threads=1 jobs={args.jobs} {shared}", f"runs/{part.partition('/')[0]}_first"
        # All methods but CLEAR learn the first task alike, so they share that training.
        train(f"{common} method=finetune tasks=[starpilot] out={first}".split())
        for sweep in sweeps:
            train(f"{common} continue_from={first} out=runs/{part} {sweep}".split())
            for path in Path("runs", part).rglob("results.json"):
                keep_result(path, RESULTS / path.relative_to("runs"))


def keep_result(source: Path, copy: Path) -> None:
    results = json.loads(source.read_text())
    results["config"] |= {"out": "", "continue_from": "", "parent_run": ""}
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_text(json.dumps(results | {"mlflow_run_id": ""}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
