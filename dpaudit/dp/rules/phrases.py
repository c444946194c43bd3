"""Sentences that several DataParallel rules use."""

from typing import Any

from dpaudit.dp.evidence import Evidence, Failure, Spot
from dpaudit.report import wording

_STAGES = {"scatter": "the scatter", "gather": "the gather"}


def at(spot: Spot) -> dict[str, Any]:
    return {"location": spot.location, "module": spot.module}


def operation(spot: Spot) -> str:
    return (
        {"__getitem__": "indexing", "__setitem__": "an indexed assignment"}.get(spot.operation)
        or spot.operation.strip("_")
        or "forward"
    )


def raised(failure: Failure | None) -> str:
    if failure is None:
        return ""
    return f"{_STAGES.get(failure.stage) or f'replica {failure.replica}'} fails with {failure.error}"


def consequence(found: Evidence) -> str:
    """What the user would see of a wrong split."""
    if found.failure:
        return raised(found.failure)
    for record in found.call.outputs:
        if record.shape is not None and record.one_device_shape not in (None, record.shape):
            name = "the output" if record.path == "output" else record.path
            return f"{name} is {record.shape}; on one device it is {wording.shape(record.one_device_shape)}"
    return "nothing is raised and the shapes look right, but the values are not" if found.compared else ""


def with_fix(advice: str, found: Evidence) -> str:
    if found.fix is None:
        return advice
    result = "matches one device" if found.fix.exact else "matches one device, apart from the other findings"
    return f"{advice},\nor use {found.fix.call}\n(tried: {result})"
