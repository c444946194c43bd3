"""The stand-ins for DeepSpeed's compiled optimizers take the steps that torch's take."""

from types import SimpleNamespace

import pytest
import torch

from dpaudit.core.session import Session
from dpaudit.report import skip_codes
from dpaudit.virtual import deepspeed_ops
from tests.virtual.helpers import without_gpu

pytestmark = without_gpu


@pytest.mark.parametrize("oracle", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("name", ["fused_adam", "cpu_adam"])
def test_adam(name, oracle):
    torch.manual_seed(0)
    loading = next(deepspeed_ops.rows(session := Session()))[2]
    load, is_decoupled = loading(lambda builder: "compiled"), oracle is torch.optim.AdamW
    assert load(SimpleNamespace(name="another op")) == "compiled"
    module = load(SimpleNamespace(name=name))
    expected = torch.randn(20, requires_grad=True)
    weight, mean, square = expected.detach().clone(), torch.zeros(20), torch.zeros(20)
    optimizer, settings = oracle([expected], 0.1, (0.8, 0.9), 1e-3, 0.3), (0.1, 0.8, 0.9, 1e-3)
    for step in (1, 2, 3):
        expected.grad = gradient = torch.randn(20)
        if name == "fused_adam":
            lists = [[gradient], [weight], [mean], [square]]
            module.multi_tensor_adam(2048, None, lists, *settings, step, is_decoupled, 1, 0.3)
        else:
            module.create_adam(0, *settings, 0.3, is_decoupled, False)
            module.adam_update(0, step, *settings, 0.3, True, weight, gradient, mean, square)
        optimizer.step()
        torch.testing.assert_close(weight, expected.detach())
    assert [skip.code for skip in session.report().not_checked] == [skip_codes.STAND_IN]
