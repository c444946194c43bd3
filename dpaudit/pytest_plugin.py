"""The pytest plugin. Every pytest run loads it, so it imports torch only when it is asked to audit."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

import dpaudit
from dpaudit.core import options
from dpaudit.core.environment import VISIBLE
from dpaudit.core.project_settings import project_settings
from dpaudit.report import wording
from dpaudit.report.ignoring import Ignore
from dpaudit.report.records import Finding, NotChecked, Results

if TYPE_CHECKING:
    from dpaudit.api.watch import Watcher
    from dpaudit.core.session import Session

_NAME = "dpaudit-suite"
_MARKER_OPTIONS = ("gpus", "ignore", "fail_on", "check_ops")
_MOST_REMARKS = 20


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("dpaudit").addoption
    add(
        "--dpaudit-gpus",
        type=int,
        metavar="N",
        help="run on N virtual GPUs, audit every DataParallel call, and fail the tests that do not pass the audit",
    )
    add(
        "--dpaudit-ignore",
        action="append",
        default=[],
        metavar="RULE[:PATTERN]",
        help="leave out a rule, everywhere or for the paths and modules that match; repeatable",
    )
    add(
        "--dpaudit-fail-on",
        choices=list(options.FAIL_LEVELS),
        help="the mildest severity that fails a test (default: warning)",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Conftest files and ``skipif`` marks count the GPUs as they are imported, so the GPUs must come first."""
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    summary = "audit this test with dpaudit.watch, and fail it if there are findings"
    config.addinivalue_line("markers", f"dpaudit({', '.join(_MARKER_OPTIONS)}): {summary}")
    _start(config, config.option)  # a plugin that a conftest file loads has missed the earlier hook


@pytest.fixture
def dpaudit_watch(request: pytest.FixtureRequest) -> Watcher:
    """A running ``dpaudit.watch``, whose findings fail the test. The ``dpaudit`` mark takes its options."""
    suite: Any = request.config.pluginmanager.get_plugin(_NAME)
    return suite.audit_of(request.node).watcher


def _start(config: pytest.Config, given: Namespace) -> None:
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(_Suite(config, given), _NAME)


class _TestAudit:
    """One watch, over a test with its fixtures or over the import of a file. Each entry is judged once."""

    def __init__(self, fail_on: str, **settings: Any) -> None:
        self._fail_on = fail_on
        self._judged: set[Finding | NotChecked] = set()
        self.running = ExitStack()
        self.watcher = self.running.enter_context(dpaudit.watch(on_finding="record", fail_on=fail_on, **settings))

    def failure(self, *, findings_only: bool = False) -> str | None:
        """The report, if it has gained a finding that fails or has become inconclusive."""
        from dpaudit.dp.rules.raised import never_returned

        report = self.watcher.report
        # A test that goes on after its only call raised has expected that.
        self._judged.update(never_returned(call.model) for call in report.calls)
        findings = tuple(finding for finding in report.findings if finding not in self._judged)
        undecided = () if findings_only else tuple(skip for skip in report.undecided if skip not in self._judged)
        self._judged.update(findings, undecided)
        return str(report) if options.fails(Results(findings, not_checked=undecided), self._fail_on) else None

    def outcome(self) -> tuple[int, list[str]]:
        """The number of audited calls, and what no failure has told the user."""
        report = self.watcher.report
        passed = (
            f for f in report.findings if f.severity != "info" and not options.fails(Results((f,)), self._fail_on)
        )
        remarks = [f"{finding.severity}[{finding.rule}]: {finding.message}" for finding in passed]
        remarks += [f"{wording.count(len(report.ignored), 'finding')} ignored"] if report.ignored else []
        return sum(call.count for call in report.calls), remarks + list(map(_remark, report.not_checked))


class _Suite:
    """The GPUs last for the whole run, as fixtures and imported modules do.

    Each test gets a watch of its own, so that a model that is shared by several tests fails them all.
    """

    def __init__(self, config: pytest.Config, given: Namespace) -> None:
        self._audit: _TestAudit | None = None
        self._in_test = False  # a report that is made meanwhile is a subtest's
        self._refusals: Session | None = None
        self._calls = self._tests = 0
        self._remarks: dict[str, list[str]] = {}  # each with the tests that it concerns
        try:
            project = project_settings(config.rootpath)
            Ignore(given.dpaudit_ignore)
            if given.dpaudit_gpus is not None:
                options.device_count("--dpaudit-gpus", given.dpaudit_gpus)
        except ValueError as error:
            raise pytest.UsageError(f"dpaudit: {error}") from None
        self._gpus, self._fail_on = given.dpaudit_gpus or project.gpus, given.dpaudit_fail_on or project.fail_on
        self._ignore = [*project.ignore, *given.dpaudit_ignore]
        lasting = ExitStack()
        config.add_cleanup(lasting.close)
        if self._gpus:
            from dpaudit.core.session import Session
            from dpaudit.virtual.script_gpus import ScriptGpus

            self._refusals = Session()
            # A refusal needs no finding: it raises CUDA's own error, which the test may expect.
            lasting.enter_context(ScriptGpus(self._gpus, self._refusals, os.environ.get(VISIBLE)))
        lasting.callback(self._end_audit)  # after an interrupt

    def audit_of(self, item: pytest.Item) -> _TestAudit:
        __tracebackhide__ = True
        if self._audit is None:
            settings: dict[str, Any] = {"fail_on": self._fail_on}
            ignore = list(self._ignore)
            for mark in reversed(list(item.iter_markers("dpaudit"))):
                if mark.args or mark.kwargs.keys() - _MARKER_OPTIONS:
                    pytest.fail(f"the dpaudit mark takes only the keywords {wording.listing(_MARKER_OPTIONS)}", False)
                settings |= mark.kwargs
                more = settings.pop("ignore", None) or []
                ignore += more if isinstance(more, list | tuple | set | frozenset) else [more]
            try:
                self._audit = _TestAudit(ignore=ignore, **settings)
            except (TypeError, ValueError) as error:
                raise pytest.fail.Exception(f"the dpaudit mark: {error}", pytrace=False) from None
        return self._audit

    def _end_audit(self) -> None:
        audit, self._audit = self._audit, None
        if audit:
            audit.running.close()

    def _judge(self) -> None:
        if self._audit and (failure := self._audit.failure()):
            pytest.fail(failure, pytrace=False)

    def _attach(self, audit: _TestAudit, report: Any) -> None:
        """Reports carry the outcome, because under xdist they are all that reaches the summary."""
        calls, remarks = audit.outcome()
        unemulated: tuple[NotChecked, ...] = ()
        if self._refusals:
            unemulated = self._refusals.report().not_checked
            self._refusals.withdraw(*unemulated)
        report.dpaudit = calls, remarks + list(map(_remark, unemulated))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Iterator[None]:
        if not self._gpus or not isinstance(collector, pytest.Module):
            yield
            return
        audit = _TestAudit(self._fail_on, ignore=self._ignore)
        with audit.running:
            result: Any = yield
        report = result.get_result()
        self._attach(audit, report)
        # An error here stops the whole run, which a warm-up call of one sample does not deserve.
        if report.passed and (failure := audit.failure(findings_only=True)):
            report.outcome, report.longrepr = "failed", failure

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._gpus or item.get_closest_marker("dpaudit") or "dpaudit_watch" in getattr(item, "fixturenames", ()):
            self.audit_of(item)

    @pytest.hookimpl(hookwrapper=True, specname="pytest_runtest_call")
    def pytest_runtest_call_around(self) -> Iterator[None]:
        self._in_test = True
        yield
        self._in_test = False

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self) -> None:
        self._judge()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self) -> None:
        if self._audit:
            self._audit.running.close()  # a distributed job's last findings arrive now
        self._judge()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Iterator[None]:
        result: Any = yield
        if (audit := self._audit) is None or self._in_test:
            return
        report = result.get_result()
        # A test that fails or skips by itself keeps that outcome.
        if not report.passed and (failure := audit.failure()):
            report.sections.append(("dpaudit", failure))
        if report.when == "teardown":
            self._end_audit()
            self._attach(audit, report)

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        calls, remarks = getattr(report, "dpaudit", (0, ()))
        self._calls += calls
        self._tests += bool(calls) and report.when == "teardown"
        for remark in dict.fromkeys(remarks):
            self._remarks.setdefault(remark, []).append(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self._gpus or self._remarks):
            return
        terminalreporter.section("dpaudit")
        write = terminalreporter.line
        if self._calls:
            write(f"audited {wording.count(self._calls, 'call')} in {wording.count(self._tests, 'test')}")
        else:
            write("nothing was audited: no test called a DataParallel", yellow=True)
        for remark, tests in list(self._remarks.items())[:_MOST_REMARKS]:
            write(f"{remark} ({wording.listing(tests, 2)})", yellow=True)
        if len(self._remarks) > _MOST_REMARKS:
            write(f"and {len(self._remarks) - _MOST_REMARKS} more", yellow=True)


def _remark(skip: NotChecked) -> str:
    return f"not checked: {skip}"
