import os
import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from dpaudit.core.guard import ERROR_LOG
from dpaudit.core.torch_private.modes import function_modes

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


@pytest.fixture(autouse=True)
def no_mode_is_left():
    before = function_modes()
    yield
    assert function_modes() == before


@pytest.fixture(scope="session")
def error_log(tmp_path_factory):
    """One file for the whole session, as the server that forks the ranks keeps its first environment."""
    path = tmp_path_factory.mktemp("auditor") / "errors.txt"
    os.environ[ERROR_LOG] = str(path)
    return path


@pytest.fixture(autouse=True)
def auditor_errors(error_log):
    """An error inside dpaudit, in any thread or process, fails the test unless the test takes it by calling this."""

    def take():
        text = error_log.read_text() if error_log.exists() else ""
        error_log.unlink(missing_ok=True)
        return text

    yield take
    if text := take():
        pytest.fail(f"dpaudit itself failed:\n{text}", pytrace=False)
