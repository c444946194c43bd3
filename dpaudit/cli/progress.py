"""What a long job shows while it runs. The script writes to the same terminal, and may be drawing a bar there."""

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
_ABOVE = "\x1bD\x1b[A\x1b7\x1b[L\r{}\x1b8\x1b[B"


def say(text: str) -> None:
    """Put a line on the terminal, and leave the one that is being written as it is."""
    with suppress(OSError):
        text = f"dpaudit: {text}"[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1]
        sys.stderr.write(f"{text}\n" if os.environ.get("TERM") == "dumb" else _ABOVE.format(text))
        sys.stderr.flush()


class Progress:
    """Keeps the JSON file up to date. As a block, it also tells a terminal how far the job is, ever more rarely."""

    def __init__(self, args: Namespace, stage: str = "the script has called no parallel model yet") -> None:
        self._path = args.json
        self._saved: object = None
        self._reports = True
        self._stage, self._steps = stage, ""
        self._found: set[str] = set()
        self._done = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> "Progress":
        self._ticker.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._ticker.join()

    def __call__(self, outcome: Outcome) -> None:
        report, self._reports = outcome.report, outcome.reports
        if not outcome.reports:
            return
        news = report.findings, report.not_checked, len(report.calls), time.monotonic() // RECOUNT
        if self._path and news != self._saved and (self._path.is_file() or not self._path.exists()):
            self._saved = news
            with suppress(UsageError):  # a full disk must not end the training; the last write tells
                output.write(self._path, report.to_json() + "\n")
        if report.calls:
            self._stage = f"{wording.count(sum(call.count for call in report.calls), 'call')} audited"
        found = {finding.rule for finding in report.findings if finding.severity != "info"}
        if found - self._found and sys.stderr.isatty():
            say(f"found {wording.listing(sorted(found))}; Ctrl-C prints the report")
        self._found = found

    def stepped(self, on_many: int, on_one: int) -> None:
        """How far the two runs of a comparison are."""
        self._steps = f"step {on_many} on several devices, step {on_one} on one" if on_many else ""

    def swept(self, done: int, total: int) -> None:
        self._steps = f"{done} of {total} settings tried"

    def _tick(self) -> None:
        began, pause = time.monotonic(), FIRST
        while sys.stderr.isatty() and not self._done.wait(pause):
            if self._reports:
                say(f"{time.monotonic() - began:.0f} s, {self._steps or self._stage}")
            pause = min(1.5 * pause, LONGEST)
