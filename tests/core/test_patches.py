"""Patches end in any order, and every entry point leaves torch as it found it."""

import gc
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import threading
import types
from contextlib import ExitStack, contextmanager

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._ops import OpOverloadPacket
from torch.jit._builtins import _get_builtin_table

import dpaudit
from dpaudit.core.imports import patched_on_import
from dpaudit.core.patches import Patch, Shared, patched
from tests.dp.models import Classifier

PACKAGE_FOLDER = os.path.dirname(dpaudit.__file__) + os.sep


def adding(label):
    return lambda original: lambda *args: [*original(*args), label]


@given(st.permutations([0, 0, 1, 1, 2, 2, 3, 3]), st.booleans())
def test_open_patches_act_whatever_the_order_of_exit(turns, inherited):
    base = type("Base", (), {"method": lambda self: []})
    owner = type("Owner", (base,), {}) if inherited else base
    before = dict(vars(owner))
    blocks, open_now = [patched([Patch(owner, "method", adding(label))]) for label in range(4)], []
    for label in turns:
        if label in open_now:
            blocks[label].__exit__()
            open_now.remove(label)
        else:
            blocks[label].__enter__()
            open_now.append(label)
        assert owner().method() == open_now
    assert vars(owner) == before


def test_another_library_s_patch_outlives_ours():
    owner = types.ModuleType("owner")
    owner.function = list
    with patched([Patch(owner, "function", adding("ours"))]):
        owner.function = theirs = adding("theirs")(owner.function)
        assert owner.function() == ["ours", "theirs"]
    assert owner.function is theirs and theirs() == ["theirs"]
    with patched([Patch(owner, "function", adding("again"))]):
        assert owner.function() == ["theirs", "again"]
    assert owner.function is theirs


def test_a_name_imported_in_one_block_is_patched_in_the_next():
    with dpaudit.watch(gpus=3):
        from torch.cuda import device_count
    assert device_count() == torch.cuda.device_count()
    with dpaudit.watch(gpus=5):
        assert device_count() == 5


def everything_patchable():
    modules = [
        module
        for name, module in sys.modules.items()
        if name.split(".")[0] in ("torch", "threading", "random", "subprocess", "os", "multiprocessing")
    ]
    names = [(module, dict(vars(module))) for module in modules if isinstance(module, types.ModuleType)]
    classes = {id(value): value for _, found in names for value in found.values() if issubclass(type(value), type)}
    names += [(kind, dict(vars(kind))) for kind in classes.values()]
    return {(id(owner), key): value for owner, found in names for key, value in found.items() if callable(value)}


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(torch.randn(8, 6, 2), 4):
        nn.functional.mse_loss(model(x), torch.zeros(4, 10, device=next(model.parameters()).device)).backward()
        optimizer.step()


def wrapped():
    train(model := dpaudit.wrap(Classifier(batch_first=True), check_ops=True))
    dpaudit.unwrap(model)


def watched():
    with dpaudit.watch(gpus=2, check_ops=True):
        train(nn.DataParallel(Classifier(batch_first=True).cuda()))


def watched_out_of_order():
    first, second = dpaudit.watch(), dpaudit.watch()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None), second.__exit__(None, None, None)


def watched_group():
    with dpaudit.watch(on_finding="record"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        train(nn.parallel.DistributedDataParallel(Classifier(batch_first=True)))
        dist.destroy_process_group()


ENTRY_POINTS = {
    "audit": lambda: dpaudit.audit(Classifier(), torch.randn(6, 10, 2), layers=True),
    "assert": lambda: dpaudit.assert_parallel_safe(nn.Linear(2, 2), torch.randn(4, 2), replicas=2),
    "compare_devices": lambda: dpaudit.compare_devices(Classifier(), torch.randn(6, 10, 2)),
    **{entry.__name__: entry for entry in (wrapped, watched, watched_out_of_order, watched_group)},
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_every_attribute_is_as_before(name, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    train(Classifier(batch_first=True))  # torch patches itself at an optimizer's first step
    gc.collect()  # other tests' wrapped models take their patches along
    before, scriptable = everything_patchable(), set(_get_builtin_table())
    ENTRY_POINTS[name]()
    after = everything_patchable()
    ours = [
        key
        for key, value in after.items()
        if getattr(getattr(value, "__code__", None), "co_filename", "").startswith(PACKAGE_FOLDER)
        if before.get(key) is not value
    ]
    changed = [
        key[1]
        for key, value in before.items()
        if after.get(key) is not value and isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    ]
    assert not ours and not changed
    table = _get_builtin_table()
    # torch adds an operator at its first use, and keeps it alive.
    operators = {id(one.op) for one in gc.get_objects() if type(one) is OpOverloadPacket}
    assert table.keys() - operators == scriptable - operators


SEEDED = """
import random, sys, numpy as np, torch, dpaudit
from torch import nn

def train(prepare):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = prepare(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)))
    optimizer = torch.optim.Adam(model.parameters())
    for x in torch.utils.data.DataLoader(torch.randn(22, 4), 8, shuffle=True):
        (model(x).sum() * random.random() * np.random.rand()).backward()
        optimizer.step()
    return [tensor.tolist() for tensor in model.state_dict().values()], random.random(), torch.rand(1).item()

plain = train(lambda model: model)
kernels = len(torch._C._dispatch_get_registrations_for_dispatch_key("TESTING_ONLY_GenericMode"))
assert train(lambda model: (dpaudit.audit, dpaudit.watch, dpaudit.compare_devices, model)[-1]) == plain
assert kernels == len(torch._C._dispatch_get_registrations_for_dispatch_key("TESTING_ONLY_GenericMode"))
assert train(lambda model: dpaudit.wrap(model, on_finding="record")) == plain
"""


def test_a_seeded_script_in_a_fresh_interpreter_is_bit_identical():
    subprocess.run([sys.executable, "-c", SEEDED], check=True)


def test_a_module_that_is_found_inside_the_block_and_loaded_after_it_is_not_patched(tmp_path, monkeypatch):
    (tmp_path / "loaded_late.py").write_text("def labels(): return []")
    monkeypatch.syspath_prepend(tmp_path)
    with patched_on_import([("loaded_late", "labels", adding("patched"))]):
        spec = importlib.util.find_spec("loaded_late")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.labels() == []


def test_a_module_that_is_half_loaded_as_the_block_begins_is_patched_at_its_end(tmp_path, monkeypatch):
    """So it is with a library whose own `import torch` makes the process join a job."""
    (tmp_path / "half_loaded.py").write_text("import sys\nsys.begin_block()\ndef labels(): return []")
    monkeypatch.syspath_prepend(tmp_path)
    with ExitStack() as stack:
        block = patched_on_import([("half_loaded", "labels", adding("patched"))])
        monkeypatch.setattr(sys, "begin_block", lambda: stack.enter_context(block), raising=False)
        module = importlib.import_module("half_loaded")
        assert module.labels() == ["patched"]
    assert module.labels() == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_patch_although_another_thread_was_patching_as_it_forked():
    is_patching, has_forked = threading.Event(), threading.Event()

    @contextmanager
    def slow_change():
        is_patching.set()
        has_forked.wait()
        yield

    thread = threading.Thread(target=Shared(slow_change).__enter__)
    thread.start()
    is_patching.wait()
    child = multiprocessing.get_context("fork").Process(target=patched([]).__enter__)
    child.start()
    has_forked.set()
    thread.join()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
