"""``dpaudit run``: a script and all its processes under ``watch``, with a report however it ends."""

import os
import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec

from dpaudit.cli import output
from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.cli.progress import Progress
from dpaudit.processes.plan import Plan, Script
from dpaudit.processes.script import search_first
from dpaudit.processes.supervisor import run_job
from dpaudit.report.ignoring import Ignore
from dpaudit.report.records import Call, NotChecked
from dpaudit.report.report import Report


def main(args: Namespace) -> ExitStatus:
    script, plan = script_of(args), replace(plan_of(args), private_files=args.quick)
    with Progress(args) as progress:
        outcome = run_job(script, plan, ranks=args.ranks, flags=python_flags(), on_progress=progress)
    status = ExitStatus.SCRIPT_FAILED if outcome.failed else ExitStatus.OK
    if not outcome.reports:
        return status
    report = outcome.report
    if not report.calls and not report.undecided:
        report = _without_calls(report, args)
    return max(status, publish(report, args))


def script_of(args: Namespace) -> Script:
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise UsageError(f"name a script, or a module after -m: dpaudit {args.command} --gpus 4 train.py")
    if args.ranks and "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("torchrun has started the ranks already; leave out --ranks")
    name = words[0]
    if args.module:
        search_first(os.getcwd())
        package = name.partition(".")[0]  # looking further would run the package
        if not package or find_spec(package) is None:
            raise UsageError(f"no module named {name!r}")
    elif not os.access(name, os.R_OK):
        raise UsageError(f"cannot open {name!r}: no such readable file{_hint_for(name)}")
    elif os.path.isdir(name) and not os.path.exists(os.path.join(name, "__main__.py")):
        raise UsageError(f"{name!r} is not a script, and has no __main__.py")
    return Script(name, tuple(words[1:]), args.module)


def _hint_for(command: str) -> str:
    modules = {"torchrun": "torch.distributed.run", "accelerate": "accelerate.commands.accelerate_cli"}
    if command in modules:
        return f"; write -m {modules[command]} in its place"
    return f"; leave out {command!r} and name the script alone" if command.startswith("python") else ""


def plan_of(args: Namespace) -> Plan:
    return Plan(args.gpus, args.check_ops, args.steps, Ignore(args.ignore), quick=args.quick)


def python_flags() -> list[str]:
    """Those of ``python -u -m dpaudit``, but for the ones that would keep dpaudit out of the script's process."""
    before = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return [flag for flag in before[:-2] if flag not in ("-I", "-E")] if before[-2:] == ["-m", "dpaudit"] else []


def _without_calls(report: Report, args: Namespace) -> Report:
    if args.check_ops:
        return replace(report, calls=(Call("the script", runner="devices", training=True),))
    hint = "" if args.gpus else "; if it wraps its model only when it sees several GPUs, add --gpus 2"
    skip = NotChecked("the script", f"it called no DataParallel or DistributedDataParallel model{hint}", "inconclusive")
    return replace(report, not_checked=(*report.not_checked, skip))


def publish(report: Report, args: Namespace) -> ExitStatus:
    """Write the report's files, and print it to stderr, as stdout is the script's."""
    status, remarks = output.status_of(report, args.fail_on), []
    try:
        output.save(report, args)
    except UsageError as error:
        remarks.append(f"dpaudit {args.command}: error: {error}")
        status = ExitStatus.UNUSABLE
    with suppress(OSError):  # the terminal has hung up
        print(file=sys.stderr)
        output.show(report, sys.stderr, brief=not args.verbose)
        sys.stderr.writelines(f"{remark}\n" for remark in remarks)
    return status
