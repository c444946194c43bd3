"""One computation gets one verdict, however it is spelled and wherever it is installed."""

import importlib.util
import itertools
import sys
import tempfile
from pathlib import Path

import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import dpaudit

SOURCE = """
import functools, torch
from torch import FloatTensor as Floats, mean as average, nn
SEEN, STEP = {{}}, [0]
has_gpu = lambda: torch.cuda.is_available()

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def read(self):
        return {read}

    def forward(self, x):
        y = self.layer(x)
        {comment}
        {statement}
        return y
"""
# What each computation must get, and its spellings.
COMPUTATIONS = [
    (
        ["cross-sample-op"],
        "y = y - y.mean(0)|y = y - average(y, 0)|y = y - y.nanmean(0)|y = y - y.sum(0) / len(y)"
        "|y = y - torch.einsum('bf->f', y) / len(y)|y = y - torch.ops.aten.mean(y, [0])",
    ),
    (
        ["cross-sample-op"],
        "y = x - x.mean(0)|y = x - x.nanmean(0)|y = x.sub(torch.einsum('bf->f', x) / len(x))"
        "|y = x - x.new_ones(1, len(x)) @ x / len(x)|y = x - x.cumsum(0)[-1] / len(x)",
    ),
    (
        ["cross-sample-op"],
        "y = x + x.roll(1, 0)|y = x + torch.cat([x[-1:], x[:-1]])|y = x + x[torch.arange(len(x)).roll(1)]",
    ),
    (
        ["foreign-tensor"],
        "y = y + torch.FloatTensor([1, 2, 3, 4])|y = y + Floats([1, 2, 3, 4])|y = y + torch.tensor([1.0, 2, 3, 4])",
    ),
    (["shared-state"], "SEEN['y'] = y|SEEN.update(y=y)|SEEN.setdefault('y', []).append(y)"),
    (["shared-state"], "STEP[0] += 1; y = y * STEP[0]|STEP.append(0); y = y * len(STEP)"),
    (["fixed-batch-size"], "y = y.view(8, 4)|y = y.reshape(8, 4)|y = y.flatten().unflatten(0, (8, 4))"),
    (["invalid-value"], "y = (y / 0).long()|y = (y / 0).to(torch.int64)|y = (y / 0).type(torch.long)"),
    ([], "y = y + torch.from_dlpack(torch.to_dlpack(y.detach() * 2))|y = y + 2 * y.detach()"),
    ([], "self.kept = y; y = self.read()|setattr(self, 'kept', y); y = self.read()"),
    ([], "y = y + (torch.ones(4).cuda() if has_gpu() else torch.ones(4))|y = y + torch.ones(4, device=y.device)"),
    ([], "STEP[0] += 1|STEP.append(0)|pass"),
]
COMMENTS = ["", "# not torch.FloatTensor(y)", "# mean, squeeze, lstm, rank, shuffle"]
numbers = itertools.count()


@st.composite
def programs(draw):
    expected, spellings = draw(st.sampled_from(COMPUTATIONS))
    parts = dict(
        statement=draw(st.sampled_from(spellings.split("|"))),
        comment=draw(st.sampled_from(COMMENTS)),
        read=draw(st.sampled_from(["self.kept", "getattr(self, 'kept')"])),
    )
    return expected, SOURCE.format(**parts), draw(st.sampled_from(["project", "site-packages", "dist-packages"]))


@settings(max_examples=80, phases=[Phase.generate])
@given(programs())
def test_the_verdict_follows_the_computation(program):
    expected, source, folder = program
    with tempfile.TemporaryDirectory() as top:
        path = Path(top, folder, f"model_{next(numbers)}.py")
        path.parent.mkdir()
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        torch.manual_seed(0)
        report = dpaudit.audit(module.Model(), torch.randn(8, 4))
        del sys.modules[path.stem]
    assert [finding.rule for finding in report.findings if finding.severity != "info"] == expected, report
    assert report.verdict == ("failed" if expected else "passed")
