"""Where results appear and which mixes fail. With a GPU, CUDA itself is held to the same table."""

import copy
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.nn.utils import rnn

import dpaudit
from dpaudit.virtual.gpus import VirtualGpus

# g: on the GPU; h: on the host. Suffixes: 0 is 0-d, i an index vector, n a 0-d integer, m a mask.
ON_GPU = """
g + g; g + h0; h0 * g; g0 + h0; g @ g; g.sum(); g.t(); g[0]; g[hi]; g[gi]; g[hm]; g[hn]; g[:hn]; g[:, hi]; g[hi, gi]
h.cuda(); h.to('cuda'); h.to(0); h.to(g); h.type_as(g); h.to(device='cuda:0', dtype=torch.half)
h.to(g.device, torch.half); h.type('torch.cuda.FloatTensor'); h.type(torch.cuda.LongTensor); h.type(g.type())
g.type(torch.long); g.to(float); h.cuda(non_blocking=True); h.to(torch.device(0)); g.double(); g.to(torch.half)
g.to(None); g.data; g.detach(); torch.zeros(2, device='cuda'); torch.zeros(2, device=0)
torch.arange(hn, device=g.device); torch.zeros_like(g); torch.ones_like(h, device='cuda')
torch.tensor([1], device='cuda'); torch.as_tensor(g); torch.as_tensor(h, device='cuda')
torch.as_tensor(np.ones(2), device='cuda'); g.new_zeros(2); g.new_tensor([1]); g.new(2, 2); g.new_full((2,), h0)
torch.cuda.FloatTensor(2, 3); torch.cuda.LongTensor([1, 2]); torch.cuda.FloatTensor(np.ones(2)); torch.nn.Parameter(g)
g.clone().copy_(h); g.clone().fill_(h0); g.view_as(h); g.expand_as(h); g.repeat(hn, 1); torch.where(gm, g, h0)
g.masked_fill(gm, h0); g.clamp(max=1); g.max(1).indices; g.sort()[1]; torch.cat([g, g]); F.embedding(gi, g)
F.cross_entropy(g, gi); F.pad(g, (0, hn)); g.topk(hn)[0]; copy.deepcopy(g); g.to_sparse(); h.to_sparse().cuda()
torch.sparse.mm(h.to_sparse().cuda(), g); g.to_sparse().to_dense(); torch.vmap(torch.sin)(g)
torch.sparse_coo_tensor(gi[None], g[0], (3,)); torch.nn.Linear(2, 2, device='cuda').weight
torch.nn.Linear(2, 2).to(0).bias; torch.nn.Linear(2, 2).to(g).bias
torch.nn.Linear(2, 2, device='meta').to_empty(device='cuda').bias; torch.normal(g, 1)
rnn.pack_padded_sequence(g, hi + 1, enforce_sorted=False).data; torch.func.grad(lambda x: (x * g).sum())(g)
rnn.pad_sequence([g, g]); torch.distributions.Normal(g, 1).sample(); torch._foreach_add([h, g], [h, g])[1]
torch.randn(2, device='cuda', generator=torch.Generator('cuda')); torch.meshgrid(gi, gi, indexing='ij')[1]
torch.einsum('ij,jk', g, g); torch.linalg.norm(g); torch.ops.aten.add(g, g); g.tensor_split(hi)[0]; g ** h0; g > h0
"""
ON_HOST = """
h + h; g.cpu(); g.to('cpu'); g.to(h); g.type_as(h); g.type(torch.FloatTensor); h[gn]; h[:gn]; h.clone().copy_(g)
torch.zeros(gn); torch.arange(gn); torch.tensor([g0, g0]); torch.Tensor([g0]); torch.zeros_like(g, device='cpu')
torch.full((2,), g0); h.repeat(gn, 1); F.pad(h, (0, gn)); h.topk(gn)[0]; h.tril(gn); torch.from_numpy(g.cpu().numpy())
h.pin_memory(); torch.empty(2, pin_memory=True); torch.as_tensor(g, device='cpu')
rnn.pack_padded_sequence(g, hi + 1, enforce_sorted=False).batch_sizes; torch._foreach_add([h, g], [h, g])[0]
rnn.pad_packed_sequence(rnn.pack_padded_sequence(g, hi + 1, enforce_sorted=False))[1]
torch.from_numpy(g.numpy(force=True)); h.clone().fill_(g0); F.one_hot(hi, gn + 1); h.chunk(gn)[0]; h.expand_as(g)
"""
REFUSED = """
g + h; h * g; h + g0; g @ h; g == h; h[gi]; h[gm]; torch.cat([g, h]); torch.stack([g0, h0]); torch.where(hm, g, g)
g.masked_fill(hm, 0); F.embedding(hi, g); F.embedding(gi, h); F.cross_entropy(g, hi); F.linear(h, g)
g.gather(0, hi[None]); g.index_select(0, hi); h0.clone().add_(g0); g.clone().add_(h); torch.equal(g, h)
torch.equal(g0, h0); F.mse_loss(g, h); g.clone().__setitem__(gi, h); torch._foreach_add([g], [h])
rnn.pack_padded_sequence(g, gi + 1, enforce_sorted=False); g.pin_memory(); torch.nn.LSTM(3, 3).cuda()(h)
torch.nn.BatchNorm1d(3)(g); g.clone().scatter_(0, hi[None], 1.0); g.cuda('cpu')
"""
NOT_CONVERTED = "g.numpy(); np.asarray(g); np.array([g0, g0])"


def _rows(text, outcome):
    return [(code.strip(), outcome) for line in text.splitlines() for code in line.split(";") if code.strip()]


TABLE = [
    *_rows(ON_GPU, "cuda:0"),
    *_rows(ON_HOST, "cpu"),
    *_rows(REFUSED, "RuntimeError"),
    *_rows(NOT_CONVERTED, "TypeError"),
]


def outcome_of(code):
    host = {"h": torch.rand(3, 3), "h0": torch.tensor(2.0), "hi": torch.arange(3), "hn": torch.tensor(2)}
    host["hm"] = torch.eye(3, dtype=torch.bool)
    names = {**globals(), "copy": copy, "np": np, "F": F, "rnn": rnn, **host}
    names |= {"g" + name[1:]: tensor.cuda() for name, tensor in host.items()}
    try:
        return str(eval(code, names).device)
    except (RuntimeError, TypeError) as error:
        return type(error).__name__


@pytest.mark.parametrize(("code", "outcome"), TABLE)
def test_virtual_gpus_follow_the_table(watcher, code, outcome):
    assert outcome_of(code) == outcome
    assert watcher.report.ok or outcome == "RuntimeError"


@pytest.mark.gpu
@pytest.mark.parametrize(("code", "outcome"), TABLE)
def test_cuda_follows_the_table(code, outcome):
    assert outcome_of(code) == outcome


@pytest.mark.gpu
def test_the_cpu_can_be_the_backing_beside_a_real_gpu():
    with VirtualGpus(2, "cpu"):
        assert [code for code, outcome in TABLE if outcome_of(code) != outcome] == []


DEVICES = st.sampled_from(["cpu", "cuda:0", "cuda:1", "cuda:2"])
STEPS = st.sampled_from([torch.sin, torch.t, torch.clone, copy.deepcopy, torch.zeros_like, lambda x: x[[1, 0]]])


@given(st.lists(st.one_of(DEVICES, STEPS), max_size=6), DEVICES)
def test_a_tensor_is_where_it_was_last_sent_and_has_the_same_numbers(steps, other):
    expected, device = torch.arange(4.0).view(2, 2), "cpu"
    with dpaudit.watch(gpus=3) as watcher:
        tensor = expected.clone()
        for step in steps:
            if isinstance(step, str):
                tensor, device = tensor.to(step), step
            else:
                tensor, expected = step(tensor), step(expected)
        assert str(tensor.device) == device
        torch.testing.assert_close(tensor.cpu(), expected)
        if other == device:
            tensor + expected.to(other)
        else:
            with pytest.raises(RuntimeError, match=f"two devices, {device} and {other}"):
                tensor + expected.to(other)
    assert watcher.report.ok == (other == device)


def test_a_move_is_a_copy_and_staying_is_not(watcher):
    array = np.zeros(2)
    host = torch.from_numpy(array)
    moved = [host.cuda(), torch.as_tensor(array, device="cuda"), torch.as_tensor(host, device="cuda")]
    array += 1
    assert [tensor.sum().item() for tensor in moved] == [0, 0, 0]
    assert moved[0].cuda() is moved[0].to("cuda:0") is moved[0]
    assert moved[0].to("cuda", copy=True) is not moved[0]


def test_a_move_keeps_a_subclass_and_a_layout(watcher):
    class Image(torch.Tensor):
        pass

    image = torch.rand(1, 3, 2, 2).as_subclass(Image).cuda(1, memory_format=torch.channels_last)
    assert type(image) is Image
    assert image.is_contiguous(memory_format=torch.channels_last)
    assert (image + 1).get_device() == 1


def test_the_finding_says_where_each_tensor_came_from(watcher):
    weights = torch.ones(3).to("cuda:1")
    offsets = torch.arange(3.0)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        weights.exp() + offsets * 2
    (finding,) = watcher.report.findings
    assert (finding.rule, finding.message) == ("foreign-tensor", "add mixes tensors on cuda:1 and cpu")
    assert finding.location.source == "weights.exp() + offsets * 2"
    assert finding.notes[0].endswith('weights = torch.ones(3).to("cuda:1")')
    assert finding.notes[1].endswith("offsets = torch.arange(3.0)")


def test_a_gpu_that_is_not_there_is_named(watcher):
    for use in (torch.ones(1).cuda, torch.cuda.set_device, lambda index: torch.ones(1, device=index)):
        with pytest.raises(RuntimeError, match=r"invalid device ordinal: cuda:3 .* sees 3 GPUs"):
            use(3)
    finding = watcher.report.findings[0]
    assert (finding.rule, finding.severity, "at least 4" in finding.help) == ("unsupported-on-cuda", "error", True)


@pytest.mark.parametrize(("visible", "count"), [("0", 1), ("5, 7", 2), ("0,1,2,3", 3), ("0,-1,2", 1), ("", 0)])
def test_a_script_may_hide_gpus_until_it_has_used_one(watcher, monkeypatch, visible, count):
    if os.environ.get("CUDA_VISIBLE_DEVICES") == visible:
        pytest.skip("the value that was inherited is about the real GPUs")
    torch.manual_seed(0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (torch.cuda.device_count(), torch.cuda.is_available()) == (count, count > 0)
    assert any("CUDA_VISIBLE_DEVICES" in skip.reason for skip in watcher.report.not_checked) == (count < 3)
    with pytest.raises(RuntimeError, match="ordinal" if count else "No CUDA GPUs"):
        torch.ones(1).cuda(count or None)
    assert "numbered from 0" in watcher.report.findings[0].notes[0]
    if count:
        torch.ones(1).cuda()
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert torch.cuda.device_count() == count


def test_gpus_that_are_hidden_from_outside_are_the_real_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with dpaudit.watch(gpus=3):
        assert torch.cuda.device_count() == 3
        assert torch.backends.cudnn.is_available()


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("torch.ones(2)", "tensor([1., 1.], device='cuda:1')"),
        ("torch.ones(1).half()", "tensor([1.], device='cuda:1', dtype=torch.float16)"),
        ("torch.ones((), requires_grad=True)", "tensor(1., device='cuda:1', grad_fn=<ToCopyBackward0>)"),
        ("torch.ones(0, 2)", "tensor([], device='cuda:1', size=(0, 2))"),
    ],
)
def test_printing_shows_the_device(watcher, code, text):
    tensor = eval(code).cuda(1)
    assert repr(tensor) == str(tensor) == text
    assert f"{tensor}" == (text if tensor.dim() else "1.0")


def test_what_is_computed_out_of_sight_from_meta_tensors_is_on_no_gpu(watcher):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    assert Doubled.apply(torch.ones(2, device="meta", requires_grad=True)).device.type == "meta"
