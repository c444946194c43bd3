"""Compares the numbers that a script reports, if they are metrics: results of an evaluation."""

import inspect
import math
import re
import weakref
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any

from torch import Tensor

from dpaudit.compare.checks.losses import Losses
from dpaudit.compare.collecting import counted
from dpaudit.compare.events.batch_data import sample_digests
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.reported_numbers import MOST_NUMBERS, ReportedNumber
from dpaudit.compare.evidence import MetricGap, MetricResults, Pair, Recurring
from dpaudit.compare.reference import last_writer
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.core import frames, tolerances
from dpaudit.core.storage_tags import StorageTag
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.observe.loaders import LoaderPass
from dpaudit.report.records import Location, NotChecked

MOST_SAMPLES = 100_000
FORMATS = ("__format__", "__repr__")
CONVERSIONS = frozenset(["item", "tolist", "numpy", "__array__", "__float__", "__int__", *FORMATS])

# Where a result was worked out beyond torch, in a way that is not followed, only its name can tell what it is.
_METRIC = re.compile(
    r"(?<![a-z])(acc(uracy)?|f1|auc|auroc|precision|recall|m?iou|dice|map|bleu|rouge|perplexity|ppl|r?mse|mae|psnr)"
    r"(?![a-z])|(val|test|eval)\w*[ _/](loss|error)",
    re.IGNORECASE,
)
_HELD_OUT = re.compile(r"(?<![a-z])(val|test|eval|dev)", re.IGNORECASE)
_LOSS = re.compile(r"loss|acc|err", re.IGNORECASE)

_SOURCE: StorageTag[int] = StorageTag("dpaudit_source")
EVALUATION, TRAINING = 1, 2  # what a tensor was computed from; the larger wins


Key = tuple[Location | None, str, int]  # a line, a label, and which of the numbers with that label


def _has_digits(number: ReportedNumber) -> bool:
    """Return whether the number has too many digits to equal another by chance."""
    return abs(number.value) >= tolerances.ENOUGH_DIGITS * number.unit


def _is_named(label: str) -> bool:
    return bool(_METRIC.search(label) or _LOSS.search(label))


def source_of(tensors: Sequence[Tensor]) -> int:
    """Return TRAINING or EVALUATION if one of the tensors was computed from such a batch, or else 0."""
    return max((_SOURCE.get(tensor) or 0 for tensor in tensors), default=0)


def mark(tensors: Sequence[Tensor], source: int) -> None:
    """Note that these tensors were computed from a training batch or from an evaluation's."""
    for tensor in tensors:
        _SOURCE.set(tensor, source)


@dataclass
class _Extracted:
    """The Python numbers that one line took out of tensors, with ``item()`` and the like."""

    latest: list[float] = field(default_factory=list)  # of the last tensor, or the last two single numbers
    total: float = 0.0
    weighted: float = 0.0  # by the batches' sizes
    count: int = 0
    samples: int = 0
    made_at: Location | None = None  # the last tensor
    is_formatted: bool = False  # the line only prints it
    stretch: object = None  # of the training, over which they were taken

    def add(self, values: list[float], batch: int) -> None:
        self.latest = [*self.latest[-1:], *values] if len(values) == 1 else values
        self.total += sum(values)
        self.weighted += sum(values) * batch
        self.count, self.samples = self.count + len(values), self.samples + batch

    def gives(self, number: ReportedNumber, samples: int) -> bool:
        """Return whether the number is a sum, mean, ratio, percentage or perplexity of these."""
        if not math.isfinite(number.value):
            return False
        means = [
            self.total / self.count,
            *(total / max(samples, 1) for total in (self.total, self.weighted, self.latest[-1])),
        ]
        plain = [*self.latest, self.total, *means, *(a / b for a, b in pairwise(self.latest) if b)]
        results = [*plain, *(100 * value for value in plain), *(math.exp(min(value, 700)) for value in plain)]
        return any(abs(result - number.value) <= 0.51 * number.unit + 1e-6 * abs(number.value) for result in results)


@dataclass
class _Evaluation:
    """One pass of a model over evaluation batches, and the numbers that the script took out of it."""

    loader_pass: "weakref.ref[LoaderPass] | None"
    step: int
    reader: Any = None  # the code of the function that reads the loader
    samples: int = 0
    batch: int = 0
    repeats: int = 0  # samples that the ranks read twice, to even out their shards
    is_at_last_batch: bool = False
    extracted: dict[Location | None, _Extracted] = field(default_factory=dict)
    means: _Extracted = field(default_factory=_Extracted)  # the single numbers that the model returned

    @property
    def is_under_way(self) -> bool:
        """Whether its loop is still running, so that a reported number is only progress."""
        loader_pass = self.loader_pass and self.loader_pass()
        if not loader_pass or not loader_pass.is_open:
            return False
        if frames.code_owner(self.reader.co_filename) != frames.USER and not self.is_at_last_batch:
            return True  # a framework's fetcher, which has returned
        return any(frame.f_code is self.reader for frame in frames.outwards())


class MetricChecks:
    """Compares the reported numbers that the reference computed from an evaluation's outputs."""

    def __init__(self, state: ReplayState, losses: Losses) -> None:
        self._state = state
        self._evaluations: deque[_Evaluation] = deque(maxlen=4)
        self._progress: set[object] = set()  # lines and labels that are reported while an evaluation runs
        self._training: dict[Location | None, _Extracted] = {}
        self._evaluations_begun = 0
        self._measures_training = False  # the script takes more than the loss out of the training's outputs
        self._not_results: set[object] = set()  # lines and labels whose number once did not follow from an evaluation
        self._samples: set[int] = set()
        self._has_read_own_samples = False
        self._gaps: list[tuple[Key, MetricGap]] = []
        self._agreed: list[float] = []
        self._suspects: list[tuple[Key, MetricGap, float]] = []  # training losses, maybe miscounted; with a digit
        self._compared: set[Key] = set()
        self._confirmed: Mapping[Hashable, Recurring[MetricGap]] = {}  # the gaps of the windows that have closed
        self._skips: dict[NotChecked, None] = {}
        self._has_evaluated = False
        self._losses = losses
        self._logged_at: dict[str, Location | None] = {}  # by label, the lines that left the report to a framework

    def results(self) -> MetricResults:
        """Return what has been found so far. A later window can withdraw a gap."""
        labels: dict[Hashable, str] = {key: key[1] for key in self._compared}
        return MetricResults(labels, self._confirmed, tuple(self._skips), self._evaluations_begun * self._has_evaluated)

    def on_deferred_metric(self, label: str) -> None:
        """Note the line that gives this metric to a framework, which reports it later."""
        self._logged_at[label] = here()

    def delivered(self, loader_pass: LoaderPass, length: int | None) -> None:
        """Count a loader's batch for evaluation. The first of a pass begins a new evaluation."""
        rows = self._state.batch.layout
        size = len(rows.order or range(sum(rows.sizes)))
        if not loader_pass.batches or not self._evaluations:
            callers = (f for f in frames.outwards() if frames.code_owner(f.f_code.co_filename) < frames.TORCH)
            reader = next((f for f in callers if not f.f_code.co_flags & inspect.CO_GENERATOR), frames.caller())
            self._evaluations.append(_Evaluation(weakref.ref(loader_pass), self._state.step, reader.f_code))
            self._evaluations_begun += 1
        evaluation = self._evaluations[-1]
        evaluation.samples += size
        evaluation.repeats += sum(rows.sizes) - size
        evaluation.batch, evaluation.is_at_last_batch = size, loader_pass.batches + 1 >= (length or 0)

    def on_manual_batch(self, data: Sequence[Tensor]) -> None:
        """Count an evaluation batch that no loader gave."""
        latest = self._evaluations[-1] if self._evaluations else None
        if latest is None or latest.loader_pass or latest.step != self._state.step:
            self._evaluations.append(latest := _Evaluation(None, self._state.step))
            self._evaluations_begun += 1
        with private_dispatcher.unobserved():
            latest.batch = len(data[0]) if data else 1
            latest.samples += latest.batch

    def on_evaluation_input(self, data: Sequence[Tensor]) -> None:
        """Remember the samples that the reference evaluates, to tell whether the ranks had the same."""
        self._has_read_own_samples |= self._state.batch.reads_own_samples
        if data and len(self._samples) < MOST_SAMPLES:
            with private_dispatcher.unobserved():
                self._samples.update(sample_digests(data[0]))

    def on_evaluation_output(self, outputs: Sequence[Tensor]) -> None:
        """Note the first scalar that the model returned, which may be its batch's mean loss."""
        with private_dispatcher.unobserved():
            for output in outputs if self._evaluations else ():
                if private_tensors.has_readable_values(output) and not output.ndim and output.is_floating_point():
                    return self._evaluations[-1].means.add([float(output)], self._evaluations[-1].batch)

    def on_converted(self, tensor: Tensor, is_formatted: bool = False) -> None:
        """Note the values of a small tensor that the script turns into Python numbers or text."""
        source = source_of([tensor])
        with private_dispatcher.unobserved():
            tensor = private_dtensor.local_part(tensor)
            is_small = source and private_tensors.has_readable_values(tensor) and 0 < tensor.numel() <= 16
            values = list(map(float, tensor.real.flatten().tolist())) if is_small else []
            self._measures_training |= source == TRAINING and not (tensor.requires_grad or self._losses.has(values))
        if values and source == TRAINING:
            numbers = self._training.get(here(), _Extracted())
            if numbers.stretch != (stretch := (self._state.batch.epoch, self._evaluations_begun)):
                numbers = self._training[here()] = _Extracted(stretch=stretch)
            numbers.add(values, sum(self._state.batch.layout.sizes))
        elif values and self._evaluations:
            numbers = self._evaluations[-1].extracted.setdefault(here(), _Extracted())
            numbers.add(values, self._evaluations[-1].batch)
            numbers.made_at, numbers.is_formatted = last_writer.place(tensor), is_formatted

    @property
    def _recent(self) -> list[_Evaluation]:
        return [evaluation for evaluation in reversed(self._evaluations) if evaluation.step >= self._state.step - 1]

    def _lines_behind(self, number: ReportedNumber) -> list[Location | None]:
        """Return the lines that took values out of an evaluation's tensors which work out to this number."""
        # With few digits, a time or a training loss may equal such a number by chance.
        if not _has_digits(number) and (
            not _is_named(number.label) or number.unit >= 1 or "train" in number.label.lower()
        ):
            return []
        if self._is_of_training(number):
            return []
        return [
            numbers.made_at or place if numbers.is_formatted or place == here() else place
            for evaluation in self._recent
            for place, numbers in reversed(evaluation.extracted.items())
            if numbers.gives(number, evaluation.samples)
        ]

    def _is_of_training(self, number: ReportedNumber) -> bool:
        """Return whether values from training work out to this number. A label such as "val" overrules that."""
        is_given = any(
            extracted.gives(number, samples)
            for extracted in self._training.values()
            for samples in (extracted.samples, self._state.batch.samples)
        )
        return is_given and not _HELD_OUT.search(number.label)

    def _is_named_result(self, number: ReportedNumber) -> bool:
        """Return whether the label names a metric, and an evaluation has just run."""
        is_metric = bool(_METRIC.search(number.label)) and "train" not in number.label.lower()
        has_evaluated = any(evaluation.samples for evaluation in self._recent)
        may_be_of_training = self._measures_training or self._is_of_training(number)
        is_held_out = bool(_HELD_OUT.search(number.label)) or not may_be_of_training
        return is_metric and number.unit < 1 and has_evaluated and is_held_out

    def _padding_effect(self, number: ReportedNumber) -> float:
        """Return how far the samples that pad the ranks' shards may move this number.

        A model that returns its batch's mean has counted them, whatever the script then drops.
        """
        size = abs(number.value)
        for evaluation in (evaluation for evaluation in self._recent if evaluation.repeats):
            if self._state.batch.is_shortened:  # the script's cut to the dataset's length then keeps them too
                return (
                    evaluation.repeats / evaluation.samples * max(size, 1 if size <= 5 else 100)
                )  # a share, or a percentage
            if evaluation.means.count and evaluation.means.gives(number, evaluation.samples):
                return (
                    evaluation.repeats / evaluation.samples / 2 * size * math.log(max(size, math.e))
                )  # for a perplexity
        return 0.0

    def on_report(self, numbers: Iterator[ReportedNumber], tolerance: float) -> None:
        """Compare the numbers that the current line reports with a rank's. ``conclude`` judges those that differ."""
        state, place = self._state, here()
        is_progress = any(evaluation.step == state.step and evaluation.is_under_way for evaluation in self._recent[:1])
        repeats: Counter[str] = Counter()
        for number in islice(numbers, MOST_NUMBERS):
            events = state.tape.take(("number", place, number.label))
            key = place, number.label, repeats[number.label]
            repeats[number.label] += 1
            if is_progress:
                self._progress.add(key)
            if not events or key in self._progress:
                continue
            theirs, rank = events[0].facts, events[0].rank
            values, digit = Pair(theirs.value, number.value), 1.01 * max(number.unit, theirs.unit)
            if not any(map(math.isfinite, values)):
                continue  # as for a class without samples, or a best loss that is yet to be set
            lines = [] if key in self._not_results else self._lines_behind(number)
            if lines or self._is_named_result(number):
                self._compared.add(key)
                allowed = digit + tolerance * abs(values.one) + self._padding_effect(number)
                if abs(values.many - values.one) <= allowed < math.inf:
                    self._agreed.append(number.value)
                    continue
                if state.batch.is_enlarged and self._lines_behind(theirs):
                    continue  # the ranks' number is right, and ours reckons with one rank's batch size
                window = next(window for window in state.tape.windows if window.rank == rank)
                seen = sum(event.facts[0] for event in window.events.get("evaluation", ()))
                total = sum(evaluation.samples for evaluation in self._evaluations if evaluation.step == state.step)
                label = re.sub(r"(_epoch|_step)?(/dataloader_idx_\d+)?$", "", number.label)  # as Lightning extends it
                source = self._logged_at.get(number.label) or self._logged_at.get(label) or next(iter(lines), None)
                self._gaps.append(
                    (key, MetricGap(state.step, number.label, values, rank, Pair(seen, total), place, source))
                )
                continue
            if self._may_be_miscounted(values, digit):
                gap = MetricGap(state.step, number.label, values, rank, Pair(0, 0), place, None, True)
                self._suspects.append((key, gap, digit))
            if _has_digits(number) and self._had_its_chance(key):
                self._not_results.add(key)  # if it worked out before, that was by chance
                self._compared.discard(key)
                self._confirmed = {
                    other: gap for other, gap in self._confirmed.items() if other != key or gap.first.of_training
                }

    def _had_its_chance(self, key: Key) -> bool:
        """Return whether an evaluation has just run, so that a result would have followed from it.

        One line may report training and evaluation in turn.
        """
        follows_evaluation = any(
            evaluation.step == self._state.step and evaluation.extracted for evaluation in self._recent
        )
        return follows_evaluation and (key in self._confirmed or not _is_named(key[1]))

    def _may_be_miscounted(self, values: Pair, digit: float) -> bool:
        """Return whether the values are precise enough, and far enough apart, to differ by the number of devices."""
        if not values.one or values.one % 1 == 0 or abs(values.one) < tolerances.ENOUGH_DIGITS * digit:
            return False
        low, high = tolerances.MISCOUNT_RATIOS
        return not low < values.many / values.one < high

    def conclude(self, follows_state: bool, devices: int) -> None:
        """Judge this window's gaps.

        A rank may report its own share, if the number for all samples follows. With ``follows_state``, the evaluation
        used state that is known to differ, so its gaps are no news.
        """
        state = self._state
        self._has_evaluated |= any(evaluation.loader_pass and evaluation.samples for evaluation in self._evaluations)
        for key, gap, digit in self._suspects:
            if self._losses.are_miscounted(gap.values, digit, gap.rank, devices):
                self._confirmed = counted(self._confirmed, key, gap)
        self._suspects = []
        gaps = [
            (key, gap)
            for key, gap in self._gaps
            if not any(
                math.isclose(gap.values.one, agreed, rel_tol=tolerances.POOLED_METRIC) for agreed in self._agreed
            )
        ]
        firsts = [events[0] for window in state.tape.windows if (events := window.events.get("evaluation"))]
        are_others = self._has_read_own_samples and not all(
            self._samples.issuperset(event.facts[1]) for event in firsts
        )
        if gaps and (are_others or state.is_evaluation_unequal):
            what = f"the figure `{gaps[0][1].label}`"
            self._skips[NotChecked(what, "one device draws other samples or numbers to evaluate")] = None
            self._compared -= {key for key, _ in gaps}
        elif not follows_state:
            for key, gap in gaps:
                self._confirmed = counted(self._confirmed, key, gap)
        self._gaps, self._agreed, self._samples, self._has_read_own_samples = [], [], set(), False
