"""What check_ops adds to a training step, and what compare_devices costs."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import dpaudit
from dpaudit.core.session import Session
from dpaudit.ops.op_checks import checking_ops
from scripts.benchmarks.common import bert, median_seconds, tokens

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def convolutional(width: int = 32) -> nn.Module:
    layers = [nn.Sequential(nn.Conv2d(size, width, 3), nn.BatchNorm2d(width), nn.ReLU()) for size in (3, width, width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def training_step(model: nn.Module, batch: torch.Tensor) -> Callable[[], None]:
    model, batch = copy.deepcopy(model).to(DEVICE).train(), batch.to(DEVICE)
    optimizer, labels = torch.optim.AdamW(model.parameters()), torch.arange(len(batch), device=DEVICE) % 10

    def step() -> None:
        output = model(batch)
        F.cross_entropy(getattr(output, "pooler_output", output), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def checked(step: Callable[[], None]) -> None:
    with checking_ops(Session()):
        step()


def main() -> None:
    models = {
        "BERT, 4 layers, 8 x 64 tokens": (bert(), tokens()),
        "3 convolutions, 32 x 3 x 32 x 32": (convolutional(), torch.randn(32, 3, 32, 32)),
        "2 small linear layers, 32 x 64": (nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 10)), torch.randn(32, 64)),
    }
    print(f"| Model on {DEVICE} | AdamW training step | with check_ops | compare_devices |\n| --- | --- | --- | --- |")
    for name, (model, batch) in models.items():
        step = training_step(model, batch)
        seconds = median_seconds({"plain": step, "checked": partial(checked, step)}, rounds=15)
        compared = "needs a GPU"
        if DEVICE == "cuda":
            compare = partial(dpaudit.compare_devices, model.to(DEVICE), batch.to(DEVICE))
            compared = f"{median_seconds({'compare': compare}, rounds=1)['compare']:.2f} s"
        print(
            f"| {name} | {seconds['plain'] * 1000:.1f} ms | {seconds['checked'] / seconds['plain']:.2f}x | {compared} |"
        )


if __name__ == "__main__":
    main()
