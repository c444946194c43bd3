"""Private torch names that the operation checks and the device comparison use."""

import operator
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce
from types import CodeType, FrameType
from typing import Any

import torch

from dpaudit.core.torch_private import common

Op = Any  # one overload of an aten operator
Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]

_C: Any = torch._C
_FRAMES = _C._dynamo.eval_frame


def _key_set(*names: str) -> Any:
    return reduce(operator.or_, (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names))


# A dispatch mode would send every operation through Python, hide composite ones such as one_hot, and steer
# others down different paths. Kernels under a dispatch key that torch leaves unused do none of that, and
# are reached only by threads that switch the key on.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = _C._dispatch_key_parse(_KEY_NAME)
_KEY_SET = _key_set(_KEY_NAME)
_OBSERVERS = _key_set(_KEY_NAME, "Python", "PythonTLSSnapshot", "AutocastCPU", "AutocastCUDA", "Tracer")
_LAZY_FLAGS = [_C._dispatch_key_parse(name) for name in ("Conjugate", "Negative", "ZeroTensor")]
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


def intercept(names: Collection[str], handler: Handler) -> None:
    """Send all overloads of these operators, in-place ones too, to ``handler`` in threads that are ``intercepting``.

    What the handler calls is not intercepted again.
    """

    def kernel(op: Op, /, *args: Any, **kwargs: Any) -> Any:
        compiler = _FRAMES.set_eval_frame(None)
        try:
            with _C._ExcludeDispatchKeyGuard(_KEY_SET), common.no_function_modes():
                return op(*args, **kwargs) if _C._is_tracing() else handler(op, args, kwargs)
        finally:
            _FRAMES.set_eval_frame(compiler)

    _hide_from_compiler(kernel.__code__)
    # Higher-order operators such as flex_attention dispatch in Python, by tables of their own.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for higher_order in torch._ops._higher_order_ops.values():
        higher_order.fallthrough(_KEY)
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


def _hide_from_compiler(code: CodeType) -> None:
    """``torch.compiler.disable`` would do, but it takes seconds to import the compiler."""
    if hasattr(_FRAMES, "skip_code"):  # before torch 2.7
        _FRAMES.skip_code(code)
    else:
        _FRAMES.set_code_exec_strategy(code, _FRAMES._FrameExecStrategy(*[_FRAMES._FrameAction.SKIP] * 2))


@contextmanager
def intercepting() -> Iterator[None]:
    with _C._IncludeDispatchKeyGuard(_KEY):
        yield


@contextmanager
def lazy_flags_honoured() -> Iterator[None]:
    """Within a dispatch mode torch ignores lazy conjugation, which spoils complex results such as pinv's."""
    with ExitStack() as stack:
        for key in _LAZY_FLAGS:
            stack.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
        yield


def is_higher_order(op: Op) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


@cache
def op_name(op: Op) -> str:
    """``scatter_`` for ``aten.scatter_.src``."""
    return op._schema.name.removeprefix("aten::")


@cache
def _parameters(op: Op) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def named_arguments(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = _parameters(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def as_call(op: Op, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of ``named_arguments``."""
    by_keyword = {argument.name for argument in op._schema.arguments if argument.kwarg_only}
    args = tuple(value for name, value in arguments.items() if name not in by_keyword)
    return args, {name: value for name, value in arguments.items() if name in by_keyword}


@cache
def written_names(op: Op) -> list[str]:
    """The arguments that it changes. Batch norm's schemas do not own up to its running statistics."""
    return [
        argument.name
        for argument in op._schema.arguments
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in ("running_mean", "running_var")
    ]


@cache
def computes_tensors(op: Op) -> bool:
    """False for views, and for operations that only answer a question."""
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return False
    return bool(written_names(op)) or any("Tensor" in str(result.type) for result in op._schema.returns)


@cache
def is_composite(op: Op) -> bool:
    """Whether it is made of other operations. A dispatch mode sees such a one whole only under inference mode."""
    has_kernel = partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    return _C._dispatch_has_kernel(op.name()) and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def run_composite(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], intercepted: bool) -> Any:
    """For a dispatch mode, within which torch has switched interception off."""
    with _C._SetExcludeDispatchKeyGuard(_KEY, not intercepted):
        return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def next_node_number() -> int:
    """Autograd numbers its nodes as forward makes them, which ties a backward operation to its forward line."""
    return _C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def backward_caller() -> FrameType | None:
    """The frame that started the running backward pass, unless that was in another thread."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        frame = frame.f_back
    return frame


def with_flags_of(original: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
    """Toggle lazy conjugation and negation as ``original`` has them."""
    twin = twin.conj() if original.is_conj() else twin
    return torch._neg_view(twin) if original.is_neg() else twin


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary strided tensor, with no subclass or transform that redefines its operations."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not (_C._functorch.is_functorch_wrapped_tensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor))
        and not (torch._is_functional_tensor(tensor) or tensor._is_zerotensor())
    )


@contextmanager
def unobserved() -> Iterator[None]:
    """For our own arithmetic: hidden from autograd, autocast, tracing, modes and the checks."""
    with _C._ExcludeDispatchKeyGuard(_OBSERVERS), common.no_function_modes(), torch.no_grad():
        yield
