"""Code that treats the wrapper as the model, and exceptions out of a parallel call."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import data_parallel

import dpaudit
from dpaudit.virtual.gpus import VirtualGpus


class Scaled(nn.Linear):
    shift, best = np.float32(0), 0

    def __init__(self):
        super().__init__(3, 2)
        self.scale = 1.0

    def forward(self, x):
        return super().forward(x) * self.scale * getattr(self, "warmth", 1) + sum(float(self.shift) for _ in range(2))

    @property
    def device(self):
        return self.weight.device


class Transparent(nn.DataParallel):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)


def reads(net, x):
    print(net.out_features)  # culprit


def reads_by_name(net, x):
    print(getattr(net, "out_features".lower()))  # culprit


def sets(net, x):
    net.scale = 2.0  # culprit
    net(x)


def sets_what_the_model_lacks(net, x):
    net.warmth = 0.5  # culprit
    net(x)


def sets_a_default_of_the_class(net, x):
    net.shift = np.float32(1)  # culprit
    net(x)


def sets_a_weight(net, x):
    net.bias = nn.Parameter(torch.zeros(2).cuda())  # culprit


def keeps_its_books_there(net, x):
    net.module.epoch = 0
    for net.epoch in range(3):
        net(x)
    net.predict, net.best, net.device = net.module.forward, 0.9, "cuda"
    net.scale = net.module.scale = 2.0
    net.module.scale = 0.5
    net(x)
    assert (net.epoch, net.module.epoch) == (2, 0) and not hasattr(net.module, "predict")


def loads_nothing(net, x):
    Scaled().load_state_dict(net.state_dict(), strict=False)  # culprit


def loads_nothing_and_later_its_own(net, x):
    net.load_state_dict(Scaled().state_dict(), strict=False)  # culprit
    net(x)
    net.load_state_dict(net.state_dict())


def loads_without_the_prefix(net, x):
    net.load_state_dict(Scaled().state_dict())  # culprit


def starts_on_another_gpu(net, x):
    nn.DataParallel(net.module, device_ids=[1, 2])(x)  # culprit


def forgets_the_wrapper(net, x):
    nn.DataParallel(model := Scaled().cuda())
    model(x)  # culprit


def probes(net, x):
    assert not hasattr(net, "scale") and getattr(net, "scale", None) is None


def falls_back(net, x):
    try:
        print(net.scale)
    except AttributeError:
        print(net.module.scale)


def passes_attributes_on(net, x):
    assert Transparent(net.module).out_features == 2


def sets_both_or_its_own(net, x):
    net.scale = net.module.scale = 2.0
    net.reset_parameters = net.module.reset_parameters
    net.best_epoch, net.out_features = 3, 2
    net(x)


def loads_at_the_second_try(net, x):
    model = Scaled()
    try:
        model.load_state_dict(net.state_dict())
    except RuntimeError:
        model.load_state_dict(net.module.state_dict())


def wraps_only_to_load(net, x):
    nn.DataParallel(model := Scaled().cuda()).load_state_dict(net.state_dict())
    model(x)


def loads_a_part(net, x):
    net.module.load_state_dict({"bias": torch.zeros(2), "module.other": x}, strict=False)


def calls_the_module_first_and_leaves_one_unused(net, x):
    other, _ = nn.DataParallel(Scaled().cuda()), nn.DataParallel(Scaled().cuda())
    other.module(x)
    other(x)


def watched(script):
    with suppress(AttributeError, RuntimeError), dpaudit.watch(gpus=3, on_finding="record") as watcher:
        net, x = nn.DataParallel(Scaled().cuda()), torch.randn(6, 3).cuda()
        net(x)
        script(net, x)
    return watcher.report


@pytest.mark.parametrize(
    "script",
    [
        reads,
        reads_by_name,
        sets,
        sets_what_the_model_lacks,
        sets_a_default_of_the_class,
        sets_a_weight,
        loads_nothing,
        loads_nothing_and_later_its_own,
        loads_without_the_prefix,
        starts_on_another_gpu,
        forgets_the_wrapper,
    ],
)
def test_misuse_is_named_with_its_line(script):
    report = watched(script)
    (found,) = report.findings
    assert (report.verdict, found.rule) == ("failed", "wrapper-misuse") and "culprit" in found.location.source


@pytest.mark.parametrize(
    "script",
    [
        probes,
        falls_back,
        passes_attributes_on,
        sets_both_or_its_own,
        keeps_its_books_there,
        loads_at_the_second_try,
        loads_a_part,
        wraps_only_to_load,
        calls_the_module_first_and_leaves_one_unused,
    ],
)
def test_harmless_uses_stay_quiet(script):
    report = watched(script)
    assert not report.findings and not report.not_checked, report


@pytest.mark.parametrize("misuse", [reads, loads_without_the_prefix])
def test_an_error_that_the_script_handles_is_info(misuse):
    def script(net, x):
        with suppress(AttributeError, RuntimeError):
            misuse(net, x)

    report = watched(script)
    assert report.ok and [found.rule for found in report.findings] == ["wrapper-misuse"]


def test_a_functional_form_that_was_imported_before_the_watch_does_not_pass():
    assert watched(lambda net, x: data_parallel(net.module, x)).verdict == "inconclusive"
    assert watched(lambda net, x: nn.parallel.data_parallel(net.module, x)).ok


def test_wrap_reports_only_its_own_model():
    with VirtualGpus(2):
        net, other = (dpaudit.wrap(nn.DataParallel(model.cuda())) for model in (Scaled(), nn.Linear(3, 2)))
        with pytest.raises(AttributeError) as raised:
            reads(net, None)
        with pytest.warns(dpaudit.AuditWarning, match='"module." prefix'):
            loads_nothing(net, None)
    assert "wrapper-misuse" in raised.value.__notes__[0]
    assert [len(dpaudit.get_report(model).findings) for model in (net, other)] == [2, 0]
    dpaudit.unwrap(net), dpaudit.unwrap(other)


class Fussy(nn.Linear):
    def forward(self, x):
        if x.isnan().any():
            raise ValueError("not a number")
        return super().forward(x) + 0 * torch.stack([row for row in x if row[0] > 0]).sum()


def batch(*signs):
    return torch.tensor(signs)[:, None] * (torch.rand(len(signs), 3) + 1)


def test_each_new_error_of_a_known_kind_of_call_is_looked_into():
    with dpaudit.watch(gpus=2, on_finding="record") as watcher:
        net = nn.DataParallel(Fussy(3, 2).cuda())
        net(batch(1, 1, 1, 1))
        with pytest.raises(ValueError, match="not a number"):
            net(batch(1, 1, 1, torch.nan))
        assert watcher.report.ok and "on one device too" in watcher.report.not_checked[0].reason
        with pytest.raises(RuntimeError) as raised:
            net(batch(1, 1, -1, -1))
    assert watcher.report.verdict == "failed" and "torch.stack" in raised.value.__notes__[0]


def test_a_model_whose_every_call_raised_does_not_pass():
    with dpaudit.watch(gpus=2, on_finding="record") as watcher:
        net = nn.DataParallel(nn.Linear(3, 2).cuda())
        with pytest.raises(RuntimeError):
            net(torch.randn(4, 5))
        assert watcher.report.verdict == "inconclusive" and not watcher.report.findings
        net(torch.randn(4, 3))
    assert watcher.report.ok


@pytest.mark.parametrize("deep, verdict", [(True, "failed"), (False, "inconclusive")])
def test_an_error_that_the_audit_cannot_repeat_does_not_pass(deep, verdict):
    class Flaky(nn.DataParallel):
        def parallel_apply(self, *args):
            if self is net:
                raise OSError("the lock is taken")
            return super().parallel_apply(*args)

    with VirtualGpus(2):
        net = dpaudit.wrap(Flaky(nn.Linear(3, 2).cuda()), on_finding="record", deep=deep)
        with pytest.raises(OSError, match="lock"):
            net(torch.randn(4, 3))
    report = dpaudit.get_report(net)
    assert report.verdict == verdict and "the lock is taken" in str(report)
    assert all(record.shape is None and not record.chunks for record in report.outputs)
    dpaudit.unwrap(net)
