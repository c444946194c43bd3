"""Checkpoints and pickles made on virtual GPUs."""

import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from dpaudit.virtual.machine import seen_by_this_thread
from tests.virtual.helpers import devices_of, quiet, small_net

pytestmark = quiet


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


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_comes_back_to_its_gpu(tmp_path):
    path, files = str(tmp_path / "model.pt"), {"note": ""}
    torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2).cuda(1)), path, {"note": "kept"})
    assert torch.jit.load(path, _extra_files=files).weight.device == torch.device("cuda:1")
    assert torch.jit.load(path, "cpu").weight.is_cpu
    assert files == {"note": b"kept"}
