"""Private torch names that the operation checks and the device comparison use."""

import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from typing import Any

import torch

from dpaudit.run.torch_private import common

Op = Any  # one overload of an aten operator
Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]

# A dispatch mode would send every operation through Python, hide composite ones such as one_hot, and steer
# others down different paths. Kernels under a dispatch key that torch leaves unused do none of that, and
# are reached only by threads that switch the key on.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_C: Any = torch._C
_KEY = _C._dispatch_key_parse(_KEY_NAME)
_KEY_SET = _C.DispatchKeySet(_KEY)
_OBSERVERS = reduce(
    operator.or_,
    (
        _C.DispatchKeySet(_C._dispatch_key_parse(name))
        for name in (_KEY_NAME, "Python", "PythonTLSSnapshot", "AutocastCPU", "AutocastCUDA", "Tracer")
    ),
)
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


def intercept(names: Collection[str], handler: Handler) -> None:
    """Send all overloads of these operators, in-place ones too, to ``handler`` in threads that are ``intercepting``.

    What the handler calls is not intercepted again.
    """

    def kernel(op: Op, /, *args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(_KEY_SET), common.no_function_modes():
            return handler(op, args, kwargs)

    everything: Any = torch.library.Library("_", "IMPL")
    everything.m.fallback_fallthrough(_KEY_NAME)
    aten = torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, aten])
    for full_name in _C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten" and name.removesuffix("_") in names and "name" not in overload:  # no named tensors
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            aten.impl(op, partial(kernel, op), _KEY_NAME)


@contextmanager
def intercepting() -> Iterator[None]:
    with _C._IncludeDispatchKeyGuard(_KEY):
        yield


@cache
def name_of(op: Op) -> str:
    """``scatter_`` for ``aten.scatter_.src``."""
    return op._schema.name.removeprefix("aten::")


@cache
def _parameters(op: Op) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def named_arguments(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = _parameters(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary strided tensor, with no subclass or transform that redefines its operations."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not (_C._functorch.is_functorch_wrapped_tensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor))
        and not torch._is_functional_tensor(tensor)
    )


@contextmanager
def unobserved() -> Iterator[None]:
    """For our own arithmetic: hidden from autograd, autocast, tracing, dispatch modes and the checks."""
    with _C._ExcludeDispatchKeyGuard(_OBSERVERS), torch.no_grad():
        yield
