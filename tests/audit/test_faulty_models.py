"""Faulty models beyond the recorded cases. Each gives the rules that must be found, in order, and marks its line."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpaudit
from tests.audit.models import Net, loud

CASES = {}


def case(*rules):
    def register(build):
        CASES[build.__name__] = build, list(rules)
        return build

    return register


@case("cross-sample-op")
def mixup_with_a_random_partner():
    def forward(self, x):
        partner = x[torch.randperm(len(x), device=x.device)]  # culprit
        return self.head(0.7 * x + 0.3 * partner)

    return Net(forward, head=nn.Linear(5, 3)), (torch.randn(8, 5),), 2


@case("cross-sample-op")
def experts_with_a_capacity():
    def forward(self, x):
        choice = F.one_hot(self.router(x).argmax(1), 2)
        queue = choice.cumsum(0)  # culprit
        return self.expert(x) * ((queue <= 2) * choice).sum(1, keepdim=True)

    return Net(forward, router=nn.Linear(5, 2), expert=nn.Linear(5, 5)), (torch.randn(12, 5),), 3


@case("fixed-batch-size")
def batch_size_stored_for_the_initial_state():
    def forward(self, x):
        state = x.new_zeros(1, self.batch_size, 4)
        return self.rnn(x, state)[0]  # culprit

    return Net(forward, rnn=nn.GRU(3, 4, batch_first=True), batch_size=6), (torch.randn(6, 5, 3),), 2


@case("foreign-tensor")
def initial_state_made_on_the_host():
    def forward(self, x):
        state = torch.zeros(1, len(x), 4)
        return self.rnn(x, state)[0]  # culprit

    return Net(forward, rnn=nn.GRU(3, 4, batch_first=True)), (torch.randn(6, 5, 3),), 2


@case("foreign-tensor")
def layers_in_a_plain_list():
    def forward(self, x):
        return self.layers[0](self.first(x))  # culprit

    return Net(forward, first=nn.Linear(5, 5), layers=[nn.Linear(5, 2)]), (torch.randn(6, 5),), 2


@case("shared-state")
def hook_stores_features_in_a_closure():
    model, features = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 2)), {}

    def keep(module, inputs, output):
        features["hidden"] = output.detach()  # culprit

    model[0].register_forward_hook(keep)
    return model, (torch.randn(6, 5),), 2


@case("unsplit-input")
def lengths_as_a_numpy_array():
    def forward(self, x, lengths):
        return torch.stack([self.head(row[:length]).mean(0) for row, length in zip(x, lengths, strict=False)])

    return Net(forward, head=nn.Linear(3, 2)), (torch.randn(4, 6, 3), np.array([6, 2, 4, 3])), 2


@case("non-batch-split", "per-replica-norm")
def time_major_with_batch_norm_behind_it():
    def forward(self, x):
        last = self.rnn(x)[0][-1]  # culprit
        return self.norm(last)

    return Net(forward, rnn=nn.LSTM(2, 4), norm=nn.BatchNorm1d(4)), (torch.randn(6, 9, 2),), 3


@case("gradient-mismatch")
def hook_normalises_the_gradient_over_the_batch():
    def forward(self, x):
        hidden = self.first(x)
        hidden.register_hook(lambda grad: grad / grad.norm())  # culprit
        return self.second(hidden)

    return Net(forward, first=nn.Linear(5, 4), second=nn.Linear(4, 2)), (torch.randn(8, 5),), 4


@case("lost-state")
def recurrent_state_kept_between_calls():
    def forward(self, x):
        steps, state = self.rnn(x, self.state)
        self.state = state.detach()  # culprit
        return steps

    return Net(forward, rnn=nn.GRU(3, 4, batch_first=True), state=None), (torch.randn(6, 5, 3),), 2


@pytest.mark.parametrize("name", CASES)
def test_fault_is_named_and_placed(name):
    build, rules = CASES[name]
    model, args, replicas = build()
    report = dpaudit.audit(model, args, replicas=replicas)
    assert loud(report) == rules, report
    if "# culprit" in inspect.getsource(build):
        assert "# culprit" in report.findings[0].location.source, report
