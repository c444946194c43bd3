"""What training scripts do with their GPUs."""

import copy
import io
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from dpaudit.run.virtual.machine import seen_by_this_thread

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

HAS_GPU = torch.cuda.is_available()
without_gpu = pytest.mark.skipif(HAS_GPU, reason="about the CPU as the backing")


@pytest.fixture(autouse=True)
def nothing_is_found(watcher):
    yield
    assert [finding for finding in watcher.report.findings if finding.severity == "error"] == []


def small_net():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def devices_of(tensors):
    return {str(tensor.device) for tensor in tensors}


def test_questions_about_devices():
    cuda = torch.cuda
    assert (cuda.is_available(), cuda.device_count(), cuda.current_device(), cuda.is_initialized()) == (
        True,
        3,
        0,
        True,
    )
    assert cuda.get_device_name(2) == cuda.get_device_properties("cuda:1").name
    assert cuda.get_device_capability() >= (8, 0)
    assert cuda.is_bf16_supported()
    with cuda.device(2):
        assert torch.ones(1).cuda().device == torch.ones(1, device="cuda").device == torch.device("cuda:2")
        with cuda.device_of(torch.ones(1)), cuda.device(-1):
            assert cuda.current_device() == 2
    cuda.set_device("cuda:1")
    assert nn.Linear(1, 1).cuda().weight.get_device() == 1
    with pytest.raises(ValueError, match="Expected a cuda device"):
        cuda.set_device("cpu")


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="torch is older than torch.accelerator")
def test_accelerator():
    accelerator = torch.accelerator
    assert (accelerator.is_available(), accelerator.device_count()) == (True, 3)
    accelerator.set_device_index(2)
    accelerator.synchronize()
    accelerator.current_stream().synchronize()
    assert accelerator.current_device_index() == torch.cuda.current_device() == 2
    assert torch.ones(1).to(accelerator.current_accelerator()).device == torch.device("cuda:2")
    assert torch.get_device_module() is torch.cuda


def test_memory_statistics():
    cuda = torch.cuda
    cuda.empty_cache()
    cuda.reset_peak_memory_stats(2)
    cuda.reset_max_memory_allocated()
    assert 0 <= cuda.memory_allocated(1) <= cuda.max_memory_allocated("cuda:1") <= cuda.max_memory_reserved(device=1)
    assert cuda.memory_stats(1)["allocated_bytes.all.peak"] >= 0
    assert 0 < cuda.mem_get_info(2)[0] <= cuda.mem_get_info(2)[1]
    assert "memory" in cuda.memory_summary(1, abbreviated=True)


def test_streams_events_and_markers():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    side = torch.cuda.Stream(device=1)
    start.record()
    with torch.cuda.stream(side), torch.cuda.nvtx.range("prefetch"):
        batch = torch.ones(2).pin_memory().cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    batch.record_stream(torch.cuda.current_stream())
    side.wait_event(side.record_event())
    end.record()
    torch.cuda.synchronize(1)
    assert start.elapsed_time(end) > 0
    assert isinstance(side, torch.cuda.Stream)
    assert isinstance(start, torch.cuda.Event)
    assert batch.is_cuda


def test_the_profiler():
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        small_net().cuda()(torch.ones(1, 4).cuda())
    assert "aten::linear" in profile.key_averages().table()


@pytest.mark.parametrize("seed", ["torch.manual_seed", "torch.cuda.manual_seed", "torch.cuda.manual_seed_all"])
def test_seeding_repeats_what_the_gpu_draws(seed):
    def draw(number):
        eval(seed)(number)
        return [*torch.rand(3, device="cuda").tolist(), *nn.Dropout()(torch.ones(20).cuda()).tolist()]

    assert draw(1) == draw(1) != draw(2)
    assert torch.cuda.initial_seed() == 2


def test_seeding_the_gpus_leaves_the_host_alone():
    expected = torch.rand(3, generator=torch.Generator().manual_seed(5))
    torch.manual_seed(5)
    torch.cuda.manual_seed_all(6)
    torch.rand(3, device="cuda")
    assert torch.equal(torch.rand(3), expected)


@without_gpu
def test_with_one_seed_the_numbers_are_those_of_a_cpu_run():
    def draw(device):
        torch.manual_seed(5)
        torch.cuda.manual_seed_all(5)
        return torch.rand(2).tolist(), torch.rand(2, device=device).tolist()

    assert draw("cuda") == draw("cpu")


def test_random_state_is_saved_and_restored():
    states = torch.cuda.get_rng_state_all()
    first = torch.rand(3, device="cuda:1")
    torch.cuda.set_rng_state_all(states)
    with torch.random.fork_rng(devices=[1]):
        torch.rand(3, device="cuda:1")
    assert len(states) == 3
    assert torch.equal(torch.rand(3, device="cuda:1"), first)


@without_gpu
def test_a_real_gpus_random_state_is_accepted():
    draws = []
    for _ in range(2):
        torch.cuda.set_rng_state(torch.arange(16, dtype=torch.uint8))
        draws.append(torch.rand(2, device="cuda").tolist())
    assert draws[0] == draws[1]


def test_generators():
    generator = torch.Generator(device="cuda:1").manual_seed(3)
    first = torch.randn(2, device=generator.device, generator=generator)
    assert first.device == torch.device("cuda:1")
    assert torch.equal(first, torch.empty_like(first).normal_(generator=generator.manual_seed(3)))
    assert all(isinstance(one, torch.Generator) for one in (generator, torch.Generator(), torch.default_generator))


def test_old_tensor_types():
    tensor = torch.autograd.Variable(torch.cuda.FloatTensor(2, 1).fill_(1.0))
    assert tensor.type() == "torch.cuda.FloatTensor"
    assert isinstance(tensor, torch.cuda.FloatTensor)
    assert not isinstance(tensor, torch.cuda.LongTensor)
    assert torch.cuda.sparse.FloatTensor(torch.zeros(1, 1).long().cuda(), tensor[0], torch.Size([2])).is_cuda
    assert not isinstance(tensor.cpu(), torch.cuda.FloatTensor)
    assert nn.Linear(1, 1).type(torch.cuda.DoubleTensor).weight.type() == "torch.cuda.DoubleTensor"


def test_default_device():
    with torch.device("cuda:1"):
        assert devices_of([*small_net().parameters(), torch.tensor([1]), torch.arange(2)]) == {"cuda:1"}
    torch.set_default_device("cuda")
    assert torch.get_default_device() == torch.device("cuda:0")
    nn.DataParallel(small_net())(torch.randn(6, 4)).sum().backward()
    with torch.device("meta"):
        assert torch.ones(1).is_meta
    assert torch.ones(1, device="cpu").is_cpu


def test_default_tensor_type():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    assert torch.ones(1).is_cuda
    torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).is_cpu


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


@pytest.mark.parametrize(
    ("map_location", "expected"),
    [
        (None, ["cuda:1", "cpu", "cuda:1", "cuda:2", "cuda:0"]),
        ("cpu", ["cpu"] * 5),
        ("cuda", ["cuda:0"] * 5),
        (torch.device("cuda:2"), ["cuda:2"] * 5),
        ({"cuda:1": "cuda:0"}, ["cuda:0", "cpu", "cuda:0", "cuda:2", "cuda:0"]),
        (lambda storage, location: storage, ["cpu"] * 5),
        (lambda storage, location: storage.cuda(1), ["cuda:1"] * 5),
    ],
)
def test_loading_puts_tensors_where_cuda_would(map_location, expected):
    shared, file = torch.arange(4.0).cuda(1), io.BytesIO()
    saved = [shared, torch.ones(2), shared[2:], torch.empty(0).cuda(2), torch.eye(2).cuda()]
    torch.save(saved, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=map_location)
    assert [str(tensor.device) for tensor in loaded] == expected
    assert [tensor.tolist() for tensor in loaded] == [tensor.tolist() for tensor in saved]


def test_a_whole_model_is_saved_for_plain_torch_and_resumed(tmp_path):
    model, data, path = nn.DataParallel(small_net()).cuda(), torch.randn(6, 4).cuda(), tmp_path / "model.pt"
    model.register_buffer("edges", torch.eye(2).to_sparse().cuda())
    torch.save({"model": model, "output": model(data).detach()}, path)
    for settings in ({}, {"mmap": True}):
        loaded = torch.load(path, weights_only=False, **settings)
        assert torch.equal(loaded["model"](data), loaded["output"])
        assert loaded["model"].edges.is_cuda
    code = f"import sys, torch; sys.modules['dpaudit'] = None; print(*torch.load({str(path)!r}, weights_only=False))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "model output\n"


def test_pickling_keeps_the_device():
    data = pickle.dumps([torch.ones(2).cuda(1), torch.ones(2)])
    assert devices_of(pickle.loads(data)) == {"cuda:1", "cpu"}
    with seen_by_this_thread(None):
        assert [tensor.tolist() for tensor in pickle.loads(data)] == [[1, 1], [1, 1]]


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


def test_threads_see_the_gpus_and_have_their_own_current_one():
    torch.cuda.set_device(2)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: torch.ones(1).cuda()).result().device == torch.device("cuda:0")
    thread = threading.Thread(target=torch.cuda.set_device, args=(1,))
    thread.start()
    thread.join()
    assert torch.cuda.current_device() == 2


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


def test_cuda_graphs_are_refused_by_name(watcher):
    with pytest.raises(NotImplementedError, match="cannot emulate CUDA graphs"):
        torch.cuda.CUDAGraph()
    assert [skip.what for skip in watcher.report.not_checked] == ["CUDA graphs"]


@without_gpu
def test_a_kernel_without_a_cpu_version_is_refused_by_name():
    library = torch.library.Library("only_gpu", "DEF")
    library.define("blur(Tensor x) -> Tensor")
    library.impl("blur", torch.clone, "CUDA")
    with pytest.raises(NotImplementedError, match="cannot emulate the kernel of blur"):
        torch.ops.only_gpu.blur(torch.ones(1).cuda())


@without_gpu
def test_any_other_cuda_call_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"cannot emulate torch\.cuda\.cudart"):
        torch.cuda.cudart()
