"""Correct models that look suspicious. None may raise an alarm."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dpaudit
from tests.audit.models import Net

CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


@case
def variational_sampling():
    def forward(self, x):
        mean, log_scale = self.encode(x).chunk(2, 1)
        posterior = torch.distributions.Normal(mean, log_scale.exp())
        sample = posterior.rsample()
        token = torch.distributions.Categorical(logits=sample).sample()
        return sample, token, F.gumbel_softmax(sample, hard=True)

    return Net(forward, encode=nn.Linear(5, 8)), (torch.randn(7, 5),), 3


@case
def masked_autoencoder_shuffles_patches():
    def forward(self, x):
        order = torch.rand(x.shape[:2], device=x.device).argsort(1)[:, :3]
        return self.head(x.gather(1, order[..., None].expand(-1, -1, 4)))

    return Net(forward, head=nn.Linear(4, 2)), (torch.randn(6, 6, 4),), 2


@case
def teacher_forcing_by_python_random():
    def forward(self, x):
        state, steps = None, []
        for step in x.unbind(1):
            state = self.cell(step if state is None or random.random() < 0.5 else state, state)
            steps.append(state)
        return torch.stack(steps, 1)

    return Net(forward, cell=nn.GRUCell(4, 4)), (torch.randn(6, 5, 4),), 3


@case
def old_style_moves_to_the_gpu():
    def forward(self, x):
        ones, zeros = torch.ones(len(x), 5), torch.zeros(5)
        if x.is_cuda:
            ones, zeros = ones.cuda(x.get_device()), zeros.cuda()
        return self.head(x + ones + zeros + torch.arange(5).type_as(x))

    return Net(forward, head=nn.Linear(5, 2)), (torch.randn(6, 5),), 3


@case
def spectral_and_weight_norm():
    norms = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm, nn.utils.parametrizations.weight_norm
    return nn.Sequential(*(norm(nn.Linear(5, 5)) for norm in norms)), (torch.randn(6, 5),), 2


@case
def both_kinds_of_checkpoint_with_dropout():
    def forward(self, x):
        return checkpoint(self.block, checkpoint(self.block, self.first(x), use_reentrant=True), use_reentrant=False)

    block = nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.4), nn.Tanh())
    return Net(forward, first=nn.Linear(5, 5), block=block), (torch.randn(7, 5),), 3


@case
def nan_and_inf_in_the_output():
    def forward(self, x):
        y = self.head(x)
        return y.log(), y.masked_fill(y < 0, -torch.inf)

    return Net(forward, head=nn.Linear(5, 4)), (torch.randn(6, 5),), 2


@case
def physics_loss_differentiates_inside_forward():
    def forward(self, x):
        x = x.requires_grad_()
        return torch.autograd.grad(self.field(x).tanh().sum(), x, create_graph=True)[0]

    return Net(forward, field=nn.Linear(3, 4)), (torch.randn(6, 3),), 2


@case
def cache_keyed_by_device():
    def forward(self, x):
        key = x.size(1), x.device
        if key not in self.tables:
            self.tables[key] = torch.linspace(0, 1, x.size(1), device=x.device)
        self.latest[x.device] = x.detach()
        return self.head(x + self.tables[key])

    return Net(forward, head=nn.Linear(5, 2), tables={}, latest={}), (torch.randn(6, 5),), 3


@case
def softmax_stabilised_by_the_batch_maximum():
    def forward(self, x):
        x.mul_(2)
        scores = self.head(x)
        weights = (scores - scores.max()).exp()
        return weights / weights.sum(1, keepdim=True)

    return Net(forward, head=nn.Linear(5, 4)), (torch.randn(7, 5),), 3


@pytest.mark.parametrize("name", CASES)
def test_no_alarm(name):
    model, args, replicas = CASES[name]()
    report = dpaudit.audit(model, args, replicas=replicas)
    assert report.ok, report
