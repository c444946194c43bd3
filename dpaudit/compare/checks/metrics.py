"""Compares the numbers that the script reports in both runs, as each window closes.

A number that differs is a gap only if it is an evaluation's result. Where that is not certain, it becomes a
``MetricCandidate``, which ``solo/metrics.py`` measures. Labels pair the numbers of the two runs, and decide nothing.
A number that agrees becomes a candidate too, if ``ties.py`` shows that it is of one rank's share.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from dpaudit.compare.checks.evaluations import Evaluations, Extracted
from dpaudit.compare.checks.listings import Listings, Series
from dpaudit.compare.checks.losses import Losses
from dpaudit.compare.checks.ties import RankNumbers, evaluated_samples
from dpaudit.compare.collecting import counted
from dpaudit.compare.events.batch_data import sample_digests
from dpaudit.compare.events.clocks import is_rate
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.reported_numbers import POOLED, Quota, ReportedNumber
from dpaudit.compare.events.tape import Event, Window
from dpaudit.compare.events.written_files import is_written_file
from dpaudit.compare.evidence import MetricCandidate, MetricGap, MetricKey, MetricResults, Pair, Recurring
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.core import tolerances
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.report.records import Location, NotChecked
from dpaudit.report.wording import short_place

MOST_SAMPLES = 100_000  # that are remembered of an evaluation
MOST_PAIRS = 100_000  # of values that are remembered as judged
MOST_TIMINGS = 16  # the latest of a window, by which a count may have been divided


@dataclass
class _Heard:
    """A number of the reference's, with what was known when it was reported."""

    key: MetricKey
    number: ReportedNumber
    tolerance: float  # relative
    padding: float = 0.0  # what the samples that pad the ranks' shards may add
    follows_evaluation: bool = False  # one has ended in this window
    sources: Sequence[Extracted] = ()  # the values from which it works out
    computed_at: Location | None = None
    may_be_of_training: bool = False  # it works out from the training's values
    is_of_one_sample: bool = False
    is_only_near: bool = False  # it has one digit, and works out only by rounding

    @property
    def is_of_training(self) -> bool:
        return self.may_be_of_training and self.number.has_digits()

    @property
    def works_out(self) -> bool:
        """Whether it works out from an evaluation's values, and nothing suggests that this is by chance."""
        return (
            bool(self.sources)
            and not self.is_only_near
            and self.number.value % 1 != 0
            and (self.number.has_digits() or not self.may_be_of_training)
        )


class _Theirs(NamedTuple):
    """The numbers of one series, from the first rank that reports it."""

    rank: int
    numbers: list[ReportedNumber]
    may_be_pooled: bool = False


class MetricChecks:
    """Compares the reported numbers that the reference computed from an evaluation's outputs."""

    def __init__(self, state: ReplayState, losses: Losses) -> None:
        self._state, self._losses = state, losses
        self.evaluations = Evaluations(state)
        self._listings = Listings(self.evaluations)
        self._logged_at: dict[str, Location | None] = {}  # by label, the lines that left the report to a framework
        self._progress: set[Series] = set()  # reported while an evaluation runs
        self._reporting_lines: set[Location | None] = set()
        self._judged: set[Pair] = set()  # a script often prints, logs and saves one number

        # The results.
        self._evaluation_count = 0
        self._compared: dict[Hashable, str] = {}
        self._gaps: Mapping[Hashable, Recurring[MetricGap]] = {}
        self._candidates: dict[MetricKey, MetricCandidate] = {}
        self._ties: dict[MetricKey, MetricCandidate | None] = {}  # None once it has been seen not to be local
        self._unmatched: dict[MetricKey, int] = {}  # results that no rank reports, with the step of the first
        self._ranks_only: dict[Location | None, None] = {}
        self._skips: dict[NotChecked, None] = {}
        self._not_compared: dict[str, None] = {}

        # Of the open window.
        self._heard: list[_Heard] = []
        self._quota = Quota()
        self._samples: set[int] = set()
        self._has_read_own_samples = False
        self._begun_before = 0

    def results(self) -> MetricResults:
        """Return what the windows that have closed have shown."""
        differing = {key: candidate for key, candidate in self._candidates.items() if candidate.gap}
        ties = {key: tie for key, tie in self._ties.items() if tie}
        return MetricResults(
            compared=dict(self._compared),
            gaps=dict(self._gaps),
            skips=tuple(self._skips),
            evaluations=self._evaluation_count,
            not_compared=tuple(self._not_compared),
            candidates=tuple((self._candidates | ties | differing).values()),
            evaluated_at=self.evaluations.places,
            unmatched={key: step for key, step in self._unmatched.items() if key not in self._compared},
            ranks_only=tuple(place for place in self._ranks_only if place not in self._reporting_lines),
        )

    def on_deferred_metric(self, label: str) -> None:
        """Note the line that gives this metric to a framework, which reports it later."""
        self._logged_at[label] = here()

    def on_evaluation_input(self, data: Sequence[Tensor]) -> None:
        """Remember the samples that the reference evaluates, to tell whether the ranks had the same."""
        self._has_read_own_samples |= self._state.batch.reads_own_samples
        if data and len(self._samples) < MOST_SAMPLES:
            with private_dispatcher.unobserved():
                self._samples.update(sample_digests(data[0]))

    def on_report(self, place: Location | None, numbers: Iterator[ReportedNumber], tolerance: float) -> None:
        """Note the numbers that a line reports, or a written file holds. ``conclude`` compares them."""
        evaluations = self.evaluations
        is_progress = any(evaluation.is_under_way for evaluation in evaluations.current[:1])
        for position, number in self._quota.admit(place, numbers):
            series = place, number.label
            self._reporting_lines.add(place)
            if is_progress:
                self._progress.add(series)
            self._heard.append(heard := _Heard(MetricKey(*series, position), number, tolerance))
            if evaluations.recent and series not in self._progress:
                heard.follows_evaluation = bool(evaluations.current)
                heard.is_of_one_sample = evaluations.is_of_one_sample(number)
                heard.padding = evaluations.padding_effect(number)
                heard.may_be_of_training = evaluations.is_of_training(number)
                if heard.follows_evaluation or number.has_digits():
                    heard.sources = list(evaluations.behind(number))
                if heard.sources and not number.has_digits(tolerances.TWO_DIGITS):
                    heard.is_only_near = not any(evaluations.behind(number._replace(unit=0.0)))
                heard.computed_at = self._computed_at(heard)

    def _computed_at(self, heard: _Heard) -> Location | None:
        """Return the line that logged the number, or else the one that took it out of a tensor or made that tensor."""
        if names := [name for name in self._logged_at if heard.key.label.startswith(name)]:  # Lightning adds to them
            return self._logged_at[max(names, key=len)]
        for numbers in heard.sources[:1]:
            is_only_shown = numbers.is_formatted or numbers.place == heard.key.place
            return (numbers.made_at if is_only_shown else None) or numbers.place
        return self.evaluations.left_torch_at if is_written_file(heard.key.place) else None

    def conclude(self, follows_state: bool, devices: int) -> None:
        """Compare this window's numbers with the ranks'.

        With ``follows_state``, the evaluation used state that is known to differ, so its gaps are no news.
        """
        after_evaluation = ((heard.key, heard.number) for heard in self._heard if heard.follows_evaluation)
        theirs, listings = self._ranks_numbers(), self._listings.among(after_evaluation, self._quota.cut)
        self._not_compared |= {f"some of the many numbers at {short_place(at)}": None for at, _ in self._quota.cut}
        self._not_compared |= {f"the numbers for each sample or batch at {short_place(at)}": None for at, _ in listings}
        statistics = {event.facts for event in self._state.tape.heads("statistics")}
        has_local_statistics = len(statistics) > 1
        samples = {window.rank: self._evaluated_samples(window) for window in self._state.tape.windows}
        windows, distinct = self._state.tape.windows, sum(each.samples for each in self.evaluations.current)
        taken = {window.rank: RankNumbers(window, windows, distinct) for window in windows}
        agreeing: list[_Heard] = []
        differing: list[tuple[_Heard, MetricGap]] = []
        timings: deque[tuple[ReportedNumber, ReportedNumber]] = deque(maxlen=MOST_TIMINGS)
        for heard in self._heard:
            key, number = heard.key, heard.number
            rank, numbers, may_be_pooled = theirs.get(series := (key.place, key.label), _Theirs(0, []))
            if series in listings or heard.is_of_one_sample:
                continue
            if key.position >= len(numbers):
                self._note_unmatched(heard, theirs)
                continue
            other = numbers[key.position]
            values, digit = Pair(other.value, number.value), 1.01 * min(number.unit, other.unit)
            if not any(map(math.isfinite, values)):
                continue  # as for a class without samples, or a best loss that is yet to be set
            if number.is_timing and other.is_timing and not (heard.works_out and number.has_digits()):
                timings.append((other, number))
                continue
            if not heard.sources and any(is_rate((other, number), timing, devices) for timing in timings):
                continue
            # Half precision's rounding cannot be why the number for one rank's share is not that for all samples.
            is_of_share = not may_be_pooled and 0 < samples[rank].many < samples[rank].one_device
            tolerance = tolerances.SAME_METRIC if is_of_share else heard.tolerance
            if has_local_statistics and (rank or may_be_pooled):  # rank 0's are the reference's
                tolerance = tolerances.METRIC_WITH_LOCAL_STATISTICS
                self._not_compared[
                    f"metrics to better than {tolerance:.0%}, as the ranks' BatchNorm statistics differ"
                ] = None
            if (
                abs(values.many - values.one_device)
                <= digit + tolerance * abs(values.one_device) + heard.padding
                < math.inf
            ):
                agreeing.append(heard)
                if heard.follows_evaluation and 0 < samples[rank].many < samples[rank].one_device:
                    self._note_tie(heard, other, rank, taken[rank])
            elif values not in self._judged:
                if number.has_digits() and len(self._judged) < MOST_PAIRS and series not in self._progress:
                    self._judged.add(values)
                if self._is_miscounted_loss(heard, values, digit, rank, devices):
                    gap = MetricGap(self._state.step, key.label, values, rank, Pair(0, 0), key.place, None, True)
                    self._gaps = counted(self._gaps, key, gap)
                elif not self._is_reckoned_for_one_rank(heard, other, devices, is_of_share):
                    differing.append((heard, self._gap(heard, values, rank, may_be_pooled)))
                elif self._works_out_on_the_ranks(heard, other):
                    self._compared[key] = key.label
        if self.evaluations.recent:
            self._judge(agreeing, differing, follows_state)
        if self._samples:
            self._evaluation_count += self.evaluations.begun - self._begun_before
        self._begun_before = self.evaluations.begun
        self._heard, self._quota, self._samples, self._has_read_own_samples = [], Quota(), set(), False

    def _note_tie(self, heard: _Heard, other: ReportedNumber, rank: int, taken: RankNumbers) -> None:
        """Note a number that agrees, if the rank that reports it has computed it from its own share."""
        if other.is_whole or heard.is_of_training or not (heard.sources or self._is_share(heard)):
            return
        if not (taken.has_only_its_share or (heard.sources and taken.may_be_local(other))):
            if heard.sources:
                self._ties[heard.key] = None  # so it has worked out by chance, if it did after another evaluation
        elif heard.key not in self._ties and not taken.may_be_pooled(other):
            gap = replace(self._gap(heard, Pair(other.value, heard.number.value), rank, False), is_tie=True)
            self._ties[heard.key] = MetricCandidate(heard.key, gap.step, Recurring(gap), may_tie=self._is_share(heard))

    def _judge(self, agreeing: list[_Heard], differing: list[tuple[_Heard, MetricGap]], follows_state: bool) -> None:
        """Sort the numbers of a window near an evaluation into metrics, gaps, candidates and all else."""
        results = [heard for heard in agreeing if heard.works_out]
        self._compared |= {heard.key: heard.key.label for heard in results}
        agreed = {numbers for heard in results if heard.number.has_digits() for numbers in heard.sources}
        # If all that left torch is accounted for, another number is no function of a wrong value.
        has_lost_track = not (agreed and all(each.is_accounted_for(agreed) for each in self.evaluations.current))
        has_fractions = bool(results) or any(heard.sources and not heard.number.is_whole for heard, _ in differing)

        def may_be_result(heard: _Heard) -> bool:
            is_untraced = has_lost_track and heard.follows_evaluation and not heard.is_of_training
            return (bool(heard.sources) or is_untraced) and not (heard.number.is_whole and has_fractions)

        pooled = [heard for heard in agreeing if may_be_result(heard) and not heard.number.is_whole]
        for heard in agreeing:
            # A fraction may be a result even if no output was seen to leave torch: a collective can hide its trail.
            is_worth_measuring = self.evaluations.left_torch_at or not heard.number.is_whole
            if is_worth_measuring and heard.key not in self._compared and may_be_result(heard):
                candidate = MetricCandidate(heard.key, self._state.step, may_tie=self._is_share(heard))
                self._candidates.setdefault(heard.key, candidate)
        # A rank may report its own share, if the number for all samples is reported too.
        gaps = [
            (heard, gap)
            for heard, gap in differing
            if may_be_result(heard) and not any(_is_same(heard.number, result.number) for result in pooled)
        ]
        if gaps and self._evaluated_other_samples():
            reason = "one device draws other samples or numbers to evaluate"
            for label in [heard.key.label for heard, _ in gaps if heard.sources][:1]:
                self._skips[NotChecked(f"the metric `{label}`", reason)] = None
            self._not_compared["the results of an evaluation on other samples or random numbers"] = None
            return
        for heard, gap in () if follows_state else gaps:
            key, number = heard.key, heard.number
            if heard.sources and number.has_digits(tolerances.CERTAIN_DIGITS) and not heard.is_of_training:
                self._compared[key] = key.label
                self._gaps = counted(self._gaps, key, gap)
                continue
            is_likely = bool(heard.sources) and number.has_digits() and not heard.is_of_training
            candidate = MetricCandidate(key, gap.step, Recurring(gap), is_likely, self._is_share(heard))
            if (known := self._candidates.get(key)) and known.gap:
                recurring = Recurring(known.gap.first, known.gap.times + 1)
                candidate = replace(known, gap=recurring, is_likely=known.is_likely and is_likely)
            self._candidates[key] = candidate

    def _is_share(self, heard: _Heard) -> bool:
        """Return whether the number may count an evaluation's samples, so that noise can leave it as it is."""
        value, unit = heard.number.value, heard.number.last_digit
        totals = (evaluation.samples / scale for evaluation in self.evaluations.current for scale in (1, 100))
        is_count = (abs(math.remainder(value * total, 1)) <= (unit + 1e-6) * total for total in totals)
        return not (heard.may_be_of_training or heard.number.is_timing) and (
            bool(heard.sources) or (0 <= value <= 100 and not heard.number.is_whole and any(is_count))
        )

    def _evaluated_samples(self, window: Window) -> Pair:
        """Return how many samples this window's rank has evaluated, and how many the reference has."""
        return Pair(evaluated_samples(window), sum(evaluation.samples for evaluation in self.evaluations.current))

    def _gap(self, heard: _Heard, values: Pair, rank: int, may_be_pooled: bool) -> MetricGap:
        window = next(window for window in self._state.tape.windows if window.rank == rank)
        padding = max((each.repeats / each.samples for each in self.evaluations.recent if each.samples), default=0.0)
        key, samples = heard.key, self._evaluated_samples(window)
        pooled_at = next((event.facts for event in window.events.get(POOLED, ()) if event.facts), None)
        return MetricGap(
            self._state.step,
            key.label,
            values,
            rank,
            samples,
            key.place,
            heard.computed_at,
            False,
            padding,
            pooled_at if may_be_pooled else None,
        )

    def _ranks_numbers(self) -> dict[Series, _Theirs]:
        """Return the ranks' numbers in this window, and note those after an evaluation that the reference lacks."""
        theirs: dict[Series, _Theirs] = {}
        for window, place, event in self._number_events():
            number, follows_evaluation, may_be_pooled, _ = event.facts
            known = theirs.setdefault((place, number.label), _Theirs(window.rank, []))
            if known.rank == window.rank:
                known.numbers.append(number)
                theirs[place, number.label] = known._replace(may_be_pooled=may_be_pooled)
            is_new = window.rank == 0 and place not in self._reporting_lines and place not in self._ranks_only
            may_be_result = follows_evaluation and not (number.is_whole or number.is_timing)
            if is_new and may_be_result and not any(_is_same(number, heard.number) for heard in self._heard):
                self._ranks_only[place] = None
        return theirs

    def _number_events(self) -> Iterator[tuple[Window, Location | None, Event]]:
        for window in self._state.tape.windows:
            for key, events in window.events.items():
                if isinstance(key, tuple) and key[0] == "number":
                    yield from ((window, key[1], event) for event in events)

    def _note_unmatched(self, heard: _Heard, theirs: Mapping[Series, _Theirs]) -> None:
        """Note a result that no rank reports at this line. It is enough if one reports the same value elsewhere."""
        if heard.sources and heard.number.has_digits() and not (heard.is_of_training or heard.number.is_whole):
            if any(_is_same(heard.number, other) for each in theirs.values() for other in each.numbers):
                self._compared[heard.key] = heard.key.label
            elif (heard.key.place, heard.key.label) not in theirs:
                self._unmatched.setdefault(heard.key, self._state.step)

    def _is_miscounted_loss(self, heard: _Heard, values: Pair, digit: float, rank: int, devices: int) -> bool:
        """Return whether this is a training loss that the rank reports as N or 1/N times what it is."""
        low, high = tolerances.MISCOUNT_RATIOS
        if (heard.key.place, heard.key.label) in self._progress or not heard.number.has_digits():
            return False
        is_far = values.one_device % 1 != 0 and not low < values.many / values.one_device < high
        return is_far and self._losses.are_miscounted(values, digit, rank, devices)

    def _is_reckoned_for_one_rank(self, heard: _Heard, other: ReportedNumber, devices: int, is_of_share: bool) -> bool:
        """Return whether the ranks' number is right, and the reference's reckons with one rank's batch size.

        A sum over one rank's share is also 1/N of the reference's, if the shares score alike.
        """
        if not (self._state.batch.is_enlarged and (heard.follows_evaluation or heard.sources)):
            return False
        if heard.sources:
            low, high = tolerances.MISCOUNT_RATIOS
            is_near = low * abs(heard.number.value) < abs(other.value) < high * abs(heard.number.value)
            return not is_near and any(self.evaluations.behind(other))
        scaled = other._replace(value=other.value * devices, unit=other.unit * devices)
        return any(self.evaluations.behind(other)) or (not is_of_share and _is_same(heard.number, scaled))

    def _works_out_on_the_ranks(self, heard: _Heard, other: ReportedNumber) -> bool:
        """Return whether the ranks' number works out from the reference's evaluation, and not by chance."""
        is_telling = other.has_digits() or bool(heard.sources)
        return is_telling and not (heard.may_be_of_training or other.is_whole) and any(self.evaluations.behind(other))

    def _evaluated_other_samples(self) -> bool:
        """Return whether the reference evaluated other samples than the ranks, or with other random numbers."""
        firsts = [events[0] for window in self._state.tape.windows if (events := window.events.get("evaluation"))]
        are_the_same = all(self._samples.issuperset(event.facts[1]) for event in firsts)
        return self._state.is_evaluation_unequal or (self._has_read_own_samples and not are_the_same)


def _is_same(first: ReportedNumber, second: ReportedNumber) -> bool:
    """Return whether two reports are of one value, perhaps to other digits or as a percentage.

    A ``second`` of one digit is taken as exact, or else a setting of 0.0 would stand for every share and small loss.
    """
    is_rounded = second.has_digits(tolerances.TWO_DIGITS) and not second.is_whole
    for factor in (1,) if second.is_whole else (1, 100, 0.01):
        digit = 0.51 * max(first.unit, second.unit * factor if is_rounded else 0)
        if math.isclose(first.value, second.value * factor, rel_tol=tolerances.POOLED_METRIC, abs_tol=digit):
            return True
    return False
