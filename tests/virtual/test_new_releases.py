"""What a release of torch adds to CUDA and to collectives is emulated or reported, and never passes unseen."""

import inspect

import pytest
import torch
import torch.distributed as dist

import dpaudit
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.report.records import NotChecked
from dpaudit.virtual.machine import REFUSAL
from tests.virtual.helpers import without_gpu
from tests.virtual.test_nccl import on_gpus

needs_gather_single = pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="torch has no gather_single")


def calls_without_arguments():
    for package in filter(None, (torch.cuda, getattr(torch, "accelerator", None))):
        for module in filter(None, (package, getattr(package, "memory", None), getattr(package, "random", None))):
            for name, function in vars(module).items():
                is_public = name[0] != "_" and inspect.isfunction(inspect.unwrap(function))
                if is_public and function.__module__.startswith(package.__name__):
                    parameters = inspect.signature(function).parameters.values()
                    if all(parameter.default is not parameter.empty for parameter in parameters):
                        yield module, name


@without_gpu
@pytest.mark.filterwarnings("ignore")
def test_each_call_of_cuda_works_or_makes_the_verdict_inconclusive():
    blamed_on_the_script = {}
    for module, name in list(calls_without_arguments()):
        try:
            with dpaudit.watch(gpus=2, on_finding="record") as watcher:
                getattr(module, name)()
        except Exception as error:
            if watcher.report.verdict != "inconclusive":
                blamed_on_the_script[f"{module.__name__}.{name}"] = error
    assert blamed_on_the_script == {}


@without_gpu
def test_a_call_that_a_later_release_adds_is_named():
    scope = {"__name__": "torch.cuda.memory", "torch": torch}
    exec("def defragment(): torch._C._cuda_defragment()", scope)
    with pytest.raises(AttributeError), dpaudit.watch(gpus=2, on_finding="record") as watcher:
        scope["defragment"]()
    assert watcher.report.verdict == "inconclusive"
    assert [skip.what for skip in watcher.report.not_checked] == ["torch.cuda.memory.defragment"]


def wrapped(call):
    try:
        call()
    except Exception as error:
        raise ValueError("the library could not start") from error


class Calling(torch.nn.Linear):
    def forward(self, x):
        return torch.cuda.get_device_properties(0).tensor_cores


@without_gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "call",
    [
        "torch._C._cuda_getCurrentRawStream(0)",
        "torch._C._cuda_setDevice(0)",
        "torch.cuda.Event(interprocess=True).ipc_handle()",
        "torch.cuda.get_device_properties(0).tensor_cores",
        "torch.cuda.ExternalStream(1)",
        "torch.cuda.MemPool() if hasattr(torch.cuda, 'MemPool') else None",
        "torch.cuda.caching_allocator_alloc(8)",
        "torch.cuda.memory._record_memory_history(max_entries=1)",
        "torch.cuda._sleep(1)",
        "torch.cuda.cudart().cudaProfilerStart()",
        "torch.cuda.nccl.all_reduce([torch.ones(1).cuda()])",
        "torch.UntypedStorage(8, device='cuda')",
        "torch.cuda.FloatStorage(2)",
        "torch.backends.cuda.cufft_plan_cache.clear()",
        "torch.backends.cuda.preferred_blas_library('cublaslt')",
        "torch.ones(2).cuda().share_memory_()",
        "torch.ops.aten.empty.memory_format([1], device=torch.device('cuda'))",
        "torch.cudnn_convolution(*torch.ones(2, 1, 1, 1, 1).cuda(), [0, 0], [1, 1], [1, 1], 1, False, False, False)",
        "__import__('ctypes').CDLL('libcuda.so.1')",
        "__import__('cupy')",
        "wrapped(torch.cuda.CUDAGraph)",
        "wrapped(lambda: torch._C._cuda_setDevice(0))",
        "torch.nn.DataParallel(Calling(1, 1).cuda())(torch.ones(2, 1))",
    ],
)
def test_what_virtual_gpus_lack_is_not_the_scripts_failure(call):
    try:
        with dpaudit.watch(gpus=2, on_finding="record") as watcher:
            eval(call)
    except Exception as error:
        assert isinstance(getattr(error, REFUSAL, None), NotChecked)
        assert watcher.report.verdict == "inconclusive"
    else:
        assert watcher.report.ok


@pytest.mark.parametrize("device", [(), ("cuda",), (torch.device("cuda", 1),)], ids=str)
def test_torchs_event_for_any_accelerator_times_a_virtual_gpu(watcher, device):
    start, end = (torch.Event(*device, enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda.current_stream().record_event(end)
    end.synchronize()
    assert start.elapsed_time(end) >= 0
    assert isinstance(start, torch.Event)
    assert (start.device.type, torch.Event("cpu").device.type) == ("cuda", "cpu")


@pytest.mark.parametrize("mistake", ["torch.cuda.no_such_name()", "torch.cuda.Stream().wait_nothing()"])
def test_the_scripts_own_mistake_is_not_taken_for_a_limit(mistake):
    with pytest.raises(AttributeError), dpaudit.watch(gpus=2, on_finding="record") as watcher:
        eval(mistake)
    assert not watcher.report.not_checked


@pytest.mark.skipif(not hasattr(getattr(torch, "accelerator", None), "random"), reason="no torch.accelerator.random")
def test_the_accelerators_rng_state_is_cudas(watcher):
    torch.cuda.manual_seed(7)
    assert torch.accelerator.random.initial_seed(1) == 7
    state = torch.accelerator.random.get_rng_state()
    drawn = torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(3, device="cuda"), drawn)
    assert len(torch.accelerator.random.get_rng_state_all()) == 3


@pytest.mark.parametrize("module", [torch.backends.mps, torch.xpu], ids=["mps", "xpu"])
def test_a_laptops_own_accelerator_is_hidden_only_by_virtual_gpus(module, monkeypatch):
    monkeypatch.setattr(module, "is_available", lambda: True)
    with dpaudit.watch(gpus=2):
        assert not module.is_available()
    with dpaudit.watch():
        assert module.is_available()


def test_each_collective_operator_has_a_known_operation():
    assert private_c10d.collective_operators().keys() <= private_c10d.KNOWN_OPERATIONS.keys()


def test_an_unknown_collective_operator_is_observed_under_its_own_name():
    library = torch.library.Library("c10d", "FRAGMENT")
    library.define("all_shuffle_(Tensor[] tensors, __torch__.torch.classes.c10d.ProcessGroup process_group) -> ()")
    try:
        assert private_c10d.collective_operators()["all_shuffle_"] == "all_shuffle"
    finally:
        library._destroy()


def test_each_method_that_sends_tensors_gets_nccls_checks():
    signatures = {name: str(method.__doc__) for name, method in vars(dist.ProcessGroup).items() if callable(method)}
    sending = {name for name, text in signatures.items() if "torch.Tensor" in text and "Work" in text}
    assert {"allreduce", "send"} <= sending <= private_c10d.METHODS.keys()


def gathers_to_one_tensor(rank):
    torch.cuda.set_device(rank)
    values, results = torch.arange(4.0, device="cuda").view(2, 2) + 4 * rank, []
    for shape in ((2, 2, 2), (4, 2), (8,)):
        dist.gather_single(values, whole := values.new_zeros(shape) if rank else None, dst=1)
        results.append(whole.flatten().tolist() if rank else None)
    dist.all_reduce(values, config={"max_ctas": 4})
    for backend in ("nccl2", "nccl-lazy"):
        dist.all_reduce(values, group=dist.new_group(backend=backend))
    return results, values[0, 0].item()


@needs_gather_single
def test_gather_single_tuned_collectives_and_the_other_bindings_of_nccl():
    outcome = on_gpus(gathers_to_one_tensor)
    assert not outcome.errors, "".join(outcome.errors.values())
    assert outcome.is_quiet()
    assert outcome.values[1] == ([list(range(8))] * 3, 16)


def gathers_from_the_host(rank):
    dist.gather_single(torch.ones(1), None if rank else torch.ones(2))  # culprit


@needs_gather_single
def test_gather_single_is_refused_a_host_tensor():
    on_gpus(gathers_from_the_host).blames("nccl-refusal", "gather_single is given a tensor on the host")


def splits(rank):
    torch.cuda.set_device(rank)
    group = dist.split_group(split_ranks=[[0, 1]])
    dist.all_reduce(total := torch.ones(1, device="cuda"), group=group)
    assert total.item() == 2
    dist.all_reduce(torch.ones(1), group=group)  # culprit


@pytest.mark.skipif(torch.__version__ < "2.16", reason="it is not emulated on older releases")
def test_a_group_that_is_split_off_keeps_nccls_rules():
    on_gpus(splits).blames("nccl-refusal", "all_reduce is given a tensor on the host")


@pytest.mark.skipif(torch.__version__ >= "2.16" or not hasattr(dist, "split_group"), reason="emulated, or absent")
def test_a_split_that_cannot_be_emulated_is_inconclusive():
    report = on_gpus(splits).report
    assert report.verdict == "inconclusive"
    assert "dist.split_group before torch 2.16" in [skip.what for skip in report.not_checked]
