"""Checks on the range and shape of indices. Each takes an operation's arguments by name."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from dpaudit.ops.evidence import Entries, IndexShape, OutOfRange, Problem

Arguments = dict[str, Any]
Problems = Iterator[Problem]

MASKS = (torch.bool, torch.uint8)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def entries(argument: str, wrong: torch.Tensor) -> Entries:
    first = wrong.reshape(-1).byte().argmax()
    position = tuple(map(int, torch.unravel_index(first, wrong.shape))) if wrong.ndim else ()
    return Entries(argument, tuple(wrong.shape), position, int(wrong.sum()))


def sizes(tensor: torch.Tensor) -> tuple[int, ...]:
    """Indexing operations treat a 0-d tensor as a vector of one."""
    return tuple(tensor.shape) or (1,)


def _within(argument: str, index: torch.Tensor, lowest: int, size: int | None, **about: Any) -> Problems:
    if not index.numel() or index.dtype not in _INTEGERS:
        return
    end = math.inf if size is None else size
    least, most = torch.stack(torch.aminmax(index)).tolist()
    if lowest <= least and most < end:
        return
    index = index.long()
    wrong = index < lowest if size is None else (index < lowest) | (index >= size)
    if (ignored := about.get("ignore_index")) is not None:
        wrong &= index != ignored
    if wrong.any():
        found = entries(argument, wrong)
        yield OutOfRange(found, int(index[found.position]), lowest, size, **about)


def _along(index: torch.Tensor, indexed: torch.Tensor, axis: int, wraps: bool = False) -> Problems:
    size = sizes(indexed)[axis]
    return _within("index", index, -size if wraps else 0, size, counts="axis", indexed=tuple(indexed.shape), axis=axis)


def _axis(a: Arguments) -> int:
    """Raises IndexError if there is no such axis."""
    return range(len(sizes(a["self"])))[a["dim"]]


def embedding(a: Arguments) -> Problems:
    table = a["weight" if "weight" in a else "self"]
    if table.ndim == 2:
        yield from _within("input", a["indices"], 0, len(table), counts="rows", indexed=tuple(table.shape))


def bag_offsets(a: Arguments) -> Problems:
    return _within("offsets", a["offsets"], 0, a["indices"].numel() + 1, counts="offsets")


def gather_or_scatter(a: Arguments) -> Problems:
    if not a["index"].numel():
        return
    axis, index, indexed = _axis(a), sizes(a["index"]), sizes(a["self"])
    source = sizes(a["src"]) if "src" in a else ()
    if len(index) != len(indexed):
        fitting = tuple(1 if at == axis else size for at, size in enumerate(indexed))
        yield IndexShape("axes", tuple(a["index"].shape), indexed, fitting, source, axis)
        return
    fitting = tuple(size if at == axis else min(size, indexed[at]) for at, size in enumerate(index))
    if fitting != index:
        yield IndexShape("too-long", index, indexed, fitting, source, axis)
    if source and (len(source) != len(index) or any(have < need for have, need in zip(source, index, strict=True))):
        yield IndexShape("source", index, indexed, index, tuple(a["src"].shape), axis)
    yield from _along(a["index"], a["self"], axis)


def slices(a: Arguments, wraps: bool = False) -> Problems:
    """index_select, index_add and their like: a vector of positions along one axis."""
    axis, index, indexed = _axis(a), a["index"], tuple(a["self"].shape)
    if index.ndim > 1:
        yield IndexShape("vector", tuple(index.shape), indexed, (index.numel(),), axis=axis)
    fitting = (*indexed[:axis], index.numel(), *indexed[axis + 1 :])
    if "source" in a and indexed and a["source"].ndim and a["source"].shape != fitting:
        yield IndexShape("slices", tuple(index.shape), indexed, fitting, tuple(a["source"].shape), axis)
    yield from _along(index, a["self"], axis, wraps)


def elements(a: Arguments) -> Problems:
    size = a["self"].numel()
    return _within("index", a["index"], -size, size, counts="elements", indexed=tuple(a["self"].shape))


def unpooled(a: Arguments) -> Problems:
    shape = tuple(a["output_size"])
    return _within("indices", a["indices"], 0, math.prod(shape), counts="elements", indexed=shape)


def subscripts(a: Arguments) -> Problems:
    """``x[i, :, mask]``, read or assigned."""
    indexed, axis = tuple(a["self"].shape), 0
    for index in a["indices"]:
        if index is not None and index.dtype in MASKS:
            if index.shape != (fitting := indexed[axis : axis + index.ndim]):
                yield IndexShape("mask", tuple(index.shape), indexed, fitting, axis=axis)
            axis += index.ndim
            continue
        if index is not None:
            yield from _along(index, a["self"], axis, wraps=True)
        axis += 1
    common: tuple[int, ...] = ()
    for index in a["indices"]:
        if index is not None and index.dtype not in MASKS:
            shape = tuple(index.shape)
            if any(1 not in pair and pair[0] != pair[1] for pair in zip(shape[::-1], common[::-1], strict=False)):
                yield IndexShape("broadcast", shape, indexed, common)
            common = tuple(torch.broadcast_shapes(common, shape))


def masked_source(a: Arguments) -> Problems:
    needed = int(torch.broadcast_tensors(a["mask"], a["self"])[0].sum())
    if a["source"].numel() < needed:
        yield IndexShape("too-few", tuple(a["mask"].shape), tuple(a["self"].shape), (needed,), tuple(a["source"].shape))


def class_targets(a: Arguments, class_axis: int = 1, lowest: int = 0) -> Problems:
    scores = sizes(a["self"])
    classes = scores[class_axis if len(scores) > 1 else 0]
    ignored = a.get("ignore_index")
    return _within("target", a["target"], lowest, classes, counts="classes", indexed=scores, ignore_index=ignored)


def one_hot(a: Arguments) -> Problems:
    return _within("input", a["self"], 0, None if a["num_classes"] == -1 else a["num_classes"], counts="classes")
