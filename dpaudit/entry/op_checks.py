"""Runs the operation checks into a session."""

from collections.abc import Iterator
from contextlib import contextmanager

from dpaudit.entry.session import Session
from dpaudit.records import Finding
from dpaudit.rules import device
from dpaudit.rules.device_evidence import Fault
from dpaudit.run.ops.checks import OpChecks

# For each open block outside a replica, its session and the findings to announce when it ends.
_waiting: dict[object, tuple[Session, list[Finding]]] = {}


@contextmanager
def checking_ops(session: Session, *, model: object = None, replica: int | None = None) -> Iterator[None]:
    """Check this thread's operations. A finding is recorded at once, and by the innermost block alone.

    One that comes with an exception is announced when the block ends, so that the user's ``except`` gets its turn.
    A replica leaves announcing to the block round its call, since torch rebuilds a replica's exception from its text.
    """
    own: list[Finding] = []
    callers = [later for owner, later in list(_waiting.values()) if owner is session and replica is not None]

    def on_fault(fault: Fault) -> None:
        new = session.record(device.findings([fault]))
        if callers:
            callers[-1].extend(new)
        elif fault.fatal:
            own.extend(new)
        else:
            session.announce(new)

    checks = OpChecks(model, replica, on_fault=on_fault)
    if replica is None:
        _waiting[checks] = (session, own)
    try:
        with checks:
            yield
    finally:
        _waiting.pop(checks, None)
        session.announce(own)
