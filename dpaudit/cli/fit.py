"""``dpaudit fit``: each GPU's peak memory, for a script that is too large to run here."""

import os
import sys
from argparse import Namespace

from dpaudit.cli import output
from dpaudit.cli.command_line import script_of
from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.cli.progress import Progress
from dpaudit.cli.run import isolation_of, publish, python_flags
from dpaudit.fit import search
from dpaudit.fit.driver import Request, forecast_script
from dpaudit.processes.supervisor import Outcome
from dpaudit.report.ignoring import Ignore


def main(args: Namespace) -> ExitStatus:
    """Run the forecast or the search, print and save its report, and return the exit status."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("it starts the ranks itself: leave out torchrun, and give --ranks")
    script = script_of(args)
    request = Request(
        args.gpus,
        args.ranks,
        args.card,
        args.memory,
        args.longest,
        Ignore(args.ignore),
        isolation_of(args),
        python_flags(),
        args.time_budget,
    )
    if not search.has_placeholder(script):
        with Progress(args, "running the script with its large operations skipped") as progress:
            outcome = forecast_script(script, request, progress)
    elif request.capacity is None:
        raise UsageError(f"to find the largest value for {search.PLACEHOLDER}, give --card or --memory")
    else:
        outcome = search.largest_that_fits(script, request, _show_run)
    return max(ExitStatus.SCRIPT_FAILED if outcome.failed else ExitStatus.OK, publish(outcome.report, args))


def _show_run(value: int, outcome: Outcome) -> None:
    result = "the script failed" if outcome.failed else outcome.report.compared
    output.emit(f"dpaudit: with {value}, {result}\n", sys.stderr)
