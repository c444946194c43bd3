"""Decides a gradient's gap that half precision may or may not explain, by a comparison in float32. No torch.

A correct script is usually within one rounding of one device, 0.4% in bfloat16, but may be 6% away and more. A step
between the two is *doubtful*. If such steps recur, both runs are repeated for a few steps with half precision
*widened* to float32 (``core/widening.py``). Rounding then all but vanishes, and a fault stays as large as it was.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from dpaudit.compare.evidence import EqualGradient, Evidence, GradientGap, Recurring
from dpaudit.compare.rules import doubts
from dpaudit.core import tolerances
from dpaudit.report.records import NotChecked

STEPS = 8  # that are repeated, from the first doubtful one on


def _doubts(evidence: Evidence) -> list[Recurring[EqualGradient]]:
    """Return the doubtful steps of each optimizer that has many. Those with a slight gap count too."""
    recurring = []
    for trained, doubt in evidence.doubtful.items():
        slight = sum(gap.times for gap in evidence.gradients.values() if gap.first.trained == trained)
        rates = evidence.rates.get(trained)
        if doubt.times + slight > tolerances.DOUBTFUL_SHARE * (rates[-1].number if rates else evidence.steps):
            recurring.append(doubt)
    return recurring


def _faults(evidence: Evidence) -> list[Recurring[GradientGap]]:
    return [gap for gap in evidence.gradients.values() if evidence.is_more_than_rounding(gap)]


def last_step(evidence: Evidence) -> int:
    """Return the step up to which the comparison is to be repeated in float32, or 0 if there is no need."""
    first_steps = [doubt.first.step for doubt in _doubts(evidence)]
    return min(max(first_steps) + STEPS - 1, evidence.steps) if first_steps and not _faults(evidence) else 0


def _has_decided(evidence: Evidence, widened: Evidence) -> bool:
    """Return whether the repeat got to the doubtful steps, and rounded less in them.

    A gap far larger than any in half precision can only come from the widening itself.
    """
    faults = _faults(widened)
    if any(gap.first.whole > tolerances.FEW_ROUNDINGS * evidence.largest_equal_gap for gap in faults):
        return False
    has_reached = all(doubt.first.step <= widened.steps for doubt in _doubts(evidence))
    has_agreed = widened.nonzero_steps and widened.equal_steps and not doubts.is_mostly_unequal(widened)
    return bool(faults or (has_reached and has_agreed and not _doubts(widened)))


def settled(evidence: Evidence, widened: Evidence | None) -> Evidence:
    """Return the evidence with the faults that the repeat in float32 has shown, if one was made."""
    if widened is None or not _has_decided(evidence, widened):
        return evidence
    faults: dict[Hashable, Recurring[GradientGap]] = {
        ("widened", number): Recurring(replace(gap.first, is_slight=False, widened_steps=widened.steps), gap.times)
        for number, gap in enumerate(_faults(doubts.without_doubted(widened)))
    }
    if not faults:
        return evidence
    differing = {point.step for point in widened.curve if point.differs}
    curve = tuple(replace(point, differs=point.step in differing) for point in evidence.curve)
    return replace(evidence, gradients=faults, curve=curve)


def skips(evidence: Evidence, widened: Evidence | None) -> Iterator[NotChecked]:
    """Yield an entry if the repeat in float32 has left the doubt. It is inconclusive unless the gap is small."""
    if widened is not None and not _has_decided(evidence, widened):
        worst = max((doubt.first for doubt in _doubts(evidence)), key=lambda step: step.roundings)
        reason = (
            f"it is {worst.gap:.1%} from one device's at step {worst.step}, which rounding may explain, and dpaudit "
            "could not repeat that step in float32; compare once with half precision switched off"
        )
        # Kinks such as ReLU's move a correct gradient by many of float16's roundings, so bfloat16's are counted.
        is_small = min(worst.roundings, worst.gap / tolerances.BFLOAT16.rounding) <= tolerances.FRESH_ROUNDINGS
        yield NotChecked("a small error in the gradient", reason, "limit" if is_small else "inconclusive")
