"""Follows the reference's evaluations, and the numbers that the script takes out of their tensors.

A reported number *works out* if it is a sum, mean, ratio, percentage or perplexity of such numbers. That gives its
line, and with enough digits it proves that it is a result. ``solo/metrics.py`` measures the others.
"""

import inspect
import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

from torch import Tensor, nn

from dpaudit.compare.checks.picked_samples import PickedSamples
from dpaudit.compare.events.lines import calling_line, here
from dpaudit.compare.events.reported_numbers import SMALL, ReportedNumber
from dpaudit.compare.reference import last_writer
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.core import frames, tolerances
from dpaudit.core.storage_tags import StorageTag
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.observe.loaders import LoaderPass
from dpaudit.processes.quick import running_loops
from dpaudit.report.records import Location

PREFETCHED = 2  # batches by which loading may be ahead of the model
MOST_PICKED = 256  # values that are remembered of one tensor of picked samples

_SOURCE: StorageTag[int] = StorageTag("dpaudit_source")
EVALUATION, TRAINING = 1, 2  # what a tensor was computed from; the larger wins


def source_of(tensors: Sequence[Tensor]) -> int:
    """Return TRAINING or EVALUATION if one of the tensors was computed from such a batch, or else 0."""
    return max((_SOURCE.get(tensor) or 0 for tensor in tensors), default=0)


def mark(tensors: Sequence[Tensor], source: int) -> None:
    """Note that these tensors were computed from a training batch or from an evaluation's."""
    for tensor in tensors:
        _SOURCE.set(tensor, source)


def _is_among(number: ReportedNumber, values: Sequence[float]) -> bool:
    error = 0.51 * number.unit + tolerances.SAME_ARITHMETIC * abs(number.value)
    return math.isfinite(number.value) and any(abs(value - number.value) <= error for value in values)


@dataclass(eq=False)
class Extracted:
    """The Python numbers that one line took out of tensors, with ``item()`` and the like."""

    place: Location | None = None
    latest: list[float] = field(default_factory=list)  # since the latest batch came
    total: float = 0.0
    weighted: float = 0.0  # by the batches' sizes
    count: int = 0
    samples: int = 0
    made_at: Location | None = None  # the last tensor
    is_formatted: bool = False  # the line only prints it
    stretch: object = None  # of the training, over which they were taken
    batch_number: int = 0  # of the latest

    def add(self, values: list[float], batch_size: int, batch_number: int) -> None:
        """Note the values of one tensor."""
        earlier = self.latest if batch_number == self.batch_number else []
        self.latest, self.batch_number = [*earlier, *values][-SMALL:], batch_number
        self.total += sum(values)
        self.weighted += sum(values) * batch_size
        self.count, self.samples = self.count + len(values), self.samples + batch_size

    def gives(self, number: ReportedNumber, samples: int) -> bool:
        """Return whether the number works out from these."""
        if not self.count:
            return False
        means = [
            self.total / self.count,
            *(total / max(samples, 1) for total in (self.total, self.weighted, self.latest[-1])),
        ]
        plain = [*self.latest, self.total, *means, *(a / b for a, b in pairwise(self.latest) if b)]
        powers = (math.exp(min(value, 700)) for value in plain)
        return _is_among(number, [*plain, *(100 * value for value in plain), *powers])


@dataclass
class Evaluation:
    """One pass of a model over evaluation batches, and the numbers that the script took out of it."""

    loader_pass: "weakref.ref[LoaderPass] | None"
    step: int
    reader: Any = None  # the code of the function that reads the loader
    loop: int | None = None  # the id of that function's iterator, if the pass outlives the evaluation
    samples: int = 0
    batches: int = 0
    batch_size: int = 0  # of the batch that is being evaluated
    latest_sizes: tuple[int, ...] = ()  # of the last that were loaded, which a prefetcher has not all passed on
    repeats: int = 0  # samples that the ranks read twice, to even out their shards
    is_at_last_batch: bool = False
    has_outputs: bool = False
    extracted: dict[tuple[frames.Site, ...], Extracted] = field(default_factory=dict)  # by the script's stack
    means: Extracted = field(default_factory=Extracted)  # the single numbers that the model returned
    first_outputs: list[float] = field(default_factory=list)  # of the first large tensor that left torch
    picked: dict[Location | None, list[list[float]]] = field(default_factory=dict)  # by line, each pick's values

    @property
    def is_peek(self) -> bool:
        """Whether the script has only looked at a batch, as with ``next(iter(loader))``, and given it to no model."""
        return self.loader_pass is not None and self.batches <= 2 and not self.has_outputs  # one may be prefetched

    @property
    def is_under_way(self) -> bool:
        """Whether its loop is still running, so that a reported number is only progress."""
        loader_pass = self.loader_pass and self.loader_pass()
        if not loader_pass or not loader_pass.is_open:
            return False
        if self.loop is not None:
            readers = (frame for frame in frames.outwards() if frame.f_code is self.reader)
            return any(self.loop in map(id, running_loops.iterators(frame)) for frame in readers)
        if frames.code_owner(self.reader.co_filename) != frames.USER and not self.is_at_last_batch:
            return True  # a framework's fetcher, which has returned
        return any(frame.f_code is self.reader for frame in frames.outwards())

    def is_accounted_for(self, agreeing: set[Extracted]) -> bool:
        """Return whether each value that left torch went into a number on which both runs agree."""
        return not self.first_outputs and all(
            numbers in agreeing and numbers.count in (1, self.batches) for numbers in self.extracted.values()
        )


class Evaluations:
    """The reference's latest evaluations, and what the script has taken out of its training's tensors."""

    def __init__(self, state: ReplayState) -> None:
        self._state = state
        self._evaluations: deque[Evaluation] = deque(maxlen=8)
        self._training: dict[Location | None, Extracted] = {}
        self.begun = 0
        self.picked = PickedSamples()
        self.left_torch_at: Location | None = None  # the latest line that converted an evaluation's tensor
        # By line and model, the calls that look like an evaluation's: whether their outputs go into training.
        self._calls: dict[tuple[Location | None, int], bool] = {}
        self._latest_call: tuple[Location | None, int] | None = None  # in this window
        self._latest_call_step = 0

    @property
    def places(self) -> frozenset[Location | None]:
        """The lines that call a model to evaluate it."""
        return frozenset(place for (place, _), is_teacher in self._calls.items() if not is_teacher)

    def is_evaluation(self, model: nn.Module) -> bool:
        """Note a call without gradients or in eval mode, and return False if it has been seen to serve the training.

        A teacher's does, and a generator's while the critic learns.
        """
        self._latest_call, self._latest_call_step = (calling_line(), id(model)), self._state.step
        return not self._calls.setdefault(self._latest_call, False)

    def on_training_use(self, tensors: Sequence[Tensor]) -> None:
        """Note that these tensors go into something that is trained on."""
        while self._evaluations and self._evaluations[-1].is_peek and self._evaluations[-1].step == self._state.step:
            self._evaluations.pop()
            self.begun -= 1
        is_pending = self._latest_call_step == self._state.step
        if self._latest_call and is_pending and any(_SOURCE.get(tensor) == EVALUATION for tensor in tensors):
            self._calls[self._latest_call], self._latest_call = True, None
            if self._evaluations and not self._evaluations[-1].loader_pass and self._evaluations[-1].batches == 1:
                self._evaluations.pop()
                self.begun -= 1

    @property
    def current(self) -> list[Evaluation]:
        """Those of this window, the latest first."""
        return [evaluation for evaluation in self.recent if evaluation.step == self._state.step]

    @property
    def recent(self) -> list[Evaluation]:
        """Those of this window and the one before, the latest first."""
        return [evaluation for evaluation in reversed(self._evaluations) if evaluation.step >= self._state.step - 1]

    def delivered(self, loader_pass: LoaderPass, length: int | None) -> None:
        """Count a loader's batch for evaluation. The first of a pass begins a new evaluation."""
        rows = self._state.batch.layout
        size = len(rows.order or range(sum(rows.sizes)))
        is_endless = loader_pass.length is None and not loader_pass.is_stream  # one pass serves every evaluation
        if not loader_pass.batches or not self._evaluations or (is_endless and not self._is_reading(loader_pass)):
            callers = (f for f in frames.outwards() if frames.code_owner(f.f_code.co_filename) < frames.TORCH)
            reader = next((f for f in callers if not f.f_code.co_flags & inspect.CO_GENERATOR), frames.caller())
            loop = next(map(id, reversed(running_loops.iterators(reader))), None) if is_endless else None
            self._evaluations.append(Evaluation(weakref.ref(loader_pass), self._state.step, reader.f_code, loop))
            self.begun += 1
        evaluation = self._count_batch(size)
        evaluation.repeats += sum(rows.sizes) - size
        evaluation.is_at_last_batch = loader_pass.batches + 1 >= (length or 0)

    def _is_reading(self, loader_pass: LoaderPass) -> bool:
        """Return whether the latest evaluation is over this pass, and has not ended."""
        latest = self._evaluations[-1]
        is_same = latest.loader_pass is not None and latest.loader_pass() is loader_pass
        return is_same and latest.step == self._state.step and latest.is_under_way

    def on_manual_batch(self, data: Sequence[Tensor]) -> None:
        """Count an evaluation batch that no loader gave."""
        latest = self._evaluations[-1] if self._evaluations else None
        if latest is None or latest.loader_pass or latest.step != self._state.step:
            self._evaluations.append(Evaluation(None, self._state.step))
            self.begun += 1
        with private_dispatcher.unobserved():
            self._count_batch(len(data[0]) if data else 1)

    def _count_batch(self, size: int) -> Evaluation:
        evaluation = self._evaluations[-1]
        evaluation.batch_size, evaluation.samples = size, evaluation.samples + size
        evaluation.batches += 1
        evaluation.latest_sizes = (*evaluation.latest_sizes[-PREFETCHED:], size)
        return evaluation

    def on_input(self, data: Sequence[Tensor]) -> None:
        """Note which of the batches that were loaded last a model evaluates now, by its size."""
        with private_dispatcher.unobserved():
            for evaluation in self.current[:1]:
                if data and len(data[0]) in evaluation.latest_sizes:
                    evaluation.batch_size = len(data[0])

    def on_output(self, outputs: Sequence[Tensor]) -> None:
        """Note the first scalar that the model returned, which may be its batch's mean loss."""
        if self._evaluations:
            self.picked.on_output(outputs, self._evaluations[-1].batch_size)
        for evaluation in self.current:
            evaluation.has_outputs = True
        with private_dispatcher.unobserved():
            for output in outputs if self._evaluations else ():
                if private_tensors.has_readable_values(output) and not output.ndim and output.is_floating_point():
                    evaluation = self._evaluations[-1]
                    return evaluation.means.add([float(output)], evaluation.batch_size, evaluation.batches)

    def on_converted(self, tensor: Tensor, is_formatted: bool = False) -> None:
        """Note the values of a tensor that the script turns into Python numbers, an array or text."""
        if not (source := source_of([tensor])):
            return
        is_picked = tensor in self.picked
        with private_dispatcher.unobserved():
            tensor = private_dtensor.local_part(tensor)
            if not (private_tensors.has_readable_values(tensor) and tensor.numel()):
                return
            values = list(map(float, tensor.real.flatten()[: MOST_PICKED if is_picked else SMALL].tolist()))
            is_small = tensor.numel() <= SMALL
        if source == TRAINING and is_small:
            numbers = self._training.get(here(), Extracted())
            if numbers.stretch != (stretch := (self._state.batch.epoch, self.begun)):
                numbers = self._training[here()] = Extracted(stretch=stretch)
            numbers.add(values, sum(self._state.batch.layout.sizes), self._state.step)
        elif source == EVALUATION and self._evaluations:
            evaluation = self._evaluations[-1]
            self.left_torch_at = here()
            if is_picked and len(picks := evaluation.picked.setdefault(here(), [])) <= SMALL:
                picks.append(values)
            if not is_small:
                evaluation.first_outputs = evaluation.first_outputs or values
                return
            # With the libraries' lines, since all that `trainer.evaluate()` converts has the same line of the user's.
            stack = frames.sites(frames.caller(), frames.LIBRARY)
            numbers = evaluation.extracted.setdefault(stack, Extracted(here()))
            numbers.add(values, evaluation.batch_size, evaluation.batches)
            numbers.made_at, numbers.is_formatted = last_writer.place(tensor), is_formatted

    def behind(self, number: ReportedNumber) -> Iterator[Extracted]:
        """Yield the values of a recent evaluation from which this number works out, the latest first."""
        for evaluation in self.recent:
            yield from (
                numbers
                for numbers in reversed(evaluation.extracted.values())
                if numbers.gives(number, evaluation.samples)
            )

    def is_of_training(self, number: ReportedNumber) -> bool:
        """Return whether this number works out from values of the training."""
        return any(
            extracted.gives(number, samples)
            for extracted in self._training.values()
            for samples in (extracted.samples, self._state.batch.samples)
        )

    def is_of_one_sample(self, number: ReportedNumber) -> bool:
        """Return whether this number is an output as it left torch, as when a script shows a few predictions."""
        for evaluation in self.current:
            values = list(evaluation.first_outputs) if number.has_digits() or number.is_whole else []
            for place, picks in evaluation.picked.items():  # a line with more goes through all samples
                if len(picks) <= SMALL and (number.has_digits() or place == here()):
                    values += chain.from_iterable(picks)
            if number.is_whole:
                values += (value for numbers in evaluation.extracted.values() for value in numbers.latest)
            if _is_among(number._replace(unit=0.0) if number.is_whole else number, values):
                return True
        return False

    def padding_effect(self, number: ReportedNumber) -> float:
        """Return how far the samples that pad the ranks' shards may move this number.

        A model that returns its batch's mean has counted them, whatever the script then drops.
        """
        size = abs(number.value)
        for evaluation in (evaluation for evaluation in self.recent if evaluation.repeats):
            share = evaluation.repeats / evaluation.samples
            if self._state.batch.is_shortened:  # the script's cut to the dataset's length then keeps them too
                return share * max(size, 1 if size <= 5 else 100)  # a share, or a percentage
            if evaluation.means.gives(number, evaluation.samples):
                return share / 2 * size * math.log(max(size, math.e))  # for a perplexity
        return 0.0
