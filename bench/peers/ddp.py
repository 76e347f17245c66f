"""What the peers on Python's DDP share. They are started by torchrun, and print a JSON line as our trainers do."""

import json
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn


def time_steps(
    model: nn.Module,
    loss_of: Callable[[nn.Module, torch.Tensor], torch.Tensor],
    batches: list[torch.Tensor],
    rate: float,
) -> None:
    """Trains on each rank's share of these global batches of indices, with DDP and Adam at their fastest settings."""
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    replica = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, forward_sync_buffers=False)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, fused=True)
    dist.barrier()
    start = time.perf_counter()
    for batch in batches:
        optimizer.zero_grad()
        loss_of(replica, batch[len(batch) * rank // ranks : len(batch) * (rank + 1) // ranks]).backward()
        optimizer.step()
    seconds = time.perf_counter() - start
    if rank == 0:
        print(json.dumps({"steps": len(batches), "world_size": ranks, "seconds": seconds}), flush=True)
    # The replica keeps gloo's threads alive, and they abort the process if they still run as Python ends.
    del replica
    dist.barrier()
    dist.destroy_process_group()
