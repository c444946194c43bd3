import pytest

from dpaudit.api import compare_devices
from tests.ops.helpers import cpu_as_gpu


@pytest.fixture
def plant(monkeypatch):
    """Makes the CPU the second device, with some kernels replaced."""
    return lambda **kernels: monkeypatch.setattr(compare_devices, "second_device", lambda: cpu_as_gpu(**kernels))


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(compare_devices, "second_device", lambda: None)
