"""The thread that publishes this rank's evidence, collects the others', and has the job judged.

The user's thread never touches the store. Where it waits for this thread, it does so with a deadline.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from dpaudit.core import frames, guard
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.distributed.evidence import Bypass, Job, Rank, RankStatus
from dpaudit.distributed.exchange import Exchange
from dpaudit.distributed.phrases import who
from dpaudit.distributed.recorder import Recorder
from dpaudit.distributed.rules import judge, lockstep
from dpaudit.report import skip_codes
from dpaudit.report.records import Location, NotChecked, Results

POSSIBLE_REPORTERS = 8  # the lowest ranks, which read all evidence at the end and may take over the report
TIME_SHARE = 0.005  # of the job's time, for each of publishing, publishing ahead of a collective, and judging

# In seconds.
PULSE, POLL = 0.5, 0.02
IDLE = 1.0  # without progress, after which a rank says where it stands
LONGEST_PERIOD = 30.0  # between publications
SILENT, SILENT_AT_END = 15.0, 4.0  # after which a rank counts as lost
LAST_WAIT, SHORT_WAIT = 30.0, 3.0  # for the other ranks: by the reporter at the end of a sound job, and otherwise
AHEAD_WAIT = 2.0  # for one publication ahead of a collective
AHEAD_BUDGET, NOVEL_BUDGET = 0.3, 5.0  # that may be spent on those at once, and on top for collectives of new kinds


@dataclass(frozen=True)
class Ending:
    """How a rank ended: the fields that go into its last ``Rank`` record."""

    status: RankStatus
    error: str = ""
    location: Location | None = None
    bypass: Bypass | None = None


class Publisher:
    """Runs the background thread. The script's thread calls the public methods, and that thread the rest."""

    def __init__(self, deliver: Callable[[Results, bool], None], amend: Callable[[Rank], Rank]) -> None:
        """Prepare to publish.

        ``deliver`` gets each verdict, and whether the job is stuck. ``amend`` adds to the last evidence.
        """
        self._deliver, self._amend = deliver, amend
        self._rank = dist.get_rank()
        self.reports = self._rank == 0
        self._exchange = Exchange(self._rank, dist.get_world_size())
        self._peers = self._exchange.peers
        self._evidence = Rank(self._rank, dist.get_world_size())
        self._wake, self._done = threading.Event(), threading.Event()
        self._tasks: deque[tuple[Callable[[], None], threading.Event]] = deque()
        self._ending: Ending | None = None
        self._started = self._last_progress = self._budget_updated = time.monotonic()
        self._ahead_budget = AHEAD_BUDGET
        self._stall_after = IDLE  # grows where pauses are normal, so that not each of them is published
        self._events, self._published = 0, -1  # the recorder's count when last looked at, and when last published
        self._publish_due = self._judge_due = self._judge_due_if_stalled = 0.0
        self._judged: Job = {}
        self._has_asked = False

    def start(self, recorder: Recorder) -> None:
        """Start the thread."""
        self._recorder = recorder
        threading.Thread(target=self._run, args=[private_c10d.base_store()], name="dpaudit-ranks", daemon=True).start()

    def publish_ahead(self, novel: bool) -> None:
        """Publish the evidence before a collective that may abort the process, within a time budget.

        A ``novel`` collective, one of the first two from its place, may overdraw the budget.
        """
        now = time.monotonic()
        self._ahead_budget = min(self._ahead_budget + (now - self._budget_updated) * TIME_SHARE, AHEAD_BUDGET)
        self._budget_updated = now
        if self._peers and self._ahead_budget > (-NOVEL_BUDGET if novel else 0):
            self._send(self._publish, AHEAD_WAIT)
            self._ahead_budget -= time.monotonic() - now

    def refresh(self) -> None:
        """Ask all ranks for fresh evidence, and wait a few seconds at most for the verdict on it."""
        self._send(self._judge_afresh, SHORT_WAIT + 1)

    def hurry(self) -> None:
        """Take the next short pause for a stall, however long the job's pauses have been."""
        self._stall_after = IDLE

    def finish(self, ending: Ending) -> None:
        """Wait for the last verdict. Calling it again, after an interruption, shortens the wait."""
        self._ending = ending
        self._wake.set()
        self._done.wait(2 * LAST_WAIT)

    def _send(self, task: Callable[[], None], seconds: float) -> None:
        """Have the thread run a task, and wait at most ``seconds`` for it."""
        if not (self._ending or self._done.is_set()):
            self._tasks.append((task, done := threading.Event()))
            self._wake.set()
            done.wait(seconds)

    def _run(self, store: Any) -> None:
        try:
            self._exchange.connect(store)
            while self._ending is None:
                self._tick()
                self._wake.wait(PULSE)
                self._wake.clear()
            self._close(self._ending)
        except Exception as error:
            self._deliver(Results(not_checked=(guard.failure("the job's ranks", error),)), False)
        finally:
            self._exchange.disconnect()
            self._done.set()

    def _tick(self) -> None:
        """Run a waiting task; or else send a heartbeat, publish if that is due, and judge the job."""
        now = time.monotonic()
        if self._recorder.events != self._events:
            if now - self._last_progress > self._stall_after:
                self._stall_after = min(2 * self._stall_after, LONGEST_PERIOD)
            self._events, self._last_progress = self._recorder.events, now
        if self._tasks:
            task, done = self._tasks.popleft()
            task()
            done.set()
            self._wake.set()
            return
        self._exchange.beat()
        news = self._events != self._published
        stalled = now - self._last_progress >= self._stall_after and (news or not self._evidence.idle)
        if (
            stalled
            or (news and now >= self._publish_due)
            or self._exchange.requests != self._exchange.heartbeat.answered
        ):
            self._publish()
        if self._rank < POSSIBLE_REPORTERS:
            self._follow_job()

    def _publish(self, ending: Ending | None = None) -> None:
        """Publish the current evidence, with how the rank ended or where it is stalled."""
        spent, self._published = time.thread_time(), self._recorder.events
        evidence = self._snapshot()
        if ending:
            evidence = replace(self._amend(evidence), **vars(ending))
        elif self._published == self._events and time.monotonic() - self._last_progress >= IDLE:
            evidence = replace(
                evidence, idle=True, location=next(iter(frames.locations(frames.stack_of(self._recorder.thread))), None)
            )
        self._evidence = evidence
        self._exchange.publish(evidence)
        self._publish_due = self._next_time(spent)

    def _snapshot(self) -> Rank:
        """Return the recorder's evidence, trying again if the script's thread changes it meanwhile."""
        for _ in range(20):
            with suppress(RuntimeError):  # a container changed size; a lock could be held across a hung GPU call
                return self._recorder.evidence()
        return self._recorder.evidence()

    def _next_time(self, spent: float) -> float:
        """Return when to repeat the work that began at the thread time ``spent``.

        That is ever later as the job gets older, and late enough to keep to ``TIME_SHARE``.
        """
        now = time.monotonic()
        return now + max(min((now - self._started) / 4, LONGEST_PERIOD), (time.thread_time() - spent) / TIME_SHARE)

    def _listen(self, everyone: bool, patience: float) -> None:
        """Read heartbeats, and decide whether this rank reports: the lowest that is not lost does."""
        self._exchange.listen(self._peers if everyone else range(self._rank))
        lower = [self._peers[rank] for rank in range(self._rank)]
        if self._exchange.failure:  # nobody can be heard, and most likely rank 0 took the store with it
            self.reports = self._rank <= 1 and not any(peer.heartbeat.ended for peer in lower)
        else:
            self.reports = all(peer.silence() > patience for peer in lower)

    def _job(self, patience: float) -> Job:
        """Return all ranks' latest evidence. A rank that was silent for longer than ``patience`` is marked as lost."""
        self._exchange.fetch()
        job = {self._rank: self._evidence}
        for rank, peer in self._peers.items():
            if peer.evidence:
                job[rank] = replace(peer.evidence, status="lost") if peer.silence() > patience else peer.evidence
        return dict(sorted(job.items()))

    def _follow_job(self) -> None:
        """On the reporter, deliver a provisional verdict when one is due and the evidence has changed."""
        self._listen(self.reports, SILENT)
        stalled = time.monotonic() - self._last_progress >= self._stall_after
        if self.reports and time.monotonic() >= (self._judge_due_if_stalled if stalled else self._judge_due):
            spent = time.thread_time()
            if (job := self._job(SILENT)) != self._judged:
                self._judged = job
                results = judge(job, provisional=True, asked=self._has_asked)
                self._deliver(results, any(rank.is_stuck_or_ended_early for rank in job.values()))
                self._judge_due = self._next_time(spent)
                self._judge_due_if_stalled = time.monotonic() + 20 * (time.thread_time() - spent)

    def _judge_afresh(self) -> None:
        """Request fresh evidence from all ranks, wait briefly for it, and deliver a verdict."""
        self._exchange.beat(ask=True)
        asked, deadline = self._exchange.requests, time.monotonic() + SHORT_WAIT
        while True:
            if self._exchange.failure or self._exchange.requests != self._exchange.heartbeat.answered:
                self._publish()  # the others may be asking too
            self._listen(True, SILENT)
            fresh = all(peer.heartbeat.ended or peer.heartbeat.answered >= asked for peer in self._peers.values())
            if fresh or self._exchange.failure or time.monotonic() > deadline:
                break
            time.sleep(POLL)
            self._exchange.beat()
        self._has_asked = True
        self._deliver(judge(self._job(SILENT)), False)

    def _close(self, ending: Ending) -> None:
        """Publish the ending, wait for the other ranks, and deliver the last verdict."""
        self._publish(ending)
        if self._rank >= POSSIBLE_REPORTERS:
            self._deliver(judge({self._rank: self._evidence}), False)
            return
        began = asked = time.monotonic()
        while not self._may_leave(time.monotonic() - began):
            time.sleep(POLL)
            if (now := time.monotonic()) - asked > max(PULSE, (now - began) / 4):
                self._exchange.beat(ask=True)
                asked = now
        job = self._job(SILENT_AT_END)
        results = judge(job)
        skips = list(results.not_checked)
        if self._exchange.failure and self._peers:
            skips.append(NotChecked("the other ranks' last steps", f"the store failed with {self._exchange.failure}"))
        elif running := [rank for rank in job if job[rank].status == "running" and results.ok]:
            what, reason = f"the rest of the job on {who(running)}", "this report was made before its end"
            skips.append(NotChecked(what, reason, code=skip_codes.PROCESS_CUT_SHORT, ranks=tuple(running)))
        self._deliver(replace(results, not_checked=tuple(skips)), False)
        self._exchange.beat(leaving=True)
        self._linger()

    def _may_leave(self, waited: float) -> bool:
        """Return whether each other rank has ended, is lost, or waits for this one, which must then leave."""
        self._listen(True, SILENT_AT_END)
        active = [peer for peer in self._peers.values() if not peer.heartbeat.ended and peer.silence() <= SILENT_AT_END]
        if self._exchange.failure or not active:
            return True
        if any(peer.silence() > 2 * PULSE for peer in active) and waited < LAST_WAIT:
            return False  # it may be dead, which decides what the report says and who writes it
        job, sound = self._job(SILENT_AT_END), self._ending == Ending("finished")
        if all(peer.evidence and peer.evidence.idle for peer in active) and (
            not sound or any(lockstep.disagreements(job))
        ):
            return True
        return waited > (LAST_WAIT if self.reports and sound else SHORT_WAIT)

    def _linger(self) -> None:
        """Keep rank 0, which may host the store, until the possible reporters have finished reading."""
        readers = [peer for rank, peer in self._peers.items() if rank < POSSIBLE_REPORTERS and peer.heartbeat.ended]
        deadline = time.monotonic() + SHORT_WAIT
        while self._rank == 0 and not self._exchange.failure and time.monotonic() < deadline:
            if all(peer.heartbeat.leaving for peer in readers):
                return
            time.sleep(POLL)
            self._exchange.listen(self._peers)
