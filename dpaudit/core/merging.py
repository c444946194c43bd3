"""Adds the results of another process or rank to a session. Does not import torch."""

from collections import Counter
from collections.abc import Hashable

from dpaudit.core.session import Session
from dpaudit.report.records import Finding, Results


def merge(session: Session, source: Hashable, results: Results) -> list[Finding]:
    """Return the new findings. A source's later results replace its earlier counts."""
    seen: Counter[Hashable] = Counter()
    for call in results.calls:
        seen[kind := (call.model, call.rank, call.training, call.inputs)] += 1
        session.put_call((source, kind, seen[kind]), call)
    session.note(*results.not_checked)
    session.ignored.add(results.ignored)
    return session.record(results.findings)
