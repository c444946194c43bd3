"""The operation checks, reached through audit, wrap, watch and the command line. On a GPU if there is one."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import dpaudit
from tests.ops.helpers import text_of, verdicts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OUT_OF_RANGE = [("index-out-of-range", "error")]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(5, 3)

    def forward(self, ids):
        return self.words(ids)


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def ids(last=1):
    return torch.tensor([[0, 1], [2, 3], [4, 0], [3, last]], device=DEVICE)


def data_parallel():
    return nn.DataParallel(Tagger().to(DEVICE), device_ids=[0, 0] if DEVICE == "cuda" else None)


def assert_names_the_lookup(report):
    assert verdicts(report.findings) == OUT_OF_RANGE, str(report)
    finding = report.findings[0]
    assert (finding.module, finding.location.source) == ("words", "return self.words(ids)")
    assert "is 9, but the valid range is 0 to 4" in finding.message
    assert torch.ones(3, device=DEVICE).sum().item() == 3


def test_audit_explains_an_exception_on_one_device():
    assert_names_the_lookup(dpaudit.audit(Tagger().to(DEVICE), ids(9)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.gather(1, x[:, 0].long()), ("index-shape", "error")),
        (lambda x: x.long() // (x * 0).long(), ("invalid-value", "error")),
        (lambda x: (x / 0).int(), ("invalid-value", "error")),
        (lambda x: torch.nn.functional.one_hot(x.long(), 2), ("index-out-of-range", "error")),
        (lambda x: x.scatter(1, torch.zeros_like(x, dtype=torch.long), x), ("unspecified-order", "info")),
    ],
)
def test_audit_reports_each_rule(function, expected):
    report = dpaudit.audit(Applies(function), torch.arange(1.0, 9.0, device=DEVICE).view(4, 2))
    assert verdicts(report.findings) == [expected], str(report)


def test_wrap_checks_every_call():
    net = dpaudit.wrap(data_parallel(), check_ops=True)
    net(ids()).sum().backward()
    assert dpaudit.get_report(net).ok
    with pytest.warns(dpaudit.AuditWarning, match="index-out-of-range"), pytest.raises(IndexError):
        net(ids(9))
    assert_names_the_lookup(dpaudit.get_report(net))


@pytest.mark.parametrize("good_calls", [0, 1])
def test_wrap_never_replaces_the_exception(good_calls):
    net = dpaudit.wrap(data_parallel(), check_ops=True, on_finding="raise")
    for _ in range(good_calls):
        net(ids())
    with pytest.raises(IndexError, match="index-out-of-range"):
        net(ids(9))
    assert_names_the_lookup(dpaudit.get_report(net))


def test_watch_names_the_replica():
    with pytest.raises(IndexError), dpaudit.watch(gpus=2, check_ops=True, on_finding="record") as watcher:
        net = nn.DataParallel(Tagger()).cuda()
        net(ids())
        net(ids(9))
    assert_names_the_lookup(watcher.report)
    assert "in replica 1" in text_of(watcher.report.findings[0])


def test_watch_checks_code_outside_any_model():
    with pytest.raises(IndexError), dpaudit.watch(check_ops=True, on_finding="record") as watcher:
        nn.functional.cross_entropy(torch.ones(2, 3, device=DEVICE), torch.tensor([1, 3], device=DEVICE))
    assert verdicts(watcher.report.findings) == OUT_OF_RANGE


SCRIPT = """
import torch
model = torch.nn.Embedding(5, 3)
if __name__ == "__main__":
    torch.nn.DataParallel(model).cuda()(torch.tensor([0, 1, 2, 9]))
"""


def test_run_with_check_ops(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = ["run", "--gpus", "2", "--check-ops", "--json", tmp_path / "report.json", tmp_path / "train.py"]
    run = subprocess.run([sys.executable, "-m", "dpaudit", *command], capture_output=True, text=True)
    assert run.returncode == 3, run.stderr
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (finding["rule"], finding["location"]["line"]) == ("index-out-of-range", 5)
