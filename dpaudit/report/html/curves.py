"""Charts of both runs' loss, gradient norm and learning rate by step, with a mark at the first step that differs."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from dpaudit.report.html.markup import Markup, tag
from dpaudit.report.records import Step

# In pixels.
_WIDTH, _HEIGHT = 360, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 350, 10, 146

_CURVES = {"loss": "loss", "gradient_norm": "gradient norm", "learning_rate": "learning rate"}
_RUNS = ("many", "one")


def section(steps: Sequence[Step]) -> Markup:
    """Return the page's section with the three charts."""
    first_differing = next((step.step for step in steps if step.differs), None)
    legend = [tag("span.key.many", "several devices"), tag("span.key.one", "one device")]
    if first_differing is not None:
        legend.append(tag("span.key.parting", f"they part at step {first_differing}"))
    charts = (
        tag("figure", tag("figcaption", title), _chart(steps, field, title, first_differing))
        for field, title in _CURVES.items()
    )
    remark = tag(
        "p.aside", "One device starts each step from the others' weights, so a difference does not carry over."
    )
    return tag("section", tag("h2", "Training, step by step"), tag("p", legend), tag("div.curves", charts), remark)


def _chart(steps: Sequence[Step], field: str, title: str, first_differing: int | None) -> Markup:
    values = [value for step in steps for value in getattr(step, field) if value is not None]
    if not values:
        return tag("p.absent", "no finite value")
    low, high = min(0.0, *values), max(0.0, *values)
    first, last = steps[0].step, steps[-1].step

    def x(step: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * ((step - first) / (last - first) if last != first else 0.5)

    def y(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * ((value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0)

    def parts() -> Iterator[Markup]:
        yield tag("path.axis", d=f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}")
        yield from (tag("text.end", f"{value:.3g}", x=_LEFT - 6, y=y(value) + 4) for value in sorted({low, high}))
        yield tag("text", f"step {first}", x=_LEFT, y=_BOTTOM + 16)
        yield tag("text.end", str(last), x=_RIGHT, y=_BOTTOM + 16)
        if first_differing is not None:
            yield tag("path.parting", d=f"M{x(first_differing):.1f} {_TOP}V{_BOTTOM}")
        for run, name in enumerate(_RUNS):
            points = [(step.step, value) for step in steps for value in getattr(step, field)[run : run + 1]]
            stretches = (list(group) for is_gap, group in groupby(points, lambda point: point[1] is None) if not is_gap)
            # A stretch of one point shows as a dot, by its round ends.
            lines = (
                "M" + "L".join(f"{x(number):.1f} {y(value):.1f}" for number, value in stretch) + "h0"
                for stretch in stretches
            )
            yield tag(f"path.{name}", d="".join(lines))

    label = {"aria-label": f"{title} by step, on several devices and on one"}
    return tag("svg", parts(), viewBox=f"0 0 {_WIDTH} {_HEIGHT}", width=_WIDTH, role="img", **label)
