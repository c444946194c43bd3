"""Chooses which of a report's calls are drawn."""

from collections.abc import Hashable, Iterator

from dpaudit.report import wording
from dpaudit.report.html import rank_picture
from dpaudit.report.html.markup import Markup, table, tag
from dpaudit.report.html.rank_picture import RankPicture
from dpaudit.report.html.split_picture import SplitPicture, differs
from dpaudit.report.records import Call, Finding, Results
from dpaudit.report.terminal import heading

_MOST_OPEN = 2  # so that the findings stay within reach
_MOST_DRAWN = 8
_UNSPLIT = ("ddp", "devices")


def of_calls(results: Results) -> Iterator[Markup]:
    """Yield a picture for each kind of call, or for all the ranks of a model. Those that show a fault go first."""
    groups: dict[Hashable, list[Call]] = {}
    for index, call in enumerate(results.calls):
        key = (call.runner, call.model, call.training) if call.runner in _UNSPLIT else index
        groups.setdefault(key, []).append(call)
    faulty = {finding.model for finding in results.findings if finding.severity != "info"}
    order = sorted(
        groups.values(), key=lambda calls: (calls[0].model not in faulty, not any(map(differs, calls[0].outputs)))
    )
    for index, calls in enumerate(order[:_MOST_DRAWN]):
        findings = [finding for finding in results.findings if finding.model in (None, calls[0].model)]
        yield tag("details.call", _picture(calls, findings), **({"open": ""} if index < _MOST_OPEN else {}))
    if rest := [call for calls in order[_MOST_DRAWN:] for call in calls]:
        rows = (
            (heading(call), wording.listing(wording.shape(record.shape) for record in call.inputs)) for call in rest
        )
        yield tag("details.call", tag("summary", f"More kinds of call: {len(rest)}"), table(["call", "inputs"], rows))


def _picture(calls: list[Call], findings: list[Finding]) -> Iterator[Markup]:
    if calls[0].runner in _UNSPLIT:
        yield tag("summary", rank_picture.title(calls))
        yield from RankPicture(calls, findings).parts()
    else:
        yield tag("summary", heading(calls[0]))
        yield from SplitPicture(calls[0], findings).parts()
