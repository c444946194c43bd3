"""Audits everything parallel that runs inside a block."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack

from dpaudit.core import options
from dpaudit.core.session import Session
from dpaudit.processes.following import following_children
from dpaudit.processes.in_process import auditing
from dpaudit.processes.plan import Plan
from dpaudit.report.report import Report


class Watcher:
    """What ``watch`` returns. Entering it again adds to the same report."""

    def __init__(self, session: Session, plan: Plan) -> None:
        self._session, self._plan = session, plan
        self._open: list[tuple[ExitStack, Callable[[], None]]] = []

    @property
    def report(self) -> Report:
        """What has been found so far, inside the block or after it. A child process counts once it has ended."""
        for _, collect in self._open:
            collect()
        return self._session.report()

    def __enter__(self) -> "Watcher":
        with ExitStack() as stack:
            collect = stack.enter_context(following_children(self._session, self._plan))
            stack.enter_context(auditing(self._session, self._plan))
            self._open.append((stack.pop_all(), collect))
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.pop()[0].__exit__(*exception)  # type: ignore[arg-type]


def watch(
    *,
    gpus: int | None = None,
    ignore: str | Iterable[str] = (),
    on_finding: str = "warn",
    fail_on: str = "warning",
    check_ops: bool = False,
) -> Watcher:
    """A context manager that audits every DataParallel and DistributedDataParallel called inside it.

    That includes the Python processes that the block starts.

    Args:
        gpus: make this many virtual GPUs, backed by the first real GPU if there is one and else by the CPU.
        ignore: rule names, each optionally narrowed to a path or module: ``"scalar-gather:*loss*"``.
        on_finding: ``"warn"``, ``"raise"`` or ``"record"``.
        fail_on: the mildest severity that ``"raise"`` raises for.
        check_ops: also check indices and values before each operation that may fail only on a GPU.
    """
    count = None if gpus is None else options.device_count("gpus", gpus)
    session = Session(ignore=ignore, on_finding=on_finding, fail_on=fail_on)
    return Watcher(session, Plan(count, check_ops, ignore=session.ignore))
