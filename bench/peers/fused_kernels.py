"""PyTorch's fastest way to flatten gradients into a bucket and back: `fused_kernels --sizes | python fused_kernels.py`.

PyTorch only copies and converts here. The scaling and the overflow check that lockstep fuses in would cost it more.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable

import torch

Ways = dict[str, Callable[[], object]]


def seconds_of(way: Callable[[], object], on_gpu: bool) -> float:
    if not on_gpu:
        began = time.perf_counter()
        way()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call, unused-ignore]
    torch.cuda.synchronize()
    start.record()
    way()
    end.record()
    torch.cuda.synchronize()
    return float(start.elapsed_time(end)) / 1000


def fastest(ways: Ways, gradients: list[torch.Tensor], runs: int) -> tuple[float, str]:
    medians = []
    for name, way in ways.items():
        seconds = []
        for _ in range(runs + 1):
            for gradient in gradients:
                gradient.fill_(2)
            seconds.append(seconds_of(way, gradients[0].is_cuda))
        medians.append((statistics.median(seconds[1:]), name))
    return min(medians)


def copies(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> Ways:
    return {
        "_foreach_copy_": lambda: torch._foreach_copy_(targets, sources),
        "copy_ per tensor": lambda: [target.copy_(source) for target, source in zip(targets, sources, strict=True)],
    }


def measure(model: str, sizes: list[int], wire: str, device: str, runs: int) -> None:
    gradients = [torch.empty(size, device=device) for size in sizes]
    flat = torch.zeros(sum(sizes), device=device, dtype=torch.float32 if wire == "fp32" else torch.bfloat16)
    places = list(torch.split(flat, sizes))
    packs = copies(places, gradients) | {"cat": lambda: torch.cat(gradients, out=flat)}
    unpacks = copies(gradients, places)
    if wire == "fp32":
        unpacks["split_with_sizes_copy"] = lambda: torch.split_with_sizes_copy(flat, sizes, out=gradients)
    for operation, ways in ("pack", packs), ("unpack", unpacks):
        seconds, way = fastest(ways, gradients, runs)
        if not bool((flat == 2).all()):
            sys.exit(f"{model}: {operation} gave a wrong bucket")
        line = {"model": model, "operation": operation, "wire": wire, "median_us": round(seconds * 1e6, 1), "way": way}
        print(json.dumps(line, separators=(",", ":")), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--runs", type=int, default=31)
    flags = parser.parse_args()
    if flags.device == "cuda" and not torch.cuda.is_available():
        print("skipped: this PyTorch sees no GPU", file=sys.stderr)
        sys.exit(77)
    for line in sys.stdin:
        shapes = json.loads(line)
        for wire in "fp32", "bf16":
            measure(shapes["model"], shapes["sizes"], wire, flags.device, flags.runs)


if __name__ == "__main__":
    main()
