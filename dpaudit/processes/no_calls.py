"""The verdict on a job that called no parallel model. Does not import torch."""

from dataclasses import replace

from dpaudit.processes.plan import Plan
from dpaudit.report.records import Call, NotChecked
from dpaudit.report.report import Report


def explain_no_calls(report: Report, plan: Plan) -> Report:
    """Return the report, made inconclusive if it lists no call and does not yet say why.

    With the operation checks on, the script itself counts as the audited call.
    """
    if report.calls or report.undecided:
        return report
    if plan.check_ops:
        return replace(report, calls=(Call("the script", runner="devices", training=True),))
    hint = "" if plan.gpus else "; if it wraps its model only when it sees several GPUs, add --gpus 2"
    skip = NotChecked("the script", f"it called no DataParallel or DistributedDataParallel model{hint}", "inconclusive")
    return replace(report, not_checked=(*report.not_checked, skip))
