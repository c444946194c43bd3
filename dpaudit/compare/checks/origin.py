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

_ROUGH_FACTOR = 0.05  # for a rank's loss against the gradient's factor; like all here it only chooses the line


class _Scalar(NamedTuple):
    """A single number on the way to backward, such as a term of the loss."""

    location: Location | None
    operation: str
    value: float  # these two as ratios to one device's
    gain: float


class Trace:
    """Compares the results of one step's operations with the ranks', and remembers where they first departed."""

    def __init__(self, state: ReplayState) -> None:
        self._state = state
        self._departure: Origin | None = None
        self._scalars: list[_Scalar] = []
        self._near = 1e-3  # for two of them to be the same
        self._agreed: Any = WeakIdKeyDictionary()
        self.began_alike = False  # the same samples departed only where they met something smaller: a statistic

    def compare(
        self, operation: str, ours: Summary, operands: Sequence[Tensor], result: Tensor, tolerance: float
    ) -> None:
        """Compare one result's summary with those that the ranks recorded at this line."""
        place, self._near = here(), min(tolerance / 10, 1e-3)
        if not (theirs := [event.facts for event in self._state.take(("result", place, operation))]):
            return
        if ours.gain is not None:
            gains = [other.gain for other in theirs if other.gain is not None] or [math.nan]
            value = sum(other.total / other.size for other in theirs) / len(theirs)
            self._scalars.append(
                _Scalar(place, operation, _ratio(value, ours.total), _ratio(sum(gains) / len(gains), ours.gain))
            )
        # Only what has a part for each sample is comparable: a rank's sums and means are bound to differ.
        elif self._departure is None and sum(other.size for other in theirs) == ours.size and "empty" not in operation:
            squares, total = sum(other.squares for other in theirs), sum(other.total for other in theirs)
            scale = math.sqrt(ours.squares * ours.size)
            if abs(squares - ours.squares) > tolerance * ours.squares or abs(total - ours.total) > tolerance * scale:
                others = [other for other in operands if other not in self._agreed and other.is_floating_point()]
                self._departure = self._carried(others, ours.size) or Origin("values", place, operation)
                is_elementwise = any(other in self._agreed and other.shape == result.shape for other in operands)
                self.began_alike = (
                    is_elementwise and bool(others) and all(operand.numel() < ours.size for operand in others)
                )
            else:
                self._agreed[result] = True

    def _carried(self, operands: Sequence[Tensor], size: int) -> Origin | None:
        """Return the line that wrote the state left by an earlier batch, if the difference can only come from that."""
        suspects = [operand for operand in operands if operand.numel() != size]
        if len(suspects) != 1 or suspects[0].requires_grad or not self._state.batch.from_loader:
            return None
        write = last_writer.of(suspects[0])
        return (
            Origin("carried", last_writer.place(suspects[0])) if write and write.moment < self._state.moment else None
        )

    def is_sum(self, operation: str, number: Tensor) -> bool:
        """Return whether the ranks' results of this operation add up to the reference's."""
        theirs = [event.facts.total for event in self._state.tape.heads(("result", here(), operation))]
        with private_dispatcher.unobserved():
            return len(theirs) > 1 and math.isclose(
                sum(theirs), float(private_dtensor.local_part(number)), rel_tol=0.02
            )

    def forget_departure(self) -> None:
        """Forget the first difference. The data has just been replaced, so what came before was bound to differ."""
        self._departure = None

    def origin(
        self, factor: float | None, edits: Sequence[Origin], earlier: Sequence[Origin], backward: Location | None
    ) -> Origin:
        """Return the line at which the gradient's difference most likely starts. ``edits`` are the lines that changed
        the gradients, if those were equal when backward ended.

        The ``earlier`` ones changed them between two backward passes.
        """
        if edits:
            return edits[-1] if factor is not None else edits[0]
        if factor is not None:
            # When accumulating, a rank's loss rightly becomes N times ours as it is divided by the accumulation count.
            factors = factor, factor * (self._state.tape.world if self._state.accumulates else 1)
            scaled = None
            for scalar in reversed(self._scalars):
                is_equal = math.isclose(scalar.value, 1, rel_tol=tolerances.EXACT_FACTOR)
                if (scaled and is_equal) or not any(
                    math.isclose(scalar.value, expected, rel_tol=_ROUGH_FACTOR) for expected in factors
                ):
                    break
                scaled = scalar
            gains = (
                scalar for scalar in self._scalars if math.isclose(scalar.gain, factor, rel_tol=tolerances.EXACT_FACTOR)
            )
            if culprit := scaled or next(gains, None):
                return Origin("scale", culprit.location, culprit.operation)
        if self._departure:
            return self._departure
        if earlier:
            return Origin("accumulated", earlier[0].location)
        if self._scalars and not (
            self._state.accumulates or math.isclose(self._scalars[-1].value, 1, rel_tol=self._near)
        ):
            first = self._scalars[-1]
            for scalar in reversed(self._scalars):
                if not math.isclose(scalar.value, first.value, rel_tol=self._near):
                    break
                first = scalar
            return Origin("values", first.location, first.operation)
        return Origin("backward", backward)


def _ratio(many: float, one: float) -> float:
    return many / one if one else math.nan
