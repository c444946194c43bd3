"""Draws blocks, with a colour for each sample."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from dpaudit.report.html.blocks import Block, Figure, Stack
from dpaudit.report.html.markup import Markup, tag

# In pixels.
_LARGEST_CELL = 16
_WIDTH, _LEAST_WIDTH, _LEAST_HEIGHT = 100, 16, 5
_THINNEST_BAND = 4
_OVERHANG = 6  # of a cut, on each side

_MOST_PIECES = _MOST_BANDS = 12
# It runs from dark to light and back as well as through the hues, so neighbours differ for colour-blind readers too.
_RAMP = ("5b4bd6", "2f8fe8", "22c1c3", "58c759", "f2d335", "f7922e", "e8508f")


class Pen:
    """Draws a tensor and its chunks to one scale, so that their sizes can be compared."""

    def __init__(self, layout: Figure, height: int) -> None:
        self._layout = layout
        rows = [sum(block.rows for block in layout.whole), *(block.rows for block in layout.blocks)]
        self._row = min(_LARGEST_CELL, height / max(*rows, 1))
        self._column = min(_LARGEST_CELL, _WIDTH / max([1, *(block.columns for block in layout.blocks)]))

    def draw(self, stack: Stack, seam: str = "cut") -> Markup:
        """Return the blocks as one SVG. ``seam`` is the CSS class of the lines between them: "cut" or "join"."""
        width = max(_LEAST_WIDTH, self._column * max(block.columns for block in stack))
        rows = sum(block.rows for block in stack)
        height = max(_LEAST_HEIGHT, self._row * rows)
        shapes, lines, top, last_line = [], [], 0.0, 0.0
        for block in _coarse(stack):
            if top - last_line >= _LEAST_HEIGHT:
                ends = {"x1": -_OVERHANG, "x2": width + _OVERHANG, "y1": top, "y2": top}
                lines += [tag(f"line.under-{seam}", **ends), tag(f"line.{seam}", **ends)]
                last_line = top
            tall = height * block.rows / rows if rows else height / len(stack)
            shapes.append(tag("g.dropped" if block.dropped else "g", self._bands(block, top, width, tall)))
            top += tall
        full = width + 2 * _OVERHANG
        box = f"{-_OVERHANG} 0 {full:.1f} {height:.1f}"
        svg = "svg.dense" if height / len(stack) < _LARGEST_CELL else "svg"
        return tag(svg, shapes, lines, width=full, height=height, viewBox=box, preserveAspectRatio="none")

    def _bands(self, block: Block, top: float, width: float, height: float) -> Iterator[Markup]:
        if not block.samples or not block.rows * block.columns:
            css_class = "plain" if block.rows * block.columns else "hollow"
            yield tag(f"rect.{css_class}", y=top, width=width, height=height)
            return
        across, first, size = self._layout.samples_run_across, block.samples.start, _length(block.samples)
        length = width if across else height
        bands = max(1, min(size, _MOST_BANDS, int(length / _THINNEST_BAND + 0.01)))
        rect = "rect" if bands == size else "rect.blended"  # outlined bands would be counted as samples
        for start, stop in pairwise(size * band // bands for band in range(bands + 1)):
            fill = colour((first + (start + stop - 1) / 2) / max(self._layout.batch_size - 1, 1))
            offset, extent = length * start / size, length * (stop - start) / size
            if across:
                yield tag(rect, x=offset, y=top, width=extent, height=height, fill=fill)
            else:
                yield tag(rect, y=top + offset, width=width, height=extent, fill=fill)


def _length(samples: range) -> int:
    return samples.stop - samples.start  # len() overflows on the sizes that a saved report may hold


def _coarse(stack: Stack) -> Iterator[Block]:
    """Yield the blocks, with neighbours merged where there are too many to tell apart."""
    kept = [block for block in stack if not block.dropped]
    step = len(kept) // (_MOST_PIECES + 1) + 1
    for run in (kept[start : start + step] for start in range(0, len(kept), step)):
        first, last = run[0].samples, run[-1].samples
        samples = range(first.start, last.stop) if first and last else None
        yield replace(run[0], rows=sum(block.rows for block in run), samples=samples)
    yield from (block for block in stack if block.dropped)


def colour(position: float) -> str:
    """Return the ramp's colour at a position from 0 to 1."""
    index = min(int(position * (len(_RAMP) - 1)), len(_RAMP) - 2)
    part = position * (len(_RAMP) - 1) - index
    below, above = bytes.fromhex(_RAMP[index]), bytes.fromhex(_RAMP[index + 1])
    return "#" + bytes(round(low + (high - low) * part) for low, high in zip(below, above, strict=True)).hex()
