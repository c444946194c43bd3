"""Tracks devices during backward.

Autograd computes gradients in C++, where the function mode does not see them. A gradient is therefore tagged where user
code receives it: in ``.grad``, in a hook, or in the backward of a custom autograd function.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from dpaudit.core import frames
from dpaudit.core.patches import Patch
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.trees import tensors_in
from dpaudit.virtual import rules
from dpaudit.virtual.machine import EmulatedCall, Handler, Machine, active
from dpaudit.virtual.operators import getter
from dpaudit.virtual.tags import HOST, DeviceTag, set_tag, tag_on, tag_untagged

__tracebackhide__ = True

_DEVICES = "dpaudit_devices"  # on a custom function's context: the tags of its inputs and of its outputs


@contextmanager
def _in_backward(machine: Machine, tag: DeviceTag, checked: bool) -> Iterator[None]:
    """Mark a block as part of backward on this device. Device mixes in it are refused only if ``checked``.

    Autograd's thread for a GPU has that one as its current device.
    """
    before = machine.in_backward, machine.unchecked, machine.gradient_tag, machine.current
    machine.in_backward, machine.unchecked, machine.gradient_tag = True, not checked, replace(tag, certain=False)
    if checked and tag.index is not None:
        machine.current = tag.index
    try:
        yield
    finally:
        machine.in_backward, machine.unchecked, machine.gradient_tag, machine.current = before


def _run_backward(machine: Machine, original: Any, roots: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the autograd engine in this thread with the function mode on, and return its result.

    torch takes the mode off while it handles ``backward``, but hooks and checkpoints run user code in there.
    """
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
    """Return a gradient tagged with this device, cloned if it already has another.

    A move between virtual GPUs passes its gradient on unchanged, so it may have another device's tag.
    """
    if not isinstance(grad, Tensor) or tag is None:
        return grad
    if (tag_on(tag_carrier(grad)) or tag).index != tag.index:
        with no_function_modes():
            grad = grad.clone()
    tag_untagged([grad], tag)
    return grad


def _misplaced(grad: Any, wanted: DeviceTag | None) -> DeviceTag | None:
    """Return a gradient's tag if it is surely on another device than ``wanted``. Autograd moves a 0-d one itself."""
    tag = tag_on(tag_carrier(grad)) if isinstance(grad, Tensor) and grad.dim() else None
    return tag if tag and wanted and tag.certain and wanted.certain and tag.index != wanted.index else None


def _check_returned(machine: Machine, source: Callable[..., Any], grad: Any, wanted: DeviceTag | None) -> None:
    """Refuse a gradient that ``source``, a hook or a custom backward, returned on the wrong device."""
    if tag := _misplaced(grad, wanted):
        name, code = getattr(source, "__qualname__", "a hook"), getattr(source, "__code__", None)
        finding = rules.wrong_gradient(name.rpartition("<locals>.")[2], str(wanted), str(tag))
        where = frames.location((code, code.co_firstlineno)) if code else None
        problem = f"{name} returned an invalid gradient - expected device {wanted} but got {tag}"
        machine.reject(RuntimeError(problem), replace(finding, location=where))


def _noting_devices(apply: Any) -> Any:
    """Return an ``autograd.Function.apply`` that keeps the devices of inputs and outputs on the context."""
    # A compiled class method, as it is from torch 2.14 on, has no __func__.
    unbound = getattr(apply, "__func__", None) or private_autograd.COMPILED_APPLY

    def noting(cls: Any, *args: Any, **kwargs: Any) -> Any:
        result = unbound(cls, *args, **kwargs)
        # Inside an operator, as in one with torch.library's autograd, the results have no device yet.
        if (machine := active()) is not None and machine.is_mode_on() and not cls.__module__.startswith("dpaudit."):
            outputs = result if isinstance(result, tuple) else (result,)
            with no_function_modes():
                context = next((output.grad_fn for output in tensors_in(outputs) if output.grad_fn), None)
            if isinstance(context, private_autograd.FunctionContext):
                tags = [
                    [machine.tag_of(value) if isinstance(value, Tensor) else None for value in side]
                    for side in (args, outputs)
                ]
                setattr(context, _DEVICES, tags)
        return result

    return classmethod(noting)


def _custom_backward(machine: Machine, original: Any, context: Any, *grads: Any) -> Any:
    """Run a custom function's backward on tagged gradients, check the devices of its results and return them."""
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
    """Handle ``Tensor.register_hook``: the hook gets its gradient on the tensor's device. Returns the handle."""
    tensor, hook = args
    # A parameter may be moved after its hook is registered.
    tag_at_registration, leaf = machine.tag_of(tensor), TensorWeakRef(tensor) if tensor.is_leaf else lambda: None

    def placing_hook(grad: Tensor) -> Any:
        if (current_machine := active()) is None:
            return hook(grad)
        tag = tag_at_registration if (parameter := leaf()) is None else current_machine.tag_of(parameter)
        with _in_backward(current_machine, tag, checked=tag.certain):
            result = hook(_received(grad, tag))
            _check_returned(current_machine, hook, result, tag)
        return result

    return func(tensor, placing_hook)


def _grad(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return ``Tensor.grad``, tagged with the tensor's device."""
    grad = func(*args)
    if grad is not None:
        set_tag(tag_carrier(grad), machine.tag_of(args[0]))
    return grad


def _gradients(machine: Machine, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the results of ``torch.autograd.grad``, each tagged with its input's device."""
    tags = [machine.tag_of(tensor) if isinstance(tensor, Tensor) else None for tensor in args[1]]
    return tuple(map(_received, func(*args, **kwargs), tags))


def _hook_arguments(machine: Machine, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Tag the gradients that a module's backward hook is given, since it may keep them, and call it."""
    if machine.in_backward:
        tag_untagged(args, machine.gradient_tag)
    return original(*args, **kwargs)


HANDLERS: dict[Any, Handler] = {
    getter("grad"): _grad,
    Tensor.register_hook: _register_hook,
    torch.autograd.grad: _gradients,
}


def emulated_calls() -> Iterator[EmulatedCall]:
    """Yield the emulations of autograd's entry points."""
    yield *private_autograd.RUN_BACKWARD, _run_backward
    yield private_autograd.FunctionContext, "apply", _custom_backward
    yield *private_modules.FULL_HOOK_GRADIENTS, _hook_arguments
    yield *private_modules.MODULE_HOOK_CALL, _hook_arguments


def class_patches() -> Iterator[Patch]:
    """Yield the patch of ``autograd.Function.apply``."""
    yield Patch(torch.autograd.Function, "apply", _noting_devices, is_class=True)  # it stays a class method
