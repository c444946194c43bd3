"""Compares the gradients at an optimizer step, and describes a difference: its factor, its parameters and its line."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from dpaudit.compare.checks import differences, unequal_work
from dpaudit.compare.checks.differences import Difference
from dpaudit.compare.checks.origin import Symptoms, Trace
from dpaudit.compare.checks.rounding import Rounding, Tolerance, is_half_precision
from dpaudit.compare.events import shards
from dpaudit.compare.events.step_facts import StepFacts, line_of_step
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.evidence import EqualGradient, GradientGap, Origin, Pair, TensorGap, Unequal, UnequalStep
from dpaudit.compare.reference import last_writer
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.core import tolerances


@dataclass(frozen=True)
class GradientCheck:
    """The comparison of one step's gradients, with all that it reads."""

    state: ReplayState
    reference: StepFacts
    ranks: Sequence[StepFacts]
    trace: Trace
    tensors: Tensors  # all of the reference's weights and buffers
    trained: tuple[str, ...]  # the names of this optimizer's parameters
    rounding: float

    @property
    def loss(self) -> Pair:
        """The mean of the ranks' losses, and the reference's."""
        return Pair(fmean(facts.loss for facts in self.ranks), self.reference.loss)

    def compare(
        self, theirs: Tensors, ours: Tensors, peak: float, meter: Rounding
    ) -> tuple[EqualGradient | UnequalStep | GradientGap, Pair]:
        """Return how the gradients compare, and their norms. ``peak`` is their recent largest norm."""
        difference = differences.difference(theirs, ours, self.rounding, peak)
        noise = self.trace.noise
        forward = noise.forward(is_same_loss=math.isclose(*self.loss, rel_tol=tolerances.LOSS_OF_SAME_INPUTS))
        shares = noise.backward(self.reference, self.ranks, ours, self.rounding)
        kinks = meter.kinks(forward)
        is_equal = not difference.names or self._is_by_kinks(difference, kinks)
        tolerance = meter.tolerance(self.trained, forward, shares) if is_equal else None
        if differences.is_scaled(difference, self.rounding, peak):
            tolerance = Tolerance(dict.fromkeys(ours, 0.0), difference.whole, kinks=0.0)
        if is_equal and tolerance:
            measured = differences.difference(theirs, ours, self.rounding, measured=tolerance)
            if measured.names and not self.state.why_unequal:
                meter.on_exceeded()
                return self._judge(measured, theirs, is_small=True), difference.totals
        if is_equal and any(map(math.isfinite, self.loss)):
            return self._equal(difference, peak), difference.totals
        return self._judge(difference, theirs, is_small=self._is_by_kinks(difference, math.inf)), difference.totals

    def _equal(self, difference: Difference, peak: float) -> EqualGradient:
        """Return the record of gradients that agree, with how far half precision has to explain their gap."""
        norm, roundings = difference.totals.one_device, 0.0
        if norm and is_half_precision(self.rounding) and not self.state.why_unequal:
            gap = max(difference.whole, max(difference.gap, difference.standout) / tolerances.DOUBTFUL_TENSOR_FACTOR)
            roundings = gap * norm / max(norm, peak * tolerances.PEAK_SHARE) / self.rounding
        return EqualGradient(difference.whole, self.state.step, self.trained, roundings)

    def _is_by_kinks(self, difference: Difference, kinks: float) -> bool:
        """Return whether the losses agree, and activations that crossed a kink explain the difference."""
        is_same_loss = math.isclose(*self.loss, rel_tol=max(self.rounding / 2, tolerances.SAME_LOSS))
        is_slight = difference.factor is None and differences.is_slight(difference, self.rounding, kinks)
        return is_same_loss and is_slight and not self._edits(difference)

    def _judge(self, difference: Difference, names: Iterable[str], is_small: bool) -> UnequalStep | GradientGap:
        """Return the gap between the gradients of these parameters, unless the runs did not do the same work.

        One that ``is_small`` is only just beyond the measured rounding, and counts only if it recurs.
        """
        state, loss, factor = self.state, self.loss, difference.factor
        if not any(map(math.isfinite, loss)):
            return UnequalStep(state.step, Unequal.NOT_FINITE)
        if reason := state.why_unequal:  # even a factor may come from that: other padding changes a mean's count
            return UnequalStep(state.step, reason)
        edits = self._edits(difference)
        is_slight = factor is None and not edits and differences.is_slight(difference, self.rounding)
        is_same_loss = math.isclose(*loss, rel_tol=tolerances.LOSS_OF_SAME_INPUTS)
        has_other_inputs = factor is None and not is_same_loss
        others = tuple(name for name in names if name not in difference.names)
        if is_small and factor is None:
            others = ()  # they may differ as much, and be hidden by more rounding
        parameter = self.tensors.get(difference.names[0]) if others else None
        symptoms = Symptoms(factor, edits, difference.whole, is_same_loss, parameter)
        races = (facts.race for facts in self.ranks if facts.race)
        origin = next(races, None) or self.trace.origin(symptoms, self.reference)
        gap = GradientGap(
            step=state.step,
            names=tuple(difference.names),
            others=others,
            norms=difference.norms,
            gap=difference.gap,
            factor=factor,
            loss=loss,
            origin=origin,
            scaled_term=None if factor else self.trace.scaled_term(origin, difference.totals.ratio),
            sizes=state.batch.layout.sizes,
            is_short=state.batch.is_short and not is_small,
            is_slight=is_slight or is_small,
            rank_drift=self._rank_drift() if has_other_inputs else None,
            lead=unequal_work.lead(state, self.ranks) if has_other_inputs else 0,
            trained=self.trained,
            is_padded=state.batch.is_padded,
            whole=difference.whole,
        )
        has_cause = factor or edits or gap.scaled_term or gap.rank_drift or gap.lead or origin.kind == "race"
        return replace(gap, may_be_rounding=not has_cause and self._looks_like_rounding(difference))

    def _looks_like_rounding(self, difference: Difference) -> bool:
        """Return whether the gradient is in half precision and is only turned: its norm and the loss nearly agree."""
        return (
            is_half_precision(self.rounding)
            and math.isclose(*difference.totals, rel_tol=tolerances.TURNED_GRADIENT_NORM)
            and math.isclose(*self.loss, rel_tol=tolerances.NOISE_GROWTH * self.rounding)
        )

    def _rank_drift(self) -> TensorGap | None:
        """Return the weights and buffers that the ranks computed with, and have different values of."""
        first, step = self.ranks[0].norms, self.state.step
        for other in (facts.norms for facts in self.ranks[1:]):
            shared = [name for name in first if name in other and name in self.tensors]
            names = [name for name in shared if abs(first[name] - other[name]) > tolerances.SAME_NORM * first[name]]
            if names:
                has_stepped = names[0] in self.trained and step > 1
                place = line_of_step(self.reference) if has_stepped else last_writer.place(self.tensors[names[0]])
                return TensorGap(step, tuple(names), Pair(first[names[0]], other[names[0]]), place)
        return None

    def _edits(self, difference: Difference) -> list[Origin]:
        """Return the lines that changed the ranks' gradients, if those equalled the reference's when backward ended."""
        first, world, factor = self.ranks[0], len(self.ranks), difference.factor
        allowed = min(tolerances.half_the_digits(self.rounding), difference.whole / 2)
        if not first.is_sharded:
            return first.edits if self._sketches_agree(allowed) else []
        is_by_world = factor and any(
            math.isclose(factor, expected, rel_tol=tolerances.EXACT_FACTOR) for expected in (world, 1 / world)
        )
        if not shards.have_the_norms(self.reference.squares, [facts.squares for facts in self.ranks], allowed):
            is_summed_by_hand = any(edit.operation == "all_reduce" for edit in first.edits)
            return first.edits if is_by_world and is_summed_by_hand else []
        return [Origin("norm", first.norm_at)] if first.edits and first.norm_at and not is_by_world else first.edits

    def _sketches_agree(self, allowed: float) -> bool:
        """Return whether the ranks' gradients averaged to the reference's when backward ended."""
        ours, theirs = self.reference.sketch, [facts.sketch for facts in self.ranks]
        if not ours or any(len(sketch) != len(ours) for sketch in theirs):
            return False
        mean = [fmean(values) for values in zip(*theirs, strict=True)]
        return math.dist(ours, mean) <= allowed * math.hypot(*ours)
