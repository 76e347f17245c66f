"""Times PyTorch's RPC as bench/remote_call times ours: a call from rank 0 that returns its tensor argument.

A function of Python's and one of TorchScript's are both timed, and the faster counts. Start it with torchrun.
"""

import json
import os
import statistics
import sys
import time
from typing import Any

import torch
from torch.distributed import rpc

CALLS = {4: 2000, 1 << 20: 512}


def echo(values: torch.Tensor) -> torch.Tensor:
    return values


@torch.jit.script
def scripted_echo(values: torch.Tensor) -> torch.Tensor:
    return values


def median_seconds(callee: int, function: Any, size: int, calls: int) -> float:
    seconds = []
    values = torch.empty(size // 4)
    for call in range(calls + calls // 10):
        values.fill_(call)
        start = time.perf_counter()
        answer = rpc.rpc_sync(callee, function, args=(values,))
        seconds.append(time.perf_counter() - start)
        if not torch.equal(answer, values):
            sys.exit("a call did not return its argument")
    return statistics.median(seconds[calls // 10 :])


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=ranks)
    for size, calls in CALLS.items() if rank == 0 else ():
        python, script = (1e6 * median_seconds(ranks - 1, each, size, calls) for each in (echo, scripted_echo))
        line = {"bytes": size, "median_us": min(python, script), "python_us": python, "script_us": script}
        print(json.dumps(line), flush=True)
    rpc.shutdown()


if __name__ == "__main__":
    main()
