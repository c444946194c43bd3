"""Whether a number may hold other ranks' results, from the records that the ranks leave of their evaluation."""

import random

import pytest

from dpaudit.compare.checks.ties import RankNumbers
from dpaudit.compare.events.reported_numbers import TAKEN, NumberFacts, ReportedNumber, TakenValues
from dpaudit.compare.events.tape import Event, Window


def evaluation(seed, is_pooled, reports_loss):
    """Return a rank's record of a mean over batches of any sizes beside a pooled loss, and that mean."""
    generator = random.Random(seed)
    sizes = [generator.randint(1, 64) for _ in range(generator.randint(1, 9))]
    scores, losses = ([low + generator.random() for _ in sizes] for low in (0, 2))
    score, loss = (ReportedNumber("", sum(map(float.__mul__, each, sizes)) / sum(sizes)) for each in (scores, losses))
    windows = [Window(0, rank) for rank in range(generator.randint(2, 4))]
    for events in (window.events for window in windows):
        for batch, size in enumerate(sizes):
            events["evaluation"].append(Event((size, []), 0, None, False))
            for line, values, pooled in ((1, losses, True), (2, scores, is_pooled)):
                taken = TakenValues((("train.py", line),), [values[batch]], pooled, batch + 1)
                events[TAKEN].append(Event(taken, 0, None, False))
        for number in [score, loss] if reports_loss else [score]:
            events["number", None].append(Event(NumberFacts(number, True, True, False), 0, None, False))
    return RankNumbers(windows[0], windows, sum(sizes) * len(windows)), score


@pytest.mark.parametrize("seed", range(20))
def test_a_mean_is_unpooled_only_if_every_pooled_value_goes_into_another_number(seed):
    taken, score = evaluation(seed, is_pooled=False, reports_loss=True)
    assert taken.may_be_local(score) and not taken.may_be_pooled(score)
    taken, score = evaluation(seed, is_pooled=False, reports_loss=False)
    assert taken.may_be_pooled(score)
    taken, score = evaluation(seed, is_pooled=True, reports_loss=True)
    assert taken.may_be_pooled(score) and not taken.may_be_local(score)
