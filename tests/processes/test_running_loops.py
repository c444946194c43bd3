"""Reading the iterators of running loops from CPython's memory. A fault here ends the process."""

import argparse
import dis
import inspect
import itertools
import sys
import sysconfig
import threading
import types
from asyncio import base_events

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpaudit.processes.plan import Jumps
from dpaudit.processes.quick import running_loops
from tests.processes.test_quick import quickly


def test_the_iterators_of_running_loops_are_found_and_no_finished_one():
    def found():
        return [type(iterator).__name__ for iterator in running_loops.iterators(sys._getframe(1))]

    def generator(shared):
        for _ in range(2):
            with torch.no_grad():
                try:
                    for _ in enumerate([lambda: shared]):
                        yield found()
                        break
                finally:
                    yield found()
        yield found()

    running = generator(1)
    assert next(running) == ["range_iterator", "enumerate"]
    assert len(running_loops.iterators_in(running)) == 2 and not running_loops.iterators(running.gi_frame)
    assert list(running) == [["range_iterator"], ["range_iterator", "enumerate"], ["range_iterator"], []]


@pytest.mark.parametrize("leaves_by", ["break", "return", "raise", "end"])
def test_a_loop_that_is_being_left_is_not_read_from_a_finalizer(leaves_by):
    found = []

    def cleaning_up():
        try:
            yield from range(2)
        finally:
            found.append(running_loops.iterators(sys._getframe(1)))

    class Closing:
        def __del__(self):
            found.append(running_loops.iterators(sys._getframe(1)))

    def loop():
        for _ in zip(range(1), cleaning_up(), itertools.repeat(Closing()), strict=False):
            del _
            if leaves_by == "break":
                break
            if leaves_by == "return":
                return found
            if leaves_by == "raise":
                raise KeyError
        return found

    try:
        loop()
    except KeyError:
        assert leaves_by == "raise"
    assert found == [[], []]


def test_another_threads_loops_are_not_read():
    stacks, is_in_loop, may_end = [], threading.Event(), threading.Event()

    def loop():
        for _ in range(2):
            stacks.append(sys._getframe())
            is_in_loop.set()
            may_end.wait()

    (thread := threading.Thread(target=loop)).start()
    is_in_loop.wait()
    found = running_loops.iterators(stacks[0])
    may_end.set()
    thread.join()
    assert found == []


@pytest.mark.parametrize("module", [argparse, base_events, inspect])
def test_the_stack_adds_up_in_real_code(module):
    codes, with_loops = [compile(inspect.getsource(module), "", "exec")], 0
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        if any(instruction.opname == "FOR_ITER" for instruction in dis.get_instructions(code)):
            assert running_loops._slots_of_loops(code), code
            with_loops += 1
    assert with_loops > 5


@given(st.integers(0, 4), st.integers(0, 4), st.integers(0, 9))
def test_an_advanced_iterator_goes_on_like_one_that_was_read(start, taken, skipped):
    makers = [
        lambda: iter(range(start, 90, 3)),
        lambda: iter(list(range(20))),
        lambda: iter(tuple(range(20))),
        lambda: enumerate(itertools.repeat(0), start),
        lambda: itertools.count(start),
        lambda: itertools.islice(itertools.repeat(0), 20),
    ]
    for make in makers:
        moved = make()
        list(itertools.islice(moved, taken))
        running_loops.progress(moved).advance(skipped)
        assert list(itertools.islice(moved, 30)) == list(
            itertools.islice(make(), taken + skipped, taken + skipped + 30)
        )


@pytest.mark.parametrize("difference", ["newer", "free-threaded", "layout"])
def test_on_an_unknown_python_nothing_is_read_and_the_report_says_what_was_not_reached(monkeypatch, difference):
    if difference == "newer":
        monkeypatch.setattr(running_loops, "NEWEST_PYTHON", (3, 9))
    elif difference == "free-threaded":
        monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    else:
        monkeypatch.setattr(running_loops, "_STOP", 3)
    monkeypatch.setattr(running_loops, "is_supported", running_loops.is_supported.__wrapped__)
    monkeypatch.setattr(running_loops, "_addresses", None)

    def loop(training):
        for step in range(10**6):
            if step > 5000:
                training.log.add(("due", step))
            training.step()

    training, report = quickly(loop, jumps=Jumps(seconds=0.5))
    assert not training.events("due")
    listed = [skip.what for skip in report.not_checked]
    assert "jumps in `for` loops" in listed
    assert f"the condition at test_running_loops.py:{loop.__code__.co_firstlineno + 2}" in listed
