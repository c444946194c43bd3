import sys


def test_nothing_heavy_is_imported():
    assert "dpaudit.pytest_plugin" in sys.modules
    assert not {"torch", "numpy", "rich"} & set(sys.modules)
