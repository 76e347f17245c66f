"""Writes the weights, inputs and gradients of one step of Python's DDP, for adapter.cpp. Run by torchrun."""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


class Model(torch.nn.Module):
    """The model of adapter.cpp."""

    def __init__(self) -> None:
        super().__init__()
        self.words = torch.nn.Embedding(11, 4)
        self.places = torch.nn.Embedding(50, 4, sparse=True)
        self.norm = torch.nn.BatchNorm1d(4)
        self.frozen = torch.nn.Linear(4, 4).requires_grad_(False)
        self.rare = torch.nn.Linear(4, 4)
        self.unused = torch.nn.Linear(4, 4)
        self.head = self.words.weight

    def forward(self, tokens: torch.Tensor, use_rare: bool) -> torch.Tensor:
        x = self.frozen(self.norm(self.words(tokens) + self.places(tokens * 3))).tanh()
        return torch.nn.functional.cross_entropy((self.rare(x) if use_rare else x) @ self.head.T, tokens.flip(0))


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = Model()
    replica = DistributedDataParallel(model, find_unused_parameters=True)
    record = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    record["tokens"] = torch.randint(11, (2, 2, 6), generator=torch.Generator().manual_seed(7))
    first, second = record["tokens"][dist.get_rank()]
    with replica.no_sync():
        replica(first, False).backward()
    replica(second, dist.get_rank() == 0).backward()
    if dist.get_rank() == 0:
        record |= {f"grad {name}": p.grad.to_dense() for name, p in model.named_parameters() if p.grad is not None}
        record |= {f"after {name}": buffer for name, buffer in model.named_buffers()}
        torch.save(record, sys.argv[1])
    dist.barrier()
    os._exit(0)  # gloo's threads now and then abort the interpreter as it shuts down


if __name__ == "__main__":
    main()
