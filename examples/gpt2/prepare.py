"""Makes the two inputs of the gpt2 example: a model's folder, and a text as its tokens."""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file
from transformers import AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="documents in UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="downloaded unless the folder has a model")
    parser.add_argument("--folder", type=Path, default="distilgpt2")
    parser.add_argument("--tokens", type=Path, default="tokens.safetensors")
    args = parser.parse_args()

    documents = []
    for path in args.texts:
        try:
            documents.append(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeDecodeError) as failure:
            parser.error(f"cannot read {path} as text in UTF-8: {failure}")
        if "\0" in documents[-1]:
            parser.error(f"{path} has zero bytes, as UTF-16 does; save it as UTF-8")
    if not (args.folder / "config.json").exists():
        wanted = ["*.json", "merges.txt", "model*.safetensors"]
        snapshot_download(args.model, local_dir=args.folder, allow_patterns=wanted, ignore_patterns="*/*")
    tokenizer = AutoTokenizer.from_pretrained(args.folder)
    tokens = [
        token for ids in tokenizer(documents, verbose=False).input_ids for token in [*ids, tokenizer.eos_token_id]
    ]
    save_file({"tokens": np.array(tokens, dtype=np.int32)}, args.tokens)
    print(f"{len(tokens)} tokens in {args.tokens}, for the model in {args.folder}")


if __name__ == "__main__":
    main()
