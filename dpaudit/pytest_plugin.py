"""The pytest plugin: ``--dpaudit-gpus``, the ``dpaudit`` mark and the ``dpaudit_watch`` fixture.

Every pytest run in the environment loads it. So it imports torch only when it is asked to audit, and a run that does
not ask is never failed by it.
"""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pytest

import dpaudit
from dpaudit.core import options
from dpaudit.core.environment import VISIBLE
from dpaudit.core.project_settings import ProjectSettings, SettingsError, project_settings
from dpaudit.core.torch_private.lookup import MissingName, raising_missing_names
from dpaudit.report import wording
from dpaudit.report.ignoring import Ignore
from dpaudit.report.records import Finding, NotChecked, Results

if TYPE_CHECKING:
    from dpaudit.core.session import Session
    from dpaudit.processes.watcher import Watcher

_NAME = "dpaudit-suite"
_MARKER_OPTIONS = ("gpus", "ignore", "fail_on", "check_ops")
_MAX_REMARKS = 20
_NO_TORCH = "torch is not installed, so nothing can be audited"


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the ``--dpaudit-*`` options."""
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
    """Start the virtual GPUs early: conftest files and ``skipif`` marks count GPUs as they are imported."""
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    """Register the ``dpaudit`` mark and the hooks of the run."""
    summary = "audit this test with dpaudit.watch, and fail it if there are findings"
    config.addinivalue_line("markers", f"dpaudit({', '.join(_MARKER_OPTIONS)}): {summary}")
    _start(config, config.option)  # a plugin that a conftest file loads has missed the earlier hook


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Iterator[None]:
    """Print in full each report that a failed ``assert`` names and that did not pass. pytest shows one line of it."""
    result: Any = yield
    if call.excinfo is None or call.excinfo.type is not AssertionError:
        return
    failing_line = call.excinfo.traceback[-1]
    variables = {**failing_line.frame.f_globals, **failing_line.locals}
    reports = {name: value for name, value in variables.items() if issubclass(type(value), Results) and not value.ok}
    names = re.findall(r"\w+", str(failing_line.statement)) if reports and failing_line.frame.code.fullsource else []
    for name in dict.fromkeys(names):
        if name in reports:
            result.get_result().sections.append((f"dpaudit: {name}", str(reports[name])))


@pytest.fixture
def dpaudit_watch(request: pytest.FixtureRequest) -> Watcher:
    """A running ``dpaudit.watch``, whose findings fail the test. The ``dpaudit`` mark takes its options."""
    suite: Any = request.config.pluginmanager.get_plugin(_NAME)
    return suite.audit_of(request.node).watcher


def _start(config: pytest.Config, cli_options: Namespace) -> None:
    """Register the suite's hooks, unless that has been done."""
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(_Suite(config, cli_options), _NAME)


class _TestAudit:
    """One ``dpaudit.watch``, over a test with its fixtures or over the import of a test file.

    Each finding fails at most one phase of the test.
    """

    def __init__(self, fail_on: str, **settings: Any) -> None:
        self._fail_on = fail_on
        self._judged: set[Finding | NotChecked] = set()
        self.running = ExitStack()
        self.watcher = self.running.enter_context(dpaudit.watch(on_finding="record", fail_on=fail_on, **settings))

    def failure(self, *, findings_only: bool = False) -> str | None:
        """Return the report's text if, since the last call, it gained a failing finding or became inconclusive."""
        from dpaudit.dp.rules.raised import never_returned

        report = self.watcher.report
        # A test that goes on after its only call raised has expected that.
        self._judged.update(never_returned(call.model) for call in report.calls)
        findings = tuple(finding for finding in report.findings if finding not in self._judged)
        undecided = () if findings_only else tuple(skip for skip in report.undecided if skip not in self._judged)
        self._judged.update(findings, undecided)
        return str(report) if options.fails(Results(findings, not_checked=undecided), self._fail_on) else None

    def outcome(self) -> tuple[int, list[str]]:
        """Return the number of audited calls, and summary lines for what no failure has told the user."""
        report = self.watcher.report
        unfailing = {"error", "warning"}.difference(options.FAIL_LEVELS[self._fail_on])
        let_through = (finding for finding in report.findings if finding.severity in unfailing)
        remarks = [f"{finding.severity}[{finding.rule}]: {finding.message}" for finding in let_through]
        if report.ignored:
            remarks.append(f"{wording.count(len(report.ignored), 'finding')} ignored")
        return sum(call.count for call in report.calls), remarks + list(map(_remark, report.not_checked))


class _CallPhase:
    """Tracks whether a test's body is running. A report that pytest makes meanwhile is a subtest's.

    It is a plugin of its own because ``_Suite`` implements the same hook, and pluggy before 1.0 has no ``specname``.
    """

    is_running = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Iterator[None]:
        self.is_running = True
        yield
        self.is_running = False


class _Suite:
    """The hooks and state of one pytest run.

    The virtual GPUs last for the whole run, as fixtures and imported modules do. Each test gets a watch of its own, so
    that a model that is shared by several tests fails them all.
    """

    def __init__(self, config: pytest.Config, cli_options: Namespace) -> None:
        self._audit: _TestAudit | None = None
        self._call_phase = _CallPhase()
        config.pluginmanager.register(self._call_phase, f"{_NAME}-call-phase")
        self._gpu_session: Session | None = None  # collects what the virtual GPUs could not emulate
        self._settings_error: SettingsError | None = None
        self._calls = self._tests = 0
        self._remarks: dict[str, list[str]] = {}  # each with the tests that it concerns
        try:
            project = self._project_settings(config, cli_options)
            Ignore(cli_options.dpaudit_ignore)
            if cli_options.dpaudit_gpus is not None:
                options.device_count("--dpaudit-gpus", cli_options.dpaudit_gpus)
        except ValueError as error:
            raise pytest.UsageError(f"dpaudit: {error}") from None
        self._gpus, self._fail_on = (
            cli_options.dpaudit_gpus or project.gpus,
            cli_options.dpaudit_fail_on or project.fail_on,
        )
        self._ignore = [*project.ignore, *cli_options.dpaudit_ignore]
        whole_run = ExitStack()
        config.add_cleanup(whole_run.close)
        if self._gpus:
            self._start_gpus(self._gpus, whole_run)
        whole_run.callback(self._end_audit)  # after an interrupt

    def _start_gpus(self, count: int, whole_run: ExitStack) -> None:
        """Turn the virtual GPUs on until ``whole_run`` closes, or end the run with one line if torch cannot do that."""
        if find_spec("torch") is None:
            raise pytest.UsageError(f"dpaudit: {_NO_TORCH}; -p no:dpaudit switches the plugin off")
        try:
            with raising_missing_names():
                from dpaudit.core.session import Session
                from dpaudit.virtual.script_gpus import ScriptGpus

                self._gpu_session = Session()
                # A refusal needs no finding: it raises CUDA's own error, which the test may expect.
                whole_run.enter_context(ScriptGpus(count, self._gpu_session, os.environ.get(VISIBLE)))
        except MissingName as error:
            raise pytest.UsageError(f"dpaudit: {error}") from None

    def _project_settings(self, config: pytest.Config, cli_options: Namespace) -> ProjectSettings:
        """Return the project's settings. Wrong ones end the run only if all of it was to be audited."""
        try:
            return project_settings(config.rootpath)
        except SettingsError as error:
            if cli_options.dpaudit_gpus is not None or "gpus" in error.keys:
                raise
            self._settings_error = error
            return ProjectSettings()

    def audit_of(self, item: pytest.Item) -> _TestAudit:
        """Return the running test's audit. The first call starts it, with the options of the test's marks."""
        __tracebackhide__ = True
        if self._audit is None:
            if self._settings_error:
                pytest.fail(f"dpaudit: {self._settings_error}", pytrace=False)
            if find_spec("torch") is None:
                pytest.fail(f"dpaudit: {_NO_TORCH}", pytrace=False)
            settings: dict[str, Any] = {"fail_on": self._fail_on}
            ignore = list(self._ignore)
            for mark in reversed(list(item.iter_markers("dpaudit"))):
                if mark.args or mark.kwargs.keys() - _MARKER_OPTIONS:
                    pytest.fail(f"the dpaudit mark takes only the keywords {wording.listing(_MARKER_OPTIONS)}", False)
                settings |= mark.kwargs
                mark_ignore = settings.pop("ignore", None) or []
                ignore += mark_ignore if isinstance(mark_ignore, list | tuple | set | frozenset) else [mark_ignore]
            try:
                self._audit = _TestAudit(ignore=ignore, **settings)
            except (TypeError, ValueError) as error:
                raise pytest.fail.Exception(f"the dpaudit mark: {error}", pytrace=False) from None
        return self._audit

    def _end_audit(self) -> None:
        audit, self._audit = self._audit, None
        if audit:
            audit.running.close()

    def _fail_if_audit_fails(self) -> None:
        if self._audit and (failure := self._audit.failure()):
            pytest.fail(failure, pytrace=False)

    def _attach(self, audit: _TestAudit, report: Any) -> None:
        """Put the audit's outcome on pytest's report, which under xdist is all that reaches the summary."""
        calls, remarks = audit.outcome()
        unemulated: tuple[NotChecked, ...] = ()
        if self._gpu_session:
            unemulated = self._gpu_session.report().not_checked
            self._gpu_session.withdraw(*unemulated)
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

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self) -> None:
        self._fail_if_audit_fails()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self) -> None:
        if self._audit:
            self._audit.running.close()  # a distributed job's last findings arrive now
        self._fail_if_audit_fails()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Iterator[None]:
        result: Any = yield
        if (audit := self._audit) is None or self._call_phase.is_running:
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
        if calls and report.when == "teardown":
            self._tests += 1
        for remark in dict.fromkeys(remarks):
            self._remarks.setdefault(remark, []).append(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._settings_error:  # not a warning, which -W error would make fatal
            terminalreporter.line(f"dpaudit: nothing was audited: {self._settings_error}", yellow=True)
        if not (self._gpus or self._remarks):
            return
        terminalreporter.section("dpaudit")
        write = terminalreporter.line
        if self._calls:
            write(f"audited {wording.count(self._calls, 'call')} in {wording.count(self._tests, 'test')}")
        else:
            write("nothing was audited: no test called a DataParallel", yellow=True)
        for remark, tests in list(self._remarks.items())[:_MAX_REMARKS]:
            write(f"{remark} ({wording.listing(tests, 2)})", yellow=True)
        if len(self._remarks) > _MAX_REMARKS:
            write(f"and {len(self._remarks) - _MAX_REMARKS} more", yellow=True)


def _remark(skip: NotChecked) -> str:
    return f"not checked: {skip}"
