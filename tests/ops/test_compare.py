"""compare_devices, with the CPU as the second device and wrong kernels planted in it."""

import copy
import random
import runpy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpaudit
from dpaudit.ops.replay import copies
from tests.ops.helpers import argmax_that_ignores_strides, scatter_that_drops_the_last_column, text_of, verdicts
from tests.ops.models import MODELS

MISMATCH, EXPLAINED = ("device-mismatch", "error"), ("device-mismatch", "info")


def only(model, *args, **options):
    (finding,) = dpaudit.compare_devices(model, args, **options).findings
    return finding


def scaled(factor):
    return lambda op, *args, **kwargs: op(*args, **kwargs) * factor


class KeepTop(nn.Module):
    def forward(self, scores):
        values, indices = scores.topk(3)
        return torch.zeros_like(scores).scatter(1, indices, values)


def test_a_wrong_scatter_is_named_with_its_line_and_nothing_after_it(plant):
    plant(scatter=scatter_that_drops_the_last_column)
    finding = only(nn.Sequential(nn.Linear(4, 8), KeepTop(), nn.Linear(8, 2)), torch.randn(5, 4))
    assert verdicts([finding]) == [MISMATCH] and (finding.path, finding.module) == ("scatter", "1")
    assert finding.location.source == "return torch.zeros_like(scores).scatter(1, indices, values)"
    for words in ("differs in 5 entries", "tolerance", "index: shape (5, 3), strides (3, 1), int64"):
        assert words in text_of(finding)


@pytest.mark.parametrize("columns", [8, 4_800_000])
def test_an_argmax_that_errs_only_on_strided_views_gets_the_view(plant, columns):
    plant(argmax=argmax_that_ignores_strides)
    view = torch.empty(151, columns)[:, 7].copy_(torch.randn(151))
    assert not dpaudit.compare_devices(lambda x: x.argmax(), view.contiguous()).findings
    finding = dpaudit.compare_devices(lambda x: x.argmax(), view).findings[0]
    assert verdicts([finding]) == [MISMATCH] and "x.argmax(), view)" in finding.location.source
    assert f"strides ({columns},), storage offset 7" in text_of(finding)


def test_faults_come_in_the_order_of_the_run_and_backward_points_at_its_forward_line(plant):
    def model(x):
        hidden = x.tanh()
        return hidden.exp().cos()

    plant(cos=scaled(1.01), exp=scaled(1.01), tanh_backward=scaled(1.01))
    findings = dpaudit.compare_devices(model, torch.randn(4, requires_grad=True)).findings
    assert [finding.path for finding in findings] == ["exp", "cos", "tanh_backward"]
    assert findings[2].location.source == "hidden = x.tanh()" and "backward" in text_of(findings[2])


def test_a_custom_backward_has_its_own_line(plant):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + x)

        @staticmethod
        def backward(context, gradient):
            return gradient * 2

    plant(mul=scaled(2))
    assert only(Twice.apply, torch.ones(2, requires_grad=True)).location.source == "return gradient * 2"


def test_gradients_of_an_operation_compared_whole(plant):
    def right_values_wrong_gradients(op, *args, **kwargs):
        result = op(*args, **kwargs)
        return 2 * result - result.detach()

    plant(layer_norm=right_values_wrong_gradients)
    assert "its gradient of weight (4,) differs" in text_of(only(nn.LayerNorm(4), torch.randn(3, 4)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_the_tolerance_follows_dtype_and_scale(plant, dtype, scale):
    x = torch.randn(50, dtype=dtype) * scale
    plant(neg=scaled(1 + 2 * torch.finfo(dtype).eps))
    assert not dpaudit.compare_devices(torch.neg, x).findings
    plant(neg=scaled(2 if dtype is torch.bfloat16 else 1.01))
    assert verdicts([only(torch.neg, x)]) == [MISMATCH]


def test_a_masks_fill_value_hides_nothing_and_a_nan_is_a_difference(plant):
    masked = torch.tensor([torch.finfo().min, 0.0, -torch.inf])
    plant(add=lambda op, x, y, **kwargs: op(x, y * 1.1))
    assert verdicts([only(torch.add, masked, torch.ones(3))]) == [MISMATCH]
    plant(add=scaled(torch.nan))
    assert "difference is inf" in text_of(only(torch.add, masked, torch.ones(3)))


@given(size=st.integers(2, 5000), seed=st.integers(0, 99), dtype=st.sampled_from([torch.float32, torch.float64]))
def test_adding_in_another_order_is_no_finding_even_where_the_sum_cancels(plant, size, seed, dtype):
    plant(sum=lambda op, x, **kwargs: op(x.flip(0), **kwargs))
    x = torch.randn(size, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    assert not dpaudit.compare_devices(torch.sum, x - x.mean()).findings


def test_tf32_is_told_apart_only_where_it_is_switched_on(plant):
    def in_tf32(op, x, *args):
        return op(x.half().to(x.dtype), *args)

    plant(convolution=in_tf32)
    model, x = nn.Conv2d(8, 8, 3), torch.randn(2, 8, 9, 9)
    finding = only(model, x)
    assert verdicts([finding]) == [EXPLAINED] and "TF32" in finding.message
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert verdicts([only(model, x)]) == [MISMATCH]
    plant(convolution=scaled(1.05))
    assert verdicts([only(model, x)]) == [MISMATCH]


def test_a_short_accumulator_is_told_apart(plant):
    plant(sum=lambda op, x, **kwargs: op(x) * (1.001 if x.dtype is torch.float32 else 1))
    assert "lower precision" in only(torch.sum, torch.rand(9)).message


def test_random_streams_are_told_apart_and_a_cpu_generator_is_the_fix(plant):
    plant()
    finding = only(nn.Dropout(), torch.ones(9))
    assert verdicts([finding]) == [EXPLAINED] and "random stream" in finding.message
    noisy = dpaudit.compare_devices(lambda x: x + torch.randn(9, generator=torch.Generator()), torch.ones(9))
    assert not noisy.findings
    assert "random stream" in only(lambda: torch.randn(9, generator=torch.Generator())).message


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize(
    ("function", "kernel", "signs"),
    [
        (torch.linalg.svd, "_linalg_svd", (-1, 1, -1)),
        (torch.linalg.qr, "linalg_qr", (-1, -1)),
        (torch.linalg.eigh, "_linalg_eigh", (1, -1)),
        (torch.linalg.eig, "linalg_eig", (1, -1)),
    ],
)
def test_free_signs_are_told_apart_from_a_wrong_decomposition(plant, function, kernel, signs, dtype):
    def times(factors):
        return lambda op, *args, **kwargs: [part * by for part, by in zip(op(*args, **kwargs), factors, strict=True)]

    matrix = torch.randn(4, 4, dtype=dtype)
    plant(**{kernel: times(signs)})
    assert "sign" in only(function, matrix).message
    plant(**{kernel: times((-signs[0], *signs[1:]))})
    assert verdicts([only(function, matrix)]) == [MISMATCH]


def test_an_operation_that_the_gpu_lacks(plant):
    def missing(op, *args):
        raise NotImplementedError("\"addmm_cuda\" not implemented for 'Long'")

    plant(mm=missing)
    finding = only(lambda x: x @ x, torch.ones(2, 2, dtype=torch.long))
    assert verdicts([finding]) == [MISMATCH] and "not implemented on the GPU" in finding.message


def last_of_equals(op, x, *args, **kwargs):
    values, indices = op(x.flip(-1), *args, **kwargs)
    return values, x.shape[-1] - 1 - indices


@pytest.mark.parametrize(
    ("model", "severity"),
    [(lambda x: x.sort().indices, "warning"), (lambda x: x.sort().values, "info"), (lambda x: x[x.argsort()], "info")],
)
def test_a_tie_is_a_warning_only_if_it_reaches_the_output(plant, model, severity):
    plant(sort=last_of_equals)
    assert verdicts([only(model, torch.tensor([1.0, 0.0, 1.0]))]) == [("unspecified-order", severity)]


def test_ties_and_collisions_excuse_no_other_error(plant):
    plant(sort=lambda op, x, *args: (op(x, *args)[0], torch.tensor([1, 0, 0])))
    assert MISMATCH in verdicts(dpaudit.compare_devices(torch.sort, torch.tensor([1.0, 0.0, 1.0])).findings)
    args = (torch.zeros(1, 3), 1, torch.tensor([[0, 0, 2]]), torch.tensor([[1.0, 2.0, 3.0]]))
    plant(scatter=lambda op, x, dim, index, source: op(x, dim, index.flip(1), source.flip(1)))
    assert verdicts([only(torch.scatter, *args)]) == [("unspecified-order", "warning")]
    plant(scatter=scatter_that_drops_the_last_column)
    assert MISMATCH in verdicts(dpaudit.compare_devices(torch.scatter, args).findings)


def test_a_nan_that_is_cast_and_then_masked_out_is_harmless(plant):
    plant(_to_copy=lambda op, x, **kwargs: op(x.nan_to_num(), **kwargs))
    x = torch.tensor([1.0, torch.nan])
    assert verdicts([only(lambda x: x.int(), x)]) == [("invalid-value", "error")]
    assert verdicts([only(lambda x: x.int().masked_fill(x.isnan(), 0), x)]) == [("invalid-value", "info")]


@pytest.mark.parametrize(("filling", "severity"), [(5.0, "info"), (torch.nan, "warning")])
def test_queries_that_see_no_key_are_told_apart(plant, filling, severity):
    def attention(op, q, k, v, mask, *args, **kwargs):
        return op(q, k, v, mask, *args, **kwargs).masked_fill((mask < -1e8).all(-1, keepdim=True), filling)

    plant(scaled_dot_product_attention=attention)
    x, mask = torch.randn(1, 1, 2, 4), torch.tensor([[-1e9, -1e9], [-1e9, 0]])
    finding = only(F.scaled_dot_product_attention, x, x, x, mask)
    assert finding.severity == severity and "masked out" in finding.message


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("build", MODELS)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_correct_models_pass_and_stay_as_they_were(plant, build, inference):
    plant()
    model, kwargs = build()
    before, state = copy.deepcopy(model.train(not inference).state_dict()), torch.get_rng_state()
    with torch.inference_mode(inference):
        report = dpaudit.compare_devices(model, kwargs=kwargs)
    assert report.ok and all("plain dense" in skipped.reason for skipped in report.not_checked), str(report)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state()) and all(parameter.grad is None for parameter in model.parameters())


def test_a_closure_leaves_no_trace_either(plant):
    plant()
    norm, lazy, x = nn.BatchNorm1d(2), nn.LazyLinear(2), torch.ones(3, 2)

    def step(x):
        norm.cache = x * random.random()
        norm(x.add_(1).unsqueeze_(-1)).sum().backward()

    state = random.getstate()
    assert dpaudit.compare_devices(step, x).ok and dpaudit.compare_devices(lazy, x).ok
    assert torch.equal(x, torch.ones(3, 2)) and not norm.running_mean.any() and norm.weight.grad is None
    assert not hasattr(norm, "cache") and random.getstate() == state and lazy.has_uninitialized_params()


def test_the_callers_graph_is_still_usable(plant):
    plant()
    leaf = torch.tensor([-1.0, 2.0], requires_grad=True)
    x = leaf.tanh()
    assert not dpaudit.compare_devices(nn.ReLU(inplace=True), x).not_checked
    x.sum().backward()
    torch.testing.assert_close(leaf.grad, 1 - leaf.tanh() ** 2)


def test_complex_results_are_not_disturbed(plant):
    plant()
    x = torch.randn(3, 3, dtype=torch.complex64)
    expected = torch.linalg.pinv(x)
    assert not dpaudit.compare_devices(lambda: torch.testing.assert_close(torch.linalg.pinv(x), expected)).findings


@pytest.mark.parametrize("whole_storage_bytes", [0, 2**24])
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), max_size=3), st.integers(0, 5), st.booleans())
def test_a_copy_keeps_values_and_layout(monkeypatch, whole_storage_bytes, axes, offset, conjugated):
    monkeypatch.setattr(copies, "WHOLE_STORAGE_BYTES", whole_storage_bytes)
    view = torch.randn(70, dtype=torch.complex64).as_strided([a[0] for a in axes], [a[1] for a in axes], offset)
    view = view.conj() if conjugated else view
    twin = copies.Copier()(view, view.device)
    assert torch.equal(twin, view) and twin.untyped_storage().data_ptr() != view.untyped_storage().data_ptr()
    assert (twin.stride(), twin.storage_offset()) == (view.stride(), view.storage_offset())


def test_the_saved_script_repeats_the_operation_in_its_layout(plant, tmp_path, capsys):
    plant(argmax=argmax_that_ignores_strides)
    view, folder = torch.empty(151, 40_000)[:, 7].copy_(torch.randn(151)), tmp_path / "new"
    finding = only(lambda x: (x.argmax(), x.zero_()), view, save_repro=folder)
    assert str(folder / "repro_1_argmax.py") in text_of(finding)
    assert sum(file.stat().st_size for file in folder.iterdir()) < 20_000
    script = runpy.run_path(str(folder / "repro_1_argmax.py"))
    rebuilt = script["run"]("cpu")["self"]
    assert torch.equal(rebuilt, view) and (rebuilt.stride(), rebuilt.storage_offset()) == ((40_000,), 7)
    assert script["main"]("cpu") == 0

    answers = iter([torch.tensor(1), torch.tensor(2)])
    script["run"].__globals__["OPERATOR"] = lambda *args: next(answers)
    assert script["main"]("cpu") == 1 and "output differs" in capsys.readouterr().out
    assert "repro_2_argmax.py" in text_of(only(torch.argmax, view, save_repro=folder))


@pytest.mark.parametrize(
    ("kernel", "model"),
    [
        ("clamp", lambda x: x.clamp(-torch.inf, 0.5)),
        ("cat", lambda x: torch.cat([x, x.t()])),
        ("index", lambda x: x[:, torch.tensor([1])]),
        ("ones", lambda x: torch.ones(2, dtype=torch.float64)),
        ("layer_norm", nn.LayerNorm(2)),
    ],
)
def test_saved_scripts_run_for_every_kind_of_argument(plant, tmp_path, kernel, model):
    def wrong(op, *args, **kwargs):
        result = op(*args, **kwargs)
        return 2 * result - result.detach() if result.requires_grad else result + 1

    plant(**{kernel: wrong})
    only(model, torch.randn(2, 2) / 100, save_repro=tmp_path)
    assert runpy.run_path(str(next(tmp_path.glob("*.py"))))["main"]("cpu") == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("wrapper", ["compile", "script"])
def test_compiled_and_scripted_models_are_compared(plant, wrapper):
    if wrapper == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    plant(tanh=scaled(2))
    model = (torch.compile if wrapper == "compile" else torch.jit.script)(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    assert only(model, torch.ones(2)).path == "tanh"


def test_the_report_describes_the_call_and_honours_ignore(plant):
    plant(addmm=scaled(2))
    model, x = nn.DataParallel(nn.Linear(3, 2)).cpu(), torch.ones(4, 3)
    report = dpaudit.compare_devices(model, kwargs={"input": x})
    assert (report.calls[0].model, report.calls[0].runner, report.ok) == ("Linear", "devices", False)
    assert [(record.path, record.shape) for record in (*report.inputs, *report.outputs)] == [
        ("kwargs['input']", (4, 3)),
        ("output", (4, 2)),
    ]
    assert dpaudit.Report.from_json(report.to_json()) == report
    assert dpaudit.compare_devices(model, x, ignore="device-mismatch:addmm").ok


def test_an_explained_exception_gives_a_report_even_if_it_is_wrapped_or_ignored(no_gpu):
    def model():
        try:
            return torch.ones(2)[torch.tensor([2])]
        except IndexError as error:
            raise KeyError("lookup failed") from error

    assert only(model).rule == "index-out-of-range"
    assert "rest of the run" in str(dpaudit.compare_devices(model, ignore="index-out-of-range").not_checked)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: dpaudit.compare_devices(3), TypeError, "a module or a function, not int"),
        (lambda: dpaudit.compare_devices(nn.ReLU), TypeError, r"an instance, ReLU\("),
        (lambda: dpaudit.compare_devices(torch.ones, "cuda"), TypeError, r"args=\(value,\)"),
        (lambda: dpaudit.compare_devices(torch.ones, (1,), save_repro=True), TypeError, "path of a folder"),
        (lambda: dpaudit.compare_devices(torch.ones, (1,), save_repro=f"{__file__}/x"), ValueError, "is a file"),
        (lambda: dpaudit.compare_devices(nn.Linear(2, 2), torch.ones(3)), ValueError, "fails on these inputs"),
    ],
)
def test_bad_input_gets_a_clear_error(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
