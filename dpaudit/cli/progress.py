"""Progress lines of a long job. The script writes to the same terminal, and may be drawing a progress bar there."""

import os
import sys
import threading
import time
from argparse import Namespace
from contextlib import suppress

from dpaudit.cli import output
from dpaudit.cli.output import UsageError
from dpaudit.processes.supervisor import Outcome
from dpaudit.report import wording

# In seconds.
FIRST, LONGEST = 2.0, 60.0  # before the first line, and between lines
RECOUNT = 30.0  # counts of calls change all the time, and are not worth a write to the user's disk each

# Make room below, insert a line above the cursor's, write there, and go back to the cursor's column.
_INSERT_LINE_ABOVE = "\x1bD\x1b[A\x1b7\x1b[L\r{}\x1b8\x1b[B"


def say(text: str) -> None:
    """Print a line above the terminal's current one, which is left as it is."""
    with suppress(OSError):
        text = f"dpaudit: {text}"[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1]
        sys.stderr.write(f"{text}\n" if os.environ.get("TERM") == "dumb" else _INSERT_LINE_ABOVE.format(text))
        sys.stderr.flush()


class Progress:
    """A callback for a job's interim outcomes, which keeps the ``--json`` file up to date.

    As a context manager it also prints progress to a terminal, at growing intervals.
    """

    def __init__(self, args: Namespace, stage: str = "the script has called no parallel model yet") -> None:
        self._path = args.json
        self._saved: object = None
        self._is_reporting = True
        self._stage, self._steps = stage, ""
        self._rules_shown: set[str] = set()
        self._done = threading.Event()
        self._ticker = threading.Thread(target=self._print_periodically, daemon=True)

    def __enter__(self) -> "Progress":
        self._ticker.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._ticker.join()

    def __call__(self, outcome: Outcome) -> None:
        report, self._is_reporting = outcome.report, outcome.reports
        if not outcome.reports:
            return
        snapshot = report.findings, report.not_checked, len(report.calls), time.monotonic() // RECOUNT
        if self._path and snapshot != self._saved and (self._path.is_file() or not self._path.exists()):
            self._saved = snapshot
            with suppress(UsageError):  # a full disk must not end the training; the last write tells
                output.write(self._path, report.to_json() + "\n")
        if report.calls:
            self._stage = f"{wording.count(sum(call.count for call in report.calls), 'call')} audited"
        rules = {finding.rule for finding in report.findings if finding.severity != "info"}
        if rules - self._rules_shown and sys.stderr.isatty():
            say(f"found {wording.listing(sorted(rules))}; Ctrl-C prints the report")
        self._rules_shown = rules

    def stepped(self, on_many: int, on_one: int) -> None:
        """Note the optimizer step that each run of a comparison has reached."""
        self._steps = f"step {on_many} on several devices, step {on_one} on one" if on_many else ""

    def waiting(self, reason: str) -> None:
        """Say why the report has to wait. The script's own output has ended, so this also goes to a log."""
        self._stage, self._steps = reason, ""
        if self._is_reporting:
            with suppress(OSError):
                print(f"dpaudit: {reason}", file=sys.stderr, flush=True)

    def swept(self, done: int, total: int) -> None:
        """Note how many of a sweep's settings have been audited."""
        self._steps = f"{done} of {total} settings tried"

    def _print_periodically(self) -> None:
        began, pause = time.monotonic(), FIRST
        while sys.stderr.isatty() and not self._done.wait(pause):
            if self._is_reporting:
                say(f"{time.monotonic() - began:.0f} s, {self._steps or self._stage}")
            pause = min(1.5 * pause, LONGEST)
