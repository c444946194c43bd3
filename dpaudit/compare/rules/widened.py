"""Decides a gradient's gap that half precision may or may not explain, by a comparison in float32. No torch.

A correct script is usually within one rounding of one device, 0.4% in bfloat16, but may be 6% away and more. A step
between the two is *doubtful*. If such steps recur, both runs are repeated for a few steps with half precision
*widened* to float32 (``core/widening.py``). Rounding then all but vanishes, and a fault stays as large as it was.

In a deep model with BatchNorm, rounding moves the gradient by more than any tolerance. So a gap beyond it that has no
other sign of a fault is only a *suspect*, until the repeat confirms it.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from dpaudit.compare.evidence import EqualGradient, Evidence, GradientGap, Recurring
from dpaudit.compare.rules import doubts
from dpaudit.core import tolerances
from dpaudit.report.records import NotChecked
from dpaudit.report.wording import count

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


def _suspects(evidence: Evidence) -> list[Recurring[GradientGap]]:
    """Return the faults, if rounding may explain every one."""
    faults = _faults(evidence)
    return faults if all(gap.first.may_be_rounding for gap in faults) else []


def _first_steps(evidence: Evidence) -> list[int]:
    """Return the steps that the repeat must get to."""
    if _faults(evidence):
        return [gap.first.step for gap in _suspects(evidence)]
    return [doubt.first.step for doubt in _doubts(evidence)]


def last_step(evidence: Evidence) -> int:
    """Return the step up to which the comparison is to be repeated in float32, or 0 if there is no need."""
    first_steps = _first_steps(evidence)
    return min(max(first_steps) + STEPS - 1, evidence.steps) if first_steps else 0


def _largest_gap(evidence: Evidence) -> float:
    return max([evidence.largest_equal_gap, *(gap.first.whole for gap in _faults(evidence))])


def _has_decided(evidence: Evidence, widened: Evidence) -> bool:
    """Return whether the repeat got to the doubtful steps, and rounded less in them.

    A gap far larger than any in half precision can only come from the widening itself.
    """
    faults = _faults(widened)
    if any(gap.first.whole > tolerances.FEW_ROUNDINGS * _largest_gap(evidence) for gap in faults):
        return False
    has_reached = all(step <= widened.steps for step in _first_steps(evidence))
    has_agreed = widened.nonzero_steps and widened.equal_steps and not doubts.is_mostly_unequal(widened)
    return bool(faults or (has_reached and has_agreed and not _doubts(widened)))


def settled(evidence: Evidence, widened: Evidence | None) -> Evidence:
    """Return the evidence with the faults that the repeat in float32 has shown, if one was made, and no others."""
    if widened is None or not _has_decided(evidence, widened):
        return evidence
    faults: dict[Hashable, Recurring[GradientGap]] = {
        ("widened", number): Recurring(replace(gap.first, is_slight=False, widened_steps=widened.steps), gap.times)
        for number, gap in enumerate(_faults(doubts.without_doubted(widened)))
    }
    is_confirmed = _faults(widened) and _largest_gap(widened) > tolerances.CONFIRMED_SHARE * _largest_gap(evidence)
    if is_confirmed if _suspects(evidence) else not faults:
        return evidence
    differing = {point.step for point in widened.curve if point.differs and faults}
    curve = tuple(replace(point, differs=point.step in differing) for point in evidence.curve)
    if faults:
        return replace(evidence, gradients=faults, curve=curve)
    equal_steps = evidence.equal_steps + sum(gap.times for gap in evidence.gradients.values())
    return replace(
        evidence, gradients={}, curve=curve, equal_steps=equal_steps, largest_equal_gap=_largest_gap(evidence)
    )


def skips(evidence: Evidence, widened: Evidence | None) -> Iterator[NotChecked]:
    """Yield an entry if the repeat in float32 has left the doubt, or has shown how much rounding can hide after it.

    The former is inconclusive unless the gap is small.
    """
    if widened is None:
        return
    if _suspects(evidence):
        if not settled(evidence, widened).gradients and widened.steps < evidence.steps:
            reason = (
                f"rounding alone moves it by {_largest_gap(evidence):.0%} in half precision, and only the first "
                f"{count(widened.steps, 'step')} ran in float32; to check all, compare with half precision switched off"
            )
            yield NotChecked(f"the gradient after step {widened.steps}", reason)
    elif not _has_decided(evidence, widened):
        worst = max((doubt.first for doubt in _doubts(evidence)), key=lambda step: step.roundings)
        reason = (
            f"it is {worst.gap:.1%} from one device's at step {worst.step}, which rounding may explain, and dpaudit "
            "could not repeat that step in float32; compare once with half precision switched off"
        )
        # Kinks such as ReLU's move a correct gradient by many of float16's roundings, so bfloat16's are counted.
        is_small = min(worst.roundings, worst.gap / tolerances.BFLOAT16.rounding) <= tolerances.FRESH_ROUNDINGS
        yield NotChecked("a small error in the gradient", reason, "limit" if is_small else "inconclusive")
