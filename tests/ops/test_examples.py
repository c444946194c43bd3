import runpy
from pathlib import Path

import pytest
import torch

from tests.ops.helpers import text_of, verdicts

EXAMPLES = Path(__file__).parents[2] / "examples" / "cpu_vs_gpu"
MISMATCH = [("device-mismatch", "error")] if torch.cuda.is_available() else []


@pytest.mark.parametrize(
    ("name", "expected", "line", "words"),
    [
        ("embedding_range", [("index-out-of-range", "error")], "self.segments(segment_ids)", "valid range is 0 to 0"),
        ("one_hot_scatter", [("index-shape", "error")], "scatter_(1, labels, 1.0)", "(32, 5, 112, 112)"),
        ("topk_scatter", MISMATCH, "kept = scatter(", "index: shape (16, 4)"),
        ("strided_argmax", [*MISMATCH, ("large-tensor", "info")], "faulty_argmax(scores)", "strides (4800000,)"),
    ],
)
def test_example(name, expected, line, words):
    reports = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert verdicts(reports["broken"].findings) == expected
    for finding in reports["broken"].findings:
        assert line in finding.location.source and words in text_of(finding)
    assert not reports["fixed"].findings and not reports.get("legal", reports["fixed"]).findings
