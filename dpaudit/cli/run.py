"""``dpaudit run``: a script under ``watch``, with a report however it ends."""

import os
import signal
import sys
import threading
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec

from rich.console import Console

from dpaudit.api.session import Session
from dpaudit.cli import output, script
from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.report import wording
from dpaudit.report.records import Call, NotChecked


def main(args: Namespace) -> ExitStatus:
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    _check_script(words, args.module)
    if args.ranks and not args.status_file:
        from dpaudit.cli.launch import launch

        return launch(args)
    return _Run(args).run(words)


def _check_script(words: list[str], is_module: bool) -> None:
    if not words:
        raise UsageError("name a script, or a module after -m: dpaudit run --gpus 4 train.py")
    name = words[0]
    if is_module:
        script.search_first(os.getcwd())
        package = name.partition(".")[0]  # looking further would run the package before the GPUs exist
        if not package or find_spec(package) is None:
            raise UsageError(f"no module named {name!r}")
    elif not os.access(name, os.R_OK):
        hint = f"; leave out {name!r} and name the script alone" if name.startswith(("python", "torchrun")) else ""
        raise UsageError(f"cannot open {name!r}: no such readable file{hint}")


class _Stop(BaseException):
    """Unwinds the script, past its ``except Exception``."""


class _Run:
    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.session = Session(ignore=args.ignore, fail_on=args.fail_on)
        self.console = Console(file=sys.stderr, highlight=False, markup=False, emoji=False)  # stdout is the script's
        self.process = os.getpid()
        self.saving = threading.RLock()
        self.calls = 0
        self.ending = ""  # why the script did not reach its end
        self.failed = False
        self.finishing = False
        self.shown: set[str] = set()

    def run(self, words: list[str]) -> ExitStatus:
        from dpaudit.api.watch import Watcher

        self.session.on_change.append(self.save_progress)
        if self.console.is_terminal:
            self.session.on_change.append(self.show_progress)
        self.session.on_call.append(self.count_call)
        self.save_progress()  # so that a killed job never leaves an earlier run's report
        signal.signal(signal.SIGTERM, self.terminate)
        try:
            with Watcher(self.session, self.args.gpus, self.args.check_ops, self.args.steps):
                script.run_as_main(words[0], words[1:], self.args.module)
        except BaseException as error:
            if os.getpid() != self.process or isinstance(error, UsageError):
                raise
            self.note_ending(error)
        return self.finish() if os.getpid() == self.process else ExitStatus.OK  # a forked child has no report

    def note_ending(self, error: BaseException) -> None:
        if isinstance(error, _Stop) or (isinstance(error, SystemExit) and error.code in (0, None)):
            return
        self.failed = True
        if not isinstance(error, SystemExit):
            script.print_traceback(error)
            interrupted = isinstance(error, KeyboardInterrupt)
            self.ending = "it was interrupted" if interrupted else f"it raised {type(error).__name__}"
        elif isinstance(error.code, int):
            self.ending = f"it exited with status {error.code}"
        else:
            print(error.code, file=sys.stderr)
            self.ending = "it exited with status 1"

    def count_call(self) -> None:
        self.calls += 1
        if self.ending:  # the script caught _Stop and went on
            status = ExitStatus.SCRIPT_FAILED
            try:
                status = self.finish()
            finally:
                os._exit(status)
        if self.calls == self.args.steps:
            self.ending = f"--steps ended it after {wording.count(self.calls, 'audited call')}"
            raise _Stop
        if self.calls == 1:
            self.save_progress()

    def terminate(self, number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second signal, or one in a forked child, acts as usual
        if os.getpid() != self.process:
            signal.raise_signal(number)
        if not self.finishing:
            self.ending, self.failed = "it received SIGTERM", True
            raise _Stop

    def show_progress(self) -> None:
        """A long run may be stopped once it has found something."""
        found = {finding.rule for finding in self.session.report().findings if finding.severity != "info"}
        if found - self.shown:
            self.console.print(f"dpaudit has found {wording.listing(sorted(found))}; Ctrl-C prints the report")
        self.shown = found

    def save_progress(self) -> None:
        from dpaudit.distributed.job import is_reporter

        path = self.args.json
        if path and is_reporter() and os.getpid() == self.process and (path.is_file() or not path.exists()):
            with self.saving, suppress(UsageError):  # a full disk must not end the training; the last write tells
                if self.finishing:  # a thread of the script's must not replace the final report
                    return
                report = self.session.report()
                unfinished = NotChecked("the rest of the script", "it was still running when this was written")
                output.write(path, replace(report, not_checked=(*report.not_checked, unfinished)).to_json() + "\n")

    def finish(self) -> ExitStatus:
        from dpaudit.distributed.job import is_reporter

        self.finishing = True
        with suppress(OSError, ValueError):  # the script may have closed it
            sys.stdout.flush()
        if self.failed:
            self.session.skip("the rest of the script", self.ending)
        status = ExitStatus.SCRIPT_FAILED if self.failed else ExitStatus.OK
        if is_reporter():
            status = max(status, self.publish())
        if self.args.status_file and not self.failed:
            # The launcher would take any other status for a crash, and stop the other ranks.
            if status:
                self.args.status_file.write_text(str(status.value))
            return ExitStatus.OK
        return status

    def publish(self) -> ExitStatus:
        remarks = [f"The script did not run to its end: {self.ending}."] if self.ending and not self.failed else []
        if not self.session.report().calls and not self.failed:
            hint = "" if self.args.gpus else " If it wraps its model only when it sees several GPUs, add --gpus 2."
            remarks.append(f"The script called no DataParallel or DistributedDataParallel model.{hint}")
            if self.args.check_ops:
                self.session.put_call("operations", Call("the script", runner="devices", training=True))
        report = self.session.report()
        status = output.status_of(report, self.args.fail_on)
        try:
            with self.saving:
                output.save(report, self.args)
        except UsageError as error:
            remarks.append(f"dpaudit run: error: {error}")
            status = ExitStatus.UNUSABLE
        self.console.print("", report, *remarks, sep="\n")
        return status
