"""Which expressions of a script ``--quick`` waits for."""

import pytest

from dpaudit.processes.quick import expressions


@pytest.mark.parametrize(
    ("source", "decides"),
    [("if count() % 4 == 0: save()", True), ("assert count() % 4 == 0", False), ("slot = count() % 4", False)],
)
def test_only_a_remainder_that_chooses_a_branch_is_waited_for(tmp_path, source, decides):
    (script := tmp_path / "train.py").write_text(source)
    assert [test.decides for test in expressions.tests_in(str(script))[1]] == [decides]
