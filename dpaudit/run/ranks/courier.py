"""The thread that publishes this rank's evidence, collects the others', and has the job judged.

The user's thread never touches the store. It waits for this thread at three points, each with a deadline.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dpaudit import wording
from dpaudit.records import Location, NotChecked, Results
from dpaudit.rules.ranks import judge, lockstep
from dpaudit.rules.ranks.evidence import Job, Rank, Status, who
from dpaudit.run.ranks import places
from dpaudit.run.ranks.exchange import Exchange, Peer
from dpaudit.run.ranks.recorder import Recorder

logger = logging.getLogger("dpaudit")

DEPUTIES = 8  # the ranks that read everyone's evidence, and may take over the report
TIME_SHARE = 0.005  # of the job's time, for each of publishing, publishing ahead of a collective, and judging
AHEAD_CREDIT = 1.0

# In seconds.
PULSE, CLOSING_PULSE = 0.5, 0.02
IDLE = 1.0  # without progress, after which a rank says where it stands
LONGEST_PERIOD = 30.0  # between publications
SILENT, SILENT_AT_END = 15.0, 4.0  # after which a rank counts as lost
LAST_WAIT, SHORT_LAST_WAIT = 30.0, 3.0  # for the others to end: by the reporter of a sound job, and otherwise
AHEAD_WAIT, REFRESH_WAIT, LINGER = 0.5, 3.0, 2.0


@dataclass(frozen=True)
class Ending:
    status: Status
    error: str = ""
    at: Location | None = None


class Courier:
    def __init__(self, store: Any, deliver: Callable[[Results, bool], None], amend: Callable[[Rank], Rank]) -> None:
        """``deliver`` gets each verdict, and whether the job hangs. ``amend`` adds to this rank's evidence."""
        self._store, self._deliver, self._amend = store, deliver, amend
        self._exchange: Exchange | None = None
        self._trouble: list[NotChecked] = []
        self._wake = threading.Event()
        self._waiters: list[tuple[threading.Event, bool]] = []  # each with whether it wants the others' evidence too
        self._ending: Ending | None = None
        self._own: Rank | None = None
        self._started = self._moved = self._credited = time.monotonic()
        self._credit = AHEAD_CREDIT
        self._events, self._published = 0, (-1, False)
        self._publish_due = self._judge_due = self._rested = 0.0
        self._unjudged = self._hurried = False
        self._peers: dict[int, Peer] = {}
        self._lost: list[int] = []
        self.reports = False
        self._thread = threading.Thread(target=self._run, name="dpaudit-ranks", daemon=True)

    def start(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.reports = recorder.rank == 0
        self._thread.start()

    def publish_now(self) -> None:
        """Have the evidence in the store before going on, as far as the time set aside for that allows."""
        now = time.monotonic()
        self._credit = min(self._credit + (now - self._credited) * TIME_SHARE, AHEAD_CREDIT)
        self._credited = now
        if self._credit > 0 and self._recorder.world > 1:
            self._ask(False, AHEAD_WAIT)
            self._credit -= time.monotonic() - now

    def refresh(self) -> None:
        self._ask(True, REFRESH_WAIT + 1)

    def _ask(self, everyone: bool, seconds: float) -> None:
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._waiters.append((done := threading.Event(), everyone))
            self._wake.set()
            done.wait(seconds)

    def finish(self, ending: Ending) -> None:
        """Deliver the last verdict. A signal that arrives meanwhile shortens the wait, and is raised after it."""
        self._ending, deadline = ending, time.monotonic() + 2 * LAST_WAIT
        self._wake.set()
        interruption = None
        while self._thread.is_alive() and time.monotonic() < deadline:
            try:
                time.sleep(CLOSING_PULSE)  # an interrupted join() would take the thread for ended
            except BaseException as error:
                interruption, self._hurried = error, True
        if interruption:
            raise interruption

    def _run(self) -> None:
        self._through_store(self._connect)
        try:
            while self._ending is None:
                self._tick()
                self._wake.wait(PULSE)
                self._wake.clear()
            self._close(self._ending)
        except Exception as error:
            logger.debug("could not judge the job", exc_info=True)
            skip = NotChecked("the job's ranks", f"the audit failed with {wording.error(error)}")
            self._deliver(Results(not_checked=(skip,)), False)
        finally:
            self._store = self._exchange = None  # the port may be wanted for another process group

    def _connect(self) -> None:
        if self._recorder.world > 1:
            self._exchange = Exchange(self._store, self._recorder.rank, self._recorder.world)
            self._peers = self._exchange.peers

    def _through_store(self, action: Callable[..., Any], *args: Any) -> Any:
        """When the store fails, as it does if its host dies, go on with the evidence at hand."""
        try:
            return action(*args)
        except RuntimeError as error:
            self._exchange = None
            self._trouble = [NotChecked("the other ranks' latest steps", f"the store failed: {wording.error(error)}")]
            return None

    def _tick(self) -> None:
        waiters, self._waiters = self._waiters, []
        now = time.monotonic()
        if self._recorder.events != self._events:
            self._events, self._moved = self._recorder.events, now
        idle = now - self._moved >= IDLE
        asked = self._through_store(self._exchange.requests) if self._exchange else None
        urgent = waiters or (self._exchange and asked != self._exchange.pulse.answered)
        if urgent or ((self._events, idle) != self._published and (idle or now >= self._publish_due)):
            self._publish(idle, asked or 0)
        elif self._exchange:
            self._through_store(self._exchange.beat)
        for done, everyone in waiters:
            if everyone:
                self._collect_fresh()
            done.set()
        if not waiters and self._recorder.rank < DEPUTIES:
            self._follow_job()

    def _publish(self, idle: bool, answered: int = 0, ending: Ending | None = None) -> None:
        spent = time.thread_time()
        own = self._amend(self._snapshot())
        if ending:
            own = replace(own, **vars(ending))
        elif idle:
            own = replace(own, idle=True, at=next(iter(places.locations(places.stack_of(self._recorder.thread))), None))
        self._own, self._published, self._unjudged = own, (self._events, idle), True
        if exchange := self._exchange:
            self._through_store(lambda: (exchange.publish(own, answered=answered), exchange.requests()))
        self._publish_due = self._next_time(spent)

    def _snapshot(self) -> Rank:
        for _ in range(100):
            try:
                return self._recorder.evidence()
            except RuntimeError:  # a container changed size; a lock instead could be held across a hung GPU call
                time.sleep(0.001)
        return self._recorder.evidence()

    def _next_time(self, spent: float) -> float:
        """Ever later as the job gets older, and late enough to keep to the share of its time."""
        now = time.monotonic()
        return now + max(min((now - self._started) / 4, LONGEST_PERIOD), (time.thread_time() - spent) / TIME_SHARE)

    def _listen(self, everyone: bool, patience: float) -> None:
        """The lowest rank that is not lost reports."""
        lower = list(range(self._recorder.rank))
        if self._exchange:
            self._through_store(self._exchange.listen, list(self._peers) if everyone else lower)
        self.reports = all(rank not in self._peers or self._peers[rank].silence() > patience for rank in lower)

    def _job(self, patience: float) -> Job:
        if self._exchange and self._through_store(self._exchange.fetch):
            self._unjudged = True
        job = {self._recorder.rank: self._own} if self._own else {}
        for rank, peer in self._peers.items():
            if peer.evidence:
                job[rank] = replace(peer.evidence, status="lost") if peer.silence() > patience else peer.evidence
        return dict(sorted(job.items()))

    def _follow_job(self) -> None:
        self._listen(self.reports, SILENT)
        stalled = self._published[1] or any(peer.silence() > IDLE for peer in self._peers.values())
        if not self.reports or time.monotonic() < (self._rested if stalled else self._judge_due):
            return
        spent = time.thread_time()
        job = self._job(SILENT)
        lost = [rank for rank in job if job[rank].status == "lost"]
        if job and (self._unjudged or lost != self._lost):
            self._unjudged, self._lost = False, lost
            self._verdict(job, patient=True)
            self._judge_due = self._next_time(spent)
            self._rested = time.monotonic() + 10 * (time.thread_time() - spent)

    def _verdict(self, job: Job, patient: bool, running: bool = True) -> None:
        results = judge(job, patient=patient)
        hangs = running and any(rank.troubled for rank in job.values())
        self._deliver(replace(results, not_checked=(*results.not_checked, *self._trouble)), hangs)

    def _collect_fresh(self) -> None:
        deadline = time.monotonic() + REFRESH_WAIT
        asked = self._through_store(self._exchange.requests, 1) if self._exchange else 0
        while self._exchange and time.monotonic() < deadline:
            self._listen(True, SILENT)
            if all(peer.pulse.ended or peer.pulse.answered >= asked for peer in self._peers.values()):
                break
            time.sleep(CLOSING_PULSE)
            if (
                self._exchange
                and (now_asked := self._through_store(self._exchange.requests)) != self._exchange.pulse.answered
            ):
                self._publish(False, now_asked or 0)  # the others may be asking too
        self._verdict(self._job(SILENT), patient=False, running=False)

    def _close(self, ending: Ending) -> None:
        self._publish(False, ending=ending)
        began = time.monotonic()
        if self._recorder.rank < DEPUTIES:
            for peer in self._peers.values():
                if not self.reports and peer.evidence is None and not peer.pulse.beat:
                    peer.heard = began  # nobody was listening for it
            while not self._may_leave(ending, time.monotonic() - began):
                time.sleep(CLOSING_PULSE)
        job = self._job(SILENT_AT_END)
        running = [rank for rank in job if job[rank].status == "running" and not job[rank].idle]
        if running and self.reports:
            self._trouble.append(
                NotChecked(f"the rest of the job on {who(running)}", "still running when this report was made")
            )
        self._verdict(job, patient=False, running=False)
        if self._exchange:
            self._through_store(lambda: (self._exchange.beat(leaving=True), self._exchange.requests()))
        # This process may host the store, which the deputies are still reading.
        deadline = time.monotonic() + LINGER
        readers = [peer for rank, peer in self._peers.items() if rank < DEPUTIES and peer.pulse.ended]
        while self._exchange and self._recorder.rank == 0 and time.monotonic() < deadline:
            self._listen(True, SILENT_AT_END)
            if all(peer.pulse.leaving for peer in readers):
                break
            time.sleep(CLOSING_PULSE)

    def _may_leave(self, ending: Ending, waited: float) -> bool:
        """Whether each other rank has ended, is lost, or waits for this one, which must then get out of its way."""
        self._listen(True, SILENT_AT_END)
        if self._exchange is None:
            self.reports = all(
                rank not in self._peers or not self._peers[rank].pulse.ended for rank in range(self._recorder.rank)
            )
            return True
        job = self._job(SILENT_AT_END)
        active = [peer for peer in self._peers.values() if not peer.pulse.ended and peer.silence() <= SILENT_AT_END]
        if any(peer.silence() > 2 * PULSE for peer in active):
            return False  # it may be dead, which decides what the report says and who writes it
        if all(peer.evidence and peer.evidence.idle for peer in active) and (
            not active or ending.status != "finished" or any(lockstep.disagreements(job))
        ):
            return True
        sound = ending.status == "finished" and not self._hurried
        return waited > (LAST_WAIT if self.reports and sound else SHORT_LAST_WAIT)
