"""The numbers that a script reports, and which of them are the results of an evaluation."""

import inspect
import math
import re
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dpaudit.compare import entries
from dpaudit.compare.evidence import FigureGap, Pair, note
from dpaudit.compare.feed import Feed, here
from dpaudit.compare.tape import Writer
from dpaudit.core import frames
from dpaudit.core.torch_private import common, ops, sharding
from dpaudit.core.torch_private import distributed as private
from dpaudit.observe.loaders import LoaderPass
from dpaudit.report.records import Location, NotChecked
from dpaudit.virtual.tags import tag_carrier

MOST_FIGURES = 64  # of one report
MOST_SAMPLES = 100_000
EXITS = frozenset(["item", "tolist", "numpy", "__array__", "__float__", "__int__", "__format__", "__repr__"])

_WORD_OR_NUMBER = re.compile(
    r"(?P<clock>\d+(:\d\d)+(\.\d+)?)|(?P<word>[^\W\d][\w@/.-]*)|(?P<number>-?\d+(\.(?P<decimals>\d+))?(e(?P<power>[-+]?\d+))?)"
)
_FILLERS = ("tensor", "np.float32", "np.float64", "is", "of")
# Where a result was worked out beyond torch, in a way that is not followed, only its name can tell what it is.
_METRIC = re.compile(
    r"(?<![a-z])(acc(uracy)?|f1|auc|auroc|precision|recall|m?iou|dice|map|bleu|rouge|perplexity|ppl|r?mse|mae|psnr)"
    r"(?![a-z])|(val|test|eval)\w*[ _/](loss|error)",
    re.IGNORECASE,
)
_LOSS = re.compile(r"loss|acc|err", re.IGNORECASE)

_SOURCE = "dpaudit_source"
EVALUATION, TRAINING = 1, 2  # what a tensor was computed from; the larger wins


class Figure(NamedTuple):
    label: str
    value: float
    unit: float = 0.0  # of its last printed digit


def _has_digits(figure: Figure) -> bool:
    return abs(figure.value) >= 1000 * figure.unit


def in_text(text: str) -> Iterator[Figure]:
    words: deque[str] = deque(maxlen=2)
    is_used = False
    for token in _WORD_OR_NUMBER.finditer(text[:4096]):
        if token["word"] and token["word"] not in _FILLERS:
            if is_used:
                words.clear()
            words.append(token["word"])
            is_used = False
        elif token["number"]:
            power = int(token["power"] or 0) - len(token["decimals"] or "")
            yield Figure("" if is_used else " ".join(words), float(token["number"]), 10.0 ** min(power, 300))
            is_used = True


def in_values(values: Sequence[Any]) -> Iterator[Figure]:
    return (figure for value in values for figure in _in_value(value))


def _in_value(value: Any, label: str = "", depth: int = 2) -> Iterator[Figure]:
    """A number, or those in a small dict such as a checkpoint's or a log line's."""
    if isinstance(value, str):
        yield from in_text(value) if not label else ()
    elif isinstance(value, Mapping):
        for key, item in value.items() if depth and len(value) <= MOST_FIGURES else ():
            yield from _in_value(item, str(key), depth - 1)
    elif label and isinstance(value, int | float | np.number) and not isinstance(value, bool | complex):
        yield Figure(label, float(value))
    elif label and isinstance(value, Tensor):
        with common.no_function_modes():
            number = float(value.detach().real) if private.is_plain(value) and not value.ndim else None
        yield from () if number is None else [Figure(label, number)]


def record(tape: Writer, figures: Iterator[Figure]) -> None:
    place = here()
    for figure in islice(figures, MOST_FIGURES):
        tape.add(("figure", place, figure.label), figure)


def record_evaluation(tape: Writer, data: Sequence[Tensor]) -> None:
    """With the first batch's samples: the reference may have drawn others."""
    with ops.unobserved():
        is_first = "evaluation" not in tape.window.events
        tape.add("evaluation", (len(data[0]), entries.samples(data[0]) if is_first else []))


def source_of(tensors: Sequence[Tensor]) -> int:
    return max((getattr(tag_carrier(tensor), _SOURCE, 0) for tensor in tensors), default=0)


def mark(tensors: Sequence[Tensor], source: int) -> None:
    for tensor in tensors:
        setattr(tag_carrier(tensor), _SOURCE, source)


@dataclass
class _Exit:
    """The numbers that one line took out of tensors."""

    latest: list[float] = field(default_factory=list)  # of the last tensor, or the last two single numbers
    total: float = 0.0
    weighted: float = 0.0  # by the batches' sizes
    count: int = 0

    def add(self, values: list[float], batch: int) -> None:
        self.latest = [*self.latest[-1:], *values] if len(values) == 1 else values
        self.total += sum(values)
        self.weighted += sum(values) * batch
        self.count += len(values)

    def gives(self, figure: Figure, samples: int) -> bool:
        """Whether the figure is one of the things that scripts make of such numbers."""
        means = [self.total / self.count, *(v / max(samples, 1) for v in (self.total, self.weighted, self.latest[-1]))]
        plain = [*self.latest, self.total, *means, *(a / b for a, b in pairwise(self.latest) if b)]
        results = [*plain, *(100 * value for value in plain), *(math.exp(min(value, 700)) for value in plain)]
        return any(abs(result - figure.value) <= 0.51 * figure.unit + 1e-6 * abs(figure.value) for result in results)


@dataclass
class _Evaluation:
    loader_pass: "weakref.ref[LoaderPass] | None"
    step: int
    reader: Any = None  # the code of the function that reads the loader
    samples: int = 0
    batch: int = 0
    repeats: int = 0  # samples that the ranks read twice, to even out their shards
    is_at_last_batch: bool = False
    exits: dict[Location | None, _Exit] = field(default_factory=dict)

    @property
    def is_under_way(self) -> bool:
        loader_pass = self.loader_pass and self.loader_pass()
        if not loader_pass or not loader_pass.is_open:
            return False
        if frames.code_owner(self.reader.co_filename) != frames.USER and not self.is_at_last_batch:
            return True  # a framework's fetcher, which has returned
        return any(frame.f_code is self.reader for frame in frames.outwards())


class Figures:
    """The reference's own figures decide which are compared: those that it computed from an evaluation's outputs."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._evaluations: deque[_Evaluation] = deque(maxlen=4)
        self._progress: set[object] = set()  # lines and labels that are reported while an evaluation runs
        self._training: dict[Location | None, _Exit] = {}  # since the last evaluation
        self._others: set[object] = set()  # lines and labels whose figure has once not worked out
        self._samples: set[int] = set()
        self._has_read_its_own = False
        self._gaps: list[FigureGap] = []
        self._agreed: list[float] = []

    def delivered(self, loader_pass: LoaderPass, length: int | None) -> None:
        rows = self._feed.rows
        size = len(rows.order or range(sum(rows.sizes)))
        if not loader_pass.batches or not self._evaluations:
            callers = (f for f in frames.outwards() if frames.code_owner(f.f_code.co_filename) < frames.TORCH)
            reader = next((f for f in callers if not f.f_code.co_flags & inspect.CO_GENERATOR), frames.caller())
            self._evaluations.append(_Evaluation(weakref.ref(loader_pass), self._feed.step, reader.f_code))
        evaluation = self._evaluations[-1]
        evaluation.samples += size
        evaluation.repeats += sum(rows.sizes) - size
        evaluation.batch, evaluation.is_at_last_batch = size, loader_pass.batches + 1 >= (length or 0)

    def evaluating(self, data: Sequence[Tensor]) -> None:
        """A model is called on a batch that no loader gave."""
        latest = self._evaluations[-1] if self._evaluations else None
        if latest is None or latest.loader_pass or latest.step != self._feed.step:
            self._evaluations.append(latest := _Evaluation(None, self._feed.step))
        with ops.unobserved():
            latest.batch = len(data[0]) if data else 1
            latest.samples += latest.batch

    def saw(self, data: Sequence[Tensor]) -> None:
        self._has_read_its_own |= self._feed.reads_its_own
        if data and len(self._samples) < MOST_SAMPLES:
            with ops.unobserved():
                self._samples.update(entries.samples(data[0]))

    def taken_out(self, tensor: Tensor) -> None:
        source = source_of([tensor])
        with ops.unobserved():
            tensor = sharding.local_part(tensor)
            is_small = source and private.is_plain(tensor) and 0 < tensor.numel() <= 16
            values = list(map(float, tensor.real.flatten().tolist())) if is_small else []
        if values and source == TRAINING:
            self._training.setdefault(here(), _Exit()).add(values, 1)
        elif values and self._evaluations:
            self._evaluations[-1].exits.setdefault(here(), _Exit()).add(values, self._evaluations[-1].batch)

    @property
    def _recent(self) -> list[_Evaluation]:
        return [one for one in reversed(self._evaluations) if one.step >= self._feed.step - 1]

    def _exits_behind(self, figure: Figure) -> list[Location | None]:
        """The lines that took numbers out of an evaluation's tensors which work out to this figure."""
        is_named = bool(_METRIC.search(figure.label) or _LOSS.search(figure.label))
        # With few digits, a time or a training loss may equal such a number by chance.
        if not _has_digits(figure) and (not is_named or figure.unit >= 1 or "train" in figure.label.lower()):
            return []
        if any(numbers.gives(figure, 1) for numbers in self._training.values()) and not self._is_named_result(figure):
            return []
        return [
            place
            for evaluation in self._recent
            for place, numbers in reversed(evaluation.exits.items())
            if numbers.gives(figure, evaluation.samples)
        ]

    def _is_named_result(self, figure: Figure) -> bool:
        is_metric = bool(_METRIC.search(figure.label)) and "train" not in figure.label.lower()
        return is_metric and figure.unit < 1 and any(evaluation.samples for evaluation in self._recent)

    def reported(self, figures: Iterator[Figure], tolerance: float) -> None:
        feed, place = self._feed, here()
        is_progress = any(one.step == feed.step and one.is_under_way for one in self._recent[:1])
        for figure in islice(figures, MOST_FIGURES):
            events = feed.tape.take(("figure", place, figure.label))
            key = place, figure.label
            if is_progress:
                self._progress.add(key)
            if not events or key in self._progress:
                continue
            theirs, rank = events[0].facts, events[0].rank
            values, digit = Pair(theirs.value, figure.value), 1.01 * max(figure.unit, theirs.unit)
            exits = [] if key in self._others else self._exits_behind(figure)
            if exits or self._is_named_result(figure):
                feed.evidence.figures.add(key)
                # Trainer takes the mean loss of each batch before it drops the repeats.
                padding = self._recent[0].repeats / max(self._recent[0].samples, 1) * ("loss" in figure.label.lower())
                if abs(values.many - values.one) <= digit + (tolerance + padding / 2) * abs(values.one):
                    self._agreed.append(figure.value)
                    continue
                if feed.evidence.enlarged and self._exits_behind(theirs):
                    continue  # the ranks' figure is right, and ours reckons with one rank's batch size
                window = next(window for window in feed.tape.windows if window.rank == rank)
                seen = sum(event.facts[0] for event in window.events.get("evaluation", ()))
                total = sum(one.samples for one in self._evaluations if one.step == feed.step)
                self._gaps.append(
                    FigureGap(feed.step, figure.label, values, rank, Pair(seen, total), place, next(iter(exits), None))
                )
            elif key not in self._others and self._is_miscounted(figure, theirs.value, digit):
                self._gaps.append(FigureGap(feed.step, figure.label, values, rank, Pair(0, 0), place, None, True))
            elif _has_digits(figure) and self._had_its_chance(key):
                self._others.add(key)  # if it worked out before, that was by chance
                feed.evidence.figures.discard(key)
                feed.evidence.reports.pop(key, None)

    def _had_its_chance(self, key: tuple[Location | None, str]) -> bool:
        """One line may report training and evaluation in turn, so a result must work out only after an evaluation."""
        known = self._feed.evidence.reports.get(key)
        return (
            known is not None
            and bool(key[1])
            and (known.first.of_training or any(one.step == self._feed.step for one in self._recent))
        )

    def _is_miscounted(self, own: Figure, theirs: float, digit: float) -> bool:
        """A rank's own training loss is never exactly N or 1/N times the whole batch's, as a wrongly pooled one is."""
        devices = self._feed.tape.world * self._feed.evidence.replicas
        if self._feed.deals or devices == 1 or own.value % 1 == 0 or abs(own.value) < 1000 * digit:
            return False
        if "loss" not in own.label.lower():  # a learning rate may be so by right, and an accuracy by chance
            return False
        near = 2e-5 * abs(own.value) + digit
        return any(abs(theirs - factor * own.value) <= near * max(factor, 1) for factor in (devices, 1 / devices))

    def conclude(self) -> None:
        """At the end of a window. A rank may report its own share, if the figure for all samples follows."""
        feed = self._feed
        feed.evidence.has_evaluated |= any(one.loader_pass and one.samples for one in self._evaluations)
        gaps = [
            gap for gap in self._gaps if not any(math.isclose(gap.values.one, v, rel_tol=1e-3) for v in self._agreed)
        ]
        firsts = [events[0] for window in feed.tape.windows if (events := window.events.get("evaluation"))]
        are_others = self._has_read_its_own and not all(self._samples.issuperset(event.facts[1]) for event in firsts)
        if gaps and (are_others or feed.evaluates_by_chance):
            what = f"the figure `{gaps[0].label}`"
            feed.evidence.skips[NotChecked(what, "one device draws other samples or numbers to evaluate")] = None
            feed.evidence.figures -= {(gap.reported_at, gap.label) for gap in gaps}
        else:
            for gap in gaps:
                note(feed.evidence.reports, (gap.reported_at, gap.label), gap)
        self._gaps, self._agreed, self._samples, self._has_read_its_own = [], [], set(), False
        if any(evaluation.step == feed.step for evaluation in self._evaluations):
            self._training.clear()
