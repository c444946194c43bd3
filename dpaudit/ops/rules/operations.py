"""Findings from the operation checks."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from dpaudit.ops.evidence import Entries, Fault, IndexShape, InvalidValue, LargeTensor, OutOfRange, Unspecified
from dpaudit.report import wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, Severity


class Description(NamedTuple):
    """A problem in words: the parts of its finding that do not depend on where it happened."""

    rule: str
    message: str
    notes: list[str]
    help: str
    severity: Severity | None = None


def cause(fault: Fault) -> Hashable:
    """Return a key that is equal for repeats of a fault, so that a line which many layers share is reported once."""
    description, op_site = describe(fault), fault.op_site
    return description.rule, description.severity, op_site.location, op_site.module if fault.fatal else op_site.op


def findings(faults: Iterable[Fault]) -> list[Finding]:
    """Return one finding for each cause."""
    groups: dict[Hashable, list[Fault]] = {}
    for fault in faults:
        groups.setdefault(cause(fault), []).append(fault)
    return [_finding(*group) for group in groups.values()]


def exception_text(fault: Fault) -> str:
    """Return the message of the exception that is raised in place of a refused operation."""
    reported = _finding(fault)
    headline = f"{reported.message} (module {reported.module})" if reported.module else reported.message
    return "\n  ".join(
        [f"{headline} [{reported.rule}]", *(f"note: {note}" for note in reported.notes), f"help: {reported.help}"]
    )


def _finding(fault: Fault, *repeats: Fault) -> Finding:
    description, op_site = describe(fault), fault.op_site
    notes = [*description.notes, "this is in the backward pass" if op_site.backward else ""]
    if op_site.replica is not None:
        others = sorted({other.op_site.replica for other in repeats} - {op_site.replica, None}, key=str)
        also = f"; it also happens in replica {wording.listing(others)}" if others else ""
        notes.append(f"in replica {op_site.replica}, to whose chunk these shapes and positions refer{also}")
    if fault.cpu_error:
        notes.append(f"the CPU raises {fault.cpu_error}")
    return finding(
        description.rule,
        description.message,
        severity=description.severity,
        path=op_site.op,
        module=op_site.module,
        location=op_site.location,
        notes=notes,
        help=description.help,
    )


def describe(fault: Fault) -> Description:
    """Return the rule, message, notes and help for the fault's problem."""
    problem, op = fault.problem, fault.op_site.op
    match problem:
        case OutOfRange():
            return _out_of_range(problem, op)
        case IndexShape():
            return _index_shape(problem, op)
        case InvalidValue():
            return _invalid_value(problem, op)
        case Unspecified():
            return _unspecified(problem, op)
        case LargeTensor():
            return _large(problem, op)


def _entry(entries: Entries) -> str:
    return f"{entries.argument}[{', '.join(map(str, entries.position))}]" if entries.position else entries.argument


def _how_many(entries: Entries) -> str:
    if not entries.shape:
        return ""
    verb = "entry is" if entries.count == 1 else "entries are"
    return f"{entries.argument} has shape {entries.shape}, and {entries.count} {verb} affected"


def _out_of_range(problem: OutOfRange, op: str) -> Description:
    value, size = problem.value, problem.size
    if size is None:
        valid = "classes start at 0"
    else:
        valid = f"the valid range is {problem.lowest} to {size - 1}" if size else "no index is valid"
    limit, enlarge = {
        "rows": (f"the table {problem.indexed} has {wording.count(size or 0, 'row')}", "give the table {} rows"),
        "axis": (
            f"axis {problem.axis} of the indexed tensor {problem.indexed} has size {size}",
            "make that axis {} long",
        ),
        "elements": (f"the indexed tensor {problem.indexed} has {size} elements", "index a tensor of {} elements"),
        "classes": (f"the number of classes is {size}" if size else "", "use {} classes"),
        "offsets": ("offsets are positions in the input", ""),
    }[problem.counts]
    if value >= 0:
        fix = f"keep {problem.entries.argument} below {size} (counting starts at 0)"
        fix += f", or {enlarge.format(f'at least {value + 1}')}" if enlarge else ""
    elif problem.ignore_index is not None:
        fix = f"if {value} marks entries to skip, pass ignore_index={value}"
    elif problem.lowest < -1:
        fix = f"counting from the end stops at {problem.lowest}"
    else:
        fix = f"{op} does not count from the end: if {value} marks padding, replace it and mask the result"
    notes = [limit, _how_many(problem.entries)]
    if problem.ignore_index is not None:
        notes.append(f"ignore_index is {problem.ignore_index}")
    notes.append("a GPU returns a wrong value, or fails later with a device-side assert that leaves CUDA unusable")
    return Description("index-out-of-range", f"{op}: {_entry(problem.entries)} is {value}, but {valid}", notes, fix)


def _index_shape(problem: IndexShape, op: str) -> Description:
    index, indexed, source, fitting, axis = (
        problem.index,
        problem.indexed,
        problem.source,
        problem.fitting,
        problem.axis,
    )
    match problem.kind:
        case "axes":
            message = f"the index {index} and the tensor {indexed} need the same number of axes"
            fix = f"use a {len(indexed)}-d index such as {fitting}, of any length along axis {axis}"
            if len(index) > len(indexed):
                grown = (*index[:axis], indexed[axis], *index[axis + 1 :])
                fix = f"give the tensor the shape {grown}, or {fix}"
        case "too-long":
            message = f"the index {index} is larger than the tensor {indexed} on an axis other than {axis}"
            grown = tuple(size if dim == axis else max(size, index[dim]) for dim, size in enumerate(indexed))
            fix = f"an index of shape {fitting} would fit, or a tensor of shape {grown}"
        case "source":
            message = f"the source {source} does not cover the index {index}"
            fix = f"a source of shape {fitting} would fit, or a larger one; {op} does not broadcast"
        case "vector":
            message = f"the index {index} must be a vector"
            fix = f"flatten it to {fitting}"
        case "slices":
            message = f"the source {source} does not fit the index {index} along axis {axis} of {indexed}"
            fix = f"a source of shape {fitting} would fit"
        case "mask":
            message = f"the mask {index} does not match the tensor {indexed} from axis {axis} on"
            fix = f"a mask of shape {fitting} would fit"
        case "broadcast":
            message = f"the indices {fitting} and {index} do not broadcast together"
            fix = f"give both the shape {fitting}; for every combination of the two, index with rows[:, None], columns"
        case "too-few":
            message = f"the mask {index} selects {fitting[0]} elements, more than the source {source} holds"
            fix = f"a source of shape {fitting} would fit, or a larger one"
    return Description("index-shape", f"{op}: {message}", [], fix)


# For each use of a value: what it must be, and the help.
_DOMAINS = {
    "probability": ("it must lie between 0 and 1", "given logits, apply a sigmoid or use the loss's _with_logits form"),
    "label": ("it must lie between 0 and 1", "scale the targets to between 0 and 1, and mask out those to be skipped"),
    "weight": ("weights must be finite, not negative and not all zero", "take them from a softmax of finite scores"),
    "rate": ("a rate must be zero or more", "keep the rates positive, as softplus does"),
    "divisor": ("integers cannot be divided by zero", "replace the zeros first, as in divisor.clamp(min=1)"),
    "repeats": ("a count must be zero or more", "clamp the counts at 0"),
    "assertion": ("the line asserts that it is true", "see what the line asserts, and which input breaks it"),
}


def _invalid_value(problem: InvalidValue, op: str) -> Description:
    subject, notes = f"{_entry(problem.entries)} is {problem.found}", [_how_many(problem.entries)]
    if problem.use == "cast":
        agree = problem.devices_agree
        notes.append(
            "the result is undefined, though CPU and GPU agree on it: harmless if it is masked out afterwards"
            if agree
            else "the result is undefined: nothing is raised, and CPU and GPU may give different integers"
        )
        fix = "replace such values before the cast, with nan_to_num and clamp"
        value = "a float that is out of range" if problem.found == "out of range" else problem.found
        message = f"{value} is cast to {problem.dtype}, which cannot hold it"
        if (entries := problem.entries).shape:
            first = f"the first at {list(entries.position)}" if entries.count > 1 else f"at {list(entries.position)}"
            how_many = wording.count(entries.count, "such value")
            notes[0] = f"the tensor being cast has shape {entries.shape} and holds {how_many}, {first}"
        return Description("invalid-value", message, notes, fix, "info" if agree else None)
    domain, fix = _DOMAINS[problem.use]
    if problem.found == "NaN":
        fix = "find the earlier operation that made the NaN, such as 0 / 0, an overflow or a fully masked softmax"
    silent = problem.use == "divisor"
    notes.append(
        "a GPU silently returns an arbitrary number"
        if silent
        else "a GPU fails with a device-side assert, at a later line"
    )
    return Description("invalid-value", f"{op}: {subject}, but {domain}", notes, fix)


def _unspecified(problem: Unspecified, op: str) -> Description:
    shape, count = problem.shape, problem.count
    match problem.kind:
        case "writes":
            message = f"different values are written to one place of a tensor {shape}"
            note = f"{wording.count(count, 'collision')}; on a GPU any of them may be the one that stays"
            fix = "make the indices unique, or combine the values with scatter_reduce or accumulate=True"
        case "ties":
            message = f"equal values in a tensor {shape} leave open which indices are returned"
            note = f"{wording.count(count, 'tie')}; the values returned are the same on every device"
            fix = "if the indices matter, take them from sort(stable=True)"
        case "unsorted":
            message = f"with sorted=False the results from a tensor {shape} come in no fixed order"
            note = "CPU and GPU use different orders"
            fix = "pass sorted=True if the order matters"
        case "modes":
            message = f"several values of a tensor {shape} are equally frequent"
            note = f"in {wording.count(count, 'slice')} each device picks its own"
            fix = "count with unique or bincount and take the argmax, which picks the first"
    return Description("unspecified-order", f"{op}: {message}", [note], fix, "info")


def _large(problem: LargeTensor, op: str) -> Description:
    if problem.elements > 2**31:
        message = f"a tensor {problem.shape} has {problem.elements:,} elements, more than 2^31"
        fix = "check the result with dpaudit.compare_devices, or work on it in pieces"
    else:
        message = f"a view {problem.shape} spans {problem.span_bytes:,} bytes, more than 2^31"
        fix = "check the result with dpaudit.compare_devices, or call .contiguous() on the view"
    notes = [f"{problem.dtype}, strides {problem.strides}", "GPU kernels that count in 32 bits have gone wrong there"]
    return Description("large-tensor", f"{op}: {message}", notes, fix)
