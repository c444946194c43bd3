"""Adds the results of another process or rank to a session. Does not import torch."""

from collections import Counter
from collections.abc import Hashable

from dpaudit.core.session import Session
from dpaudit.report.records import Finding, Results


def merge(session: Session, source: Hashable, results: Results) -> list[Finding]:
    """Add the results to the session, and return the new findings. A source's later call counts replace its earlier."""
    seen: Counter[Hashable] = Counter()
    for call in results.calls:
        seen[signature := (call.model, call.rank, call.training, call.inputs)] += 1
        session.put_call((source, signature, seen[signature]), call)
    session.note(*results.not_checked)
    session.ignored.add(results.ignored)
    return session.record(results.findings)
