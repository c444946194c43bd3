"""The old tensor types, under any name."""

import pickle

import numpy as np
import pytest
import torch

from dpaudit.virtual import legacy
from dpaudit.virtual.gpus import VirtualGpus
from dpaudit.virtual.tags import DeviceTag

Float, from_numpy = torch.FloatTensor, torch.from_numpy


class Guessing(VirtualGpus):
    """As in an audit, a tensor of unknown origin may be a custom kernel's."""

    def default_tag(self, tensor):
        return DeviceTag(0, certain=False)


@pytest.mark.parametrize(
    ("code", "device"),
    [
        *((f"{name}([1, 2])", "cpu") for name in ("Float", "torch.Tensor", "torch.LongTensor")),
        *((f"{name}(2).uniform_()", "cpu") for name in ("Float", "torch.Tensor", "torch.HalfTensor")),
        ("Float(np.ones(2))", "cpu"),
        ("from_numpy(np.ones(2))", "cpu"),
        ("torch.nn.init.normal_(Float(2))", "cpu"),
        ("torch.tensor([1], device='cuda:1')", "cuda:1"),
        ("torch.ones(1).cuda(1).new([1, 2])", "cuda:1"),
        ("torch.from_dlpack(np.ones(2))", "cuda:0"),
    ],
)
def test_constructors_are_known_by_what_they_do(code, device):
    with Guessing(2), legacy.constructors_seen:
        assert str(eval(code, globals(), {"np": np}).device) == device


def test_a_type_has_a_device(watcher):
    host, on_gpu = torch.ones(1), torch.ones(1).cuda()
    assert [isinstance(tensor, torch.FloatTensor) for tensor in (host, on_gpu, host.long())] == [True, False, False]
    assert [isinstance(tensor, torch.cuda.FloatTensor) for tensor in (host, on_gpu)] == [False, True]
    assert torch.FloatTensor == Float == pickle.loads(pickle.dumps(torch.FloatTensor))
