"""Compares mlp and parameter-server with one PyTorch process. Run it through tests/mlp/against-pytorch."""

import json
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench" / "peers"))
from mlp import FASHION_MNIST, make_model, read_split  # noqa: E402

Tensors = dict[str, torch.Tensor]
TRAIN_SAMPLES = 1100
ROUNDING = 2e-7  # of a layer's outputs in fp32


@dataclass(frozen=True)
class Case:
    ranks: int
    batch: int
    steps: int
    optimizer: str = "sgd"
    clip: float = 0
    precision: str = "fp32"
    flags: tuple[str, ...] = ()
    tolerance: float = 1e-4  # of the distance that the weights moved
    hidden: tuple[int, ...] = (512, 256)
    program: str = "mlp"

    @property
    def rate(self) -> float:
        return 0.05 if self.optimizer == "sgd" else 1e-3


def divided(ranks: int, flags: str) -> list[Case]:
    """A mode that divides the model, with layers that no number of ranks divides."""
    case = Case(ranks, 37, 5, flags=tuple(flags.split()), hidden=(31, 17, 23, 19, 13))
    accumulating = replace(case, flags=(*case.flags, "--accumulate", "3"), clip=0.1)
    return [case, replace(accumulating, batch=2), replace(accumulating, optimizer="adam", tolerance=1e-3)]


def served(ranks: int) -> list[Case]:
    """parameter-server. The third batch of 512 is short, and the batch of 2 leaves trainers without samples."""
    case = Case(ranks, 512, 5, program="parameter-server")
    accumulating = replace(case, batch=37, flags=("--accumulate", "3"), clip=0.1, hidden=(31, 17, 23))
    return [case, replace(case, batch=2), accumulating, replace(accumulating, optimizer="adam", tolerance=1e-3)]


CASES = [
    *(Case(ranks, batch, 5) for ranks in (1, 2, 3, 5) for batch in (512, 37, 2)),
    Case(3, 37, 5, flags=("--accumulate", "4", "--threads")),
    Case(3, 37, 5, flags=("--reproducible",)),
    Case(3, 37, 5, clip=0.1, flags=("--shard-optimizer",)),
    Case(2, 64, 5, optimizer="adam", tolerance=1e-3),
    Case(3, 64, 5, optimizer="adam", clip=0.1, flags=("--shard-optimizer", "--accumulate", "2"), tolerance=1e-3),
    Case(2, 64, 1, precision="bf16", tolerance=1e-2),
    Case(2, 64, 1, precision="fp16", tolerance=2e-3),
    *(case for ranks in (3, 5, 6) for case in divided(ranks, "--shard-weights")),
    *divided(6, "--shard-weights --shard-group 3"),
    *(case for ranks in (3, 5, 6) for case in divided(ranks, f"--pipeline-stages {ranks}")),
    *divided(6, "--pipeline-stages 2 --micro-batches 5"),
    *divided(6, "--pipeline-stages 3 --shard-optimizer"),
    *(
        Case(3, 64, 1, precision=precision, flags=flags, tolerance=tolerance)
        for precision, tolerance in (("bf16", 1e-2), ("fp16", 2e-3))
        for flags in (("--shard-weights",), ("--pipeline-stages", "3"))
    ),
    *(case for ranks in (2, 4, 5) for case in served(ranks)),
]


@dataclass
class Ties:
    """A hook that counts the ReLU inputs within rounding of zero, and moves one of them to the other side."""

    flipped: int | None = None
    count: int = 0

    def __call__(self, _: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        values = inputs[0].detach().view(-1)
        for index in (values.abs() < ROUNDING).nonzero():
            if self.count == self.flipped:
                values[index] *= -1
            self.count += 1


def write_split(folder: Path, split: str, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = (whole[:count] for whole in read_split(FASHION_MNIST, split))
    for name, array in (("images-idx3", (images * 255).round().view(-1, 28, 28)), ("labels-idx1", labels)):
        header = bytes([0, 0, 8, array.dim()]) + b"".join(extent.to_bytes(4, "big") for extent in array.shape)
        (folder / f"{split}-{name}-ubyte").write_bytes(header + bytes(array.to(torch.uint8).flatten().tolist()))
    return images, labels


def train(case: Case, start: Tensors, images: torch.Tensor, labels: torch.Tensor, ties: Ties) -> nn.Module:
    model = make_model(case.hidden)
    model.load_state_dict(start)
    # PyTorch's own fp32 products round more than the tolerance allows on some processors.
    if case.precision == "fp32":
        model, images = model.double(), images.double()
        for layer in model.modules():
            if isinstance(layer, nn.ReLU):
                layer.register_forward_pre_hook(ties)
    optimizer = (torch.optim.SGD if case.optimizer == "sgd" else torch.optim.Adam)(model.parameters(), lr=case.rate)
    scaler = torch.amp.GradScaler("cpu", enabled=case.precision == "fp16")
    half = torch.float16 if case.precision == "fp16" else torch.bfloat16
    batches = torch.arange(len(labels)).split(case.batch)
    for step in range(case.steps):
        batch = batches[step % len(batches)]
        optimizer.zero_grad()
        with torch.autocast("cpu", half, enabled=case.precision != "fp32"):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if case.clip:
            nn.utils.clip_grad_norm_(model.parameters(), case.clip)
        scaler.step(optimizer)
        scaler.update()
    return model


def references(case: Case, start: Tensors, images: torch.Tensor, labels: torch.Tensor) -> Iterator[nn.Module]:
    """Each right result. The order of a sum decides a tie's sign, and with it whether a gradient passes the ReLU."""
    ties = Ties()
    yield train(case, start, images, labels, ties)
    for tie in range(ties.count):
        yield train(case, start, images, labels, Ties(flipped=tie))


def run_example(examples: Path, case: Case, folder: Path, *more: str) -> dict[str, float]:
    flags = f"--device cpu --json --no-shuffle --nproc-per-node {case.ranks} --batch-size {case.batch}"
    flags += f" --max-steps {case.steps} --optimizer {case.optimizer} --lr {case.rate}"
    flags += f" --precision {case.precision}" if case.precision != "fp32" else ""
    flags += f" --clip-norm {case.clip}" if case.clip else ""
    flags += f" --hidden {','.join(map(str, case.hidden))}"
    files = ["--data", str(folder), "--init", str(folder / "start"), "--save", str(folder / "end")]
    command = [str(examples / case.program), *flags.split(), *files, *case.flags, *more]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{case}: {done.stderr}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def distance(a: Tensors, b: Tensors) -> float:
    return float(torch.cat([(a[name] - b[name]).flatten() for name in b]).norm())


def checkpoint_is_as_documented(folder: Path, weights: Tensors) -> bool:
    manifest = json.loads((folder / "checkpoint.json").read_text())
    content = manifest["content"]
    save = folder / f"save-{content['save']}"
    parts = {key: part for name in content["files"] for key, part in load_file(save / name).items()}
    moments = sum(part.numel() for key, part in parts.items() if key.startswith("adam.mean."))
    return (
        zlib.crc32(json.dumps(content, separators=(",", ":"), sort_keys=True).encode()) == manifest["crc32"]
        and all(zlib.crc32((save / name).read_bytes()) == file["crc32"] for name, file in content["files"].items())
        and all(torch.equal(parts[name], tensor) for name, tensor in weights.items())
        and moments == sum(tensor.numel() for tensor in weights.values())
    )


def main(examples: Path, folder: Path) -> int:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    images, labels = write_split(folder, "train", TRAIN_SAMPLES)
    test_images, test_labels = write_split(folder, "t10k", 203)
    starts = {hidden: make_model(hidden).state_dict() for hidden in dict.fromkeys(case.hidden for case in CASES)}

    verdicts = []
    for case in CASES:
        start = starts[case.hidden]
        save_file(start, folder / "start")
        line = run_example(examples, case, folder)
        end = load_file(folder / "end")
        model = min(references(case, start, images, labels), key=lambda right: distance(end, right.state_dict()))
        error = distance(end, model.state_dict()) / distance(start, model.state_dict())
        with torch.no_grad():
            scores = model(test_images.to(next(model.parameters()).dtype))
            loss_error = abs(line["valid_loss"] - nn.functional.cross_entropy(scores, test_labels).item())
        verdicts.append(error < case.tolerance and loss_error < case.tolerance)
        print("ok    " if verdicts[-1] else "FAILED", f"weights {error:.1e}, loss {loss_error:.1e}: {case}")

    case = Case(3, 64, 2, "adam")
    save_file(starts[case.hidden], folder / "start")
    run_example(examples, case, folder, "--shard-optimizer", "--checkpoint", str(folder / "state"))
    verdicts.append(checkpoint_is_as_documented(folder / "state", load_file(folder / "end")))
    print("ok    " if verdicts[-1] else "FAILED", "Python reads and verifies a sharded checkpoint")
    print(f"{sum(verdicts)} passed, {len(verdicts) - sum(verdicts)} failed")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1]), Path(scratch)))
