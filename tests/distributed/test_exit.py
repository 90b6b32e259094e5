"""A program may end without closing anything."""

import torch
import torch.distributed as dist

import overlap
from overlap.workers import World, local_device
from tests.distributed.ranks import torchrun
from tests.distributed.scenario import Rank


def test_exit_without_close_is_clean():
    done = torchrun(2, "-m", __name__)
    assert done.returncode == 0, done.stdout[-3000:]
    assert done.stdout.count("finished") == 2
    assert "Traceback" not in done.stdout, done.stdout[-3000:]


if __name__ == "__main__":
    device = local_device(None)
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    me = Rank(World(dist.get_rank(), dist.get_world_size(), device))
    overlap.configure(timeout=30)
    for backend in me.backends():
        me.check("ag", backend=backend)
    dist.destroy_process_group()
    print("finished")
