"""What torch leaves open in an operation's results. Each entry reduces them to what every device must agree on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from dpaudit.core.numerics import wide
from dpaudit.core.torch_private import operator_tables
from dpaudit.ops.evidence import Explanation
from dpaudit.ops.replay.op_call import NamedTensors, OpCall

Arguments = dict[str, Any]  # on the CPU
Invariants = Callable[..., list[torch.Tensor]]  # from the arguments, then the results in order


def _picked(a: Arguments, values: torch.Tensor, indices: torch.Tensor) -> list[torch.Tensor]:
    """The values, what the indices point at, and that no index comes twice."""
    source, axis = a["self"], a["dim"]
    if values.ndim < source.ndim:
        values, indices = values.unsqueeze(axis), indices.unsqueeze(axis)
    parts = [values, source.gather(axis, indices)]
    if a.get("sorted") is False:
        parts = [part.sort(axis).values for part in parts]
    return [*parts, indices.sort(axis).values.diff(dim=axis) > 0]


def _most_frequent(a: Arguments, values: torch.Tensor, indices: torch.Tensor) -> list[torch.Tensor]:
    source, axis = a["self"], a["dim"]
    if values.ndim < source.ndim:
        values, indices = values.unsqueeze(axis), indices.unsqueeze(axis)
    return [(source == values).sum(axis), source.gather(axis, indices) == values]


def _written_once(count_writes: Callable[[Arguments, torch.Tensor], torch.Tensor]) -> Invariants:
    def invariants(a: Arguments, written: torch.Tensor) -> list[torch.Tensor]:
        if a.get("accumulate") or "reduce" in a:
            return [written]
        return [written.masked_fill(count_writes(a, torch.zeros_like(written, dtype=torch.long)) > 1, 0)]

    return invariants


def _ones(like: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(like, dtype=torch.long)


def _assignments(a: Arguments, zeros: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten.index_put(zeros, a["indices"], _ones(a["values"]), True)


def _representable(a: Arguments, cast: torch.Tensor) -> list[torch.Tensor]:
    source = a["src" if "src" in a else "self"]
    if cast.is_floating_point() or cast.dtype is torch.bool or not source.is_floating_point():
        return [cast]
    limits, source = torch.iinfo(cast.dtype), source.double()
    return [torch.where((source > limits.min - 1.0) & (source < limits.max + 1.0), cast, 0)]


def _svd(a: Arguments, u: torch.Tensor, s: torch.Tensor, vh: torch.Tensor) -> list[torch.Tensor]:
    rank = s.shape[-1]
    return [s, u[..., :rank] * s.unsqueeze(-2) @ vh[..., :rank, :], _lengths(u), _lengths(vh.mH)]


def _eigh(a: Arguments, values: torch.Tensor, vectors: torch.Tensor) -> list[torch.Tensor]:
    return [values, vectors * values.unsqueeze(-2) @ vectors.mH, _lengths(vectors)]


def _eig(a: Arguments, values: torch.Tensor, vectors: torch.Tensor | None = None) -> list[torch.Tensor]:
    spectrum = [values.real.sort().values, values.imag.sort().values]
    if vectors is None or not vectors.numel():
        return spectrum
    matrix = a["self"].to(vectors.dtype)
    return [*spectrum, matrix.abs().amax() + (matrix @ vectors - vectors * values.unsqueeze(-2))]


def _qr(a: Arguments, q: torch.Tensor, r: torch.Tensor) -> list[torch.Tensor]:
    return [q @ r, _lengths(q)] if q.numel() else [r.mH @ r]


def _lengths(columns: torch.Tensor) -> torch.Tensor:
    """Inner products of the columns, lifted so that the zeros among them are judged on the scale of the ones."""
    return 1 + columns.mH @ columns


FREEDOMS: dict[str, tuple[Explanation, Invariants]] = {
    **dict.fromkeys(("topk", "sort", "kthvalue", "median", "nanmedian"), ("order", _picked)),
    "mode": ("order", _most_frequent),
    "scatter": ("order", _written_once(lambda a, zeros: zeros.scatter_add(a["dim"], a["index"], _ones(a["index"])))),
    "index_copy": ("order", _written_once(lambda a, zeros: zeros.index_add(a["dim"], a["index"], _ones(a["source"])))),
    "put": ("order", _written_once(lambda a, zeros: zeros.put(a["index"], _ones(a["index"]), accumulate=True))),
    **dict.fromkeys(operator_tables.INDEX_PUT, ("order", _written_once(_assignments))),
    **dict.fromkeys((operator_tables.TO_COPY, "copy"), ("cast", _representable)),
    operator_tables.SVD: ("sign", _svd),
    operator_tables.EIGH: ("sign", _eigh),
    **dict.fromkeys(operator_tables.EIG, ("sign", _eig)),
    "linalg_qr": ("sign", _qr),
}

_ON_REQUEST = {"output 1": "return_inverse", "output 2": "return_counts"}  # of unique and its kin
_MASKED_OUT = -9000  # masks are filled with -10000 or less, which bfloat16 rounds


def meaningful(op_call: OpCall, results: NamedTensors) -> NamedTensors:
    idle = {name for name, flag in _ON_REQUEST.items() if op_call.arguments.get(flag) is False}
    if op_call.name in operator_tables.MEANINGFUL_OUTPUTS:
        idle |= {f"output {at}" for at in range(operator_tables.MEANINGFUL_OUTPUTS[op_call.name], len(results))}
    return {name: result for name, result in results.items() if name not in idle}


def with_masked_rows_opened(op_call: OpCall) -> OpCall | None:
    """The same attention, but with queries that may see no key now seeing all. None if it has no such queries."""
    if op_call.name != "scaled_dot_product_attention" or (mask := op_call.arguments["attn_mask"]) is None:
        return None
    mask = mask.detach()
    blind = ~(mask if mask.dtype is torch.bool else mask > _MASKED_OUT).any(-1, keepdim=True)
    if not blind.any():
        return None
    return replace(
        op_call, arguments=op_call.arguments | {"attn_mask": mask.masked_fill(blind, mask.dtype is torch.bool)}
    )


def invariants(op_call: OpCall, arguments: Arguments, results: NamedTensors) -> NamedTensors | None:
    """None if the results are not even well formed, such as indices that point nowhere."""
    explanation, reduce = FREEDOMS[op_call.name]
    outputs = [result.to(wide(result.dtype)) if explanation == "sign" else result for result in results.values()]
    try:
        return {str(at): part for at, part in enumerate(reduce(arguments, *outputs))}
    except (RuntimeError, IndexError, KeyError, TypeError):
        return None
