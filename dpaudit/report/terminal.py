"""Renders a report as text. Everything goes through rich's ``Text``, so that users' names are never read as markup."""

import io
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from dpaudit.report import memory, shard_table, summary, wording
from dpaudit.report.records import Call, Finding, GpuMemory, Layer, Results, TensorRecord
from dpaudit.report.words import printable

_COLOURS = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan", "ok": "bold green"}
_MOST_SHARDS = 32
_MOST_CALLS = 8
_MOST_INDENTS = 32
_MOST_TENSORS = 24
_MOST_REMARKS = 4  # in a brief report of a pass
_UNWRAPPED = 100_000


def plain_text(results: Results) -> str:
    """Return the whole report without colour, wrapped to the terminal's width."""
    return _capture(renderables(results))


def log_text(results: Results, *, brief: bool = False) -> str:
    """Return the report for a file or a pipe. Lines are not wrapped, so that they can be searched for."""
    return _capture(renderables(results, brief=brief), _UNWRAPPED)


def finding_text(finding: Finding) -> str:
    """Return one finding as the text of a warning, wrapped only if stderr is a terminal."""
    is_terminal = sys.stderr is not None and getattr(sys.stderr, "isatty", bool)()
    return _capture([_finding(finding, name_model=False)], None if is_terminal else _UNWRAPPED)


def renderables(results: Results, *, brief: bool = False) -> Iterator[RenderableType]:
    """Yield the report's parts for rich.

    A brief report gives a pass a few lines, and otherwise leaves out the shapes that no finding concerns.
    """
    yield _text(summary.headline(results), _COLOURS[summary.mood(results)])
    if compared := summary.compared(results):
        yield _text(compared)
    yield from map(_text, summary.coverage(results))
    is_brief_pass = brief and results.ok
    yield from _remarks(results) if is_brief_pass else _details(results, brief)
    if results.memory:
        yield from _memory(results.memory)
    if not brief:
        for title, paths in summary.file_changes(results):
            yield from ("", _text(title, "bold"), _labelled(("  -", path) for path in paths))
    if made_by := summary.made_by(results):
        if results.memory or not is_brief_pass:
            yield ""
        yield _text(made_by, "dim")


def _details(results: Results, brief: bool) -> Iterator[RenderableType]:
    """Yield the findings, the skipped checks and the tables of shapes."""
    several_models = len({call.model for call in results.calls}) > 1
    for finding in results.findings:
        yield from ("", _finding(finding, several_models))
    for title, skips in summary.not_checked(results):
        yield from ("", _text(title, "bold"), _labelled(("  -", str(skip)) for skip in skips))
    if brief:
        faulty = {finding.model for finding in results.findings if finding.severity != "info" and finding.path}
        results = replace(results, calls=tuple(call for call in results.calls if call.model in faulty))
    yield from _shapes(results)


def _memory(gpus: Sequence[GpuMemory]) -> Iterator[RenderableType]:
    """Yield the table of GPUs, and the breakdown of the one that needs the most."""
    label, gpu = memory.fullest(gpus)
    yield from ("", _Table(memory.HEADERS, list(memory.rows(gpus))))
    yield from ("", _text(memory.peak_title(label, gpu), "bold"))
    yield _Table(memory.PART_HEADERS, list(memory.part_rows(gpu)))
    if gpu.tensors:
        yield from ("", _Table(memory.TENSOR_HEADERS, list(memory.tensor_rows(gpu))))
    if gpu.savings:
        yield from ("", _text("what to change", "bold"), _labelled(("  -", line) for line in memory.savings(gpu)))


def _remarks(results: Results) -> Iterator[RenderableType]:
    """Yield the info findings and skipped checks of a brief pass, a line for each."""
    remarks = [*map(_in_a_line, results.findings), *(f"not checked: {skip}" for skip in summary.skipped(results))]
    if len(remarks) > _MOST_REMARKS:
        remarks[_MOST_REMARKS - 1 :] = [f"{len(remarks) - _MOST_REMARKS + 1} more; --verbose shows them"]
    if kernels := summary.stand_ins(results):
        remarks.append(f"stand-ins ran for {wording.listing([skip.what for skip in kernels], len(kernels))}")
    if remarks:
        yield _labelled(("  -", remark) for remark in remarks)


def _in_a_line(finding: Finding) -> str:
    where = f" ({finding.location})" if finding.location else ""
    return finding.headline + where


def _shapes(results: Results) -> Iterator[RenderableType]:
    """Yield the tables of the calls' tensors, of shards and of layers."""
    alike: dict[Call, list[Call]] = {}  # ranks that make the same calls share a table
    for call in results.calls:
        alike.setdefault(replace(call, rank=None, parameters=(), mesh=None), []).append(call)
    for call, *others in list(alike.values())[:_MOST_CALLS]:
        yield from ("", _text(heading(call, *others), "bold"))
        if call.inputs:
            yield _tensors("input", call.inputs, call)
        if call.outputs:
            yield ""
            yield _tensors("output", call.outputs, call)
    if len(alike) > _MOST_CALLS:
        yield from (
            "",
            _text(f"{len(alike) - _MOST_CALLS} more kinds of call are in report.calls and the JSON"),
        )
    for call in filter(lambda call: call.parameters, results.calls):
        rows = shard_table.rows(call)
        if len(rows) > _MOST_SHARDS:
            rows[_MOST_SHARDS:] = [[f"and {len(rows) - _MOST_SHARDS} more"]]
        yield from ("", _text(shard_table.title(call), "bold"), _Table(shard_table.HEADERS, rows))
        yield from (_text(f"  {remark}") for remark in shard_table.remarks(call))
    if results.layers:
        yield from ("", _text("layers, for one chunk", "bold"), _layers(results.layers))


def heading(call: Call, *on_other_ranks: Call) -> str:
    """Return a call's title: the model, where it ran, its mode and its count."""
    if call.runner == "ddp":
        ranks = dict.fromkeys(ranks_call.rank for ranks_call in (call, *on_other_ranks))
        parts = [f"{call.model} on {'ranks' if len(ranks) > 1 else 'rank'} {wording.listing(ranks)} of {call.replicas}"]
    elif call.runner == "devices":
        parts = [f"{call.model}, operation by operation"]
    else:
        assumed = " (assumed: a DataParallel built without a GPU forgets its dim)" if call.dim_assumed else ""
        parts = [
            f"{call.model} on {wording.count(call.replicas, summary.REPLICA_NOUNS[call.runner])}",
            f"dim={call.dim}{assumed}",
        ]
    parts.append("train mode" if call.training else "eval mode")
    if call.count > 1:
        parts.append(f"{call.count} calls")
    return ", ".join(parts)


def _capture(parts: Iterable[RenderableType], width: int | None = None) -> str:
    buffer = io.StringIO()
    width = width or min(max(shutil.get_terminal_size().columns, 60), 120)
    Console(file=buffer, width=width, color_system=None, force_jupyter=False).print(Group(*parts))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _text(text: str, style: str = "") -> Text:
    """Return styled text, with control characters escaped."""
    return Text(printable(text), style=style, overflow="fold")


@dataclass
class _Table:
    """Aligned columns. A first cell that leaves no room gets a line of its own, as a folded path is hard to read."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        lines = [self.headers, *self.rows]
        widths = [max(map(cell_len, column)) + 2 for column in zip_longest(*lines, fillvalue="")]
        room = options.max_width - sum(widths[1:])
        widths[0] = max((size for line in lines if (size := cell_len(line[0]) + 2) <= room), default=2)
        for line in lines:
            cells = list(line)
            if cell_len(cells[0]) + 2 > widths[0]:
                yield _text(f"  {cells[0]}")
                cells[0] = ""
            padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=False))
            yield _text(f"  {''.join(padded)}".rstrip(), "dim" if line is self.headers else "")


def _tensors(side: str, records: Sequence[TensorRecord], call: Call) -> RenderableType:
    shown = records[:_MOST_TENSORS]
    columns = {side: [record.path for record in shown]}
    shapes = [wording.shape(record.shape) for record in shown]
    if call.runner not in summary.REPLICA_NOUNS:
        columns |= {"shape": shapes, "dtype": [record.dtype for record in shown]}
        if any(record.placement for record in shown):
            columns["placement"] = [record.placement for record in shown]
            columns["on this rank"] = [wording.chunks(record.chunks) for record in shown]
    else:
        per_replica = [wording.chunks(record.chunks) for record in shown]
        if side == "input":
            columns |= {"shape": shapes, "per replica": per_replica}
        else:
            one_device = [wording.shape(record.one_device_shape) for record in shown]
            columns |= {"per replica": per_replica, "gathered": shapes, "one device": one_device}
        columns["batch axis"] = [batch_axis(record) for record in shown]
    rows: list[Sequence[str]] = list(zip(*columns.values(), strict=True))
    if len(records) > len(shown):
        rows.append([f"and {len(records) - len(shown)} more"])
    return _Table(list(columns), rows)


def batch_axis(record: TensorRecord) -> str:
    """Return a tensor's batch axis and how it is known, as a table cell."""
    if record.batch_dim is not None:
        return f"{record.batch_dim} ({record.batch_dim_source})"
    return "unknown" if record.batch_dim_source == "unknown" else "none"


def _labelled(lines: Iterable[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in lines:
        grid.add_row(Text(label, style="bold blue"), _text(text))
    return grid


def _finding(finding: Finding, name_model: bool) -> RenderableType:
    title = _text(f"{finding.severity}[{finding.rule}]", _COLOURS[finding.severity])
    return Group(
        Text.assemble(title, _text(f": {finding.message}", "bold"), overflow="fold"),
        _labelled(finding.details(name_model)),
    )


def _layers(layers: Sequence[Layer]) -> RenderableType:
    rows = [
        (
            f"{'  ' * min(layer.depth, _MOST_INDENTS)}{layer.name} ({layer.kind})",
            wording.shape(layer.input_shape),
            wording.shape(layer.output_shape),
            f"{layer.parameters:,}",
        )
        for layer in layers
    ]
    return _Table(["layer", "input", "output", "parameters"], rows)
