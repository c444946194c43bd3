"""Logs how each call of a model is split and gathered. It reads only shapes, so it never waits for a GPU.

A line, which is also the message of a record of the ``dpaudit`` logger::

    Net call 3 on 4 GPU replicas: args[0] (8, 5) -> 4 x (2, 5), batch axis 0; output 4 x (2, 3) -> (8, 3)
"""

import itertools
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from dpaudit.core import trees
from dpaudit.core.batch import Batch, tensor_records
from dpaudit.core.options import LogMode
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.core.session import logger
from dpaudit.dp import structure
from dpaudit.dp.chunk_shapes import scattered_shapes
from dpaudit.dp.live.audited_call import AuditedCall, CallKind
from dpaudit.dp.live.inferred_shapes import with_inferred_outputs
from dpaudit.dp.live.real_call import ObservedCall
from dpaudit.dp.wrappers import Target
from dpaudit.report import summary, wording
from dpaudit.report.records import Call, Shape, TensorRecord
from dpaudit.report.words import printable

_MAX_TENSORS_IN_LINE = 12  # of the inputs, and of the outputs; the record's fields have them all
_MAX_CACHED_SHAPES = 1024

Chunks = Sequence[Mapping[KeyPath, Shape]]


class LogRequest(NamedTuple):
    """A call that is to be logged once it has run."""

    number: int
    level: int
    is_asked_for: bool  # by ``log=``, and not only by the logger's level
    call: Call = Call("")
    chunks: Chunks = ()  # if it runs on one device: those that scatter would make


class CallLog:
    """Numbers the calls of one model, and logs those that ``log=`` or the logger's level asks for."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._chunks: dict[object, Chunks] = {}

    def request(self, mode: LogMode | None, audited: AuditedCall | None) -> LogRequest | None:
        """Count a call, and return a request if it is to be logged."""
        number = next(self._numbers)
        if mode == "all" or (mode and audited and audited.has_new_shapes):
            return LogRequest(number, logging.INFO, True)
        level = logging.INFO if audited and audited.is_listed else logging.DEBUG
        return LogRequest(number, level, False) if logger.isEnabledFor(level) else None

    def with_inputs(self, request: LogRequest, target: Target, call: Call, batch: Batch) -> LogRequest:
        """Return the request with the inputs' shapes, which have to be read before forward can change them."""
        if call.runner != "emulated":
            return request._replace(call=call)
        if (key := (call.inputs, call.replicas, call.dim)) not in self._chunks:
            if len(self._chunks) >= _MAX_CACHED_SHAPES:
                self._chunks.clear()
            self._chunks[key] = ()
            with suppress(RuntimeError, IndexError, ValueError):  # scatter refuses them, which is a finding
                self._chunks[key] = scattered_shapes(target, batch)
        return request._replace(call=call, chunks=self._chunks[key])


def write(request: LogRequest, kind: CallKind, observed: ObservedCall, output: Any, error: Exception | None) -> None:
    """Give the call's record to the logger's handlers. A line that ``log=`` asks for is also sure to be printed."""
    call, error_text = _shapes_of(request, kind, observed, output), None if error is None else wording.error(error)
    fields = {name: getattr(call, name) for name in ("model", "runner", "replicas", "dim", "inputs", "outputs")}
    fields |= {"call_number": request.number, "error": error_text}
    line = printable(describe(call, request.number, error_text))
    # Made by hand to get past the logger's own level, which is WARNING unless the user has set one.
    record = logger.makeRecord(logger.name, request.level, __file__, 0, "%s", (line,), None, extra=fields)
    handlers = [handler for handler in _handlers() if handler.level <= request.level]
    if handlers:
        logger.handle(record)
    is_printed = any(getattr(handler, "stream", None) in (sys.stderr, sys.stdout) for handler in handlers)
    if request.is_asked_for and not is_printed:
        with suppress(OSError):  # a closed pipe must not end the training
            sys.stderr.write(f"dpaudit: {line}\n")


def _shapes_of(request: LogRequest, kind: CallKind, observed: ObservedCall, output: Any) -> Call:
    """Return the record of this very call, with the batch axes that are known of its kind."""
    call, known = request.call, kind.measured or kind.listed or request.call
    chunks = [{str(path): shape for path, shape in chunk.items()} for chunk in observed.chunks or request.chunks]
    inputs = [replace(record, chunks=tuple(chunk.get(record.path) for chunk in chunks)) for record in call.inputs]
    if call.runner == "emulated":
        outputs = structure.output_records(structure.slots([], [], output, structure.MISSING), {})
    elif pieces := observed.outputs:
        outputs = structure.output_records(structure.slots(pieces, [()] * len(pieces), structure.MISSING, output), {})
    else:
        outputs = tensor_records(trees.tensors(output, OUTPUT))
    call = replace(call, inputs=_with_axes(inputs, known.inputs), outputs=_with_axes(outputs, known.outputs))
    return with_inferred_outputs(call, kind.measured) if kind.measured and call.runner == "emulated" else call


def _with_axes(records: Sequence[TensorRecord], known: Sequence[TensorRecord]) -> tuple[TensorRecord, ...]:
    by_path = {record.path: record for record in known}
    return tuple(
        replace(record, batch_dim=other.batch_dim, batch_dim_source=other.batch_dim_source)
        for record in records
        for other in [by_path.get(record.path, record)]
    )


def _handlers() -> Iterator[logging.Handler]:
    """Yield the handlers that the logger passes its records to."""
    current = None if logger.disabled else logger
    while current:
        yield from current.handlers
        current = current.parent if current.propagate else None


def describe(call: Call, number: int, error: str | None) -> str:
    """Return the line for one call."""
    replicas = wording.count(call.replicas, summary.REPLICA_NOUNS[call.runner])
    split_on = f", dim={call.dim}" if call.dim else ""
    parts = [
        *_shortened(list(map(_input, call.inputs)), "inputs"),
        *_shortened(list(map(_output, call.outputs)), "outputs"),
    ]
    if error:
        parts.append(f"raised {error}")
    return f"{call.model} call {number} on {replicas}{split_on}: {'; '.join(parts) or 'no tensors'}"


def _shortened(parts: Sequence[str], noun: str) -> Sequence[str]:
    if len(parts) <= _MAX_TENSORS_IN_LINE:
        return parts
    return [*parts[: _MAX_TENSORS_IN_LINE - 1], f"{len(parts) - _MAX_TENSORS_IN_LINE + 1} more {noun}"]


def _input(record: TensorRecord) -> str:
    """Return ``args[0] (8, 5) -> 4 x (2, 5), batch axis 0``."""
    if record.batch_dim is None:
        axis = "batch axis unknown" if record.batch_dim_source == "unknown" else "no batch axis"
    else:
        axis = f"batch axis {record.batch_dim}"
    if record.batch_dim_source == "guessed":
        axis += " (guessed)"
    chunks = f" -> {wording.chunks(record.chunks)}" if record.chunks else ""
    return f"{record.path} {wording.shape(record.shape)}{chunks}, {axis}"


def _output(record: TensorRecord) -> str:
    """Return ``output 4 x (2, 3) -> (8, 3)``."""
    if not record.chunks:
        if record.one_device_shape is None:
            return f"{record.path} {wording.shape(record.shape)}"
        return f"{record.path} {record.one_device_shape} on one device"
    gathered = "not gathered" if record.shape is None else wording.shape(record.shape)
    return f"{record.path} {wording.chunks(record.chunks)} -> {gathered}"
