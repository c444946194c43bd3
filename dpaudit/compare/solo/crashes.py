"""Finds out whether one device has the crash that ended the run on several. Does not import torch."""

from dataclasses import replace

from dpaudit.compare.evidence import Evidence
from dpaudit.compare.solo.metrics import Run
from dpaudit.compare.solo.task import Task

SPARE_STEPS = 2  # the step that crashed, and one by which the ranks may have been ahead


def settled(evidence: Evidence, devices: int, run: Run) -> Evidence:
    """Return the evidence with its crash marked, if one device gets further than the ranks did, or to the end."""
    if evidence.crash is None or devices == 1:
        return evidence
    # With one rank's batch size, one device takes a step for each rank.
    (outcome,) = run(Task(most_steps=(evidence.crash.steps + SPARE_STEPS) * devices))
    if (wanted := outcome.observed.devices) > devices:  # the solo run was spared by getting one in their place
        return replace(evidence, crash=replace(evidence.crash, lacking_devices=wanted))
    return replace(evidence, crash=replace(evidence.crash, spares_one_device=not outcome.has_failed))
