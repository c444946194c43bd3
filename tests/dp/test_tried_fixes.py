"""What "tried" promises: a pasted fix gives one device's outputs and gradients, on other data and uneven chunks too."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpaudit
from dpaudit.virtual.gpus import VirtualGpus
from scripts.benchmarks.libraries import oracle
from tests.dp.models import Classifier, Net, loud, pasted_fix


class FreshClassifier(nn.Module):
    """Its weights are so small that every sample has nearly the same loss."""

    def __init__(self, summary=F.cross_entropy, std=0.02):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.summary = nn.Embedding(50, 16), nn.Linear(16, 4, bias=False), summary
        nn.init.normal_(self.table.weight, std=std**2)
        nn.init.normal_(self.head.weight, std=std)

    def forward(self, tokens, labels):
        logits = self.head(self.table(tokens).mean(1))
        return self.summary(logits, labels), logits


def labelled(labels=(0, 1, 2, 3) * 2):
    return torch.randint(50, (len(labels), 6), generator=torch.Generator().manual_seed(0)), torch.tensor(labels)


SUMMARIES = {
    "loss": F.cross_entropy,
    "accuracy that is zero on every chunk": lambda logits, labels: (logits.argmax(1) == labels + 9).float().mean(),
    "loss that is zero on every chunk": lambda logits, labels: F.relu(logits - 1).mean(),
    "loss by way of a Python number": lambda logits, labels: logits.new_tensor(F.cross_entropy(logits, labels).item()),
}


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_number_computed_from_the_samples_is_never_kept_once(name):
    (finding,) = dpaudit.audit(FreshClassifier(SUMMARIES[name]), labelled(), replicas=2).findings
    assert finding.rule == "scalar-gather" and "None" not in finding.help and "call .mean()" in finding.help


def test_a_weight_that_takes_only_its_dtype_from_the_samples_is_kept_once():
    model = Net(lambda self, x: (x * self.scale, self.scale.exp().to(x)), scale=nn.Parameter(torch.ones(())))
    (finding,) = dpaudit.audit(model, torch.randn(4, 3), replicas=2).findings
    assert "out_dims=(0, None))\n(tried: matches one device)" in finding.help


def test_a_true_maximum_is_named_and_one_by_chance_is_not():
    x = torch.tensor([[1.0], [5.0], [2.0], [3.0]])
    assert "call .max()" in dpaudit.audit(Net(lambda self, x: x.max()), x, replicas=2).findings[0].help
    median = Net(lambda self, x: x.median())  # 2, as in the second chunk, while the first has 1
    assert "call .max()" not in dpaudit.audit(median, x, replicas=2).findings[0].help


def test_a_fresh_loss_over_unequal_counts_is_a_biased_mean():
    batch = labelled((0, -100, -100, -100, 0, 1, 2, 3))
    assert loud(dpaudit.audit(FreshClassifier(), batch, replicas=2)) == ["biased-mean"]


@pytest.mark.parametrize("std", [0.02, 1.0])
def test_keeping_one_replicas_loss_is_a_finding_when_it_runs(std):
    with dpaudit.watch(gpus=2, on_finding="record") as watcher:
        dpaudit.DataParallel(FreshClassifier(std=std).cuda(), out_dims=(None, 0))(*labelled())[0].backward()
    (finding,) = watcher.report.findings
    assert (finding.rule, finding.path) == ("dropped-samples", "output[0]") and "out_dims=None" in finding.message


def test_keeping_one_copy_of_a_constant_is_no_finding():
    model = Net(lambda self, x: (x * self.scale, self.scale.exp()), scale=nn.Parameter(torch.ones(())))
    assert not dpaudit.audit(dpaudit.DataParallel(model, out_dims=(0, None)), torch.randn(4, 3), replicas=2).findings


def test_a_fix_that_another_fault_would_crash_is_not_offered():
    model = Net(lambda self, x, step: self.layer(x) + step.to(next(self.parameters()).dtype), layer=nn.Linear(3, 3))
    report = dpaudit.audit(model, (torch.randn(4, 3), torch.tensor([10])), replicas=2)
    assert "dropped-samples" in loud(report) and pasted_fix(report, model) is None


def test_a_fix_that_holds_only_for_even_chunks_is_not_offered():
    def forward(self, x):
        return self.rnn(x)[0] + x.size(1) % 2

    report = dpaudit.audit(Net(forward, rnn=nn.GRU(2, 3)), torch.randn(6, 4, 2), replicas=2)
    assert loud(report)[0] == "non-batch-split" and "(tried" not in str(report)


def test_a_fix_with_wrong_gradients_is_not_offered():
    def forward(self, x):
        rows = self.rnn(x)[0]
        rows.register_hook(lambda gradient: gradient / gradient.norm())
        return rows * 2

    report = dpaudit.audit(Net(forward, rnn=nn.GRU(2, 3)), torch.randn(6, 4, 2), replicas=2)
    assert loud(report) == ["non-batch-split", "gradient-mismatch"] and "(tried" not in str(report)


def test_torchs_own_dim_is_offered_where_it_is_enough_and_untried_advice_comes_second():
    model, x = nn.GRU(2, 3), torch.randn(6, 4, 2)
    report = dpaudit.audit(model, x, replicas=2)
    advice = report.findings[0].help
    assert advice.startswith("use nn.DataParallel(model, dim=1)\n(tried: matches one device),\nor ")
    assert advice.endswith("(not tried)")
    with VirtualGpus(2):
        actual = [tensor.cpu() for tensor in pasted_fix(report, copy.deepcopy(model).cuda())(x)]
    torch.testing.assert_close(actual, list(model(x)))
    assert "nn.DataParallel" not in dpaudit.audit(Classifier(), torch.randn(6, 4, 2), replicas=2).findings[0].help


def test_the_help_names_every_time_major_layer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0), 2, enable_nested_tensor=False)
    advice = dpaudit.audit(model, torch.randn(6, 4, 8), replicas=2).findings[0].help
    assert "layers.0.self_attn and layers.1.self_attn" in advice


def random_example(seed):
    """A small model with a random choice of input layout, extra argument, noise, outputs and weight scale."""
    choose = random.Random(seed).choice
    layout, extra = choose(["rows", "time-major", "list"]), choose([None, None, "table", "step"])
    noise = choose([nn.Identity(), nn.Dropout(0.3), lambda h: h * torch.empty_like(h).uniform_(0.9, 1.1)])
    outputs = {
        "loss": lambda self, h: F.softplus(h).mean(),
        "total": lambda self, h: F.softplus(h).sum(),
        "scale": lambda self, h: self.scale.exp(),
        "columns": lambda self, h: h.T,
        "rows": lambda self, h: h.tanh(),
    }
    second = outputs[choose(list(outputs))]

    def forward(self, x, other=None):
        if layout == "list":
            h = torch.stack([self.rnn(sequence)[1][0] for sequence in x])
        else:
            h = self.rnn(x if layout == "time-major" else x.transpose(0, 1))[1][0]
        h = noise(h) * self.scale
        return (h @ other.T if extra == "table" else h + other if extra else h), second(self, h)

    def inputs(size):
        x = torch.randn(size, 6, 2) if layout == "rows" else torch.randn(6, size, 2)
        x = [torch.randn(6 + index, 2) for index in range(size)] if layout == "list" else x
        return (x, *{None: [], "table": [torch.randn(7, 3)], "step": [torch.rand(1)]}[extra]), {}

    torch.manual_seed(seed)
    scale = nn.Parameter(torch.tensor(choose([1.0, 2e-4])))
    return oracle.Example(Net(forward, rnn=nn.GRU(2, 3), scale=scale), inputs)


@pytest.mark.parametrize("seed", range(30))
def test_on_random_models_plain_torch_confirms_every_finding_and_fix(seed):
    result, report = oracle.judge(random_example(seed))
    faults = {key: result[key] for key in ("false", "unjudged", "missed", "wrong_fixes", "unknown") if result[key]}
    assert not faults and report.verdict != "inconclusive", f"{faults}\n{report}"
    assert result["fixes"] or set(result["findings"]) <= {"scalar-gather"}, report
