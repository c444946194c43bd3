"""Checks for results that torch leaves to the device. Each takes an operation's arguments by name."""

import torch

from dpaudit.ops.checks.indices import MASKS, Arguments, Problems, sizes
from dpaudit.ops.evidence import Unspecified


def _last(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    return torch.atleast_1d(tensor).movedim(axis, -1)


def _repeats(rows: torch.Tensor) -> torch.Tensor:
    """Which entries equal the one before them, NaN included."""
    before, after = rows[..., :-1], rows[..., 1:]
    return (before == after) | ((before != before) & (after != after))


def _conflicts(places: torch.Tensor, values: torch.Tensor, written: torch.Tensor) -> Problems:
    """Different values for one place. Only entries of the same row can meet."""
    ordered, order = places.sort(stable=True)
    again = _repeats(ordered)
    if again.any() and (count := int((again & ~_repeats(values.gather(-1, order.expand_as(values)))).sum())):
        yield Unspecified("writes", tuple(written.shape), count)


def scatter(a: Arguments) -> Problems:
    if "src" in a and "reduce" not in a and a["index"].numel():
        used = torch.atleast_1d(a["src"])[tuple(slice(size) for size in sizes(a["index"]))]
        yield from _conflicts(_last(a["index"], a["dim"]), _last(used, a["dim"]), a["self"])


def index_copy(a: Arguments) -> Problems:
    return _conflicts(a["index"].reshape(-1), _last(a["source"], a["dim"]), a["self"])


def put(a: Arguments) -> Problems:
    if not a["accumulate"] and a["self"].numel():
        yield from _conflicts(a["index"].reshape(-1) % a["self"].numel(), a["source"].reshape(-1), a["self"])


def index_put(a: Arguments) -> Problems:
    written, values = a["self"], a["values"]
    if a["accumulate"] or values.numel() < 2 or all(index is None or index.dtype in MASKS for index in a["indices"]):
        return
    # Which element each value goes to, without numbering all elements of what may be a large cache.
    places = torch.zeros((), dtype=torch.long, device=written.device)
    for axis, size in enumerate(written.shape):
        along = torch.arange(size, device=written.device).view(-1, *[1] * (written.ndim - axis - 1))
        places = places * size + torch.ops.aten.index(along.expand(written.shape), a["indices"])
    places, values = torch.broadcast_tensors(places, values.to(written.device))
    yield from _conflicts(places.reshape(-1), values.reshape(-1), written)


def _ties(ordered: torch.Tensor, tensor: torch.Tensor) -> Problems:
    if count := int(_repeats(ordered).sum()):
        yield Unspecified("ties", tuple(tensor.shape), count)


def topk(a: Arguments) -> Problems:
    rows, k = _last(a["self"], a["dim"]), a["k"]
    if k > 1 and not a["sorted"]:
        yield Unspecified("unsorted", tuple(a["self"].shape))
    elif k:
        yield from _ties(rows.topk(min(k + 1, rows.shape[-1]), largest=a["largest"]).values, a["self"])


def sort(a: Arguments) -> Problems:
    if not a.get("stable"):
        yield from _ties(_last(a["self"], a["dim"]).sort().values, a["self"])


def mode(a: Arguments) -> Problems:
    ordered = _last(a["self"], a["dim"]).double().sort().values.contiguous()
    times = torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(ordered, ordered)
    most = times.amax(-1, keepdim=True)
    if count := int(((times == most).sum(-1, keepdim=True) > most).sum()):
        yield Unspecified("modes", tuple(a["self"].shape), count)
