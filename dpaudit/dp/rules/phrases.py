"""Sentences that several DataParallel rules use."""

from typing import Any

from dpaudit.dp.evidence import Evidence, Failure, Spot
from dpaudit.report import wording

_STAGES = {"scatter": "DataParallel's scatter", "gather": "DataParallel's gather"}
# What the source line may show in place of the function's name.
_OPERATORS = {
    "add": "+", "sub": "-", "rsub": "-", "mul": "*", "div": "/", "matmul": "@", "pow": "**",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&", "or": "|",
}  # fmt: skip
FOR_GRAPHS = (
    "for a batch of graphs, use torch_geometric.nn.DataParallel with a list of them, or DistributedDataParallel"
)


def spot_fields(spot: Spot) -> dict[str, Any]:
    """Return a spot as the keyword arguments of ``finding``."""
    return {"location": spot.location, "module": spot.module}


def operation(spot: Spot) -> str:
    """Return the name of a spot's operation as a message shows it."""
    if indexing := {"__getitem__": "indexing", "__setitem__": "an indexed assignment"}.get(spot.operation):
        return indexing
    name = spot.operation.strip("_")
    if name in _OPERATORS:
        return f"{name} (a {_OPERATORS[name]} b)"
    return f"{name}()" if name else "forward"


def raised(failure: Failure | None) -> str:
    """Return a sentence that says which stage raised what, or an empty string if none did."""
    if failure is None:
        return ""
    return f"{_STAGES.get(failure.stage) or f'replica {failure.replica}'} fails with {failure.error}"


def consequence(evidence: Evidence) -> str:
    """Return a sentence that says what the user would see of a wrong split."""
    if evidence.failure:
        return raised(evidence.failure)
    for record in evidence.call.outputs:
        if record.shape is not None and record.one_device_shape not in (None, record.shape):
            name = "the output" if record.path == "output" else record.path
            return f"{name} has shape {record.shape}; on one device it has {wording.shape(record.one_device_shape)}"
    return (
        "nothing is raised and the shapes look right, but the values differ from one device's"
        if evidence.compared
        else ""
    )


def with_fix(advice: str, evidence: Evidence) -> str:
    """Return the advice. If a DataParallel call was tried, that comes first, and the advice is marked as not tried."""
    if evidence.fix is None:
        return advice
    result = "matches one device" if evidence.fix.exact else "matches one device, apart from the other findings"
    return f"use {evidence.fix.call}\n(tried: {result}),\nor {advice} (not tried)"
