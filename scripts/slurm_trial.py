"""Starts a one-node Slurm and an MLflow server on loopback, runs a sweep with interrupted jobs, and checks its report.

One job gets Slurm's warning signal, and another is requeued as a pre-empted job is. Both servers stop at the end.
It needs root, and Debian's packages slurmctld, slurmd, slurm-client and munge.

python scripts/slurm_trial.py [--keep DIR]
"""

import argparse
import csv
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
BIN = Path(sys.executable).parent
STEPS = 12 * 512
SWEEP = f"-m preset=smoke method=fmal,specialists steps_per_task={STEPS} eval.every=0 analysis.states=0 out=sweep"
SLURM = "launcher=slurm slurm.cpus=1 slurm.memory_gb=3 slurm.minutes=30"
CONFIG = """\
ClusterName=trial
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={root}/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
KillWait=15
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def wait_for(what: str, condition: Callable[[], object], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}. Run with --keep to see the logs.")
        time.sleep(0.3)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(name: str, *command: str | Path) -> Iterator[psutil.Popen]:
    with Path(f"{name}.log").open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=log)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            family = [*process.children(recursive=True), process]
            process.terminate()
            for survivor in psutil.wait_procs(family, timeout=5)[1]:
                survivor.kill()


def start_servers(root: Path, servers: ExitStack) -> None:
    ports, host = [free_port() for _ in range(3)], socket.gethostname().partition(".")[0]
    Path("slurm.conf").write_text(CONFIG.format(root=root, host=host, ports=ports))
    Path("munge.key").touch(0o600)
    Path("munge.key").write_bytes(secrets.token_bytes(128))
    os.environ["SLURM_CONF"] = str(root / "slurm.conf")
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munge = [f"--{flag}={root}/munge.{suffix}" for flag, suffix in files.items()]
    servers.enter_context(running("munged", "munged", "--foreground", "--force", *munge))
    wait_for("munged", Path("munge.socket").exists, 20)
    servers.enter_context(running("slurmctld", "slurmctld", "-D"))
    servers.enter_context(running("slurmd", "slurmd", "-D"))
    wait_for("Slurm", lambda: "idle\n" in output("sinfo", "--noheader", "--format=%t"), 40)
    servers.callback(wait_for, "the jobs to end", lambda: not output("squeue", "--noheader"), 60)
    servers.callback(output, "scancel", "--partition=main")
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    servers.enter_context(running("mlflow", BIN / "mlflow", "server", f"--port={ports[2]}", "--workers=1"))
    wait_for("MLflow", lambda: answers(ports[2]), 90)
    os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{ports[2]}"


def is_training(run: str) -> bool:
    journal = Path(f"sweep/{run}/metrics.jsonl")
    return journal.exists() and journal.read_text().count("train/task") >= 3


def sweep_with_interruptions() -> None:
    command = [BIN / "fmal-train", *SWEEP.split(), *SLURM.split()]
    with running("first_sweep", *command):
        wait_for("the first job", lambda: is_training("fmal-seed0"))
        subprocess.run(["scancel", "--signal=USR2", "1_0"], check=True)
        wait_for("the second job", lambda: is_training("specialists-seed0"))
        subprocess.run(["scontrol", "requeue", "1_1"], check=True)
    with running("sweep", *command) as sweep:  # The repeated command must wait for the same two jobs.

        def ended() -> bool:
            for line in output("squeue", "--array", "--noheader", "--format=%i %r").splitlines():
                if line.endswith("BeginTime"):  # Slurm would hold a requeued job for two minutes.
                    output("scontrol", "update", f"JobId={line.split()[0]}", "StartTime=now")
            return sweep.poll() is not None

        wait_for("the sweep", ended, 600)
        said = Path("sweep.log").read_text()
        print(*(line for line in said.splitlines() if "sacct" not in line and "accounting" not in line), sep="\n")
        assert sweep.returncode == 0
        assert "Submitted 0 runs" in said


def check() -> None:
    from mlflow import MlflowClient

    client = MlflowClient()
    for run in ("fmal-seed0", "specialists-seed0"):
        log = Path(f"sweep/logs/{run}.log").read_text()
        print(run, *(line for line in log.splitlines() if line.startswith(("fmal-train", "Resuming"))), sep="\n  ")
        assert "fmal-train: stopped" in log
        assert "Resuming" in log
        run_id = json.loads(Path(f"sweep/{run}/results.json").read_text())["mlflow_run_id"]
        assert client.get_run(run_id).info.status == "FINISHED"
        steps = [point.step for point in client.get_metric_history(run_id, "train/task")]
        assert steps == list(range(512, 2 * STEPS + 1, 512))
    assert len(client.search_runs([client.get_experiment_by_name("fmal").experiment_id])) == 3  # With the parent.
    subprocess.run([BIN / "fmal-report", "--experiment", "fmal", "--out", "report"], check=True)
    with Path("report/tables/mean.csv").open() as file:
        assert [row["Method"] for row in csv.DictReader(file)] == ["fmal", "fam", "specialists"]
    print("Both jobs were requeued and resumed, and the report is complete.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder to work in and leave behind")
    keep = parser.parse_args().keep
    with ExitStack() as servers:
        root = keep.resolve() if keep else Path(servers.enter_context(tempfile.TemporaryDirectory()))
        root.mkdir(exist_ok=not keep)
        os.chdir(root)
        start_servers(root, servers)
        sweep_with_interruptions()
        check()


if __name__ == "__main__":
    main()
