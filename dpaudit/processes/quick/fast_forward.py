"""Decides after each optimizer step how far to jump, and moves the script's counters."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader, get_worker_info

from dpaudit.core import frames, taps
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.session import Session
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.distributed.job import StepLimit
from dpaudit.distributed.phrases import line
from dpaudit.observe.loaders import observing_loaders
from dpaudit.observe.model_calls import observing_model_calls
from dpaudit.observe.optimizers import StepParts, observing_optimizers, skips_step
from dpaudit.processes import pacing
from dpaudit.processes.merging import script_cut_short
from dpaudit.processes.plan import DEFAULT_SECONDS, DEFAULT_STEPS, QUICK, Jumps
from dpaudit.processes.quick import agreement, counters, loop_source, passes, running_loops
from dpaudit.processes.quick.agreement import Decision, user_stack
from dpaudit.processes.quick.conditions import Conditions
from dpaudit.processes.quick.counters import Counter
from dpaudit.processes.quick.growth import Growth, GrowthMeter, Totals
from dpaudit.processes.quick.ramps import Unit
from dpaudit.report import wording
from dpaudit.report.records import NotChecked

__tracebackhide__ = True

# Steps before the first jump. A stream gets more, since the ranks' shares of a short one may end apart.
FIRST_STEPS, FIRST_STEPS_BY_HAND, FIRST_STEPS_OF_STREAM = 3, 8, 24
FIRST_EPOCHS = 2  # before the first jump over epochs
IDLE_STEPS = 24  # without a condition coming due, after which a loop that has no end has shown what it does
MOST_CALLS = 2000  # of a parallel model without a step, once the time is up
_MORE_TIME = "give it more with --time-budget SECONDS, or shorten the training with the script's own options"


class _FastForward:
    """Follows one process through its optimizer steps."""

    def __init__(self, session: Session, jumps: Jumps, ends: bool) -> None:
        self._session, self._jumps, self._ends = session, jumps, ends
        self._now = dict.fromkeys(Unit, 0)
        self.conditions = Conditions(self._now)
        self.passes = passes.ShortPasses(session, self.conditions.paused, jumps.asked_by)
        self._leader = agreement.Leader(jumps.folder) if jumps.leads else None
        self._optimizer: int | None = None  # the id of the one whose steps count
        self._others: set[int] = set()  # those that have stepped since it did
        self._parts = StepParts()
        self._has_optimizer = self._is_broken = self._has_ended_streams = False
        self._model_call = ExitStack()
        self._steps = self._overflows = self._calls = 0  # real steps, skipped ones, and parallel calls since either
        self._backwards_jumped = 0
        self._meter = GrowthMeter()
        self._jumped = dict.fromkeys(Unit, 0)  # as the report lists them
        self._finished = self._last_news = 0  # conditions that have come due, and the step of the latest such news
        self._began: float | None = None
        self._end: NotChecked | None = None
        self._thread: int | None = None  # that trains

    # What the script does.

    def on_optimizer_made(self, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True

    def _count(self, **amounts: int) -> None:
        work = self.passes.work
        self.passes.work = work._replace(**{name: getattr(work, name) + amount for name, amount in amounts.items()})

    def enter_model(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        if get_worker_info() is None and next(module.parameters(), None) is not None:
            self._began = self._began or time.monotonic()
            self._count(calls=1, training_calls=torch.is_grad_enabled() and module.training)
        if self._leader and get_worker_info() is None:
            with self.conditions.paused(), self._session.guarded("the counters in a library's model"), taps.paused():
                self.conditions.libraries.note_call(module, dict(enumerate(args)) | kwargs, self._steps)
        is_watched = self.conditions.libraries.files or any(counters.modules_by(frames.USER, module))
        self._model_call.enter_context(self.conditions.in_model() if is_watched else self.conditions.paused())
        return True

    def leave_model(self, module: nn.Module, output: Any, returned: bool) -> None:
        self._model_call.close()

    def wrap_backward(self, original: Any) -> Any:
        """Count backward passes. In a script that updates its weights by hand, each stands for a step."""

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if taps.is_paused() or private_autograd.in_backward():
                return original(*args, **kwargs)
            with self.conditions.paused():
                result = original(*args, **kwargs)
            self._count(backwards=1)
            if not self._has_optimizer and kwargs.get("accumulate_grad", True):
                self.before_step(None)
                self._on_step()
            return result

        return run_backward

    def scaler_step(self, method: Callable[..., Any], scaler: GradScaler, args: Any, kwargs: Any) -> Any:
        """Count a step that the GradScaler skips. It uses up nothing, and no jump is measured across it."""
        steps, others = self._steps, len(self._others)
        result = method(*args, **kwargs)
        if (steps, others) == (self._steps, len(self._others)):
            self._overflows += 1
            self._count(steps=1)
        return result

    def before_step(self, optimizer: Optimizer | None) -> None:
        if self._end and self._ends:
            self._stop(self._end)

    def after_step(self, optimizer: Optimizer) -> None:
        """Count the step if it is by the optimizer that steps most often. A GAN has two in each iteration."""
        self._has_optimizer = True
        if self._parts.continues(optimizer) or skips_step(optimizer):
            return
        if self._optimizer in (None, id(optimizer)) or id(optimizer) in self._others:
            self._optimizer, self._others = id(optimizer), set()
            self._on_step()
        else:
            self._others.add(id(optimizer))

    def on_parallel_call(self) -> None:
        self._calls += 1
        if self._calls > MOST_CALLS and self._ends and self._seconds > (self._jumps.seconds or DEFAULT_SECONDS):
            self._stop(self._out_of_time(None))

    def _stop(self, reason: NotChecked) -> None:
        self._session.note(reason)
        raise StepLimit

    @property
    def _seconds(self) -> float:
        return time.monotonic() - (self._began or time.monotonic())

    # The jumps.

    def _on_step(self) -> None:
        self._steps, self._calls = self._steps + 1, 0
        self._count(steps=1)
        self._began, self._thread = self._began or time.monotonic(), self._thread or threading.get_ident()
        if self._is_broken or self._thread != threading.get_ident():
            return
        self.conditions.pause()
        self._is_broken = True
        with self._session.guarded("the shortening of the script"), taps.paused():
            stack = counters.script_frames()
            self._decide_and_jump(stack)
            if self._leader:
                self.conditions.watch(stack)
            self._is_broken = False

    def _read(self, stack: list[FrameType]) -> dict[str, Counter]:
        return counters.read(stack) | dict(self.passes.counters())

    @property
    def _totals(self) -> Totals:
        return Totals(self._now[Unit.STEP], self.passes.work.backwards + self._backwards_jumped, self._overflows)

    def _decide_and_jump(self, stack: list[FrameType]) -> None:
        """Measure the step or the epoch that has just ended, and carry out the job's decision on it."""
        current = self._read(stack)
        decision = Decision() if self._leader else agreement.followed(self._jumps.folder or "", self._steps)
        begins_epoch = self._meter.begins_epoch(current) if self._leader else decision.begins_epoch
        unit = Unit.EPOCH if begins_epoch else Unit.STEP
        self._now[Unit.STEP] += 1
        growth = self._meter.measure(unit, current, self._totals)
        self.conditions.close(Unit.STEP, self._now[Unit.STEP], self._meter.is_early_in_epoch)
        if begins_epoch:
            self._now[unit] += 1
            self.conditions.close(unit, self._now[unit])
        if self._leader:
            decision = self._leader.decide(self._steps, self._proposal(unit, growth, current))
        self._end = self._end or decision.end
        if decision.is_idle:
            self.passes.end_streams()
            if not self._has_ended_streams and any(map(passes.is_stream, growth.loops)):
                self._has_ended_streams, self._last_news = True, self._steps
        if decision.jump and decision.begins_epoch == begins_epoch and not decision.end:
            for key, amount in self._to_move(unit, growth, decision).items():
                remaining = current[key].remaining
                current[key].add(min(decision.jump * amount, sys.maxsize if remaining is None else remaining))
            self._note_jump(unit, decision.jump, growth)
            current = self._read(stack)
        self._meter.mark(unit, current, self._totals)
        coming = self.conditions.coming(self._now)
        pacing.is_condition_due = any(due == [1, Unit.STEP] and condition.is_trainings for *due, condition in coming)

    def _counting(self, unit: Unit, growth: Growth) -> dict[str, int]:
        """Return the steady counters that count epochs, steps or batches, or grow as a tested value does."""
        rates = {1, growth.work.steps, growth.work.backwards, *self.conditions.slopes(unit)}
        rates |= {slope * growth.work.steps for slope in self.conditions.slopes(Unit.STEP)}
        return {key: amount for key, amount in growth.steady.items() if amount in rates}

    def _to_move(self, unit: Unit, growth: Growth, decision: Decision) -> dict[str, int]:
        """Return the counters that a jump moves in this process, each with its growth in one unit."""
        # A follower may reach a counter by another path than the leader, or count other samples with it.
        names = {key.rpartition(".")[2] for key in decision.moved}
        keys = {key for key in self._counting(unit, growth) if key.rpartition(".")[2] in names}
        keys |= growth.steady.keys() & decision.moved.keys()
        return {key: growth.steady[key] for key in sorted(keys - decision.unmoved)} | dict(growth.loops)

    def _proposal(self, unit: Unit, growth: Growth, current: dict[str, Counter]) -> Decision:
        """Return what this rank would do if it were alone."""
        ending = {key: left for key in growth.loops if (left := current[key].remaining) is not None}
        jump = self._longest_jump(unit, growth, ending) if self._has_seen_enough(unit, growth) else 0
        return Decision(
            begins_epoch=unit is Unit.EPOCH,
            jump=jump,
            moved=self._counting(unit, growth),
            unmoved=growth.varying,
            loops=growth.loops,
            ending_loops=frozenset(growth.loops[key] for key in ending if not passes.is_sized(key)),
            is_idle=unit is Unit.STEP and jump is None,
            end=self._why_end(growth),
        )

    def _has_seen_enough(self, unit: Unit, growth: Growth) -> bool:
        """Return whether a jump may come yet."""
        if unit is Unit.EPOCH:
            return growth.is_regular and self._now[unit] > FIRST_EPOCHS
        if growth.is_settling:
            return False
        first_steps = FIRST_STEPS_OF_STREAM if any(map(passes.is_stream, growth.loops)) else FIRST_STEPS_BY_HAND
        has_length = any(map(passes.is_sized, growth.loops))
        return growth.is_regular and self._steps >= (FIRST_STEPS if has_length else first_steps)

    def _longest_jump(self, unit: Unit, growth: Growth, remaining: dict[str, int]) -> int | None:
        """Return how many units can go before a condition is due or a loop ends, or None if neither will happen."""
        # The last step of a loop runs whole. The epoch that has just begun may become the last itself.
        kept = 1 if unit is Unit.STEP else 0
        jumps = [max(left - kept, 0) // growth.loops[key] for key, left in remaining.items()]
        for wait, its_unit, condition in self.conditions.coming(self._now):
            if its_unit is unit or (unit is Unit.EPOCH and not condition.is_within_epoch):
                jumps.append(0 if condition.is_stuck else (wait - 1) // (1 if its_unit is unit else growth.work.steps))
        return min(jumps, default=None)

    def _note_jump(self, unit: Unit, units: int, growth: Growth) -> None:
        """Move the clocks on by so many units, and list the jump in the report unless a pass has done so."""
        steps, backwards, _ = growth.work
        self._now[Unit.STEP] += units * steps
        self._backwards_jumped += units * backwards
        self.conditions.jumped(unit, units, units * steps)
        pacing.has_jumped = True
        if unit is Unit.EPOCH:
            self._now[unit] += units
            self._last_news = self._steps
        if unit is Unit.EPOCH or not any(map(passes.is_sized, growth.loops)):
            self._session.withdraw(NotChecked(wording.count(self._jumped[unit], unit.value), self.passes.skip_reason))
            self._jumped[unit] += units
            self._session.skip(wording.count(self._jumped[unit], unit.value), self.passes.skip_reason)

    # The end.

    def _why_end(self, growth: Growth) -> NotChecked | None:
        """Return why the script should be ended now: the budget is spent, or it has no end and nothing left to show."""
        if self.conditions.finished > self._finished:
            self._finished, self._last_news = self.conditions.finished, self._steps
        coming = [condition for *_, condition in sorted(self.conditions.coming(self._now), key=lambda entry: entry[0])]
        if self._jumps.seconds is None:
            is_spent = self._seconds > DEFAULT_SECONDS and self._steps >= DEFAULT_STEPS
        else:
            is_spent = self._seconds > self._jumps.seconds
        if is_spent:
            return self._out_of_time(next((condition.site for condition in coming if condition.is_users), None))
        is_waiting = any(not (condition.was_due or condition.is_within_epoch) for condition in coming)
        is_in_first_stream = any(map(passes.is_stream, growth.loops)) and not self._has_ended_streams
        is_idle = self._steps - self._last_news >= IDLE_STEPS and not (is_waiting or is_in_first_stream)
        if is_idle and not loop_source.has_more_to_run(user_stack(), self.conditions.lines_run):
            reason = f"{self._jumps.asked_by} ended it after {self._steps} optimizer steps; nothing follows its loop"
            return script_cut_short(reason)
        return None

    def _out_of_time(self, condition: frames.Site | None) -> NotChecked:
        missed = f"the condition at {line(frames.location(condition))} was due" if condition else "its end"
        reason = f"{self._jumps.asked_by}'s time ran out at {line(frames.here())}, before {missed}; {_MORE_TIME}"
        return script_cut_short(reason, "inconclusive")

    def conclude(self) -> None:
        """List the conditions that no jump could reach, and the loaders that the script may have read there."""
        self.conditions.pause()
        if not (self._leader and (pacing.has_jumped or self._end)) or os.environ.get("RANK", "0") != "0":
            return
        name = self._jumps.asked_by
        otherwise = f", or leave out {name}" if name == QUICK else ""
        if not running_loops.is_supported():
            newest = ".".join(map(str, running_loops.NEWEST_PYTHON))
            self._session.skip(
                "jumps in `for` loops", f"{name} makes them only in CPython up to {newest}, with the GIL"
            )
        waiting = self.conditions.not_reached(is_cut_short=self._end is not None)
        for place in waiting:
            reason = f"{name} could not move the script on to where it is due; make it come sooner{otherwise}"
            self._session.skip(f"the condition at {line(place)}", reason)
        for made_at in dict.fromkeys(self.passes.unread.values()):
            what = f"the DataLoader made at {line(made_at)}"
            if waiting and not (self._end and self._end.kind == "inconclusive"):
                reason = (
                    f"it was never read, perhaps because {name} did not wait for {line(waiting[0])}; make that come "
                    f"sooner with the script's own options{otherwise}"
                )
                self._session.skip(what, reason, "inconclusive")
            elif self._end:
                reason = f"{name} ended the script before it was read; shorten it with its own options instead"
                self._session.skip(what, reason, "inconclusive")
            else:
                self._session.skip(what, "the script reached its end without reading it")


@contextmanager
def fast_forwarding(session: Session, jumps: Jumps, ends: bool = True) -> Iterator[None]:
    """Jump over most iterations of the loops inside the block and, if ``ends``, end it when the budget is spent.

    Enter it before the other observers: they then see only the batches that are kept, and each step after its decision.
    """
    script = _FastForward(session, jumps, ends)
    session.on_call.append(script.on_parallel_call)
    patches = [
        Patch(Optimizer, "__init__", notifying(script.on_optimizer_made)),
        Patch(DataLoader, "__init__", notifying(after=script.passes.on_loader_made)),
        Patch(*private_autograd.RUN_BACKWARD, script.wrap_backward),
    ]
    with (
        patched(patches),
        observing_loaders(script.passes),
        observing_model_calls(script.enter_model, script.leave_model),
        observing_optimizers(script.before_step, script.after_step),
        taps.tap(GradScaler, "step", script.scaler_step),
    ):
        pacing.is_quick = True
        try:
            yield
        finally:
            script.conclude()
            pacing.is_quick = pacing.has_jumped = pacing.is_condition_due = False
