"""The ratings recipe in fastai, on a MovieLens ratings.csv. Prints one JSON line for each epoch."""

import argparse
import json
import time
from typing import Any

import fastai.callback.schedule  # noqa: F401  (it gives the learner its fit_one_cycle)
import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.collab import CollabDataLoaders, collab_learner


class TrainingClock(Callback):
    """Times each epoch's training without its validation, as lockstep's trainer does."""

    order = 100

    def before_train(self) -> None:
        self.started = time.perf_counter()

    def after_train(self) -> None:
        self.seconds = time.perf_counter() - self.started

    def after_epoch(self) -> None:
        line: dict[str, Any] = {"peer": "fastai", "epoch": self.epoch + 1, "threads": torch.get_num_threads()}
        print(json.dumps(line | {"seconds": self.seconds, "valid_loss": self.recorder.values[-1][1]}), flush=True)


def ends_of(text: str) -> tuple[float, float]:
    low, high = text.split(",")
    return float(low), float(high)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--y-range", type=ends_of, metavar="LOW,HIGH")
    parser.add_argument("--weight-decay", type=float, default=0.01)
    flags = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(flags.threads)
    batches = CollabDataLoaders.from_df(pd.read_csv(flags.ratings), bs=64, seed=0, device="cpu", num_workers=0)
    learner = collab_learner(batches, n_factors=64, y_range=flags.y_range, cbs=TrainingClock())
    with learner.no_bar(), learner.no_logging():
        learner.fit_one_cycle(flags.epochs, 5e-3, wd=flags.weight_decay)


if __name__ == "__main__":
    main()
