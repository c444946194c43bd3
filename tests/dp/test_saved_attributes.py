"""A value that forward leaves on a module fails a live run only if the script may read it."""

import pytest
import torch
from torch import nn

import dpaudit


class Attending(nn.Linear):
    def __init__(self, declares=True):
        super().__init__(3, 3)
        if declares:
            self.attention = None

    def forward(self, x):
        self.attention = weights = super().forward(x).softmax(-1)
        return weights * x


def severities(watcher):
    return [(found.rule, found.severity) for found in watcher.report.findings]


@pytest.mark.parametrize("declares", [True, False])
def test_it_is_info_until_it_is_read(declares):
    model, x = nn.Sequential(Attending(declares), Attending(declares)), torch.randn(4, 3)
    with dpaudit.watch(gpus=2) as watcher:
        net = nn.DataParallel(model.cuda())
        net(x)
        assert severities(watcher) == [("lost-state", "error")]
        net(x)
        net.eval()(x)
        assert severities(watcher) == [("lost-state", "info")]
        with pytest.warns(dpaudit.AuditWarning, match="it is read at") as caught:
            assert [getattr(layer, "attention", None) for layer in model] == [None, None]
        net(x)
    assert severities(watcher) == [("lost-state", "error")] and len(caught) == 1
    assert "attention" not in vars(Attending) and hasattr(model[0], "attention") == declares


def test_reading_it_after_a_call_on_one_device_is_right():
    model, x = Attending(), torch.randn(4, 3)
    with dpaudit.watch(gpus=2) as watcher:
        net = nn.DataParallel(model.cuda())
        net(x), net(x), model(x.cuda())
        assert model.attention.shape == (4, 3)
    assert watcher.report.ok


def test_a_model_that_runs_on_one_device_trains_and_compiles_as_before():
    model, x = dpaudit.wrap(Attending(), on_finding="record"), torch.randn(4, 3)
    model(x)
    assert torch.equal(torch.compile(model, backend="eager")(x), model(x)) and dpaudit.get_report(model).ok
    assert model.attention.shape == (4, 3) and dpaudit.get_report(model).verdict == "failed"
    assert "attention" not in vars(type(dpaudit.unwrap(model)))


def test_a_second_call_softens_no_other_finding():
    class Shifted(nn.Module):
        def forward(self, x, shift):
            return x + shift

    with dpaudit.watch(gpus=2, on_finding="record") as watcher:
        net = nn.DataParallel(Shifted())
        for _ in range(2):
            net(torch.randn(4, 3), torch.randn(1, 3))
    assert severities(watcher) == [("dropped-samples", "error")] and "(tried:" in watcher.report.findings[0].help
