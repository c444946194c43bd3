"""Optimizers, mixed precision, autograd and loaders on virtual GPUs."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.virtual.helpers import devices_of, quiet, small_net

pytestmark = quiet


OPTIMIZERS = [
    *((name, {}) for name in ("Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "ASGD")),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "fused": True}),
    ("AdamW", {"fused": True}),
    ("Adam", {"foreach": False, "amsgrad": True}),
    ("Adam", {"capturable": True}),
    ("LBFGS", {"max_iter": 2}),
]


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS, ids=str)
def test_optimizers_give_the_numbers_of_one_device(name, settings):
    def train(model, device, **settings):
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **settings)

        def loss():
            optimizer.zero_grad()
            value = model(data.to(device)).square().mean()
            value.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
            return value

        for _ in range(3):
            optimizer.step(loss)
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return [parameter.cpu() for parameter in model.parameters()]

    net, data = small_net(), torch.randn(6, 4)
    on_gpus = train(nn.DataParallel(copy.deepcopy(net), [1, 2]).cuda(1), "cuda:1", **settings)
    on_host = train(net, "cpu", **{name: value for name, value in settings.items() if name != "capturable"})
    torch.testing.assert_close(on_gpus, on_host, atol=2e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"fused": True}], ids=str)
def test_a_model_spread_over_gpus(settings):
    first, second = nn.Linear(4, 4).cuda(1), nn.Linear(4, 1).cuda(2)
    parameters = [*first.parameters(), *second.parameters()]
    optimizer, scaler = torch.optim.Adam(parameters, **settings), torch.amp.GradScaler()
    scaler.scale(second(first(torch.randn(3, 4).cuda(1)).cuda(2)).sum()).backward()
    scaler.unscale_(optimizer)
    assert nn.utils.clip_grad_norm_(parameters, 1).device == torch.device("cuda:1")
    scaler.step(optimizer)
    scaler.update()
    assert [optimizer.state[parameter]["exp_avg"].get_device() for parameter in parameters] == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("autocast", "dtype"),
    [
        ("torch.cuda.amp.autocast()", torch.float16),
        ("torch.autocast('cuda')", torch.float16),
        ("torch.amp.autocast(device_type='cuda', dtype=torch.bfloat16)", torch.bfloat16),
        ("torch.autocast('cuda', enabled=False)", torch.float32),
    ],
)
def test_autocast(autocast, dtype):
    layers = [nn.Linear(4, 4), nn.Conv1d(3, 3, 1), nn.MultiheadAttention(4, 2), nn.LSTM(4, 4), nn.GRU(4, 4)]
    linear, convolution, attention, *recurrent = nn.ModuleList(layers).cuda()
    data = torch.randn(2, 3, 4).cuda()
    with eval(autocast):
        assert torch.is_autocast_enabled() == (dtype != torch.float32)
        assert linear(data).dtype == convolution(data).dtype == attention(data, data, data)[0].dtype == dtype
        sum(layer(linear(data))[0].float().sum() + layer(data)[0].float().sum() for layer in recurrent).backward()
        assert linear(data).softmax(-1).dtype == (linear(data) ** 2).sum().dtype == torch.float32
        with torch.autocast("cuda", enabled=False):
            assert linear(data).dtype == torch.float32
    assert linear(data).dtype == torch.float32
    assert (torch.get_autocast_dtype("cuda"), torch.get_autocast_dtype("cpu")) == (torch.float16, torch.bfloat16)


@pytest.mark.parametrize("scaler", ["torch.cuda.amp.GradScaler()", "torch.amp.GradScaler('cuda')"])
def test_the_scaler_skips_a_step_that_overflows(scaler):
    scaler, weight = eval(scaler), nn.Parameter(torch.ones(1).cuda())
    optimizer = torch.optim.SGD([weight], lr=0.5)
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), scaler.get_scale()) == (0.5, 2.0**15)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("settings", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_loaders_pin_memory(settings):
    loader = DataLoader(TensorDataset(torch.arange(6.0)), batch_size=2, shuffle=True, pin_memory=True, **settings)
    batches = [batch for _ in range(2) for (batch,) in loader]
    assert all(batch.is_pinned() and batch.is_cpu for batch in batches)
    assert sum(batch.cuda(non_blocking=True).sum() for batch in batches).item() == 30


def test_kernels_that_only_cuda_has():
    data = torch.rand(2, 2, 8, 8, device="cuda")
    assert nn.functional.avg_pool3d(data.half(), 2).dtype == torch.float16
    with torch.autocast("cuda"):
        assert torch.dot(data[0, 0, 0].half(), data[0, 0, 1]).dtype == torch.float32
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert nn.functional.scaled_dot_product_attention(data, data, data, dropout_p=0.1).is_cuda
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        data.requires_grad_().square().sum().backward()
    torch.testing.assert_close(data.grad, 2 * data)


def test_averaged_copies():
    model = small_net().cuda(1)
    twin = copy.deepcopy(model)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    for _ in range(2):
        average.update_parameters(model)
    with torch.no_grad():
        torch._foreach_lerp_(list(twin.parameters()), list(model.parameters()), 0.1)
    twin.load_state_dict({name: value.cpu() for name, value in model.state_dict().items()})
    assert devices_of([*twin.parameters(), *average.parameters()]) == {"cuda:1"}


def test_gradients_that_hooks_keep_are_on_the_gpu():
    model, kept = small_net().cuda(1), []
    model[2].register_full_backward_hook(lambda module, into, out: kept.extend([*into, *out]))
    model[1].register_backward_hook(lambda module, into, out: kept.append(out[0]))
    data = torch.randn(3, 4, device="cuda:1", requires_grad=True)
    data.register_hook(kept.append)
    model(data).sum().backward()
    assert len(kept) == 4
    assert devices_of([*kept, data.grad, *(gradient.sum() * data for gradient in kept)]) == {"cuda:1"}


def test_a_gradient_penalty():
    def penalty_gradient(model, data):
        (slope,) = torch.autograd.grad(model(data.requires_grad_()).sum(), data, create_graph=True)
        assert slope.device == data.device
        (slope * data).square().sum().backward()
        return next(model.parameters()).grad.cpu()

    net, data = small_net(), torch.randn(6, 4)
    on_gpus = penalty_gradient(nn.DataParallel(copy.deepcopy(net).cuda()), data.cuda())
    torch.testing.assert_close(on_gpus, penalty_gradient(net, data))


def test_a_custom_function():
    class Halve(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, tensor):
            assert tensor.dtype == torch.float32
            return tensor / 2

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, grad):
            assert grad.is_cuda
            return grad * torch.full(grad.shape, 0.5, device=grad.device)

    data = torch.ones(2, device="cuda", dtype=torch.half, requires_grad=True)
    with torch.autocast("cuda"):
        Halve.apply(data).sum().backward()
    assert data.grad.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("own_seed", [True, False])
def test_activation_checkpoints_repeat_their_dropout(reentrant, own_seed):
    if own_seed:
        torch.cuda.manual_seed_all(7)
    data = torch.ones(40, device="cuda:1", requires_grad=True)
    output = checkpoint(lambda x: nn.functional.dropout(x * torch.ones(40).to(x.device)), data, use_reentrant=reentrant)
    output.sum().backward()
    assert torch.equal(data.grad, output)


def test_a_custom_function_saves_tensors_inside_an_activation_checkpoint():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0] * gradient

    data = torch.ones(3, device="cuda:1", requires_grad=True)
    checkpoint(lambda x: Square.apply(x * x), data, use_reentrant=False).sum().backward()
    assert data.grad.tolist() == [4, 4, 4]


def test_lazy_and_parametrised_modules():
    model = nn.Sequential(nn.LazyLinear(4), nn.utils.spectral_norm(nn.Linear(4, 4)), nn.LazyBatchNorm1d()).cuda(1)
    model(torch.randn(3, 2).cuda(1)).sum().backward()
    assert devices_of([*model.parameters(), *model.buffers()]) == {"cuda:1"}


def _shifted(x: torch.Tensor, device: torch.device):
    return {"sum": x + torch.ones(2, device=device), "autocast": torch.tensor(torch.is_autocast_enabled())}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch no longer has TorchScript")
def test_scripted_code():
    data, file = torch.randn(6, 4).cuda(), io.BytesIO()
    net = small_net().cuda()
    scripted = torch.jit.script(net)
    torch.jit.save(scripted, file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()), map_location="cuda")
    with torch.no_grad():
        for model in (scripted, torch.jit.trace(net, data), loaded, nn.DataParallel(scripted)):
            torch.testing.assert_close(model(data), net(data))
        assert torch.jit.script(_shifted)(data[:, :2], data.device)["sum"].is_cuda


def test_compiled_models_run_uncompiled(watcher):
    model = torch.compile(small_net().cuda(), mode="reduce-overhead", fullgraph=True)
    assert model(torch.ones(1, 4).cuda()).is_cuda
    assert "_orig_mod.0.weight" in model.state_dict()
    assert [skip.what for skip in watcher.report.not_checked] == ["torch.compile"]


def test_a_compiled_function_is_listed_only_once_it_is_called(watcher):
    double = torch.compile(dynamic=True)(lambda x: 2 * x)
    assert not watcher.report.not_checked
    assert double(torch.ones(1).cuda()).is_cuda
    assert [skip.what for skip in watcher.report.not_checked] == ["torch.compile"]


def test_a_data_parallel_built_from_torchs_parts():
    from torch.nn.parallel._functions import Broadcast, Scatter
    from torch.nn.parallel.parallel_apply import parallel_apply

    net, data = small_net().cuda(), torch.randn(6, 4).cuda()
    chunks = Scatter.apply([0, 1, 2], [1, 2, 3], 0, data)
    outputs = parallel_apply(nn.parallel.replicate(net, [0, 1, 2]), chunks)
    assert [(len(output), output.get_device()) for output in outputs] == [(1, 0), (2, 1), (3, 2)]
    torch.testing.assert_close(nn.parallel.gather(outputs, -1), net(data).cpu())
    sum(twin.sum().cuda(0) for twin in Broadcast.apply([0, 1, 2], net[0].bias)).backward()
    assert net[0].bias.grad.tolist() == [3] * 8
