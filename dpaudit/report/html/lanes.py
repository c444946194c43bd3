"""The grid that all pictures share: a row for each tensor, crossed by a *lane* (a column) for each replica or rank."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from dpaudit.report import wording
from dpaudit.report.html.blocks import Stack
from dpaudit.report.html.markup import Content, Markup, tag
from dpaudit.report.html.svg import Pen
from dpaudit.report.records import Finding, Shape

MOST_LANES = 8
MOST_DRAWN = 5  # of a call's inputs, and of its outputs


@dataclass(frozen=True)
class Lanes:
    """The replicas or ranks that a picture shows, out of ``total``."""

    noun: str
    total: int
    shown: Sequence[int]

    @classmethod
    def choose(cls, noun: str, total: int, contents: Sequence[Hashable]) -> "Lanes":
        """Return the lanes to draw: the ends, those whose contents differ from their neighbour's, then a spread."""
        changes = [next(run) for _, run in groupby(range(len(contents)), contents.__getitem__)]
        spread = [total * step // MOST_LANES for step in range(MOST_LANES)]
        wanted = dict.fromkeys([0, total - 1, *changes, len(contents), *spread])
        return cls(noun, total, sorted([index for index in wanted if 0 <= index < total][:MOST_LANES]))

    def row(self, selector: str, left: Content, cell: Callable[[int], Content], right: Content = None) -> Markup:
        """Return a row with ``cell(index)`` in each lane, between ``left`` and ``right``."""
        cells = (tag("div.lane", cell(index), **{"data-lane": self.name(index)}) for index in self.shown)
        return tag(f"div.tier.{selector}", tag("div.before", left), tag("div.lanes", cells), tag("div.after", right))

    def name(self, index: int) -> str:
        return f"{self.noun} {index}" if self.noun else ""

    def picture(self, rows: Iterable[Markup], key: str = "") -> Markup:
        """Return the rows as one picture, with ``key`` as its legend."""
        if self.total > len(self.shown):
            key = f"{len(self.shown)} of the {self.total} {self.noun}s are drawn. {key}"
        return tag("div.picture", rows, tag("p.aside", key) if key else None, style=f"--lanes:{len(self.shown)}")


def findings_on(path: str, findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings about the tensor, or about a container that it is in."""
    return [
        finding
        for finding in findings
        if finding.path and f"{path}.".startswith((f"{finding.path}.", f"{finding.path}["))
    ]


def badges(findings: Iterable[Finding]) -> Iterator[Markup]:
    """Yield a coloured label for each distinct rule."""
    for rule, severity in dict.fromkeys((finding.rule, finding.severity) for finding in findings):
        yield tag(f"span.rule.is-{severity}", rule)


def figure(pen: Pen, stack: Stack, shape: Shape | None, seam: str = "cut") -> Markup:
    """Return a drawn tensor, with its shape as the caption."""
    return tag("figure", pen.draw(stack, seam) if stack else None, tag("figcaption", wording.shape(shape)))


def absence(words: str) -> Markup:
    """Return faint text for a cell that has nothing to draw."""
    return tag("span.absent", words)


def model_box(name: str) -> Markup:
    """Return the box that stands for the model."""
    return tag("span.model", name, title=name)


def height_for(tensors: int) -> int:
    """Return the tallest block's height in pixels, for a picture with this many tensors."""
    return 120 if tensors <= 4 else 64
