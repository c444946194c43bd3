"""Finds a metric that covers one rank's share of the samples, although its value equals one device's.

That is a *tie*. It is common in a rehearsal: an untrained model predicts one class, and so has the same accuracy on
every share of a balanced set. No value shows the fault then, but the way of the number on its rank does. It is
*unpooled* if nothing of the other ranks' can be in it. Where a collective has pooled some values, that means that the
number works out from others, and that each pooled value is seen to go into another number.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property

from dpaudit.compare.checks.evaluations import Extracted
from dpaudit.compare.events.reported_numbers import (
    OUT_OF_SIGHT,
    RECEIVED,
    TAKEN,
    WROTE_FILE,
    NumberFacts,
    ReportedNumber,
)
from dpaudit.compare.events.tape import Window


def evaluated_samples(window: Window) -> int:
    """Return how many samples a rank has evaluated in this window."""
    return sum(event.facts[0] for event in window.events.get("evaluation", ()))


class RankNumbers:
    """What one rank took out of its evaluation's tensors in one window, and what it reported."""

    def __init__(self, window: Window, windows: Sequence[Window], samples: int) -> None:
        """Take the rank's window, those of all ranks, and the number of distinct samples that they evaluated."""
        self._window, self._windows, self._samples = window, windows, samples

    @cached_property
    def has_only_its_share(self) -> bool:
        """Whether the rank has evaluated nothing but its share, and has made no collective since it began to."""
        ranks = len(self._windows)
        is_share = (evaluated_samples(self._window) - 1) * ranks < self._samples
        return is_share and RECEIVED not in self._window.events

    def may_be_local(self, number: ReportedNumber) -> bool:
        """Return whether the number works out from values that every rank takes from its own share."""
        share = evaluated_samples(self._window)
        return any(
            stack in self._common_stacks and (numbers.gives(number, share) or numbers.gives(number, numbers.samples))
            for (stack, _, is_pooled), numbers in self._taken.items()
            if not is_pooled
        )

    def may_be_pooled(self, number: ReportedNumber) -> bool:
        """Return whether the other ranks' results may have gone into this number, or into a report of its value."""
        others = (window for window in self._windows if window is not self._window)
        if OUT_OF_SIGHT in self._window.events or any(WROTE_FILE in window.events for window in others):
            return True
        if any(facts.follows_wait and _is_alike(facts.number, number) for facts in self._reported):
            return True  # they may have come through a file or a queue
        # A pooled value is ruled out only if it is the number of samples, or is seen to go into another number.
        fractions = [facts.number for facts in self._reported if not facts.number.is_whole]
        return any(
            self._gives(numbers, number)
            or not (self._is_count(numbers) or any(self._gives(numbers, other) for other in fractions))
            for (_, _, is_pooled), numbers in self._taken.items()
            if is_pooled
        )

    def _gives(self, numbers: Extracted, number: ReportedNumber) -> bool:
        """Return whether the number works out from these pooled values, as sums or as means over the ranks."""
        share, ranks = evaluated_samples(self._window), len(self._windows)
        counts = {share, numbers.samples, ranks, numbers.count * ranks, self._samples, self._with_padding}
        return any(numbers.gives(number, count) for count in counts)

    def _is_count(self, numbers: Extracted) -> bool:
        return numbers.total in (self._samples, self._with_padding)

    @cached_property
    def _with_padding(self) -> int:
        return sum(map(evaluated_samples, self._windows))

    @cached_property
    def _common_stacks(self) -> set[Hashable]:
        stacks = [{event.facts.stack for event in window.events.get(TAKEN, ())} for window in self._windows]
        return set.intersection(*stacks)

    @cached_property
    def _reported(self) -> list[NumberFacts]:
        keys = (key for key in self._window.events if isinstance(key, tuple) and key[0] == "number")
        return [event.facts for key in keys for event in self._window.events[key]]

    @cached_property
    def _taken(self) -> dict[tuple[Hashable, int, bool], Extracted]:
        """The values by their stack, their turn there since the latest batch, and whether they are pooled."""
        sizes = [event.facts[0] for event in self._window.events.get("evaluation", ())]
        turns: Counter[Hashable] = Counter()
        taken: dict[tuple[Hashable, int, bool], Extracted] = {}
        for stack, values, is_pooled, batches in (event.facts for event in self._window.events.get(TAKEN, ())):
            for value in values:
                turns[stack, batches] += 1
                numbers = taken.setdefault((stack, turns[stack, batches], is_pooled), Extracted())
                numbers.add([value], sizes[batches - 1], batches)
        return taken


def _is_alike(first: ReportedNumber, second: ReportedNumber) -> bool:
    """Return whether two reports may be of one value, perhaps to other digits or as a percentage."""
    return not first.is_whole and any(
        abs(first.value - second.value * factor) <= 0.51 * max(first.last_digit, second.last_digit * factor)
        for factor in (1, 100, 0.01)
    )
