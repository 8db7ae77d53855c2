"""A study of docs/results.md, and its report. A run whose results are stored is skipped, and a stopped one resumes.

python benchmarks/study.py [bench|small] [--parts PART ...] [--jobs N] [--results FOLDER] [--figures FOLDER]
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import bench_plan
import small_plan
from study_report import bench_report, small_report
from study_runs import Run

from fmal_torchrl.config.reading import build_config, read_words
from fmal_torchrl.config.schema import METHOD_SECTIONS, RunConfig
from fmal_torchrl.config.sections import LaunchConfig
from fmal_torchrl.config.syntax import written
from fmal_torchrl.core.options import flatten, is_among
from fmal_torchrl.methods.redefined import outdated
from fmal_torchrl.results.results import Results
from fmal_torchrl.runs.folder import differences
from fmal_torchrl.runs.job import Job
from fmal_torchrl.runs.local import run_locally

RESULTS = Path(__file__).parent / "results"
STUDIES = {"bench": (bench_plan.plan, bench_report), "small": (small_plan.plan, small_report)}
UNWATCHED = "threads=1 eval.every=0 analysis.states=0 analysis.clip_steps=0 experiment=study"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", nargs="?", choices=STUDIES, default="bench")
    parser.add_argument("--parts", nargs="*", help="by default all; with none, only the report is made")
    parser.add_argument("--jobs", type=int, default=0, help="runs at a time, with one thread each")
    parser.add_argument("--results", type=Path, help="use a new folder to rerun everything")
    parser.add_argument("--figures", type=Path, default=Path("report"))
    args = parser.parse_args()
    (plan, report), results = STUDIES[args.study], args.results or RESULTS / args.study
    if unknown := set(args.parts or ()) - (parts := plan(results)).keys():
        parser.error(f"{args.study} has no part {unknown.pop()}. Choose from: {', '.join(parts)}.")
    tried: set[Run] = set()
    for part in parts if args.parts is None else args.parts:
        # The trials that have run decide which come next.
        while wanted := [run for run in plan(results)[part] if run not in tried and not is_stored(run, results)]:
            carry_out(wanted, results, args.jobs)
            tried |= {*wanted}
    for title, table in report(results, args.figures).items():
        print(f"{title}\n\n{table.markdown()}".replace("\\_", "_"))
    if unfinished := [run for run in tried if not is_stored(run, results)]:
        sys.exit(f"{len(unfinished)} runs did not finish. Repeat the command to retry them.")


def is_stored(run: Run, results: Path) -> bool:
    """A result from an earlier definition of its method is reported as that, until the run has been repeated."""
    if not (path := run.stored(results)).exists():
        return False
    require_as_planned(run, path)
    return not outdated(Results.load(path).settings)


def require_as_planned(run: Run, path: Path) -> None:
    if changed := differences(RunConfig.stored(Results.load(path).config), build_config(options(run))):
        sys.exit(f"{path} was run with other options: {', '.join(changed)}. Delete it, or name new --results.")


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
    for run in (run for run in wanted if run.part and not is_stored(run, results)):
        if (path := folder(run, results) / "results.json").exists():
            require_as_planned(run, path)
            keep_result(path, run.stored(results))


def keep_result(source: Path, copy: Path) -> None:
    results = json.loads(source.read_text())
    results["config"] |= {"out": "", "continue_from": "", "parent_run": ""}
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_text(json.dumps(results | {"mlflow_run_id": ""}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
