"""Emulates where CUDA's kernels differ from the CPU's: the dtypes that they take, autocast, FFT sizes and attention."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from dpaudit.core.torch_private.modes import no_autocast
from dpaudit.core.trees import tensors_in
from dpaudit.virtual import autocast, dtensor, operators, rules
from dpaudit.virtual.machine import Handler, Machine
from dpaudit.virtual.operators import FACTS, NO_FACTS, dtypes_of, function_name, named
from dpaudit.virtual.placement import run

__tracebackhide__ = True

_NO_HALF_KERNEL = re.compile(r"not implemented for '(Half|BFloat16)'")
_HALVES = (torch.float16, torch.bfloat16)
_LOOKUPS = {F.embedding, F.embedding_bag}  # their first operand is an index


def run_by_table(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a function with the autocast policy and dtype limits of the recorded table, and return its result.

    Where a real GPU is the backing device, it applies those itself.
    """
    if not machine.on_cpu:
        return run(machine, func, args, kwargs)
    facts = FACTS[func]
    if facts.autocast and torch.is_autocast_enabled("cuda") and _on_gpu(machine, args, kwargs):
        return autocast.run_with_policy(facts.autocast, machine, func, args, kwargs)
    if not machine.is_strict:
        return run(machine, func, args, kwargs)
    if facts.refused and (not _starts_with_float32(args) or "float32" in facts.refused):
        _check_dtypes(machine, func, tensors_in((*args, *kwargs.values())), facts)
    if facts.autocast and torch.is_autocast_enabled("cpu") and _on_gpu(machine, args, kwargs):
        with no_autocast():
            return run(machine, func, args, kwargs)
    return run(machine, func, args, kwargs)


def _composite(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run one of torch's Python functions, part by part if autocast or dtype limits may apply to the parts."""
    is_unusual = machine.is_strict and func not in _LOOKUPS and not _starts_with_float32(args)
    if (
        machine.on_cpu
        and (is_unusual or torch.is_autocast_enabled("cuda"))
        and machine.can_decompose(func, args, kwargs)
    ):
        return machine.decompose(func, args, kwargs)
    return run(machine, func, args, kwargs)


def _starts_with_float32(args: Sequence[Any]) -> bool:
    return bool(args) and isinstance(args[0], Tensor) and args[0].dtype is torch.float32


def _on_gpu(machine: Machine, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return any(machine.tag_of(operand).index is not None for operand in tensors_in((*args, *kwargs.values())))


def _check_dtypes(machine: Machine, func: Any, operands: list[Tensor], facts: operators.Facts) -> None:
    """Refuse GPU operands whose dtypes CUDA has no kernel for."""
    if not operands or (dtypes := dtypes_of(operands)) not in facts.refused:
        return
    tag = machine.tag_of(operands[0])
    if (
        tag.index is not None
        and tag.certain
        and all(operand.layout is torch.strided and operand.numel() for operand in operands)
    ):
        name, under_autocast = machine.name_of(func), torch.is_autocast_enabled("cuda")
        finding = rules.no_kernel(name, dtypes, "float32" not in facts.refused, under_autocast, operators.RECORDED_ON)
        machine.reject(NotImplementedError(f'"{name}" not implemented for {dtypes} on CUDA'), finding)


def retry_handler(machine: Machine, func: Any, args: Any, kwargs: dict[str, Any], error: Exception) -> Handler | None:
    """Return a handler to retry with if an operation failed only for lack of a CPU kernel, and otherwise None."""
    operands, facts = tensors_in((*args, *kwargs.values())), FACTS.get(func, NO_FACTS)
    in_place = operators.is_in_place(func) or kwargs.get("out") is not None
    if in_place or not _on_gpu(machine, args, kwargs):
        return None
    dtypes, first = dtypes_of(operands), operands[0].dtype
    if dtypes in facts.widened:
        return _widened(getattr(torch, facts.widened[dtypes]))
    if first is torch.complex32:
        return _widened(torch.float16)
    if dtypes in facts.refused:
        return _widened(first) if first in _HALVES and not machine.is_strict else None
    if missing := _NO_HALF_KERNEL.search(str(error)):
        return _widened(getattr(torch, missing[1].lower()))
    return _under_cpu_autocast if torch.is_autocast_enabled("cuda") and operators.is_operator(func) else None


def _widened(result: torch.dtype) -> Handler:
    """Return a handler that computes in a wider dtype, which the CPU has a kernel for, and casts to ``result``."""

    def handler(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first = tensors_in((*args, *kwargs.values()))[0].dtype
        wide_real = torch.float32 if first.is_floating_point else torch.float64
        wide = torch.complex64 if first.is_complex else wide_real
        among = _HALVES if first.is_floating_point else (first,)
        output = run(machine, func, *autocast.cast(machine, (tuple(args), kwargs), wide, among=among))
        if not result.is_complex:
            output = autocast.cast(machine, output, result, among=(torch.float32, torch.float64))
        return autocast.cast(machine, output, torch.complex32, among=(torch.complex64,))

    return handler


def _under_cpu_autocast(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with autocast.on_the_cpu():
        return run(machine, func, args, kwargs)


def _product(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a matrix product. Only CUDA's kernels take ``out_dtype``, so that is emulated by casts."""
    if not (kwargs.get("out_dtype") and machine.on_cpu and _on_gpu(machine, args, kwargs)):
        return run_by_table(machine, func, args, kwargs)
    rest = {name: value for name, value in kwargs.items() if name not in ("out_dtype", "out")}
    result = _widened(kwargs["out_dtype"])(machine, func, args, rest)
    return result if (out := kwargs.get("out")) is None else out.resize_(result.shape).copy_(result)


def _fft(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an FFT, and refuse the sizes that cuFFT does not take in float16."""
    given = dict(operators.slots(func, args, kwargs))
    data, name = given["0"], function_name(func).removeprefix("fft_")
    if data.dtype is torch.float16 and machine.on_cpu and _on_gpu(machine, args, kwargs):
        sizes, axes = given.get("1", kwargs.get("n", kwargs.get("s"))), given.get("2", kwargs.get("dim"))
        if axes is None:
            axes = {"2": (-2, -1), "n": range(data.dim())}.get(name[-1], -1)
        sizes = [data.size(axis) for axis in _listed(axes)] if sizes is None else _listed(sizes)
        if any(size > 0 and size & (size - 1) for size in sizes):
            problem = f"cuFFT only supports sizes that are powers of two in half precision, but got {sizes}"
            machine.reject(RuntimeError(problem), rules.half_precision_fft(name))
    return run_by_table(machine, func, args, kwargs)


def _listed(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value)


def _attention(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run ``scaled_dot_product_attention``, and refuse inputs that none of the enabled CUDA kernels takes."""
    enabled = torch.backends.cuda
    if machine.on_cpu and dtensor.attends_by_head(args) and _on_gpu(machine, args, kwargs):
        return dtensor.by_shard(machine, partial(_attention, machine, func), args, kwargs)
    if enabled.math_sdp_enabled() or not (machine.on_cpu and _on_gpu(machine, args, kwargs)):
        return run_by_table(machine, func, args, kwargs)
    given = dict(operators.slots(func, args, kwargs))
    is_half = given["0"].dtype in _HALVES or torch.is_autocast_enabled("cuda")
    has_fused = enabled.cudnn_sdp_enabled() or (enabled.flash_sdp_enabled() and given.get("3") is None)
    if not (enabled.mem_efficient_sdp_enabled() or (is_half and has_fused)):
        machine.reject(RuntimeError("No available kernel. Aborting execution."), rules.no_attention_kernel())
    with sdpa_kernel(SDPBackend.MATH):
        return run_by_table(machine, func, args, kwargs)


HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys(operators.composites(), _composite),
    **{func: run_by_table for func, facts in FACTS.items() if facts.autocast or facts.refused},
    **dict.fromkeys(named("mm bmm addmm baddbmm", torch), _product),
    **dict.fromkeys(named("fft fft2 fftn ifft ifft2 ifftn rfft rfft2 rfftn ihfft ihfft2 ihfftn", torch.fft), _fft),
    F.scaled_dot_product_attention: _attention,
}
