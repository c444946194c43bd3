"""``dpaudit run``: a script and all its processes under ``watch``, with a report however it ends."""

import os
import sys
from argparse import Namespace
from contextlib import nullcontext
from importlib.util import find_spec

from dpaudit.cli import output
from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.cli.progress import Progress
from dpaudit.core import options
from dpaudit.isolation.run import IsolationOptions, isolated_run
from dpaudit.processes.no_calls import explain_no_calls
from dpaudit.processes.plan import Plan, Script
from dpaudit.processes.script import search_first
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


def script_of(args: Namespace) -> Script:
    """Return the script or module that the command names, with its arguments. Raises UsageError if it cannot run."""
    command_line = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not command_line:
        raise UsageError(f"name a script, or a module after -m: dpaudit {args.command} --gpus 4 train.py")
    if args.ranks and "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("torchrun has started the ranks already; leave out --ranks")
    name = command_line[0]
    if args.module:
        search_first(os.getcwd())
        package = name.partition(".")[0]  # looking further would run the package
        if not package or find_spec(package) is None:
            raise UsageError(f"no module named {name!r}")
    elif not os.access(name, os.R_OK):
        raise UsageError(f"cannot open {name!r}: no such readable file{_hint_for(name)}")
    elif os.path.isdir(name) and not os.path.exists(os.path.join(name, "__main__.py")):
        raise UsageError(f"{name!r} is not a script, and has no __main__.py")
    else:
        try:
            options.refuse_notebook(name)
        except ValueError as error:
            raise UsageError(error) from None
    return Script(name, tuple(command_line[1:]), args.module)


def _hint_for(command: str) -> str:
    """Return advice for a launcher that was typed in the script's place, or an empty string."""
    modules = {"torchrun": "torch.distributed.run", "accelerate": "accelerate.commands.accelerate_cli"}
    if command in modules:
        return f"; write -m {modules[command]} in its place"
    return f"; leave out {command!r} and name the script alone" if command.startswith("python") else ""


def plan_of(args: Namespace) -> Plan:
    """Return the options that every process of the job needs."""
    return Plan(args.gpus, args.check_ops, args.steps, Ignore(args.ignore), quick=args.quick, log=args.log)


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
