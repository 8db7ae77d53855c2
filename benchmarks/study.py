"""The study of docs/results.md. A run whose results are stored is skipped, and one that was stopped resumes.

python benchmarks/study.py [--parts PART ...] [--jobs N] [--results FOLDER]
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from study_plan import Run, plan

from fmal_torchrl.config.reading import build_config, read_words
from fmal_torchrl.config.schema import METHOD_SECTIONS, RunConfig
from fmal_torchrl.config.sections import LaunchConfig
from fmal_torchrl.config.syntax import written
from fmal_torchrl.core.options import flatten, from_dict, is_among
from fmal_torchrl.results.results import Results
from fmal_torchrl.runs.folder import differences
from fmal_torchrl.runs.job import Job
from fmal_torchrl.runs.local import run_locally

RESULTS = Path(__file__).parent / "results"
UNWATCHED = "threads=1 eval.every=0 analysis.states=0 analysis.clip_steps=0 experiment=study"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = list(plan(RESULTS / "study"))
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="by default all")
    parser.add_argument("--jobs", type=int, default=0, help="runs at a time, with one thread each")
    parser.add_argument("--results", type=Path, default=RESULTS / "study", help="use a new name to rerun everything")
    args = parser.parse_args()
    unfinished = []
    for part in args.parts:
        wanted = [run for run in plan(args.results)[part] if not is_stored(run, args.results)]
        carry_out(wanted, args.results, args.jobs)
        unfinished += [run for run in wanted if not run.stored(args.results).exists()]
    if unfinished:
        sys.exit(f"{len(unfinished)} runs did not finish. Repeat the command to retry them.")


def is_stored(run: Run, results: Path) -> bool:
    if not (path := run.stored(results)).exists():
        return False
    if changed := differences(from_dict(RunConfig, Results.load(path).config), build_config(options(run))):
        sys.exit(f"{path} was run with other options: {', '.join(changed)}. Name a new folder with --results.")
    return True


def options(run: Run) -> dict[str, str]:
    return read_words(f"{run.protocol} seed={run.seed} method={run.method} {UNWATCHED}".split())


def folder(run: Run, results: Path) -> Path:
    part = run.part or re.sub(r"\W+", "_", f"first {run.protocol}").strip("_")
    return Path("runs", results.resolve().name, part, run.name)


def job(run: Run, results: Path) -> Job:
    config = build_config(options(run))
    # A run that continues another would otherwise inherit the options of its source's method.
    defaults = {key: written(value) for key, value in flatten(config).items() if is_among(key, METHOD_SECTIONS)}
    source = {"continue_from": str(folder(run.source, results))} if run.source else {}
    return Job(
        config, defaults | {"tasks": written(config.tasks)} | options(run) | source | {"out": str(folder(run, results))}
    )


def carry_out(wanted: Sequence[Run], results: Path, jobs: int) -> None:
    """First the runs that these continue, with the launcher of a sweep."""
    if sources := list(dict.fromkeys(run.source for run in wanted if run.source)):
        carry_out(sources, results, jobs)
    waiting = [job(run, results) for run in wanted if not (folder(run, results) / "results.json").exists()]
    for ended, failure in run_locally(waiting, LaunchConfig(jobs=jobs)) if waiting else ():
        print(ended.out, f"FAILED: {failure}" if failure else "finished", flush=True)
        keep_finished(wanted, results)
    keep_finished(wanted, results)


def keep_finished(wanted: Sequence[Run], results: Path) -> None:
    for run in (run for run in wanted if run.part and not run.stored(results).exists()):
        if (path := folder(run, results) / "results.json").exists():
            keep_result(path, run.stored(results))


def keep_result(source: Path, copy: Path) -> None:
    results = json.loads(source.read_text())
    results["config"] |= {"out": "", "continue_from": "", "parent_run": ""}
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_text(json.dumps(results | {"mlflow_run_id": ""}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
