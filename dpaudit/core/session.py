"""Collects calls and findings, from any thread, into one report of bounded size. Does not import torch."""

import logging
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from dpaudit.core import frames, guard, options
from dpaudit.core.torch_private import lookup
from dpaudit.report.ignoring import Ignore, Ignored, with_faulty_comment_noted
from dpaudit.report.records import SEVERITIES, Call, Finding, Layer, NotChecked, NotCheckedKind
from dpaudit.report.redaction import with_source_redacted
from dpaudit.report.report import AuditError, AuditWarning, Report
from dpaudit.report.terminal import finding_text

__tracebackhide__ = True

logger = logging.getLogger("dpaudit")

MAX_ENTRIES = 1000  # of findings, of kinds of call and of skipped checks


class Session:
    """The growing report of one audit, with the options that say which findings to ignore, warn of or raise."""

    def __init__(
        self,
        *,
        ignore: str | Iterable[str] | None = (),
        on_finding: str = "record",
        fail_on: str = "warning",
    ) -> None:
        lookup.check_required()
        self._began = time.monotonic()
        self.ignored = Ignored(Ignore(ignore))
        self.on_finding = options.choice("on_finding", on_finding, ("warn", "raise", "record"))
        self.fail_on = options.choice("fail_on", fail_on, options.FAIL_LEVELS)
        self.layers: tuple[Layer, ...] = ()
        self.compared = ""  # see Results.compared
        self.on_change: list[Callable[[], None]] = []  # after each new finding
        self.on_call: list[Callable[[], None]] = []  # after each audited call; may raise to end the run
        self._lock = threading.RLock()
        self._findings: dict[Hashable, Finding] = {}
        self._calls: dict[Hashable, Call] = {}
        self._counts: Counter[Hashable] = Counter()
        self._not_checked: dict[NotChecked, None] = {}
        self._is_split: dict[str, bool] = {}  # for each model, whether any call of it was
        self._warned_undecided = False
        self._awaited: set[NotChecked] = set()  # see `skip_for_now`
        self._names: WeakKeyDictionary[object, str] = WeakKeyDictionary()
        self._taken_names: set[str] = set()

    @property
    def ignore(self) -> Ignore:
        return self.ignored.ignore

    @ignore.setter
    def ignore(self, ignore: Ignore) -> None:
        self.ignored.ignore = ignore

    def take_options_of(self, other: "Session") -> None:
        """Copy ``ignore``, ``on_finding`` and ``fail_on`` from another session."""
        self.ignore, self.on_finding, self.fail_on = other.ignore, other.on_finding, other.fail_on

    def after_fork(self) -> None:
        """Forget the parent's results in a forked child, and replace the lock, whose holder may not exist there."""
        self._lock = threading.RLock()
        self._findings, self._not_checked, self._is_split = {}, {}, {}
        self.ignored = Ignored(self.ignore)
        self._counts.clear()

    def model_name(self, model: Any) -> str:
        """Return the model's name in the report, which stays the same once it is chosen."""
        from dpaudit.core.naming import name_for  # it imports torch

        with self._lock:
            if model not in self._names:
                self._names[model] = name_for(model, self._taken_names)
                self._taken_names.add(self._names[model])
            return self._names[model]

    def put_call(self, key: Hashable, call: Call) -> None:
        """Add or replace a kind of call, with its count."""
        with self._lock:
            if key not in self._calls and len(self._calls) >= MAX_ENTRIES:
                self.skip("further kinds of call", f"a report lists at most {MAX_ENTRIES}")
                return
            self.note_split(call)
            self._calls[key] = call
            self._counts[key] = call.count

    def note_split(self, call: Call) -> None:
        """Note whether an audited call was split. A model that never is makes the verdict inconclusive."""
        with self._lock:
            self._is_split[call.model] = self._is_split.get(call.model, False) or not call.is_unsplit

    def repeat_call(self, key: Hashable) -> None:
        """Count one more call of a kind that is already listed."""
        with self._lock:
            if key in self._calls:
                self._counts[key] += 1

    def call_done(self) -> None:
        """Run the ``on_call`` listeners, which may raise to end the run."""
        for listener in self.on_call:
            listener()

    def note(self, *skips: NotChecked) -> None:
        """Add entries to ``not_checked``."""
        with self._lock:
            for skip in skips:
                # Limits must not crowd out what decides the verdict.
                if len(self._not_checked) < MAX_ENTRIES * (1 if skip.kind == "limit" else 2):
                    self._not_checked[skip] = None

    def skip(self, what: str, reason: str, kind: NotCheckedKind = "limit") -> None:
        """Add one entry to ``not_checked``, from its fields."""
        self.note(NotChecked(what, reason, kind))

    def skip_for_now(self, skip: NotChecked) -> None:
        """Add an entry that the script's next actions may have withdrawn. It is reported, but not warned of."""
        with self._lock:
            self._awaited.add(skip)
            self.note(skip)

    def guarded(self, what: str) -> AbstractContextManager[None]:
        """Return a context in which an error of dpaudit's goes to ``not_checked``, and does not stop the user's run."""
        return guard.guarded(what, self.note)

    def record(self, findings: Iterable[Finding]) -> list[Finding]:
        """Keep the findings and return those that are new. Equal findings merge their ranks."""
        if new := self.suppose(*findings):
            self._changed()
        return new

    def suppose(self, *findings: Finding) -> list[Finding]:
        """Record provisional findings, which the script's next actions may have withdrawn. No listener is told."""
        new = []
        with self._lock:
            for finding in findings:
                room = MAX_ENTRIES * (1 if finding.severity == "info" else 2)  # as in `note`
                if known := self._findings.get(key := _cause(finding)):
                    self._findings[key] = replace(known, ranks=tuple(sorted({*known.ranks, *finding.ranks})))
                elif finding not in self.ignored and len(self._findings) < room:
                    self._findings[key] = with_faulty_comment_noted(finding)
                    new.append(self._findings[key])
        return new

    def withdraw(self, *entries: Finding | NotChecked) -> None:
        """Remove findings or ``not_checked`` entries that no longer hold."""
        with self._lock:
            before = len(self._findings)
            for entry in entries:
                if isinstance(entry, Finding):
                    self._findings.pop(_cause(entry), None)
                    self.ignored.discard(entry)
                else:
                    self._not_checked.pop(entry, None)
        if len(self._findings) != before:
            self._changed()

    def _changed(self) -> None:
        for listener in self.on_change:
            listener()

    def announce(self, new: list[Finding]) -> None:
        """Log new findings, then warn or raise as ``on_finding`` says, and warn once if inconclusive.

        Call it outside ``guarded``.
        """
        for finding in new:
            logger.info("%s[%s]: %s", finding.severity, finding.rule, finding.message)
        if self.on_finding == "raise" and options.has_failing_finding(Report(tuple(new)), self.fail_on):
            raise AuditError(self.report())
        if self.on_finding != "record":
            for finding in new:
                if finding.severity != "info":
                    _warn("\n" + finding_text(finding))
            if not self._warned_undecided and (report := self.report()).verdict == "inconclusive":
                undecided = [skip for skip in report.undecided if skip not in self._awaited]
                self._warned_undecided = bool(undecided)
                if undecided:
                    _warn(f"the audit is inconclusive so far; not checked: {undecided[0]}")

    def report(self) -> Report:
        """Return the report so far, with its findings sorted by severity."""
        with self._lock:
            findings = sorted(self._findings.values(), key=lambda finding: SEVERITIES.index(finding.severity))
            counted = (replace(call, count=self._counts[key]) for key, call in self._calls.items())
            calls = tuple(sorted(counted, key=lambda call: call.rank or 0))  # ranks report in any order
            unsplit = (_never_split(model) for model, is_split in self._is_split.items() if not is_split)
            skips = tuple(dict.fromkeys([*unsplit, *self._not_checked, *lookup.lost_checks(self._began)]))
            shown, ignored = (tuple(map(with_source_redacted, group)) for group in (findings, self.ignored.findings))
            return Report(shown, calls, skips, self.layers, self.compared, ignored=ignored)


def _cause(finding: Finding) -> Hashable:
    """Return the key under which repeats of a finding merge."""
    place = finding.location and replace(finding.location, source="")  # a report's copy may have been redacted
    return finding.model, finding.rule, finding.severity, finding.path, finding.module, place


def _never_split(model: str) -> NotChecked:
    reason = "no call of it was split; give it a batch of at least 2 samples, on at least 2 replicas"
    return NotChecked(f"{model} on several devices", reason, "inconclusive")


def _warn(text: str) -> None:
    """Issue an AuditWarning that points at the user's line."""
    frame = frames.user_frame(sys._getframe())
    module = frame.f_globals.get("__name__", "<unknown>")
    warnings.warn_explicit(text, AuditWarning, frame.f_code.co_filename, frame.f_lineno, module)
