"""``dpaudit show``: prints a saved report, and can turn it into a page."""

import sys
from argparse import Namespace
from pathlib import Path

from dpaudit.cli import output
from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.report.ignoring import Ignore, with_ignored
from dpaudit.report.report import Report

# A report is bounded in size, far below this. Parsing a data set that was named by mistake could use up all memory.
MAX_REPORT_BYTES = 256 * 2**20


def main(args: Namespace) -> ExitStatus:
    """Print the report, and return the exit status that its findings give."""
    report = with_ignored(_open_report(args.report), Ignore(args.ignore))
    output.show(report, sys.stdout)
    output.save(report, args)
    return output.status_of(report, args.fail_on)


def _open_report(path: Path) -> Report:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_REPORT_BYTES + 1)
        if len(content) > MAX_REPORT_BYTES:
            raise ValueError(f"not a dpaudit report: it is larger than {MAX_REPORT_BYTES // 2**20} MiB")
        return Report.from_json(content)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise UsageError(f"cannot read {path}: it does not fit in memory") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
