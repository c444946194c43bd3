"""Checks for results that torch leaves to the device. Each takes an operation's arguments by name."""

import torch

from dpaudit.ops.checks.indices import MASKS, Arguments, Problems, sizes
from dpaudit.ops.evidence import Unspecified


def _axis_last(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    return torch.atleast_1d(tensor).movedim(axis, -1)


def _equals_previous(rows: torch.Tensor) -> torch.Tensor:
    """Return a mask of the elements that equal the one before them, NaN included."""
    before, after = rows[..., :-1], rows[..., 1:]
    return (before == after) | ((before != before) & (after != after))


def _conflicts(places: torch.Tensor, values: torch.Tensor, written: torch.Tensor) -> Problems:
    """Yield a problem if different values are written to one position. Only elements of one row can collide."""
    ordered, order = places.sort(stable=True)
    again = _equals_previous(ordered)
    if again.any() and (count := int((again & ~_equals_previous(values.gather(-1, order.expand_as(values)))).sum())):
        yield Unspecified("writes", tuple(written.shape), count)


def scatter(arguments: Arguments) -> Problems:
    """Check for colliding writes, unless they are reduced."""
    if "src" in arguments and "reduce" not in arguments and arguments["index"].numel():
        used = torch.atleast_1d(arguments["src"])[tuple(slice(size) for size in sizes(arguments["index"]))]
        yield from _conflicts(
            _axis_last(arguments["index"], arguments["dim"]), _axis_last(used, arguments["dim"]), arguments["self"]
        )


def index_copy(arguments: Arguments) -> Problems:
    """Check for colliding writes."""
    return _conflicts(
        arguments["index"].reshape(-1), _axis_last(arguments["source"], arguments["dim"]), arguments["self"]
    )


def put(arguments: Arguments) -> Problems:
    """Check for colliding writes, unless they accumulate."""
    if not arguments["accumulate"] and arguments["self"].numel():
        yield from _conflicts(
            arguments["index"].reshape(-1) % arguments["self"].numel(),
            arguments["source"].reshape(-1),
            arguments["self"],
        )


def index_put(arguments: Arguments) -> Problems:
    """Check ``x[index] = values`` for colliding writes, unless they accumulate."""
    written, values = arguments["self"], arguments["values"]
    if (
        arguments["accumulate"]
        or values.numel() < 2
        or all(index is None or index.dtype in MASKS for index in arguments["indices"])
    ):
        return
    # Which element each value goes to, without numbering all elements of what may be a large cache.
    places = torch.zeros((), dtype=torch.long, device=written.device)
    for axis, size in enumerate(written.shape):
        along = torch.arange(size, device=written.device).view(-1, *[1] * (written.ndim - axis - 1))
        places = places * size + torch.ops.aten.index(along.expand(written.shape), arguments["indices"])
    places, values = torch.broadcast_tensors(places, values.to(written.device))
    yield from _conflicts(places.reshape(-1), values.reshape(-1), written)


def _ties(ordered: torch.Tensor, tensor: torch.Tensor) -> Problems:
    if count := int(_equals_previous(ordered).sum()):
        yield Unspecified("ties", tuple(tensor.shape), count)


def topk(arguments: Arguments) -> Problems:
    """Check for ``sorted=False``, and for ties among the top k or with the next value."""
    rows, k = _axis_last(arguments["self"], arguments["dim"]), arguments["k"]
    if k > 1 and not arguments["sorted"]:
        yield Unspecified("unsorted", tuple(arguments["self"].shape))
    elif k:
        yield from _ties(rows.topk(min(k + 1, rows.shape[-1]), largest=arguments["largest"]).values, arguments["self"])


def sort(arguments: Arguments) -> Problems:
    """Check for ties in a sort that is not stable."""
    if not arguments.get("stable"):
        yield from _ties(_axis_last(arguments["self"], arguments["dim"]).sort().values, arguments["self"])


def mode(arguments: Arguments) -> Problems:
    """Check for several values that are equally frequent."""
    ordered = _axis_last(arguments["self"], arguments["dim"]).double().sort().values.contiguous()
    times = torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(ordered, ordered)
    most = times.amax(-1, keepdim=True)
    if count := int(((times == most).sum(-1, keepdim=True) > most).sum()):
        yield Unspecified("modes", tuple(arguments["self"].shape), count)
