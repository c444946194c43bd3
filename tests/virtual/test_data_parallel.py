"""torch's own DataParallel on virtual GPUs, against the same model on one device."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpaudit


class Language(nn.Module):
    """Its table is large enough for the shortcuts that virtual GPUs take."""

    def __init__(self, tied=False, **settings):
        super().__init__()
        self.table = nn.Embedding(600, 32, **settings)
        self.head = nn.Linear(32, 600)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids).tanh()).tanh()


def gradients(model, ids, second_order):
    loss = model(ids).square().mean()
    if second_order:
        loss = sum(grad.square().sum() for grad in torch.autograd.grad(loss, [*model.parameters()], create_graph=True))
    loss.backward()
    return [parameter.grad.cpu() for parameter in model.parameters()]


@given(st.integers(2, 4), st.integers(1, 7), st.booleans(), st.sampled_from([None, 0]), st.booleans())
def test_gradients_are_those_of_one_device(gpus, rows, tied, padding, second_order):
    model, ids = Language(tied, padding_idx=padding).double(), torch.randint(4, (rows, 3))
    with dpaudit.watch(gpus=gpus, on_finding="record"):
        split = gradients(nn.DataParallel(copy.deepcopy(model).cuda()), ids, second_order)
    torch.testing.assert_close(split, gradients(model, ids, second_order))


def test_a_sparse_gradient_that_was_asked_for_stays_sparse(watcher):
    model = Language(sparse=True).cuda()
    nn.DataParallel(model)(torch.randint(600, (6, 2))).sum().backward()
    assert model.table.weight.grad.is_sparse


def test_only_the_first_replica_writes_into_the_original(watcher):
    class Counting(nn.Linear):
        def forward(self, x):
            self.weight.data += 1 + x.get_device()
            return self.weight[:1, :1].expand(len(x), 1)

    model = Counting(200, 200).cuda()
    nn.init.zeros_(model.weight)
    nn.DataParallel(model)(torch.ones(3, 200))
    assert model.weight.unique().tolist() == [1]


def test_weights_in_shared_memory_are_copied_too():
    model = Language().share_memory()
    with dpaudit.watch(gpus=2):
        replicas = nn.parallel.replicate(model, [0, 1])
        assert torch.equal(replicas[1].table.weight.cpu(), model.table.weight)


def test_replicas_autocast_to_float16_whatever_the_caller_chose(watcher):
    with torch.autocast("cuda", torch.bfloat16):
        assert nn.DataParallel(nn.Linear(4, 4).cuda())(torch.randn(6, 4)).dtype == torch.float16
    assert [finding.rule for finding in watcher.report.findings] == ["autocast-changed"]


def test_a_foreign_tensor_in_a_replica_fails_and_is_one_finding(watcher):
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.ones(4).to("cuda:0")

    with pytest.raises(RuntimeError, match="cuda:1 and cuda:0"):
        nn.DataParallel(Shifted(4, 4).cuda())(torch.randn(6, 4))
    assert [finding.rule for finding in watcher.report.findings] == ["foreign-tensor"]


class Clipped(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-1, 1)
        return super().forward(x)


@pytest.mark.parametrize(
    ("make", "data"),
    [(lambda: Clipped(3, 2), torch.ones(4, 3)), (lambda: nn.Embedding(5, 2, max_norm=1.0), torch.arange(4))],
)
def test_autograd_refuses_a_parameter_that_the_first_replica_wrote_to(watcher, make, data):
    model = nn.DataParallel(make().cuda())
    with pytest.raises(RuntimeError, match=r"Output 0 of Broadcast(Backward)? is a view"):
        model(data)
    with torch.no_grad():
        assert model(data).shape == (4, 2)
    assert model.requires_grad_(False)(data).shape == (4, 2)
