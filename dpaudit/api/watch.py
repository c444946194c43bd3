"""Audits everything parallel that runs inside a block."""

import functools
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from dpaudit.api import options
from dpaudit.api.op_checks import checking_ops
from dpaudit.api.session import Session
from dpaudit.api.spawned import watch_spawned
from dpaudit.core import frames
from dpaudit.distributed.job import watch_ranks
from dpaudit.dp.monitor import watch_data_parallel
from dpaudit.report.records import Location
from dpaudit.report.report import Report
from dpaudit.virtual import rules
from dpaudit.virtual.script_gpus import ScriptGpus
from dpaudit.virtual.tags import DeviceTag


class Watcher:
    """What ``watch`` returns. Entering it again adds to the same report."""

    def __init__(self, session: Session, gpus: int | None, check_ops: bool, steps: int | None = None) -> None:
        self._session = session
        self._gpus = gpus
        self._check_ops = check_ops
        self._steps = steps  # for spawned processes, which the command line cannot reach
        self._open: list[ExitStack] = []

    @property
    def report(self) -> Report:
        """What has been found so far, inside the block or after it."""
        return self._session.report()

    def __enter__(self) -> "Watcher":
        with ExitStack() as stack:
            if self._gpus is not None:
                stack.enter_context(ScriptGpus(self._gpus, self._record_mix, self._session.skip))
            stack.enter_context(watch_data_parallel(self._session, check_ops=self._check_ops))
            stack.enter_context(watch_ranks(self._session))
            same_watch = functools.partial(Watcher, gpus=self._gpus, check_ops=self._check_ops, steps=self._steps)
            stack.enter_context(watch_spawned(self._session, same_watch, self._steps))
            if self._check_ops:
                stack.enter_context(checking_ops(self._session))
            self._open.append(stack.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.pop().__exit__(*exception)  # type: ignore[arg-type]

    def _record_mix(self, operation: str, tags: Sequence[DeviceTag], location: Location | None) -> None:
        """Not announced: CUDA's own error follows."""
        origins = [(str(p), frames.location(p.origin) if isinstance(p.origin, tuple) else None) for p in tags]
        self._session.record([rules.finding(operation, origins, location)])


def watch(
    *,
    gpus: int | None = None,
    ignore: str | Iterable[str] = (),
    on_finding: str = "warn",
    fail_on: str = "warning",
    check_ops: bool = False,
) -> Watcher:
    """A context manager that audits every DataParallel and DistributedDataParallel called inside it.

    Args:
        gpus: make this many virtual GPUs, backed by the first real GPU if there is one and else by the CPU.
        ignore: rule names, each optionally narrowed to a path or module: ``"scalar-gather:*loss*"``.
        on_finding: ``"warn"``, ``"raise"`` or ``"record"``.
        fail_on: the mildest severity that ``"raise"`` raises for.
        check_ops: also check indices and values before each operation that may fail only on a GPU.
    """
    count = None if gpus is None else options.device_count("gpus", gpus)
    return Watcher(Session(ignore=ignore, on_finding=on_finding, fail_on=fail_on), count, check_ops)
