"""A value that comes back once per replica is judged by the gradient that the script sends back to it."""

import copy
import gc
import warnings
import weakref
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpaudit

GPUS = 4


class Loss(nn.Linear):
    def __init__(self, reduce):
        super().__init__(3, 2)
        self.reduce = reduce

    def forward(self, x):
        return self.reduce(super().forward(x).square().sum(1))


def with_count(losses):
    return losses.sum(), losses.new_tensor(len(losses))


def step(inside, outside, sizes=(12,), gpus=GPUS, **options):
    with dpaudit.watch(gpus=gpus, on_finding="record", **options) as watcher:
        net = nn.DataParallel(Loss(inside).cuda())
        for size in sizes:
            outside(net(torch.randn(size, 3).cuda())).backward()
    return watcher.report


def verdicts(report):
    return [(found.severity, found.rule) for found in report.findings if found.rule != "idle-replica"]


def scaled_in_place(losses):
    losses *= GPUS
    return losses.mean()


RIGHT = {
    "mean of means": (torch.mean, lambda v: v.mean()),
    "sum of sums": (torch.sum, lambda v: v.sum()),
    "unsqueezed": (lambda v: v.mean().unsqueeze(0), lambda v: v.mean()),
    "a row of losses": (lambda v: torch.stack([v.mean(), v.sqrt().mean()])[None], lambda v: v.mean(0).sum()),
    "accumulated as often as there are GPUs": (torch.mean, lambda v: v.mean() / GPUS),
    "loss scaling": (torch.mean, lambda v: v.mean() * v.new_tensor(65536.0)),
    "a weighted term": (lambda v: (v.mean(), v.sqrt().mean()), lambda v: v[0].mean() + GPUS * v[1].mean()),
    "sum over the GPUs": (torch.mean, lambda v: v.sum() / GPUS),
    "Python's sum": (torch.mean, lambda v: sum(v) / len(v)),
    "mean times the GPUs": (torch.sum, scaled_in_place),
    "sum over a count": (with_count, lambda v: v[0].sum() / v[1].sum()),
    "mean over a mean count": (with_count, lambda v: v[0].mean() / v[1].mean()),
    "stacked terms": (lambda v: (v.sum(), v.sqrt().sum()), lambda v: torch.stack([v[0].sum(), v[1].sum()]).mean()),
    "maximum": (torch.max, lambda v: v.max()),
    "norm of norms": (torch.norm, lambda v: v.norm()),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_reduction_is_no_finding(name):
    report = step(*RIGHT[name])
    assert report.ok, report
    assert {found.path for found in report.findings} <= ({"output[1]"} if "count" in name else set())


@pytest.mark.parametrize(
    "inside, outside, sizes, factor",
    [
        (torch.mean, lambda v: v.sum(), [12], "4"),
        (torch.mean, lambda v: v.sum() * 65536 / 3, [12], "4"),
        (torch.mean, sum, [12], "4"),
        (lambda v: v.mean().unsqueeze(0), lambda v: v.sum(), [12], "4"),
        (torch.sum, lambda v: v.mean(), [12], "1/4 (0.25)"),
        (torch.sum, scaled_in_place, [12, 5], "4/3 (1.33)"),
        (torch.sum, scaled_in_place, [12, 1], "4"),
        (torch.mean, lambda v: v.sum() / GPUS, [12, 6], "3/4 (0.75)"),
    ],
)
def test_a_wrong_reduction_is_given_its_factor(inside, outside, sizes, factor):
    report = step(inside, outside, sizes, ignore="scalar-gather")
    assert verdicts(report) == [("error", "gradient-mismatch")], report
    assert f" is {factor} times" in report.findings[0].message


@given(st.sampled_from(["mean", "sum"]), st.sampled_from(["mean", "sum"]), st.sampled_from([1, 0.1, 1 / 7, 1024]))
def test_the_factor_is_the_one_between_the_gradients(inside, outside, scale):
    single, x = Loss(getattr(torch, inside)), torch.randn(12, 3)
    split = copy.deepcopy(single)
    (single(x) * scale).backward()
    with dpaudit.watch(gpus=3, on_finding="record") as watcher:
        (getattr(nn.DataParallel(split.cuda())(x), outside)() * scale).backward()
        size = split.weight.grad.norm().item()
    factor = Fraction(size / single.weight.grad.norm().item()).limit_denominator(9)
    assert [f" is {factor} " in found.message for found in watcher.report.findings] == [True] * (factor != 1)


def test_it_names_the_reducing_line_and_raises_out_of_backward():
    with dpaudit.watch(gpus=2, on_finding="raise"), pytest.raises(dpaudit.AuditError) as raised:
        losses = nn.DataParallel(Loss(torch.mean).cuda())(torch.randn(6, 3))
        loss = losses.sum()
        loss.backward()
    assert raised.value.report.findings[0].location.source == "loss = losses.sum()"


def test_other_misuses():
    assert verdicts(step(torch.mean, lambda v: v[0])) == [("error", "gradient-mismatch")]
    assert verdicts(step(torch.mean, lambda v: v.mean() * GPUS)) == [("info", "gradient-mismatch")]
    assert verdicts(step(torch.mean, lambda v: v.sum() / (2 * GPUS))) == [("warning", "gradient-mismatch")]
    assert verdicts(step(torch.norm, lambda v: v.mean())) == [("warning", "scalar-gather")]


def test_a_branch_behind_a_random_draw_is_judged_by_its_use_too():
    assert verdicts(step(lambda v: (v if torch.rand(()) < 0.5 else 2 * v).mean(), torch.mean)) == []


def test_an_epoch_may_end_with_one_sample():
    class Classifier(nn.Linear):
        def forward(self, x, labels):
            return nn.functional.cross_entropy(super().forward(x), labels)

    with dpaudit.watch(gpus=GPUS, on_finding="record") as watcher:
        net = nn.DataParallel(Classifier(3, 2).cuda())
        for size in (16, 1):
            net(torch.randn(size, 3), torch.randint(2, (size,))).mean().backward()
    assert verdicts(watcher.report) == []


def test_uneven_chunks_need_their_weights():
    assert verdicts(step(torch.mean, lambda v: v.mean(), [7])) == [("warning", "biased-mean")]
    assert verdicts(step(torch.mean, lambda v: (v * v.new_tensor([2, 2, 2, 1])).sum() / 7, [7])) == []


@pytest.mark.parametrize("method", ["backward", "item"])
def test_taking_the_vector_for_a_scalar_is_explained(method):
    with pytest.raises(RuntimeError, match=r"(?i)scalar"), dpaudit.watch(gpus=2) as watcher:
        getattr(nn.DataParallel(Loss(torch.mean).cuda())(torch.randn(6, 3)), method)()
    assert verdicts(watcher.report) == [("error", "scalar-gather")]


def test_a_vector_that_was_reduced_rightly_may_still_be_taken_for_a_scalar():
    with pytest.raises(RuntimeError, match=r"(?i)scalar"), dpaudit.watch(gpus=2) as watcher:
        losses = nn.DataParallel(Loss(torch.mean).cuda())(torch.randn(6, 3))
        losses.mean().backward()
        losses.item()
    assert verdicts(watcher.report) == [("error", "scalar-gather")]


@pytest.mark.parametrize("reduce, expected", [(torch.sum, []), (torch.mean, ["gradient-mismatch"])])
@pytest.mark.parametrize("kept", [lambda v: torch.rand_like(v) < 0.4, lambda v: v > 100], ids=["mask", "rare"])
def test_a_sum_that_is_zero_at_first_is_not_taken_for_a_mean(kept, reduce, expected):
    with dpaudit.watch(gpus=2, on_finding="record") as watcher:
        net = nn.DataParallel(Loss(lambda v: (v * kept(v)).sum()).cuda())
        for scale in (1, 100, 100):
            reduce(net(scale * torch.randn(16, 3))).backward()
    assert [rule for severity, rule in verdicts(watcher.report) if severity != "info"] == expected


def test_each_line_that_calls_is_judged():
    with dpaudit.watch(gpus=2, on_finding="record") as watcher:
        net, x = nn.DataParallel(Loss(torch.mean).cuda()), torch.randn(6, 3)
        net(x).mean().backward()
        net(x).sum().backward()
    assert verdicts(watcher.report) == [("error", "gradient-mismatch")]


def test_evaluation_and_logging_do_not_fail_and_training_settles_them():
    with dpaudit.watch(gpus=2, on_finding="raise") as watcher:
        net, x = nn.DataParallel(Loss(lambda v: (v.mean(), v.sum())).cuda()), torch.randn(6, 3)
        with torch.no_grad():
            net(x)
        assert verdicts(watcher.report) == [("info", "scalar-gather")] * 2
        (net(x)[0].mean() * torch.inf).backward()  # a GradScaler's first steps overflow
        net(x)[0].mean().backward()
        with torch.no_grad():
            net.eval()(x)
    assert [(found.severity, found.path) for found in watcher.report.findings] == [("info", "output[1]")]


@pytest.mark.parametrize(
    "outside, expected",
    [
        (lambda loss: loss.mean(), []),
        (lambda loss: (loss.mean() + 1) / 1, []),
        (lambda loss: loss, [("info", "scalar-gather")]),
        (lambda loss: loss.sum() / 1, [("info", "scalar-gather")]),
        (lambda loss: loss.sum(), [("error", "gradient-mismatch")]),
    ],
)
def test_a_model_that_runs_on_one_device(outside, expected):
    model = dpaudit.wrap(Loss(torch.mean), replicas=2, on_finding="record")
    outside(model(torch.randn(6, 3))).backward()
    assert verdicts(report := dpaudit.get_report(model)) == expected
    assert report.ok == (not expected)
    assert bool(report.undecided) == (expected == [("info", "scalar-gather")])
    dpaudit.unwrap(model)


def test_on_one_device_a_loss_is_undecided_until_backward_shows_its_reduction():
    model, x = dpaudit.wrap(Loss(torch.mean), replicas=2), torch.randn(6, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loss = model(x)
        assert dpaudit.get_report(model).verdict == "inconclusive"
        loss.mean().backward()
        model.eval()(x)
    assert dpaudit.get_report(model).ok
    with pytest.warns(dpaudit.AuditWarning, match=r"--gpus 2`, or call \.mean\(\)"):
        model(x).backward()
    assert dpaudit.get_report(model).verdict == "inconclusive"
    dpaudit.unwrap(model)


def test_an_ignored_loss_leaves_nothing_undecided():
    model = dpaudit.wrap(Loss(torch.mean), replicas=2, ignore="scalar-gather")
    model(torch.randn(6, 3)).backward()
    assert dpaudit.get_report(model).ok
    dpaudit.unwrap(model)


def test_a_graph_that_gets_no_backward_is_not_kept_alive():
    with dpaudit.watch(gpus=2):
        x = torch.randn(6, 3, requires_grad=True)
        net, alive = nn.DataParallel(Loss(torch.mean).cuda()), weakref.ref(x)
        net(x)
        del x
        gc.collect()
        assert alive() is None


@pytest.mark.gpu
@pytest.mark.parametrize("outside, expected", [(scaled_in_place, []), (torch.mean, [("error", "gradient-mismatch")])])
def test_on_real_replicas(outside, expected):
    net = dpaudit.wrap(nn.DataParallel(Loss(torch.sum).cuda(), [0] * GPUS), on_finding="record")
    outside(net(torch.randn(12, 3).cuda())).backward()
    assert verdicts(dpaudit.get_report(net)) == expected
    dpaudit.unwrap(net)


@pytest.mark.parametrize("samples, expected", [(16, []), (13, [("error", "gradient-mismatch")])])
def test_trainer(samples, expected, tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers", "5")  # 4.49 really divides by the GPUs twice
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, vocab_size=20)
    rows = [dict(input_ids=ids, labels=ids) for ids in torch.randint(20, (samples, 6))]
    with dpaudit.watch(gpus=GPUS, on_finding="record") as watcher:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
        settings = dict(per_device_train_batch_size=2, num_train_epochs=1, save_strategy="no", report_to=[])
        arguments = transformers.TrainingArguments(tmp_path, **settings, gradient_accumulation_steps=2)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        trainer.evaluate()
    assert verdicts(watcher.report) == expected, watcher.report
    assert all("4/3" in found.message for found in watcher.report.findings if found.severity == "error")
