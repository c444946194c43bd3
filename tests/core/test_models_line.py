"""A finding at a library's line also gives the line of the model's forward that led there."""

import runpy

import pytest
import torch

import dpaudit

LIBRARY = """
from torch import nn

def centre(x):
    return x - x.mean(0)

def flatten(x):
    return x.view(8, -1)

def cast(x):
    return x.log().long()

class Net(nn.Module):
    def __init__(self, helper):
        super().__init__()
        self.helper = helper

    def forward(self, x):
        return self.helper(x)
"""


@pytest.mark.parametrize("helper", ["centre", "flatten", "cast"])
def test_the_models_line_is_shown(helper, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "nets.py").write_text(LIBRARY)
    library = runpy.run_path(str(folder / "nets.py"))
    report = dpaudit.audit(library["Net"](library[helper]), torch.randn(8, 3), replicas=2)
    finding = dpaudit.Report.from_json(report.to_json()).findings[0]
    assert finding.location.function == helper
    assert "reached from nets.py:19 in " in str(finding) and "forward: return self.helper(x)" in str(finding)
    assert "reached from nets.py:19" in report.to_html()
