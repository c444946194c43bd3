"""A training step on virtual GPUs, audit included, against the same step on the plain CPU."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

import dpaudit
from scripts.benchmarks.common import bert, median_seconds, tokens


def training_step(context: Any, batch: int) -> Callable[[], None]:
    """One step of a script that wraps its model only where it sees several GPUs."""
    with context:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model, ids = bert().train().to(device), tokens(batch)
        if torch.cuda.device_count() > 1:
            model = torch.nn.DataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        with context:
            optimizer.zero_grad()
            model(ids.to(device)).pooler_output.square().mean().backward()
            optimizer.step()

    return step


def main() -> None:
    print("| Batch of 64-token rows | Plain step | 2 virtual GPUs | 4 virtual GPUs |\n| --- | --- | --- | --- |")
    watch = functools.partial(dpaudit.watch, on_finding="record")
    for batch in (8, 32):
        contexts = {"plain": nullcontext(), "2": watch(gpus=2), "4": watch(gpus=4)}
        seconds = median_seconds({name: training_step(context, batch) for name, context in contexts.items()}, rounds=7)
        plain = seconds["plain"]
        print(f"| {batch} | {plain * 1000:.0f} ms | {seconds['2'] / plain:.2f}x | {seconds['4'] / plain:.2f}x |")


if __name__ == "__main__":
    main()
