"""Draws a DataParallel call: inputs cut into chunks, the replicas, and outputs joined beside one device's."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from dpaudit.report import wording
from dpaudit.report.html import blocks
from dpaudit.report.html.blocks import Figure
from dpaudit.report.html.lanes import MOST_DRAWN, Lanes, absence, badges, figure, findings_on, height_for, model_box
from dpaudit.report.html.markup import Content, Markup, table, tag
from dpaudit.report.html.svg import Pen
from dpaudit.report.records import Call, Finding, TensorRecord
from dpaudit.report.terminal import batch_axis

_KEY = "Colours tell the samples apart; grey has no known batch axis. Dashed lines are cuts."


def differs(output: TensorRecord) -> bool:
    """Return whether the gathered output has another shape than on one device."""
    return output.one_device_shape not in (None, output.shape)


class SplitPicture:
    """The picture of one call, with the findings marked on the tensors that they name."""

    def __init__(self, call: Call, findings: Sequence[Finding]) -> None:
        self._call, self._findings = call, findings
        records = (*call.inputs, *call.outputs)
        per_replica = list(zip_longest(*(record.chunks for record in records)))
        self._called = len(per_replica)
        self._lanes = Lanes.choose("replica", max(call.replicas, self._called), per_replica)
        self._height = height_for(len(records))
        sizes = (blocks.of_input(record, call.dim).batch_size for record in call.inputs)
        self._batch_size = next(filter(None, sizes), 0)

    def parts(self) -> Iterator[Markup]:
        """Yield the picture, and tables of the tensors that it has no room for."""
        inputs, more_inputs = self._choose_drawn(self._call.inputs, lambda record: False)
        outputs, more_outputs = self._choose_drawn(self._call.outputs, differs)
        rows = [
            self._lanes.row("names", None, self._lanes.name),
            *map(self._input, inputs),
            self._lanes.row("models", None, self._replica),
            *map(self._output, outputs),
        ]
        yield self._lanes.picture(rows, _KEY)
        if more_inputs:
            cells = (
                (record.path, wording.shape(record.shape), _per_replica(record), batch_axis(record))
                for record in more_inputs
            )
            listed = table(["input", "shape", "per replica", "batch axis"], cells)
            yield tag("details", tag("summary", wording.count(len(more_inputs), "more input")), listed)
        if more_outputs:
            listed = table(
                ["output", "per replica", "joined", "one device", "batch axis"],
                (
                    (
                        record.path,
                        _per_replica(record),
                        wording.shape(record.shape),
                        wording.shape(record.one_device_shape),
                        batch_axis(record),
                    )
                    for record in more_outputs
                ),
            )
            yield tag("details", tag("summary", wording.count(len(more_outputs), "more output")), listed)

    def _choose_drawn(
        self, records: Sequence[TensorRecord], is_odd: Callable[[TensorRecord], bool]
    ) -> tuple[list[TensorRecord], list[TensorRecord]]:
        """Return the tensors to draw, and the rest. Faults go first, then one of each shape."""
        first_of_shape = {record.shape: index for index, record in reversed(list(enumerate(records)))}

        def sort_key(index: int) -> tuple[bool, ...]:
            record = records[index]
            is_repeat = first_of_shape[record.shape] != index
            return not findings_on(record.path, self._findings), not is_odd(record), is_repeat

        order = sorted(range(len(records)), key=sort_key)
        return [records[i] for i in sorted(order[:MOST_DRAWN])], [records[i] for i in sorted(order[MOST_DRAWN:])]

    def _is_idle(self, index: int) -> bool:
        return 0 < self._called <= index

    def _replica(self, index: int) -> Markup:
        return absence("idle") if self._is_idle(index) else model_box(self._call.model)

    def _input(self, record: TensorRecord) -> Markup:
        layout = blocks.of_input(record, self._call.dim)
        pen = Pen(layout, self._height)
        label = f"batch axis: {batch_axis(record)}"
        whole = tag(
            "div.axes",
            tag("span.across", label) if layout.samples_run_across else None,
            figure(pen, layout.whole, record.shape),
            tag(
                "span.down",
                tag("span", label) if not layout.samples_run_across else None,
                tag("b", f"cut on axis {layout.cut_axis}") if len(layout.whole) > 1 else None,
            ),
        )
        return self._row("input", record, layout, pen, whole, tag("p.says", _what_replicas_get(record, layout)))

    def _output(self, record: TensorRecord) -> Markup:
        layout = blocks.of_output(record, self._call.dim, self._batch_size)
        pen = Pen(layout, self._height)
        joined = figure(pen, layout.whole, record.shape, "join") if layout.whole else absence("no result")
        single = figure(pen, layout.one_device, record.one_device_shape) if layout.one_device else absence("not known")
        sign = ""
        if layout.one_device:
            sign = tag("b", "≠") if differs(record) else "same shape"
        comparison = tag(
            "div.versus",
            tag("div", tag("span", "joined"), joined),
            tag("div.sign", sign),
            tag("div", tag("span", "one device"), single),
        )
        return self._row("output", record, layout, pen, tag("p.aside", f"batch axis: {batch_axis(record)}"), comparison)

    def _row(self, side: str, record: TensorRecord, layout: Figure, pen: Pen, left: Content, right: Content) -> Markup:
        def chunk(index: int) -> Content:
            if index < len(layout.chunks) and (block := layout.chunks[index]):
                return figure(pen, (block,), record.chunks[index])
            if self._is_idle(index):
                return absence("idle")
            return absence("missing" if index < len(layout.chunks) else "-")

        findings = findings_on(record.path, self._findings)
        # An output of the wrong shape is often the consequence of a finding that names an input.
        blame = findings or (self._findings if differs(record) else ())
        name = tag("p.path", tag("code", record.path, title=record.dtype), badges(findings))
        return self._lanes.row(f"{side}.is-{blame[0].severity}" if blame else side, (name, left), chunk, right)


def _per_replica(record: TensorRecord) -> str:
    return f"{wording.chunks(record.chunks):.200}"


def _what_replicas_get(record: TensorRecord, layout: Figure) -> str:
    pieces = [chunk for chunk in record.chunks if chunk is not None]
    if not record.chunks:
        return "No chunks were seen."
    if lost := sum(block.rows for block in layout.whole if block.dropped):
        rows = sum(block.rows for block in layout.whole)
        return f"Dropped: {lost} of the {rows} rows on axis {layout.cut_axis or 0}."
    if len(pieces) < len(record.chunks):
        return f"{wording.count(len(record.chunks) - len(pieces), 'replica')} would be called without it."
    if set(pieces) == {record.shape}:
        return "Not cut: each replica gets all of it." if len(pieces) > 1 else "Not cut: one replica gets all of it."
    if layout.batch_axis is None:
        return "Each replica gets a part of it."
    return f"Each replica gets {'a sliver of every sample' if layout.samples_run_across else 'whole samples'}."
