"""``dpaudit show``: a saved report."""

import sys
from argparse import Namespace
from dataclasses import replace

from dpaudit.cli import output
from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.report.ignoring import Ignore, Ignored
from dpaudit.report.report import Report


def main(args: Namespace) -> ExitStatus:
    try:
        report = Report.from_json(args.report.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {args.report}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{args.report}: {error}") from None
    if args.html and args.html.resolve() == args.report.resolve():
        raise UsageError(f"--html would overwrite the report {args.report}; name another file")
    ignored = Ignored(Ignore(args.ignore))
    ignored.add(report.ignored)
    kept = tuple(finding for finding in report.findings if finding not in ignored)
    report = replace(report, findings=kept, ignored=ignored.findings)
    output.show(report, sys.stdout)
    output.save(report, args)
    return output.status_of(report, args.fail_on)
