"""A memory forecast: the table of GPUs, and for each a chart of its memory over the step with the peak."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from dpaudit.report import memory
from dpaudit.report.html.markup import Markup, table, tag
from dpaudit.report.html.svg import colour
from dpaudit.report.records import GpuMemory
from dpaudit.report.wording import size

# In pixels.
_WIDTH, _HEIGHT = 760, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 750, 12, 206
_LETTER = 7

_MOST_CHARTS = 8
_FURTHEST_CAPACITY = 3  # times what is needed; a line above that would flatten the chart


def sections(gpus: Sequence[GpuMemory]) -> Iterator[Markup]:
    """Yield the page's section with the verdicts, and one for each GPU that differs from its neighbour."""
    yield tag("section", tag("h2", "Memory of each GPU"), table(memory.HEADERS, memory.rows(gpus)))
    for label, gpu in memory.alike(gpus)[:_MOST_CHARTS]:
        savings = [tag("li", line) for line in memory.savings(gpu)]
        yield tag(
            "section",
            tag("h2", memory.peak_title(label, gpu)),
            _chart(label, gpu) if gpu.timeline else None,
            table(memory.PART_HEADERS, memory.part_rows(gpu)),
            table(memory.TENSOR_HEADERS, memory.tensor_rows(gpu)) if gpu.tensors else None,
            [tag("h3", "What to change"), tag("ul", savings)] if savings else None,
        )


def _chart(label: str, gpu: GpuMemory) -> Markup:
    """Return stacked areas for the parts of the allocated memory, with the phases along the bottom."""
    points = gpu.timeline
    names = list(dict.fromkeys(part.name for point in points for part in point.parts))
    sizes = [{part.name: part.size for part in point.parts} for point in points]
    shows_capacity = gpu.capacity is not None and gpu.capacity <= _FURTHEST_CAPACITY * gpu.needed
    levels = {"needed": gpu.needed} | ({"capacity": gpu.capacity or 0} if shows_capacity else {})
    top = max(1, *levels.values(), *(sum(point.values()) for point in sizes))
    fills = {name: colour(index / max(len(names) - 1, 1)) for index, name in enumerate(names)}

    def x(position: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * position / len(points)

    def y(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * value / top

    def shapes() -> Iterator[Markup]:
        for depth in range(len(names), 0, -1):  # each is drawn over those above it
            heights = (y(sum(point.get(name, 0) for name in names[:depth])) for point in sizes)
            outline = "".join(f"V{height:.1f}H{x(position + 1):.1f}" for position, height in enumerate(heights))
            area = f"M{_LEFT} {_BOTTOM}{outline}V{_BOTTOM}Z"
            yield tag(
                "path", tag("title", names[depth - 1]), d=area, style=f"fill:{fills[names[depth - 1]]};stroke:none"
            )
        yield tag("path.axis", d=f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}")
        for (name, level), anchor in zip(levels.items(), ("text", "text.end"), strict=False):
            yield tag("path.parting", d=f"M{_LEFT} {y(level):.1f}H{_RIGHT}")
            yield tag(anchor, f"{name}: {size(level)}", x=_RIGHT if "end" in anchor else _LEFT + 4, y=y(level) - 3)
        yield from (tag("text.end", size(level), x=_LEFT - 6, y=y(level) + 4) for level in (0, top // 2, top))
        start = 0
        for phase, run in groupby(point.phase for point in points):
            stop = start + len(list(run))
            yield tag("path.axis", d=f"M{x(start):.1f} {_BOTTOM}v6")
            if x(stop) - x(start) > _LETTER * len(phase):
                yield tag("text", phase, x=x(start) + 3, y=_BOTTOM + 16)
            start = stop

    description = {"aria-label": f"memory of {label} over the step with its peak"}
    chart = tag("svg", shapes(), viewBox=f"0 0 {_WIDTH} {_HEIGHT}", width=_WIDTH, role="img", **description)
    legend = ([tag("span", "\N{BLACK SQUARE}", style=f"color:{fills[name]}"), f" {name} "] for name in names)
    return tag("div.curves", tag("figure", chart, tag("figcaption", legend)))
