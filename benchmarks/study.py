"""The study of docs/study.md. A run whose results are stored is skipped, and one that was stopped resumes.

python benchmarks/study.py [--parts PART ...] [--jobs N] [--results FOLDER]
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from demo_study import RESULTS, keep_result
from study_plan import PARTS, Run

from fmal_torchrl.config.reading import build_config, read_words
from fmal_torchrl.config.schema import RunConfig, from_dict
from fmal_torchrl.runs.folder import differences
from fmal_torchrl.training.results import Results

UNWATCHED = "threads=1 eval.every=0 analysis.states=0 analysis.clip_steps=0 experiment=study"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="by default all")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time, with one thread each")
    parser.add_argument("--results", type=Path, default=RESULTS / "study", help="use a new name to rerun everything")
    args = parser.parse_args()
    wanted = [run for part in args.parts for run in PARTS[part]() if not is_stored(run, args.results)]
    carry_out(wanted, args.results, max(args.jobs, 1))


def stored(run: Run, results: Path) -> Path:
    return results / run.part / run.name / "results.json"


def is_stored(run: Run, results: Path) -> bool:
    if not (path := stored(run, results)).exists():
        return False
    if changed := differences(from_dict(RunConfig, Results.load(path).config), build_config(read_words(options(run)))):
        sys.exit(f"{path} was run with other options: {', '.join(changed)}. Name a new folder with --results.")
    return True


def options(run: Run) -> list[str]:
    return f"{run.protocol} seed={run.seed} method={run.method} {UNWATCHED}".split()


def folder(run: Run, results: Path) -> Path:
    part = run.part or re.sub(r"\W+", "_", f"first {run.protocol}").strip("_")
    return Path("runs", results.resolve().name, part, run.name)


def with_sources(run: Run) -> list[Run]:
    return [*with_sources(run.source), run] if run.source else [run]


def carry_out(wanted: Sequence[Run], results: Path, jobs: int) -> None:
    waiting = list(dict.fromkeys(each for run in wanted for each in with_sources(run)))
    finished = {run for run in waiting if run not in wanted and (folder(run, results) / "results.json").exists()}
    waiting = [run for run in waiting if run not in finished]
    running: dict[Run, subprocess.Popen[bytes]] = {}
    try:
        while (ready := [run for run in waiting if run.source is None or run.source in finished]) or running:
            for run in ready[: jobs - len(running)]:
                waiting.remove(run)
                running[run] = start(run, results)
            time.sleep(0.2)
            for run in [run for run, process in running.items() if process.poll() is not None]:
                if running.pop(run).returncode:
                    print(f"{run.name} failed: see {folder(run, results)}.log", flush=True)
                    continue
                if run in wanted:
                    keep_result(folder(run, results) / "results.json", stored(run, results))
                finished.add(run)
                print(f"{time.strftime('%X')} finished {folder(run, results)}; {len(waiting)} are waiting", flush=True)
    finally:
        for process in running.values():
            process.terminate()
    if unfinished := [run for run in wanted if run not in finished]:
        sys.exit(f"{len(unfinished)} runs did not finish. Repeat the command to retry them.")


def start(run: Run, results: Path) -> subprocess.Popen[bytes]:
    words = [*options(run), f"out={folder(run, results)}"]
    words += [f"continue_from={folder(run.source, results)}"] if run.source else []
    folder(run, results).parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{folder(run, results)}.log").open("ab") as log:
        command = [sys.executable, "-m", "fmal_torchrl.cli.train", *words]
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"})


if __name__ == "__main__":
    main()
