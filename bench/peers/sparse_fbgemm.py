"""A sparse step of the ratings model on FBGEMM's fused tables, on one thread and on several. Prints the best as JSON.

The backward pass applies the optimizer: SGD or row-wise Adagrad, as there is no Adam on a CPU. Batches are in memory.
"""

import argparse
import json
import os
import statistics
import time

# When asked, PyTorch puts large tensors on huge pages, as lockstep's trainer does. It reads this once.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, ComputeDevice, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen as FusedTables

FACTORS = 64
# The bias follows the factors, and a row must be a multiple of four floats.
WIDTH = FACTORS + 4
WARM_UP_STEPS = 10
OPTIMIZERS = {"sgd": EmbOptimType.EXACT_SGD, "adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD}


def train(tables: FusedTables, indices: torch.Tensor, offsets: torch.Tensor, targets: torch.Tensor) -> float:
    """Returns the loss. The gradient is written out, as in lockstep's trainer, which is faster than autograd's."""
    rows = tables(indices, offsets)
    with torch.no_grad():
        users, items = rows.view(-1, 2, WIDTH).unbind(1)
        errors = torch.linalg.vecdot(users[:, :FACTORS], items[:, :FACTORS])
        errors += users[:, FACTORS] + items[:, FACTORS] - targets
        slopes = errors[:, None] * (2 / len(targets))
        gradient = torch.empty(len(targets), 2, WIDTH)
        torch.mul(items, slopes, out=gradient[:, 0])
        torch.mul(users, slopes, out=gradient[:, 1])
        gradient[:, :, FACTORS] = slopes
    rows.backward(gradient.view_as(rows))
    return float(errors.dot(errors)) / len(targets)


def median_step_ms(tables: FusedTables, flags: argparse.Namespace) -> float:
    samples = flags.batch_size
    offsets = torch.arange(2 * samples + 1)
    seconds = []
    for _ in range(WARM_UP_STEPS + flags.steps):
        indices = torch.cat([torch.randint(flags.users, (samples,)), torch.randint(flags.items, (samples,))])
        targets = 5 * torch.rand(samples)
        start = time.perf_counter()
        loss = train(tables, indices, offsets, targets)
        seconds.append(time.perf_counter() - start)
    if not train(tables, indices, offsets, targets) < loss:
        raise RuntimeError("a step did not lower its batch's loss")
    return 1000 * statistics.median(seconds[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--batch-size", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--cores", type=int, default=2)
    flags = parser.parse_args()

    torch.manual_seed(0)
    for name, optimizer in OPTIMIZERS.items():
        tables = FusedTables(
            [(rows, WIDTH, EmbeddingLocation.HOST, ComputeDevice.CPU) for rows in (flags.users, flags.items)],
            optimizer=optimizer,
            learning_rate=0.05,
            stochastic_rounding=False,
            bounds_check_mode=BoundsCheckMode.NONE,
        )
        tables.init_embedding_weights_uniform(-0.01, 0.01)
        tried = []
        for threads in sorted({1, flags.cores}):
            torch.set_num_threads(threads)
            tried.append({"optimizer": name, "threads": threads, "step_ms": median_step_ms(tables, flags)})
        print(json.dumps(min(tried, key=lambda line: float(line["step_ms"])) | {"tried": tried}))


if __name__ == "__main__":
    main()
