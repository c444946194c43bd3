"""Replays one operation on the other device, and says why the two outcomes differ, if they do."""

from dataclasses import replace
from typing import Any

import torch

from dpaudit.core import tolerances
from dpaudit.core.numerics import distance, is_inexact, magnitude
from dpaudit.core.tolerances import TF32_EPS
from dpaudit.core.torch_private import operator_tables
from dpaudit.core.torch_private import pytree as private_pytree
from dpaudit.ops import sites
from dpaudit.ops.checks import table
from dpaudit.ops.evidence import Difference, Discrepancy, Explanation
from dpaudit.ops.replay import unspecified
from dpaudit.ops.replay.gaps import coarsest_eps, first_gap, relative_tolerance
from dpaudit.ops.replay.op_call import CPU, NamedTensors, OpCall, Outcome, Side, on_cpu
from dpaudit.ops.rules.differences import is_fault
from dpaudit.report import wording

_FLOAT32_EPS = torch.finfo(torch.float32).eps


class Incomparable(Exception):
    """The operation has no counterpart on the other device, which is no fault of the model."""


def is_random(op_call: OpCall) -> bool:
    """Return whether the call draws random numbers, so that two devices cannot agree."""
    switched_off = op_call.arguments.get("training", op_call.arguments.get("train")) is False
    seeded = torch.Tag.nondeterministic_seeded in op_call.op.tags
    return seeded and not switched_off and op_call.name not in table.COMPARED_WHOLE


def lacks_kernel(error: Exception) -> bool:
    """Return whether the error says that the device does not implement the operation for these arguments."""
    return isinstance(error, NotImplementedError) or "not implemented for" in str(error)  # before torch 2.8


def other_side(op_call: OpCall, gpu: Side) -> Side:
    """Return the device on which the model did not run the operation."""
    return CPU if op_call.gpu else gpu


def judge(op_call: OpCall, outcome: Outcome, gpu: Side) -> Difference | None:
    """Replay the call on the other device, and return how it differs from ``outcome``, the model's own, if it does."""
    if isinstance(outcome, Exception):
        return _judge_failure(op_call, outcome, gpu)
    other = _replayed(op_call, outcome, other_side(op_call, gpu))
    if isinstance(other, Exception):
        if lacks_kernel(other) and _is_internal(op_call):
            raise Incomparable("torch chose a kernel that only this device has")
        refusal = _refusal(op_call, "cpu" if op_call.gpu else "gpu", other)
        by_library = refusal.explanation == "cpu-lacks" and sites.called_by_library()
        return replace(refusal, explanation="library") if by_library else refusal
    outcome = on_cpu(outcome)
    cpu_results, gpu_results = (other, outcome) if op_call.gpu else (outcome, other)
    explained = _explain(op_call, cpu_results, gpu_results, Side(op_call.gpu) if op_call.gpu else gpu)
    return explained and Difference(explained[0], op_call.op_site, op_call.operands(), explained[1])


def _replayed(op_call: OpCall, outcome: NamedTensors, side: Side) -> Outcome:
    """Return the call's outcome on ``side``.

    The CPU's half-precision kernels are patchy, and its matrix products in them can take minutes. Autocast, too, does
    not follow a replay. In those cases the other device computes in double precision and rounds the result.
    """
    too_slow = (
        op_call.gpu and op_call.name in operator_tables.MATRIX_PRODUCTS and coarsest_eps(outcome.values()) >= TF32_EPS
    )
    plain = None if too_slow else op_call.run(side)
    if plain is not None and (isinstance(plain, dict) or not (op_call.gpu or op_call.name in table.COMPARED_WHOLE)):
        return plain
    if isinstance(widened := op_call.run(side, widened=True), Exception):
        return plain or widened
    return {name: result.to(outcome[name].dtype) for name, result in widened.items() if name in outcome}


def _judge_failure(op_call: OpCall, error: Exception, gpu: Side) -> Difference | None:
    """Return a difference if the call that raised in the model's run works on the other device."""
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return None
    if not op_call.gpu and not lacks_kernel(error):
        return None  # a GPU might answer what the CPU refuses with a device-side assert
    if isinstance(op_call.run(other_side(op_call, gpu)), Exception):
        return None
    return _refusal(op_call, "gpu" if op_call.gpu else "cpu", error)


def _refusal(op_call: OpCall, device: str, error: Exception) -> Difference:
    explanation: Any = f"{device}-{'lacks' if lacks_kernel(error) else 'raises'}"
    return Difference(explanation, op_call.op_site, op_call.operands(), error=wording.error(error))


def _is_internal(op_call: OpCall) -> bool:
    """Return whether torch chose this kernel for its device, and would take another route on the other."""
    if op_call.op.namespace != "aten":
        return False
    return operator_tables.is_device_specific(op_call.name, on_gpu=bool(op_call.gpu))


def _explain(
    op_call: OpCall, cpu_results: NamedTensors, gpu: NamedTensors, gpu_side: Side
) -> tuple[Explanation, Discrepancy] | None:
    """Return the explanation and the size of the difference between the results, or None if they agree."""
    eps = coarsest_eps([*op_call.tensors.values(), *cpu_results.values(), *gpu.values()])
    cpu = unspecified.meaningful(op_call, cpu_results)
    if (gap := first_gap(cpu, gpu, relative_tolerance(eps))) is None:
        return None
    if gap.other_shape is not None:
        return "none", gap
    if op_call.name in unspecified.INVARIANTS and _equivalent(op_call, cpu, gpu, relative_tolerance(eps)):
        return unspecified.INVARIANTS[op_call.name][0], gap
    if op_call.name == "linalg_lstsq" and (cpu_results["output 2"] < min(op_call.arguments["self"].shape[-2:])).any():
        return "rank", gap
    if opened := unspecified.with_masked_rows_opened(op_call):
        outcome = opened.run(Side(op_call.gpu) if op_call.gpu else CPU)
        if isinstance(outcome, dict) and not ((rest := judge(opened, outcome, gpu_side)) and is_fault(rest)):
            return "masked", gap
    adds_up = op_call.arguments.get("accumulate") or "reduce" in op_call.arguments
    if not is_inexact(cpu[gap.result]) or (op_call.name in unspecified.INVARIANTS and not adds_up):
        return "none", gap
    return _explain_by_rounding(op_call, cpu, gpu, gpu_side, eps, gap)


def _explain_by_rounding(
    op_call: OpCall, cpu: NamedTensors, gpu: NamedTensors, gpu_side: Side, eps: float, gap: Discrepancy
) -> tuple[Explanation, Discrepancy] | None:
    """Try TF32, conditioning and lower internal precision as explanations. Returns None for ordinary rounding."""
    relative = relative_tolerance(eps)
    tf32 = eps == _FLOAT32_EPS and _may_use_tf32(op_call.name)
    if tf32 and not first_gap(cpu, gpu, relative_tolerance(TF32_EPS)):
        return "tf32", gap
    if isinstance(exact := op_call.run(CPU, widened=True), Exception):
        return "none", gap
    exact = unspecified.meaningful(op_call, exact)
    tiny_beside_inputs = gap.difference <= relative * _input_scale(op_call)
    if (beyond := first_gap(cpu, gpu, relative, _slack(op_call, cpu, exact, eps))) is None:
        amplified = "linalg" in op_call.name and not (tiny_beside_inputs or op_call.op_site.backward)
        return ("conditioning", gap) if amplified else None
    if tf32 and not first_gap(cpu, gpu, relative_tolerance(TF32_EPS), _slack(op_call, cpu, exact, TF32_EPS)):
        return "tf32", gap
    if _one_keeps_fewer_digits(op_call, cpu, gpu, exact, gpu_side, eps, tiny_beside_inputs):
        negligible = beyond.difference <= eps * magnitude(cpu[beyond.result])
        return None if negligible else ("precision", beyond)
    return "none", beyond


def _one_keeps_fewer_digits(
    op_call: OpCall,
    cpu: NamedTensors,
    gpu: NamedTensors,
    exact: NamedTensors,
    gpu_side: Side,
    eps: float,
    tiny_beside_inputs: bool,
) -> bool:
    """Return whether one device's lower internal precision explains the difference."""
    relative = relative_tolerance(eps)
    if eps < _FLOAT32_EPS and not first_gap(cpu, gpu, tolerances.OP_FLOAT32_CONSTANT_ROUNDINGS * _FLOAT32_EPS):
        return True  # a float32 constant in a float64 kernel
    if eps >= TF32_EPS and not first_gap(exact, gpu, relative):
        return True  # the CPU keeps its intermediate results short
    widest = min(tolerances.OP_FEWER_DIGITS_FACTOR * relative, tolerances.OP_FEWER_DIGITS_LIMIT)
    if not tiny_beside_inputs and first_gap(cpu, gpu, widest):
        return False
    wide_gpu = op_call.run(gpu_side, widened=True)
    return isinstance(wide_gpu, dict) and not first_gap(exact, wide_gpu, relative * tolerances.OP_FLOAT64_AGREEMENT)


def _equivalent(op_call: OpCall, cpu: NamedTensors, gpu: NamedTensors, relative: float) -> bool:
    """Return whether both devices' results have the same invariants."""
    arguments = private_pytree.tree_map(
        lambda value: value.detach().cpu() if torch.is_tensor(value) else value, op_call.arguments
    )
    cpu_invariants, gpu_invariants = (unspecified.invariants(op_call, arguments, results) for results in (cpu, gpu))
    if cpu_invariants is None or gpu_invariants is None:
        return False
    return (
        first_gap(cpu_invariants, gpu_invariants, relative if unspecified.INVARIANTS[op_call.name][0] == "sign" else 0)
        is None
    )


def _may_use_tf32(name: str) -> bool:
    backends: Any = torch.backends
    if hasattr(backends.cudnn, "conv"):  # from torch 2.9, where reading the older flags can raise
        flags = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
        products, convolutions, recurrent = (flag.fp32_precision == "tf32" for flag in flags)
    else:
        products, convolutions = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
        recurrent = convolutions
    return (
        (products and name in operator_tables.MATRIX_PRODUCTS)
        or (convolutions and name in operator_tables.CONVOLUTIONS)
        or (recurrent and name in operator_tables.RECURRENT)
    )


def _input_scale(op_call: OpCall) -> float:
    return max((magnitude(tensor.detach()) for tensor in op_call.tensors.values() if is_inexact(tensor)), default=0.0)


def _slack(op_call: OpCall, cpu: NamedTensors, exact: NamedTensors, eps: float) -> NamedTensors:
    """Return how far rounding can move each element, measured in double precision by perturbing the inputs."""
    names = [name for name in cpu if name in exact and is_inexact(cpu[name])]
    # Cancellation inside a formula, as in 1 + erf(x), shows in the CPU's own error and not in the nudges.
    ceiling = relative_tolerance(eps) * _input_scale(op_call)
    cpu_errors = {name: distance(cpu[name].to(exact[name].dtype), exact[name]) for name in names}
    slack = {name: (tolerances.OP_CPU_ERROR_FACTOR * error).clamp(max=ceiling) for name, error in cpu_errors.items()}
    noise_share = tolerances.OP_HALF_NOISE_SHARE if eps >= TF32_EPS else tolerances.OP_FULL_NOISE_SHARE
    for seed in range(3):
        nudged = op_call.run(CPU, widened=True, noise=relative_tolerance(eps) * noise_share, seed=seed)
        if isinstance(nudged, dict):
            for name in names:
                slack[name] = slack[name].maximum(tolerances.OP_NOISE_FACTOR * distance(exact[name], nudged[name]))
    return slack
