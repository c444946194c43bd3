"""A training step under ``watch(gpus=N)`` against the same step on the plain CPU."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

import dpaudit
from scripts.benchmarks.common import bert, median_seconds, tokens


def training_step(batch: int) -> Callable[[], None]:
    """One step of a script that wraps its model only where it sees several GPUs."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, ids = bert().train().to(device), tokens(batch)
    if torch.cuda.device_count() > 1:
        model = torch.nn.DataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        model(ids.to(device)).pooler_output.square().mean().backward()
        optimizer.step()

    return step


def row(gpus: int, batch: int) -> str:
    """Each side has a thread, so that the two can take turns while only one of them sees virtual GPUs."""
    watcher = dpaudit.watch(gpus=gpus, on_finding="record")
    with ThreadPoolExecutor(1) as plain, ThreadPoolExecutor(1) as virtual:
        plain_step = plain.submit(training_step, batch).result()
        virtual.submit(watcher.__enter__).result()
        virtual_step = virtual.submit(training_step, batch).result()
        jobs = {
            "plain": lambda: plain.submit(plain_step).result(),
            "virtual": lambda: virtual.submit(virtual_step).result(),
        }
        start = time.perf_counter()
        jobs["virtual"]()
        first = time.perf_counter() - start
        seconds = median_seconds(jobs, rounds=21)
        virtual.submit(watcher.__exit__, None, None, None).result()
    unit = seconds["plain"]
    return f"| {gpus} | {batch} x 64 | {unit * 1000:.0f} ms | {seconds['virtual'] / unit:.2f}x | {first / unit:.1f}x |"


def main() -> None:
    print("| Virtual GPUs | Tokens | Plain step | Step on virtual GPUs | First step, which is audited |")
    print("| --- | --- | --- | --- | --- |")
    for gpus, batch in ((2, 8), (4, 8), (8, 8), (4, 32)):
        print(row(gpus, batch))


if __name__ == "__main__":
    main()
