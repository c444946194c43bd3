"""Stand-ins for the kernels that exist only on a GPU."""

import importlib.util
import sys
from types import ModuleType

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dpaudit
from dpaudit.core.imports import patched_on_import
from dpaudit.report import terminal
from dpaudit.virtual import flash_attention
from dpaudit.virtual import stand_ins as stand_in_module
from dpaudit.virtual.stand_ins import StandIn
from tests.virtual.helpers import without_gpu

pytestmark = without_gpu


def test_a_stand_in_runs_only_on_virtual_gpus_and_is_listed_once_it_has(monkeypatch):
    monkeypatch.setitem(sys.modules, "somelib", library := ModuleType("somelib"))
    library.double = lambda x: "on a GPU"
    stand_in = StandIn("somelib's double", "a product")
    double = stand_in.listed(lambda original, x: 2 * x)
    with patched_on_import([("somelib", "double", stand_in_module.without_gpu(double))]):
        assert library.double(1) == "on a GPU"
        with dpaudit.watch(gpus=1) as watcher:
            assert watcher.report.not_checked == ()
            assert [library.double(1), library.double(2)] == [2, 4]
    assert watcher.report.ok
    assert "stand-ins for GPU kernels\n  - somelib's double: a product ran in its place" in str(watcher.report)
    assert "stand-ins ran for somelib's double" in terminal.log_text(watcher.report, brief=True)


def not_installed(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is not None, reason=f"{package} is installed")


def stand_ins(watcher):
    assert watcher.report.ok, watcher.report
    return [skip.what for skip in watcher.report.not_checked]


def attention_by_definition(q, k, v, causal, window_size, softcap, alibi_slopes):
    """One query and one head at a time."""
    result = torch.zeros(q.shape)
    for query in range(len(q)):
        level = query + len(k) - len(q)
        first = 0 if window_size[0] < 0 else level - window_size[0]
        last = level if causal else len(k) if window_size[1] < 0 else level + window_size[1]
        keys = torch.tensor([key for key in range(len(k)) if first <= key <= last], dtype=torch.long)
        for head in range(q.size(1)):
            shared = head // (q.size(1) // k.size(1))
            scores = k[keys, shared].float() @ q[query, head].float() / q.size(2) ** 0.5
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            scores = scores if alibi_slopes is None else scores - alibi_slopes[head] * (keys - level).abs()
            result[query, head] = scores.softmax(0) @ v[keys, shared].float()
    return result


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=3),
    st.sampled_from([1, 2, 4]),
    st.fixed_dictionaries(
        {
            "causal": st.booleans(),
            "window_size": st.just((-1, -1)) | st.tuples(st.integers(-1, 2), st.integers(-1, 2)),
            "softcap": st.sampled_from([0.0, 0.5]),
            "alibi_slopes": st.sampled_from([None, torch.tensor([0.5, 0.25, 1.0, 2.0])]),
        }
    ),
)
def test_flash_attention_follows_its_definition(lengths, shared_heads, options):
    queries, keys = zip(*lengths, strict=True)
    q, kv = torch.randn(sum(queries), 4, 8).half(), torch.randn(sum(keys), 2, shared_heads, 8).half()
    starts = [torch.tensor([0, *sizes]).cumsum(0).int() for sizes in (queries, keys)]
    got = flash_attention.flash_attn_varlen_kvpacked_func(q, kv, *starts, 4, 4, **options)
    pairs = zip(q.split(queries), kv.split(keys), strict=True)
    expected = torch.cat([attention_by_definition(query, *both.unbind(1), **options) for query, both in pairs])
    torch.testing.assert_close(got, expected.half(), atol=5e-3, rtol=5e-3)


@not_installed("flash_attn")
def test_a_package_is_supplied_only_to_an_import_that_needs_it():
    with dpaudit.watch(gpus=2, on_finding="record") as watcher:
        assert importlib.util.find_spec("flash_attn") is None
        try:
            import flash_attn
        except ImportError:
            flash_attn = None
        assert flash_attn is None
        from flash_attn import flash_attn_qkvpacked_func, flash_attn_varlen_qkvpacked_func
        from flash_attn.bert_padding import pad_input, unpad_input

        qkv = torch.randn(2, 3, 3, 2, 8, dtype=torch.bfloat16, device="cuda:1", requires_grad=True)
        with torch.autocast("cuda"):
            whole = flash_attn_qkvpacked_func(qkv, causal=True)
        mask = torch.tensor([[1, 1, 1], [1, 1, 0]], device="cuda:1")
        joined, positions, starts, longest, _ = unpad_input(qkv, mask)
        padded = pad_input(flash_attn_varlen_qkvpacked_func(joined, starts, longest, causal=True), positions, 2, 3)
        torch.testing.assert_close(padded, whole * mask[..., None, None])
        padded.sum().backward()
        assert qkv.grad[0].any()
        assert stand_ins(watcher) == ["FlashAttention"]
        with pytest.raises(RuntimeError, match="fp16 and bf16"):
            flash_attn_qkvpacked_func(qkv.float())
    assert [finding.rule for finding in watcher.report.findings] == ["unsupported-on-cuda"]
    assert "flash_attn" not in sys.modules


@not_installed("flash_attn")
@pytest.mark.parametrize("line", ["import flash_attn.ops.triton", "import flash_attn; flash_attn.layers"])
def test_a_part_of_a_supplied_package_that_has_no_stand_in_is_inconclusive(line):
    with pytest.raises((ImportError, AttributeError)), dpaudit.watch(gpus=1, on_finding="record") as watcher:
        exec(line)
    assert watcher.report.verdict == "inconclusive"


def test_transformers_gets_flash_attention_for_padded_and_packed_batches(watcher):
    transformers = pytest.importorskip("transformers", "5")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

    def model(attention):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(vocab_size=9, num_key_value_heads=1, initializer_range=0.5, **sizes)
        return transformers.AutoModel.from_config(config, attn_implementation=attention, dtype=torch.float16).cuda()

    tokens, mask = torch.randint(9, (2, 4)).cuda(), torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]]).cuda()
    flash, eager = model("flash_attention_2"), model("eager")
    got, expected = (net(tokens, mask)[0][mask.bool()] for net in (flash, eager))
    torch.testing.assert_close(got, expected, atol=0.02, rtol=0.02)
    packed = flash(tokens.view(1, 8), position_ids=torch.arange(4).repeat(1, 2).cuda())[0]
    torch.testing.assert_close(packed.view(2, 4, -1), eager(tokens)[0], atol=0.02, rtol=0.02)
    assert stand_ins(watcher) == ["FlashAttention"]


@not_installed("apex")
@pytest.mark.parametrize(
    ("name", "options", "torchs"),
    [("FusedAdam", {}, "AdamW"), ("FusedAdam", {"adam_w_mode": False}, "Adam"), ("FusedSGD", {}, "SGD")],
)
def test_apexs_optimizers_take_torchs_steps(watcher, name, options, torchs):
    import apex

    weights = [torch.arange(3.0, device="cuda:1").requires_grad_() for _ in range(2)]
    fused = getattr(apex.optimizers, name)(weights[:1], lr=0.1, weight_decay=0.3, **options)
    plain = getattr(torch.optim, torchs)(weights[1:], lr=0.1, weight_decay=0.3)
    for weight, optimizer in list(zip(weights, (fused, plain), strict=True)) * 3:
        optimizer.zero_grad()
        weight.sin().sum().backward()
        optimizer.step()
    torch.testing.assert_close(*weights)
    assert stand_ins(watcher) == [f"apex's {name}"]


@not_installed("apex")
def test_apexs_adam_computes_in_float32_where_eps_and_small_squares_would_be_zero(watcher):
    from apex.optimizers import FusedAdam

    weight = torch.ones(2, dtype=torch.float16, device="cuda:1", requires_grad=True)
    weight.grad = weight.new_tensor([0.0, 1e-4])
    FusedAdam([weight], lr=0.25).step()
    assert weight.tolist() == [1.0, 0.75]
