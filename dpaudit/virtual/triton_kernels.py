"""Runs Triton's kernels in Triton's own interpreter, on the CPU tensors that back the virtual GPUs.

``TRITON_INTERPRET=1`` would have to be set before Triton is imported, which torch may have done already. So a kernel
stays a ``JITFunction``, and only its launch is replaced. ``triton_numbers.py`` adds what the interpreter lacks.
"""

import functools
import importlib
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from dpaudit.core.imports import Row
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.trees import tensors_in
from dpaudit.virtual import cuda_classes, rules, triton_numbers
from dpaudit.virtual.machine import Machine, active
from dpaudit.virtual.placement import PINNED
from dpaudit.virtual.stand_ins import StandIn, without_gpu

__tracebackhide__ = True

_JIT = "triton.runtime.jit"
_STORES = ("create_masked_store", "create_atomic_rmw", "create_atomic_cas")
_launching = threading.RLock()  # the interpreter keeps its state in globals


class _ThreadState(threading.local):
    unwritten: list[torch.Tensor] | None = None  # the running kernel's tensors, until it writes to them


_this_thread = _ThreadState()


@functools.cache
def _interpreted(function: Any) -> Any:
    """Return the interpreter's version of a function under ``@triton.jit``."""
    return triton_numbers.interpreter().InterpretedFunction(function)


def _call(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function under ``@triton.jit`` from inside a kernel, and return its result."""
    if _this_thread.unwritten is None:
        return original(function, *args, **kwargs)
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def _launch(original: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    """Emulate ``JITFunction.run``."""
    machine = active()
    assert machine is not None
    name = f"the Triton kernel {kernel.fn.__name__}"
    if warmup or not machine.computes_values:  # only compiling tells how many registers a kernel takes
        raise machine.refuse(f"the compilation of {name}" if warmup else name)
    defaults = {parameter.name: parameter.default for parameter in kernel.params if parameter.has_default}
    arguments = defaults | dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    _check_pointers(machine, name, arguments)
    grid = tuple(map(int, grid(arguments) if callable(grid) else grid))
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    with _launching, no_function_modes(), np.errstate(all="ignore"), _language_interpreted(arguments):
        _interpreted(kernel.fn).run(*args, grid=grid, warmup=False, **kwargs)
    StandIn(name, "Triton's interpreter").note()


def _check_pointers(machine: Machine, kernel: str, arguments: dict[str, Any]) -> None:
    """Refuse a tensor in the host's memory, which a GPU can reach only if it is pinned."""
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.numel() and not machine.unchecked:
            tag = machine.tag_of(value)
            if tag.index is None and tag.certain and not hasattr(tag_carrier(value), PINNED):
                error = ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
                machine.reject(error, rules.wrong_device(kernel, "cuda", "cpu", tag.location))


def _language_interpreted(arguments: dict[str, Any]) -> ExitStack:
    """Return an open block in which all of ``triton.language`` computes with NumPy."""
    interpreter, language = triton_numbers.interpreter(), importlib.import_module("triton.language")
    with ExitStack() as stack:
        # The interpreter patches the modules in a function's globals, and would do so again at each call in a kernel.
        if scope := interpreter._patch_lang(SimpleNamespace(__globals__={"tl": language, "core": language.core})):
            stack.callback(scope.restore)
        stack.enter_context(patched(_patches()))
        _this_thread.unwritten = tensors_in(arguments.values())
        stack.callback(setattr, _this_thread, "unwritten", None)
        return stack.pop_all()


def _before_store(*args: Any) -> None:
    """Show the dispatcher a write of no elements to each tensor that a store is about to be the first to change.

    An audit that repeats a forward pass saves the model's tensors there, and would not see a write through a pointer.
    """
    pointers = next(arg for arg in args if isinstance(arg, triton_numbers.interpreter().TensorHandle)).data
    lowest, highest = int(pointers.min()), int(pointers.max())
    untouched = []
    for tensor in _this_thread.unwritten or ():
        start = (storage := tensor.untyped_storage()).data_ptr()
        if start <= highest and lowest < start + storage.nbytes():
            tensor.data.as_strided((0,), (1,)).zero_()
        else:
            untouched.append(tensor)
    _this_thread.unwritten = untouched


@functools.cache
def _patches() -> list[Patch]:
    interpreter, tensor = triton_numbers.interpreter(), importlib.import_module("triton.language").tensor
    jit_function = importlib.import_module(_JIT).JITFunction

    def as_method(function: Any) -> Any:
        return lambda *args, **kwargs: function(*args, **kwargs)

    methods = [name for name, value in vars(tensor).items() if isinstance(value, jit_function)]
    return [
        *(Patch(tensor, name, as_method, is_class=True) for name in methods),
        Patch(interpreter, "_patch_lang", lambda _: lambda function: SimpleNamespace(restore=lambda: None)),
        # The tensors are on the CPU already, and copying each one back would count as a write to it.
        Patch(interpreter.GridExecutor, "_init_args_hst", lambda _: lambda self, args, kwargs: (args, kwargs)),
        Patch(interpreter.GridExecutor, "_restore_args_dev", lambda _: lambda *args: None),
        *(Patch(interpreter.InterpreterBuilder, name, notifying(_before_store)) for name in _STORES),
        *triton_numbers.patches(),
    ]


def _no_timing(*args: Any, **kwargs: Any) -> list[float]:
    return [0.0] * 3


def _autotune(original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run an autotuned kernel with the first configuration that suits its arguments."""
    tuner._bench, tuner.cache_results = _no_timing, False
    return original(tuner, *args, **kwargs)


def _driver(original: Any) -> Any:
    """Return a replacement for Triton's driver, with what scripts ask it in order to choose their block sizes."""
    gpu = cuda_classes.Properties()
    target = importlib.import_module("triton.backends.compiler").GPUTarget
    properties = {
        "multiprocessor_count": gpu.multi_processor_count,
        "max_shared_mem": gpu.shared_memory_per_block_optin,
        "max_num_regs": gpu.regs_per_multiprocessor,
        "warpSize": gpu.warp_size,
    }
    return SimpleNamespace(
        get_current_target=lambda: target("cuda", 10 * gpu.major + gpu.minor, gpu.warp_size),
        get_current_device=lambda: torch.cuda.current_device(),
        get_active_torch_device=lambda: torch.device("cuda", torch.cuda.current_device()),
        get_device_interface=lambda: torch.cuda,
        get_benchmarker=lambda: _no_timing,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )


def rows() -> Iterator[Row]:
    """Yield the patches to apply when Triton's modules are imported."""
    yield _JIT, "JITFunction.run", without_gpu(_launch)
    yield _JIT, "JITFunction.__call__", without_gpu(_call)
    yield "triton.runtime.autotuner", "Autotuner.run", without_gpu(_autotune)
    yield "triton.runtime.driver", "_create_driver", without_gpu(_driver)
    yield from triton_numbers.libdevice_rows()
