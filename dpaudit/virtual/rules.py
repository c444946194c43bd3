"""The finding for an operation, outside any replica, whose operands are on different devices."""

import os
from collections.abc import Sequence

from dpaudit.report import catalog, wording
from dpaudit.report.records import Finding, Location


def finding(operation: str, origins: Sequence[tuple[str, Location | None]], location: Location | None) -> Finding:
    """``origins`` has each device, with the line that put an operand's data there."""
    devices = [device for device, _ in origins]
    target = next(device for device in devices if device != "cpu")
    return catalog.finding(
        "foreign-tensor",
        f"{operation.strip('_')} mixes tensors on {wording.listing(devices)}",
        location=location,
        notes=[_origin(device, origin) for device, origin in origins],
        help=f"bring them to one device first, with tensor.to(other.device) or tensor.to({target!r})",
    )


def _origin(device: str, origin: Location | None) -> str:
    if origin is None:
        return f"the tensor on {device} " + ("was never moved to a GPU" if device == "cpu" else "has no known origin")
    return f"the tensor on {device} comes from {os.path.basename(origin.file)}:{origin.line}: {origin.source}"
