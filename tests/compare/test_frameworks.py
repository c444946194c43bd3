"""Scripts of the three frameworks, with dropout."""

import pytest

from tests.compare.conftest import assert_equal, on_ranks, only


@pytest.mark.parametrize(
    "framework, rule, advice",
    [
        ("lightning", "metric-mismatch", "sync_dist=True"),
        ("accelerate", "update-mismatch", "num_processes"),
        ("trainer", "gradient-mismatch", "0.500"),
    ],
)
def test_correct_and_faulty(framework, rule, advice):
    pytest.importorskip(framework.replace("trainer", "transformers"))
    report = on_ranks(f"with_{framework}.py", gpus=2)
    assert_equal(report)
    assert "reported figure" in report.compared
    found = only(on_ranks(f"with_{framework}.py", "bug", gpus=2), rule, advice)
    assert framework != "lightning" or found.location.source.startswith("self.log("), found
