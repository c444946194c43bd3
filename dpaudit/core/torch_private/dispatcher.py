"""Private names of the dispatcher, for registering kernels in front of operators and for hiding from them."""

import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from functools import cache, partial, reduce
from types import CodeType
from typing import Any

import torch

from dpaudit.core.torch_private.dynamo import never_compiled
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.torch_private.operators import Op

_C: Any = torch._C


__tracebackhide__ = True

NamedHandler = Callable[[dict[str, Any], Callable[[], Any]], Any]  # given the named arguments, and the call itself

# Every call carries this key, below autograd and tensor subclasses, and only factories have kernels there.
_KEY = "BackendSelect"


@contextmanager
def intercepted(namespace: str, handlers: Mapping[str, NamedHandler]) -> Iterator[None]:
    """``handlers`` has one for each ``operator`` or ``operator.overload``. An operator takes only one at a time."""
    below = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))

    @never_compiled
    def kernel(op: Any, names: list[str], handler: NamedHandler, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with no_function_modes():
            call = partial(op.redispatch, keys & below, *args, **kwargs)
            if keys.has(torch._C.DispatchKey.Meta):  # only shapes are being worked out
                return call()
            return handler(dict(zip(names, args, strict=False), **kwargs), call)

    library = torch.library.Library(namespace, "IMPL")
    try:
        for name, handler in handlers.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
            names = [argument.name for argument in op._schema.arguments]
            library.impl(op, partial(kernel, op, names, handler), _KEY, with_keyset=True)
        yield
    finally:
        library._destroy()


Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]
_FRAMES = _C._dynamo.eval_frame


def _key_set(*names: str) -> Any:
    return reduce(operator.or_, (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names))


# A dispatch mode would send every operation through Python, hide composite ones such as one_hot, and steer
# others down different paths. Kernels under a dispatch key that torch leaves unused do none of that, and
# are reached only by threads that switch the key on.
CHECKS_KEY, WRITES_KEY = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"
_OBSERVERS = _key_set(CHECKS_KEY, WRITES_KEY, "Python", "PythonTLSSnapshot", "AutocastCPU", "AutocastCUDA", "Tracer")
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
            with _C._ExcludeDispatchKeyGuard(own_key), no_function_modes():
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


def run_composite(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], intercepted: bool) -> Any:
    """For a dispatch mode, within which torch has switched interception off."""
    with _C._SetExcludeDispatchKeyGuard(_C._dispatch_key_parse(CHECKS_KEY), not intercepted):
        return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def unobserved() -> Iterator[None]:
    """For our own arithmetic: hidden from autograd, autocast, tracing, modes and the checks."""
    with _C._ExcludeDispatchKeyGuard(_OBSERVERS), no_function_modes(), torch.no_grad():
        yield


@contextmanager
def tensors_from_data_shown_to(observe: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Every CPU tensor that is made from Python or numpy data passes through ``lift_fresh``, an identity."""
    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl("lift_fresh", observe, "CPU")
        yield
    finally:
        library._destroy()
