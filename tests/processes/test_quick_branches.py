"""Conditions on floats, moving limits and expressions that --quick cannot read: each is reached, listed, or no news."""

import functools
import itertools
import math
import random
import sys
import threading
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.processes.test_quick import quickly

LOOP = """\
def is_time(step):
    return step % 50_000 == 0

def loop(training):
    step = nimg = tick = tick_start = evaluations = 0
    for epoch in range(30):
        for index, _ in enumerate(DataLoader(range(600))):
            training.step(step := step + 1)
            nimg, progress, loss = nimg + 32, step / 18_000, draws.random()
            {}
                training.log.add(("due", step))
    training.log.add(("end", step))
"""
NUMBERS = itertools.count()


def run(folder, lines):
    """Return the steps in which the last of these lines held, and the conditions that the report lists."""
    source = LOOP.format(lines.replace("\n", "\n" + " " * 12))
    (script := folder / f"train{next(NUMBERS)}.py").write_text(source)
    args = types.SimpleNamespace(debug=False, every=0, last=None, mode="train")
    variables = {"DataLoader": DataLoader, "math": math, "draws": random.Random(0), "args": args}
    exec(compile(source, script, "exec"), variables)
    training, report = quickly(variables["loop"])
    assert training.events("end") == [(18_000,)] and len(training.events("step")) < 30 and report.verdict == "passed"
    return [step for (step,) in training.events("due")], [skip for skip in report.not_checked if "cond" in skip.what]


@pytest.mark.parametrize(
    ("lines", "first"),
    [
        ("if 0.5 < progress < 0.6:", 9001),
        ("if progress >= 0.25 and progress < 0.26:", 4500),
        ("if 0.2 < 1 - progress < 0.30001:", 12_600),
        ("if 0.5 < epoch / 30 < 0.6:", 9601),
        ("if 7.5 <= epoch + index / 600 < 7.6:", 4501),
        ("if 0.5 < index / 600 < 0.6:", 302),
        ("if tick == 0 or nimg >= tick_start + 4 * 1000:\n    tick, tick_start = tick + 1, nimg\n"
         "if tick == 2 and tick_start == nimg:", 126),
    ],
)  # fmt: skip
def test_a_window_on_a_float_and_a_limit_that_has_moved_are_reached(tmp_path, lines, first):
    due, listed = run(tmp_path, lines)
    assert due[:1] == [first] and not listed


@settings(max_examples=4)
@given(st.integers(10, 17_000), st.integers(2, 500))
def test_any_window_is_entered_in_its_first_step(tmp_path_factory, start, width):
    due, _ = run(tmp_path_factory.getbasetemp(), f"if {start / 18_000} < progress < {(start + width) / 18_000}:")
    assert due[:1] == [start + 1]


@pytest.mark.parametrize(
    "lines",
    [
        "if step & 4095 == 0:",
        "if str(step).endswith('777'):",
        "if step in set(range(77, 18_000, 100)):",
        "if divmod(epoch, 20)[1] == 10:",
        "if abs(progress - 0.5) < 0.01:",
        "is_due = step & 4095 == 0\nif is_due:",
        "if step & 4095:\n    continue\nif True:",
        "share = math.cos(progress)\nif 0.7 < share < 0.71:",
        "if step % 3000:\n    continue\nevaluations += 1\nif evaluations % 5 == 0:",
        "if ([False] * 777 + [True] + [False] * 18_000)[step]:",
    ],
)
def test_a_branch_that_no_jump_could_aim_at_is_listed(tmp_path, lines):
    due, listed = run(tmp_path, lines)
    assert not due and len(listed) == 1


@pytest.mark.parametrize(
    "tests",
    [
        ["args.debug", "args.debug and step & 4095 == 0", "args.every > 0 and step & args.every", "args.mode == 'x'"],
        ["args.last is not None and step >= args.last", "step == args.last", "args.every and step % args.every == 0"],
        ["bool(args.last) and is_time(step + args.last)"],
        ["not math.isfinite(loss)", "loss > 100", "0.5 < loss < 0.50001", "math.isnan(loss * 2)"],
        ["step % 50_000 == 0", "is_time(step)", "progress > 2", "epoch == 40", "step == 0", "epoch in (50, 60)"],
    ],
)
def test_ordinary_branches_that_never_run_are_no_news(tmp_path, tests):
    assert run(tmp_path, "\n    pass\n".join(f"if {test}:" for test in tests)) == ([], [])


def test_a_comprehension_keeps_its_variable_beside_an_outer_one_of_that_name():
    item = 7

    def loop(training):
        for _ in range(20):
            training.step()
            doubled = [
                2 * item
                for item in range(3)
                if item < 5
            ]  # fmt: skip
            training.log.add(("end", *doubled, item))

    assert quickly(loop)[0].events("end") == [(0, 2, 4, 7)]


def test_a_function_may_edit_its_locals():
    def options(rate, decay):
        chosen = locals()
        del chosen["decay"]
        return tuple(chosen)

    def loop(training):
        for _ in range(20):
            training.step()
            training.log.add(("end", *options(1, 2)))

    assert quickly(loop)[0].events("end") == [("rate",)]


def test_a_class_may_name_another_as_its_own():
    def loop(training):
        for _ in range(20):
            training.step()

            class Proxy:
                __class__ = int

                def __init__(self):
                    super().__init__()

            training.log.add(("end", isinstance(Proxy(), int)))

    assert quickly(loop)[0].events("end") == [(True,)]


@pytest.mark.parametrize("has_compiled", [False, True])
def test_what_a_thread_assigns_to_a_shared_variable_is_not_undone(has_compiled, monkeypatch):
    monkeypatch.setattr("dpaudit.core.torch_private.dynamo.has_compiled_graphs", lambda: has_compiled)

    def loop(training):
        count = 0

        def add():
            nonlocal count
            for _ in range(500_000):
                count += 1

        def read():
            return count

        training.step()
        (thread := threading.Thread(target=add)).start()
        while thread.is_alive():
            if read() < 0:
                break
        training.log.add(("end", count))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        assert quickly(loop)[0].events("end") == [(500_000,)]
    finally:
        sys.setswitchinterval(interval)


def test_reading_a_test_runs_no_property_that_changes_something_and_takes_any_integer():
    class Timer:
        @property
        def is_up(self):
            self.was_asked = True
            return False

        @functools.cached_property
        def total(self):
            return 0

    def loop(training):
        timer, bits = Timer(), 1
        for step in range(20):
            training.step()
            bits <<= 2000
            if math.isnan(step) and timer.is_up and timer.total > step:
                training.log.add(("due",))
            if bits & 1:
                training.log.add(("due",))
        training.log.add(("end", *vars(timer)))

    assert quickly(loop)[0].events("end") == [()]
