import pytest

import dpaudit


@pytest.fixture
def watcher():
    """Three virtual GPUs, backed by the real one where there is one."""
    with dpaudit.watch(gpus=3, on_finding="record") as watcher:
        yield watcher


@pytest.fixture
def nothing_is_found(watcher):
    yield
    assert [finding for finding in watcher.report.findings if finding.severity == "error"] == []
