"""A branch that opens later is compared too, at a bounded cost."""

import gc
import weakref
from argparse import Namespace
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

import dpaudit
from dpaudit.dp.live import monitor, rechecks
from tests.dp.models import loud


class Switched(nn.Linear):
    stage = "warm-up"

    def __init__(self, mixes):
        super().__init__(3, 2)
        self.mixes, self.weight_of_mixing, self.options = mixes, 0.0, Namespace(centre=False)

    def forward(self, x, *settings, **named):
        return super().forward(x - x.mean(0) if self.mixes(self, *settings, **named) else x)


@pytest.fixture
def wrap():
    models = []
    yield lambda model: models.append(model) or dpaudit.wrap(model, replicas=2, on_finding="record")
    for model in models:
        dpaudit.unwrap(model)


@pytest.fixture
def comparisons():
    with mock.patch.object(monitor, "audit_call", wraps=monitor.audit_call) as spy:
        yield spy


X = torch.arange(18.0).view(6, 3)


def test_a_string_beside_a_counter(wrap):
    model = wrap(Switched(lambda self, step, task: task["name"] == "contrast"))
    for step in range(40):
        model(X, step, task={"name": "contrast" if step == 37 else "plain"})
    assert loud(dpaudit.get_report(model)) == ["cross-sample-op"]


STAGES, FLAGS = ("warm-up",), Namespace(centre=False)


@pytest.mark.parametrize("holder, key, value", [(globals(), "STAGES", ("main",)), (vars(FLAGS), "centre", True)])
def test_a_global(wrap, monkeypatch, holder, key, value):
    class Global(nn.Linear):
        def forward(self, x):
            return super().forward(x - x.mean(0) if FLAGS.centre or "main" in STAGES else x)

    model = wrap(Global(3, 2))
    model(X)
    monkeypatch.setitem(holder, key, value)
    model(X)
    assert loud(dpaudit.get_report(model)) == ["cross-sample-op"]


def test_an_epoch(wrap):
    model = wrap(Switched(lambda self, epoch: epoch == 11))
    for epoch in range(12):
        assert dpaudit.get_report(model).verdict == ("passed" if epoch else "inconclusive")
        model(X, epoch), model(X, epoch)
    assert loud(dpaudit.get_report(model)) == ["cross-sample-op"]


@pytest.mark.parametrize(
    "switch",
    [
        lambda model: setattr(model, "weight_of_mixing", 0.5),
        lambda model: setattr(model, "stage", "main"),
        lambda model: setattr(model.options, "centre", True),
        lambda model: setattr(model, "added_later", True),
        lambda model: model.register_forward_pre_hook(lambda module, args: args[0] - args[0].mean(0)),
        lambda model: model.bias.requires_grad_(False),
    ],
)
def test_an_attribute(wrap, switch):
    def mixes(self):
        is_set = self.weight_of_mixing or self.stage == "main" or self.options.centre
        return is_set or hasattr(self, "added_later") or not self.bias.requires_grad

    inner = Switched(mixes)
    model = wrap(nn.Sequential(inner))
    model(X)
    switch(inner)
    model(X)
    assert loud(dpaudit.get_report(model)) == ["cross-sample-op"]


@pytest.mark.parametrize("switch", [nn.Module.train, lambda model: model.__setitem__(1, nn.BatchNorm1d(2))])
def test_a_submodule(wrap, switch):
    model = wrap(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2).eval()))
    model(X)
    switch(model)
    gc.collect()
    model(X)
    assert loud(dpaudit.get_report(model)) == ["per-replica-norm"]


def test_what_cannot_be_seen_is_found_by_a_recheck(wrap):
    late = []
    model = wrap(Switched(lambda self: late))
    for _ in range(rechecks.FIRST_RECHECK):
        model(X)
        late.append(True)
    assert loud(dpaudit.get_report(model)) == ["cross-sample-op"]


def test_values_that_change_on_every_call_cost_few_comparisons(wrap, comparisons):
    model = wrap(Switched(lambda self, rate, flag: False))
    for step in range(1000):
        model(X, step / 1000, "ab"[step % 2])
    report = dpaudit.get_report(model)
    assert comparisons.call_count <= 16 and report.ok and report.calls[0].count == 1000
    assert [skip.what for skip in report.not_checked] == ["every value of args[1] in Switched"]


def test_a_model_that_refers_to_itself_is_not_kept_alive():
    model = Switched(lambda self: False)
    model.hooks = {"own": model.forward, "on": True}
    dpaudit.wrap(model)(X)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_model_that_could_not_be_put_back_is_not_run_again(wrap, comparisons):
    audit_call = comparisons._mock_wraps
    comparisons.side_effect = lambda *args: replace(audit_call(*args), unrestored=("self.stream",))
    model = wrap(nn.Linear(3, 2))
    model(X), model(X[:5]), model.eval()(X)
    assert comparisons.call_count == 1 and "self.stream" in dpaudit.get_report(model).not_checked[0].reason
