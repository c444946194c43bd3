"""Which expressions of a script ``--quick`` waits for."""

import pytest

from dpaudit.processes.quick import expressions, loop_source
from dpaudit.report.records import Location


@pytest.mark.parametrize(
    ("source", "decides"),
    [("if count() % 4 == 0: save()", True), ("assert count() % 4 == 0", False), ("slot = count() % 4", False)],
)
def test_only_a_remainder_that_chooses_a_branch_is_waited_for(tmp_path, source, decides):
    (script := tmp_path / "train.py").write_text(source)
    assert [test.decides for test in expressions.tests_in(str(script))[1]] == [decides]


@pytest.mark.parametrize(
    ("source", "has_more"),
    [
        ("for e in epochs:/  for b in batches:/    step()/    ran()", False),
        ("for e in epochs:/  for b in batches:/    step()/  validate()", True),
        ("for e in epochs:/  for b in batches:/    step()/  ran()", False),
        ("for e in epochs:/  for b in batches:/    step()/  ran()/save()", True),
        ("while True:/  for b in batches:/    step()/  validate()", True),
        ("while True:/  step()/save()", False),
        ("while True:/  step()/  if ran(): break/save()", True),
        ("while True:/  if amp:/    step()/  else:/    other()", False),
        ("def train():/  for b in batches:/    step()/def other():/  pass", False),
        ("step()", False),
        ("step()/save()", True),
    ],
)
def test_a_script_is_not_ended_before_what_follows_one_of_its_loops_has_run(tmp_path, source, has_more):
    lines = source.split("/")
    (script := tmp_path / "train.py").write_text("\n".join(lines))
    ran = {(str(script), number) for number, line in enumerate(lines, 1) if "ran()" in line}
    place = Location(str(script), next(number for number, line in enumerate(lines, 1) if "step()" in line), "", "")
    assert loop_source.has_more_to_run([place], ran) == has_more
