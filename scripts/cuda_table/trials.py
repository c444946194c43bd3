"""The questions that a GPU is asked about one function, each answered by running its sample calls."""

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dpaudit.virtual import operators
from scripts.cuda_table.samples import Call

GPU = "cuda"
HALVES = (torch.float16, torch.bfloat16)
DTYPES = (torch.float32, torch.float64, *HALVES, torch.int64, torch.int32, torch.uint8, torch.bool)


def outcome(func: Any, call: Call, autocast: torch.dtype | None = None) -> str:
    """The first result's device and dtype, or "!" and the error. A broken CUDA context raises."""
    on_gpu = any(tensor.is_cuda for tensor in call.tensors())
    try:
        with torch.autocast(GPU, autocast) if autocast else nullcontext():
            results = [leaf for leaf in tree_leaves(func(*call.args, **call.kwargs)) if isinstance(leaf, Tensor)]
        found = f"{results[0].device.type} {operators.dtype_name(results[0].dtype)}" if results else "none none"
    except Exception as error:
        found = f"!{str(error)[:90]}"
    if on_gpu:
        torch.cuda.synchronize()
    return found


def on(device: str, value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), value)


def with_slot(func: Any, call: Call, slot: str, change: Callable[[Any], Any]) -> Call:
    """In a list of tensors, the last one is changed."""

    def changed(value: Any) -> Any:
        return type(value)([*value[:-1], change(value[-1])]) if isinstance(value, list | tuple) else change(value)

    values = [changed(value) if at == slot else value for at, value in operators.slots(func, *call)]
    return Call(tuple(values[: len(call.args)]), dict(zip(call.kwargs, values[len(call.args) :], strict=True)))


def operand(func: Any, call: Call, slot: str) -> Any:
    value = dict(operators.slots(func, *call)).get(slot)
    is_list = isinstance(value, list | tuple) and value and isinstance(value[-1], Tensor)
    return value[-1] if is_list else value


def zero_dimensional(value: Any) -> Tensor:
    return value.flatten()[0].clone() if isinstance(value, Tensor) else torch.tensor(value)


def cast(call: Call, dtype: torch.dtype, first_only: bool) -> Call | None:
    first, *others = call.tensors()
    if first.dtype is not torch.float32 or (first_only and not any(t.is_floating_point() for t in others)):
        return None
    return call.mapped(lambda t: t.to(dtype) if t is first or (t.dtype is torch.float32 and not first_only) else t)


def kernels(func: Any, calls: list[Call], dtype: torch.dtype, first_only: bool) -> list[tuple[str, str]]:
    """The outcomes on the CPU and on the GPU, until a call runs on both."""
    found = []
    for call in filter(None, (cast(call, dtype, first_only) for call in calls)):
        on_cpu = outcome(func, on("cpu", call))
        # The cast may have spoilt the values, and a kernel that asserts on them ends the process.
        if dtype.is_floating_point or not on_cpu.startswith("!") or "not implemented" in on_cpu:
            found.append((on_cpu, outcome(func, on(GPU, call))))
            if not any(one.startswith("!") for one in found[-1]):
                break
    return found


def autocasts(func: Any, calls: list[Call]) -> list[dict[str, str]]:
    found = []
    for call in [call for call in calls if cast(call, torch.float16, False)][:4]:
        inputs = {"float32": call, "half": cast(call, torch.float16, False), "mixed": cast(call, torch.float16, True)}
        row = {"bfloat16 autocast": outcome(func, on(GPU, call), torch.bfloat16)}
        for name, given in inputs.items():
            if given:
                row[name] = outcome(func, on(GPU, given))
                row[f"{name} autocast"] = outcome(func, on(GPU, given), torch.float16)
        found.append(row)
    return found


def placements(func: Any, calls: list[Call], slot: str, as_number: bool) -> list[tuple[str, str, str]]:
    """The outcomes with everything on the GPU, with this operand alone on the host, and with it alone on the GPU."""
    variants = []
    for call in calls:
        value = operand(func, call, slot)
        if as_number and isinstance(value, Tensor | int | float):
            one = with_slot(func, call, slot, zero_dimensional)
            options = (one, one.mapped(zero_dimensional))
            variants += [option for option in options if not outcome(func, on("cpu", option)).startswith("!")][:1]
        elif isinstance(value, Tensor) and value.numel() > 1:
            variants.append(call)
    return [
        (
            outcome(func, on(GPU, call)),
            outcome(func, with_slot(func, on(GPU, call), slot, lambda value: on("cpu", value))),
            outcome(func, with_slot(func, on("cpu", call), slot, lambda value: on(GPU, value))),
        )
        for call in [call for call in variants if len(call.tensors()) > 1][:5]
    ]


def questions(func: Any, calls: list[Call]) -> Iterator[tuple[str, Callable[[], Any]]]:
    ask = functools.partial
    for dtype in DTYPES:
        yield f"dtype {operators.dtype_name(dtype)}", ask(kernels, func, calls, dtype, False)
    for dtype in HALVES:
        yield f"dtype {operators.dtype_name(dtype)}+float32", ask(kernels, func, calls, dtype, True)
    yield "autocast", ask(autocasts, func, calls)
    for slot in sorted({slot for call in calls for slot, _ in operators.slots(func, *call)}):
        if operators.takes_tensor(func, slot):
            yield f"tensor {slot}", ask(placements, func, calls, slot, False)
            yield f"number {slot}", ask(placements, func, calls, slot, True)
