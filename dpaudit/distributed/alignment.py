"""Lines up the evidence of different ranks, so that a rule can compare like with like. Does not import torch."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from dpaudit.distributed.evidence import Job, Model, Rank, Sketch

T = TypeVar("T")


def aligned(job: Job, items: Callable[[Rank], Iterable[T]], key: Callable[[T], Hashable]) -> list[dict[int, T]]:
    """Match the ranks' items by key. Return one ``{rank: item}`` for each key, with the ranks in order."""
    sets: dict[Hashable, dict[int, T]] = {}
    for rank in sorted(job):
        for item in items(job[rank]):
            sets.setdefault(key(item), {})[rank] = item
    return list(sets.values())


def replicas(job: Job, *, holders: bool = False) -> list[dict[int, Model]]:
    """Return ``{rank: model}`` for each model, over the ranks that divide its batches between them.

    With ``holders``, over all ranks that hold a part of it, which under tensor parallelism are more.
    """
    return aligned(
        job, lambda rank: rank.models, lambda model: (model.name, (holders and model.holders) or model.ranks)
    )


def differ(sketches: Iterable[Sketch], tolerance: float) -> float:
    """Return the share of their norm by which the sketched tensors differ, or 0 if that is within the tolerance."""
    projections, norms = zip(*sketches, strict=True)
    gap = max(max(projections) - min(projections), max(norms) - min(norms))
    return gap / max(norms) if gap > tolerance * max(norms) else 0.0


def first(by_rank: Mapping[int, T]) -> T:
    """Return the first rank's value, to stand for what all ranks have in common."""
    return next(iter(by_rank.values()))


def grouped(values: Mapping[int, T]) -> dict[T, list[int]]:
    """Invert ``{rank: value}``: return the ranks that have each value."""
    groups: dict[T, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(value, []).append(rank)
    return groups
