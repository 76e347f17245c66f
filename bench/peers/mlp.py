"""The mlp example in PyTorch, at its fastest settings. It prints a JSON line for each epoch.

DDP:          torchrun --standalone --nproc-per-node 2 bench/peers/mlp.py
One process:  python bench/peers/mlp.py --threads 2
"""

import argparse
import gzip
import itertools
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def read_split(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    def read(name: str, header: int) -> torch.Tensor:
        contents = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(contents), dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 784) / 255, read("labels-idx1", 8).long()


def make_model(hidden: tuple[int, ...] = (512, 256)) -> nn.Module:
    model = nn.Sequential()
    for layer, (inputs, outputs) in enumerate(itertools.pairwise((784, *hidden, 10)), 1):
        model.add_module(f"fc{layer}", nn.Linear(inputs, outputs))
        if layer <= len(hidden):
            model.add_module(f"relu{layer}", nn.ReLU(inplace=True))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--threads", type=int, default=1, help="in each process")
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    images, labels = read_split(args.data, "train")
    test_images, test_labels = read_split(args.data, "t10k")
    model = trained = make_model()
    if ranks > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo")
        trained = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    if rank == 0 and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        print("training again", flush=True)

    for epoch in range(1, args.epochs + 1):
        if ranks > 1:
            dist.barrier()
        start = time.perf_counter()
        for batch in torch.randperm(len(labels)).split(args.batch_size):
            mine = batch[len(batch) * rank // ranks : len(batch) * (rank + 1) // ranks]
            optimizer.zero_grad()
            nn.functional.cross_entropy(trained(images.index_select(0, mine)), labels[mine]).backward()
            optimizer.step()
        seconds = time.perf_counter() - start
        if rank == 0:
            with torch.no_grad():
                accuracy = (model(test_images).argmax(1) == test_labels).double().mean().item()
            line = {"epoch": epoch, "world_size": ranks, "threads": args.threads, "seconds": seconds}
            print(json.dumps(line | {"accuracy": accuracy}), flush=True)

    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
