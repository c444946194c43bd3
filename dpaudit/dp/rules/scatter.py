"""Rules on how the inputs are cut."""

from collections.abc import Iterator, Sequence
from math import ceil, prod

from dpaudit.dp.evidence import Evidence, Spot, WrongCut
from dpaudit.dp.rules.phrases import FOR_GRAPHS, consequence, spot_fields, with_fix
from dpaudit.report import wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, TensorRecord

_RULES = {"shared": "shared-input-split", "unsplit": "unsplit-input"}


def findings(evidence: Evidence) -> Iterator[Finding]:
    """Yield the findings on scatter: lost rows, replicas without an input, wrong cuts and idle replicas."""
    by_kind: dict[str, list[WrongCut]] = {}
    for cut in evidence.cuts:
        by_kind.setdefault(cut.kind, []).append(cut)
    lost = _lost_rows(evidence) or _empty_replica(evidence)
    # An input of length 1 starves the others whatever it is meant to be. Otherwise the loss follows from a wrong cut.
    single = [record.path for record in _scattered(evidence) if _length(record, evidence.call.dim) == 1]
    if lost and (not evidence.cuts or any(str(cut.path) in single and cut.kind != "items" for cut in evidence.cuts)):
        yield lost
        by_kind = {kind: cuts for kind, cuts in by_kind.items() if not any(str(cut.path) in single for cut in cuts)}
        lost = None
    for cuts in by_kind.values():
        yield _wrong_cut(cuts, evidence, lost.message if lost else "")
        lost = None
    if evidence.custom_scatter and evidence.compared and not evidence.outputs and not evidence.cuts:
        yield from _dropped_by_subclass(evidence)
    if not evidence.cuts and not evidence.custom_scatter:
        yield from _declared_otherwise(evidence)
        yield from _idle(evidence)


def _scattered(evidence: Evidence) -> list[TensorRecord]:
    """Return the per-sample inputs that torch's own scatter has cut."""
    return (
        []
        if evidence.custom_scatter
        else [
            record
            for record in evidence.call.inputs
            if record.chunks and record.path not in map(str, evidence.per_replica_inputs)
        ]
    )


def _length(record: TensorRecord, dim: int) -> int | None:
    shape = record.shape or ()
    return shape[dim] if -len(shape) <= dim < len(shape) else None


def _pieces(record: TensorRecord, evidence: Evidence) -> int:
    """Return how many chunks ``torch.chunk`` makes of an input."""
    length, replicas = _length(record, evidence.call.dim), evidence.call.replicas
    if not length:
        return replicas
    chunk_size = ceil(length / replicas)
    return ceil(length / chunk_size)


def _chunks_note(record: TensorRecord) -> str:
    """Return a sentence on what scatter made of an input."""
    if [chunk for chunk in record.chunks if chunk is not None] == [record.shape]:
        return f"its shape {record.shape} makes a single chunk, for replica 0"
    return f"its shape {record.shape} is cut into {wording.chunks(record.chunks)}"


def _cause(evidence: Evidence, record: TensorRecord) -> tuple[str, Spot]:
    """Return a sentence on an input's wrong cut, and its line. Both are empty if it has none."""
    for cut in evidence.cuts:
        if str(cut.path) == record.path and cut.kind in ("axis", "shared"):
            what = "has no batch axis" if cut.axis is None else f"has its batch on axis {cut.axis}"
            return f"{record.path} {what}", cut.spot
    return "", Spot()


def _lost_rows(evidence: Evidence) -> Finding | None:
    """Return the finding for rows that reach no replica because another input makes fewer chunks, or None."""
    records = _scattered(evidence)
    for record in records:
        dim, kept = evidence.call.dim, [chunk for chunk in record.chunks if chunk is not None]
        rows = _length(record, dim) if kept and all(kept[0]) else None  # an empty tensor has nothing to lose
        if rows and (arrived := sum(chunk[dim] for chunk in kept)) < rows:
            shortest = min(records, key=lambda other: _pieces(other, evidence))
            cause, spot = _cause(evidence, shortest)
            advice = f"give {shortest.path} one row per sample along axis {dim}, or keep it in a buffer"
            if shortest.batch_dim not in (None, dim % len(shortest.shape or (1,))):
                advice = f"pass {shortest.path}.movedim({shortest.batch_dim}, {dim}), and move the axis back in forward"
            return finding(
                "dropped-samples",
                f"only {arrived} of the {rows} rows of {record.path} reach a replica",
                path=record.path,
                notes=[
                    f"{record.path} is cut into {wording.count(_pieces(record, evidence), 'chunk')}, "
                    f"but {shortest.path} of shape {shortest.shape} into {_pieces(shortest, evidence)}; "
                    "scatter drops the chunks that have no partner",
                    cause,
                    consequence(evidence),
                ],
                help=with_fix(advice, evidence),
                **spot_fields(spot),
            )
    return None


def _dropped_by_subclass(evidence: Evidence) -> Iterator[Finding]:
    """Yield the finding for a subclass whose scatter leaves out rows of the first input."""
    for record in evidence.call.inputs[:1]:
        kept = [chunk for chunk in record.chunks if chunk is not None]
        if record.shape and kept and sum(map(prod, kept)) < prod(record.shape):
            yield finding(
                "dropped-samples",
                f"this DataParallel's own scatter leaves out some rows of {record.path}",
                path=record.path,
                location=evidence.called_at,
                notes=[_chunks_note(record)],
                help="make the chunks' sizes add up to the batch's, also where it does not divide evenly",
            )


def _empty_replica(evidence: Evidence) -> Finding | None:
    """Return the finding for a replica that would run without one of its arguments, or None."""
    for record in _scattered(evidence):
        if None in record.chunks and any(record.chunks):
            empty = [index for index, chunk in enumerate(record.chunks) if chunk is None]
            cause, spot = _cause(evidence, record)
            made = len(record.chunks) - len(empty)

            advice = "pass all arguments by position, or all by keyword"
            if cause:
                advice = f"give {record.path} one row per sample along axis {evidence.call.dim}, or build it in forward"
            return finding(
                "empty-replica",
                f"{'replicas' if empty[1:] else 'replica'} {wording.listing(empty)} would run without {record.path}",
                path=record.path,
                notes=[
                    f"{record.path} of shape {record.shape} is cut into {wording.count(made, 'chunk')}, "
                    f"but other arguments make {len(record.chunks)} replicas run",
                    cause,
                    consequence(evidence),
                ],
                help=with_fix(advice, evidence),
                **spot_fields(spot),
            )
    return None


def _wrong_cut(cuts: Sequence[WrongCut], evidence: Evidence, lost_rows: str) -> Finding:
    """Return one finding for all wrong cuts of one kind. ``lost_rows`` says which rows they lose, if any."""
    cut = cuts[0]
    dim = evidence.call.dim if cut.split_on is None else cut.split_on
    record = next((record for record in evidence.call.inputs if record.path == str(cut.path)), None)
    became = _chunks_note(record) if record and record.chunks else ""
    verb = "is split" if became else "cannot be split"
    others = wording.listing(other.path for other in cuts[1:])
    guess = (
        "this is a guess from the shapes and the layers' batch_first"
        if cut.source == "guessed" and cut.kind != "packed"
        else ""
    )
    if cut.kind == "axis":
        message = f"{cut.path} {verb} along axis {dim}, but its batch axis is {cut.axis}"
        became, advice = _wrong_axis(cut, dim, record, became, evidence)
        if others:
            advice += f"; move the batch axis of {others} too"
            if evidence.time_major_layers:
                advice += ", and move it back in forward where batch_first does not apply, as to an RNN's state"
    elif cut.kind == "shared":
        message = f"{cut.path} has no batch axis, but {verb} along axis {dim}"
        became, advice = _without_batch_axis(cut, record, became)
    elif cut.kind == "unsplit":
        message = f"{cut.path} holds per-sample data, but scatter does not split this {cut.type_name}"
        became = "every replica gets all of it: scatter cuts only tensors, and looks only into tuples, lists and dicts"
        advice = "pass that data as tensors, in a tuple or a plain dict"
        if cut.source == "guessed" and evidence.fix is None:
            advice = f"pass tensors with one row per sample; {FOR_GRAPHS}"
    elif cut.kind == "items":
        message = f"{cut.path} has one entry per sample, but scatter cuts inside each entry"
        became = f"every replica gets all the entries, each cut along its own axis {dim}"
        advice = "pad the entries and stack them into one tensor"
    elif cut.kind == "packed":
        message = f"{cut.path} is a PackedSequence, whose data and batch_sizes are cut along time"
        advice = "pass the padded tensor and the lengths, and pack inside forward"
    else:
        message = f"{cut.path} has several rows per sample, and is cut in the middle of a sample"
        advice = "give it a batch axis of its own, and flatten it inside forward"
    return finding(
        _RULES.get(cut.kind, "non-batch-split"),
        message,
        severity=None if evidence.compared else "warning",
        path=str(cut.path),
        notes=[became, others and f"the same goes for {others}", lost_rows, consequence(evidence), guess],
        help=with_fix(advice, evidence),
        **spot_fields(cut.spot),
    )


def _without_batch_axis(cut: WrongCut, record: TensorRecord | None, became: str) -> tuple[str, str]:
    """Return the note and the help for an input that is cut although it has no row for each sample."""
    if record and record.shape == ():
        return became and f"{became}, but each replica needs all of it", "pass it as a Python number"
    advice = "keep it in a buffer, build it in forward, or expand it to one row per sample"
    if not cut.fails_uncut:
        return became and f"{became}, but each replica needs all of it", advice
    return (
        became and f"{became}; a replica that gets all of it fails too",
        "if its entries belong to certain samples, as concatenated targets or a graph's edges do, pad them to one row "
        f"per sample; {FOR_GRAPHS}.\nIf all samples share it, {advice}",
    )


def _wrong_axis(
    cut: WrongCut, dim: int, record: TensorRecord | None, became: str, evidence: Evidence
) -> tuple[str, str]:
    """Return the note and the help for an input that is cut along the wrong axis."""
    if record is None or record.shape is None or cut.axis is None or _length(record, dim) is None:
        return became, f"give it a batch axis at position {dim}, as unsqueeze does"
    shape = list(record.shape)
    layers = [name for name in evidence.time_major_layers if name == cut.spot.module]
    if not layers and not evidence.compared:  # shapes alone do not say which layer is at fault
        layers = list(evidence.time_major_layers[:1])
    if (chunk := next(iter(record.chunks), None)) and chunk != record.shape:
        is_time = layers and str(cut.path) == evidence.call.inputs[0].path
        slices = "steps" if is_time else f"entries of axis {dim}"
        who = "each replica" if len(set(record.chunks)) == 1 else "replica 0"
        became += f": {who} gets all {shape[cut.axis]} samples, but only {chunk[dim]} of the {shape[dim]} {slices}"
    shape.insert(dim % len(shape), shape.pop(cut.axis))
    moved = f"pass it as {tuple(shape)}, with .movedim({cut.axis}, {dim}),"
    if layers and dim == 0:
        return became, f"{moved} and set batch_first=True on {_each_of(evidence.time_major_layers)}"
    return became, f"{moved} and move the axis back inside forward"


def _each_of(layers: Sequence[str]) -> str:
    """Return the layers' names. All must change at once, or the model computes something else."""
    return layers[0] if len(layers) == 1 else f"all {len(layers)} time-major layers: {wording.listing(layers)}"


def _declared_otherwise(evidence: Evidence) -> Iterator[Finding]:
    """Yield an info finding for each input that is harmlessly cut along another axis than the declared one."""
    for record in _scattered(evidence):
        if (
            record.batch_dim_source == "declared"
            and record.shape
            and record.batch_dim not in (None, evidence.call.dim % len(record.shape))
        ):
            yield finding(
                "non-batch-split",
                f"{record.path} is split along axis {evidence.call.dim}, but its batch axis is {record.batch_dim}",
                severity="info",
                path=record.path,
                notes=["the result is the same, since this model treats the slices of both axes separately"],
                help=f"use dim={record.batch_dim}, before adding a layer that works along axis {evidence.call.dim}",
            )


def _idle(evidence: Evidence) -> Iterator[Finding]:
    """Yield a finding if the batch makes fewer chunks than there are replicas."""
    records, replicas = _scattered(evidence), evidence.call.replicas
    if not records or _lost_rows(evidence) or _empty_replica(evidence):
        return
    used, size = len(records[0].chunks), _length(records[0], evidence.call.dim)
    if size and used < replicas:
        yield finding(
            "idle-replica",
            f"only {used} of the {replicas} replicas {'gets' if used == 1 else 'get'} a chunk",
            path=records[0].path,
            notes=[
                _chunks_note(records[0]),
                "the outputs are right, but code that scales by the number of GPUs will be off",
            ],
            help=f"use a batch size that is a multiple of {replicas}, such as {ceil(size / replicas) * replicas}",
        )
