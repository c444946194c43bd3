"""The everyday calls of torch.cuda, and those that are refused."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.virtual.helpers import devices_of, quiet, small_net, without_gpu

pytestmark = quiet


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


def test_the_profiler(capfd):
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        small_net().cuda()(torch.ones(1, 4).cuda())
    assert "aten::linear" in profile.key_averages().table()
    assert "Failed to record" not in capfd.readouterr().err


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
    for host in (torch.FloatTensor, "torch.FloatTensor"):
        torch.set_default_tensor_type(host)
        assert torch.ones(1).is_cpu


def test_threads_see_the_gpus_and_have_their_own_current_one():
    torch.cuda.set_device(2)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: torch.ones(1).cuda()).result().device == torch.device("cuda:0")
    thread = threading.Thread(target=torch.cuda.set_device, args=(1,))
    thread.start()
    thread.join()
    assert torch.cuda.current_device() == 2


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


@without_gpu
def test_a_stream_selects_its_device():
    side = torch.cuda.Stream(device=1, priority=-1)
    with torch.cuda.stream(side):
        assert (torch.ones(1).cuda().get_device(), torch.cuda.current_stream()) == (1, side)
    assert torch.cuda.current_stream(1) == torch.cuda.default_stream(1) != side
    assert torch.cuda.current_device() == 0
    assert torch.Stream("cuda:2").device == torch.device("cuda:2")


@pytest.mark.parametrize("name", ["synchronize", "memory_allocated", "get_device_name", "current_stream"])
def test_the_host_is_no_cuda_device(name):
    with pytest.raises(ValueError, match="Expected a cuda device"):
        getattr(torch.cuda, name)("cpu")


def test_the_build_has_versions():
    assert int(torch.version.cuda.split(".")[0]) >= 11
    assert torch.backends.cudnn.version() >= 8000


def test_copies_between_gpus():
    whole = torch.arange(4).cuda()
    chunks = nn.parallel.comm.scatter(whole, [2, 1])
    assert [tensor.get_device() for tensor in (*chunks, *nn.parallel.comm.broadcast(whole, [0, 1]))] == [2, 1, 0, 1]
    assert torch.equal(nn.parallel.comm.gather(chunks), whole)


def test_a_jagged_tensor_is_where_its_values_are():
    layer = nn.Linear(2, 2).cuda(1)
    output = layer(torch.nested.as_nested_tensor([torch.ones(n, 2).cuda(1) for n in (1, 2)], layout=torch.jagged))
    output.values().sum().backward()
    assert devices_of([output, output.values(), layer.weight.grad]) == {"cuda:1"}
