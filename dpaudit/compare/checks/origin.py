"""Follows a difference in the gradient back to the line where it starts, by a summary of each operation's result."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.compare.events.lines import here
from dpaudit.compare.events.summaries import Summary
from dpaudit.compare.evidence import Origin
from dpaudit.compare.reference import last_writer
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.core import tolerances
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.report.records import Location


class _Number(NamedTuple):
    location: Location | None
    operation: str
    value: float  # these two as ratios to one device's
    gain: float


class Trace:
    """Of the current step."""

    def __init__(self, state: ReplayState) -> None:
        self._state = state
        self._departure: Origin | None = None
        self._numbers: list[_Number] = []
        self._near = 1e-3  # for two of them to be the same
        self._agreed: Any = WeakIdKeyDictionary()
        self.began_alike = False  # the same samples departed only where they met something smaller: a statistic

    def compare(
        self, operation: str, own: Summary, operands: Sequence[Tensor], result: Tensor, tolerance: float
    ) -> None:
        place, self._near = here(), min(tolerance / 10, 1e-3)
        if not (theirs := [event.facts for event in self._state.take(("result", place, operation))]):
            return
        if own.gain is not None:
            gains = [one.gain for one in theirs if one.gain is not None] or [math.nan]
            value = sum(one.total / one.size for one in theirs) / len(theirs)
            self._numbers.append(
                _Number(place, operation, _ratio(value, own.total), _ratio(sum(gains) / len(gains), own.gain))
            )
        # Only what has a part for each sample is comparable: a rank's sums and means are its own by right.
        elif self._departure is None and sum(one.size for one in theirs) == own.size and "empty" not in operation:
            squares, total = sum(one.squares for one in theirs), sum(one.total for one in theirs)
            scale = math.sqrt(own.squares * own.size)
            if abs(squares - own.squares) > tolerance * own.squares or abs(total - own.total) > tolerance * scale:
                others = [one for one in operands if one not in self._agreed and one.is_floating_point()]
                self._departure = self._carried(others, own.size) or Origin("values", place, operation)
                is_elementwise = any(one in self._agreed and one.shape == result.shape for one in operands)
                self.began_alike = is_elementwise and bool(others) and all(t.numel() < own.size for t in others)
            else:
                self._agreed[result] = True

    def _carried(self, operands: Sequence[Tensor], size: int) -> Origin | None:
        """The line behind the one operand that can differ, if that is older than the batch and no model's weight."""
        suspects = [one for one in operands if one.numel() != size]
        if len(suspects) != 1 or suspects[0].requires_grad or not self._state.batch.from_loader:
            return None
        stamp = last_writer.of(suspects[0])
        return (
            Origin("carried", last_writer.place(suspects[0])) if stamp and stamp.moment < self._state.moment else None
        )

    def is_sum(self, operation: str, number: Tensor) -> bool:
        """Whether the ranks' results of this operation add up to ours."""
        theirs = [event.facts.total for event in self._state.tape.heads(("result", here(), operation))]
        with private_dispatcher.unobserved():
            return len(theirs) > 1 and math.isclose(
                sum(theirs), float(private_dtensor.local_part(number)), rel_tol=0.02
            )

    def forget_departure(self) -> None:
        """The data has just been replaced, so what came before differed by right."""
        self._departure = None

    def origin(
        self, factor: float | None, edits: Sequence[Origin], earlier: Sequence[Origin], backward: Location | None
    ) -> Origin:
        """``edits`` are the lines that changed the gradients, if those were equal when backward ended.

        The ``earlier`` ones changed them between two backward passes.
        """
        if edits:
            return edits[-1] if factor is not None else edits[0]
        if factor is not None:
            # Where it deals, a rank's loss rightly becomes N times ours as it is divided by the accumulation count.
            factors = factor, factor * (self._state.tape.world if self._state.accumulates else 1)
            scaled = None
            for number in reversed(self._numbers):
                is_equal = math.isclose(number.value, 1, rel_tol=tolerances.EXACT_FACTOR)
                if (scaled and is_equal) or not any(math.isclose(number.value, one, rel_tol=0.05) for one in factors):
                    break
                scaled = number
            gains = (
                number for number in self._numbers if math.isclose(number.gain, factor, rel_tol=tolerances.EXACT_FACTOR)
            )
            if found := scaled or next(gains, None):
                return Origin("scale", found.location, found.operation)
        if self._departure:
            return self._departure
        if earlier:
            return Origin("accumulated", earlier[0].location)
        if self._numbers and not (
            self._state.accumulates or math.isclose(self._numbers[-1].value, 1, rel_tol=self._near)
        ):
            first = self._numbers[-1]
            for number in reversed(self._numbers):
                if not math.isclose(number.value, first.value, rel_tol=self._near):
                    break
                first = number
            return Origin("values", first.location, first.operation)
        return Origin("backward", backward)


def _ratio(many: float, one: float) -> float:
    return many / one if one else math.nan
