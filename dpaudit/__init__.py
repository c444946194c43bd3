"""Will this model compute on N GPUs what it computes on one? The names in ``__all__`` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpaudit.entry.audit import assert_parallel_safe, audit
    from dpaudit.entry.compare import compare_devices
    from dpaudit.entry.watch import watch
    from dpaudit.entry.wrap import get_report, unwrap, wrap
    from dpaudit.records import Finding
    from dpaudit.report import AuditError, AuditWarning, Report
    from dpaudit.run.data_parallel import DataParallel

__all__ = [
    "AuditError",
    "AuditWarning",
    "DataParallel",
    "Finding",
    "Report",
    "assert_parallel_safe",
    "audit",
    "compare_devices",
    "get_report",
    "unwrap",
    "watch",
    "wrap",
]

# Loaded on first use, so that `dpaudit --help` and the pytest plugin do not import torch.
_HOMES = {
    "AuditError": "report",
    "AuditWarning": "report",
    "DataParallel": "run.data_parallel",
    "Finding": "records",
    "Report": "report",
    "assert_parallel_safe": "entry.audit",
    "audit": "entry.audit",
    "compare_devices": "entry.compare",
    "get_report": "entry.wrap",
    "unwrap": "entry.wrap",
    "watch": "entry.watch",
    "wrap": "entry.wrap",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dpaudit' has no attribute {name!r}")
    return getattr(import_module(f"dpaudit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
