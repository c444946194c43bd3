"""What CUDA refuses, and what becomes of a refusal. With a GPU, CUDA itself is held to the same table."""

import subprocess
import sys
import threading
import traceback
import warnings
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import dpaudit
from tests.virtual.helpers import without_gpu


def amp(compute, dtype=None):
    with torch.autocast("cuda", dtype):
        return compute()


def without_cudnn(compute):
    with torch.backends.cudnn.flags(enabled=False):
        return compute()


def attend(backend, query):
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
        return F.scaled_dot_product_attention(query, query, query)


def gradient(layer, x):
    layer(x := x.clone().requires_grad_())[0].sum().backward()
    return x.grad


def penalty(layer, x):
    (grad,) = torch.autograd.grad(layer(x := x.clone().requires_grad_())[0].sum(), x, create_graph=True)
    grad.square().sum().backward()
    return grad


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, backward):
        ctx.compute = backward
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return ctx.compute(grad), None


def through(backward, x):
    """The loss is on the host, so the gradient comes from there."""
    Custom.apply(x := x.clone().requires_grad_(), backward).cpu().sum().backward()
    return x.grad


def hooked(hook, x):
    x = x.clone().requires_grad_()
    x.register_hook(hook)
    x.cpu().sum().backward()
    return x.grad


def first_batch(data, **options):
    return next(iter(DataLoader(TensorDataset(data), **options)))[0]


FOREIGN, UNSUPPORTED = "foreign-tensor", "unsupported-on-cuda"
# g is a (4, 4) matrix on the GPU and h its twin on the host. Each row has the rule, or the result's device and dtype.
TABLE = {
    "g.clamp(min=h[0, 0])": FOREIGN,
    "F.mse_loss(g[0, 0], h[0, 0])": FOREIGN,
    "torch.addcmul(g, h[0, 0], g)": FOREIGN,
    "torch.addcmul(g, g, tensor2=h[0, 0])": "cuda float32",
    "torch.add(h, h, alpha=g[0, 0])": "cpu float32",
    "h.sum(g[0, 0].long() * 0)": "cpu float32",
    "nn.utils.rnn.pad_sequence([g, h])": "cuda float32",
    "g.tensor_split(torch.tensor([1]).cuda())[0]": FOREIGN,
    "torch.meshgrid(g[0], h[0], indexing='ij')[0]": FOREIGN,
    "h.clone().__setitem__(torch.arange(2).cuda(), h[:2]) or h": "cpu float32",
    "(g.requires_grad_() * 2).backward(h)": FOREIGN,
    "torch.autograd.grad(g.requires_grad_() * 2, g, h)[0]": FOREIGN,
    "torch.sparse.FloatTensor(torch.zeros(1, 4).long().cuda(), g[0], (4,)).to_dense() + g[0]": "cuda float32",
    "torch.from_dlpack(g) + torch.from_dlpack(torch.to_dlpack(g))": "cuda float32",
    "g.new(h)": FOREIGN,
    "g.clone().__setitem__([0, 1], h[:2])": FOREIGN,
    "torch.randn(2, device='cuda', generator=torch.Generator())": FOREIGN,
    "torch.multinomial(g, 1, generator=torch.Generator())": FOREIGN,
    "torch.randn(2, device='cuda', generator=torch.cuda.default_generators[0])": "cuda float32",
    "first_batch(h, shuffle=True, generator=torch.Generator('cuda'))": FOREIGN,
    "torch.set_rng_state(torch.get_rng_state().cuda())": FOREIGN,
    "torch.cuda.FloatTensor(h)": FOREIGN,
    "first_batch(g, pin_memory=True)": UNSUPPORTED,
    "first_batch(g, num_workers=1, multiprocessing_context='fork')": UNSUPPORTED,
    "first_batch(h, num_workers=1, multiprocessing_context='fork')": "cpu float32",
    "g.long() @ g.long()": UNSUPPORTED,
    "h.long() @ h.long()": "cpu int64",
    "F.avg_pool2d(g.long()[None], 2)": UNSUPPORTED,
    "torch.cdist(g.half(), g.half())": UNSUPPORTED,
    "nn.LayerNorm(4).cuda()(g.half())": UNSUPPORTED,
    "torch.histogram(g, 2)[0]": UNSUPPORTED,
    "torch.histc(g.long(), 2, 0, 1)": "cuda int64",
    "torch.fft.rfft(g.half())": "cuda complex32",
    "torch.fft.irfft(torch.fft.rfft(g.half()))": "cuda float16",
    "torch.fft.rfft(g.half(), 3)": UNSUPPORTED,
    "attend('FLASH_ATTENTION', g.repeat(1, 1, 1, 2))": UNSUPPORTED,
    "attend('EFFICIENT_ATTENTION', g.repeat(1, 1, 1, 2))": "cuda float32",
    "amp(lambda: g @ g)": "cuda float16",
    "amp(lambda: h @ h)": "cpu float32",
    "amp(lambda: torch.einsum('ij,jk', g, g), torch.bfloat16)": "cuda bfloat16",
    "amp(lambda: torch.cdist(g.half(), g.half()))": "cuda float32",
    "amp(lambda: F.normalize(g.half()))": "cuda float32",
    "amp(lambda: F.interpolate(g.half()[None], scale_factor=2, mode='area'))": "cuda float16",
    "amp(lambda: nn.MultiheadAttention(4, 1).cuda()(g, g, g)[1])": "cuda float32",
    "amp(lambda: torch.dot(g[0], g[0].half()))": "cuda float32",
    "amp(lambda: torch.ops.aten.mm(g, g.half()))": "cuda float16",
    "amp(lambda: nn.GRU(4, 2).cuda()(g)[0], torch.bfloat16)": "cuda float16",
    "amp(lambda: torch.linalg.inv(g @ g))": UNSUPPORTED,
    "amp(lambda: F.binary_cross_entropy(g, g))": UNSUPPORTED,
    "gradient(nn.LSTM(4, 2).cuda(), g)": "cuda float32",
    "gradient(nn.LSTM(4, 2).cuda().eval(), g)": UNSUPPORTED,
    "without_cudnn(lambda: gradient(nn.LSTM(4, 2).cuda().eval(), g))": "cuda float32",
    "penalty(nn.GRU(4, 2).cuda(), g)": UNSUPPORTED,
    "without_cudnn(lambda: penalty(nn.GRU(4, 2).cuda(), g))": "cuda float32",
    "nn.GRU(4, 4, 4).cuda()(g, g.T)[0]": UNSUPPORTED,
    "through(lambda grad: grad * torch.ones(4, device=grad.device) * g, g)": "cuda float32",
    "through(lambda grad: grad * h, g)": FOREIGN,
    "through(lambda grad: torch.ones(4, 4), g)": FOREIGN,
    "hooked(lambda grad: grad * g, g)": "cuda float32",
    "hooked(lambda grad: grad * h, g)": FOREIGN,
    "hooked(lambda grad: grad.cpu(), g)": FOREIGN,
    "torch.nested.nested_tensor([h, h[:1]], device='cuda')": "cuda float32",
}


def outcome_of(code):
    h = torch.rand(4, 4)
    try:
        result = eval(code, {**globals(), "h": h, "g": h.cuda()})
    except (RuntimeError, TypeError):
        return "raises"
    return f"{result.device.type} {str(result.dtype).removeprefix('torch.')}"


@without_gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("code", "expected"), TABLE.items())
def test_virtual_gpus_follow_the_table(watcher, code, expected):
    is_refused = expected in (FOREIGN, UNSUPPORTED)
    assert outcome_of(code) == ("raises" if is_refused else expected)
    findings = [(finding.rule, finding.severity, bool(finding.help)) for finding in watcher.report.findings]
    assert findings == [(expected, "error", True)] * is_refused
    assert all(finding.location.file in (__file__, "<string>") for finding in watcher.report.findings)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("code", "expected"), TABLE.items())
def test_cuda_follows_the_table(code, expected):
    assert outcome_of(code) == ("raises" if expected in (FOREIGN, UNSUPPORTED) else expected)


def severities(watcher):
    return [finding.severity for finding in watcher.report.findings]


def mix():
    return torch.ones(2).cuda() + torch.ones(2)


def test_a_refusal_that_the_script_handles_is_info(watcher):
    try:
        mix()
    except RuntimeError:
        assert severities(watcher) == ["error"]
        torch.ones(2).cuda() + 1
    assert severities(watcher) == ["info"]
    assert watcher.report.ok


@pytest.mark.parametrize(("falls_back", "severity"), [(True, "info"), (False, "error")])
def test_dropping_every_batch_is_no_handling(watcher, falls_back, severity):
    for _ in range(3):
        try:
            mix()
        except RuntimeError:
            if falls_back:
                torch.ones(2).cuda() + 1
    torch.ones(2).cuda().cpu()
    assert severities(watcher) == [severity]


@without_gpu
@pytest.mark.parametrize("falls_back, severity", [(False, "error"), (True, "info")])
def test_a_missing_kernel_counts_if_it_keeps_the_script_from_training(watcher, falls_back, severity):
    weight, counts = torch.ones(2, 2).cuda().requires_grad_(), torch.ones(2, 2, dtype=torch.long).cuda()

    def square():
        with suppress(RuntimeError if falls_back else ()):
            return counts @ counts
        return counts.float() @ counts.float()

    for _ in range(3):
        with suppress(RuntimeError):
            (weight * square() * square()).sum().backward()
    weight.cpu()
    assert severities(watcher) == [severity]


@pytest.mark.parametrize("refused", [mix, lambda: torch.ones(2).cuda().numpy()])
def test_cleaning_up_on_the_way_out_is_no_handling(refused):
    with pytest.raises(ValueError, match="step failed"), dpaudit.watch(gpus=2, on_finding="record") as watcher:
        try:
            refused()
        except (RuntimeError, TypeError) as error:
            raise ValueError("step failed") from error
        finally:
            torch.ones(2).cuda().cpu()
    assert severities(watcher) == ["error"]


@without_gpu
def test_the_refusals_of_deterministic_algorithms_are_listed_as_not_checked(watcher):
    torch.use_deterministic_algorithms(False)
    assert not watcher.report.not_checked
    torch.use_deterministic_algorithms(True)
    torch.use_deterministic_algorithms(False)
    assert ["deterministic" in skip.what for skip in watcher.report.not_checked] == [True]


def test_trying_numpy_first_is_no_finding(watcher):
    with suppress(TypeError):
        torch.ones(2).cuda().numpy()
    assert severities(watcher) == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_going_on_in_another_thread_is_no_handling(watcher):
    thread = threading.Thread(target=mix)
    thread.start()
    thread.join()
    torch.ones(2).cuda() + 1
    assert severities(watcher) == ["error"]


@without_gpu
def test_a_refusal_in_a_replica_is_one_finding_at_its_line(watcher):
    class Counting(nn.Module):
        def forward(self, x):
            return x @ x.new_ones(3, 3)

    with pytest.raises(NotImplementedError, match="Caught NotImplementedError in replica 0"):
        nn.DataParallel(Counting())(torch.ones(6, 3).long())
    assert [(found.rule, found.location.source) for found in watcher.report.findings] == [
        (UNSUPPORTED, "return x @ x.new_ones(3, 3)")
    ]


def test_what_cannot_be_emulated_is_inconclusive_unless_the_script_does_without(watcher):
    with suppress(NotImplementedError):
        torch.cuda.CUDAGraph()
    assert (watcher.report.verdict, watcher.report.findings) == ("inconclusive", ())
    torch.ones(2).cuda() + 1
    assert [(skip.what, skip.kind) for skip in watcher.report.not_checked] == [("CUDA graphs", "limit")]


def test_a_traceback_has_none_of_our_frames(watcher):
    with pytest.raises(RuntimeError) as caught:
        mix()
    names = [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]
    # Python 3.10 takes the traceback from before it was changed.
    assert names[1:] == ["mix"] or sys.version_info < (3, 11)


def test_python_prints_none_of_our_frames(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\nmodel = torch.nn.DataParallel(torch.nn.Linear(3, 2).cuda())\nmodel(torch.ones(4, 2))\n"
    )
    command = [sys.executable, "-m", "dpaudit", "run", "--gpus", "2", str(script)]
    errors = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300).stderr
    files = [line.split('"')[1] for line in errors.splitlines() if line.startswith('  File "')]
    assert files[0] == str(script)
    assert "Caught RuntimeError in replica 0 on device 0" in errors
    assert not [file for file in files if file.startswith(dpaudit.__path__[0])]


def test_warnings_point_at_each_of_the_users_lines(watcher):
    x = torch.ones(2, 1).cuda()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        for _ in range(2):
            F.mse_loss(x, x[:, 0])
            F.mse_loss(x, x[:, 0])
    assert [(warning.filename, warning.lineno - seen[0].lineno) for warning in seen] == [(__file__, 0), (__file__, 1)]
