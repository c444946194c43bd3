"""Work that an audit leaves out for speed, and the faults and writes that it must see all the same."""

from unittest import mock

import pytest
import torch
from torch import nn

import dpaudit
from dpaudit.dp import audit as audit_module
from dpaudit.dp.emulator.execution import Execution
from dpaudit.ops.checks import checker
from dpaudit.sandbox.writes import WriteLog
from tests.dp.models import Net, loud


def spied(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def with_zero_bias(forward):
    model = Net(forward, layer=nn.Linear(8, 8))
    nn.init.zeros_(model.layer.bias)
    return model


def detects(self, images):
    """Like a detector, it takes a list, draws a size, keeps a cache and chooses by value."""
    size = (4,)[int(torch.empty(1).uniform_(0, 1).item())]
    self.scale = 0.5
    scores = self.layer(torch.stack([image.view(3, 8) for image in images])).flatten(1)
    return {"loss": scores.gather(1, scores.topk(size).indices).square().mean() * self.scale}


def test_a_detector_that_crashes_is_audited_once():
    with spied(Execution, "_forward") as forwards, spied(audit_module, "run_steps") as audits:
        report = dpaudit.audit(with_zero_bias(detects), (list(torch.randn(4, 3, 8)),), replicas=2)
    assert loud(report) == ["non-batch-split", "scalar-gather"] and "in_dims='items'" in report.findings[0].help
    assert audits.call_count == 1 and forwards.call_count <= 32


def test_a_crash_that_only_moved_weights_cause_is_told_apart():
    def forward(self, x):
        return self.layer(x.view(12, 8) if self.layer.bias.any() else x)

    (finding,) = dpaudit.audit(with_zero_bias(forward), torch.randn(12, 8)).findings
    assert "this happens only once training has moved the weights that are now zero" in finding.notes


def test_a_fault_between_the_extreme_draws_is_found():
    def forward(self, x):
        return self.layer(x - x.mean(0) if 0.25 < torch.rand(()) < 0.4 else x)

    assert loud(dpaudit.audit(with_zero_bias(forward), torch.randn(12, 8))) == ["cross-sample-op"]


def test_a_permutation_of_one_opens_no_branch():
    model = Net(lambda self, x: self.layer(x)[:, torch.randperm(1, device=x.device)], layer=nn.Linear(8, 8))
    with spied(Execution, "_forward") as forwards:
        assert dpaudit.audit(model, torch.randn(12, 8), replicas=2).ok
    assert forwards.call_count == 3


def test_replication_and_a_plain_backward_pass_no_python_kernel():
    def interceptions(layers):
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
        with (
            spied(WriteLog, "before_write") as writes,
            spied(checker.OpChecks, "_run") as checks,
            checker.OpChecks(fatal_only=True),  # as on a GPU
        ):
            assert dpaudit.audit(model, torch.randn(12, 8), replicas=4).ok
        return writes.call_count, sum("linear" in str(call.args[1]) for call in checks.call_args_list)

    (few_writes, _), (writes, linears) = interceptions(1), interceptions(6)
    assert writes == few_writes and linears == 6  # only the reference's operations are checked in full


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.total += 1
        return grad, None


@pytest.mark.parametrize("writer", ["function", "tensor hook", "node hook"])
def test_a_write_in_backward_is_undone(writer):
    total = torch.zeros(())

    def count(*gradients):
        total.add_(1)

    def forward(self, x):
        y = self.layer(x)
        if writer == "function":
            return Counting.apply(y, total)
        if y.requires_grad:
            (y if writer == "tensor hook" else y.grad_fn).register_hook(count)
        return y

    dpaudit.audit(Net(forward, layer=nn.Linear(8, 8)), torch.randn(12, 8))
    assert total == 0


def test_a_replica_s_bad_index_is_stopped_before_its_kernel():
    model = Net(lambda self, x, rows: self.layer(x)[rows], layer=nn.Linear(8, 8))
    with spied(checker.OpChecks, "_refuse") as refusals, checker.OpChecks(fatal_only=True):
        assert not dpaudit.audit(model, (torch.randn(12, 8), torch.arange(12))).ok
    assert refusals.called


def test_a_closure_s_variable_that_forward_deletes_is_put_back():
    token = "kept"

    def forward(self, x):
        nonlocal token
        token = None
        del token
        return self.layer(x)

    dpaudit.audit(Net(forward, layer=nn.Linear(8, 8)), torch.randn(12, 8))
    assert token == "kept"
