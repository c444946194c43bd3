"""Operations whose result torch does not fully specify, such as the order of ties or the sign of an eigenvector.

Each has a function that reduces its results to *invariants*: tensors on which every device must agree.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from dpaudit.core import tolerances
from dpaudit.core.numerics import wide
from dpaudit.core.torch_private import operator_tables
from dpaudit.ops.evidence import Explanation
from dpaudit.ops.replay.op_call import NamedTensors, OpCall

Arguments = dict[str, Any]  # on the CPU
Invariants = Callable[..., list[torch.Tensor]]  # from the arguments, then the results in order


def _picked(arguments: Arguments, values: torch.Tensor, indices: torch.Tensor) -> list[torch.Tensor]:
    """Return the values, what the indices point at, and whether no index comes twice."""
    source, axis = arguments["self"], arguments["dim"]
    if values.ndim < source.ndim:
        values, indices = values.unsqueeze(axis), indices.unsqueeze(axis)
    parts = [values, source.gather(axis, indices)]
    if arguments.get("sorted") is False:
        parts = [part.sort(axis).values for part in parts]
    return [*parts, indices.sort(axis).values.diff(dim=axis) > 0]


def _most_frequent(arguments: Arguments, values: torch.Tensor, indices: torch.Tensor) -> list[torch.Tensor]:
    source, axis = arguments["self"], arguments["dim"]
    if values.ndim < source.ndim:
        values, indices = values.unsqueeze(axis), indices.unsqueeze(axis)
    return [(source == values).sum(axis), source.gather(axis, indices) == values]


def _written_once(count_writes: Callable[[Arguments, torch.Tensor], torch.Tensor]) -> Invariants:
    """Return the invariants of a scatter: the result without the positions that were written more than once."""

    def invariants(arguments: Arguments, written: torch.Tensor) -> list[torch.Tensor]:
        if arguments.get("accumulate") or "reduce" in arguments:
            return [written]
        return [written.masked_fill(count_writes(arguments, torch.zeros_like(written, dtype=torch.long)) > 1, 0)]

    return invariants


def _ones(like: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(like, dtype=torch.long)


def _assignments(arguments: Arguments, zeros: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten.index_put(zeros, arguments["indices"], _ones(arguments["values"]), True)


def _representable(arguments: Arguments, cast: torch.Tensor) -> list[torch.Tensor]:
    """Return a cast's result without the values that the integer type cannot hold."""
    source = arguments["src" if "src" in arguments else "self"]
    if cast.is_floating_point() or cast.dtype is torch.bool or not source.is_floating_point():
        return [cast]
    limits, source = torch.iinfo(cast.dtype), source.double()
    return [torch.where((source > limits.min - 1.0) & (source < limits.max + 1.0), cast, 0)]


def _svd(arguments: Arguments, u: torch.Tensor, s: torch.Tensor, vh: torch.Tensor) -> list[torch.Tensor]:
    rank = s.shape[-1]
    return [s, u[..., :rank] * s.unsqueeze(-2) @ vh[..., :rank, :], _lengths(u), _lengths(vh.mH)]


def _eigh(arguments: Arguments, values: torch.Tensor, vectors: torch.Tensor) -> list[torch.Tensor]:
    return [values, vectors * values.unsqueeze(-2) @ vectors.mH, _lengths(vectors)]


def _eig(arguments: Arguments, values: torch.Tensor, vectors: torch.Tensor | None = None) -> list[torch.Tensor]:
    spectrum = [values.real.sort().values, values.imag.sort().values]
    if vectors is None or not vectors.numel():
        return spectrum
    matrix = arguments["self"].to(vectors.dtype)
    return [*spectrum, matrix.abs().amax() + (matrix @ vectors - vectors * values.unsqueeze(-2))]


def _qr(arguments: Arguments, q: torch.Tensor, r: torch.Tensor) -> list[torch.Tensor]:
    return [q @ r, _lengths(q)] if q.numel() else [r.mH @ r]


def _lengths(columns: torch.Tensor) -> torch.Tensor:
    """Return the columns' inner products plus 1, so that the zeros among them are judged on the scale of the ones."""
    return 1 + columns.mH @ columns


INVARIANTS: dict[str, tuple[Explanation, Invariants]] = {
    **dict.fromkeys(("topk", "sort", "kthvalue", "median", "nanmedian"), ("order", _picked)),
    "mode": ("order", _most_frequent),
    "scatter": (
        "order",
        _written_once(
            lambda arguments, zeros: zeros.scatter_add(arguments["dim"], arguments["index"], _ones(arguments["index"]))
        ),
    ),
    "index_copy": (
        "order",
        _written_once(
            lambda arguments, zeros: zeros.index_add(arguments["dim"], arguments["index"], _ones(arguments["source"]))
        ),
    ),
    "put": (
        "order",
        _written_once(
            lambda arguments, zeros: zeros.put(arguments["index"], _ones(arguments["index"]), accumulate=True)
        ),
    ),
    **dict.fromkeys(operator_tables.INDEX_PUT, ("order", _written_once(_assignments))),
    **dict.fromkeys((operator_tables.TO_COPY, "copy"), ("cast", _representable)),
    operator_tables.SVD: ("sign", _svd),
    operator_tables.EIGH: ("sign", _eigh),
    **dict.fromkeys(operator_tables.EIG, ("sign", _eig)),
    "linalg_qr": ("sign", _qr),
}

_ON_REQUEST = {"output 1": "return_inverse", "output 2": "return_counts"}  # of unique and its kin


def meaningful(op_call: OpCall, results: NamedTensors) -> NamedTensors:
    """Return the results without workspace, and without outputs that were not asked for."""
    unused = {name for name, flag in _ON_REQUEST.items() if op_call.arguments.get(flag) is False}
    if op_call.name in operator_tables.MEANINGFUL_OUTPUTS:
        unused |= {f"output {index}" for index in range(operator_tables.MEANINGFUL_OUTPUTS[op_call.name], len(results))}
    return {name: result for name, result in results.items() if name not in unused}


def with_masked_rows_opened(op_call: OpCall) -> OpCall | None:
    """Return the same attention with its fully masked queries unmasked, or None if it has none."""
    if op_call.name != "scaled_dot_product_attention" or (mask := op_call.arguments["attn_mask"]) is None:
        return None
    mask = mask.detach()
    fully_masked = ~(mask if mask.dtype is torch.bool else mask > tolerances.MASKED_OUT).any(-1, keepdim=True)
    if not fully_masked.any():
        return None
    return replace(
        op_call, arguments=op_call.arguments | {"attn_mask": mask.masked_fill(fully_masked, mask.dtype is torch.bool)}
    )


def invariants(op_call: OpCall, arguments: Arguments, results: NamedTensors) -> NamedTensors | None:
    """Return the invariants, or None if the results are malformed, such as indices that point nowhere."""
    explanation, reduce = INVARIANTS[op_call.name]
    outputs = [result.to(wide(result.dtype)) if explanation == "sign" else result for result in results.values()]
    try:
        return {str(index): part for index, part in enumerate(reduce(arguments, *outputs))}
    except (RuntimeError, IndexError, KeyError, TypeError):
        return None
