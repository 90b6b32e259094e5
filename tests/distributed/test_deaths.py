"""Ranks that are killed or interrupted. They start without torchrun, which would end the others."""

import faulthandler
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import overlap
from overlap.check.stage import LINKED, OPERATIONS, Stage
from overlap.launchers import local_device
from overlap.workers import World, captured
from tests.distributed.ranks import ON_GPU, ROOT, WITH_FUSED, run

MODULE = "tests.distributed.test_deaths"
NOBODY = 65534


def start(ranks, role, *before, **options):
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    environment = {**os.environ, **place, "WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    return [
        subprocess.Popen(
            [sys.executable, "-m", *before, MODULE, role],
            cwd=ROOT,
            env={**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            **options,
        )
        for rank in range(ranks)
    ]


def join(kind=None):
    faulthandler.dump_traceback_later(60 if ON_GPU else 300, exit=True)
    device = local_device(kind, int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    return Stage(World(dist.get_rank(), dist.get_world_size(), device), dist.group.WORLD)


def lose_a_rank():
    """Rank 2 dies, whose place in each group is 1. Then rank 0 exits, and takes the store along."""
    me, members = join(), [0, 2, 3]
    modes = ("eager", "graph") if me.on_gpu else ("eager",)
    backends, calls = me.available(LINKED), []
    assert len(backends) == len(LINKED)
    for turn, (backend, mode) in enumerate(itertools.product(backends, modes)):
        group = me.new_group(members)
        if me.rank in members:
            trial = me.trial(OPERATIONS[turn % 3], (64, 16, 32), group)
            me.finish(call := trial.caller(backend), group)
            calls.append((trial, call, captured(call) if mode == "graph" else None))
            overlap.configure(group, timeout=0.2 if me.on_gpu else 2)
    on_gloo, survivors, unused = (me.new_group(ranks) for ranks in (members, [0, 1, 3], [1, 3]))
    me.barrier()
    if me.rank == 2:
        time.sleep(0.1)  # For the others to leave the barrier.
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1)
    for trial, call, replay in calls:
        outputs = []
        blame = r"in \w*gemm\w*, rank [03] waited .* from rank 2; rank 2 has exited"
        with pytest.raises(overlap.PeerError, match=blame):
            outputs.append(replay[0].replay() or replay[1] if replay else call())
            overlap.synchronize(trial.group)
        assert len(outputs) == me.on_gpu
        assert all(output.isnan().all() for output in outputs)
        overlap.close(trial.group)
    if me.rank in members:
        with pytest.raises(RuntimeError, match=r"Connection (closed|reset)|Timed out"):
            overlap.gemm_all_reduce(*torch.ones(2, 4, 4), group=on_gloo, backend="torch")
        dist.destroy_process_group(on_gloo)
    me = Stage(me.world, survivors)
    me.check("ar")
    dist.barrier(survivors)
    if me.rank:
        time.sleep(3)
        with pytest.raises(overlap.PeerError, match="gemm_reduce_scatter, the store was lost"):
            me.check("rs", group=unused)
    os._exit(0)


def launch_and_lose_a_rank():
    print("exits", [worker.wait() for worker in start(4, "lose_a_rank", *WITH_FUSED)])


@pytest.mark.full
def test_survivors_name_a_dead_rank_and_go_on():
    done = run(4, "-m", MODULE, "launch_and_lose_a_rank")
    assert f"exits [0, 0, {-signal.SIGKILL}, 0]" in done.stdout, done.stdout[-5000:]


def wait_for_a_signal():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    me = join("cpu")
    me.check("ag")
    print("ready", flush=True)
    if me.rank == 1:
        sys.stdin.readline()
        with pytest.raises(overlap.PeerError, match="rank 0 raised an error in the middle of"):
            me.check("ag")
        print("told", flush=True)
        signal.pause()
    me.check("ag")


@pytest.fixture
def waiting():
    """Two ranks with a workspace, of which rank 0 waits in a call."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = start(2, "wait_for_a_signal", **pipes)
    try:
        assert all("ready\n" in worker.stdout for worker in workers)
        time.sleep(0.3)
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def workspace_files(pid):
    try:
        links = [*Path(f"/proc/{pid}/fd").iterdir()]
        return [link for link in links if link.readlink().name.startswith("memfd:overlap")]
    except OSError:  # It has ended, or is another user's.
        return []


def test_nothing_remains_after_ctrl_c_and_a_crash(request):
    named = set(os.listdir("/dev/shm"))
    interrupted, crashed = request.getfixturevalue("waiting")
    files = {file.stat().st_ino for file in workspace_files(crashed.pid)}
    assert files
    assert all(file.stat().st_nlink == 0 for file in workspace_files(crashed.pid))
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.wait(20) == -signal.SIGINT
    print(file=crashed.stdin, flush=True)
    assert "told\n" in crashed.stdout
    crashed.kill()
    crashed.wait()
    assert set(os.listdir("/dev/shm")) <= named
    assert not files & {
        file.stat().st_ino for pid in psutil.pids() for file in workspace_files(pid)
    }


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_no_other_user_can_open_the_workspace(waiting):
    files = workspace_files(waiting[0].pid)
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    for user, succeeds in ((0, True), (NOBODY, False)):
        done = subprocess.run(["head", "-c1", files[0]], user=user, capture_output=True)
        assert (done.returncode == 0) == succeeds, done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
