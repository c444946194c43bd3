"""Inputs as people pass them, and forwards that draw random numbers: the finding names the cause, or there is none."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpaudit
from dpaudit.virtual.gpus import VirtualGpus
from tests.dp.models import Classifier, Net, loud, pasted_fix


def blamed(report):
    return [(finding.rule, finding.path) for finding in report.findings if finding.severity != "info"]


class Graphs:
    """Four graphs as one large one. Like torch_geometric's Batch it is callable, and no axis holds its samples."""

    def __init__(self):
        self.x, self.edges = torch.randn(14, 3), torch.tensor([[0, 1, 4, 6, 8, 11, 13], [1, 2, 3, 5, 9, 12, 12]])
        self.graph_of_node = torch.tensor([0] * 3 + [1] * 4 + [2] * 4 + [3] * 3)

    def __call__(self):
        return vars(self).items()


def pooled(self, graphs):
    nodes = self.layer(graphs.x.index_add(0, graphs.edges[1], graphs.x[graphs.edges[0]]))
    return nodes.new_zeros(4, 2).index_add(0, graphs.graph_of_node, nodes)


@pytest.mark.parametrize(
    "forward, more",
    [
        (pooled, ()),
        (lambda self, graphs: pooled(self, graphs).mean(), ()),
        (lambda self, graphs, labels: F.cross_entropy(pooled(self, graphs), labels), (torch.tensor([0, 1, 1, 0]),)),
    ],
)
def test_a_batch_of_graphs_is_an_unsplit_input(forward, more):
    report = dpaudit.audit(Net(forward, layer=nn.Linear(3, 2)), (Graphs(), *more), replicas=2, ignore="scalar-gather")
    assert blamed(report) == [("unsplit-input", "args[0]")], report


@pytest.mark.parametrize("lengths", [(20, 23), (20, 20, 20), (20, 21, 22, 23)])
def test_a_list_of_point_clouds_with_its_count_is_named(lengths):
    def forward(self, clouds, count):
        return torch.stack([self.layer(clouds[index]).amax(0) for index in range(count)])

    clouds = [torch.randn(length, 3) for length in lengths]
    report = dpaudit.audit(Net(forward, layer=nn.Linear(3, 5)), (clouds, len(clouds)), replicas=2)
    assert blamed(report) == [("non-batch-split", "args[0]")], report


def test_a_detectors_lists_of_images_and_targets_are_cut_by_entry():
    def forward(self, images, targets):
        guesses = [self.layer(image.mean((1, 2))) * 1e-3 for image in images]
        errors = [(guess - target["boxes"]).abs().sum(1) for guess, target in zip(guesses, targets, strict=True)]
        return {"boxes": torch.cat(errors).mean(), "objectness": F.softplus(torch.stack(guesses)).mean()}

    images, targets = [torch.rand(3, 8, 8) for _ in range(4)], [{"boxes": torch.rand(n, 4)} for n in (1, 2, 4, 1)]
    report = dpaudit.audit(Net(forward, layer=nn.Linear(3, 4)), (images, targets), replicas=2)
    assert blamed(report)[0] == ("non-batch-split", "args[0]"), report
    assert "in_dims='items', out_dims=0)" in report.findings[0].help


def test_a_list_of_images_is_not_taken_for_a_batch_of_channels():
    def forward(self, images):
        return [{"scores": self.layer(image.mean((1, 2))).clamp(max=-9)} for image in images]

    report = dpaudit.audit(Net(forward, layer=nn.Linear(3, 3)), (list(torch.rand(4, 3, 8, 8)),), replicas=2)
    assert blamed(report) == [("non-batch-split", "args[0]"), ("ungatherable-output", "output")], report


@pytest.mark.parametrize("size", [2, 6, 7])
@pytest.mark.parametrize("repeat", [lambda table: table.expand(2, 7, 3), lambda table: table.repeat(2, 1)])
def test_a_table_repeated_for_each_gpu_passes(repeat, size):
    model = Net(lambda self, x, table: self.layer(x) @ table.view(-1, 3), layer=nn.Linear(3, 7))
    report = dpaudit.audit(model, (torch.randn(size, 3), repeat(torch.randn(7, 3))), replicas=2)
    assert report.ok and not report.not_checked, report


class CollatingParallel(nn.DataParallel):
    """Takes a list of point clouds, and gives each replica the points of its clouds with their cloud's number."""

    def forward(self, clouds):
        chunks = []
        for device, rows in zip(self.device_ids, torch.arange(len(clouds)).chunk(len(self.device_ids)), strict=True):
            chosen = [clouds[row] for row in rows.tolist()]
            numbers = torch.cat([torch.full((len(cloud),), number) for number, cloud in enumerate(chosen)])
            chunks.append((torch.cat(chosen).to(device), numbers.to(device)))
        if len(chunks) == 1:
            return self.module(*chunks[0])
        return self.gather(self.parallel_apply(self.replicate(self.module, self.device_ids), chunks, None), 0)


@pytest.mark.parametrize("lengths, rule", [((3, 9, 4, 2), "scalar-gather"), ((3, 4, 7), "biased-mean")])
def test_a_subclass_that_collates_a_list_has_its_loss_judged_by_samples(lengths, rule):
    def forward(self, points, numbers):
        return points.new_zeros(int(numbers[-1]) + 1, 2).index_add(0, numbers, self.layer(points)).square().mean()

    torch.manual_seed(0)
    clouds = [torch.randn(length, 3) for length in lengths]
    report = dpaudit.audit(CollatingParallel(Net(forward, layer=nn.Linear(3, 2))), (clouds,), replicas=2)
    assert loud(report) == [rule] and not report.not_checked, report
    assert {record.batch_dim_source for record in report.inputs} == {"absent"}


def test_an_operator_with_registered_autograd_trains_on_the_second_gpu():
    """As torchvision's roi_align is, in every detector with two stages."""

    @torch.library.custom_op("dpaudit_tests::scaled", mutates_args=())
    def scaled(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return x * factor

    scaled.register_autograd(
        lambda ctx, gradient: (gradient * ctx.saved_tensors[0], None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    )
    model, x = Net(lambda self, x: scaled(self.layer(x), x), layer=nn.Linear(3, 3)), torch.randn(4, 3)
    with VirtualGpus(2):
        nn.DataParallel(model.cuda())(x).sum().backward()
        torch.testing.assert_close(model.layer.bias.grad.cpu(), x.sum(0))


class ParallelCriterion(nn.DataParallel):
    """Takes the outputs that are on the GPUs already, and scatters only the labels."""

    def forward(self, outputs, labels):
        if len(self.device_ids) < 2:
            return self.module(outputs, labels)
        chunks, _ = self.scatter((labels,), {}, self.device_ids)
        pairs = [(output.to(chunk.device), chunk) for output, (chunk,) in zip(outputs, chunks, strict=True)]
        losses = self.parallel_apply(self.replicate(self.module, self.device_ids), pairs, None)
        return self.gather(losses, self.output_device).mean()


class ThreadedCriterion(ParallelCriterion):
    def parallel_apply(self, replicas, inputs, kwargs):
        losses = {}
        threads = [
            threading.Thread(target=lambda index=index: losses.update({index: replicas[index](*inputs[index])}))
            for index in range(len(replicas))
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [losses[index] for index in sorted(losses)]


@pytest.mark.parametrize("wrapper", [ParallelCriterion, ThreadedCriterion])
@pytest.mark.parametrize("size, expected", [(8, []), (7, ["biased-mean"])])
def test_a_parallel_criterion_is_compared_with_the_loss_of_the_joined_outputs(wrapper, size, expected):
    torch.manual_seed(0)
    args = list(torch.randn(size, 5).chunk(2)), torch.randint(5, (size,))
    report = dpaudit.audit(wrapper(nn.CrossEntropyLoss()), args, replicas=2)
    assert loud(report) == expected and report.verdict != "inconclusive", report


@dataclass
class Denoised(OrderedDict):
    """A dataclass that is also a dict, as the outputs of diffusers are."""

    sample: torch.Tensor = None

    def __post_init__(self):
        self["sample"] = self.sample

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        self.sample = value


def test_an_output_class_that_stores_gathers_generator_is_ungatherable():
    model, x = Net(lambda self, x: Denoised(self.layer(x)), layer=nn.Linear(3, 3)), torch.randn(4, 3)
    report = dpaudit.audit(model, x, replicas=2)
    assert blamed(report) == [("ungatherable-output", "output")], report
    with VirtualGpus(2):
        assert not isinstance(nn.DataParallel(model.cuda())(x).sample, torch.Tensor)
        assert pasted_fix(report, model)(x).sample.shape == (4, 3)


def test_a_dict_of_keyword_arguments_given_as_args_gets_a_hint():
    model, batch = Net(lambda self, x, mask=None: x.exp()), {"x": torch.randn(4, 3)}
    with pytest.raises(TypeError, match="kwargs"):
        dpaudit.audit(model, batch)
    with pytest.raises(ValueError, match=r"args\[0\].*pass it as kwargs"):
        dpaudit.audit(model, (batch,))


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, nothing need be assumed")
def test_a_finding_says_what_was_assumed():
    def notes(*args, **options):
        return " ".join(dpaudit.audit(*args, **options).findings[0].notes)

    model, x = nn.DataParallel(Classifier()), torch.randn(6, 4, 2)
    assert "dim=0 was assumed" in notes(model, x) and "assumed" not in notes(model, x, dim=0)
    norm, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    assert "2 replicas were assumed" in notes(norm, x) and "assumed" not in notes(norm, x, replicas=2)


def numpy_mask(self, x):
    return (self.layer(x) * torch.from_numpy(np.random.rand(*x.shape) < 0.5).to(x)).square().mean()


def shuffled_patches(self, x):
    kept = torch.rand(x.shape, device=x.device).argsort(1)[:, :3]
    return self.layer(x).gather(1, kept).square().mean()


def noise_in_each_expert(self, x):
    chosen, result = self.layer(x)[:, :2].argmax(1), torch.zeros_like(x)
    for expert in range(2):
        rows = x[chosen == expert]
        result[chosen == expert] = rows + torch.from_numpy(np.random.rand(*rows.shape)).to(x)
    return result


def rows_picked_by_numpy(self, x):
    return self.layer(x)[torch.from_numpy(np.random.rand(len(x)) < 0.6).to(x.device)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("forward", [numpy_mask, shuffled_patches, noise_in_each_expert, rows_picked_by_numpy])
def test_draws_that_cannot_be_matched_are_no_finding(forward, seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    report = dpaudit.audit(Net(forward, layer=nn.Linear(8, 8)), torch.randn(12, 8), replicas=3)
    assert set(loud(report)) <= {"scalar-gather"}, report


def test_a_draw_for_the_whole_batch_does_not_hide_a_biased_mean():
    def forward(self, x, labels):
        return F.cross_entropy(self.layer(x) * (1 + np.random.rand()), labels)

    args = torch.randn(4, 8), torch.tensor([0, -100, 1, 2])
    assert loud(dpaudit.audit(Net(forward, layer=nn.Linear(8, 3)), args, replicas=2)) == ["biased-mean"]


@pytest.mark.parametrize("replicas", [2, 3])
def test_a_fresh_language_model_with_flat_rows_is_cut_along_time(replicas):
    def forward(self, tokens, state):
        steps, state = self.rnn(self.table(tokens), state)
        return (self.head(steps) / 100).flatten(0, 1).log_softmax(1), state  # the rows are nearly equal

    model = Net(forward, table=nn.Embedding(9, 4), rnn=nn.GRU(4, 4, 2), head=nn.Linear(4, 9))
    report = dpaudit.audit(model, (torch.randint(9, (5, 8)), torch.zeros(2, 8, 4)), replicas=replicas)
    assert blamed(report) == [("non-batch-split", "args[0]"), ("unexpected-concat", "output[0]")], report
    assert [record.batch_dim for record in report.inputs] == [1, 1]
    assert "move the batch axis of args[1] too" in report.findings[0].help  # batch_first alone leaves it miscut


def test_a_loss_over_pairs_of_equal_labels_mixes_samples():
    def forward(self, x, labels):
        positives = labels[:, None] == labels
        features = self.layer(x)
        return -((features @ features.T).log_softmax(1) * positives).mean()

    batch = torch.randn(8, 3), torch.tensor([0, 1, 1, 0, 0, 0, 1, 0])
    report = dpaudit.audit(Net(forward, layer=nn.Linear(3, 2)), batch, replicas=2)
    assert blamed(report) == [("cross-sample-op", "output")], report


@pytest.mark.parametrize("replicas", [2, 3])
@pytest.mark.parametrize(
    "forward, links",
    [
        (lambda self, x, edges: self.layer(x).index_add(0, edges[1], self.layer(x)[edges[0]]), Graphs().edges),
        (lambda self, x, adjacency: adjacency @ self.layer(adjacency @ x), torch.ones(14, 14).tril()),
    ],
)
def test_a_graph_in_bare_tensors_gets_advice_on_graphs(forward, links, replicas):
    report = dpaudit.audit(Net(forward, layer=nn.Linear(3, 2)), (torch.randn(14, 3), links), replicas=replicas)
    finding = report.findings[0]
    assert "args[1]" in str(finding) and "torch_geometric.nn.DataParallel" in finding.help, report
    assert "needs all of it" not in str(finding)


def test_concatenated_targets_are_not_said_to_be_shared():
    def forward(self, x, targets, lengths):
        steps = self.layer(x).log_softmax(2).transpose(0, 1)
        return F.ctc_loss(steps, targets, torch.full_like(lengths, len(steps)), lengths)

    batch = torch.randn(4, 12, 3), torch.randint(1, 5, (10,)), torch.tensor([4, 3, 2, 1])
    finding = dpaudit.audit(Net(forward, layer=nn.Linear(3, 5)), batch, replicas=2).findings[0]
    assert finding.path == "args[1]" and "pad them to one row per sample" in finding.help, finding
    assert "needs all of it" not in str(finding)


def test_a_count_is_not_said_to_wait_for_backward():
    model = Net(lambda self, x: (self.layer(x).square().sum(), (x > 0).sum()), layer=nn.Linear(3, 2))
    total, count = dpaudit.wrap(model, replicas=2, on_finding="record")(torch.randn(8, 3))
    (total.sum() / count.sum()).backward()
    (entry,) = dpaudit.get_report(model).not_checked
    assert "output[1]" in entry.what and "an integer has no gradient" in entry.reason
