"""Runs `preset=demo` and its controls on several seeds, and prints their table. Finished runs are kept.

python benchmarks/demo_study.py [--seeds 0 1 2] [--jobs 2]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

RESULTS = Path(__file__).parent / "results/demo"
VARIANTS = {
    "fmal": ["method=fmal"],
    "alpha_0": ["method=fmal", "fam.alpha=0"],
    "finetune_no_remedy": ["method=finetune", "fresh_outputs=false"],
    "coinrun_alone": ["method=finetune", "tasks=[coinrun]"],
    "finetune": ["method=finetune"],
}
KEPT = ("tasks", "untrained", "returns", "final", "untrained_unseen", "final_unseen", "steps_per_second", "setup")


def result_of(variant: str, seed: int) -> dict:
    path = RESULTS / f"{variant}_seed{seed}.json"
    if not path.exists():
        # Periodic evaluation only draws the curves: it changes no result.
        options = ["preset=demo", f"seed={seed}", "threads=1", "eval.every=0", *VARIANTS[variant]]
        with tempfile.TemporaryDirectory() as folder:
            train = Path(sys.executable).with_name("fmal-train")
            subprocess.run([train, *options, "out=run"], cwd=folder, check=True)
            results = json.loads(Path(folder, "run/results.json").read_text())
        path.write_text(json.dumps({"options": options} | {key: results[key] for key in KEPT}) + "\n")
    return json.loads(path.read_text())


def spread(values: list[float], style: str = ".1f") -> str:
    return f"{statistics.mean(values):{style}} ({', '.join(format(value, style) for value in values)})"


def table_row(variant: str, runs: list[dict]) -> str:
    second = [spread([run["returns"][-1][-1] for run in runs]), spread([run["final"][-1] for run in runs])]
    if len(runs[0]["tasks"]) == 1:
        return f"| `{variant}` | | | | {' | '.join(second)} |"
    kept = [(run["final"][0] - run["untrained"][0]) / (run["returns"][0][0] - run["untrained"][0]) for run in runs]
    first = [spread([run["returns"][1][0] for run in runs]), spread([run["final"][0] for run in runs])]
    return f"| `{variant}` | {' | '.join([*first, spread(kept, '.0%'), *second])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, with one thread each")
    args = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda job: result_of(*job), product(VARIANTS, args.seeds)))
    runs = {variant: [result_of(variant, seed) for seed in args.seeds] for variant in VARIANTS}
    for index, task in enumerate(runs["fmal"][0]["tasks"]):
        print(f"{task} untrained:", spread([run["untrained"][index] for run in runs["fmal"]]))
    print("starpilot when learned:", spread([run["returns"][0][0] for run in runs["fmal"]]))
    print("| Variant | StarPilot, unadapted | StarPilot, final | Gain kept | CoinRun, learned | CoinRun, final |")
    print("|---|---|---|---|---|---|")
    for variant in VARIANTS:
        print(table_row(variant, runs[variant]))


if __name__ == "__main__":
    main()
