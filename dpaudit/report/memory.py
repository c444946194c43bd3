"""The tables of a memory forecast, for both the terminal and the page."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dpaudit.report.records import GpuMemory
from dpaudit.report.wording import shape, size

HEADERS = ("GPU", "allocated", "reserved", "overhead", "needed", "band", "capacity", "verdict")
PART_HEADERS = ("at the peak", "size", "share")
TENSOR_HEADERS = ("largest tensors", "shape", "size", "made at")

_LEAST_SHOWN = 0.001  # of what is needed


def alike(gpus: Sequence[GpuMemory]) -> list[tuple[str, GpuMemory]]:
    """Return one entry for each run of GPUs with the same figures, with a name such as ``ranks 1-7``."""
    runs: list[list[GpuMemory]] = []
    for gpu in gpus:
        if runs and _figures(runs[-1][0]) == _figures(gpu):
            runs[-1].append(gpu)
        else:
            runs.append([gpu])
    return [(name(run, gpus), next((gpu for gpu in run if gpu.timeline), run[0])) for run in runs]


def _figures(gpu: GpuMemory) -> object:
    return [size(figure) for figure in (gpu.allocated, gpu.reserved, gpu.needed)], gpu.verdict


def name(run: Sequence[GpuMemory], gpus: Sequence[GpuMemory]) -> str:
    """Return the name of some neighbours among a job's GPUs: by rank if each rank has one GPU, and else by device."""
    first, last, ranks = run[0], run[-1], {gpu.rank for gpu in gpus}
    if len(ranks) == 1:
        return f"GPU {first.device}" if first is last else f"GPUs {first.device}-{last.device}"
    if len(ranks) == len(gpus):
        return f"rank {first.rank}" if first is last else f"ranks {first.rank}-{last.rank}"
    return " to ".join(dict.fromkeys(f"rank {gpu.rank}'s GPU {gpu.device}" for gpu in (first, last)))


def rows(gpus: Sequence[GpuMemory]) -> Iterator[list[str]]:
    """Yield the cells under ``HEADERS``."""
    for label, gpu in alike(gpus):
        sizes = map(size, (gpu.allocated, gpu.reserved, gpu.overhead, gpu.needed))
        capacity = "-" if gpu.capacity is None else size(gpu.capacity)
        yield [label, *sizes, f"{size(gpu.least)} to {size(gpu.most)}", capacity, gpu.verdict or "-"]


def fullest(gpus: Sequence[GpuMemory]) -> tuple[str, GpuMemory]:
    """Return the name and the entry of the GPU that needs the most."""
    return max(alike(gpus), key=lambda entry: entry[1].needed)


def peak_title(label: str, gpu: GpuMemory) -> str:
    """Return the heading of a GPU's breakdown."""
    where = f", at {gpu.location}" if gpu.location else ""
    return f"The peak of {label} is in {gpu.phase}{where}"


def part_rows(gpu: GpuMemory) -> Iterator[list[str]]:
    """Yield the cells under ``PART_HEADERS``."""
    for part in gpu.parts:
        if part.size >= _LEAST_SHOWN * gpu.needed:
            yield [part.name, size(part.size), f"{part.size / max(gpu.needed, 1):.0%}"]


def tensor_rows(gpu: GpuMemory) -> Iterator[list[str]]:
    """Yield the cells under ``TENSOR_HEADERS``."""
    for group in gpu.tensors:
        times = f"{group.count} x " if group.count > 1 else ""
        where = str(replace(group.location, function="")) if group.location else ""
        yield [group.module or group.part, f"{times}{shape(group.shape)} {group.dtype}", size(group.size), where]


def savings(gpu: GpuMemory) -> list[str]:
    """Return a line for each change that would lower the peak."""
    return [f"{saving.change}: saves up to about {size(saving.size)}" for saving in gpu.savings]
