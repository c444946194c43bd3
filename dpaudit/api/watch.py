"""``dpaudit.watch``: the audit of every parallel model that runs inside a ``with`` block."""

from collections.abc import Iterable

from dpaudit.core import options
from dpaudit.core.session import Session
from dpaudit.processes.plan import Plan
from dpaudit.processes.watcher import Watcher


def watch(
    *,
    gpus: int | None = None,
    ignore: str | Iterable[str] = (),
    on_finding: str = "warn",
    fail_on: str = "warning",
    check_ops: bool = False,
    log: str | bool | None = None,
) -> Watcher:
    """Return a context manager that audits every DataParallel and DistributedDataParallel called inside it.

    That includes the Python processes that the block starts.

    Args:
        gpus: make this many virtual GPUs, backed by the first real GPU if there is one and else by the CPU.
        ignore: rule names, each optionally narrowed to a path or module: ``"scalar-gather:*loss*"``.
        on_finding: ``"warn"``, ``"raise"`` or ``"record"``.
        fail_on: the mildest severity that ``"raise"`` raises for.
        check_ops: also check indices and values before each operation that may fail only on a GPU.
        log: print a line with a DataParallel call's chunks to stderr, as for ``wrap``: ``"new"`` or ``"all"``.
    """
    count = None if gpus is None else options.device_count("gpus", gpus)
    session = Session(ignore=ignore, on_finding=on_finding, fail_on=fail_on)
    return Watcher(session, Plan(count, check_ops, ignore=session.ignore, log=options.log_mode("log", log)))
