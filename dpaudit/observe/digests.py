"""Checksums and sketches: small stand-ins for weights, batches and datasets that ranks can compare, and that reveal no
data.
"""

import operator
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

FOLD = 61  # a prime, so that no layer's width makes differences cancel
ROW_VALUES = 4096  # read of one sample
TABLE_ROWS = 16  # read of one dataset

_SIGNS = np.sqrt(2) * np.cos(np.arange(FOLD) ** 2)


def sketches(tensors: Sequence[torch.Tensor]) -> list[tuple[float, float]]:
    """Return each tensor's sketch: its projection on a fixed direction, and its norm.

    The projections of two tensors differ by about the norm of their difference.
    """
    folds = [_fold(tensor) for tensor in tensors]
    rows = torch.stack([fold.to(folds[0].device) for fold in folds]).cpu().double().numpy() if folds else ()
    with np.errstate(all="ignore"):  # a gradient may have overflowed, and a warning would point at the script
        return [(float(row[:FOLD] @ _SIGNS), float(row[FOLD])) for row in rows]


def _fold(tensor: torch.Tensor) -> torch.Tensor:
    """Return the sums of every ``FOLD``-th element, followed by the norm, on the tensor's device."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().reshape(-1)
    dtype = torch.promote_types(flat.dtype, torch.float32)
    flat = flat if flat.is_floating_point() else flat.to(dtype)
    rest = len(flat) % FOLD
    folded = flat[rest:].view(-1, FOLD).sum(0, dtype=dtype)
    folded[:rest] += flat[:rest]
    return torch.cat([folded, torch.linalg.vector_norm(flat, dtype=dtype)[None]]).float()


def hash_index(index: Any) -> int:
    """Return a 32-bit hash of a sampler's index. Any range of these hashes holds a fair sample of the indices."""
    try:
        return (operator.index(index) + 1) * 0x9E3779B1 & 0xFFFFFFFF
    except TypeError:
        return digest(index)


def digest(value: Any, start: int = 0, depth: int = 3) -> int:
    """Return a checksum of one sample, continued from ``start``. Objects of unknown types add nothing to it."""
    if isinstance(value, torch.Tensor):
        value = _bytes_by_row(value[None])[0]
    if isinstance(value, np.ndarray) and value.dtype != object:
        return zlib.crc32(value.flat[:: value.size // (8 * ROW_VALUES) + 1].tobytes(), start)
    if isinstance(value, str | bytes | int | float | np.generic):
        return zlib.crc32(repr(value).encode(errors="replace"), start)
    if isinstance(value, Mapping | list | tuple) and depth:
        for part in list(value.values()) if isinstance(value, Mapping) else value[:ROW_VALUES]:
            start = digest(part, start, depth - 1)
    return start


def exact_digests(tensors: Iterable[torch.Tensor]) -> tuple[int, int]:
    """Return a checksum of every element of these tensors, and one that is blind to an offset of integers."""
    checksum = pattern = 0
    for tensor in tensors:
        flat = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).flatten()
        raw = flat.view(torch.uint8).numpy()
        checksum = zlib.crc32(raw.data, checksum)
        if not flat.is_floating_point() and len(flat):
            raw = _without_offset(raw if flat.dtype == torch.bool else flat.numpy())
        pattern = zlib.crc32(raw.data, pattern)
    return checksum, pattern


def _without_offset(values: np.ndarray) -> np.ndarray:
    """Return the integers less the lowest, without the zeros at both ends. Several equal ones stay as they are.

    That is the same for 0 and 4, for [0, 1] and [2, 3], and for [0, 1, -1, -1] and [-1, -1, 0, 1].
    """
    lowered = values - values.min()
    is_set = lowered != 0
    if len(values) > 1 and not is_set.any():
        return values
    return lowered[is_set.argmax() : len(values) - is_set[::-1].argmax()]


def _bytes_by_row(tensor: torch.Tensor) -> np.ndarray:
    """Return the bytes of each row as a NumPy array, keeping about ``ROW_VALUES`` elements of a long row."""
    rows = tensor.detach().reshape(len(tensor), tensor.numel() // len(tensor))
    thinned = rows[:, :: rows.shape[1] // ROW_VALUES | 1]
    return (
        thinned.to("cpu", copy=True, memory_format=torch.contiguous_format)
        .flatten()
        .view(torch.uint8)
        .view(len(rows), -1)
        .numpy()
    )


def row_digests(columns: Sequence[Any], size: int) -> list[int]:
    """Return a checksum for each of a batch's ``size`` samples, over the columns that have a row for each."""
    digests: list[int] = []
    for column in columns:
        if len(column) == size and size:
            rows = _bytes_by_row(column) if isinstance(column, torch.Tensor) else column
            digests = [digest(row, start) for row, start in zip(rows, digests or [0] * size, strict=True)]
    return digests


def table_digest(dataset: Any) -> str:
    """Return a checksum of what a dataset stores for each sample, without loading one; empty if nothing is found.

    Labels alone do not identify a dataset, so one of its tables must have mostly distinct rows.
    """
    tables = [[digest(table[index]) for index in _spread(len(table))] for table in _tables(dataset, len(dataset), 4)]
    return f"{digest(tables):x}" if any(2 * len(set(rows)) > len(rows) for rows in tables) else ""


def positions_digest(dataset: Any) -> int:
    """Return a checksum of a dataset's attributes that are integers or sequences of them, such as its rank's rows."""
    checksum = 0
    for value in getattr(dataset, "__dict__", {}).values():
        if isinstance(value, list | tuple | range) or (
            isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 1
        ):
            head = value[:TABLE_ROWS]
            numbers = head.tolist() if isinstance(head, torch.Tensor | np.ndarray) else list(head)
        else:
            numbers = [value]
        checksum = digest([number for number in numbers if isinstance(number, int | np.integer)], checksum)
    return checksum


def _spread(length: int) -> Iterable[int]:
    return range(0, length, length // TABLE_ROWS + 1)


def _tables(value: Any, length: int, depth: int) -> Iterator[Any]:
    """Yield the tensors, arrays and lists within ``depth`` of ``value`` that have ``length`` rows."""
    if isinstance(value, torch.Tensor | np.ndarray):
        if value.ndim and len(value) == length and getattr(value, "layout", torch.strided) == torch.strided:
            yield value
    elif not depth:
        return
    elif isinstance(value, ConcatDataset):
        for part in value.datasets[:TABLE_ROWS] if len(value) == length else ():
            yield from _tables(part, len(part), depth - 1)  # type: ignore[arg-type]
    elif isinstance(value, list | tuple | range) and len(value) == length:
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for part in (value.values() if isinstance(value, Mapping) else value) if len(value) <= TABLE_ROWS else ():
            yield from _tables(part, length, depth - 1)
    elif (depth == 4 or isinstance(value, Dataset)) and isinstance(value, Sized) and len(value) == length:
        for part in getattr(value, "__dict__", {}).values():
            yield from _tables(part, length, depth - 1)
