"""Assert in a test. Run it with: pytest examples/test_parallel_safe.py"""

import pytest
import torch
from torch import nn

import dpaudit


def test_the_model_is_safe_on_any_number_of_gpus() -> None:
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Dropout(), nn.Linear(8, 2))
    dpaudit.assert_parallel_safe(model, torch.randn(16, 4))


def test_a_softmax_over_the_batch_is_not() -> None:
    model = nn.Sequential(nn.Linear(4, 2), nn.Softmax(dim=0))
    with pytest.raises(dpaudit.AuditError, match="cross-sample-op"):
        dpaudit.assert_parallel_safe(model, torch.randn(16, 4))
