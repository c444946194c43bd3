"""Computes a whole process's half precision in float32, whoever asks for it: autocast, FSDP, DeepSpeed or the script.

Every cast and every new tensor passes the dispatcher with its dtype, so that is where it is replaced:

    with half_as_float32():
        torch.ones(2).bfloat16().dtype  # torch.float32

The libraries' settings stay as they are, so they take the paths that they take in half precision.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import memory as private_memory
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import operators as private_operators

__tracebackhide__ = True

_HALF = (torch.float16, torch.bfloat16)
_open_blocks: list[None] = []


def is_on() -> bool:
    """Return whether this process computes half precision in float32."""
    return bool(_open_blocks)


def _wide(value: Any) -> Any:
    """Return an argument with float32 in place of half precision. Tensors that were read from a file may have that."""
    if type(value) in (tuple, list):
        return type(value)(map(_wide, value))
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALF else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value


def _keeps_dtypes(op: Any, args: Any) -> bool:
    """Return whether this call works on given memory, whose dtype must stay."""
    if private_operators.is_higher_order(op) or op.namespace != "aten":
        return True
    if op is torch.ops.aten.empty.memory_format:
        return list(args[0]) == [0]  # torch.load goes on to give it a file's storage
    if op is torch.ops.aten.lift_fresh.default:  # the result of torch.tensor, which is declared as a view
        return False
    is_cast = private_operators.op_name(op) == "to"  # likewise; it is seen whole under inference mode
    return not is_cast and (bool(private_operators.written_names(op)) or not private_operators.computes_tensors(op))


class _Widening(private_memory.UncompiledDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private_modes.no_function_modes(), private_dispatcher.lazy_flags_honoured():
            if _keeps_dtypes(op, args):
                return op(*args, **(kwargs or {}))
            return op(*_wide(args), **{name: _wide(value) for name, value in (kwargs or {}).items()})


def _widened(run: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    def run_widened(thread: threading.Thread) -> None:
        with _Widening():
            run(thread)

    return run_widened


@contextmanager
def half_as_float32() -> Iterator[None]:
    """Compute float16 and bfloat16 in float32 inside this block, also in new threads such as DataParallel's."""
    _open_blocks.append(None)
    try:
        with patched([Patch(threading.Thread, "run", _widened)]), _Widening():
            yield
    finally:
        _open_blocks.pop()
