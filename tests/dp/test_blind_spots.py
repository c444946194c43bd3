"""Faults that hide behind a draw, a scale or another fault, and correct models that look like them."""

import importlib
import os
import random
import sys
from random import random as coin
from statistics import NormalDist

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as D
from torch import nn
from torch.nn.parallel._functions import Scatter
from torch.nn.parallel.parallel_apply import parallel_apply

import dpaudit
from tests.dp.models import Net, loud


def audited(forward, *args, replicas=3, **attributes):
    model = Net(forward, layer=nn.Linear(8, 8), **attributes)
    return dpaudit.audit(model, args or torch.randn(12, 8), replicas=replicas)


def lines(report):
    return [finding.location.source for finding in report.findings if finding.severity != "info"]


COINS = {
    "torch.rand": lambda p: torch.rand(1) < p,
    "torch.rand, from above": lambda p: torch.rand(()).item() > 1 - p,
    "bernoulli": lambda p: torch.bernoulli(torch.tensor(p)),
    "randint": lambda p: torch.randint(round(1 / p), ()) == 0,
    "random": lambda p: random.random() < p,
    "an alias of random": lambda p: coin() > 1 - p,
    "numpy": lambda p: np.random.uniform() < p,
    "a normal's tail": lambda p: torch.randn(()) > NormalDist().inv_cdf(1 - p),
}


@pytest.mark.parametrize("chance", [0.05, 0.5])
@pytest.mark.parametrize("name", COINS)
def test_a_branch_behind_a_draw(name, chance):
    def mixing(self, x):
        return self.layer(x - x.mean(0) if COINS[name](chance) else x)

    def per_sample(self, x):
        return self.layer(x - x.mean(1, keepdim=True) if COINS[name](chance) else x)

    state = random.getstate()
    assert loud(audited(mixing)) == ["cross-sample-op"] and audited(per_sample).ok
    assert random.getstate() == state


@pytest.mark.parametrize("choice", range(4))
@pytest.mark.parametrize("choose", [lambda own: random.randrange(4), lambda own: own.choice(range(4))])
def test_one_of_several_random_branches(choose, choice):
    def forward(self, x):
        branches = [x.relu, x.tanh, x.sin]
        branches.insert(choice, lambda: x - x.mean(0))
        return self.layer(branches[choose(self.own)]())

    assert loud(audited(forward, own=random.Random(1))) == ["cross-sample-op"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.layer(x.gather(1, torch.rand_like(x).argsort(1))),
        lambda self, x: self.layer(x) + (noise := torch.randn_like(x)) / noise.std(1, keepdim=True),
    ],
)
def test_ties_and_zero_variances_of_equal_draws_are_no_fault(forward):
    assert audited(forward).ok


def test_negatives_drawn_from_the_batch_are_one_fault():
    def forward(self, x):
        return (self.layer(x) * x[torch.randint(len(x), (len(x),), device=x.device)]).sum(1)

    assert loud(audited(forward)) == ["cross-sample-op"]


def test_what_a_late_import_draws_is_not_the_models(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import random\nport = random.random()\nown = random.Random()")
    monkeypatch.syspath_prepend(tmp_path)

    def forward(self, x):
        importlib.import_module("imported_late")
        return self.layer(x)[torch.full((len(x),), len(x) // 2)]

    report = audited(forward)
    assert loud(report) and not report.undecided
    assert sys.modules.pop("imported_late").own.getstate() != random.Random(0).getstate()


def test_mixing_behind_a_random_mask():
    def forward(self, x):
        return self.layer(torch.where(torch.rand_like(x[:, :1]) < 0.2, x.roll(1, 0) + x, x))

    assert loud(audited(forward)) == ["cross-sample-op"]


SAMPLERS = {
    "Beta": lambda y: D.Beta(y.exp(), 1.0),
    "Binomial": lambda y: D.Binomial(10, logits=y),
    "Cauchy": lambda y: D.Cauchy(y, 1.0),
    "Dirichlet": lambda y: D.Dirichlet(y.exp()),
    "Gamma": lambda y: D.Gamma(y.exp(), 1.0),
    "Geometric": lambda y: D.Geometric(logits=y),
    "Gumbel": lambda y: D.Gumbel(y, 1.0),
    "Laplace": lambda y: D.Laplace(y, 1.0),
    "Multinomial": lambda y: D.Multinomial(5, logits=y),
    "NegativeBinomial": lambda y: D.NegativeBinomial(3, logits=y),
    "RelaxedBernoulli": lambda y: D.RelaxedBernoulli(y.new_tensor(0.5), logits=y),
    "StudentT": lambda y: D.StudentT(y.exp() + 2),
    "Weibull": lambda y: D.Weibull(y.exp(), 2.0),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_sampling_is_no_fault_and_hides_none(name):
    def sampled(y):
        distribution = SAMPLERS[name](y)
        return distribution.rsample() if distribution.has_rsample else distribution.sample()

    assert audited(lambda self, x: sampled(self.layer(x)) + x).ok
    assert loud(audited(lambda self, x: sampled(self.layer(x)) + x.mean(0))) == ["cross-sample-op"]


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: D.VonMises(x, x.exp()).sample(),  # it draws until every entry is accepted
        lambda x: np.random.default_rng().random(),
        lambda x: random.Random().random(),
        lambda x: torch.from_numpy(np.random.default_rng().normal(size=x.shape)).to(x),
        lambda x: torch.from_numpy(np.random.poisson(x.exp().cpu().numpy())).to(x),
    ],
)
def test_other_generators_are_no_fault(noise):
    assert audited(lambda self, x: self.layer(x) + noise(x)).ok


def test_a_forward_that_does_not_repeat_itself_is_inconclusive():
    report = audited(lambda self, x: self.layer(x) * int.from_bytes(os.urandom(3), "big"))
    assert report.verdict == "inconclusive" and "two equal runs" in report.not_checked[0].reason


def test_outputs_that_are_all_nan_are_inconclusive():
    assert audited(lambda self, x: (self.layer(x) - x.mean(0)) / 0 * 0).verdict == "inconclusive"


def test_rounding_that_grows_inside_a_fused_layer_is_no_fault_and_hides_no_mixing():
    rnn, x = nn.RNN(8, 64, batch_first=True), torch.randn(7, 200, 8)
    nn.init.normal_(rnn.weight_hh_l0, std=0.4)
    assert audited(lambda self, x: self.rnn(x)[0], x, rnn=rnn).ok
    assert loud(audited(lambda self, x: self.rnn(x - 1e-2 * x.mean(0))[0], x, rnn=rnn)) == ["cross-sample-op"]


def test_rounding_beside_a_replica_that_raises():
    model = Net(lambda self, x, y, flag: torch.sin(self.layer(x) * 1000) + y, layer=nn.Linear(512, 64))
    report = dpaudit.audit(model, (torch.randn(5, 512), torch.zeros(5, 64)), {"flag": False}, replicas=4)
    assert loud(report) == ["empty-replica"]


@settings(max_examples=8)
@given(st.sampled_from([10.0, 300.0, 3000.0]), st.booleans())
def test_a_small_column_beside_a_large_one(scale, mixes):
    def forward(self, x):
        y = self.layer(x)
        scores = (y / y.std(None if mixes else 1, keepdim=True)).sigmoid()
        return torch.cat([x * scale, scores], 1)

    report = audited(forward)
    assert loud(report) == ["cross-sample-op"] * mixes and all("y.std" in line for line in lines(report))


@pytest.mark.parametrize("weight", [1e-4, 1e-6])
def test_a_small_term_that_vanishes_in_a_replica(weight):
    def forward(self, x):
        return self.layer(x).sum(1) + weight * sum(p.square().sum() for p in self.parameters())

    assert loud(audited(forward)) == ["replica-parameters"]


def stores(self, batch):
    batch["features"] = self.layer(batch["x"])
    return batch["x"]


def stores_and_returns(self, batch):
    batch["features"] = self.layer(batch["x"])
    return batch


def fills(self, x, out):
    out.copy_(self.layer(x).detach())
    return x


def caches(self, x, cache):
    cache[:, 0] = self.layer(x).detach()
    return cache.sum(1)


@pytest.mark.parametrize(
    "forward, args, expected",
    [
        (stores, [{"x": torch.randn(12, 8)}], ["lost-state"]),
        (fills, [torch.randn(12, 8), torch.zeros(12, 8)], ["lost-state"]),
        (caches, [torch.randn(12, 8), torch.randn(12, 2, 8)], ["lost-state"]),
        (stores_and_returns, [{"x": torch.randn(12, 8)}], []),
        (lambda self, x: self.layer(x.relu_()), [torch.randn(12, 8)], []),
        (lambda self, x: self.layer(x.add_(self.layer.bias.detach())), [torch.randn(12, 8)], []),
    ],
)
def test_results_left_in_the_inputs(forward, args, expected):
    assert loud(audited(forward, *args)) == expected


def test_a_total_that_is_reset_and_added_to_is_for_the_caller():
    def forward(self, x):
        self.penalty = x.new_zeros(())
        for _ in range(2):
            x = self.layer(x)
            self.penalty = self.penalty + x.square().mean()
        return x

    assert loud(audited(forward)) == ["lost-state"]


def test_a_result_left_on_a_class():
    def forward(self, x):
        type(self).last = x.mean()
        return self.layer(x)

    assert loud(audited(forward)) == ["shared-state"]


def test_a_fault_behind_mixing():
    def forward(self, x):
        centred = x - x.mean(0)
        return self.layer(centred) / len(x)

    report = audited(forward)
    assert loud(report) == ["cross-sample-op", "fixed-batch-size"] and "len(x)" in lines(report)[1]


def test_faults_behind_a_crash():
    def forward(self, x):
        y = self.layer(x) + x.new_zeros(12, 8)
        y = y * y.softmax(0)
        self.total += y.detach().sum()
        return y, 1.5

    report = audited(forward, buffers=["total"], total=torch.zeros(()))
    assert sorted(loud(report)) == ["cross-sample-op", "fixed-batch-size", "lost-state", "ungatherable-output"]


def test_the_consequences_of_one_fault_are_no_second_one():
    def forward(self, x):
        scores = x @ x.T
        return self.layer(scores.softmax(1) @ x).tanh() + x

    assert loud(audited(forward)) == ["cross-sample-op"]


def test_the_first_chunk_is_a_view_of_the_input():
    model = Net(lambda self, ids: self.table(ids.view(-1)).view(*ids.shape, 3), table=nn.Embedding(9, 3))
    report = dpaudit.audit(model, torch.randint(9, (5, 4)), dim=1)
    assert (
        loud(report) == ["output-mismatch"] and "reshape" in report.findings[0].help and "view(-1)" in lines(report)[0]
    )


def test_a_write_to_a_parameter_is_named():
    def forward(self, x):
        with torch.no_grad():
            self.layer.weight.clamp_(-1, 1)
        return self.layer(x)

    report = audited(forward)
    assert loud(report) == ["lost-state"] and "clamp_" in lines(report)[0]
    assert loud(dpaudit.audit(nn.Embedding(5, 2, max_norm=1.0), torch.arange(4))) == ["lost-state"]


def test_the_table_has_the_shapes_of_the_model_s_own_weights():
    model = Net(lambda self, x: (y := self.layer(x).flatten())[y > 0], layer=nn.Linear(8, 20))
    nn.init.zeros_(model.layer.weight), nn.init.zeros_(model.layer.bias)
    (output,) = dpaudit.audit(model, torch.randn(2, 8)).outputs
    assert output.shape == output.one_device_shape == (0,)


class LightFirst(nn.DataParallel):
    def forward(self, x):
        others = len(self.device_ids) - 1
        sizes = [2] + [(len(x) - 2) // others] * others
        parts = Scatter.apply(self.device_ids, sizes, 0, x[: sum(sizes)])
        outputs = self.parallel_apply(self.replicate(self.module, self.device_ids), [(part,) for part in parts], None)
        return self.gather(outputs, self.output_device)


class OwnApply(nn.DataParallel):
    def forward(self, x):
        parts, kwargs = self.scatter((x,), {}, self.device_ids)
        replicas = self.replicate(self.module, self.device_ids)
        return self.gather(self.parallel_apply(replicas, self.device_ids, parts, kwargs), self.output_device)

    def parallel_apply(self, replicas, devices, inputs, kwargs):
        return parallel_apply(replicas, inputs, kwargs, devices)  # imported before any audit began


class Scaling(nn.DataParallel):
    def forward(self, x):
        return super().forward(x / 255)


@pytest.mark.parametrize(
    "wrapper, size, centred, expected",
    [
        (LightFirst, 10, False, []),
        (LightFirst, 10, True, ["cross-sample-op"]),
        (LightFirst, 11, False, ["dropped-samples"]),
        (OwnApply, 9, False, []),
        (OwnApply, 9, True, ["cross-sample-op"]),
        (Scaling, 9, False, []),
        (Scaling, 9, True, ["cross-sample-op"]),
    ],
)
def test_the_reference_for_a_subclass_is_its_module(wrapper, size, centred, expected):
    model = Net(lambda self, x: self.layer(x - x.mean(0) if centred else x), layer=nn.Linear(3, 2))
    report = dpaudit.audit(wrapper(model), torch.randn(size, 3) * 255, replicas=3)
    assert loud(report) == expected and report.verdict != "inconclusive"


@pytest.mark.parametrize("size, severity", [(8, "warning"), (63, "warning"), (64, "info")])
def test_batch_norm_is_judged_by_its_smallest_chunk_and_worst_layer(size, severity):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(3))
    (finding,) = dpaudit.audit(model, torch.randn(size, 3, 4, 4), replicas=4).findings
    assert (finding.rule, finding.severity, finding.module) == ("per-replica-norm", severity, "3")
    assert (
        finding.location.file == __file__
        and "of 2 such layers" in finding.notes[0]
        and f"has {size}" in finding.notes[0]
    )


def test_short_last_batches_do_not_turn_batch_norm_into_a_failure():
    model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3))
    assert dpaudit.assert_parallel_safe(model, torch.randn(32, 3, 4), replicas=2).ok


def test_a_slow_moving_average_learns_from_the_first_chunk_only():
    class Centre(nn.Linear):
        def forward(self, x):
            self.centre.lerp_(x.mean(0), 1e-5)
            return super().forward(x)

    model = Centre(8, 8)
    model.register_buffer("centre", torch.ones(8))
    assert loud(dpaudit.audit(model, torch.randn(12, 8), replicas=3)) == ["lost-state"]
