"""Triton's kernels on virtual GPUs, against torch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dpaudit
from tests.virtual.helpers import without_gpu

triton = pytest.importorskip("triton", "3.4")
tl = pytest.importorskip("triton.language")
libdevice = pytest.importorskip("triton.language.extra.libdevice")

pytestmark = without_gpu


@triton.jit
def centred(x, mask, columns):
    return tl.where(mask, x - tl.sum(x, 0) / columns, 0.0)


@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], key=["columns"])
@triton.jit
def normalize(source, target, columns, eps, BLOCK: tl.constexpr):
    offsets, mask = tl.program_id(0) * columns + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < columns
    x = centred(tl.load(source + offsets, mask, 0.0).to(tl.float32), mask, columns)
    tl.store(target + offsets, libdevice.tanh(x * libdevice.rsqrt((x * x).sum(0) / columns + eps.to(tl.float32))), mask)


@triton.jit
def combine(a, b, elementwise, product, total):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x, y = tl.load(a + offsets), tl.load(b + offsets)
    tl.store(elementwise + offsets, tl.where(x > y, x * y + 2, -x))
    tl.store(product + offsets, tl.dot(x, y))
    tl.store(total + tl.arange(0, 16), tl.sum(x, 1))


def normalized(x):
    normalize[lambda meta: [len(x)]](x, result := torch.empty_like(x), x.size(1), 1e-3)
    return result


@settings(max_examples=12)
@given(st.integers(1, 3), st.integers(1, 8), st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
def test_an_autotuned_kernel_with_calls_and_libdevice(rows, columns, dtype):
    with dpaudit.watch(gpus=2) as watcher:
        x = torch.randn(rows, columns, dtype=dtype, device="cuda")
        expected = nn.functional.layer_norm(x.float(), [columns], eps=1e-3).tanh().to(dtype)
        torch.testing.assert_close(normalized(x), expected)
    assert [skip.what for skip in watcher.report.not_checked] == ["the Triton kernel normalize"]


def test_bfloat16_is_computed_and_rounded_as_in_torch(watcher):
    x, y, elementwise, product = torch.randn(4, 16, 16, dtype=torch.bfloat16, device="cuda")
    combine[(1,)](x, y, elementwise, product, total := x.new_empty(16))
    assert torch.equal(elementwise, torch.where(x > y, x * y + 2, -x))
    torch.testing.assert_close(product, (x.float() @ y.float()).bfloat16())
    torch.testing.assert_close(total, x.sum(1))


def test_a_host_tensor_is_refused(watcher):
    with pytest.raises(ValueError, match="cpu tensor"):
        normalized(torch.ones(2, 2))
    assert [finding.rule for finding in watcher.report.findings] == ["foreign-tensor"]


def test_the_driver_answers_and_the_language_is_left_as_it_was(watcher):
    before = dict(vars(tl)), dict(vars(tl.core)), dict(vars(tl.tensor))
    normalized(torch.ones(2, 2, device=triton.runtime.driver.active.get_active_torch_device()))
    assert (vars(tl), vars(tl.core), dict(vars(tl.tensor))) == before


@triton.jit
def in_assembly(pointer):
    tl.store(pointer, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(pointer)], tl.int32, True, 1))


def test_what_the_interpreter_lacks_is_inconclusive():
    with pytest.raises(triton.TritonError), dpaudit.watch(gpus=1, on_finding="record") as watcher:
        in_assembly[(1,)](torch.ones(1, dtype=torch.int32, device="cuda"))
    assert watcher.report.verdict == "inconclusive"


@pytest.mark.parametrize(("axes", "verdict"), [((0, 1), "passed"), ((1, 0), "failed")])
def test_a_model_with_a_kernel_is_audited(watcher, axes, verdict):
    class Normalizing(nn.Linear):
        def forward(self, x):
            return super().forward(normalized(x.permute(axes).contiguous()).permute(axes))

    nn.DataParallel(Normalizing(4, 2).cuda())(torch.randn(6, 4))
    assert watcher.report.verdict == verdict, watcher.report


@triton.jit
def count(counter):
    tl.store(counter, tl.load(counter) + 1)


def test_the_audits_repetitions_leave_no_trace_of_a_kernels_writes(watcher):
    class Counting(nn.Linear):
        def forward(self, x):
            count[(1,)](self.calls)
            return super().forward(x)

    model = Counting(4, 2)
    model.register_buffer("calls", torch.zeros(1))
    nn.DataParallel(model.cuda())(torch.randn(6, 4))
    assert model.calls.item() == 1
