"""Will this model compute on N GPUs what it computes on one? The names in ``__all__`` are the whole public API."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpaudit.api.audit import assert_parallel_safe, audit
    from dpaudit.api.compare_devices import compare_devices
    from dpaudit.api.compare_script import compare_script
    from dpaudit.api.fit_script import fit_script
    from dpaudit.api.watch import watch
    from dpaudit.api.wrap import get_report, unwrap, wrap
    from dpaudit.dp.data_parallel import DataParallel
    from dpaudit.report.records import Finding
    from dpaudit.report.report import AuditError, AuditWarning, Report

__version__ = "0.2.0"  # pyproject.toml reads it from here

__all__ = [
    "AuditError",
    "AuditWarning",
    "DataParallel",
    "Finding",
    "Report",
    "assert_parallel_safe",
    "audit",
    "compare_devices",
    "compare_script",
    "fit_script",
    "get_report",
    "unwrap",
    "watch",
    "wrap",
]

# Loaded on first use, so that `dpaudit --help` and the pytest plugin do not import torch.
_DEFINED_IN = {
    "AuditError": "report.report",
    "AuditWarning": "report.report",
    "DataParallel": "dp.data_parallel",
    "Finding": "report.records",
    "Report": "report.report",
    "assert_parallel_safe": "api.audit",
    "audit": "api.audit",
    "compare_devices": "api.compare_devices",
    "compare_script": "api.compare_script",
    "fit_script": "api.fit_script",
    "get_report": "api.wrap",
    "unwrap": "api.wrap",
    "watch": "api.watch",
    "wrap": "api.wrap",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINED_IN:
        raise AttributeError(f"module 'dpaudit' has no attribute {name!r}")
    rng_state = random.getstate()  # rich draws a number as it is imported
    try:
        return getattr(import_module(f"dpaudit.{_DEFINED_IN[name]}"), name)
    except (ImportError, AttributeError) as error:  # one of torch's basic public names, such as nn.Module, is gone
        if missing_name := import_module("dpaudit.core.torch_private.lookup").as_missing_name(error):
            raise missing_name from None
        raise
    finally:
        random.setstate(rng_state)


def __dir__() -> list[str]:
    return list(__all__)
