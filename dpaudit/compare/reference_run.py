"""In the run on one device: takes the ranks' batches, draws and weights from the tape, and notes what differs."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dpaudit.compare.checks import differences, metrics, origin
from dpaudit.compare.checks.initial_weights import Starts
from dpaudit.compare.checks.metrics import EVALUATION, TRAINING
from dpaudit.compare.checks.step_checks import Rungs
from dpaudit.compare.events import reported_numbers, shards, summaries, weights
from dpaudit.compare.events.batch_data import data_among, tensors_of
from dpaudit.compare.events.callbacks import MODEL, Run
from dpaudit.compare.events.hooks import watching
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.operations import writes
from dpaudit.compare.events.rng import seed_everything
from dpaudit.compare.events.summaries import Summary
from dpaudit.compare.events.tape import Ended
from dpaudit.compare.evidence import CHANCE, LoadGap, Pair
from dpaudit.compare.folder import EVIDENCE, STATUS, Folder, Status, Strategy
from dpaudit.compare.reference import last_writer, manual_batches, one_device
from dpaudit.compare.reference.batches import Batches
from dpaudit.compare.reference.draws import Draws
from dpaudit.compare.reference.joining import rows_in
from dpaudit.compare.reference.replay_state import Feed
from dpaudit.compare.reference.row_order import Rows
from dpaudit.core import guard, naming, trees
from dpaudit.core.session import Session
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.observe.loaders import LoaderPass

__tracebackhide__ = True

SAVED_EVERY = 2.0  # seconds
_LIBRARIES = ("lightning", "pytorch_lightning", "transformers.trainer", "accelerate")


class Reference(Run):
    watches_setup = True

    def __init__(self, folder: Folder, deals: bool) -> None:
        super().__init__()
        self._folder = folder
        self._feed = feed = Feed(folder, deals)
        self.evidence = feed.evidence
        self._batches, self._draws, self._entries = (
            Batches(feed, self.datasets),
            Draws(feed),
            manual_batches.Entries(feed),
        )
        self._figures, self._trace = metrics.Figures(feed), origin.Trace(feed)
        self._rungs, self._starts = Rungs(feed, self.models, self._figures.losses), Starts()
        self._evaluated: WeakSet[nn.Module] = WeakSet()  # in this window
        self._source = TRAINING  # of the running model's outputs
        self._trained_at = 0  # the step before which a loader last gave a batch to train on
        self._loaded_at = 0  # and one to evaluate
        self._means: set[object] = set()  # the lines that divide by the batch size, each with that
        self._saved = 0.0

    @property
    def step(self) -> int:
        return self._feed.step

    def save(self) -> None:
        self.evidence.batch_sizes = self._feed.rows.sizes
        self.evidence.unread = self._batches.unread or self._entries.unread()
        self.evidence.libraries = sys.modules.keys() & set(_LIBRARIES)
        self._folder.put(EVIDENCE, self.evidence)
        self._saved = time.monotonic()

    def _stop(self, status: Status = Status.FINISHED) -> NoReturn:
        """Nothing that the script does from here on can be compared."""
        self.is_over = True
        self.save()
        self._folder.put(STATUS, status)
        raise SystemExit

    def failed(self, error: Exception) -> None:
        if not isinstance(error, Ended):
            self.evidence.skips[guard.failure("the comparison with one device", error)] = None
        self._stop()

    def found_model(self, name: str) -> None:
        tensors, variables = self.models.tensors(name), self.evidence.variables
        variables[name] = naming.name_for(self.models[name], set(variables.values()))
        theirs = shards.joined(self._feed.tape.take(("model", name)), tensors)
        stages = [event for window in self._feed.tape.windows for event in window.events.get("stage", ())]
        theirs |= shards.joined(stages, tensors)
        if self._feed.tape.world > 1 and shards.are_cut_by_hand(theirs, tensors):
            self._rungs.give_up()
            self._stop()
        self.evidence.start = self.evidence.start or self._starts.compare(theirs, tensors, self.step)
        weights.write(tensors, theirs)
        weights.write(self.models.tensors(name, gathered=True), theirs)  # the script may have prefetched them

    @property
    def _is_training(self) -> bool:
        return torch.is_grad_enabled() and self._feed.backwards < self._feed.expected_backwards

    @property
    def _is_evaluating(self) -> bool:
        return self._source == EVALUATION if self.in_model else not (self._is_training or self._trained_at == self.step)

    def entering(self, model: nn.Module, inputs: list[Tensor]) -> None:
        if (data := data_among(inputs)) and self._is_training:
            self.meeting(MODEL, data, None)
        is_training = metrics.source_of(inputs) == TRAINING or (self._is_training and model.training)
        self._source = TRAINING if is_training else EVALUATION
        if not is_training and self._loaded_at != self.step:
            self._figures.evaluating(data)
        if not is_training:
            self._figures.saw(data)
            if model not in self._evaluated:
                self._evaluated.add(model)
                self._rungs.evaluating(model)

    def left(self, outputs: list[Tensor]) -> None:
        metrics.mark(outputs, self._source)
        if self._source == EVALUATION:
            self._figures.returned(outputs)

    def meeting(self, operation: str, data: list[Tensor], beside: Tensor | None) -> None:
        self._entries.has_the_samples |= self._trace.began_alike and not self._draws.has_drawn
        if self._is_training and self._entries.replace(operation, data, beside):
            self._trace.forget_departure()

    def computed(self, operation: str, operands: list[Tensor], result: Any) -> None:
        written = operands[:1] if writes(operation) else []
        if written:
            # Before the start, `.data` is set to move a model.
            if operation != "__set_grad__" and (
                self.started or operation not in ("__set_data__", *last_writer.FREEZES)
            ):
                last_writer.written(written[0], operation, self._feed.moment)
        elif isinstance(result, Tensor) and (not self.in_model or self.step <= summaries.TRACED_STEPS):
            last_writer.made(result, operands, operation, self._feed.moment)
        if not self.started or (self.in_model and self._source == TRAINING):
            return
        if operation in metrics.EXITS and operands:
            self._figures.taken_out(operands[0], operation in metrics.FORMATS)
        elif source := max(metrics.source_of(operands), EVALUATION * self.in_model):
            written = operands if "gather" in operation and operation != "gather" else written  # a collective's outputs
            metrics.mark(written or trees.tensors_in([result]), source)

    def divided(self, operation: str, result: Tensor, divisor: float) -> None:
        """A sum over the batch that is divided by one rank's batch size is a mean, and must stay one."""
        feed = self._feed
        if not (feed.evidence.enlarged and len(sizes := feed.rows.sizes) > 1 and result.requires_grad):
            return
        if (place := (here(), divisor)) not in self._means:
            is_batch_size = divisor % sizes[0] == 0 and divisor != sum(sizes) and result.numel() == 1
            if not (is_batch_size and self._trace.is_sum(operation, result)):
                return
            self._means.add(place)
        result.div_(len(sizes))

    def traced(self, operation: str, summary: Summary, operands: list[Tensor], result: Tensor) -> None:
        if self._is_training:
            self._trace.compare(operation, summary, operands, result, differences.tolerance(self.rounding))

    def went_backward(self) -> None:
        feed = self._feed
        feed.backwards, feed.moment = feed.backwards + 1, feed.moment + 1
        self._draws.forget()
        self._entries.backward()
        if self.step == 1 and not feed.deals and feed.tape.world > 1 and feed.backwards > feed.expected_backwards > 0:
            self._stop(Status.NEEDS_ACCUMULATION)

    def before_step(self, optimizer: Optimizer) -> None:
        self.evidence.stepped_at = here()
        if not self._feed.tape.heads("step"):
            self.evidence.outlasted = "one"
            self._stop()
        if not self._rungs.before_step(optimizer, self.facts, self._trace):
            self._stop()

    def after_step(self, optimizer: Optimizer) -> None:
        self._rungs.after_step()
        self._close_window()
        self._feed.advance()
        self._trace = origin.Trace(self._feed)
        if time.monotonic() > self._saved + SAVED_EVERY:
            self.save()

    def _close_window(self) -> None:
        tape, evidence = self._feed.tape, self.evidence
        self._figures.conclude(self._rungs.has_evaluated_other_state())
        self._evaluated.clear()
        evidence.ranks = tape.world
        evidence.replicas = max([evidence.replicas, *(event.facts for event in tape.heads("replicas"))])
        tape.heads("randomness")[0].facts.restore()

    def drawn(self, name: str, result: Tensor, again: Callable[[], Tensor]) -> None:
        self._draws.replace(name, result, self.in_model, self._is_evaluating)

    def unseen_draw(self) -> None:
        self._feed.unequal = CHANCE

    def normalising(self, values: Tensor) -> list[Tensor | None]:
        return self._draws.chunks(values)

    def measured(self, loader: DataLoader[Any], length: int) -> int:
        return self._batches.length(loader, length)

    def next_batch(self, loader_pass: LoaderPass, load: Callable[[], Any]) -> Any:
        if not self.start():
            return load()
        with self.working():
            replayed = self._batches.replayed(loader_pass)
            batch = self._batches.next(replayed) if replayed and not replayed.is_left_alone else []
            if replayed:
                self._batches.count_unread(replayed, load)
        if not replayed or replayed.is_left_alone:
            with self.unwatched():
                batch = [load()]
            self._feed.rows, self._feed.reads_its_own = Rows((rows_in(batch[0]),)), True
        if not batch:
            raise StopIteration
        with self.working():
            if replayed and replayed.trained:
                metrics.mark(tensors_of(batch), TRAINING)
                self._trained_at = self.step
            elif replayed:
                self._loaded_at = self.step
                self._figures.delivered(loader_pass, self._batches.length(replayed.loader, loader_pass.length or 0))
        return batch[0]

    def loaded_state(self, keys: Any) -> None:
        for event in self._feed.tape.take(("load", place := here()))[:1]:
            missing, is_prefixed = event.facts
            if missing != len(keys.missing_keys) and not self.evidence.load:
                self.evidence.load = LoadGap(self.step, Pair(missing, len(keys.missing_keys)), is_prefixed, place)

    def unscaling(self, gradients: weights.Tensors) -> None:
        """A rank's loss is a mean over fewer samples, so it overflows sooner; the scaler must skip the same steps."""
        if any(event.facts for event in self._feed.tape.take("overflow")):
            with private_dispatcher.unobserved():
                for gradient in list(gradients.values())[:1]:
                    gradient.mul_(math.nan)

    def deferred(self, label: str) -> None:
        self._figures.given_at[label] = here()

    def reported(self, values: list[Any]) -> None:
        for tensor in (item for value in values if isinstance(value, dict) for item in value.values()):
            if isinstance(tensor, Tensor):
                self._figures.taken_out(tensor)
        # Ranks that evaluate with BatchNorm statistics of their own differ by a little, which the audit tells of.
        is_exact = len({event.facts for event in self._feed.tape.heads("statistics")}) < 2
        self._figures.reported(reported_numbers.in_values(values), max(3e-5, 3 * self.rounding) if is_exact else 0.1)

    def finish(self) -> None:
        with self.working():
            if self._feed.tape.heads("step"):
                self.evidence.outlasted = "many"
            else:
                self._rungs.compare_state(self.models.tensors(), self.rounding)
            self._close_window()
        self._stop()

    def asked_for_world_size(self, world_size: int) -> None:
        self.evidence.believed_ranks = max(self.evidence.believed_ranks, world_size)

    def rebound(self, module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if self.started and not self.is_idle and buffer is not None:
            last_writer.written(buffer, "__setattr__", self._feed.moment)


@contextmanager
def following(folder: Folder, strategy: Strategy, session: Session) -> Iterator[None]:
    seed_everything(folder.seed)
    reference = Reference(folder, strategy.accumulates)
    with (
        one_device.collapsed(reference.asked_for_world_size, strategy, session),
        watching(reference),
        register_module_buffer_registration_hook(reference.rebound),
    ):
        has_failed = True
        try:
            yield
            has_failed = False
        except SystemExit as exit:
            has_failed = bool(exit.code)
            raise
        finally:
            if reference.started and not reference.is_idle and folder.get(STATUS) is None:
                with suppress(SystemExit):
                    reference.save() if has_failed else reference.finish()
