"""Measures what CUDA's kernels allocate while they run: ``python measure.py FOLDER [SECONDS]``, on a GPU.

It writes convolutions.jsonl, recurrent.jsonl and kernels.jsonl, which ``tabulate.py`` turns into the tables of
``dpaudit/fit/cuda/`` and its tests. Without a GPU it runs a few cases on the CPU, and all sizes are 0.
"""

import json
import math
import multiprocessing
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from samples import DEVICE, kernel_samples
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

aten = torch.ops.aten
HAS_GPU = DEVICE == "cuda"
DTYPES = ("float32", "float32", "float16", "bfloat16")
CHANNELS = (16, 24, 32, 32, 48, 64, 64, 64, 96, 128, 128, 128, 192, 256, 256, 320, 384, 512, 512, 768, 1024, 2048)
SIDES = {
    1: (100, 128, 256, 500, 1024, 3000, 4096, 16000),
    2: (4, 7, 8, 14, 16, 28, 32, 56, 64, 112, 128, 224, 256, 512),
    3: (4, 6, 8, 12, 14, 16, 24, 28, 32, 48, 56, 64, 96, 112, 128),
}
BEGIN, END = 509, 507  # the sizes of the allocations that mark an operator in the allocator's history


def workspace(call: Callable[[], Any]) -> tuple[Any, int]:
    """Return a call's result, and the most bytes that it held beyond that result."""
    if not HAS_GPU:
        return call(), 0
    torch.cuda.reset_peak_memory_stats()
    result, stats = call(), torch.cuda.memory_stats()
    return result, stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]


def convolution(rng: random.Random) -> Iterator[dict[str, Any]]:
    """Measure a random layer of the sort that networks have, unless its size is unusual."""
    dims = rng.choice((1, 2, 2, 2, 2, 3, 3))
    form = rng.choice(["plain"] * 14 + ["transposed"] * 3 + ["depthwise"] * 2 + ["grouped"])
    inputs = rng.choice(CHANNELS)
    outputs = inputs if form == "depthwise" else int(inputs * rng.choice((1, 1, 1, 1, 2, 2, 0.5, 0.5, 4, 0.25)))
    kernel, stride = rng.choice([(3, 1)] * 8 + [(1, 1)] * 3 + [(3, 2)] * 2 + [(1, 2), (5, 1), (7, 1), (4, 2), (2, 2)])
    if form == "transposed":
        kernel, stride = rng.choice(((2, 2), (2, 2), (4, 2), (4, 2), (3, 2), (3, 1)))
    if form in ("plain", "transposed") and rng.random() < 0.08:
        outputs = rng.choice((1, 2, 3, 4, 14, 21))
    elif form == "plain" and rng.random() < 0.13:
        inputs = rng.choice((1, 3, 3, 4))
        kernel, stride = rng.choice(((3, 1), (3, 1), (3, 2), (7, 2), (5, 1), (4, 2), (4, 4), (16, 16)))
    groups = {"depthwise": inputs, "grouped": math.gcd(inputs, outputs, rng.choice((2, 4, 8, 32)))}.get(form, 1)
    batch, side, dtype = 2 ** rng.randrange(10), rng.choice(SIDES[dims]), rng.choice(DTYPES)
    positions = batch * (side * stride if form == "transposed" else side // stride) ** dims
    elements = max(batch * inputs * side**dims, outputs * positions)
    work = positions * inputs * outputs * kernel**dims / groups
    fewest, most = (2**19, 2**28) if HAS_GPU else (1, 2**14)
    if not fewest <= elements <= most or work > 2**11 * most or side < kernel:
        return
    is_last = dims > 1 and rng.random() < 0.17
    layout = (torch.channels_last, torch.channels_last_3d)[dims - 2] if is_last else torch.contiguous_format
    options: dict[str, Any] = {"device": DEVICE, "dtype": getattr(torch, dtype), "memory_format": layout}
    channels = (inputs, outputs // groups) if form == "transposed" else (outputs, inputs // groups)
    x = torch.empty(batch, inputs, *[side] * dims, **options)
    weight = torch.empty(*channels, *[kernel] * dims, **options)
    padding = 0 if kernel == stride else (kernel - 1) // 2
    settings = [stride] * dims, [padding] * dims, [1] * dims, form == "transposed", [0] * dims, groups
    y, forward = workspace(lambda: aten.convolution(x, weight, None, *settings))
    _, data = workspace(lambda: aten.convolution_backward(y, x, weight, None, *settings, [True, False, False]))
    _, weights = workspace(lambda: aten.convolution_backward(y, x, weight, None, *settings, [False, True, False]))
    yield {
        **{"dims": dims, "transposed": int(form == "transposed"), "dtype": dtype, "channels_last": int(is_last)},
        **{"batch": batch, "inputs": inputs, "outputs": outputs, "groups": groups, "side": side, "kernel": kernel},
        **{"stride": stride, "bytes": x.nbytes + weight.nbytes + y.nbytes},
        **{"forward": forward, "backward_data": data, "backward_weight": weights},
    }


class OperatorLog(TorchDispatchMode):
    """A dispatch mode that lists each operator's arguments and results, and marks it in the allocator's history."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[dict[str, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **(kwargs or {}))
        self.rows.append(row := {"operator": str(func), "args": tree_map(described, args)})
        torch.empty(BEGIN, dtype=torch.uint8, device=DEVICE)
        result = func(*args, **(kwargs or {}))
        torch.empty(END, dtype=torch.uint8, device=DEVICE)
        row["result"] = tree_map(described, result)
        return result


def described(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        layout = {"shape": value.shape, "contiguous": value.is_contiguous()}
        return {**layout, "dtype": str(value.dtype)[6:], "bytes": value.nbytes}
    return value if isinstance(value, int | float | None) else type(value).__name__


def operators_of(call: Callable[[], Any]) -> list[dict[str, Any]]:
    """Return the operators that a call runs, each with its ``events``: sizes allocated, and if negative freed."""
    if HAS_GPU:
        torch.cuda.memory._record_memory_history(context=None, max_entries=10**6, clear_history=True)
    with OperatorLog() as log:
        call()
    rows, events = iter(log.rows), []
    for event in torch.cuda.memory._snapshot()["device_traces"][0] if HAS_GPU else ():
        if event["action"] == "alloc" and event["size"] == BEGIN:
            events = next(rows)["events"] = []
        elif event["size"] == END:
            events = []
        elif event["size"] != BEGIN and event["action"] in ("alloc", "free_requested"):
            events.append(event["size"] if event["action"] == "alloc" else -event["size"])
    return log.rows


def recurrent(rng: random.Random) -> Iterator[dict[str, Any]]:
    """Measure a random RNN, LSTM or GRU in training and in evaluation."""
    sizes = (32, 64, 100, 128, 200, 256, 300, 512, 650, 768, 1024, 1500, 2048)
    case: dict[str, Any] = {
        **{"mode": rng.choice(("LSTM", "LSTM", "GRU", "GRU", "RNN")), "dtype": rng.choice(DTYPES)},
        **{"inputs": rng.choice(sizes), "hidden": rng.choice(sizes), "layers": rng.choice((1, 2, 2, 3, 4, 6))},
        **{"steps": rng.choice((16, 35, 64, 100, 128, 256, 400, 512)), "batch": rng.choice((4, 20, 32, 64, 128, 256))},
        **{"directions": rng.choice((1, 1, 2)), "dropout": rng.choice((0, 0, 0.2)), "batch_first": rng.random() < 0.5},
    }
    if math.prod(case[name] for name in ("steps", "batch", "hidden", "layers", "directions")) > 2 ** (
        14 + 12 * HAS_GPU
    ):
        return
    options: dict[str, Any] = {"device": DEVICE, "dtype": getattr(torch, case["dtype"])}
    settings = True, case["batch_first"], case["dropout"] * (case["layers"] > 1), case["directions"] == 2
    layer = getattr(nn, case["mode"])(
        case["inputs"],
        case["hidden"],
        case["layers"],
        **dict(zip(("bias", "batch_first", "dropout", "bidirectional"), settings, strict=True)),
        **options,
    )
    shape = (case["batch"], case["steps"]) if case["batch_first"] else (case["steps"], case["batch"])
    x = torch.zeros(*shape, case["inputs"], requires_grad=True, **options)

    def run() -> None:
        y = layer(x)[0]
        y.backward(torch.zeros(y.shape, **options))
        with torch.no_grad():
            layer.eval()(x)

    yield case | {"events": [row["events"] for row in operators_of(run) if "_cudnn_rnn" in row["operator"]]}


def kernels(part: int, parts: int) -> Iterator[dict[str, Any]]:
    """Measure the distinct operators of one part of the samples."""
    for name, call in list(kernel_samples())[part::parts]:
        try:
            rows = operators_of(call)
        except Exception as error:
            print(f"{name}: {error!r:.150}", flush=True)
            continue
        yield from ({"sample": name, **json.loads(row)} for row in dict.fromkeys(map(json.dumps, rows)))


def work(folder: Path, seconds: float, name: str, part: int, parts: int) -> None:
    """Append one process's measurements to a file until the time is over."""
    deadline, rng = time.monotonic() + seconds, random.Random(part)

    def endless() -> Iterator[dict[str, Any]]:
        while True:
            try:
                yield from (convolution if name == "convolutions" else recurrent)(rng)
            except RuntimeError as error:
                print(f"{name}: {error!r:.150}", flush=True)

    with open(folder / f"{name}.jsonl", "a", buffering=1) as file:
        for row in kernels(part, parts) if name == "kernels" else endless():
            file.write(json.dumps(row, separators=(",", ":")) + "\n")
            if HAS_GPU and torch.cuda.memory_reserved() > 2**32:
                torch.cuda.empty_cache()
            if time.monotonic() > deadline:
                print(f"{name} {part}: the time is over", flush=True)
                return


if __name__ == "__main__":
    folder, seconds = Path(sys.argv[1]), float(sys.argv[2]) if len(sys.argv) > 2 else 100
    shares = {"convolutions": 9, "recurrent": 2, "kernels": 4}
    shares = shares if HAS_GPU else dict.fromkeys(shares, 1)
    tasks = [(folder, seconds, name, part, parts) for name, parts in shares.items() for part in range(parts)]
    with multiprocessing.get_context("spawn").Pool(len(tasks)) as pool:
        pool.starmap(work, tasks, chunksize=1)
    if HAS_GPU:
        versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
        (folder / "recorded_on.txt").write_text(f"{torch.cuda.get_device_name()}, {versions}")
