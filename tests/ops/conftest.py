import pytest

from dpaudit.ops.replay import driver
from tests.ops.helpers import cpu_as_gpu


@pytest.fixture
def plant(monkeypatch):
    """Makes the CPU the second device, with some kernels replaced."""
    return lambda **kernels: monkeypatch.setattr(driver, "second_device", lambda: cpu_as_gpu(**kernels))


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "second_device", lambda: None)
