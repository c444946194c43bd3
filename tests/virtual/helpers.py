import pytest
import torch
from torch import nn

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="about the CPU as the backing")
# Marks for a module whose tests all run on virtual GPUs, use old idioms freely, and must cause no error finding.
quiet = [
    pytest.mark.usefixtures("nothing_is_found"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]


def small_net():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def devices_of(tensors):
    return {str(tensor.device) for tensor in tensors}
