"""A sparse step of the ratings model in PyTorch, on one thread, on several, and under DDP. Prints the best as JSON.

The model is one sparse embedding with the bias as its last column, as in lockstep's trainer, and batches are in memory.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import spawn

FACTORS = 64
WARM_UP_STEPS = 5


class DotBias(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        start = torch.empty(rows, FACTORS + 1).uniform_(-0.01, 0.01)
        self.table = nn.Embedding(rows, FACTORS + 1, sparse=True, _weight=start)

    def forward(self, pairs: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = self.table(pairs)
        users, items = rows.unbind(1)
        return (users[:, :FACTORS] * items[:, :FACTORS]).sum(1) + users[:, FACTORS] + items[:, FACTORS]


def median_step_ms(model: nn.Module, flags: argparse.Namespace, samples: int) -> float:
    optimizer = torch.optim.SparseAdam(list(model.parameters()), lr=5e-3, betas=(0.9, 0.99), eps=1e-5)
    seconds = []
    for _ in range(WARM_UP_STEPS + flags.steps):
        users = torch.randint(flags.users, (samples,))
        items = torch.randint(flags.items, (samples,))
        pairs = torch.stack([users, flags.users + items], 1)
        targets = 5 * torch.rand(samples)
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.mse_loss(model(pairs), targets))
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds[WARM_UP_STEPS:])


def record(folder: Path, ranks: int, threads: int, step_ms: float) -> None:
    line = {"peer": "pytorch", "world_size": ranks, "threads": threads, "step_ms": step_ms}
    (folder / f"{ranks}-{threads}.json").write_text(json.dumps(line))


def distributed_rank(rank: int, flags: argparse.Namespace, folder: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=flags.cores)
    model = nn.parallel.DistributedDataParallel(DotBias(flags.users + flags.items))
    step_ms = median_step_ms(model, flags, flags.batch_size // flags.cores)
    if rank == 0:
        record(folder, flags.cores, 1, step_ms)
    dist.destroy_process_group()


def single_process(_rank: int, flags: argparse.Namespace, folder: Path) -> None:
    torch.manual_seed(0)
    model = DotBias(flags.users + flags.items)
    for threads in sorted({1, flags.cores}):
        torch.set_num_threads(threads)
        record(folder, 1, threads, median_step_ms(model, flags, flags.batch_size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--batch-size", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--cores", type=int, default=2)
    flags = parser.parse_args()

    # When asked, PyTorch puts large tensors on huge pages, as lockstep's trainer does. The ranks read this at start.
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        spawn(single_process, (flags, folder))
        spawn(distributed_rank, (flags, folder), nprocs=flags.cores)
        lines = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    print(json.dumps(min(lines, key=lambda line: line["step_ms"]) | {"tried": lines}))


if __name__ == "__main__":
    main()
