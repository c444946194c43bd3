"""Checks for values outside an operation's domain. Each takes the operation's arguments by name."""

from typing import Any

import torch

from dpaudit.core import trees
from dpaudit.ops.checks.indices import Arguments, Problems, entries
from dpaudit.ops.evidence import InvalidValue


def _class_of(value: float) -> str:
    if value != value:
        return "NaN"
    if abs(value) == torch.inf:
        return str(value)
    return "zero" if value == 0 else "negative" if value < 0 else "above 1"


def _all(argument: str, tensor: torch.Tensor, valid: torch.Tensor, use: Any) -> Problems:
    if not valid.all():
        found = entries(argument, ~valid)
        yield InvalidValue(found, use, _class_of(float(tensor[found.position])))


def _fractions(argument: str, tensor: torch.Tensor, use: str) -> Problems:
    return _all(argument, tensor, (tensor >= 0) & (tensor <= 1), use)


def binary_cross_entropy(a: Arguments) -> Problems:
    yield from _fractions("input", a["self"], "probability")
    yield from _fractions("target", a["target"], "label")


def bernoulli(a: Arguments) -> Problems:
    if isinstance(chances := a.get("p", a["self"]), torch.Tensor):
        yield from _fractions("input", chances, "probability")


def multinomial(a: Arguments) -> Problems:
    weights = a["self"]
    yield from _all("input", weights, (weights >= 0) & weights.isfinite(), "weight")
    totals = weights.sum(-1)
    yield from _all("input.sum(-1)", totals, totals > 0, "weight")


def poisson(a: Arguments) -> Problems:
    return _all("input", a["self"], a["self"] >= 0, "rate")


def repeats(a: Arguments) -> Problems:
    if isinstance(times := a["repeats"], torch.Tensor):
        yield from _all("repeats", times, times >= 0, "repeats")


def assertion(a: Arguments) -> Problems:
    return _all("condition", a["self"], a["self"] != 0, "assertion")


def _is_integral(operand: Any) -> bool:
    if isinstance(operand, torch.Tensor):
        return not (operand.is_floating_point() or operand.is_complex())
    return isinstance(operand, int)


def integer_division(a: Arguments) -> Problems:
    if a.get("rounding_mode", "floor") and _is_integral(a["self"]) and _is_integral(a["other"]):
        divisor = torch.as_tensor(a["other"])
        yield from _all("divisor", divisor, divisor != 0, "divisor")


def cast(a: Arguments) -> Problems:
    source, dtype = (a["src"], a["self"].dtype) if "src" in a else (a["self"], a["dtype"])
    if dtype is None or dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        return
    if not isinstance(source, torch.Tensor) or not source.is_floating_point() or not source.numel():
        return
    # Narrow types are reached through a wider one, and then wrap round alike on both devices.
    limit = 2.0**31 if dtype in (torch.int8, torch.int16, torch.int32) else 2.0**63
    least, most = torch.stack(torch.aminmax(source)).tolist()
    if -limit <= least and most < limit:
        return
    wide = source.double()
    # Below the range every device gives the smallest integer, and models such as T5 mask that result out.
    agree = most < limit
    found = entries("input", wide < -limit if agree else ~(wide < limit))
    value = wide[found.position]
    kind = "out of range" if value.isfinite() else _class_of(float(value))
    yield InvalidValue(found, "cast", kind, trees.dtype_name(torch.empty(0, dtype=dtype)), agree)
