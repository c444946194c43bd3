"""The context manager behind ``dpaudit.watch``, which audits this process and the Python processes that it starts."""

from collections.abc import Callable
from contextlib import ExitStack

from dpaudit.core.session import Session
from dpaudit.processes.following import following_children
from dpaudit.processes.in_process import auditing
from dpaudit.processes.plan import Plan
from dpaudit.report.report import Report


class Watcher:
    """The context manager that ``watch`` returns. Entering it again adds to the same report."""

    def __init__(self, session: Session, plan: Plan) -> None:
        self._session, self._plan = session, plan
        self._blocks: list[tuple[ExitStack, Callable[[], None]]] = []  # each with its collector of children's reports

    @property
    def report(self) -> Report:
        """The report so far, inside the block or after it. A child process counts once it has ended."""
        for _, collect in self._blocks:
            collect()
        return self._session.report()

    def __enter__(self) -> "Watcher":
        with ExitStack() as stack:
            collect = stack.enter_context(following_children(self._session, self._plan))
            stack.enter_context(auditing(self._session, self._plan))
            self._blocks.append((stack.pop_all(), collect))
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.pop()[0].__exit__(*exception)  # type: ignore[arg-type]
