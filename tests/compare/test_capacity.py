"""A comparison that cannot fit in this machine's memory is stopped before it trains."""

import pytest
import torch
from torch import nn

from dpaudit.compare import capacity
from dpaudit.compare.events.memory_claims import claiming_memory
from dpaudit.compare.folder import Folder
from dpaudit.core.session import Session
from tests.compare import warm

WIDTH = 4096
WEIGHT = 4 * WIDTH**2  # bytes


def layer(**options):
    return nn.utils.skip_init(nn.Linear, WIDTH, WIDTH, bias=False, **options)


def tied():
    first, second = layer(), layer()
    second.weight = first.weight
    return nn.Sequential(first, second)


@pytest.mark.parametrize(
    "build, optimizer_class, copies",
    [
        (layer, torch.optim.SGD, 2),
        (layer, torch.optim.AdamW, 4),
        (tied, torch.optim.SGD, 2),
        (lambda: nn.Sequential(layer().requires_grad_(False), layer()), torch.optim.Adam, 5),
        (lambda: nn.Sequential(layer(device="meta"), layer(), nn.LazyLinear(3)), torch.optim.SGD, 2),
    ],
)
def test_a_process_claims_its_weights_gradients_and_optimizer_state(build, optimizer_class, copies, tmp_path):
    folder = Folder(tmp_path, seed=0)
    with claiming_memory(folder, Session()):
        model = build()
        optimizer_class(model.parameters())
    assert capacity.shortage(folder, copies * WEIGHT) is None
    assert capacity.shortage(folder, copies * WEIGHT - 1).kind == "inconclusive"


def test_parameters_can_still_be_swapped(tmp_path):
    """``Module.to`` does that to a DTensor."""
    with claiming_memory(Folder(tmp_path, seed=0), Session()):
        first, second = nn.Linear(2, 1), nn.Linear(3, 1)
        torch.optim.Adam(first.parameters())
        torch.utils.swap_tensors(first.weight, second.weight)
    assert first.weight.shape == (1, 3)


def test_a_model_that_is_too_large_is_stopped_and_fit_is_named(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(
        "import time, torch\n"
        f"model = torch.nn.Linear({WIDTH}, {WIDTH})\n"
        "time.sleep(300)  # as if it went on to fill the memory\n"
    )
    monkeypatch.setattr(capacity, "machine_memory", lambda: 2 * WEIGHT + 2**20)
    report, _ = warm.compare("train.py", ranks=2)
    (entry,) = report.not_checked
    assert (report.verdict, report.findings) == ("inconclusive", ())
    assert "need at least 192 MiB together" in entry.reason and "dpaudit fit" in entry.reason
