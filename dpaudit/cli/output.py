"""The output of the commands: printed text, report files and the exit status."""

import errno
import io
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import TextIO

from rich.console import Console, Group, RenderableType

from dpaudit.core import files, options
from dpaudit.report import terminal
from dpaudit.report.report import Report

_CLOSED_PIPE = (errno.EPIPE, errno.EINVAL)  # Windows gives the latter


class ExitStatus(IntEnum):
    """The exit status of every command."""

    OK = 0
    FINDINGS = 1
    UNUSABLE = 2  # wrong usage, an inconclusive audit, or nothing to audit
    SCRIPT_FAILED = 3


class UsageError(Exception):
    """A mistake in the command or its input. It is shown as one message, without a traceback."""


def status_of(report: Report, fail_on: str) -> ExitStatus:
    """Return the exit status for a report. One in which nothing was audited is no pass."""
    if options.has_failing_finding(report, fail_on):
        return ExitStatus.FINDINGS
    is_audited = report.calls or report.findings or report.compared
    return ExitStatus.OK if is_audited and not options.fails(report, fail_on) else ExitStatus.UNUSABLE


def emit(text: str, stream: TextIO | None) -> None:
    """Write and flush text. If the reader has closed the pipe, as ``head`` does, drop this and all later output.

    Another failure, such as a full disk, raises UsageError, unless it is of stderr, where nobody could be told.
    """
    if stream is None or stream.closed:
        return
    with _handling_write_errors(stream):
        stream.write(text)
        stream.flush()


@contextmanager
def _handling_write_errors(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if error.errno not in _CLOSED_PIPE and stream is not sys.stderr:
            raise UsageError(f"cannot write the output: {error.strerror}") from None


def emit_styled(stream: TextIO, *parts: RenderableType) -> None:
    """Render for the stream, in colour if it is a terminal, and ``emit`` the result."""
    console = Console(file=stream)
    # An old Windows console takes colours by system calls, not in the text.
    if console.legacy_windows and console.is_terminal:
        console.print(*parts)
        return
    with _handling_write_errors(stream), console.capture() as captured:  # rich flushes the stream as the block ends
        console.print(*parts)
    emit(captured.get(), stream)


def show(report: Report, stream: TextIO, *, brief: bool = False) -> None:
    """Print a report, with escapes for what the stream's encoding lacks."""
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    if Console(file=stream).is_terminal:
        emit_styled(stream, Group(*terminal.renderables(report, brief=brief)))
    else:
        emit(terminal.log_text(report, brief=brief) + "\n", stream)


def save(report: Report, args: Namespace) -> None:
    """Write the files that ``--json`` and ``--html`` name."""
    if args.json:
        write(args.json, report.to_json() + "\n")
    if args.html:
        write(args.html, report.to_html())


def write(path: Path, text: str) -> None:
    """Replace a file atomically, so that neither a reader nor a kill meets half of it."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            with suppress(BrokenPipeError):
                path.write_text(text, encoding="utf-8")
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        try:
            draft.write_text(text, encoding="utf-8")
            files.when_free(draft.replace, path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
