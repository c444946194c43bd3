"""Draws calls that nothing splits: a model on each rank of a job, or on the one device of a comparison."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dpaudit.report import wording
from dpaudit.report.html import blocks
from dpaudit.report.html.lanes import MOST_DRAWN, Lanes, absence, badges, figure, findings_on, height_for, model_box
from dpaudit.report.html.markup import Content, Markup, table, tag
from dpaudit.report.html.svg import Pen
from dpaudit.report.records import Call, Finding, TensorRecord
from dpaudit.report.terminal import heading


class RankPicture:
    """The picture of one model's calls. It draws each rank's commonest call, and lists them all."""

    def __init__(self, calls: Sequence[Call], findings: Sequence[Finding]) -> None:
        self._calls, self._findings = calls, findings
        self._is_job = calls[0].runner == "ddp"
        self._usual: dict[int, Call] = {}
        self._counts: dict[int, int] = {}
        for call in sorted(calls, key=lambda call: -call.count):
            self._usual.setdefault(rank := call.rank or 0, call)
            self._counts[rank] = self._counts.get(rank, 0) + call.count
        total = max(calls[0].replicas, max(self._usual) + 1)
        contents = [(self._counts.get(rank), *self._blamed_on(rank)) for rank in range(min(total, len(calls)))]
        self._lanes = Lanes.choose("rank" if self._is_job else "", total, contents)

    def parts(self) -> Iterator[Markup]:
        shown = [self._usual.get(rank, Call("")) for rank in self._lanes.shown]
        inputs = list(dict.fromkeys(record.path for call in shown for record in call.inputs))
        outputs = list(dict.fromkeys(record.path for call in shown for record in call.outputs))
        height = height_for(len(inputs) + len(outputs))
        rows = [
            self._lanes.row("names", None, self._lanes.name),
            *([self._lanes.row("counts", None, self._count)] if self._is_job else []),
            *(self._tensor(path, height) for path in inputs[:MOST_DRAWN]),
            self._lanes.row("models", None, lambda rank: model_box(self._calls[0].model)),
            *(self._tensor(path, height) for path in outputs[:MOST_DRAWN]),
        ]
        yield self._lanes.picture(rows, "Each rank's commonest call is drawn." if self._is_job else "")
        if len(self._calls) > len(self._lanes.shown) or max(len(inputs), len(outputs)) > MOST_DRAWN:
            cells = (
                (heading(call), record.path, wording.shape(record.shape), record.dtype)
                for call in self._calls
                for record in (*call.inputs, *call.outputs)
            )
            yield tag("details", tag("summary", "All shapes"), table(["call", "tensor", "shape", "dtype"], cells))

    def _blamed_on(self, rank: int) -> list[Finding]:
        return [finding for finding in self._findings if rank in finding.ranks]

    def _count(self, rank: int) -> Content:
        count = self._counts.get(rank, 0)
        bar = tag("span.share", style=f"width:{count / max(*self._counts.values(), 1):.0%}")
        return bar, wording.count(count, "call"), badges(self._blamed_on(rank))

    def _tensor(self, path: str, height: int) -> Markup:
        shapes = {
            rank: record.shape
            for rank, call in self._usual.items()
            for record in (*call.inputs, *call.outputs)
            if record.path == path and rank in self._lanes.shown
        }
        layout = blocks.of_input(TensorRecord(path, None, "", tuple(shapes.values())), 0)
        pen, drawn = Pen(layout, height), dict(zip(shapes, layout.chunks, strict=True))

        def cell(rank: int) -> Markup:
            return figure(pen, (block,), shapes[rank]) if (block := drawn.get(rank)) else absence("-")

        return self._lanes.row(
            "whole", tag("p.path", tag("code", path), badges(findings_on(path, self._findings))), cell
        )


def title(calls: Sequence[Call]) -> str:
    """Return the picture's title."""
    first = calls[0]
    if first.runner != "ddp":
        return heading(replace(first, count=sum(call.count for call in calls)))
    return f"{first.model} on {wording.count(first.replicas, 'rank')}, {'train' if first.training else 'eval'} mode"
