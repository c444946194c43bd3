"""Words a crash that one device does not have. Does not import torch."""

from dpaudit.compare.evidence import Crash
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding


def only_on_several(crash: Crash, many: str) -> Finding:
    """Return the finding, under the rule of its cause where the exception shows one. ``many`` is as in "2 ranks"."""
    rule, cause = "wrapper-misuse", ""
    if crash.other_key:
        cause = f"the dict has `{crash.other_key}`: the two names differ by the wrapper's `module.`"
        fix = "take all names from the model itself, which is `model.module`, and not some from the wrapper"
    elif crash.inner_attribute:
        cause = f"the model has `{crash.inner_attribute}`, and the wrapper around it does not"
        fix = f"use `model.module.{crash.inner_attribute}`, or keep a variable for the model before it is wrapped"
    else:
        rule, fix = "output-mismatch", "look in the traceback for what depends on the rank, its shard or the world size"
    return finding(
        rule,
        f"the script fails on {many}, and not on one device: {crash.error}",
        severity="error",
        location=crash.location,
        notes=[cause],
        help=fix,
    )
