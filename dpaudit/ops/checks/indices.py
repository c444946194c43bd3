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
    """Return the first position and the number of the elements that the mask ``wrong`` selects."""
    first = wrong.reshape(-1).byte().argmax()
    position = tuple(map(int, torch.unravel_index(first, wrong.shape))) if wrong.ndim else ()
    return Entries(argument, tuple(wrong.shape), position, int(wrong.sum()))


def sizes(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the shape as indexing operations see it: a 0-d tensor is a vector of one."""
    return tuple(tensor.shape) or (1,)


def _check_range(argument: str, index: torch.Tensor, lowest: int, size: int | None, **details: Any) -> Problems:
    """Yield a problem if an index is below ``lowest``, or not below ``size``."""
    if not index.numel() or index.dtype not in _INTEGERS:
        return
    end = math.inf if size is None else size
    smallest, largest = torch.stack(torch.aminmax(index)).tolist()
    if lowest <= smallest and largest < end:
        return
    index = index.long()
    wrong = index < lowest if size is None else (index < lowest) | (index >= size)
    if (ignored := details.get("ignore_index")) is not None:
        wrong &= index != ignored
    if wrong.any():
        offenders = entries(argument, wrong)
        yield OutOfRange(offenders, int(index[offenders.position]), lowest, size, **details)


def _check_along_axis(index: torch.Tensor, indexed: torch.Tensor, axis: int, wraps: bool = False) -> Problems:
    """Check indices into one axis. If it ``wraps``, negative ones count from the end."""
    size = sizes(indexed)[axis]
    return _check_range(
        "index", index, -size if wraps else 0, size, counts="axis", indexed=tuple(indexed.shape), axis=axis
    )


def _axis(arguments: Arguments) -> int:
    """Return ``dim`` as a non-negative axis. Raises IndexError if there is no such axis."""
    return range(len(sizes(arguments["self"])))[arguments["dim"]]


def embedding(arguments: Arguments) -> Problems:
    """Check that every id is a row of the table."""
    table = arguments["weight" if "weight" in arguments else "self"]
    if table.ndim == 2:
        yield from _check_range("input", arguments["indices"], 0, len(table), counts="rows", indexed=tuple(table.shape))


def bag_offsets(arguments: Arguments) -> Problems:
    """Check that the offsets of ``embedding_bag`` lie within its input."""
    return _check_range("offsets", arguments["offsets"], 0, arguments["indices"].numel() + 1, counts="offsets")


def gather_or_scatter(arguments: Arguments) -> Problems:
    """Check the index's shape against the tensor and the source, and then its range."""
    if not arguments["index"].numel():
        return
    axis, index, indexed = _axis(arguments), sizes(arguments["index"]), sizes(arguments["self"])
    source = sizes(arguments["src"]) if "src" in arguments else ()
    if len(index) != len(indexed):
        fitting = tuple(1 if dim == axis else size for dim, size in enumerate(indexed))
        yield IndexShape("axes", tuple(arguments["index"].shape), indexed, fitting, source, axis)
        return
    fitting = tuple(size if dim == axis else min(size, indexed[dim]) for dim, size in enumerate(index))
    if fitting != index:
        yield IndexShape("too-long", index, indexed, fitting, source, axis)
    if source and (len(source) != len(index) or any(have < need for have, need in zip(source, index, strict=True))):
        yield IndexShape("source", index, indexed, index, tuple(arguments["src"].shape), axis)
    yield from _check_along_axis(arguments["index"], arguments["self"], axis)


def slices(arguments: Arguments, wraps: bool = False) -> Problems:
    """Check ``index_select``, ``index_add`` and their like, which take a vector of positions along one axis."""
    axis, index, indexed = _axis(arguments), arguments["index"], tuple(arguments["self"].shape)
    if index.ndim > 1:
        yield IndexShape("vector", tuple(index.shape), indexed, (index.numel(),), axis=axis)
    fitting = (*indexed[:axis], index.numel(), *indexed[axis + 1 :])
    if "source" in arguments and indexed and arguments["source"].ndim and arguments["source"].shape != fitting:
        yield IndexShape("slices", tuple(index.shape), indexed, fitting, tuple(arguments["source"].shape), axis)
    yield from _check_along_axis(index, arguments["self"], axis, wraps)


def elements(arguments: Arguments) -> Problems:
    """Check ``take`` and ``put``, which index the flattened tensor."""
    size = arguments["self"].numel()
    return _check_range(
        "index", arguments["index"], -size, size, counts="elements", indexed=tuple(arguments["self"].shape)
    )


def unpooled(arguments: Arguments) -> Problems:
    """Check that the indices of ``max_unpool`` lie within its output."""
    shape = tuple(arguments["output_size"])
    return _check_range("indices", arguments["indices"], 0, math.prod(shape), counts="elements", indexed=shape)


def subscripts(arguments: Arguments) -> Problems:
    """Check advanced indexing such as ``x[i, :, mask]``, read or assigned."""
    indexed, axis = tuple(arguments["self"].shape), 0
    for index in arguments["indices"]:
        if index is not None and index.dtype in MASKS:
            if index.shape != (fitting := indexed[axis : axis + index.ndim]):
                yield IndexShape("mask", tuple(index.shape), indexed, fitting, axis=axis)
            axis += index.ndim
            continue
        if index is not None:
            yield from _check_along_axis(index, arguments["self"], axis, wraps=True)
        axis += 1
    common: tuple[int, ...] = ()
    for index in arguments["indices"]:
        if index is not None and index.dtype not in MASKS:
            shape = tuple(index.shape)
            if any(1 not in pair and pair[0] != pair[1] for pair in zip(shape[::-1], common[::-1], strict=False)):
                yield IndexShape("broadcast", shape, indexed, common)
            common = tuple(torch.broadcast_shapes(common, shape))


def masked_source(arguments: Arguments) -> Problems:
    """Check that the source of ``masked_scatter`` has an element for each selected position."""
    needed = int(torch.broadcast_tensors(arguments["mask"], arguments["self"])[0].sum())
    if arguments["source"].numel() < needed:
        yield IndexShape(
            "too-few",
            tuple(arguments["mask"].shape),
            tuple(arguments["self"].shape),
            (needed,),
            tuple(arguments["source"].shape),
        )


def class_targets(arguments: Arguments, lowest: int = 0) -> Problems:
    """Check that a loss's targets are valid classes or its ``ignore_index``."""
    scores = sizes(arguments["self"])
    classes = scores[1 if len(scores) > 1 else 0]
    ignored = arguments.get("ignore_index")
    return _check_range(
        "target", arguments["target"], lowest, classes, counts="classes", indexed=scores, ignore_index=ignored
    )


def one_hot(arguments: Arguments) -> Problems:
    """Check that every value is a valid class."""
    return _check_range(
        "input",
        arguments["self"],
        0,
        None if arguments["num_classes"] == -1 else arguments["num_classes"],
        counts="classes",
    )
