"""A clock for the thread that judges a running job, so that a test need not sleep until its ranks count as idle."""

import time
from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist

from dpaudit.core.torch_private.c10d import base_store
from dpaudit.distributed import job, publisher

_JUDGED = "test/judged"
_skipped = 0.0


def _monotonic():
    return time.monotonic() + _skipped


def _all_idle(ranks):
    return sum(rank.idle for rank in ranks.values()) == dist.get_world_size()


def idle_until_judged(condition=_all_idle):
    """Stay here, with the clock running fast, until rank 0 has judged evidence that meets the condition.

    Call it once, in a rank's own process: the clock stays ahead.
    """
    global _skipped
    publisher.time = SimpleNamespace(**vars(time) | {"monotonic": _monotonic})
    store, judge, judged = base_store(), publisher.judge, []

    def judge_and_tell(ranks, **options):
        results = judge(ranks, **options)
        if condition(ranks):
            judged.append(ranks)
        return results

    deadline = time.monotonic() + 60
    with mock.patch.multiple(publisher, judge=judge_and_tell, PULSE=0.02):
        # Evidence is judged once, and on a busy machine the thread may have judged the awaited evidence before now.
        if running := job._audit.publisher:
            running._judged = {}
        while not (judged or store.check([_JUDGED])):
            assert time.monotonic() < deadline
            _skipped += publisher.IDLE
            time.sleep(0.01)
    store.set(_JUDGED, "")
