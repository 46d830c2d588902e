"""Standardizes the columns of a matrix whose rows are spread over the ranks.

torchrun --standalone --nproc-per-node 2 examples/distributed/standardize.py
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist

import cubec

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
gpus = torch.cuda.device_count()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")

# Only the first rank reads the file. A pickled kernel carries its source.
sent = [None, None]
if rank == 0:
    kernels = cubec.load(Path(__file__).with_name("moments.cube"))
    sent = [cubec.autotune(kernels.add_moments, {"rows": [8, 64]}), kernels.standardize]
dist.broadcast_object_list(sent)
add_moments, standardize = sent

whole = torch.randn(1001, 24, generator=torch.Generator().manual_seed(0)) * 3 + 1
shard = whole.tensor_split(ranks)[rank].to(device, copy=True)

# Each launch goes to the device of its tensors.
totals = shard.new_zeros(2, shard.shape[1])
add_moments(shard, totals)
dist.all_reduce(totals)
standardize(shard, totals, len(whole))

expected = (whole - whole.mean(0)) / whole.std(0, correction=0)
torch.testing.assert_close(shard.cpu(), expected.tensor_split(ranks)[rank])
print(f"rank {rank}: {len(shard)} rows on {device} match PyTorch\n", end="")
dist.destroy_process_group()
