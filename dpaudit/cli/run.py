"""``dpaudit run``: a script and all its processes under ``watch``, with a report however it ends."""

import sys
from argparse import Namespace
from contextlib import nullcontext

from dpaudit.cli import output
from dpaudit.cli.command_line import script_of
from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.cli.progress import Progress
from dpaudit.isolation.run import IsolationOptions, isolated_run
from dpaudit.processes.no_calls import explain_no_calls
from dpaudit.processes.plan import Jumps, Plan
from dpaudit.processes.supervisor import run_job
from dpaudit.report.ignoring import Ignore
from dpaudit.report.report import Report


def main(args: Namespace) -> ExitStatus:
    """Run the job, print and save its report, and return the exit status."""
    script, plan = script_of(args), plan_of(args)
    isolation = isolated_run(isolation_of(args), may_be_rank=not args.ranks) if args.quick else nullcontext()
    with isolation as isolated, Progress(args) as progress:
        outcome = run_job(script, plan, ranks=args.ranks, isolated=isolated, flags=python_flags(), on_progress=progress)
    status = ExitStatus.SCRIPT_FAILED if outcome.failed else ExitStatus.OK
    if not outcome.reports:
        return status
    return max(status, publish(explain_no_calls(outcome.report, plan), args))


def plan_of(args: Namespace) -> Plan:
    """Return the options that every process of the job needs."""
    if args.time_budget and not args.quick:
        raise UsageError("--time-budget is for --quick; to end a whole run early, give --steps")
    quick = Jumps(args.time_budget) if args.quick else None
    return Plan(args.gpus, args.check_ops, args.steps, Ignore(args.ignore), quick=quick, log=args.log)


def isolation_of(args: Namespace) -> IsolationOptions:
    """Return what the command's options say about isolation."""
    return IsolationOptions(enabled=not args.no_isolation, allow_network=args.allow_network)


def python_flags() -> list[str]:
    """Return the interpreter's flags, such as the ``-u`` of ``python -u -m dpaudit``, for the script to inherit.

    ``-I`` and ``-E`` are left out, as they would keep dpaudit out of the script's process.
    """
    python_arguments = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return (
        [flag for flag in python_arguments[:-2] if flag not in ("-I", "-E")]
        if python_arguments[-2:] == ["-m", "dpaudit"]
        else []
    )


def publish(report: Report, args: Namespace) -> ExitStatus:
    """Save the report, print it to stderr (stdout is the script's), and return its exit status."""
    status, save_error = output.status_of(report, args.fail_on), ""
    try:
        output.save(report, args)
    except UsageError as error:
        save_error = f"dpaudit {args.command}: error: {error}\n"
        status = ExitStatus.UNUSABLE
    output.emit("\n", sys.stderr)
    output.show(report, sys.stderr, brief=not args.verbose)
    output.emit(save_error, sys.stderr)
    return status
