"""The reference's callbacks: each feeds it from the tape, or calls a check and adds its records to the evidence."""

import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn
from weakref import WeakSet

from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dpaudit.compare import collecting
from dpaudit.compare.checks import unequal_work
from dpaudit.compare.checks.initial_weights import InitialWeightsCheck
from dpaudit.compare.checks.losses import Losses
from dpaudit.compare.checks.metrics import MetricChecks
from dpaudit.compare.checks.origin import Trace
from dpaudit.compare.checks.phases import Phases
from dpaudit.compare.checks.schedule_length import ScheduleLength
from dpaudit.compare.checks.step_checks import StepChecks
from dpaudit.compare.events import step_facts, weights
from dpaudit.compare.events.batch_data import data_among
from dpaudit.compare.events.callbacks import MODEL, Callbacks
from dpaudit.compare.events.hooks import watching
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.reported_numbers import ReportedNumber
from dpaudit.compare.events.rng import seed_everything
from dpaudit.compare.events.summaries import Summary
from dpaudit.compare.events.tape import TapeEnded
from dpaudit.compare.evidence import ComparedStep, EqualGradient, Evidence, LoadGap, Pair, Record, SplitByHand, Unequal
from dpaudit.compare.folder import EVIDENCE, OTHER_RANKS, PROGRAM, RANKS_ENDED, STATUS, Folder, Status
from dpaudit.compare.reference import last_writer, one_device
from dpaudit.compare.reference.constants import ConstantLog
from dpaudit.compare.reference.feed import Feed
from dpaudit.compare.reference.loss_scale import LossScale
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.compare.reference.running_statistics import RunningStatistics
from dpaudit.core import guard, naming, tolerances
from dpaudit.core.session import Session
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import fsdp as private_fsdp
from dpaudit.isolation.inside import milestones
from dpaudit.observe.loaders import LoaderPass
from dpaudit.processes.folder import IN_COMMAND, program_name
from dpaudit.report.records import Location

__tracebackhide__ = True

SAVED_EVERY = 2.0  # seconds
_LIBRARIES = frozenset(["lightning", "pytorch_lightning", "transformers.trainer", "accelerate"])


class Reference(Callbacks):
    """The script's process on one device. It moves the ``ReplayState`` on, and builds the ``Evidence``."""

    watches_setup = True

    def __init__(self, folder: Folder, accumulates: bool) -> None:
        super().__init__()
        self._folder = folder
        self._state = state = ReplayState(folder, accumulates)
        self._evidence = Evidence()
        self._saved_at = 0.0  # by the monotonic clock

        self._feed = Feed(state, self)
        self._statistics = RunningStatistics(state.tape)
        self.loss_scale = LossScale()

        losses = Losses()
        self._initial_weights = InitialWeightsCheck()
        self._step_checks = StepChecks(state, self.models, losses)
        self._metrics = MetricChecks(state, losses)
        self._phases = Phases(state, self._metrics.evaluations)
        self._trace = self._last_trace = Trace(state)
        self.schedule = ScheduleLength()

        self._evaluated: WeakSet[nn.Module] = WeakSet()  # the models that were evaluated in this window
        self._constants = ConstantLog(state)
        self._trains_by_hand = False
        self._only_makes_state = False  # the running step, which then counts as a part of the first

    @property
    def step(self) -> int:
        return self._state.step

    def start(self) -> bool:
        return not self.is_idle and self._is_the_recorded_program() and super().start()

    def _is_the_recorded_program(self) -> bool:
        """Return whether the tape is of this program. A command's others just run, until the comparison is made."""
        if not (self.started or self.is_over) and IN_COMMAND in os.environ:
            if self._folder.get(STATUS) is not None:
                self.is_over = True
                raise SystemExit
            self._folder.wait(partial(self._folder.has, PROGRAM), unless=RANKS_ENDED)
            self.is_over = self._folder.get(PROGRAM) != program_name()
        return not self.is_over

    # The evidence.

    def _add(self, *records: Record | None) -> None:
        for record in records:
            if record is not None:
                self._evidence = collecting.with_record(self._evidence, record)

    def _set(self, **fields: Any) -> None:
        self._evidence = replace(self._evidence, **fields)

    def save(self) -> None:
        """Put the evidence so far in the folder, where the command reads it even if this process is killed."""
        self._set(
            batch_sizes=self._state.batch.layout.sizes,
            enlarged=self._state.batch.is_enlarged,
            loose_length=self._feed.batches.loose_length,
            unread=self._feed.unread,
            metrics=self._metrics.results(),
            libraries=_LIBRARIES.intersection(sys.modules),
        )
        self._set(constants=self._constants.constants(self._evidence.metrics, self._evidence.believed_ranks))
        if self._trains_by_hand and self.step == 1:
            self._evidence = unequal_work.without_later_gaps(self._evidence)
        self._folder.put(EVIDENCE, self._evidence)
        self._saved_at = time.monotonic()

    def _stop(self, status: Status = Status.FINISHED) -> NoReturn:
        """Save the evidence and end the script, since nothing that it does from here on can be compared."""
        self.is_over = True
        self.save()
        self._folder.put(STATUS, status)
        raise SystemExit

    def on_error(self, error: Exception) -> None:
        if not isinstance(error, TapeEnded):
            self._set(skips=(*self._evidence.skips, guard.failure("the comparison with one device", error)))
        self._stop()

    def finish(self) -> None:
        """Compare what follows the last optimizer step, once the script has ended, and stop."""
        with self.working():
            if self._state.tape.heads("step"):
                self._set(outlasted="many")
            else:
                self._add(self._step_checks.compare_state(self.models.tensors(), self.rounding))
                self._set(short_schedule=self.schedule.conclude())
            self.read_written_files()
            self._close_window()
        self._stop()

    # Setting up.

    def on_group(self, rank: int, world_size: int) -> None:
        """Note that the script has asked to be this rank of so many, though it gets one process."""
        self._set(believed_ranks=max(self._evidence.believed_ranks, world_size))
        if rank:
            self.is_over = True
            self._folder.put(OTHER_RANKS)

    def on_model_found(self, name: str) -> None:
        tape, tensors, variables = self._state.tape, self.models.tensors(name), self._evidence.variables
        self._set(variables={**variables, name: naming.name_for(self.models[name], set(variables.values()))})
        shards = self._state.shards
        if (theirs := shards.initial_weights(tape.take(("model", name)), tensors, tape.world)) is None:
            self._set(ranks=tape.world)
            self._add(SplitByHand())
            self._stop()
        stages = [event for window in tape.windows for event in window.events.get("stage", ())]
        theirs |= shards.joined(stages, tensors)
        self._add(self._initial_weights.repeated(shards.by_hand.repeated, theirs, tensors, self.step))
        if self._evidence.initial_weights is None:
            self._add(self._initial_weights.compare(theirs, tensors, self.step))
        weights.write(tensors, theirs)
        weights.write(self.models.tensors(name, gathered=True), theirs)  # the script may have prefetched them

    def on_state_loaded(self, keys: Any) -> None:
        if not self._is_the_recorded_program():
            return
        for event in self._state.tape.take(("load", place := here()))[:1]:
            missing, is_prefixed = event.facts
            self._set(checkpoints_loaded=self._evidence.checkpoints_loaded + 1)
            if missing != len(keys.missing_keys):
                self._add(LoadGap(self.step, Pair(missing, len(keys.missing_keys)), is_prefixed, place))

    def on_optimizer_made(self) -> None:
        self._set(has_optimizer=True)

    def on_checkpoint_saved(self) -> None:
        self._set(checkpoints_saved=self._evidence.checkpoints_saved + 1)

    # Batches and random draws.

    def on_loader_length(self, loader: DataLoader[Any], length: int) -> int:
        return self._feed.batches.length(loader, length) if self._is_the_recorded_program() else length

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        """Return the ranks' next batches as one, or the loader's own if they made no such pass."""
        if not self.start():
            return load()
        batch, replayed = self._feed.next_batch(loader_pass, load)
        with self.working():
            if replayed and replayed.trained:
                self._phases.on_training_batch(batch)
            elif replayed:
                length = self._feed.batches.length(replayed.loader, loader_pass.length or 0)
                self._phases.on_evaluation_batch(loader_pass, length)
        return batch

    def on_data_used(self, operation: str, data: list[Tensor], beside: Tensor | None) -> None:
        if self._trace.began_alike and not self._feed.draws.has_drawn:
            self._feed.manual_batches.keep_own_samples()
        if self._phases.is_training and self._feed.replace_data(operation, data, beside):
            self._trace.forget_departure()

    def on_draw(self, name: str, result: Tensor, again: Callable[[], Tensor]) -> None:
        self._feed.replace_draw(name, result, self._phases.is_evaluating(self.in_model))

    def on_unseen_draw(self) -> None:
        self._state.unequal |= {Unequal.RANDOM_DRAWS}

    def on_batch_norm(self, values: Tensor) -> list[Tensor | None]:
        return self._feed.draws.chunks(values)

    def on_pairing(self, operation: str, values: Tensor) -> list[Tensor | None]:
        chunks = self._feed.draws.chunks(values, operation)
        return chunks if self._phases.is_training else []

    # The forward pass.

    def on_model_call(self, model: nn.Module, inputs: list[Tensor]) -> None:
        if (data := data_among(inputs)) and self._phases.is_training:
            self.on_data_used(MODEL, data, None)
        if not self._phases.enter_model(model, inputs, data):
            return
        self._metrics.on_evaluation_input(data)
        if model not in self._evaluated:
            self._evaluated.add(model)
            self._step_checks.on_evaluation(model)
            if self.models.statistics:
                tensors = self.models.within([model], self.models.tensors())
                self._statistics.on_evaluation(self.models.running_statistics(tensors))

    def on_model_return(self, outputs: list[Tensor]) -> None:
        self._phases.leave_model(outputs)

    def on_operation(self, operation: str, operands: list[Tensor], written: list[Tensor], result: Any) -> None:
        self._trace.on_operation(operation, operands, result)
        self._trace.noise.on_operation()
        if self._state.shards.by_hand.finds_fused_layer(operands, result):
            self._state.unequal |= {Unequal.FUSED_LAYER}
            self._state.is_evaluation_unequal = True
        if operation == "item" and isinstance(result, int | float):
            self._constants.on_number(result)
        if written:
            # Before the start, `.data` is set to move a model.
            is_setup = not self.started and operation in ("__set_data__", *last_writer.FREEZES)
            if operation != "__set_grad__" and not is_setup:
                last_writer.written(written[0], operation, self._state.moment)
        elif isinstance(result, Tensor) and (not self.in_model or self.is_traced):
            last_writer.made(result, operands, operation, self._state.moment)
        if self.started:
            self._phases.on_operation(operation, operands, written, result, self.in_model)

    def on_buffer_set(self, module: nn.Module, name: str, buffer: Tensor | None) -> None:
        """Count ``module.buffer = value`` as a write, although no operation makes it."""
        if self.started and not self.is_idle and buffer is not None:
            last_writer.written(buffer, "__setattr__", self._state.moment)

    def on_division(self, operation: str, result: Any, divisor: float) -> None:
        if divisor:
            is_sum = partial(self._trace.is_sum, operation, result)
            self._constants.on_division(result, divisor, self._evidence.believed_ranks, self.in_model, is_sum)

    def on_traced_result(self, operation: str, summary: Summary, operands: list[Tensor], result: Tensor) -> None:
        if self._phases.is_training:
            self._trace.compare(operation, summary, operands, result, self.rounding)

    # Backward and the optimizer step.

    def before_traced_backward(self, loss: Tensor) -> None:
        self._trace.before_backward(loss, private_fsdp.as_gathered(self.models.tensors()), self.rounding)

    def after_backward(self) -> None:
        state = self._state
        state.backwards += 1
        state.moment += 1
        self._phases.after_backward()
        self._feed.after_backward()
        if self.step == 1 and state.backwards == tolerances.STEPS_WITHOUT_OPTIMIZER + 1:
            self._trains_by_hand = unequal_work.are_updated_by_hand(self.models.tensors())
        can_start_again = self.step == 1 and not state.accumulates and state.tape.world > 1
        if can_start_again and state.backwards > state.expected_backwards > 0:
            self._stop(Status.NEEDS_ACCUMULATION)

    def before_unscale(self, gradients: weights.Tensors) -> None:
        """Make GradScaler skip the steps that the ranks skip, and no others."""
        overflows = not weights.are_finite(gradients)
        with private_dispatcher.unobserved():
            if self.on_overflow_check(overflows):
                for gradient in list(gradients.values())[:1]:
                    gradient.mul_(math.nan)
            elif overflows:
                self.loss_scale.on_own_overflow()
                for gradient in gradients.values():  # the step is taken with the ranks'
                    gradient.zero_()

    def on_overflow_check(self, overflows: bool) -> bool:
        events = self._state.tape.take("overflow")
        if skips := any(event.facts for event in events) if events else overflows:
            self.has_overflowed = True
            self._phases.take_trained_samples()
        elif overflows:
            self._state.unequal |= {Unequal.OVERFLOW}
        return skips

    def before_step(self, optimizer: Optimizer) -> None:
        state = self._state
        if self.facts.continues:
            state.continue_step()
            self._trace = self._last_trace
        self._set(stepped_at=here())
        if not (events := state.tape.heads("step")):
            self._set(outlasted="one")
            self.read_written_files()
            self._close_window()
            self._stop()
        self._set(ranks=state.tape.world)
        self._statistics.before_step()
        state.unequal |= unequal_work.reasons(state, [event.facts for event in events])
        self._only_makes_state = step_facts.only_makes_state(optimizer, self.facts, self.step)
        result = self._step_checks.before_step(optimizer, self.facts, self._trace)
        uncounted = (ComparedStep, EqualGradient) if self._only_makes_state else ()
        self._add(*(record for record in result.records if not isinstance(record, uncounted)))
        if not self.facts.continues:
            self.schedule.on_optimizer_step(optimizer, state.batch)
        if state.shards.cuts and self.step == 1:
            tables = {
                name: state.shards.by_hand.records(self.models.tensors(name)) for name in self._evidence.variables
            }
            self._set(cut_parameters=tables)
        if not result.can_go_on:
            self._stop()

    def after_step(self, optimizer: Optimizer) -> None:
        self._add(self._step_checks.after_step(self._evidence))
        self._set(samples_per_step=max(self._phases.take_trained_samples(), self._evidence.samples_per_step))
        self._close_window()
        if 0 < self._folder.widened_steps <= self._evidence.steps:
            self._stop()
        self._state.advance()
        if self._only_makes_state and not self.facts.continues:
            self._state.continue_step()
        self._last_trace, self._trace = self._trace, Trace(self._state)
        if time.monotonic() > self._saved_at + SAVED_EVERY:
            self.save()

    def _close_window(self) -> None:
        """Judge this window's metrics, and take over rank 0's RNG state."""
        tape, evidence = self._state.tape, self._evidence
        evaluated = self._step_checks.take_evaluated_state()
        follows_state = any(not evaluated.isdisjoint(gap.first.names) for gap in evidence.states.values())
        self._metrics.conclude(follows_state, devices=tape.world * evidence.replicas)
        self._evaluated.clear()
        replicas = max([evidence.replicas, *(event.facts for event in tape.heads("replicas"))])
        self._set(ranks=tape.world, replicas=replicas)
        tape.heads("randomness")[0].facts.restore()

    # Metrics.

    def on_deferred_metric(self, label: str) -> None:
        self._metrics.on_deferred_metric(label)

    def on_report(self, place: Location | None, numbers: Iterator[ReportedNumber], tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._metrics.evaluations.on_converted(tensor)
        tolerance = max(tolerances.SAME_METRIC, tolerances.METRIC_ROUNDINGS * self.rounding)
        self._metrics.on_report(place, numbers, tolerance)


@contextmanager
def following(folder: Folder, accumulates: bool, session: Session) -> Iterator[None]:
    """Run the block as the reference: on one device, fed from the tape, and compared with it.

    If it ``accumulates``, it gets the ranks' batches one after another, and not joined.
    """
    seed_everything(folder.seed)
    reference = Reference(folder, accumulates)
    with (
        one_device.collapsed(session, reference.on_group),
        watching(reference),
        reference.schedule.observing(reference),
        reference.loss_scale.observing(reference),
        register_module_buffer_registration_hook(reference.on_buffer_set),
    ):
        has_failed = True
        try:
            yield
            has_failed = False
        except SystemExit as exit:
            has_failed = bool(exit.code)
            raise
        except Exception:
            traceback.print_exc(file=sys.__stderr__)  # for the report; the script's excepthook may send it elsewhere
            has_failed = not milestones.ends_at_final_refusal()  # after a last upload, all can be compared
            raise
        finally:
            # With a status in the folder, a child process was the reference, and this one only launched it.
            if reference.started and not reference.is_idle and folder.get(STATUS) is None:
                if has_failed:
                    reference.save()
                else:
                    with suppress(SystemExit):
                        reference.finish()
