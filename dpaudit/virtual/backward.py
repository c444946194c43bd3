"""Devices during backward. Autograd makes gradients out of sight; they get a device where user code receives them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from dpaudit.core import frames
from dpaudit.core.patches import Patch
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.trees import tensors_in
from dpaudit.virtual import rules
from dpaudit.virtual.machine import Entry, Handler, Machine, active
from dpaudit.virtual.operators import getter
from dpaudit.virtual.tags import HOST, DeviceTag, adopt, set_tag, tag_carrier, tag_on

__tracebackhide__ = True

_DEVICES = "dpaudit_devices"  # on a custom function's context: the tags of its inputs and of its outputs


@contextmanager
def _in_backward(machine: Machine, tag: DeviceTag, checked: bool) -> Iterator[None]:
    """Autograd's thread for a GPU has that one as its current device."""
    before = machine.in_backward, machine.unchecked, machine.gradient_tag, machine.current
    machine.in_backward, machine.unchecked, machine.gradient_tag = True, not checked, replace(tag, certain=False)
    if checked and tag.index is not None:
        machine.current = tag.index
    try:
        yield
    finally:
        machine.in_backward, machine.unchecked, machine.gradient_tag, machine.current = before


def _run_backward(machine: Machine, original: Any, roots: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
    """torch takes the mode off while it handles ``backward``, but hooks and checkpoints run user code in there."""
    for root, grad in zip(roots, grads, strict=False):
        if isinstance(root, Tensor) and (given := _misplaced(grad, wanted := machine.tag_of(root))):
            error = RuntimeError(f"invalid gradient - expected device {wanted} but got {given}")
            machine.reject(error, rules.wrong_device("backward", str(wanted), str(given), given.location))
    tag = next((machine.tag_of(root) for root in tensors_in(roots)), HOST)
    # Old releases leave it on in `torch.autograd.backward`. A second would see the first one's devices as the host.
    mode = nullcontext() if machine.is_mode_on() else machine.mode()
    with _in_backward(machine, tag, False), mode, torch.autograd.set_multithreading_enabled(False):
        return original(roots, grads, *args, **kwargs)


def _received(grad: Any, tag: DeviceTag | None) -> Any:
    """A move between virtual GPUs passes its gradient on as it is, so it may bear another device's tag."""
    if not isinstance(grad, Tensor) or tag is None:
        return grad
    if (tag_on(tag_carrier(grad)) or tag).index != tag.index:
        with no_function_modes():
            grad = grad.clone()
    adopt([grad], tag)
    return grad


def _misplaced(grad: Any, wanted: DeviceTag | None) -> DeviceTag | None:
    """A gradient's device, if it is known to be another than its tensor's. Autograd moves a 0-d one itself."""
    tag = tag_on(tag_carrier(grad)) if isinstance(grad, Tensor) and grad.dim() else None
    return tag if tag and wanted and tag.certain and wanted.certain and tag.index != wanted.index else None


def _check_returned(machine: Machine, source: Callable[..., Any], grad: Any, wanted: DeviceTag | None) -> None:
    if tag := _misplaced(grad, wanted):
        name, code = getattr(source, "__qualname__", "a hook"), getattr(source, "__code__", None)
        finding = rules.wrong_gradient(name.rpartition("<locals>.")[2], str(wanted), str(tag))
        where = frames.location((code, code.co_firstlineno)) if code else None
        problem = f"{name} returned an invalid gradient - expected device {wanted} but got {tag}"
        machine.reject(RuntimeError(problem), replace(finding, location=where))


def _noting_devices(apply: Any) -> Any:
    # A compiled class method, as it is from torch 2.14 on, has no __func__.
    unbound = getattr(apply, "__func__", None) or private_autograd.COMPILED_APPLY

    def noting(cls: Any, *args: Any, **kwargs: Any) -> Any:
        result = unbound(cls, *args, **kwargs)
        if (machine := active()) is not None and not cls.__module__.startswith("dpaudit."):
            outputs = result if isinstance(result, tuple) else (result,)
            with no_function_modes():
                context = next((output.grad_fn for output in tensors_in(outputs) if output.grad_fn), None)
            if isinstance(context, private_autograd.FunctionContext):
                tags = [
                    [machine.tag_of(v) if isinstance(v, Tensor) else None for v in side] for side in (args, outputs)
                ]
                setattr(context, _DEVICES, tags)
        return result

    return classmethod(noting)


def _custom_backward(machine: Machine, original: Any, context: Any, *grads: Any) -> Any:
    inputs, outputs = getattr(context, _DEVICES, ((), ()))
    if len(outputs) != len(grads) or not all(tag.certain for tag in outputs if tag):
        return original(context, *grads)
    with _in_backward(machine, next(filter(None, outputs)), checked=True):
        result = original(context, *map(_received, grads, outputs))
        returned = result if isinstance(result, tuple) else (result,)
        for grad, tag, needed in zip(returned, inputs, context.needs_input_grad, strict=False):
            _check_returned(machine, private_autograd.backward_of(context), grad, tag if needed else None)
    return result


def _register_hook(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, hook = args
    # A parameter may be moved after its hook is registered.
    where, leaf = machine.tag_of(tensor), TensorWeakRef(tensor) if tensor.is_leaf else lambda: None

    def placing_hook(grad: Tensor) -> Any:
        if (now := active()) is None:
            return hook(grad)
        tag = where if (moved := leaf()) is None else now.tag_of(moved)
        with _in_backward(now, tag, checked=tag.certain):
            result = hook(_received(grad, tag))
            _check_returned(now, hook, result, tag)
        return result

    return func(tensor, placing_hook)


def _grad(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    grad = func(*args)
    if grad is not None:
        set_tag(tag_carrier(grad), machine.tag_of(args[0]))
    return grad


def _gradients(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """``torch.autograd.grad``: each gradient is where its input is."""
    tags = [machine.tag_of(tensor) if isinstance(tensor, Tensor) else None for tensor in args[1]]
    return tuple(map(_received, func(*args, **kwargs), tags))


def _hook_arguments(machine: Machine, original: Any, *args: Any, **kwargs: Any) -> Any:
    """A module's backward hook may keep the gradients that it is given."""
    if machine.in_backward:
        adopt(args, machine.gradient_tag)
    return original(*args, **kwargs)


HANDLERS: dict[Any, Handler] = {
    getter("grad"): _grad,
    Tensor.register_hook: _register_hook,
    torch.autograd.grad: _gradients,
}


def entries() -> Iterator[Entry]:
    yield *private_autograd.RUN_BACKWARD, _run_backward
    yield private_autograd.FunctionContext, "apply", _custom_backward
    yield *private_modules.FULL_HOOK_GRADIENTS, _hook_arguments
    yield *private_modules.MODULE_HOOK_CALL, _hook_arguments


def class_patches() -> Iterator[Patch]:
    yield Patch(torch.autograd.Function, "apply", _noting_devices, is_class=True)  # it stays a class method
