"""Adds the records that the checks return to the ``Evidence``, which hardly grows with the steps. No torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from dpaudit.compare.evidence import (
    ComparedStep,
    EqualGradient,
    Evidence,
    Gap,
    GradientGap,
    InitialWeightsGap,
    LoadGap,
    Rates,
    Record,
    Recurring,
    SettingGap,
    Sharding,
    SharedDraws,
    SplitByHand,
    StateGap,
    TrainedGap,
    UnequalStep,
    UpdateGap,
)
from dpaudit.core import tolerances

Key = TypeVar("Key")

MOST_POINTS = 256  # of the curves


def with_record(evidence: Evidence, record: Record) -> Evidence:
    """Return the evidence with this record in it. Of each kind of gap the first is kept, and the rest are counted."""
    match record:
        case InitialWeightsGap():
            return replace(evidence, initial_weights=evidence.initial_weights or record)
        case LoadGap():
            return replace(evidence, load=evidence.load or record)
        case SharedDraws():
            return replace(evidence, shared_draws=evidence.shared_draws or record)
        case TrainedGap():
            return replace(evidence, trained=evidence.trained or record)
        case StateGap():
            return replace(evidence, states=counted(evidence.states, record.location, record))
        case GradientGap():
            key = record.trained, record.factor is None, record.is_short, record.is_slight
            return replace(evidence, gradients=counted(evidence.gradients, key, record))
        case SettingGap():
            return replace(evidence, settings=counted(evidence.settings, record.name, record))
        case UpdateGap():
            return replace(evidence, updates=counted(evidence.updates, record.trained, record))
        case UnequalStep():
            return replace(evidence, unequal=counted(evidence.unequal, record.reason, record))
        case EqualGradient():
            if record.roundings > tolerances.DOUBTFUL_ROUNDINGS:
                evidence = replace(evidence, doubtful=counted(evidence.doubtful, record.trained, record))
            largest = max(evidence.largest_equal_gap, record.gap)
            return replace(evidence, equal_steps=evidence.equal_steps + 1, largest_equal_gap=largest)
        case Rates():
            kept = _thinned(evidence.rates.get(record.trained, ()))
            return replace(evidence, rates={**evidence.rates, record.trained: (*kept, record)})
        case Sharding():
            return replace(
                evidence, is_sharded=True, is_tensor_parallel=record.is_tensor_parallel, sharded_by_hand=record.by_hand
            )
        case SplitByHand():  # the parts' state differs from the whole's by design
            return replace(evidence, is_split_by_hand=True, states={})
        case ComparedStep(continues=True):
            last = evidence.curve[-1]
            curve = (*evidence.curve[:-1], replace(last, differs=last.differs or record.point.differs))
            return replace(evidence, parameters=evidence.parameters | record.parameters, curve=curve)
        case ComparedStep():
            return _with_step(evidence, record)


def counted(gaps: Mapping[Key, Recurring[Gap]], key: Key, gap: Gap) -> Mapping[Key, Recurring[Gap]]:
    """Return ``gaps`` with one more under this key."""
    if key in gaps:
        return {**gaps, key: Recurring(gaps[key].first, gaps[key].times + 1)}
    return {**gaps, key: Recurring(gap)}


def _thinned(rates: tuple[Rates, ...]) -> tuple[Rates, ...]:
    """Return the rates without the last if it follows closely on the one before, for its distance from the start."""
    is_close = len(rates) > 1 and rates[-1].number - rates[-2].number < rates[-1].number / MOST_POINTS
    return rates[:-1] if is_close else rates


def _with_step(evidence: Evidence, step: ComparedStep) -> Evidence:
    """Count the step. The curves keep every ``stride``-th step, the latest, and the first that differs."""
    first_differing = next((point.step for point in evidence.curve if point.differs), None)
    stride = evidence.stride * 2 if len(evidence.curve) >= MOST_POINTS else evidence.stride
    kept = (point for point in evidence.curve if (point.step - 1) % stride == 0 or point.step == first_differing)
    return replace(
        evidence,
        steps=evidence.steps + 1,
        nonzero_steps=evidence.nonzero_steps + any(norm != 0 for norm in step.point.gradient_norm),
        parameters=evidence.parameters | step.parameters,
        is_regrouped=evidence.is_regrouped or step.is_regrouped,
        curve=(*kept, step.point),
        stride=stride,
    )
