"""Stand-ins for the kernels that exist only on a GPU."""

import sys
from types import ModuleType

import dpaudit
from dpaudit.core.imports import patched_on_import
from dpaudit.report import terminal
from dpaudit.virtual.stand_ins import StandIn
from tests.virtual.helpers import without_gpu

pytestmark = without_gpu


def test_a_stand_in_runs_only_on_virtual_gpus_and_is_listed_once_it_has(monkeypatch):
    monkeypatch.setitem(sys.modules, "somelib", library := ModuleType("somelib"))
    library.double = lambda x: "on a GPU"
    stand_in = StandIn("somelib's double", "a product")
    with patched_on_import([("somelib", "double", stand_in.replacing(lambda original, x: 2 * x))]):
        assert library.double(1) == "on a GPU"
        with dpaudit.watch(gpus=1) as watcher:
            assert watcher.report.not_checked == ()
            assert [library.double(1), library.double(2)] == [2, 4]
    assert watcher.report.ok
    assert "stand-ins for GPU kernels\n  - somelib's double: a product ran in its place" in str(watcher.report)
    assert "stand-ins ran for somelib's double" in terminal.log_text(watcher.report, brief=True)
