"""What all pictures share: a row for each tensor, crossed by a lane for each replica or rank."""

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
    noun: str
    total: int
    shown: Sequence[int]

    @classmethod
    def choose(cls, noun: str, total: int, contents: Sequence[Hashable]) -> "Lanes":
        """Of too many lanes, keep the ends and those whose contents differ from their neighbour's, then a spread."""
        changes = [next(run) for _, run in groupby(range(len(contents)), contents.__getitem__)]
        spread = [total * step // MOST_LANES for step in range(MOST_LANES)]
        wanted = dict.fromkeys([0, total - 1, *changes, len(contents), *spread])
        return cls(noun, total, sorted([index for index in wanted if 0 <= index < total][:MOST_LANES]))

    def row(self, selector: str, left: Content, cell: Callable[[int], Content], right: Content = None) -> Markup:
        cells = (tag("div.lane", cell(index), **{"data-lane": self.name(index)}) for index in self.shown)
        return tag(f"div.tier.{selector}", tag("div.before", left), tag("div.lanes", cells), tag("div.after", right))

    def name(self, index: int) -> str:
        return f"{self.noun} {index}" if self.noun else ""

    def picture(self, rows: Iterable[Markup], key: str = "") -> Markup:
        if self.total > len(self.shown):
            key = f"{len(self.shown)} of the {self.total} {self.noun}s are drawn. {key}"
        return tag("div.picture", rows, tag("p.aside", key) if key else None, style=f"--lanes:{len(self.shown)}")


def findings_on(path: str, findings: Iterable[Finding]) -> list[Finding]:
    """Those about the tensor, or about a container that it is in."""
    return [found for found in findings if found.path and f"{path}.".startswith((f"{found.path}.", f"{found.path}["))]


def badges(findings: Iterable[Finding]) -> Iterator[Markup]:
    for rule, severity in dict.fromkeys((found.rule, found.severity) for found in findings):
        yield tag(f"span.rule.is-{severity}", rule)


def figure(pen: Pen, stack: Stack, shape: Shape | None, seam: str = "cut") -> Markup:
    return tag("figure", pen.draw(stack, seam) if stack else None, tag("figcaption", wording.shape(shape)))


def absence(words: str) -> Markup:
    return tag("span.absent", words)


def model_box(name: str) -> Markup:
    return tag("span.model", name, title=name)


def height_for(tensors: int) -> int:
    """The tallest block's height in pixels."""
    return 120 if tensors <= 4 else 64
