"""Compares the vision and gpt2 examples with one PyTorch process. Run it through tests/libtorch/run.

Arguments: the folder of the programs, and optionally a real GPT-2's folder and tokens in place of a small random one.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, logging

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS.parent / "bench" / "peers"), str(TESTS / "mlp")]
from gpt2 import mean_loss, open_model, read_blocks  # noqa: E402
from oracle import distance, write_split  # noqa: E402
from vision import MODELS  # noqa: E402

Tensors = dict[str, torch.Tensor]
verdicts: list[bool] = []


def judge(is_right: bool, text: str) -> None:
    verdicts.append(is_right)
    print("ok    " if is_right else "FAILED", text, flush=True)


def start(program: Path, flags: str) -> subprocess.CompletedProcess[str]:
    command = [str(program), "--device", "cpu", "--json", "--no-shuffle", *flags.split()]
    return subprocess.run(command, capture_output=True, text=True)


def run(program: Path, flags: str) -> dict[str, float]:
    done = start(program, flags)
    if done.returncode != 0 or "warning" in done.stderr:
        sys.exit(f"{program.name} {flags}: {done.stderr}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_of: Callable[[torch.Tensor], torch.Tensor],
    batches: tuple[torch.Tensor, ...],
    parts: int = 1,
    clip: float = 0,
) -> None:
    for batch in batches:
        optimizer.zero_grad()
        for part in range(parts):
            if len(own := batch[len(batch) * part // parts : len(batch) * (part + 1) // parts]):
                (loss_of(own) * len(own) / len(batch)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def error_of(found: Tensors, wanted: Tensors, before: Tensors, names: Callable[[str], bool] = bool) -> float:
    """As a part of the distance moved."""
    wanted = {name: tensor for name, tensor in wanted.items() if names(name)}
    return distance(found, wanted) / distance(before, wanted)


def compare_vision(
    program: Path, folder: Path, name: str, turns: list[str], parts: int, clip: float
) -> tuple[bool, str]:
    """Trains from new weights, in one run for each of `turns`."""
    # The batches have 37, 37 and 2 samples: shares are uneven, and in the end one is empty.
    images, labels = write_split(folder, "train", 76)
    test_images, test_labels = write_split(folder, "t10k", 53)
    model = MODELS[name]()
    save_file(model.state_dict(), folder / "start")
    flags = f"--model {name} --data {folder} --init {folder}/start --save {folder}/end --checkpoint {folder}/state"
    flags += f" --batch-size 37 --epochs 1 --optimizer sgd --lr 0.01 --accumulate {parts}"
    flags += f" --clip-norm {clip}" if clip else ""
    shutil.rmtree(folder / "state", ignore_errors=True)
    line = [run(program, f"{flags} {turn}") for turn in turns][-1]

    def loss_of(own: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(images[own].view(-1, 1, 28, 28).double()), labels[own])

    train(model.double(), torch.optim.SGD(model.parameters(), 0.01), loss_of, torch.arange(76).split(37), parts, clip)
    before, end, wanted = load_file(folder / "start"), load_file(folder / "end"), model.state_dict()
    weights = error_of(end, wanted, before, lambda key: key.endswith(("weight", "bias")))
    statistics = error_of(end, wanted, before, lambda key: "running" in key)
    scores = model.eval()(test_images.view(-1, 1, 28, 28).double())
    loss = abs(line["valid_loss"] - nn.functional.cross_entropy(scores, test_labels).item())
    counts = all(torch.equal(end[key], wanted[key]) for key in wanted if "num_batches" in key)
    is_whole = end.keys() == wanted.keys() and counts and line["valid_samples"] == 53
    figures = f"weights {weights:.1e}, running statistics {statistics:.1e}, loss {loss:.1e}"
    return is_whole and weights < 1e-3 and max(statistics, loss) < 1e-5, figures


def check_vision(program: Path, folder: Path, name: str) -> None:
    resumed = ["--nproc-per-node 3 --shard-optimizer --max-steps 1", "--nproc-per-node 2 --threads"]
    cases = [([f"--nproc-per-node {ranks}"], 1, 0.0) for ranks in (1, 2, 3)]
    for case in [*cases, (resumed, 2, 0.5)]:
        # From one start in four, rounding decides a ReLU's side and the paths part, as they do for PyTorch's own fp32.
        # A fault spoils every start.
        for _ in range(8):
            is_right, figures = compare_vision(program, folder, name, *case)
            if is_right:
                break
            print("again ", f"{name} {case}: {figures}")
        judge(is_right, f"{name} {case}: {figures}")


def check_gpt2(
    program: Path, folder: Path, source: Path, tokens: Path, context: int, turns: list[str], clip: float = 0
) -> None:
    """Takes four steps, in one run for each of `turns`. Several runs resume each other, with Adam's state."""
    flags = f"--init {source} --data {tokens} --save {folder}/tuned --context {context} --batch-size 4 --lr 0.01"
    flags += f" --clip-norm {clip}" if clip else ""
    resumes = len(turns) > 1
    flags += f" --checkpoint {folder}/turns" if resumes else " --optimizer sgd"
    line = [run(program, f"{flags} --max-steps {4 * (i + 1) // len(turns)} {t}") for i, t in enumerate(turns)][-1]
    blocks = read_blocks(str(tokens), context)
    trained = len(blocks) - len(blocks) // 10
    model = open_model(str(source))
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    batches = torch.arange(trained).split(4)[:4]
    optimizer = (torch.optim.Adam if resumes else torch.optim.SGD)(model.parameters(), 0.01)
    train(model, optimizer, lambda own: mean_loss(model, blocks[own]), batches, clip=clip)
    tuned, notes = GPT2LMHeadModel.from_pretrained(folder / "tuned", output_loading_info=True)
    with torch.no_grad():
        # The keys' bias has no gradient but rounding, which Adam turns into whole steps.
        found, wanted = dict(tuned.named_parameters()), dict(model.named_parameters())
        error = error_of(found, wanted, before, lambda name: not (resumes and name.endswith("c_attn.bias")))
        losses = [mean_loss(model, block[None]).item() for block in blocks[trained:]]
    loss = abs(line["valid_loss"] - sum(losses) / len(losses))
    judge(
        error < 1e-3 and loss < 1e-4 and line["valid_samples"] == len(losses) and not any(notes.values()),
        f"gpt2 from {source.name} {turns}: weights {error:.1e}, loss {loss:.1e}",
    )


def check_small_gpt2s(program: Path, folder: Path) -> None:
    tokens = folder / "tokens"
    sizes = {"vocab_size": 101, "n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 3, "initializer_range": 0.2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(**sizes)).save_pretrained(folder / "usual")
    odd = {"tie_word_embeddings": False, "n_inner": 40, "scale_attn_by_inverse_layer_idx": True}
    GPT2LMHeadModel(GPT2Config(**sizes, **odd, activation_function="gelu")).save_pretrained(folder / "untied")
    GPT2LMHeadModel(GPT2Config(**sizes)).transformer.save_pretrained(folder / "unprefixed", max_shard_size="20KB")
    # Of 14 blocks 13 train, so the last batch has one.
    save_file({"tokens": torch.randint(101, (1, 14 * 9 + 5), dtype=torch.int16)}, tokens)
    for source, more in [("usual", ""), ("untied", "--shard-optimizer"), ("unprefixed", "--accumulate 2")]:
        check_gpt2(program, folder, folder / source, tokens, 9, [f"--nproc-per-node 3 {more}"])
    # A batch has four blocks, so some of five or six ranks have none.
    sharded = "--shard-weights --nproc-per-node"
    for source, turns in [
        ("untied", [f"{sharded} 3 --accumulate 3"]),
        ("unprefixed", [f"{sharded} 5 --threads"]),
        ("usual", [f"{sharded} 6 --threads --accumulate 2"]),
        ("usual", ["--nproc-per-node 2", f"{sharded} 3", "--nproc-per-node 2 --shard-optimizer", f"{sharded} 2"]),
    ]:
        check_gpt2(program, folder, folder / source, tokens, 9, turns, clip=0.5)
    one_step = f"--init {folder}/usual --data {tokens} --context 9 --max-steps 1 --optimizer sgd --lr 0.1 {sharded} 2"
    exact, *rounded = (
        run(program, f"{one_step} --precision {each}")["valid_loss"] for each in ("fp32", "bf16", "fp16")
    )
    judge(all(0 < abs(loss - exact) < 0.05 for loss in rounded), f"gpt2 sharded in 16 bits: {rounded} for {exact}")

    shutil.copytree(folder / "usual", folder / "shallow")
    GPT2Config(**sizes | {"n_layer": 1}).save_pretrained(folder / "shallow")
    save_file({"tokens": torch.tensor([5, 101] * 20)}, folder / "foreign")
    save_file({"tokens": load_file(tokens)["tokens"].flip(1)}, folder / "reversed")
    # The second run reads what the first wrote over a model in several files.
    resumed = f"--init {folder}/unprefixed --checkpoint {folder}/resumed --context 9"
    run(program, f"{resumed} --data {tokens} --max-steps 1 --save {folder}/unprefixed")
    run(program, f"{resumed} --data {tokens} --max-steps 2 --precision fp16")
    for flags, cause in [
        (f"{resumed} --data {folder}/reversed", "other data"),
        (f"{resumed} --data {tokens} --optimizer sgd", "--optimizer adam"),
        (f"{resumed} --data {tokens} --shard-weights --wire int8", "fp32 or bf16"),
        (f"--init {folder}/shallow --data {tokens}", "more layers"),
        (f"--init {folder}/usual --data {folder}/foreign", "token 1 is 101"),
        (f"--init {folder}/usual --data {__file__}", "one integer tensor"),
        (f"--init {folder}/usual --data {tokens} --context 17", "only 16 positions"),
    ]:
        done = start(program, f"{flags} --nproc-per-node 1")
        judge(done.returncode != 0 and cause in done.stderr, f"gpt2 refuses: {done.stderr.splitlines()[-1]}")


def main(programs: Path, folder: Path, real: list[str]) -> int:
    torch.manual_seed(0)
    logging.disable_progress_bar()
    if real:
        for mode in ("", "--shard-weights"):
            check_gpt2(programs / "gpt2", folder, Path(real[0]), Path(real[1]), 64, [f"--nproc-per-node 3 {mode}"])
    else:
        for name in MODELS:
            check_vision(programs / "vision", folder, name)
        check_small_gpt2s(programs / "gpt2", folder)
    print(f"{sum(verdicts)} passed, {len(verdicts) - sum(verdicts)} failed")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1]), Path(scratch), sys.argv[2:]))
