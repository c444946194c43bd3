"""``loss_fn`` tells an audit how the script reduces a model's loss."""

import pytest
import torch
from torch import nn

import dpaudit
from tests.dp.test_gathered_losses import GPUS, RIGHT, Loss, verdicts


def audited(inside, loss_fn, size=12):
    return dpaudit.audit(Loss(inside), torch.randn(size, 3), replicas=GPUS, loss_fn=loss_fn)


@pytest.mark.parametrize("name", sorted(RIGHT.keys() - {"Python's sum", "a row of losses"}))
def test_what_is_right_under_wrap_is_right_here(name):
    report = audited(*RIGHT[name])
    assert report.ok, str(report)


@pytest.mark.parametrize(
    "inside, loss_fn, size, expected",
    [
        (torch.mean, lambda loss: loss.sum(), 12, ("error", "gradient-mismatch")),
        (torch.sum, lambda loss: loss.mean(), 12, ("error", "gradient-mismatch")),
        (torch.sum, torch.mean, 12, ("error", "gradient-mismatch")),
        (torch.mean, lambda loss: loss.mean(), 7, ("warning", "biased-mean")),
        (torch.mean, lambda loss: loss, 12, ("error", "scalar-gather")),
        (torch.mean, lambda loss: loss / loss.item(), 12, ("error", "scalar-gather")),
    ],
)
def test_a_wrong_reduction_is_a_finding(inside, loss_fn, size, expected):
    assert verdicts(audited(inside, loss_fn, size)) == [expected]


def test_the_finding_has_the_factor_and_the_line():
    def loss_fn(losses):
        total = losses.sum()
        return total * 0.1

    (finding,) = audited(torch.mean, loss_fn).findings
    assert "is 4 times" in finding.message and finding.location.source == "total = losses.sum()"


def test_the_assertion_judges_every_setting():
    x = torch.randn(8, 3)
    assert dpaudit.assert_parallel_safe(Loss(torch.sum), x, replicas=3, loss_fn=torch.sum)
    assert dpaudit.assert_parallel_safe(Loss(torch.mean), x, replicas=[2, 4], batch_sizes=8, loss_fn=torch.mean)
    with pytest.raises(dpaudit.AuditError, match="biased-mean"):
        dpaudit.assert_parallel_safe(Loss(torch.mean), x, replicas=2, batch_sizes=[8, 5], loss_fn=torch.mean)


def test_it_leaves_no_trace_and_needs_no_grad_mode():
    model, weight, x = Loss(torch.mean), nn.Parameter(torch.ones(())), torch.randn(8, 3)
    rng_state = torch.get_rng_state()
    with torch.no_grad():
        report = dpaudit.audit(model, x, loss_fn=lambda loss: loss.sum() * weight + torch.rand(()))
    assert verdicts(report) == [("error", "gradient-mismatch")]
    assert weight.grad is None and model.weight.grad is None and torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize(
    "loss_fn, error, message",
    [
        ("mean", TypeError, "must be a function"),
        (lambda output: output.loss, ValueError, "fails on the one-device output too, with AttributeError"),
        (lambda output: output.mean().item(), ValueError, "returns float"),
        (lambda output: output.mean().detach(), ValueError, "has no gradient"),
    ],
)
def test_an_unusable_loss_fn_is_refused(loss_fn, error, message):
    with pytest.raises(error, match=message):
        audited(torch.mean, loss_fn)


def test_a_transformers_model_with_labels():
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, vocab_size=20)
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    inputs = dict(input_ids=torch.randint(20, (8, 6)), labels=torch.arange(8) % 2)
    assert dpaudit.audit(model, kwargs=inputs, replicas=2, loss_fn=lambda output: output.loss.mean())
    report = dpaudit.audit(model, kwargs=inputs, replicas=2, loss_fn=lambda output: output.loss.sum())
    assert verdicts(report) == [("error", "gradient-mismatch")]
