"""The entry points of the audit of a distributed job, and its life from ``init_process_group`` to the end.

A process has one audit of its job, whatever the number of sessions. It runs while a default process group exists and
some session wants it.
"""

import atexit
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from dpaudit.core import frames, guard
from dpaudit.core.merging import merge
from dpaudit.core.patches import Patch, patched
from dpaudit.core.session import Session
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.distributed import bypasses
from dpaudit.distributed.evidence import Rank, RankStatus
from dpaudit.distributed.publisher import Ending, Publisher
from dpaudit.distributed.recorder import Recorder
from dpaudit.distributed.rules import HANGS
from dpaudit.observe import creation
from dpaudit.report import wording
from dpaudit.report.records import Finding, NotChecked, Results
from dpaudit.report.terminal import finding_text

logger = logging.getLogger("dpaudit")


class StepLimit(SystemExit):
    """Ends a process, past its ``except Exception``, because the user asked for no more steps."""


@dataclass(eq=False)
class _Client:
    """A session that wants the job's results: for one DDP model (``wrap``), or for all (``watch``)."""

    session: Session
    ddp: weakref.ref[DistributedDataParallel] | None = None  # None: every model
    model: str | None = None  # that model's name in the job
    is_merged: bool = False  # its session goes into another process's report
    job: object = None
    undecided: tuple[NotChecked, ...] = ()  # in that job's latest verdict
    unannounced: list[Finding] = field(default_factory=list)

    def wants(self, ddp: DistributedDataParallel) -> bool:
        return self.ddp is None or self.ddp() is ddp

    @property
    def is_orphaned(self) -> bool:
        """Whether its model has been garbage-collected."""
        return self.ddp is not None and self.ddp() is None

    def take(self, results: Results, job: object, hangs: bool) -> None:
        """Put a verdict into the session, in place of the earlier one on the same job."""
        if self.is_merged and not is_reporter():
            return
        session = self.session
        before = session.report()
        others = {call.model for call in results.calls} - {self.model} if self.ddp else set()
        calls = tuple(call for call in results.calls if call.model not in others)
        findings = tuple(finding for finding in results.findings if finding.model not in others)
        for skip in set(self.undecided) - set(results.undecided) if job is self.job else ():
            session.withdraw(skip)  # a rank that was silent has answered
        self.job, self.undecided = job, results.undecided
        new = merge(session, job, replace(results, calls=calls, findings=findings))
        if not new and session.report() != before:
            for listener in session.on_change:
                listener()
        if is_reporter():
            self.unannounced += new
            for finding in new:
                if hangs and finding.rule in HANGS:  # the user's thread may never come back to announce it
                    logger.error("dpaudit: the job is stuck\n%s", finding_text(finding))

    def announce(self) -> None:
        """Warn of or raise the new findings. Call it from the script's own thread."""
        if self.unannounced:
            new, self.unannounced = self.unannounced, []
            self.session.announce(new)


class _JobAudit:
    """Starts a Recorder and a Publisher when the default process group is made, and ends them with it."""

    def __init__(self) -> None:
        self.clients: list[_Client] = []
        self.reports: bool | None = None  # as the last job decided
        self.exit_cause: Callable[[], BaseException | None] = lambda: getattr(sys, "last_value", None)
        self._job: tuple[Recorder, Publisher] | None = None
        self._process = os.getpid()
        self._undo = ExitStack()
        self._records_creation = False
        self._lock = threading.RLock()

    def add(self, client: _Client) -> None:
        """Add a client, and start the audit if the process group exists already."""
        with self._lock:
            self.clients.append(client)
            if len(self.clients) == 1:
                self._undo.enter_context(
                    patched([Patch(*private_c10d.SET_DEFAULT_GROUP, self._tracking_default_group)])
                )
                # This process may yet start the other ranks and become rank 0, as under Lightning.
                self._undo.enter_context(creation.recording_loaders())
                atexit.register(self._at_exit)
                self._undo.callback(atexit.unregister, self._at_exit)
            if "WORLD_SIZE" in os.environ:  # under a launcher, data and model may be made before the group
                self._record_creation()
            if dist.is_initialized():
                self._begin()
            if client.ddp and self._job and (observer := self._job[0].observer_of(client.ddp())):  # type: ignore[arg-type]
                client.model = observer.name

    def remove(self, client: _Client, error: BaseException | None = None) -> None:
        """Give a client its last verdict and drop it. The last client to leave ends the audit."""
        with self._lock:
            if client not in self.clients:
                return
            try:
                if self.clients == [client]:
                    # Ranks may unwrap at different moments, so that is no end of the job for the others to miss.
                    self._end(error, "stopped" if client.ddp else "finished")
                else:
                    self.refresh()
            finally:
                self.clients.remove(client)
                if not self.clients:
                    self._undo.close()
                    self._records_creation = False
        if error is None:
            client.announce()

    def release(self, client: _Client) -> None:
        """Remove a wrapped model's client, unless the model was merely garbage-collected.

        That happens at a moment of the collector's choosing, so such a model is audited to the job's end.
        """
        if not (self._job and client.is_orphaned):
            self.remove(client)

    def refresh(self) -> None:
        if publisher := self.publisher:
            publisher.refresh()

    @property
    def publisher(self) -> Publisher | None:
        """The running job's publisher; None in a forked child, which has no part in its parent's job."""
        job = self._job
        return job[1] if job and self._process == os.getpid() else None

    def is_reporter(self) -> bool:
        if job := self._job:
            return job[1].reports
        if self.reports is not None:
            return self.reports
        return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"

    def _record_creation(self) -> None:
        if not self._records_creation:
            self._records_creation = True
            self._undo.enter_context(creation.recording_creation())

    def _tracking_default_group(self, original: Any) -> Any:
        """Wrap torch's setter of the default process group, to begin and end the audit with the group."""

        @wraps(original)
        def set_default_group(group: Any) -> None:
            original(group)
            if group is not None:
                self._begin()
            elif self._job:
                self.conclude(_current_error())

        return set_default_group

    def _begin(self) -> None:
        if self._job and self._process == os.getpid():
            return
        self._process = os.getpid()
        self._record_creation()
        job = object()

        def deliver(results: Results, hangs: bool) -> None:
            for client in list(self.clients):
                client.take(results, job, hangs)

        publisher = Publisher(deliver, self._with_other_audits)
        recorder = Recorder(self._wants, self._after_forward, publisher.publish_ahead)
        publisher.start(recorder)
        self._job = recorder, publisher

    def _with_other_audits(self, evidence: Rank) -> Rank:
        """Add what this process's other audits found to its evidence, so that it reaches the one report."""
        if evidence.world_size == 1:
            return evidence
        reports = [client.session.report() for client in list(self.clients) if client.ddp is None]
        local_findings = dict.fromkeys(
            finding for report in reports for finding in report.findings if not finding.ranks
        )
        undecided = [] if self.is_reporter() else [skip for report in reports for skip in report.undecided]
        return replace(
            evidence, findings=tuple(local_findings)[:64], not_checked=(*evidence.not_checked, *undecided[:64])
        )

    def _wants(self, ddp: DistributedDataParallel) -> bool:
        return any(client.wants(ddp) for client in self.clients)

    def _after_forward(self, ddp: DistributedDataParallel) -> None:
        for client in self.clients:
            if client.wants(ddp):
                client.announce()
                client.session.call_done()

    def _end(self, error: BaseException | None, status: RankStatus = "finished") -> None:
        """Stop recording, and wait for the last verdict.

        When one rank fails, the launcher's signal to the others tends to arrive in here. It is raised afterwards.
        """
        interruptions: list[BaseException] = []
        while self._job and self._process == os.getpid():
            recorder, publisher = self._job
            try:
                recorder.close(error)
                publisher.finish(_ending(error or next(iter(interruptions), None), status))
                self.reports, self._job = publisher.reports, None
            except BaseException as interruption:
                interruptions.append(interruption)
                if len(interruptions) > 1:
                    self._job = None
        if interruptions:
            raise interruptions[-1]

    def conclude(self, error: BaseException | None) -> None:
        """End the job, and announce the last findings of wrapped models, which have no ``with`` block to end."""
        self._end(error)
        for client in [client for client in self.clients if client.ddp]:
            if client.is_orphaned:
                self.remove(client, error)
            elif error is None:
                client.announce()

    def _at_exit(self) -> None:
        if not any(client.is_merged for client in self.clients):  # or else `conclude` comes, and knows the cause
            self.conclude(_current_error())


def _current_error() -> BaseException | None:
    """Return the exception being handled or, in an exit handler, the one that ended the script."""
    return sys.exc_info()[1] or (None if threading.main_thread().is_alive() else _audit.exit_cause())


def _ending(error: BaseException | None, status: RankStatus) -> Ending:
    """Describe how the rank ended: with ``status`` if all went well, or else as stopped or failed."""
    if isinstance(error, StepLimit):
        return Ending("stopped")
    if error is None or (isinstance(error, SystemExit) and error.code in (0, None)):
        return Ending(status)
    # A signal often arrives while the script is already failing, and the failure is what explains the end.
    cause = error if isinstance(error, Exception | SystemExit) else error.__context__
    if isinstance(cause, Exception | SystemExit):
        ending = Ending("failed", wording.error(cause), frames.location(frames.error_site(cause)))
        with guard.guarded("the cause of a rank's failure", lambda skip: None):
            ending = replace(ending, bypass=bypasses.cause_of(cause))
        return ending
    return Ending("stopped", location=frames.location(frames.error_site(error)))


_audit = _JobAudit()


@contextmanager
def watch_ranks(session: Session) -> Iterator[None]:
    """Audit the distributed job that runs inside the block, if there is one."""
    _audit.add(client := _Client(session))
    try:
        yield
    except BaseException as error:
        _audit.remove(client, error)
        raise
    _audit.remove(client)


def wrap_ddp(ddp: DistributedDataParallel, session: Session) -> Callable[[], None]:
    """Start auditing one model, and return the function that stops it."""
    _audit.add(client := _Client(session, weakref.ref(ddp)))
    return lambda: _audit.release(client)


def refresh(session: Session) -> None:
    """Bring the other ranks' latest evidence into the session. Takes a few seconds at most."""
    if any(client.session is session for client in _audit.clients):
        _audit.refresh()


def keep_to_reporter(session: Session) -> None:
    """Give this session the job's results only on the reporting rank, as it is merged with the other ranks'."""
    for client in _audit.clients:
        client.is_merged |= client.session is session


def explain_exit_by(cause: Callable[[], BaseException | None]) -> None:
    """Have ``cause`` say what ended the script, if an exit handler destroys the process group, as Lightning's does.

    Python keeps no exception that a script has turned into ``sys.exit(1)``, as Hydra does.
    """
    _audit.exit_cause = cause


def conclude(error: BaseException | None) -> None:
    """Make the last verdict, as the process is ending."""
    _audit.conclude(error)


def cut_short() -> None:
    """Make the last verdict from any thread, while the script's own may be stuck."""
    if publisher := _audit.publisher:
        publisher.finish(Ending("stopped"))


def hurry() -> None:
    """Have this rank publish where it is stuck soon, even if long pauses have been usual in this job."""
    if publisher := _audit.publisher:
        publisher.hurry()


def is_reporter() -> bool:
    """Return whether this process prints and writes the job's one report: the lowest rank that is alive does."""
    return _audit.is_reporter()
