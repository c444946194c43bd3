"""Findings from comparing two devices, merged with those of the operation checks."""

import math
from collections.abc import Iterable
from dataclasses import replace

from dpaudit.ops.evidence import Difference, Discrepancy, Explanation, Fault, Operand
from dpaudit.ops.rules import operations
from dpaudit.report import wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, Severity

_REPORT_IT = (
    "this may be a bug in the kernel: try a newer torch, a contiguous copy or another dtype, "
    "and pass save_repro= for a script to send with a bug report"
)

# Severity, what follows the operation's name, and the help.
_MEANINGS: dict[Explanation, tuple[Severity, str, str]] = {
    "none": ("error", "gives different results on the CPU and the GPU, from the same inputs", _REPORT_IT),
    "rank": (
        "error",
        "gives different solutions on the CPU and the GPU: the matrix is rank-deficient, and the GPU assumes full rank",
        "use torch.linalg.pinv(a) @ b, or solve on the CPU",
    ),
    "gpu-lacks": (
        "error",
        "runs on the CPU, but is not implemented on the GPU for these arguments",
        "convert the arguments to a dtype that the GPU supports, such as float32, or run this step on the CPU",
    ),
    "gpu-raises": ("error", "runs on the CPU, but raises on the GPU", "change the arguments as the error says"),
    "cpu-lacks": (
        "warning",
        "is not implemented on the CPU for these arguments",
        "convert the arguments to a dtype that the CPU supports, such as float32, if this must run there too",
    ),
    "library": (
        "info",
        "is not implemented on the CPU for the arguments that a library gives it on the GPU",
        "libraries often run different code on the CPU; to find out, move the model there and compare again",
    ),
    "cpu-raises": (
        "warning",
        "runs on the GPU, but raises on the CPU",
        "check the arguments against the CPU's error: GPU kernels validate less",
    ),
    "order": (
        "warning",
        "makes a different choice on the GPU than on the CPU, and both are valid",
        "if the choice matters, break the ties first, or take the indices from sort(stable=True)",
    ),
    "cast": (
        "error",
        "casts values that the integer type cannot hold, and the CPU and the GPU give different integers",
        "replace such values before the cast, with nan_to_num and clamp",
    ),
    "tf32": (
        "info",
        "differs by no more than TF32 rounding, which is switched on for it on the GPU",
        "for full float32 precision, set torch.backends.cudnn.allow_tf32 and "
        "torch.backends.cuda.matmul.allow_tf32 to False",
    ),
    "random": (
        "info",
        "is random, and each device has its own random stream even from the same seed",
        "for equal results, switch dropout off with eval(), and draw noise from a CPU generator before moving it",
    ),
    "sign": (
        "info",
        "returns an equally valid decomposition on each device: the sign or order of its vectors is arbitrary",
        "fix each vector's sign yourself, say by its largest entry, if later code depends on it",
    ),
    "precision": (
        "info",
        "differs by more than the usual rounding, since one device computes it in lower precision",
        "use a more precise dtype for this step if the difference matters",
    ),
    "masked": (
        "info",
        "differs only for queries whose keys are all masked out, where each kernel has its own answer",
        "make sure that those positions are ignored later, or let each query attend to at least itself",
    ),
    "conditioning": (
        "info",
        "is ill-conditioned here: rounding its inputs changes the result as much as the device does",
        "use float64, or regularise the matrix",
    ),
}
_RULES = {"order": "unspecified-order", "cast": "invalid-value"}


def is_fault(difference: Difference) -> bool:
    """Return whether the difference is a kernel's fault, and not rounding or a choice that torch leaves open."""
    return _MEANINGS[difference.explanation][0] != "info" and difference.explanation not in _RULES


def findings(differences: Iterable[Difference], faults: Iterable[Fault]) -> list[Finding]:
    """Return the findings in the order of the run. One kernel that misbehaves in many places is one finding."""
    checked = operations.findings(faults)
    groups: dict[object, list[Difference]] = {}
    for difference in differences:
        groups.setdefault(_cause(difference), []).append(difference)
    measured = []
    for first, *others in groups.values():
        result = _finding(first, len(others))
        # A check that foresaw the difference has the better description, and the measurement settles its severity.
        if foreseen := [
            candidate for candidate in checked if (candidate.rule, candidate.location) == (result.rule, result.location)
        ]:
            checked.remove(foreseen[0])
            notes = (*foreseen[0].notes, *result.notes)
            result = replace(result, message=foreseen[0].message, help=foreseen[0].help, notes=notes)
        measured.append(result)
    return measured + checked


def _cause(difference: Difference) -> object:
    """Return a key that is equal for differences that make one finding."""
    if difference.explanation in _RULES:
        return difference.explanation, difference.op_site.op, difference.op_site.location, difference.reaches_output
    # One call may need several kernels that a device lacks.
    return difference.explanation, difference.op_site.location if difference.error else difference.op_site.op


def _finding(difference: Difference, repeats: int) -> Finding:
    severity, meaning, fix = _MEANINGS[difference.explanation]
    op_site = difference.op_site
    notes = [
        _gap(difference.gap) if difference.gap else difference.error,
        *map(_operand, difference.operands[:8]),
        "this is in the backward pass of the line shown" if op_site.backward else "",
        f"the same happens in {wording.count(repeats, 'more call')}" if repeats else "",
        "" if difference.compared else "whether the GPU implements it was not checked",
    ]
    if difference.explanation == "masked" and difference.gap and difference.gap.difference == math.inf:
        severity = "warning"
        notes.append("one device gives NaN there, which spreads to the gradients even from ignored positions")
    if difference.reaches_output:
        notes.append("if the other device's result is used here, the model's output changes")
    elif difference.reaches_output is False:
        severity = "info"
        notes.append("if the other device's result is used here, the model's output stays the same")
    if difference.repro:
        notes.append(f"{difference.repro} reproduces it")
    return finding(
        _RULES.get(difference.explanation, "device-mismatch"),
        f"{op_site.op} {meaning}",
        severity=severity,
        path=op_site.op,
        module=op_site.module,
        location=op_site.location,
        notes=notes,
        help=fix,
    )


def _gap(gap: Discrepancy) -> str:
    if gap.other_shape is not None:
        return f"its {gap.result} has shape {gap.shape} on the CPU and {gap.other_shape} on the GPU"
    where = f" at {list(gap.position)}" if gap.position else ""
    entries = "1 entry" if gap.count == 1 else f"{gap.count} entries"
    return (
        f"its {gap.result} {gap.shape} differs in {entries}: "
        f"the largest difference is {gap.difference:.3g}{where}, and the tolerance {gap.tolerance:.3g}"
    )


def _operand(operand: Operand) -> str:
    offset = f", storage offset {operand.offset}" if operand.offset else ""
    return f"{operand.name}: shape {operand.shape}, strides {operand.strides}{offset}, {operand.dtype}"
