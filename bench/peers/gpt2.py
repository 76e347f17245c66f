"""The gpt2 example in transformers: torchrun --standalone --nproc-per-node 2 bench/peers/gpt2.py --init F --data T"""

import argparse

import torch
from ddp import time_steps
from safetensors.torch import load_file
from torch import nn
from transformers import GPT2LMHeadModel


def open_model(folder: str, **changes: str) -> nn.Module:
    """In training mode, without dropout."""
    return GPT2LMHeadModel.from_pretrained(folder, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **changes).train()


def read_blocks(path: str, context: int) -> torch.Tensor:
    return load_file(path)["tokens"].long().flatten().unfold(0, context + 1, context)


def mean_loss(model: nn.Module, text: torch.Tensor) -> torch.Tensor:
    logits = model(text[:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--init", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-steps", type=int, default=10)
    args = parser.parse_args()

    torch.manual_seed(0)
    blocks = read_blocks(args.data, args.context)
    batches = list(torch.randperm(len(blocks) - len(blocks) // 10).split(args.batch_size))[: args.max_steps]
    # The same function as GPT-2's own, in one kernel instead of eight.
    model = open_model(args.init, activation_function="gelu_pytorch_tanh")
    time_steps(model, lambda replica, own: mean_loss(replica, blocks[own]), batches, 5e-5)


if __name__ == "__main__":
    main()
