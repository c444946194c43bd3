"""Rules on an exception that came out of a live call."""

from collections.abc import Sequence

from dpaudit.dp.evidence import Evidence, Misplaced
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, Location, NotChecked


def unexplained(
    error: str, model: str, known: Sequence[Evidence], location: Location | None
) -> Finding | NotChecked | None:
    """Return what to report of an exception, or None if the call's evidence has its cause and so a finding."""
    if any(map(_has_cause, known)):
        return None
    if not any(evidence.compared for evidence in known):
        reason = "it was not run on one device; pass the same arguments to dpaudit.audit"
        return NotChecked(_the_call(model, error), reason, "inconclusive")
    return finding(
        "output-mismatch",
        f"only the parallel call raises: {error}",
        location=location,
        notes=["one device runs the same batch, and so did emulated replicas when the audit repeated the call"],
        help="look in the traceback for what the replicas share, such as a lock, a file or a tensor on one GPU",
        model=model,
    )


def on_one_device_too(error: str, model: str) -> NotChecked:
    """Return the note for a call that raises without DataParallel too."""
    return NotChecked(_the_call(model, error), "the model fails on one device too")


def out_of_memory(error: str, model: str) -> NotChecked:
    """Return the note for a call that ran out of memory."""
    return NotChecked(_the_call(model, error), "running out of memory is no difference in what is computed")


def never_returned(model: str) -> NotChecked:
    """Return the note that makes a report inconclusive while every call of a model has raised."""
    return NotChecked(f"the results of {model}", "every call of it raised; fix that, and run again", "inconclusive")


def _the_call(model: str, error: str) -> str:
    return f"a call of {model} that raised {error}"


def _has_cause(evidence: Evidence) -> bool:
    is_misplaced = any(isinstance(cause, Misplaced) for cause in evidence.causes)
    return evidence.failure is not None or is_misplaced or any(fault.fatal for fault in evidence.faults)
