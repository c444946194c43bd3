"""How long the supervisor waits for the processes that a script leaves running."""

import itertools
import os
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from dpaudit.processes import leftovers
from dpaudit.processes.folder import JOBS
from dpaudit.processes.leftovers import LONGEST_START, SLEEP_AFTER_TORCH, SLEEP_BEFORE_TORCH, Activity, Patience

TICK = 0.25


def seconds_waited(activity_at, imports_torch_at=float("inf")):
    """On a clock that moves only between looks. ``activity_at`` gives None once the process has ended."""
    now = 0.0
    patience = Patience(clock=lambda: now)
    for now in itertools.count(0.0, TICK):
        assert now < 1000
        activity = activity_at(now)
        if patience.is_over({7: activity} if activity else {}, [7] if now >= imports_torch_at else []):
            return now


def test_nothing_left_costs_one_more_look():
    assert seconds_waited(lambda now: None) == TICK


def test_a_sleeping_process_is_given_up():
    assert seconds_waited(lambda now: Activity(0.1)) == SLEEP_BEFORE_TORCH
    assert seconds_waited(lambda now: Activity(0.1), imports_torch_at=0) == SLEEP_AFTER_TORCH


@given(st.integers(1, 59), st.integers(1, 500), st.booleans())
def test_a_worker_is_waited_for_however_slowly_it_starts_and_prepares(start, preparation, gets_cpu):
    def worker(now):
        return Activity(now * 0.01 if gets_cpu else 0, is_runnable=not gets_cpu) if now < start + preparation else None

    assert seconds_waited(worker, imports_torch_at=start) == start + preparation + TICK


def test_a_server_that_wakes_now_and_then_is_given_up_soon():
    assert seconds_waited(lambda now: Activity(0.01 * (now // 1))) <= 2 * SLEEP_BEFORE_TORCH


def test_a_busy_program_without_torch_is_given_up_in_the_end():
    assert seconds_waited(lambda now: Activity(now, True)) == LONGEST_START + SLEEP_BEFORE_TORCH


def test_a_process_is_found_by_its_environment_before_it_has_run_any_python(tmp_path):
    command = [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env={**os.environ, JOBS: str(tmp_path)}) as child:
        while child.pid not in leftovers.activities(tmp_path, ()):  # the kernel may still be loading it
            assert child.poll() is None
        assert not leftovers.activities(tmp_path / "another", ())
    assert not leftovers.activities(tmp_path, ())
