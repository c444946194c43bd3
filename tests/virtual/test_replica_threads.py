"""Replicas behave as threads do, under ``watch`` and in the audit."""

import queue
import threading
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel._functions import Broadcast, ReduceAddCoalesced

import dpaudit
from dpaudit.core.session import Session
from dpaudit.virtual.script_gpus import ScriptGpus


class SyncNorm(nn.BatchNorm1d):
    """Replica 0 collects the sums, updates the model itself and hands the statistics back."""

    def __init__(self, features):
        super().__init__(features)
        self.update, self.group = self._update, None

    def _update(self, mean, variance, count):
        self.running_mean = self.running_mean.lerp(mean.detach(), self.momentum)
        self.running_var = self.running_var.lerp(variance.detach() * count / (count - 1), self.momentum)

    def forward(self, x):
        if self.group is None:
            return super().forward(x)
        number, inboxes = self.group
        sums = number, len(x), x.sum(0), x.square().sum(0)
        if number:
            inboxes[0].put(sums)
        else:
            parts = sorted([sums, *(inboxes[0].get() for _ in inboxes[1:])])
            count = sum(part[1] for part in parts)
            total, squares = ReduceAddCoalesced.apply(0, 2, *(tensor for part in parts for tensor in part[2:]))
            self.update(mean := total / count, variance := squares / count - mean.square(), count)
            copies = Broadcast.apply(range(len(parts)), mean, variance.clamp(self.eps).rsqrt())  # not "+ eps"
            for at, inbox in enumerate(inboxes):
                inbox.put(copies[2 * at : 2 * at + 2])
        mean, scale = inboxes[number].get()
        return (x - mean) * scale * self.weight + self.bias


class Connecting(nn.DataParallel):
    def replicate(self, module, device_ids):
        replicas = super().replicate(module, device_ids)
        for layers in zip(*(replica.modules() for replica in replicas), strict=True):
            inboxes = [queue.Queue() for _ in layers]
            for number, layer in enumerate(layers):
                layer.group = number, inboxes
        return replicas


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def normalised(*more):
    return nn.Sequential(nn.Linear(4, 4), SyncNorm(4), nn.Tanh(), nn.Linear(4, 4), SyncNorm(4), *more)


@settings(max_examples=6)
@given(st.integers(2, 4), st.integers(8, 11), st.sampled_from([0.2, 1.0]))
def test_a_synchronised_batch_norm_passes_the_audit(replicas, rows, scale):
    model, x = normalised(), torch.randn(rows, 4) * scale
    report = dpaudit.audit(Connecting(model), x, replicas=replicas)
    assert (report.verdict, [f for f in report.findings if f.severity != "info"]) == ("passed", [])
    assert not model[1].running_mean.any()


def test_a_fault_beside_it_is_still_found():
    report = dpaudit.audit(Connecting(normalised(Applying(lambda x: x.cumsum(0)))), torch.randn(8, 4))
    assert [(finding.rule, finding.module) for finding in report.findings] == [("cross-sample-op", "5")]


def test_it_trains_as_on_one_device(watcher):
    model, x = normalised().cuda(), torch.randn(9, 4).cuda() * 10
    results = []
    for run in (model, Connecting(model)):
        model.zero_grad()
        (output := run(x)).pow(3).sum().backward()
        results.append([output, model[0].weight.grad])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)
    assert (watcher.report.verdict, watcher.report.findings) == ("passed", ())


def test_a_wait_that_nobody_can_end_raises(watcher):
    everyone = threading.Barrier(3)

    def wait(x):
        if len(x) == 1:
            everyone.wait()
        return x

    with pytest.raises(RuntimeError, match=r"replica \d waits at .*test_replica_threads.py:\d+, and no replica"):
        nn.DataParallel(Applying(wait))(torch.ones(2, 1))
    assert watcher.report.verdict == "failed"


@pytest.fixture
def gpus():
    """Without the audit, which would call forward too."""
    with ScriptGpus(3, Session(), None):
        yield


@pytest.mark.usefixtures("gpus")
def test_replicas_take_turns_in_order():
    everyone, log = threading.Barrier(3), []

    def meet(x):
        for _ in range(2):
            log.append(x.get_device())
            everyone.wait()
        return x

    for _ in range(20):
        nn.DataParallel(Applying(meet))(torch.ones(3))
    assert log == [0, 1, 2, 2, 0, 1] * 20


@pytest.mark.usefixtures("gpus")
@pytest.mark.parametrize("kind", ["lock", "sleep"])
def test_other_ways_of_waiting(kind):
    lock = threading.Lock()
    lock.acquire()

    def wait_for_the_last(x):
        if x.get_device():
            lock.release()
        elif kind == "lock":
            assert lock.acquire(timeout=120)
        while kind == "sleep" and lock.locked():
            time.sleep(0.001)
        return x

    assert nn.DataParallel(Applying(wait_for_the_last), [0, 1])(torch.arange(2)).tolist() == [0, 1]


def test_the_default_device_does_not_reach_replicas_but_the_default_type_does():
    with dpaudit.watch(gpus=2, on_finding="record") as watcher, torch.device("cuda"):
        model = nn.DataParallel(Applying(lambda x: x + torch.ones(1)))
        assert model(torch.ones(1)).is_cuda  # a lone replica runs in the caller's thread
        with pytest.raises(RuntimeError, match="Caught RuntimeError in replica 0 on device 0"):
            model(torch.ones(4))
    assert [found.rule for found in watcher.report.findings if found.severity != "info"] == ["foreign-tensor"]
    with dpaudit.watch(gpus=2, on_finding="record") as watcher:
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
        assert (model(torch.ones(4)) + torch.Tensor([1])).is_cuda
    assert watcher.report.ok
    assert torch.ones(1).is_cpu


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch asks for float16 there too")
def test_a_lone_replica_keeps_the_callers_autocast(watcher):
    with torch.autocast("cuda", torch.bfloat16):
        assert nn.DataParallel(nn.Linear(4, 4).cuda())(torch.randn(1, 4)).dtype == torch.bfloat16
    assert "autocast-changed" not in [finding.rule for finding in watcher.report.findings]


def test_replicas_that_wait_for_a_sleeping_thread_are_not_deadlocked():
    ready = threading.Event()

    def prepare():
        time.sleep(0.6)
        ready.set()

    def forward(x):
        if x.device.index == 0:
            threading.Thread(target=prepare).start()
        ready.wait()
        return x + 1

    with ScriptGpus(2, Session(), None):
        assert nn.DataParallel(Applying(forward))(torch.zeros(2).cuda()).tolist() == [1, 1]
