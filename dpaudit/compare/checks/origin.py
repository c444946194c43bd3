"""Follows a difference in the gradient back to the line where it starts, by a summary of each operation's result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.compare.checks import backward_origin, scaled_terms
from dpaudit.compare.checks.backward_origin import BackwardTrace
from dpaudit.compare.checks.rank_local import RankLocalResults, are_equal
from dpaudit.compare.checks.rounding import StepNoise, is_half_precision
from dpaudit.compare.checks.scaled_terms import Scalar
from dpaudit.compare.events.callbacks import MODEL
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.step_facts import StepFacts
from dpaudit.compare.events.summaries import Summary
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.evidence import Origin
from dpaudit.compare.reference import last_writer
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.core import tolerances
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.report.records import Location

_ROUGH_FACTOR = 0.05  # for a rank's loss against the gradient's factor; like all here it only chooses the line


class Symptoms(NamedTuple):
    """What is known of a gradient's difference before its line is looked for."""

    factor: float | None
    edits: Sequence[Origin]  # the lines that changed the gradients, if those were equal when backward ended
    gap: float  # of all gradients together
    is_same_loss: bool
    parameter: Tensor | None  # the one that differs most, if others agree


class Trace:
    """Compares the results of one step's operations with the ranks', and remembers where they first departed."""

    def __init__(self, state: ReplayState) -> None:
        self._state = state
        self._departure: Origin | None = None
        self._scalars: list[Scalar] = []
        self._near = 1e-3  # for two of them to be the same
        self._agreed: Any = WeakIdKeyDictionary()
        self.began_alike = False  # the same samples departed only where they met something smaller: a statistic
        self._departed: Any = None  # the storage of the result that departed
        self._lines: dict[Location | None, None] = {}  # of the results, the latest last
        self._backward = BackwardTrace()
        self._rank_local = RankLocalResults()
        self._has_hooks = False
        self._has_gathered = False  # then a loss that differs may well have the global batch, and misread it
        self.noise = StepNoise()

    def on_operation(self, operation: str, operands: Sequence[Tensor], result: Any) -> None:
        """Note the hooks that any operation registers, and in a traced step what it uses."""
        self._has_hooks |= backward_origin.note_hook(operation, operands)
        self._has_gathered |= operation.startswith("all_gather")
        self._rank_local.on_operation(operation, operands)
        if self._lines:
            self._backward.on_use(operation, operands, result, is_before_backward=not self._state.backwards)

    def before_backward(self, loss: Tensor, tensors: Tensors, rounding: float) -> None:
        """Measure the rounding of a backward in half precision, unless a hook would notice that it is repeated."""
        self._rank_local.before_backward(loss)
        is_unsafe = self._has_hooks or any(
            private_dtensor.is_sharded(tensor) or backward_origin.has_hook(tensor) for tensor in tensors.values()
        )
        self.noise.measure_backward(loss, tensors if is_half_precision(rounding) and not is_unsafe else None)

    def compare(
        self, operation: str, ours: Summary, operands: Sequence[Tensor], result: Tensor, rounding: float
    ) -> None:
        """Compare one result's summary with those that the ranks recorded at this line."""
        tolerance = tolerances.half_the_digits(rounding)
        place, self._near = here(), min(tolerance / 10, 1e-3)
        self._lines.pop(place, None)
        self._lines[place] = None
        if not (theirs := [event.facts for event in self._state.take(("result", place, operation))]):
            return
        is_one_group = self._state.shards.cuts and list(map(len, self._state.batch.groups.values())) == [len(theirs)]
        if is_one_group:
            self._rank_local.on_result(Origin("values", place, operation), ours, theirs, operands, result)
        if ours.gain is not None:
            is_term = any(map(self._backward.has_parts, operands))
            self._scalars.append(Scalar(place, operation, is_term, ours, theirs))
            return
        if "empty" in operation:
            return
        with private_dispatcher.unobserved():
            is_trained = result.requires_grad
        is_rounding = ours.size == 1 or self.noise.on_result(ours, theirs, rounding, is_trained)
        if is_one_group and theirs[0].size == ours.size and are_equal(theirs):
            theirs = theirs[:1]  # it is replicated
        # Only what has a part for each sample is comparable: a rank's sums and means are bound to differ.
        if operation == MODEL or sum(other.size for other in theirs) != ours.size:
            return
        if is_trained:
            self._backward.on_result(result, ours, theirs)
        squares, total = sum(other.squares for other in theirs), sum(other.total for other in theirs)
        scale = math.sqrt(ours.squares * ours.size)
        differs = abs(squares - ours.squares) > tolerance * ours.squares or abs(total - ours.total) > tolerance * scale
        if not differs and (is_rounding or not math.isfinite(ours.squares)):
            if self._departure and self._departed is tag_carrier(result):
                self._departure = None  # an asynchronous collective had yet to fill it in
            if self._departure is None:
                self._agreed[result] = True
        elif self._departure is None:
            self._depart(Origin("values", place, operation), operands, result, ours.size)

    def _depart(self, origin: Origin, operands: Sequence[Tensor], result: Tensor, size: int) -> None:
        """Note the first result that differs, and whether it met something smaller than the batch: a statistic."""
        others = [other for other in operands if other not in self._agreed and other.is_floating_point()]
        is_elementwise = any(other in self._agreed and other.shape == result.shape for other in operands)
        self.began_alike = is_elementwise and bool(others) and all(operand.numel() < size for operand in others)
        self._departure = self._carried(others, size) or replace(origin, is_statistic=self.began_alike)
        self._departed = tag_carrier(result)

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

    def origin(self, symptoms: Symptoms, facts: StepFacts) -> Origin:
        """Return the line at which the gradient's difference most likely starts. Call it at the optimizer's step.

        A line that makes both backward and the step, such as ``trainer.fit(model)``, only starts a framework's loop.
        The last of the script's lines that the framework called is given in its place.
        """
        loop = facts.backward_at if facts.backward_at == here() else None
        edits = [edit for edit in symptoms.edits if edit.location != loop] or symptoms.edits
        origin = self._origin(symptoms._replace(edits=edits), facts)
        if loop and origin.location == loop and not (edits or origin is self._departure):
            called = [line for line in self._lines if line != loop]
            scalars = [scalar.location for scalar in self._scalars if scalar.location != loop]
            if lines := scalars or called:
                return replace(origin, location=lines[-1], is_in_framework=True)
        return origin

    def scaled_term(self, origin: Origin, norm_ratio: float | None) -> Origin | None:
        """Return a term that is off by the world size, if that is a second fault beside the one at ``origin``."""
        if origin.kind not in ("values", "carried") or self._state.accumulates:
            return None
        term = scaled_terms.origin(self._scalars, self._data_parallel_ranks, norm_ratio or 1.0)
        return term if term and term.location != origin.location else None

    def _origin(self, symptoms: Symptoms, facts: StepFacts) -> Origin:
        factor, edits, gap, is_same_loss, parameter = symptoms
        if edits:
            return edits[-1] if factor is not None else edits[0]
        if self._rank_local.in_loss and not self._departure:
            return self._rank_local.in_loss
        if factor is not None and (scaled := self._scaled_at(factor)):
            return Origin("scale", scaled.location, scaled.operation)
        state = self._state
        in_backward = self._backward.departure(
            state.tape.world if state.accumulates else self._data_parallel_ranks, gap
        )
        if (is_same_loss or not self._departure) and (in_backward is None or in_backward.kind == "flow"):
            in_backward = self._backward.collective or in_backward
        at_parameter = None if parameter is None else backward_origin.of_parameter(parameter)
        if at_parameter and not self._backward.has_compared:
            at_parameter = replace(at_parameter, is_traced=False)
        if self._departure and not (is_same_loss and (in_backward or at_parameter)):
            return self._departure
        if facts.earlier_edits:
            return Origin("accumulated", facts.earlier_edits[0].location)
        if term := self._misweighted_term():
            return Origin("term", term.location, term.operation, ratio=term.weight)
        if not state.accumulates and (first := self._first_other_scalar()):
            return Origin("values", first.location, first.operation, is_statistic=not self._has_gathered)
        if divided := self._weighed_by_rank(gap):
            return Origin("values", divided.location, divided.operation, is_statistic=True)
        return in_backward or at_parameter or Origin("backward", facts.backward_at)

    @property
    def _data_parallel_ranks(self) -> int:
        return len(self._state.batch.groups) or self._state.tape.world

    def _first_other_scalar(self) -> Scalar | None:
        """Return, if the loss differs, its first number that is neither one device's mean nor a share of its sum."""

        def is_ratio(scalar: Scalar, *ratios: float) -> bool:
            return any(math.isclose(scalar.value, ratio, rel_tol=self._near) for ratio in ratios)

        if not self._scalars or is_ratio(self._scalars[-1], 1):
            return None
        in_loss = (scalar for scalar in self._scalars if scalar.ours.gradient.total and math.isfinite(scalar.value))
        return next(
            (each for each in in_loss if not is_ratio(each, 1, 1 / self._data_parallel_ranks)), self._scalars[-1]
        )

    def _weighed_by_rank(self, gap: float) -> Scalar | None:
        """Return the number that weighs each rank's share of a sum differently, as a division by its own count does.

        The losses may agree all the same: in a new model, every token has about the same.
        """
        for scalar, following in reversed(list(pairwise(self._scalars))):
            gradients = [abs(other.gradient.total) for other in scalar.theirs]
            is_sum = math.isclose(scalar.value, 1 / self._data_parallel_ranks, rel_tol=self._near)
            if is_sum and not math.isclose(min(gradients), max(gradients), rel_tol=min(_ROUGH_FACTOR, gap / 4)):
                return following
        return None

    def _scaled_at(self, factor: float) -> Scalar | None:
        """Return the number on the way to the loss at which this factor comes in, or None."""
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
        return scaled or next(gains, None)

    def _misweighted_term(self) -> Scalar | None:
        """Return a term of the loss that has another weight than on one device, while another term has the same.

        Of its operations, that is the one which multiplies by that ratio, or else the first.
        """
        if self._state.accumulates:
            return None
        world = self._data_parallel_ranks

        def weighs(scalar: Scalar, *weights: float) -> bool:
            return any(math.isclose(scalar.weight, weight, rel_tol=_ROUGH_FACTOR) for weight in weights)

        wrong = [scalar for scalar in self._scalars if not weighs(scalar, 1) and math.isfinite(scalar.weight)]
        if not any(weighs(scalar, 1) for scalar in self._scalars):
            return None
        multiplied = (scalar for scalar in wrong if weighs(scalar, scalar.gain))
        return next(multiplied, None) or next((scalar for scalar in wrong if weighs(scalar, world, 1 / world)), None)
