"""torch.distributed's collectives on single tensors, which torch 2.14 renames."""

import torch.distributed as dist

all_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
