"""Private torch names that the operation checks and the device comparison use."""

import operator
import sys
import threading
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial, reduce
from types import BuiltinFunctionType, CodeType, FrameType, MethodDescriptorType
from typing import Any

import torch

from dpaudit.core.torch_private import common
from dpaudit.core.trees import tensors_in

Op = Any  # one overload of an aten operator
Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]

_C: Any = torch._C
_FRAMES = _C._dynamo.eval_frame


def _key_set(*names: str) -> Any:
    return reduce(operator.or_, (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names))


# A dispatch mode would send every operation through Python, hide composite ones such as one_hot, and steer
# others down different paths. Kernels under a dispatch key that torch leaves unused do none of that, and
# are reached only by threads that switch the key on.
CHECKS_KEY, WRITES_KEY = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"
_OBSERVERS = _key_set(CHECKS_KEY, WRITES_KEY, "Python", "PythonTLSSnapshot", "AutocastCPU", "AutocastCUDA", "Tracer")
_STATISTICS = ("running_mean", "running_var")  # batch norm's schemas do not own up to writing these
_LAZY_FLAGS = [_C._dispatch_key_parse(name) for name in ("Conjugate", "Negative", "ZeroTensor")]


class Interceptor:
    """Sends chosen operators to a handler, in threads that have it ``on``. What the handler calls is let through."""

    def __init__(self, key_name: str) -> None:
        self._key_name, self._key = key_name, _C._dispatch_key_parse(key_name)
        self._library: Any = None  # a registration lasts as long as its library
        self._registered: set[str] = set()
        self._lock = threading.Lock()

    def register(self, names: Set[str], handler: Handler) -> None:
        """``names`` are those of overloads, as in ``aten::add_.Tensor``. Each is registered once."""
        with self._lock:
            if self._library is None:
                self._let_the_rest_through()
            kernel = _kernel(_key_set(self._key_name), handler)
            for name in names - self._registered:
                if (namespace := name.partition("::")[0]) not in self._library:
                    self._library[namespace] = _C._dispatch_library("IMPL", namespace, self._key_name)
                self._library[namespace].impl(name, self._key, partial(kernel, name))
                self._registered.add(name)

    def _let_the_rest_through(self) -> None:
        # Higher-order operators such as flex_attention dispatch in Python, by tables of their own.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(self._key)
        for higher_order in torch._ops._higher_order_ops.values():
            higher_order.fallthrough(self._key)
        self._library = {"_": _C._dispatch_library("IMPL", "_", "")}
        self._library["_"].fallback_fallthrough(self._key_name)

    def on(self) -> Any:
        return _C._IncludeDispatchKeyGuard(self._key)

    def paused(self, is_paused: bool) -> Any:
        return _C._SetExcludeDispatchKeyGuard(self._key, is_paused)


def _kernel(own_key: Any, handler: Handler) -> Callable[..., Any]:
    def kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
        compiler = _FRAMES.set_eval_frame(None)
        try:
            with _C._ExcludeDispatchKeyGuard(own_key), common.no_function_modes():
                op, tensor_positions = _operator(name)
                if any(isinstance(args[at], int | float | complex) for at in tensor_positions if at < len(args)):
                    args = tuple(
                        _as_tensor(value) if at in tensor_positions else value for at, value in enumerate(args)
                    )
                return op(*args, **kwargs) if _C._is_tracing() else handler(op, args, kwargs)
        finally:
            _FRAMES.set_eval_frame(compiler)

    _hide_from_compiler(kernel.__code__)
    return kernel


@cache
def _operator(full_name: str) -> tuple[Op, list[int]]:
    """With the arguments that take a tensor alone: a number that C++ had wrapped in one reaches Python unwrapped."""
    namespace, _, rest = full_name.partition("::")
    name, _, overload = rest.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    tensors = [at for at, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]
    return op, [] if _C._should_allow_numbers_as_tensors(name) else tensors


def _as_tensor(value: Any) -> torch.Tensor:
    return (
        torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
        if isinstance(value, int | float | complex)
        else value
    )


@cache
def overloads_of(names: frozenset[str]) -> frozenset[str]:
    """Of these aten operators and their in-place forms, leaving out those for named tensors."""
    parts = ((full, *full.removeprefix("aten::").partition(".")) for full in _C._dispatch_get_all_op_names())
    return frozenset(
        full for full, name, _, overload in parts if name.removesuffix("_") in names and "name" not in overload
    )


@lru_cache(maxsize=4096)
def writes_only_to_out(function: Any) -> bool:
    """Whether a torch function is one operator, whose schemas let it change nothing but an ``out`` argument."""
    if not isinstance(function, BuiltinFunctionType | MethodDescriptorType):
        return False
    schemas = _C._jit_get_schemas_for_operator(f"aten::{function.__name__}")
    arguments = [argument for schema in schemas for argument in schema.arguments if not argument.kwarg_only]
    return bool(schemas) and not any(map(_is_written, arguments))


def _is_written(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write) or argument.name in _STATISTICS


def writing_operators() -> frozenset[str]:
    """Every overload whose schema says that it changes an argument. Libraries may add more at any time."""
    return _writing_among(tuple(_C._dispatch_get_all_op_names()))


@lru_cache(maxsize=1)
def _writing_among(names: tuple[str, ...]) -> frozenset[str]:
    writing = {
        f"{schema.name}.{schema.overload_name}".removesuffix(".")
        for schema in _C._jit_get_all_schemas()
        if (schema.is_mutable or _STATISTICS[0] in str(schema)) and "name" not in schema.overload_name
    }
    # Collectives are refused, and their arguments do not survive the way through Python.
    return frozenset(name for name in writing.intersection(names) if "c10d" not in name)


def _hide_from_compiler(code: CodeType) -> None:
    """``torch.compiler.disable`` would do, but it takes seconds to import the compiler."""
    if hasattr(_FRAMES, "skip_code"):  # before torch 2.7
        _FRAMES.skip_code(code)
    else:
        _FRAMES.set_code_exec_strategy(code, _FRAMES._FrameExecStrategy(*[_FRAMES._FrameAction.SKIP] * 2))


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
    return [argument.name for argument in op._schema.arguments if _is_written(argument)]


def written_tensors(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    arguments = named_arguments(op, args, kwargs)
    return tensors_in(arguments[name] for name in written_names(op))


def version(tensor: torch.Tensor) -> int:
    """Its count of in-place changes."""
    return 0 if tensor.is_inference() else tensor._version


def version_keeper(tensor: torch.Tensor) -> Callable[[], None]:
    """A function that sets the tensor's count of in-place changes back to what it is now."""
    return (lambda: None) if tensor.is_inference() else torch.autograd._unsafe_preserve_version_counter(tensor).__exit__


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
    with _C._SetExcludeDispatchKeyGuard(_C._dispatch_key_parse(CHECKS_KEY), not intercepted):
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
