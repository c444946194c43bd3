import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import dpaudit
from tests.ops.helpers import checked, text_of, verdicts
from tests.ops.models import MODELS, mixtral

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("setting", ["cpu", "cuda", "eval", "inference", "bfloat16", "autocast"])
@pytest.mark.parametrize("build", MODELS)
def test_correct_models_pass(build, setting):
    device, dtype = "cpu" if setting == "cpu" else "cuda", torch.bfloat16 if setting == "bfloat16" else torch.float32
    if setting == "bfloat16" and build.__name__ == "recurrent":
        pytest.skip("ctc_loss has no bfloat16 kernel")
    model, kwargs = build()
    model.to(device, dtype).train(setting not in ("eval", "inference"))
    kwargs = {name: value.to(device, dtype if value.is_floating_point() else None) for name, value in kwargs.items()}
    with torch.inference_mode(setting == "inference"), torch.autocast("cuda", enabled=setting == "autocast"):
        report = dpaudit.compare_devices(model, kwargs=kwargs)
    assert report.ok, str(report)
    assert report.verdict != "inconclusive", str(report)


def test_a_library_may_use_what_only_the_gpu_has():
    model, kwargs = mixtral()
    report = dpaudit.compare_devices(model.cuda(), kwargs={name: value.cuda() for name, value in kwargs.items()})
    assert report.ok, str(report)


@contextmanager
def cuda_kernel(name, kernel):
    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, "CUDA")
    try:
        yield
    finally:
        library._destroy()


def strided_argmax(tensor, dim=None, keepdim=False):
    right = tensor.cpu().argmax(dim, keepdim).cuda()
    return right if tensor.is_contiguous() else right + 1


def short_scatter(tensor, dim, index, source):
    return tensor.cpu().scatter(dim, index[:, :-1].cpu(), source.cpu()).cuda()


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_wrong_cuda_kernels_are_named_with_their_lines(device):
    def model(scores):
        values, indices = scores.topk(3)
        sparse = torch.zeros_like(scores).scatter(1, indices, values)
        return sparse.argmax(), scores[:, 2].argmax()

    with cuda_kernel("argmax", strided_argmax), cuda_kernel("scatter.src", short_scatter):
        scatter, argmax = dpaudit.compare_devices(model, torch.randn(5, 8, device=device)).findings
    assert verdicts([scatter, argmax]) == [("device-mismatch", "error")] * 2
    assert "scatter(1, indices, values)" in scatter.location.source
    assert "strides (8,), storage offset 2" in text_of(argmax)


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_small_view_of_gigabytes_keeps_its_layout(device, tmp_path):
    view = torch.empty(151, 4_800_000, device=device)[:, 7].copy_(torch.randn(151))
    assert verdicts(dpaudit.compare_devices(torch.argmax, view).findings) == [("large-tensor", "info")]
    with cuda_kernel("argmax", strided_argmax):
        report = dpaudit.compare_devices(torch.argmax, view, save_repro=tmp_path)
    assert "strides (4800000,)" in text_of(report.findings[0])
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 20_000


def test_the_saved_script_shows_a_real_difference(tmp_path):
    half = torch.randn(6, 2)
    args = (torch.cat([half, half], 1), torch.randn(6, 1))
    dpaudit.compare_devices(torch.linalg.lstsq, args, save_repro=tmp_path)
    run = subprocess.run([sys.executable, *tmp_path.glob("*.py")], capture_output=True, text=True)
    assert (run.returncode, run.stdout[:39]) == (1, "output 0 differs between cpu and cuda: "), run.stderr


def test_work_on_the_host_is_not_held_against_a_model_on_the_gpu():
    report = dpaudit.compare_devices(lambda x: torch.histogram((x * 2).cpu()).hist, torch.randn(9, device="cuda"))
    assert not report.findings


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_lengths_that_belong_on_the_device_move_with_the_data(device):
    data, lengths = torch.rand(5, device=device, requires_grad=True), torch.tensor([2, 3], device=device)
    report = dpaudit.compare_devices(torch.segment_reduce, (data, "max"), {"lengths": lengths})
    assert not report.findings and not report.not_checked


def test_checks_follow_backward_into_the_gpus_thread():
    x = torch.ones(3, device="cuda", requires_grad=True)
    x.register_hook(lambda grad: grad[torch.tensor([0, 3, 1], device="cuda")])
    (finding,), error = checked(lambda: (x * 2).sum().backward())
    assert isinstance(error, IndexError) and "backward" in text_of(finding)
    assert torch.ones(3, device="cuda").sum().item() == 3


def test_cuda_graphs_can_be_captured_under_the_checks():
    table, ids, graph = nn.Embedding(5, 2).cuda(), torch.tensor([1, 4], device="cuda"), torch.cuda.CUDAGraph()

    def capture():
        with torch.no_grad(), torch.cuda.graph(graph):
            return table(ids)

    findings, result = checked(capture)
    graph.replay()
    assert not findings and torch.equal(result, table(ids))
