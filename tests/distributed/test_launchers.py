"""`overlap.init` and the commands under the real mpirun and srun."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap.launchers import first_host, launcher
from tests.distributed.ranks import ROOT

FEW_CASES = ("-krs-ring-fp32", "-kfault-late_sender-ring")
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
COMMANDS = {
    "info": ["info"],
    "check": ["check", *FEW_CASES],
    "bench": ["bench", "--shape=48x32x64", "--rounds=1"],
    "tune": ["tune", "--shape=48x32x64", "--rounds=1", "--profile={}/profile.json"],
    "report": ["report", "{}/page.html", *FEW_CASES, "--shape=48x32x64", "--rounds=1"],
}
EVERY_COMMAND = [
    pytest.param(name, marks=[pytest.mark.full] * (name != "check")) for name in COMMANDS
]


def assert_runs_on_two_ranks(start, name, folder, **environment):
    if not sys.prefix.startswith(str(ROOT)):
        pytest.skip("the scripts would install a second environment; use launch/test")
    path = folder / "results.json"
    words = [word.format(folder) for word in COMMANDS[name]]
    done = subprocess.run(
        ["timeout", "300", *start, *words, "--device=cpu", f"--json={path}"],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    logs = "".join(log.read_text() for log in folder.glob("*.log"))
    assert done.returncode == 0, (done.stdout + done.stderr + logs)[-5000:]
    (report,) = json.loads(path.read_text())["runs"]
    assert report["ok"]
    assert "rank 1" in report.get("topology", ()) or report.get("Check", report)["ranks"] == 2


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
@pytest.mark.parametrize("name", EVERY_COMMAND)
def test_under_mpirun(tmp_path, name):
    options = {"MPIRUN_OPTIONS": "--oversubscribe", **AS_ROOT}
    assert_runs_on_two_ranks(["launch/mpirun", "2"], name, tmp_path, **options)


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@pytest.fixture(scope="module")
def slurm():
    """A cluster of this one machine, with its own key, ports and files."""
    if os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        pytest.skip("starting Slurm needs root, and Debian's slurmctld, slurmd and munge")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "key").write_bytes(os.urandom(128))
        host, ports = socket.gethostname().partition(".")[0], free_ports(2)
        settings = f"""
            ClusterName=test
            SlurmctldHost={host}(127.0.0.1)
            SlurmctldPort={ports[0]}
            SlurmdPort={ports[1]}
            SlurmUser={getpass.getuser()}
            AuthInfo=socket={folder}/munge
            StateSaveLocation={folder}
            SlurmdSpoolDir={folder}
            SlurmctldPidFile={folder}/controller.pid
            SlurmdPidFile={folder}/node.pid
            ProctrackType=proctrack/linuxproc
            SlurmdParameters=config_overrides
            NodeName={host} NodeAddr=127.0.0.1 CPUs=2
            PartitionName=all Nodes=ALL Default=YES
        """
        (folder / "slurm.conf").write_text(settings)
        environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge", *files]
        log = stack.enter_context((folder / "log").open("w"))
        for daemon in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            process = subprocess.Popen(daemon, env=os.environ | environment, stderr=log)
            stack.callback(process.wait, 30)
            stack.callback(process.terminate)
            time.sleep(1)
        probe = subprocess.run(["timeout", "60", "srun", "true"], env=os.environ | environment)
        assert probe.returncode == 0, (folder / "log").read_text()[-3000:]
        yield environment


@pytest.mark.full
@pytest.mark.parametrize("name", COMMANDS)
def test_under_srun(slurm, tmp_path, name):
    # sbatch --wait looks only every half minute.
    start = ["sbatch", "--wait", f"--output={tmp_path}/job.log"] if name == "info" else ["salloc"]
    # This machine's own name need not resolve.
    place = {"MASTER_ADDR": "127.0.0.1"} if name != "check" or not resolves() else {}
    assert_runs_on_two_ranks(
        [*start, "--ntasks=2", "launch/slurm"], name, tmp_path, **slurm, **place
    )


def resolves():
    return subprocess.run(["getent", "hosts", socket.gethostname()]).returncode == 0


@pytest.mark.parametrize(
    ("node_list", "first"),
    [("gpu7", "gpu7"), ("a,b", "a"), ("gpu[07-09,12],big1", "gpu07"), ("r[1,3]n[5-6]x,z", "r1n5x")],
)
def test_the_first_of_slurms_nodes(node_list, first):
    assert first_host(node_list) == first


TORCHRUN = {"RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "1"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),  # A batch script.
        ({"SLURM_STEP_NUM_TASKS": "1"}, None),  # srun --pty bash
        ({"SLURM_STEP_NUM_TASKS": "2"}, "srun"),
        ({"SLURM_STEP_NUM_TASKS": "2", "OMPI_COMM_WORLD_SIZE": "16"}, "mpirun"),
        ({"SLURM_STEP_NUM_TASKS": "2", **TORCHRUN}, "torchrun"),
        ({"RANK": "1"}, "torchrun"),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert launcher() == expected


def test_without_a_launcher_there_is_one_rank():
    try:
        assert overlap.init("cpu", timeout=7) == overlap.init("cpu") == torch.device("cpu")
        assert overlap.gemm_all_reduce(torch.ones(2, 3), torch.ones(3, 1)).tolist() == [[3], [3]]
        assert overlap.comm.team.team_of(None).timeout == 7
    finally:
        dist.destroy_process_group()


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(ValueError, match="pass 'cuda' or 'cpu'"):
        overlap.init("cuda:1")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(overlap.LibraryError, match=r"mpi4py .* \[mpi\]"):
        overlap.init()
    assert not dist.is_initialized()
