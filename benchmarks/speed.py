"""The table of docs/speed.md. Each work is timed in alternation with its peer, so run it on an idle machine.

python benchmarks/speed.py [--parts PART ...] [--peers FOLDER] [--device cuda]
"""

import argparse
import json
import resource
from dataclasses import asdict
from pathlib import Path

import speed_of_commands as commands
import speed_of_library as library
import speed_of_peers as peers
import torch
from speed_to_score import score
from timing import Comparison, Setup, in_new_process

from fmal_torchrl.training.hardware import keep_freed_memory

WITH_PEERS = (peers.procgen, peers.avx2, peers.other_games, score)
PARTS = {
    part.__name__: part
    for part in (
        *(*WITH_PEERS, peers.own_code, library.update, library.composed, library.collection, commands.phases),
        *(commands.paper_phases, library.memory, commands.startup, commands.report, library.compiled, peers.presets),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default = [name for name in PARTS if name != "presets"]
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=default, help="none prints the stored table")
    parser.add_argument("--peers", type=Path, default=Path("peers"), help="the folder that peers/install.sh filled")
    parser.add_argument("--cleanrl", default="", help="for the part presets, a command that runs ppo_procgen.py")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--repeats", type=int, default=3, help="of a command; shorter works get three times as many")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results/speed")
    args = parser.parse_args()
    if any(PARTS[name] in WITH_PEERS for name in args.parts) and not (args.peers / "cleanrl").is_dir():
        parser.error(f"{args.peers} holds no peers: run benchmarks/peers/install.sh, and name its folder with --peers")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    folder, setup = args.results / args.device, Setup(args.device, args.repeats, args.peers.resolve(), args.cleanrl)
    folder.mkdir(parents=True, exist_ok=True)
    print("| Work | Median (range) | Compared with | Median (range) | Ratio |", "|---" * 5 + "|", sep="\n")
    for part in PARTS:
        path = folder / f"{part}.json"
        if part in args.parts:
            path.write_text(json.dumps(in_new_process(measure, part, setup)) + "\n")
        for comparison in json.loads(path.read_text())["comparisons"] if path.exists() else ():
            print(Comparison(**comparison).row(), flush=True)
    for path in sorted(folder.glob("*.json")):
        facts = json.loads(path.read_text())
        print(
            "\n{}: {processor}, {threads} threads, torch {torch}, peak {peak_gb} GB".format(path.stem, **facts), end=""
        )
    print()


def measure(part: str, setup: Setup) -> dict[str, object]:
    if PARTS[part] is not library.composed:  # A user's own loop has the default allocator.
        keep_freed_memory()
    comparisons = [asdict(each) for each in PARTS[part](setup)]
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return {
        "processor": torch.cuda.get_device_name()
        if setup.device == "cuda"
        else torch.cpu.get_capabilities()["cpu_name"],
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "peak_gb": round(peak * 1024 / 1e9, 2),
        "comparisons": comparisons,
    }


if __name__ == "__main__":
    main()
