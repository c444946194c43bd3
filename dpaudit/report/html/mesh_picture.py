"""Draws a sharded model: its mesh, with a colour for each rank, and its parameters cut into the ranks' shards."""

import math
from collections.abc import Iterator

from dpaudit.report import shard_table, wording
from dpaudit.report.html.markup import Markup, table, tag
from dpaudit.report.html.svg import colour
from dpaudit.report.records import Call, Mesh, Shape, TensorRecord

_MOST_DRAWN, _MOST_RANKS = 18, 256
_CELL, _SIDE, _LABEL = 28, 96, 14  # pixels: of a rank in the mesh, of a parameter, and of the least that is labelled

Box = tuple[float, float, float, float]  # top, left, height and width, as shares of the whole


def section(call: Call) -> Markup:
    """Return the page's section for a sharded model, with its drawings and its table."""
    figures: list[Markup] = []
    if (mesh := call.mesh) and 0 < len(mesh.ranks) <= _MOST_RANKS and min(mesh.shape, default=0) > 0:
        ranks = sorted(mesh.ranks)
        figures = [_mesh(mesh, ranks), *(_parameter(record, ranks) for record in call.parameters[:_MOST_DRAWN])]
    return tag(
        "section",
        tag("h2", shard_table.title(call)),
        tag("div.shards", figures) if figures else None,
        table(shard_table.HEADERS, shard_table.rows(call)),
        (tag("p.aside", remark) for remark in shard_table.remarks(call)),
    )


def _mesh(mesh: Mesh, ranks: list[int]) -> Markup:
    """Draw the mesh, with its last axis across and the others down."""
    across = mesh.shape[-1]
    down = math.ceil(len(mesh.ranks) / across)
    cells = (
        _tile((index // across * _CELL, index % across * _CELL, _CELL, _CELL), [rank], ranks)
        for index, rank in enumerate(mesh.ranks)
    )
    directions = [f"{', '.join(mesh.axes[:-1])} down"] if len(mesh.axes) > 1 else []
    directions += [f"{axis} across" for axis in mesh.axes[-1:]]
    return tag("figure", _svg(cells, down * _CELL, across * _CELL), tag("figcaption", ", ".join(["mesh", *directions])))


def _parameter(record: TensorRecord, ranks: list[int]) -> Markup:
    holders: dict[Box, list[int]] = {}
    for rank, chunk, offset in zip(ranks, record.chunks, record.offsets, strict=False):
        if box := _box(record.shape or (), chunk, offset):
            holders.setdefault(box, []).append(rank)
    width = _SIDE if len(record.shape or ()) > 1 else 2 * _CELL
    tiles = (
        _tile((top * _SIDE, left * width, tall * _SIDE, wide * width), owners, ranks)
        for (top, left, tall, wide), owners in holders.items()
    )
    caption = tag("figcaption", record.path, " ", wording.shape(record.shape))
    return tag("figure", _svg(tiles, _SIDE, width), caption)


def _box(whole: Shape, chunk: Shape | None, offset: Shape | None) -> Box | None:
    """Return a shard's place in its parameter, or None if it is empty.

    The first axis runs down, and across runs the next one that is cut. A flattened shard is a band of rows.
    """
    if chunk is None or offset is None or len(offset) != len(chunk) or min(whole + chunk, default=1) < 1:
        return None
    if len(chunk) != len(whole):
        whole = (math.prod(whole),)
    spans = [
        (min(start / size, 1), min(length / size, 1)) for start, length, size in zip(offset, chunk, whole, strict=False)
    ]
    top, tall = spans[0] if spans else (0, 1)
    left, wide = min([*spans[1:], (0, 1)], key=lambda span: span[1])
    return top, left, tall, wide


def _tile(box: Box, owners: list[int], ranks: list[int]) -> Iterator[Markup]:
    """Draw one shard, with the colours of the ranks that hold it side by side."""
    top, left, tall, wide = box
    width_per_rank = wide / len(owners)
    for index, rank in enumerate(owners):
        fill = colour(ranks.index(rank) / max(len(ranks) - 1, 1) * 0.7 + 0.2)
        place = {"x": left + index * width_per_rank, "y": top, "width": width_per_rank, "height": tall}
        yield tag("rect.blended", tag("title", f"rank {rank}"), fill=fill, **place)
    yield tag("rect.shard", x=left, y=top, width=wide, height=tall)
    label = "=".join(map(str, owners))
    if tall >= _LABEL and wide >= _LABEL / 2 * len(label):
        yield tag("text", label, x=left + wide / 2, y=top + tall / 2 + 4)


def _svg(parts: Iterator[Iterator[Markup]], height: float, width: float) -> Markup:
    return tag("svg", parts, width=width, height=height, viewBox=f"0 0 {width} {height}")
