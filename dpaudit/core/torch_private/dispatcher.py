"""Private names of the dispatcher, for registering kernels in front of operators and for hiding from them."""

import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property, partial, reduce
from types import CodeType
from typing import Any

import torch

from dpaudit.core.torch_private.dynamo import never_compiled
from dpaudit.core.torch_private.lookup import Feature, MissingName, find, is_missing, required
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.torch_private.operators import Op

__tracebackhide__ = True

Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]  # takes the operator, args and kwargs
NamedHandler = Callable[[dict[str, Any], Callable[[], Any]], Any]  # takes the arguments by name, and the call itself

# Every audit undoes the writes of the forward passes that it repeats, and sees those through these.
_DispatchKey = required("torch._C.DispatchKey")
_DispatchKeySet = required("torch._C.DispatchKeySet")
_parse_key = required("torch._C._dispatch_key_parse")
_keys_after = required("torch._C._dispatch_keyset_full_after")
_make_library = required("torch._C._dispatch_library")
_include_key = required("torch._C._IncludeDispatchKeyGuard")
_exclude_keys = required("torch._C._ExcludeDispatchKeyGuard")
_set_key_excluded = required("torch._C._SetExcludeDispatchKeyGuard")
_takes_numbers_as_tensors = required("torch._C._should_allow_numbers_as_tensors")
_destroy_library = required("torch.library.Library._destroy")

_is_tracing = find("torch._C._is_tracing") or (lambda: False)  # it can only go together with torch.jit.trace
_higher_order_operators = find("torch._ops._higher_order_ops")
_higher_order_skipped_keys = find("torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS")
_HIGHER_ORDER = Feature("higher-order operators, such as flex_attention")

_COMPILED_MODELS = Feature("operations in compiled models")
_set_eval_frame = _COMPILED_MODELS.function("torch._C._dynamo.eval_frame.set_eval_frame", fallback=lambda _: None)
_skip_code = find("torch._C._dynamo.eval_frame.skip_code")  # before torch 2.7
_set_code_strategy = find("torch._C._dynamo.eval_frame.set_code_exec_strategy")
_FrameStrategy = find("torch._C._dynamo.eval_frame._FrameExecStrategy")
_SKIP_FRAME = find("torch._C._dynamo.eval_frame._FrameAction.SKIP")

# Every call carries this key, below autograd and tensor subclasses, and only factories have kernels there.
_BELOW_AUTOGRAD_KEY = "BackendSelect"
# A dispatch mode would send every operation through Python, hide composite ones such as one_hot, and steer
# others down different paths. Kernels under a dispatch key that torch leaves unused do none of that, and
# are reached only by threads that switch the key on.
CHECKS_KEY, WRITES_KEY = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"
_OBSERVING_KEYS = (CHECKS_KEY, WRITES_KEY, "Python", "PythonTLSSnapshot", "AutocastCPU", "AutocastCUDA", "Tracer")
_LAZY_FLAG_KEYS = ("Conjugate", "Negative", "ZeroTensor")


@cache
def _key(name: str) -> Any:
    """Return the dispatch key of this name."""
    try:
        return _parse_key(name)
    except RuntimeError as error:
        raise MissingName(f"torch._C.DispatchKey.{name}") from error


@cache
def _existing_keys(names: Iterable[str]) -> list[Any]:
    """Return those of the dispatch keys that torch has. No call passes through the others."""
    keys = []
    for name in names:
        with suppress(MissingName):
            keys.append(_key(name))
    return keys


@cache
def _key_set(names: tuple[str, ...]) -> Any:
    return reduce(operator.or_, map(_DispatchKeySet, _existing_keys(names)))


def _overload(namespace: str, name: str) -> Op:
    """Return the overload ``operator`` or ``operator.overload``, or None if torch lacks it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)


def has_operator(namespace: str, name: str) -> bool:
    """Return whether torch has ``operator`` or ``operator.overload``, for tables that span several releases."""
    return _overload(namespace, name) is not None


@contextmanager
def intercepted(namespace: str, handlers: Mapping[str, NamedHandler]) -> Iterator[None]:
    """Send calls of operators to their handlers inside this block, in every thread.

    ``handlers`` is keyed by ``operator`` or ``operator.overload``. An operator takes only one handler at a time. One
    that torch lacks is listed as not checked, since its work has probably moved to another.
    """
    keys_below, meta_key = _keys_after(_key(_BELOW_AUTOGRAD_KEY)), _key("Meta")

    @never_compiled
    def kernel(op: Any, names: list[str], handler: NamedHandler, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with no_function_modes():
            call = partial(op.redispatch, keys & keys_below, *args, **kwargs)
            if keys.has(meta_key):  # only shapes are being worked out
                return call()
            return handler(dict(zip(names, args, strict=False), **kwargs), call)

    library = torch.library.Library(namespace, "IMPL")
    try:
        for name, handler in handlers.items():
            if (op := _overload(namespace, name)) is None:
                Feature(f"calls of the operator {name}").note_lost(f"torch.ops.{namespace}.{name}")
                continue
            names = [argument.name for argument in op._schema.arguments]
            library.impl(op, partial(kernel, op, names, handler), _BELOW_AUTOGRAD_KEY, with_keyset=True)
        yield
    finally:
        _destroy_library(library)


class Interceptor:
    """Sends chosen operators to a handler, in threads that have it ``on``. What the handler calls is let through."""

    def __init__(self, key_name: str) -> None:
        self._key_name = key_name
        self._libraries: dict[str, Any] = {}  # by namespace; a registration lasts as long as its library
        self._registered: set[str] = set()
        self._lock = threading.Lock()

    @cached_property
    def _key(self) -> Any:
        return _key(self._key_name)

    def register(self, names: Set[str], handler: Handler) -> None:
        """Register the handler for overloads, named as in ``aten::add_.Tensor``. Each is registered only once."""
        with self._lock:
            if not self._libraries:
                self._let_other_operators_through()
            kernel = _kernel(_DispatchKeySet(self._key), handler)
            for name in names - self._registered:
                if (namespace := name.partition("::")[0]) not in self._libraries:
                    self._libraries[namespace] = _make_library("IMPL", namespace, self._key_name)
                self._libraries[namespace].impl(name, self._key, partial(kernel, name))
                self._registered.add(name)

    def _let_other_operators_through(self) -> None:
        # Higher-order operators such as flex_attention dispatch in Python, by tables of their own.
        if _HIGHER_ORDER.has(_higher_order_skipped_keys, _higher_order_operators):
            _higher_order_skipped_keys.append(self._key)
            for higher_order in _higher_order_operators.values():
                higher_order.fallthrough(self._key)
        self._libraries["_"] = _make_library("IMPL", "_", "")
        self._libraries["_"].fallback_fallthrough(self._key_name)

    def on(self) -> Any:
        """Return a context manager in which this thread's calls reach the handlers."""
        return _include_key(self._key)

    def paused(self, is_paused: bool) -> Any:
        """Return a context manager that suspends ``on`` in this thread, or with False resumes it."""
        return _set_key_excluded(self._key, is_paused)


def _kernel(own_keys: Any, handler: Handler) -> Callable[..., Any]:
    """Return a kernel that calls ``handler``, out of sight of torch.compile, function modes and the kernel itself."""

    def kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
        compiler = _set_eval_frame(None)
        try:
            with _exclude_keys(own_keys), no_function_modes():
                op, tensor_positions = _operator(name)
                if any(isinstance(args[i], int | float | complex) for i in tensor_positions if i < len(args)):
                    args = tuple(_as_tensor(value) if i in tensor_positions else value for i, value in enumerate(args))
                return op(*args, **kwargs) if _is_tracing() else handler(op, args, kwargs)
        finally:
            _set_eval_frame(compiler)

    hide_from_compiler(kernel.__code__)
    return kernel


@cache
def _operator(full_name: str) -> tuple[Op, list[int]]:
    """Return an overload, and the positions of its arguments that take nothing but a tensor.

    A number that C++ had wrapped in a tensor reaches Python unwrapped, and has to be wrapped again there.
    """
    namespace, _, name = full_name.partition("::")
    op = _overload(namespace, name)
    if _takes_numbers_as_tensors(name.partition(".")[0]):
        return op, []
    return op, [i for i, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]


def _as_tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, int | float | complex):
        return value
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")


def hide_from_compiler(code: CodeType) -> None:
    """Keep dynamo from tracing this code. ``torch.compiler.disable`` would do, but takes seconds to import dynamo."""
    if not is_missing(_skip_code) or torch.__version__ < "2.7":
        if _COMPILED_MODELS.has(_skip_code):
            _skip_code(code)
    elif _COMPILED_MODELS.has(_set_code_strategy, _FrameStrategy, _SKIP_FRAME):
        _set_code_strategy(code, _FrameStrategy(_SKIP_FRAME, _SKIP_FRAME))


@contextmanager
def lazy_flags_honoured() -> Iterator[None]:
    """Apply lazy conjugation and negation inside a dispatch mode, where torch ignores them and so spoils ``pinv``."""
    with ExitStack() as stack:
        for key in _existing_keys(_LAZY_FLAG_KEYS):
            stack.enter_context(_set_key_excluded(key, False))
        yield


def run_composite(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], intercepted: bool) -> Any:
    """Run a composite operator as its parts, from inside a dispatch mode, and return its result.

    torch has switched the checks of operations off there. With ``intercepted`` they see the parts.
    """
    with _set_key_excluded(_key(CHECKS_KEY), not intercepted):
        return op._op_dk(_DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the audit's own arithmetic from autograd, autocast, tracing, modes and the checks of operations."""
    with _exclude_keys(_key_set(_OBSERVING_KEYS)), no_function_modes(), torch.no_grad():
        yield


def views_untracked() -> Any:
    """Return a context manager in which a new view is a tensor of its own to autograd, which needs no gradient."""
    return _exclude_keys(_key_set(("ADInplaceOrView",)))


@contextmanager
def tensors_from_data_shown_to(observe: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Pass every CPU tensor that is made from Python or NumPy data through ``observe``, which returns it.

    torch sends each of them through ``lift_fresh``, an identity.
    """
    library = torch.library.Library("aten", "IMPL")
    try:
        if has_operator("aten", "lift_fresh"):
            library.impl("lift_fresh", observe, "CPU")
        else:
            Feature("the devices of tensors made from Python data").note_lost("torch.ops.aten.lift_fresh")
        yield
    finally:
        _destroy_library(library)
