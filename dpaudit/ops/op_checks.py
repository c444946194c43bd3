"""Turns the operation checks on, and records their findings in a session."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torch import nn

from dpaudit.core.session import Session
from dpaudit.core.unwrapping import unwrap
from dpaudit.ops.checks.checker import OpChecks
from dpaudit.ops.evidence import Fault
from dpaudit.ops.rules import operations
from dpaudit.report.records import Finding


@dataclass(eq=False)
class _Block:
    """One open ``checking_ops`` block."""

    session: Session
    model: object
    unannounced: list[Finding] = field(default_factory=list)


_callers: list[_Block] = []  # the open blocks that are no replica's


@contextmanager
def checking_ops(session: Session, *, model: object = None, replica: int | None = None) -> Iterator[None]:
    """Check this thread's operations. A finding is recorded at once, and by the innermost block alone.

    One that comes with an exception is announced when the block ends, and never replaces that exception.
    A replica leaves announcing to the block round its call, since torch rebuilds a replica's exception from its text.
    """
    this_block = reporting_block = _Block(session, model)
    if replica is None:
        _callers.append(this_block)
    else:
        reporting_block = next((caller for caller in _callers[::-1] if caller.session is session), this_block)

    def on_fault(fault: Fault) -> None:
        name = (
            session.model_name(unwrap(reporting_block.model, runnable=True))
            if isinstance(reporting_block.model, nn.Module)
            else None
        )
        new = session.record(replace(finding, model=name) for finding in operations.findings([fault]))
        if fault.fatal or reporting_block is not this_block:
            reporting_block.unannounced += new
        else:
            session.announce(new)

    try:
        with OpChecks(model, replica, on_fault=on_fault):
            yield
    except Exception:
        if session.on_finding == "raise":
            this_block.unannounced.clear()
        raise
    finally:
        if replica is None:
            _callers.remove(this_block)
        session.announce(this_block.unannounced)
