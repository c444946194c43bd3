"""Checks for values outside an operation's domain. Each takes the operation's arguments by name."""

from typing import Any

import torch

from dpaudit.core import trees
from dpaudit.ops.checks.indices import Arguments, Problems, entries
from dpaudit.ops.evidence import InvalidValue


def _describe(value: float) -> str:
    """Return what is wrong with a value, without giving the value away."""
    if value != value:
        return "NaN"
    if abs(value) == torch.inf:
        return str(value)
    return "zero" if value == 0 else "negative" if value < 0 else "above 1"


def _check_valid(argument: str, tensor: torch.Tensor, valid: torch.Tensor, use: Any) -> Problems:
    """Yield a problem unless the mask ``valid`` is true everywhere."""
    if not valid.all():
        offenders = entries(argument, ~valid)
        yield InvalidValue(offenders, use, _describe(float(tensor[offenders.position])))


def _check_between_0_and_1(argument: str, tensor: torch.Tensor, use: str) -> Problems:
    return _check_valid(argument, tensor, (tensor >= 0) & (tensor <= 1), use)


def binary_cross_entropy(arguments: Arguments) -> Problems:
    """Check that inputs and targets are probabilities."""
    yield from _check_between_0_and_1("input", arguments["self"], "probability")
    yield from _check_between_0_and_1("target", arguments["target"], "label")


def bernoulli(arguments: Arguments) -> Problems:
    """Check that the probabilities lie between 0 and 1."""
    if isinstance(chances := arguments.get("p", arguments["self"]), torch.Tensor):
        yield from _check_between_0_and_1("input", chances, "probability")


def multinomial(arguments: Arguments) -> Problems:
    """Check that the weights are finite, not negative, and not all zero in any row."""
    weights = arguments["self"]
    yield from _check_valid("input", weights, (weights >= 0) & weights.isfinite(), "weight")
    totals = weights.sum(-1)
    yield from _check_valid("input.sum(-1)", totals, totals > 0, "weight")


def poisson(arguments: Arguments) -> Problems:
    """Check that no rate is negative or NaN."""
    return _check_valid("input", arguments["self"], arguments["self"] >= 0, "rate")


def repeats(arguments: Arguments) -> Problems:
    """Check that no count of ``repeat_interleave`` is negative."""
    if isinstance(times := arguments["repeats"], torch.Tensor):
        yield from _check_valid("repeats", times, times >= 0, "repeats")


def assertion(arguments: Arguments) -> Problems:
    """Check the condition of an asynchronous assertion, which a GPU would report only later."""
    return _check_valid("condition", arguments["self"], arguments["self"] != 0, "assertion")


def _is_integral(operand: Any) -> bool:
    if isinstance(operand, torch.Tensor):
        return not (operand.is_floating_point() or operand.is_complex())
    return isinstance(operand, int)


def integer_division(arguments: Arguments) -> Problems:
    """Check that no integer is divided by zero."""
    if arguments.get("rounding_mode", "floor") and _is_integral(arguments["self"]) and _is_integral(arguments["other"]):
        divisor = torch.as_tensor(arguments["other"])
        yield from _check_valid("divisor", divisor, divisor != 0, "divisor")


def cast(arguments: Arguments) -> Problems:
    """Check that a cast from floats to integers meets no NaN, and no value beyond the integers' range."""
    source, dtype = (
        (arguments["src"], arguments["self"].dtype) if "src" in arguments else (arguments["self"], arguments["dtype"])
    )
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
    offenders = entries("input", wide < -limit if agree else ~(wide < limit))
    value = wide[offenders.position]
    description = "out of range" if value.isfinite() else _describe(float(value))
    yield InvalidValue(offenders, "cast", description, trees.dtype_name(torch.empty(0, dtype=dtype)), agree)
