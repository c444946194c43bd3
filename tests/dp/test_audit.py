"""audit and assert_parallel_safe: options, bad input, subclasses and the sweep."""

import pickle
import queue
import threading
from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn

import dpaudit
from tests.dp.models import Classifier, Net, build_case, loud


def loss_model():
    return Net(lambda self, x: {"loss": self.head(x).mean(), "aux": x.sum()}, head=nn.Linear(5, 2))


def test_the_time_major_lstm():
    report = dpaudit.audit(Classifier(), torch.randn(6, 10, 2), replicas=3)
    (given,), (output,), (finding,) = report.inputs, report.outputs, report.findings
    assert (given.path, given.chunks, given.batch_dim) == ("args[0]", ((2, 10, 2),) * 3, 1)
    assert (output.shape, output.one_device_shape) == ((30, 10), (10, 10))
    assert (finding.rule, finding.path, finding.module) == ("non-batch-split", "args[0]", "lstm")
    assert finding.location.source == "_, (last, _) = self.lstm(x)"
    assert dpaudit.audit(Classifier(batch_first=True), torch.randn(10, 6, 2), replicas=3).ok


def test_a_data_parallel_without_gpus_has_its_dim_assumed():
    model = nn.DataParallel(Classifier(), dim=1)
    report = dpaudit.audit(model, torch.randn(6, 10, 2))
    assert report.calls[0].dim_assumed == ("assumed" in str(report)) == (not torch.cuda.is_available())
    assert loud(dpaudit.audit(model, torch.randn(6, 10, 2), dim=1)) == ["unexpected-concat"]


@pytest.mark.parametrize("declared", [1, (1,), {"x": 1}, -2])
def test_declared_axes(declared):
    report = dpaudit.audit(Classifier(), torch.randn(6, 10, 2), batch_dims=declared)
    assert (report.inputs[0].batch_dim, report.inputs[0].batch_dim_source) == (1, "declared")
    assert loud(report) == ["non-batch-split"]


def test_declaring_the_split_axis_turns_a_wrong_split_into_mixing():
    given = build_case("attention_across_samples", "faulty")
    assert loud(dpaudit.audit(**given, batch_dims=0)) == ["cross-sample-op"]


def test_a_declared_axis_that_does_not_matter_is_only_a_remark():
    report = dpaudit.audit(nn.Linear(2, 2), torch.randn(6, 4, 2), batch_dims=1)
    assert report.ok and [finding.rule for finding in report.findings] == ["non-batch-split"]


@pytest.mark.parametrize(
    "ignore, left",
    [
        ((), ["output['loss']"]),
        ("scalar-gather", []),
        (["scalar-gather:*loss*"], ["output['aux']"]),
        (['scalar-gather:output["loss"]'], ["output['aux']"]),
        ("biased-mean, scalar-gather", []),
    ],
)
def test_ignore(ignore, left):
    report = dpaudit.audit(loss_model(), torch.randn(4, 5), ignore=ignore)
    assert [finding.path for finding in report.findings] == left


def test_autocast():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        report = dpaudit.audit(model, x)
    assert loud(report) == ["autocast-changed"] and "(tried" in report.findings[0].help
    with torch.autocast("cpu", dtype=torch.float16):
        assert dpaudit.audit(model, x).ok


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_not_compared_without_grad_mode(mode):
    with mode():
        assert dpaudit.audit(**build_case("backward_edits_weight_grad", "faulty")).ok


def test_one_replica_is_no_pass():
    report = dpaudit.audit(Classifier(), torch.randn(6, 10, 2), replicas=1)
    assert report.outputs[0].shape == (10, 10) and report.verdict == "inconclusive"


def test_layer_table_takes_any_arguments():
    model = Net(lambda self, x, names, extra: self.head(x), head=nn.Linear(5, 2), spare=nn.Dropout().eval())
    report = dpaudit.audit(model, (torch.randn(6, 5), ["a"], None), replicas=3, layers=True)
    head = next(layer for layer in report.layers if layer.name == "head")
    assert (head.input_shape, head.output_shape, head.parameters) == ((2, 5), (2, 2), 12)
    assert model.training and not model.spare.training


def test_a_batch_too_large_for_one_device_is_shrunk():
    def forward(self, x):
        if len(x) > 8:
            raise torch.cuda.OutOfMemoryError
        return x.softmax(0) @ x.new_ones(3, 2)

    report = dpaudit.audit(Net(forward), torch.randn(32, 3), replicas=4)
    assert loud(report) == ["cross-sample-op"] and "8 samples" in report.not_checked[0].reason
    assert (report.inputs[0].shape, report.inputs[0].chunks) == ((32, 3), ((8, 3),) * 4)


def test_a_forward_that_calls_a_collective_is_not_run_again(tmp_path, monkeypatch):
    def forward(self, x):
        torch.distributed.all_reduce(x.clone())
        finished.append(True)
        return x

    finished = []
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        report = dpaudit.audit(Net(forward), torch.randn(4, 2))
        assert not finished and "collective" in report.not_checked[0].reason
        Net(forward)(torch.ones(2))
        assert finished
    finally:
        torch.distributed.destroy_process_group()


def test_other_threads_keep_the_real_torch():
    def forward(self, x):
        thread = threading.Thread(target=lambda: seen.put((torch.cuda.device_count(), x.device.type)))
        thread.start()
        thread.join()
        return x

    seen = queue.SimpleQueue()  # a set would be put back
    dpaudit.audit(Net(forward), torch.randn(4, 2), replicas=3)
    assert {seen.get() for _ in range(seen.qsize())} == {(torch.cuda.device_count(), "cpu")}


class ByList(nn.DataParallel):
    """As torch_geometric's: another signature of scatter, and a module that takes what that makes."""

    def forward(self, graphs):
        inputs = self.scatter(graphs, self.device_ids)
        replicas = self.replicate(self.module, self.device_ids[: len(inputs)])
        return self.gather(self.parallel_apply(replicas, inputs, None), self.output_device)

    def scatter(self, graphs, devices):
        step = -(-len(graphs) // len(devices))
        return [
            torch.stack(graphs[at : at + step]).to(f"cuda:{devices[at // step]}") for at in range(0, len(graphs), step)
        ]


class Averaging(nn.DataParallel):
    def gather(self, outputs, device):
        return super().gather(outputs, device).mean()


def test_subclass_with_its_own_scatter():
    graphs = ([torch.randn(5) for _ in range(6)],)
    assert dpaudit.audit(ByList(nn.Linear(5, 2)), graphs, replicas=3).ok
    assert loud(dpaudit.audit(ByList(nn.Sequential(nn.Linear(5, 2), nn.Softmax(0))), graphs)) == ["cross-sample-op"]


def test_subclass_with_its_own_gather():
    model = Averaging(Net(lambda self, x: self.head(x).mean(), head=nn.Linear(5, 2)))
    report = dpaudit.audit(model, torch.randn(6, 5), replicas=3)
    assert report.ok and not report.not_checked, report
    assert loud(dpaudit.audit(model, torch.randn(7, 5), replicas=3)) == ["biased-mean"]


def looped():
    items = [torch.ones(2)]
    items.append(items)
    return (items,)


def nested(depth):
    return (torch.ones(2),) if not depth else (nested(depth - 1),)


@pytest.mark.parametrize(
    "change, error, words",
    [
        (dict(model=lambda x: x), TypeError, "must be a torch.nn.Module, not function"),
        (dict(model=nn.Linear), TypeError, "pass an instance"),
        (dict(model=nn.Linear(2, 2, device="meta")), ValueError, "meta device"),
        (dict(model=nn.Linear(3, 2)), ValueError, "fails on one device too.*shapes"),
        (dict(replicas=0), ValueError, "replicas must be between 1 and 256"),
        (dict(replicas=10**9), ValueError, "between 1 and 256"),
        (dict(replicas="3"), TypeError, "replicas must be an int"),
        (dict(dim=0.5), TypeError, "dim must be an int"),
        (dict(ignore="scalar-gater"), ValueError, "did you mean 'scalar-gather'"),
        (dict(args=looped()), ValueError, r"args\[0\]\[1\] contains itself"),
        (dict(args=nested(100)), ValueError, "nested more than 64"),
        (dict(args=([[0] * 1000] * 1000,)), ValueError, "more than 200,000 parts"),
        (dict(args=UserDict(input=torch.ones(2))), TypeError, "go in kwargs"),
        (dict(kwargs=[1]), TypeError, "kwargs must be a dict"),
        (dict(batch_dims=5), ValueError, r"axis 5, but its shape is \(4, 2\)"),
        (dict(batch_dims=(0, 0)), ValueError, "2 entries"),
        (dict(batch_dims={"z": 0}), ValueError, "forward takes input"),
        (dict(batch_dims="first"), TypeError, "batch_dims must be an int"),
    ],
)
def test_bad_input(change, error, words):
    with pytest.raises(error, match=words):
        dpaudit.audit(**dict(model=nn.Linear(2, 2), args=torch.randn(4, 2)) | change)


def squeezing():
    return Net(lambda self, x: self.head(x).squeeze(), head=nn.Linear(5, 1))


def test_assert_raises_with_the_report():
    with pytest.raises(dpaudit.AuditError, match="non-batch-split") as raised:
        dpaudit.assert_parallel_safe(Classifier(), torch.randn(6, 10, 2))
    assert isinstance(raised.value, AssertionError) and str(raised.value) == str(raised.value.report)
    assert pickle.loads(pickle.dumps(raised.value)).report == raised.value.report


def test_fail_on():
    model, x = loss_model(), torch.randn(8, 5)
    with pytest.raises(dpaudit.AuditError):
        dpaudit.assert_parallel_safe(model, x)
    assert set(loud(dpaudit.assert_parallel_safe(model, x, fail_on="error"))) == {"scalar-gather", "biased-mean"}
    assert not dpaudit.assert_parallel_safe(Classifier(), torch.randn(6, 10, 2), fail_on="never").ok
    with pytest.raises(ValueError, match="fail_on must be one of"):
        dpaudit.assert_parallel_safe(model, x, fail_on="info")


def test_sweep_finds_the_last_batch_of_an_epoch():
    model, x = squeezing(), torch.randn(16, 5)
    assert dpaudit.audit(model, x, replicas=4).ok
    (finding,) = dpaudit.audit(model, x, replicas=4, sweep=True).findings
    assert finding.rule == "squeezed-batch" and "4 replicas with batches of" in finding.notes[-1]
    with pytest.raises(dpaudit.AuditError, match="squeezed-batch"):
        dpaudit.assert_parallel_safe(model, x)


def test_given_settings_bound_the_sweep():
    assert dpaudit.assert_parallel_safe(squeezing(), torch.randn(3, 5), replicas=[2, 4], batch_sizes=[8, 16]).ok
    with pytest.raises(ValueError, match="batch_sizes is empty"):
        dpaudit.assert_parallel_safe(squeezing(), torch.randn(3, 5), batch_sizes=[])


def test_sweep_leaves_out_sizes_that_fail_on_one_device():
    report = dpaudit.assert_parallel_safe(nn.BatchNorm1d(3), torch.randn(8, 3), fail_on="never")
    assert [skip.what for skip in report.not_checked] == ["batches of 1"]


def test_a_correct_model_passes_the_whole_sweep():
    report = dpaudit.assert_parallel_safe(Classifier(batch_first=True, dropout=0.5), torch.randn(5, 6, 2))
    assert not report.findings and not report.not_checked


def test_a_sweep_whose_sizes_are_all_refused_does_not_pass():
    model = Net(lambda self, x: self.layer(x.view(8, 6)), layer=nn.Linear(6, 2))
    report = dpaudit.assert_parallel_safe(model, torch.randn(8, 6), batch_sizes=[32], fail_on="never")
    assert report.verdict == "failed" and report.undecided


def test_a_sweep_resizes_lists_and_arrays_with_the_tensors():
    def forward(self, x, names, weights):
        return x * torch.as_tensor(weights, device=x.device)[:, None] * len(names[0])

    model = dpaudit.DataParallel(Net(forward), in_dims=(0, "items", 0))
    report = dpaudit.assert_parallel_safe(model, (torch.randn(4, 3), list("abcd"), np.arange(4.0)), replicas=2)
    assert not report.not_checked and report.compared.endswith("batches of 1, 3, 4 and 5")

    pooling = Net(lambda self, clouds: torch.stack([cloud.mean(0) for cloud in clouds]).squeeze())
    clouds = [torch.randn(points, 3) for points in (2, 3, 5, 6)]
    with pytest.raises(dpaudit.AuditError, match="squeezed-batch"):
        dpaudit.assert_parallel_safe(dpaudit.DataParallel(pooling, in_dims="items"), (clouds,), replicas=2)


def test_settings_that_were_asked_for_and_not_compared_are_inconclusive():
    def verdict(forward, *args, **settings):
        return dpaudit.assert_parallel_safe(Net(forward), args, fail_on="never", **settings).verdict

    x, count_per_replica = torch.randn(8, 3), torch.full((2,), 8.0)
    assert verdict(lambda self, x, count: x / count, x, count_per_replica, replicas=2) == "passed"
    assert verdict(lambda self, x, count: x / count, x, count_per_replica, replicas=[2, 4]) == "inconclusive"
    assert (
        verdict(lambda self, x: x * (torch.nan if len(x) > 8 else 1), x, replicas=2, batch_sizes=32) == "inconclusive"
    )


def test_the_gradients_of_inputs_are_compared():
    class UnitGradient(torch.autograd.Function):
        @staticmethod
        def forward(context, x, axes):
            context.axes = axes
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient / gradient.norm(dim=context.axes, keepdim=True), None

    model, x = Net(lambda self, x, axes: UnitGradient.apply(x, axes)), torch.randn(4, 3, requires_grad=True)
    (finding,) = dpaudit.audit(model, (x, (0, 1))).findings
    assert (finding.rule, finding.path) == ("gradient-mismatch", "args[0]")
    assert dpaudit.audit(model, (x, 1)).ok and x.grad is None


def test_a_fault_in_the_replicas_is_found_behind_a_scatter_that_raises():
    model = Net(lambda self, x, step: self.head(x) * step.to(next(self.parameters()).dtype), head=nn.Linear(3, 2))
    report = dpaudit.audit(model, (torch.randn(4, 3), torch.tensor(10)))
    assert [finding.rule for finding in report.findings] == ["shared-input-split", "replica-parameters"]
    assert report.inputs[0].batch_dim_source == "measured"


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_strided_nested_input_cannot_be_scattered():
    x = torch.nested.nested_tensor([torch.randn(length, 3) for length in (2, 3)])
    model = Net(lambda self, x: self.head(x).to_padded_tensor(0.0).sum(1), head=nn.Linear(3, 2))
    (finding,) = dpaudit.audit(model, x).findings
    assert finding.severity == "error" and "scatter fails" in finding.message


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch cannot cut or pad a jagged tensor")
def test_a_jagged_input():
    x = torch.nested.nested_tensor([torch.randn(length, 3) for length in (2, 3)], layout=torch.jagged)
    assert dpaudit.audit(Net(lambda self, x: self.head(x).to_padded_tensor(0.0).sum(1), head=nn.Linear(3, 2)), x).ok
