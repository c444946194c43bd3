"""What an audit and a wrapped call cost, against the model's own step. Uses the GPU if there is one."""

import argparse
import copy
import gc
import os
import subprocess
import sys
import tracemalloc
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

import dpaudit
from scripts.benchmarks.common import bert, median_seconds, tokens

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REPLICAS = 4
SIZES = {"base": (4, 8), "10 x batch": (4, 80), "10 x depth": (40, 8)}


class Centred(nn.Module):
    """The fault to locate: a mean over the batch, in the middle of the encoder."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = self.layer(hidden)
        return hidden - hidden.mean(0)


def faulty_bert(layers: int) -> nn.Module:
    model = bert(layers)
    block = model.encoder.layer[layers // 2]
    block.intermediate = Centred(block.intermediate)
    return model


def forward(model: nn.Module, ids: torch.Tensor) -> Callable[[], object]:
    return torch.no_grad()(lambda: model(ids))


def step(model: nn.Module, ids: torch.Tensor) -> Callable[[], object]:
    def run() -> None:
        output = model(ids)
        (output.last_hidden_state.sum() + output.pooler_output.sum()).backward()
        model.zero_grad()

    return run


def audit(
    model: nn.Module, ids: torch.Tensor, grad: bool, ok: bool = True, replicas: int = REPLICAS
) -> Callable[[], None]:
    def run() -> None:
        with torch.set_grad_enabled(grad):
            assert dpaudit.audit(model, ids, replicas=replicas).ok == ok

    return run


def speed(sizes: list[str]) -> None:
    print("| Size | Forward | Audit, no gradients | In bare runs | Step | Audit, gradients | Locating a fault |")
    print("|" + " --- |" * 7)
    for name in sizes:
        layers, batch = SIZES[name]
        model, faulty, ids = bert(layers).to(DEVICE), faulty_bert(layers).to(DEVICE), tokens(batch).to(DEVICE)
        jobs = {
            "forward": forward(model, ids),
            "chunks": lambda model=model, ids=ids: [forward(model, chunk)() for chunk in ids.chunk(REPLICAS)],
            "audit": audit(model, ids, grad=False),
            "step": step(model, ids),
            "gradients": audit(model, ids, grad=True),
            "fault": audit(faulty, ids, grad=False, ok=False),
        }
        took = median_seconds(jobs, rounds=21 if name == "base" else 5)
        print(
            f"| {name} | {took['forward'] * 1e3:.1f} ms | {took['audit'] / took['forward']:.2f} forwards "
            f"| {took['audit'] / (took['forward'] + took['chunks']):.2f} "
            f"| {took['step'] * 1e3:.1f} ms | {took['gradients'] / took['step']:.2f} steps "
            f"| {took['fault'] / took['forward']:.1f} forwards |"
        )
    print()


def data_parallel(sizes: list[str]) -> None:
    """An audit with gradients, against a step of a DataParallel that has all its replicas on the one GPU."""
    for name in sizes if DEVICE == "cuda" else ():
        layers, batch = SIZES[name]
        model, ids = bert(layers).to(DEVICE), tokens(batch).to(DEVICE)
        jobs = {"audit": audit(model, ids, grad=True), "step": step(nn.DataParallel(model, [0] * REPLICAS), ids)}
        took = median_seconds(jobs, rounds=21 if name == "base" else 5)
        ratio = took["audit"] / took["step"]
        print(f"{name}: with gradients, {ratio:.2f} DataParallel steps of {took['step'] * 1e3:.0f} ms\n")


def mask_rcnn(norm_layer: type[nn.Module]) -> nn.Module:
    """torchvision's Mask R-CNN on a ResNet-18, with small heads, for 64 x 64 images of 3 classes."""
    from torchvision.models import detection

    torch.manual_seed(0)
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=norm_layer, trainable_layers=5
    )
    return detection.MaskRCNN(
        backbone,
        min_size=64,
        max_size=64,
        rpn_post_nms_top_n_train=20,
        box_batch_size_per_image=8,
        box_head=detection.faster_rcnn.TwoMLPHead(256 * 7 * 7, 64),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(64, 3),
        mask_head=detection.mask_rcnn.MaskRCNNHeads(256, [32], 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(32, 32, 3),
    )


def scenes(count: int) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
    """A list of images with one to three objects each, and the list of their targets. Scatter cuts both wrongly."""
    torch.manual_seed(1)
    images, targets = [torch.rand(3, 64, 64, device=DEVICE) for _ in range(count)], []
    for index in range(count):
        boxes = torch.tensor([[4.0, 4, 30 + index, 40], [20, 10 + index, 60, 50], [1, 2, 20, 22]])[: 1 + index % 3]
        labels, masks = torch.tensor([1, 2, 1])[: len(boxes)], (torch.rand(len(boxes), 64, 64) > 0.5).byte()
        targets.append({"boxes": boxes.to(DEVICE), "labels": labels.to(DEVICE), "masks": masks.to(DEVICE)})
    return images, targets


def detector() -> None:
    """The audit of a model that crashes under DataParallel, up to the fix that it tries out."""
    if not find_spec("torchvision"):
        print("the detector needs torchvision\n")
        return
    from torchvision.ops import FrozenBatchNorm2d

    for norm_layer in (FrozenBatchNorm2d, nn.BatchNorm2d):
        model, inputs = mask_rcnn(norm_layer).to(DEVICE), scenes(4)

        def train(model: nn.Module = model, inputs: tuple[object, ...] = inputs) -> None:
            sum(model(*inputs).values()).backward()
            model.zero_grad()

        def locate(model: nn.Module = model, inputs: tuple[object, ...] = inputs) -> None:
            assert "in_dims='items'" in dpaudit.audit(model, inputs, replicas=2).findings[0].help

        took = median_seconds({"step": train, "audit": locate}, rounds=3)
        ratio = took["audit"] / took["step"]
        print(f"Mask R-CNN with {norm_layer.__name__} takes {ratio:.1f} steps of {took['step'] * 1e3:.0f} ms")
    print()


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()

        def convolution(channels: int, size: int, stride: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(channels, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))

        stride = after // before
        self.main = nn.Sequential(convolution(before, 3, stride), nn.ReLU(), convolution(after, 3, 1))
        self.skip = convolution(before, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.main(x) + self.skip(x)).relu()


def audited_call() -> None:
    """The first training step of a ResNet-18 for CIFAR on virtual GPUs, which is what ``dpaudit run`` audits."""
    stem = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU()
    blocks = (Residual(*widths) for widths in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)))
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)).to(DEVICE)
    images = torch.randn(128, 3, 32, 32, device=DEVICE)

    def audited() -> None:
        with dpaudit.watch(gpus=REPLICAS, on_finding="record") as watcher:
            nn.DataParallel(copy.deepcopy(model).cuda())(images.cuda()).sum().backward()
        assert watcher.report.ok

    took = median_seconds({"step": lambda: model(images).sum().backward(), "audited": audited}, rounds=3)
    print(f"an audited call of ResNet-18 takes {took['audited'] / took['step']:.2f} steps of {took['step']:.2f} s\n")


class ManyOutputs(nn.Linear):
    def forward(self, inputs: list[torch.Tensor]) -> dict[int, torch.Tensor]:  # type: ignore[override]
        linear = super().forward
        return {at: linear(x) - linear(x).mean(0) for at, x in enumerate(inputs)}


def many_outputs() -> None:
    for count in (100, 1000):
        model, inputs = ManyOutputs(8, 8).to(DEVICE), list(torch.randn(count, 12, 8, device=DEVICE))
        jobs = {
            "step": lambda model=model, inputs=inputs: sum(y.sum() for y in model(inputs).values()).backward(),
            "audit": partial(dpaudit.audit, model, (inputs,), replicas=3),
        }
        took = median_seconds(jobs, rounds=5 if count == 100 else 1)
        print(f"locating a fault among {count} outputs takes {took['audit'] / took['step']:.0f} steps")
    print()


def peak_bytes(job: str, grad: bool, batch: int, replicas: int) -> int:
    """The model's own bytes plus the most that the job adds."""
    model, ids = (faulty_bert(4) if job == "fault" else bert()).to(DEVICE), tokens(batch).to(DEVICE)
    plain = (step if grad else forward)(model, ids)
    run = plain if job == "plain" else audit(model, ids, grad, job != "fault", replicas)
    run()
    gc.collect()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return weights + torch.cuda.max_memory_allocated() - before

    def kilobytes(field: str) -> int:
        return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0])

    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = kilobytes("VmRSS:")
    run()
    return weights + (kilobytes("VmHWM:") - before) * 1024


def memory() -> None:
    print("| Peak memory | Plain | Audit, 2 replicas | 4 | 8 | Locating a fault |\n|" + " --- |" * 6)
    for grad in (False, True):
        for batch in (8, 80):
            plain = peak_bytes("plain", grad, batch, 1)
            jobs = [("audit", 2), ("audit", 4), ("audit", 8), ("fault", 4)]
            ratios = " | ".join(f"{peak_bytes(job, grad, batch, count) / plain:.2f}" for job, count in jobs)
            print(f"| {'step' if grad else 'forward'}, batch {batch} | {plain / 2**20:.0f} MiB | {ratios} |")
    print()


def wrapping() -> None:
    ids = tokens().to(DEVICE)
    # Each call looks at every module's mode and settings, so the model is the real one, with a forward that is free.
    empty, wrapped = nn.Identity(), bert()
    wrapped.forward = empty.forward
    dpaudit.wrap(wrapped)
    calls = 2000
    jobs = {
        "plain": lambda: [empty.forward(ids) for _ in range(calls)],
        "wrapped": lambda: [wrapped(ids) for _ in range(calls)],
        "step": step(bert().to(DEVICE), ids),
    }
    took = median_seconds(jobs)
    each = (took["wrapped"] - took["plain"]) / calls
    print(f"wrap adds {each * 1e6:.1f} us to a known call, {each / took['step']:.3%} of a step")
    tracemalloc.start()
    held = []
    for count in range(100_000):
        wrapped(ids[:, : 1 + count % 64])
        if count in (9_999, 99_999):
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    print(f"from call 10,000 to call 100,000, of 64 lengths, it holds {held[1] - held[0]:+} bytes more")


def memory_in_new_process() -> None:
    sys.stdout.flush()
    # With this setting the allocator gives freed tensors back at once, so that resident memory follows them.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    subprocess.run([sys.executable, "-c", f"import {__spec__.name} as b; b.memory()"], env=environment, check=True)


def main() -> None:
    parts = {
        "speed": lambda: speed(args.sizes),
        "data_parallel": lambda: data_parallel(args.sizes),
        "detector": detector,
        "audited_call": audited_call,
        "many_outputs": many_outputs,
        "memory": memory_in_new_process,
        "wrapping": wrapping,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES), help="of the BERT")
    args = parser.parse_args()
    for name in args.parts:
        parts[name]()


if __name__ == "__main__":
    main()
