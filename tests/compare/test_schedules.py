"""A learning rate that is scaled on purpose passes, and hides no fault of the schedule. No job is started."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpaudit.compare.evidence import Rates
from dpaudit.compare.rules.schedules import may_be_by_samples
from dpaudit.compare.solo import schedules as solo_schedules
from dpaudit.compare.solo.runs import SoloOutcome
from dpaudit.compare.solo.task import SoloRates
from tests.compare.test_verdict import evidence, faults, rates, report_of

DECAYS = {  # each gives the share of the way from the floor to the peak, for the share of the steps that are done
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 0.05**done,
    "halved twice": lambda done: 0.5 ** int(done / 0.4),
}
schedules = st.fixed_dictionaries(
    {
        "decay": st.sampled_from(sorted(DECAYS)),
        "start": st.sampled_from([0, 0.001, 0.1]),
        "floor": st.sampled_from([0, 0.01, 0.1]),
        "is_clamped": st.booleans(),
        "warm_up": st.sampled_from([0, 10]),
    }
)
scalings = st.sampled_from([(2, 2), (2, 2**0.5), (4, 4), (4, 2)])


def schedule(steps, peak, length, decay, start, floor, is_clamped, warm_up):
    def rate(step):
        if step < warm_up:
            return start + (peak - start) * step / warm_up
        share = DECAYS[decay](min((step - warm_up) / length, 1))
        return max(floor, share * peak) if is_clamped else floor + share * (peak - floor)

    return list(map(rate, range(steps)))


def report_for(many, one_device, ranks, **options):
    return report_of(evidence(*rates(many, one_device, **options), ranks=ranks))


@given(schedules, scalings, st.sampled_from([5, 30, 60, 400]))
def test_a_schedule_with_a_scaled_peak_passes(shape, scaling, steps):
    (ranks, factor), length = scaling, max(steps - 10, 50)
    many, one_device = (schedule(steps, peak, length, **shape) for peak in (factor, 1))
    report = report_for(many, one_device, ranks, given=factor)
    assert report.verdict == "passed" and "scaled on purpose" in report.findings[0].message, report


@given(schedules, scalings, st.sampled_from([22, 30, 60]), st.sampled_from([-1, 1]))
def test_a_scaled_peak_hides_no_decay_of_another_length(shape, scaling, steps, power):
    ranks, factor = scaling
    many, one_device = schedule(steps, factor, 25 * ranks**power, **shape), schedule(steps, 1, 25, **shape)
    assert faults(report_for(many, one_device, ranks, given=factor)) == ["update-mismatch"]


@given(schedules, scalings, st.sampled_from([5, 20]))
def test_a_scaled_peak_hides_no_warm_up_of_another_length(shape, scaling, warm_up):
    ranks, factor = scaling
    many, one_device = (
        schedule(30, peak, 1000, **shape | {"warm_up": length}) for peak, length in ((factor, warm_up), (1, 10))
    )
    assert faults(report_for(many, one_device, ranks, given=factor)) == ["update-mismatch"]


def test_a_warm_up_to_the_factor_may_overlap_the_decay_but_a_late_milestone_is_none():
    assert report_for([1, 1.35, 1.4, 0.8], [1, 0.9, 0.7, 0.4], 2, given=1).verdict == "passed"
    assert faults(report_for([1, 1, 1, 1], [1, 1, 0.5, 0.5], 2, given=1)) == ["update-mismatch"]


def test_the_finding_shows_the_step_at_which_the_schedules_part():
    (found,) = report_for([2, 2, 1, 1], [1, 1, 1, 0.5], 2).findings
    assert found.message.startswith("at step 3") and "scaled by 2" in found.notes[0]


@pytest.mark.parametrize("batches", [7, 8, 21, 333])
@pytest.mark.parametrize("ranks, factor", [(2, 1), (2, 2), (4, 1), (4, 4)])
@pytest.mark.parametrize("fault", [None, "warm-up", "length"])
def test_a_schedule_that_is_stepped_for_each_rank_keeps_pace_if_sized_before_sharding(batches, ranks, factor, fault):
    def rate(tick, total, warm_up):
        return tick / warm_up if tick < warm_up else max(0, (total - tick) / (total - warm_up))

    total = 4 * math.ceil(batches / ranks)
    theirs = total if fault == "length" else 4 * batches
    warm_ups = (total // 2, total // 2) if fault == "warm-up" else (int(0.3 * theirs), int(0.3 * total))
    many = [factor * rate(ranks * done, theirs, warm_ups[0]) for done in range(total)]
    one_device = [rate(done, total, warm_ups[1]) for done in range(total)]
    records = rates(many, one_device, given=factor, pace=ranks)
    report = report_of(evidence(*records, ranks=ranks, loose_length=total * ranks / (4 * batches) - 1))
    assert faults(report) == (["update-mismatch"] if fault else [])


def after_solo_runs(many, reference, solo, ranks, factor=1, is_quick=False, overflows=0):
    """The report on three schedules, with a rate for each iteration. --quick takes the first three and the last."""

    def taken(values, is_shortened):
        iterations = range(overflows, len(values))
        return [*iterations[:3], iterations[-1]] if is_shortened else iterations

    def run(task):
        iterations = taken(solo, is_quick and task.is_shortened)[: task.most_steps]
        steps = [SoloRates(overflows + count, (solo[at],)) for count, at in enumerate(iterations, 1)]
        return [SoloOutcome(False, {}, rates=[steps])]

    iterations = taken(many, is_quick)
    records = [
        replace(record, backwards=overflows + record.step, follows_jump=is_quick and record.step > 3)
        if isinstance(record, Rates)
        else record
        for record in rates(*([values[at] for at in iterations] for values in (many, reference)), given=factor)
    ]
    measured = evidence(*records, steps=len(iterations), ranks=ranks, batch_sizes=(8,) * ranks, enlarged=True)
    return report_of(solo_schedules.settled(measured, run) if may_be_by_samples(measured) else measured)


def planned(steps, length, peak, shape):
    """A schedule whose warm-up, if any, is a quarter of its length."""
    warm_up = shape["warm_up"] and length / 4
    return schedule(steps, peak, length - warm_up, **shape | {"warm_up": warm_up})


@given(schedules, scalings, st.booleans(), st.booleans(), st.sampled_from([0, 2]), st.sampled_from([100, 103]))
def test_a_schedule_by_the_global_batch_size_passes(shape, scaling, is_scaled, is_quick, overflows, batches):
    ranks, factor = scaling[0], scaling[1] if is_scaled else 1
    steps, shape = batches // ranks, shape | {"floor": 0} if is_scaled else shape
    many, solo = planned(steps, steps, factor, shape), planned(batches, batches, 1, shape)
    report = after_solo_runs(many, solo[:steps], solo, ranks, factor, is_quick, overflows)
    assert report.verdict == "passed", report


@given(schedules, scalings, st.booleans(), st.booleans(), st.sampled_from([-1, 1]))
def test_a_schedule_by_the_sharded_loader_and_the_world_size_fails(shape, scaling, is_scaled, is_quick, power):
    ranks, factor = scaling[0], scaling[1] if is_scaled else 1
    shape = shape | {"decay": shape["decay"].replace("halved twice", "linear"), "start": 0}
    many, reference = planned(96, 96 * ranks**power, factor, shape), planned(96, 96, 1, shape)
    solo = planned(96 * ranks, 96 * ranks, 1, shape)
    measured = after_solo_runs(many, reference, solo, ranks, factor, is_quick)
    assert not any("sized by the world size" in found.message for found in measured.findings), measured
    # The first steps of a warm-up that is N times as fast are also those of a rate that is scaled by N.
    is_ambiguous = is_quick and any("scaled on purpose" in found.message for found in measured.findings)
    assert is_scaled or is_ambiguous or faults(measured) == ["update-mismatch"], measured


@pytest.mark.parametrize("is_quick", [False, True])
def test_a_decay_by_the_global_batch_size_may_follow_a_warm_up_of_fixed_steps(is_quick):
    shape = {"decay": "cosine", "start": 0, "floor": 0.1, "is_clamped": False, "warm_up": 10}
    many, solo = (schedule(steps, 1, steps - 10, **shape) for steps in (50, 100))
    assert after_solo_runs(many, solo[:50], solo, 2, is_quick=is_quick).verdict == "passed"


@pytest.mark.parametrize("decay", ["linear", "cosine"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_decay_that_ends_too_early_fails_although_quick_never_sees_the_peak(decay, ranks):
    shape = {"decay": decay, "start": 0, "floor": 0, "is_clamped": False, "warm_up": 200}
    many, reference, solo = (
        schedule(200 + steps, 1, length, **shape) for steps, length in ((20, 20 // ranks), (20, 20), (20 * ranks,) * 2)
    )
    assert faults(after_solo_runs(many, reference, solo, ranks, is_quick=True)) == ["update-mismatch"]
