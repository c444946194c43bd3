"""``dpaudit compare``: a script on several devices and on one, with the same batches and weights."""

import os
import sys
import time
from argparse import Namespace

from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.cli.run import Progress, plan_of, publish, python_flags, script_of
from dpaudit.compare.runs import Comparison

SHOWN_EVERY = 5.0  # seconds; the script's own output goes to the same terminal


def main(args: Namespace) -> ExitStatus:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("it starts both runs itself: leave out torchrun, and give --ranks")
    on_steps = _Steps() if sys.stderr.isatty() else None
    outcome = Comparison(
        script_of(args), plan_of(args), args.ranks, args.one_device_args, python_flags(), Progress(args), on_steps
    ).run()
    return max(ExitStatus.SCRIPT_FAILED if outcome.failed else ExitStatus.OK, publish(outcome.report, args))


class _Steps:
    def __init__(self) -> None:
        self._shown, self._when = (0, 0), -SHOWN_EVERY

    def __call__(self, recorded: int, followed: int) -> None:
        if (recorded, followed) != self._shown and time.monotonic() > self._when + SHOWN_EVERY:
            self._shown, self._when = (recorded, followed), time.monotonic()
            print(f"dpaudit: step {recorded} on several devices, step {followed} on one", file=sys.stderr)
