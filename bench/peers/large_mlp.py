"""The mlp example with --hidden under FSDP2 or a 1F1B pipeline, at their fastest settings, with a line for each epoch.

torchrun --standalone --nproc-per-node 2 bench/peers/large_mlp.py --shard-weights
torchrun --standalone --nproc-per-node 2 bench/peers/large_mlp.py --pipeline-stages 2
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from mlp import FASHION_MNIST, read_split
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

# Leaves the gradients of a global batch of images and labels.
Differentiate = Callable[[torch.Tensor, torch.Tensor], None]


def make_layers(widths: list[int], begin: int, end: int) -> nn.Sequential:
    layers = nn.Sequential()
    for layer in range(begin, end):
        layers.append(nn.Linear(widths[layer], widths[layer + 1]))
        if layer + 2 < len(widths):
            layers.append(nn.ReLU())
    return layers


def sharded(widths: list[int]) -> tuple[nn.Module, Differentiate]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = make_layers(widths, 0, len(widths) - 1)
    mesh = init_device_mesh("cpu", (ranks,))
    for layer in model:
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)

    def differentiate(images: torch.Tensor, labels: torch.Tensor) -> None:
        mine = slice(len(labels) * rank // ranks, len(labels) * (rank + 1) // ranks)
        nn.functional.cross_entropy(model(images[mine]), labels[mine]).backward()

    return model, differentiate


def balance(widths: list[int], stages: int) -> tuple[int, ...]:
    """Where each stage begins, and the last ends, by the rule of the example."""
    work = [a * b * (3 if layer else 2) for layer, (a, b) in enumerate(itertools.pairwise(widths))]
    ways = ((0, *cuts, len(work)) for cuts in itertools.combinations(range(1, len(work)), stages - 1))
    return min(ways, key=lambda way: max(sum(work[begin:end]) for begin, end in itertools.pairwise(way)))


def pipelined(widths: list[int], micro_batches: int) -> tuple[nn.Module, Differentiate]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = make_layers(widths, *balance(widths, ranks)[rank : rank + 2])
    stage = PipelineStage(model, rank, ranks, torch.device("cpu"))
    schedule = Schedule1F1B(stage, micro_batches, loss_fn=nn.functional.cross_entropy)

    def differentiate(images: torch.Tensor, labels: torch.Tensor) -> None:
        inputs = [images] if stage.is_first else []
        schedule.step(*inputs, target=labels if stage.is_last else None, return_outputs=False)

    return model, differentiate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST)
    parser.add_argument("--hidden", default=",".join(["2048"] * 8))
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--micro-batches", type=int, default=8)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--shard-weights", action="store_true")
    mode.add_argument("--pipeline-stages", type=int, help="as many as there are ranks")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    if args.pipeline_stages not in (None, dist.get_world_size()):
        parser.error("--pipeline-stages must be the number of ranks")
    images, labels = read_split(args.data, "train")
    widths = [784, *map(int, args.hidden.split(",")), 10]
    model, differentiate = sharded(widths) if args.shard_weights else pipelined(widths, args.micro_batches)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)

    steps = len(labels) // args.batch_size  # PyTorch's pipeline cannot take a short batch
    for epoch in range(1, args.epochs + 1):
        dist.barrier()
        start = time.perf_counter()
        for batch in torch.randperm(len(labels)).split(args.batch_size)[:steps]:
            optimizer.zero_grad()
            differentiate(images.index_select(0, batch), labels[batch])
            optimizer.step()
        if dist.get_rank() == 0:
            print(
                json.dumps({"epoch": epoch, "steps": epoch * steps, "seconds": time.perf_counter() - start}), flush=True
            )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
