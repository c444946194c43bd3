"""``dpaudit compare``: a script on several devices and on one, with the same batches and weights."""

import os
from argparse import Namespace

from dpaudit.cli.command_line import script_of
from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.cli.progress import Progress
from dpaudit.cli.run import isolation_of, plan_of, publish, python_flags
from dpaudit.compare.driver import Comparison


def main(args: Namespace) -> ExitStatus:
    """Run the comparison, print and save its report, and return the exit status."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("it starts both runs itself: write `dpaudit compare -- torchrun ...`, or give --ranks")
    script, plan = script_of(args), plan_of(args)
    with Progress(args) as progress:
        outcome = Comparison(
            script,
            plan,
            args.ranks,
            args.one_device_args,
            python_flags(),
            progress,
            progress.stepped,
            isolation_of(args),
            args.seed,
            progress.waiting,
        ).run()
    return max(ExitStatus.SCRIPT_FAILED if outcome.failed else ExitStatus.OK, publish(outcome.report, args))
