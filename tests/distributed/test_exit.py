"""A program may end without closing anything, or destroy its process group and start another."""

import os

import torch
import torch.distributed as dist

import overlap
from overlap.check.stage import Stage
from overlap.launchers import local_device
from overlap.workers import World
from tests.distributed.ranks import torchrun


def test_exit_without_close_is_clean():
    done = torchrun(2, "-m", __name__)
    assert done.returncode == 0, done.stdout[-3000:]
    assert done.stdout.count("finished") == 4
    assert "Traceback" not in done.stdout, done.stdout[-3000:]


def use_a_new_group(device, store):
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", store=store, **place)
    me = Stage(World(dist.get_rank(), dist.get_world_size(), device), dist.group.WORLD)
    overlap.configure(timeout=30)
    for backend in me.available():
        me.check("ag", backend=backend)
    print("finished")


if __name__ == "__main__":
    device = local_device(None, int(os.environ["LOCAL_RANK"]))
    store, _, _ = next(dist.rendezvous("env://"))
    use_a_new_group(device, dist.PrefixStore("first", store))
    dist.destroy_process_group()
    use_a_new_group(device, dist.PrefixStore("second", store))
