import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch import nn

import dpaudit
from dpaudit.virtual.gpus import VirtualGpus

REAL_GPUS = torch.cuda.device_count()


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean()


def rules(watcher):
    return [finding.rule for finding in watcher.report.findings]


def test_models_are_told_apart_and_repeats_counted(watcher):
    class Transparent(nn.DataParallel):
        pass

    first, second = nn.DataParallel(nn.Linear(4, 2).cuda()), Transparent(nn.Linear(4, 2).cuda())
    data, functional = torch.randn(6, 4).cuda(), Centred()
    for _ in range(3):
        first(data)
    second(data)
    for _ in range(2):
        nn.parallel.data_parallel(functional, data)
    calls = [(call.model, call.count, call.replicas, call.runner) for call in watcher.report.calls]
    assert calls == [("Linear", 3, 3, "virtual"), ("second", 1, 3, "virtual"), ("Centred", 2, 3, "virtual")]
    assert [(finding.rule, finding.model) for finding in watcher.report.findings] == [("cross-sample-op", "Centred")]


def test_without_virtual_gpus_it_audits_on_what_is_there():
    model = nn.DataParallel(Centred())
    with pytest.warns(dpaudit.AuditWarning, match="cross-sample-op"), dpaudit.watch() as watcher:
        assert torch.cuda.device_count() == REAL_GPUS
        model(torch.randn(6, 4))
    model(torch.randn(8, 4))
    assert rules(watcher) == ["cross-sample-op"]
    assert [call.count for call in watcher.report.calls] == [1]


def test_findings_can_raise_or_be_ignored():
    with pytest.raises(dpaudit.AuditError), dpaudit.watch(gpus=2, on_finding="raise"):
        nn.DataParallel(Centred())(torch.randn(6, 4))
    with dpaudit.watch(gpus=2, on_finding="raise", ignore="cross-sample-op") as watcher:
        nn.DataParallel(Centred())(torch.randn(6, 4))
    assert watcher.report.ok


def test_operations_are_checked_on_request():
    with (
        dpaudit.watch(gpus=2, check_ops=True, on_finding="record") as watcher,
        pytest.raises((IndexError, RuntimeError)),
    ):
        nn.Embedding(2, 3).cuda()(torch.tensor([5]).cuda())
    assert rules(watcher) == ["index-out-of-range"]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"gpus": 0}, ValueError, "gpus must be between 1 and 256"),
        ({"gpus": "2"}, TypeError, "gpus must be an int"),
        ({"gpus": True}, TypeError, "gpus must be an int"),
        ({"ignore": ["scalar-gahter"]}, ValueError, "did you mean 'scalar-gather'"),
        ({"fail_on": "always"}, ValueError, "fail_on must be one of"),
    ],
)
def test_bad_options(settings, error, message):
    with pytest.raises(error, match=message):
        dpaudit.watch(**settings)


def state_of_torch():
    modules = [torch, torch.cuda, torch.cuda.memory, torch.serialization, torch.autograd, torch.nn.parallel]
    classes = [torch.autocast, torch.cuda.Stream, torch.UntypedStorage, nn.DataParallel, threading.Thread]
    names = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in modules + classes]
    tensor = torch.ones(1)
    modes = torch.overrides.has_torch_function((tensor,))
    return names, modes, tensor.device, torch.get_autocast_dtype("cpu"), torch.cuda.device_count(), dict(os.environ)


@pytest.mark.parametrize("fails", [False, True])
def test_leaving_restores_torch(fails):
    def script():
        with suppress(ZeroDivisionError), dpaudit.watch(gpus=2):
            torch.set_default_device("cuda:1")
            with torch.autocast("cuda"):
                nn.DataParallel(nn.Linear(2, 2), [1, 0])(torch.randn(4, 2))
                return 1 / (not fails)

    script()  # torch imports parts of itself on first use
    before = state_of_torch()
    script()
    assert state_of_torch() == before


def test_tensors_and_threads_that_outlive_the_block_see_real_torch():
    with ThreadPoolExecutor(1) as pool:
        with dpaudit.watch(gpus=5):
            tensor = torch.ones(2).cuda(4)
            assert pool.submit(torch.cuda.device_count).result() == 5
        assert pool.submit(torch.cuda.device_count).result() == REAL_GPUS
        assert pool.submit(tensor.get_device).result() == tensor.get_device() == (0 if REAL_GPUS else -1)


def test_older_threads_and_those_of_an_audit_see_real_torch():
    with ThreadPoolExecutor(1) as older, ThreadPoolExecutor(1) as newer:
        older.submit(int).result()
        with dpaudit.watch(gpus=5):
            assert older.submit(torch.cuda.device_count).result() == REAL_GPUS
        with VirtualGpus(5):
            assert newer.submit(torch.cuda.device_count).result() == REAL_GPUS


def test_the_innermost_block_answers():
    with dpaudit.watch(gpus=2):
        with dpaudit.watch(gpus=4):
            assert torch.ones(1).cuda(3).get_device() == torch.cuda.device_count() - 1
        assert torch.cuda.device_count() == 2


@pytest.mark.skipif(REAL_GPUS, reason="about the CPU as the backing")
def test_a_failure_in_a_kernel_library_is_named():
    triton = {"__name__": "triton.runtime.driver"}
    exec("def launch(): raise RuntimeError('0 active drivers')", triton)
    with pytest.raises(RuntimeError), dpaudit.watch(gpus=2) as watcher:
        triton["launch"]()
    (skip,) = watcher.report.not_checked
    assert skip.what.startswith("a Triton kernel")
