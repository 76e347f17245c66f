"""PyTorch DDP's time for one gradient synchronisation, in the form that bench/gradient_sync prints. Run by torchrun.

The gradients already lie in DDP's buckets and the backward pass computes nothing, so only DDP's own work is timed.
"""

import json
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second step
TIMED_STEPS = 7


def bert_base() -> list[int]:
    hidden, inner = 768, 3072
    norm = [hidden, hidden]
    square = [hidden * hidden, hidden]
    layer = 4 * square + norm + [inner * hidden, inner, hidden * inner, hidden] + norm
    return [30522 * hidden, 512 * hidden, 2 * hidden] + norm + 12 * layer + square


def resnet_50() -> list[int]:
    def convolution(inputs: int, outputs: int, side: int) -> list[int]:
        return [outputs * inputs * side * side, outputs, outputs]

    sizes = convolution(3, 64, 7)
    channels = 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            sizes += convolution(channels, width, 1) + convolution(width, width, 3) + convolution(width, 4 * width, 1)
            if block == 0:
                sizes += convolution(channels, 4 * width, 1)
            channels = 4 * width
    return sizes + [1000 * channels, 1000]


class TouchOnly(torch.autograd.Function):
    """Reaches a parameter in the backward pass, which fires DDP's hook, and leaves its gradient as it is."""

    @staticmethod
    def forward(_context: Any, loss: torch.Tensor, _parameter: torch.Tensor) -> torch.Tensor:
        return loss.clone()

    @staticmethod
    def backward(_context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class Model(torch.nn.Module):
    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(size) for size in sizes)
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight)

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        for weight in self.weights:
            loss = TouchOnly.apply(loss, weight)
        return loss


def median_seconds(sizes: list[int]) -> float:
    model = Model(sizes)
    replica = DistributedDataParallel(model, gradient_as_bucket_view=True)
    seconds = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        loss = replica(torch.zeros(()))
        for weight in model.weights:
            weight.grad.fill_(dist.get_rank() + 1)
        dist.barrier()
        start = time.perf_counter()
        loss.backward()
        seconds.append(time.perf_counter() - start)

    mean = (dist.get_world_size() + 1) / 2
    if any(abs(extreme - mean) > 1e-5 for weight in model.weights for extreme in weight.grad.aminmax()):
        sys.exit("DDP did not average the gradients")
    slowest = torch.tensor(seconds[WARM_UP_STEPS:], dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(statistics.median(slowest.tolist()))


def main() -> None:
    dist.init_process_group("gloo")
    for name, sizes in ("bert-base", bert_base()), ("resnet-50", resnet_50()):
        milliseconds = 1e3 * median_seconds(sizes)
        if dist.get_rank() == 0:
            print(json.dumps({"model": name, "tensors": len(sizes), "floats": sum(sizes), "median_ms": milliseconds}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
