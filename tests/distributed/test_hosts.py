"""Two hosts of two ranks each: network namespaces on the CPU, and NCCL_HOSTID on a GPU."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.distributed.ranks import ROOT, torchrun
from tests.distributed.scenario import scenarios_in

SCENARIOS = list(scenarios_in("hosts"))
ADDRESSES = ("10.77.0.1", "10.77.0.2")


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@contextmanager
def two_hosts():
    names = [f"overlap-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


def on_two_hosts(folder, *arguments):
    """Each has a torchrun agent, a name and process numbers of its own."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("making network namespaces needs root and iproute2")
    names = folder / "hosts"
    names.write_text("".join(f"{at} host{index}\n" for index, at in enumerate(ADDRESSES)))
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    agent += [f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
    environment = {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    log, agents = folder / "log", []
    with two_hosts() as namespaces, log.open("w") as output:
        for index, namespace in enumerate(namespaces):
            apart = ["unshare", "--uts", "--pid", "--kill-child", "--mount-proc"]
            named = f'mount --bind {shlex.quote(str(names))} /etc/hosts; hostname host{index}; "$@"'
            command = ["timeout", "-sKILL", "600", "ip", "netns", "exec", namespace, *apart]
            command += ["sh", "-ec", named, "sh", *agent, f"--node-rank={index}", *arguments]
            streams = {"stdout": output, "stderr": output}
            agents.append(
                subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **streams)
            )
        codes = [agent.wait() for agent in agents]
    assert codes == [0, 0], log.read_text()[-5000:]


def assert_all_passed(path):
    assert json.loads(path.read_text()) == {name: [None] * 4 for name in SCENARIOS}


@pytest.mark.full
def test_scenarios_across_network_namespaces(tmp_path):
    path = tmp_path / "outcomes.json"
    on_two_hosts(tmp_path, "-m", "tests.distributed.scenario", path, *SCENARIOS)
    assert_all_passed(path)


@pytest.mark.full
def test_the_check_passes_across_network_namespaces(tmp_path):
    path = tmp_path / "report.json"
    on_two_hosts(tmp_path, "-m", "--", "overlap", "check", "-kauto", "-kfault-", f"--json={path}")
    cases = json.loads(path.read_text())["runs"][0]["cases"]
    assert {case["status"] for case in cases if "-auto" in case["name"]} == {"passed"}
    assert all("host0, host1" in case["detail"] for case in cases if "-ring" in case["name"])


@pytest.mark.gpu
def test_scenarios_across_nccl_hosts(tmp_path):
    path = tmp_path / "outcomes.json"
    worker = 'NCCL_HOSTID=host$((RANK / 2)) exec "$@"'
    scenario = [sys.executable, "-m", "tests.distributed.scenario", path, *SCENARIOS]
    done = torchrun(4, "--no-python", "bash", "-c", worker, "bash", *scenario)
    assert done.returncode == 0, done.stdout[-5000:]
    assert_all_passed(path)


@pytest.mark.gpu
def test_the_check_passes_with_each_rank_on_an_nccl_host_of_its_own():
    worker = 'NCCL_HOSTID=host$RANK exec "$@"'
    check = [sys.executable, "-m", "overlap", "check", "-k", "[ar][gsr]-auto", "-kalternate"]
    done = torchrun(2, "--no-python", "bash", "-c", worker, "bash", *check)
    assert done.returncode == 0, done.stdout[-5000:]
    assert " 0 failed, 0 skipped" in done.stdout
