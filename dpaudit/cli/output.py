"""What the commands leave behind: files and an exit status."""

import io
import os
from argparse import Namespace
from enum import IntEnum
from pathlib import Path
from typing import TextIO

from rich.console import Console, Group

from dpaudit.core import options
from dpaudit.report import terminal
from dpaudit.report.report import Report


class ExitStatus(IntEnum):
    OK = 0
    FINDINGS = 1
    UNUSABLE = 2  # wrong usage, an inconclusive audit, or nothing to audit
    SCRIPT_FAILED = 3


class UsageError(Exception):
    """Shown as one message, without a traceback."""


def status_of(report: Report, fail_on: str) -> ExitStatus:
    if options.has_failing_finding(report, fail_on):
        return ExitStatus.FINDINGS
    is_audited = report.calls or report.findings or report.compared
    return ExitStatus.OK if is_audited and not options.fails(report, fail_on) else ExitStatus.UNUSABLE


def show(report: Report, stream: TextIO, *, brief: bool = False) -> None:
    """Print a report, with escapes for what the stream's encoding lacks."""
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    if (console := Console(file=stream)).is_terminal:
        console.print(Group(*terminal.renderables(report, brief=brief)))
    else:
        print(terminal.log_text(report, brief=brief), file=stream, flush=True)


def save(report: Report, args: Namespace) -> None:
    if args.json:
        write(args.json, report.to_json() + "\n")
    if args.html:
        write(args.html, report.to_html())


def write(path: Path, text: str) -> None:
    """Replace a file in one step, so that a reader or a kill never meets half of it."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            path.write_text(text, encoding="utf-8")
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
