"""Adds what isolation did to a job's report, and shows its refusals while the job runs. Does not import torch."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from dpaudit.isolation.messages import FatalRefusal
from dpaudit.isolation.run import IsolatedRun
from dpaudit.processes.merging import script_cut_short
from dpaudit.report import skip_codes
from dpaudit.report.redaction import redact_results
from dpaudit.report.report import Report

_EARLY_ENDS = skip_codes.SCRIPT_CUT_SHORT, skip_codes.PROCESS_CUT_SHORT


def show_new_refusals(run: IsolatedRun, script_arguments: Sequence[str]) -> None:
    """Print the refusals since the last call. The script may catch the error, and wait to try again."""
    for entry in redact_results(Report(not_checked=tuple(run.new_refusals())), script_arguments).not_checked:
        with suppress(OSError):  # the terminal has hung up
            print(f"dpaudit: {entry}", file=sys.stderr, flush=True)


def with_isolation(report: Report, run: IsolatedRun, fatal_refusal: FatalRefusal | None) -> Report:
    """Return the report with the run's record and refusals.

    A refusal that ended the script explains every early end. It is only a limit if it came after the training, as a
    final upload does.
    """
    entries = list(report.not_checked)
    if fatal_refusal:
        entries = [entry for entry in entries if entry.code not in _EARLY_ENDS]
        is_after_training = fatal_refusal.is_final and report.calls
        entries.append(script_cut_short(fatal_refusal.reason, "limit" if is_after_training else "inconclusive"))
    return replace(report, not_checked=(*run.refusals(), *entries), isolation=run.summary())
