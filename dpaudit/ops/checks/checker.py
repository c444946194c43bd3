"""Checks operations before their kernels are launched, on any device."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch

from dpaudit.core import trees
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import operator_tables
from dpaudit.core.torch_private import operators as private_operators
from dpaudit.core.torch_private import pytree as private_pytree
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.trees import tensors_in
from dpaudit.ops import sites
from dpaudit.ops.checks import table
from dpaudit.ops.evidence import Fault, LargeTensor, OpSite, Problem
from dpaudit.ops.rules import operations
from dpaudit.report import wording

logger = logging.getLogger("dpaudit")

MAX_FAULTS = 100
INT32_LIMIT = 2**31
_PLAIN = (torch.Tensor, torch.nn.Parameter)

_active: list[tuple[int, "OpChecks"]] = []  # with the thread that entered each, innermost last
_interceptor = private_dispatcher.Interceptor(private_dispatcher.CHECKS_KEY)


class OpChecks:
    """A context manager that checks the operations of this thread, and of the backward passes that it starts.

    Of nested ones the innermost reports. An operation that the CPU refuses is not launched: the CPU's type of exception
    is raised instead.
    """

    def __init__(
        self,
        model: object = None,
        replica: int | None = None,
        *,
        fatal_only: bool = False,
        on_fault: Callable[[Fault], None] | None = None,
    ) -> None:
        self.faults: list[Fault] = []
        self.refusal: str | None = None  # the text of the last exception raised in an operation's stead
        self._model = model
        self._replica = replica
        self._fatal_only = fatal_only
        self._on_fault = on_fault
        self._seen: set[Hashable] = set()
        self._exits: list[ExitStack] = []

    def __enter__(self) -> "OpChecks":
        with ExitStack() as stack:
            _interceptor.register(private_operators.overloads_of(table.INTERCEPTED), _dispatch_to_checks)
            stack.enter_context(_interceptor.on())
            _active.append(entry := (threading.get_ident(), self))
            stack.callback(_active.remove, entry)
            self._exits.append(stack.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.pop().close()

    def launch(self, op: private_operators.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operation that has passed its checks."""
        return op(*args, **kwargs)

    def check_size(self, op: private_operators.Op, values: Iterable[Any]) -> None:
        """Record a fault if a tensor among the values is too large for 32-bit indexing."""
        if problem := _first_large(values):
            self._record(Fault(problem, self.op_site(op)))

    def _run(self, op: private_operators.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = private_operators.op_name(op).removesuffix("_")
        harmless = _plainly_harmless(name, args, kwargs)
        if name in table.FATAL and not harmless and (problem := _first_problem(table.FATAL[name], op, args, kwargs)):
            self._refuse(problem, op, args, kwargs)
        if self._fatal_only or private_autograd.in_backward():  # backward would repeat what forward showed
            return self.launch(op, args, kwargs)
        if name in table.SILENT and not harmless and (problem := _first_problem(table.SILENT[name], op, args, kwargs)):
            self._record(Fault(problem, self.op_site(op)))
        result = self.launch(op, args, kwargs)
        self.check_size(op, (*args, result))
        return result

    def _refuse(
        self, problem: Problem, op: private_operators.Op, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Record a fatal fault and raise, unless the CPU accepts the call after all: it decides what is legal."""
        error_type: type[Exception] = RuntimeError
        cpu_error = ""
        if private_operators.op_name(op) not in table.UNGUARDED_ON_CPU:
            if (error := _error_on_cpu(op, args, kwargs)) is None:
                return
            error_type, cpu_error = type(error), wording.error(error)
        fault = Fault(problem, self.op_site(op), fatal=True, cpu_error=cpu_error)
        self._record(fault)
        self.refusal = operations.exception_text(fault)
        raise error_type(self.refusal)

    def op_site(self, op: private_operators.Op) -> OpSite:
        """Return the operator's public name, with the line and the module that are running it."""
        name = private_operators.op_name(op)
        return OpSite(
            operator_tables.PUBLIC_NAMES.get(name, name),
            *sites.here(self._model),
            self._replica,
            private_autograd.in_backward(),
        )

    def _record(self, fault: Fault) -> None:
        cause = operations.cause(fault)
        # Remarks must not crowd out the fault that ends the run.
        if cause not in self._seen and len(self.faults) < (2 * MAX_FAULTS if fault.fatal else MAX_FAULTS):
            self._seen.add(cause)
            self.faults.append(fault)
            if self._on_fault:
                self._on_fault(fault)


def _plainly_harmless(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether this is a copy or division into floats. For speed: an optimizer makes several per parameter."""
    if name == operator_tables.TO_COPY:
        return (dtype := kwargs.get("dtype")) is None or dtype.is_floating_point
    return name in ("copy", "div") and isinstance(args[0], torch.Tensor) and args[0].dtype.is_floating_point


def _first_problem(
    checks: Iterable[table.Check], op: private_operators.Op, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Problem | None:
    """Return the first problem that the checks see, or None, also if the tensors cannot be read."""
    tensors = tensors_in(args)
    if not all(private_tensors.is_dense(tensor) and not tensor.is_meta for tensor in tensors):
        return None
    if any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing():
        return None  # a CUDA graph under capture cannot be read
    arguments = private_operators.named_arguments(op, args, kwargs)
    try:
        with private_dispatcher.unobserved():
            return next((problem for check in checks for problem in check(arguments)), None)
    except (RuntimeError, IndexError, ValueError, TypeError):
        # The call is malformed in some other way, which the operation itself reports better.
        logger.debug("could not check %s", op, exc_info=True)
        return None


def _first_large(values: Iterable[Any]) -> LargeTensor | None:
    for tensor in tensors_in(values):
        plain = type(tensor) in _PLAIN and tensor.layout is torch.strided
        if plain and tensor.numel() <= INT32_LIMIT and tensor.is_contiguous():  # the usual case, told quickly
            continue
        if not private_tensors.is_dense(tensor) or (
            tensor.numel() <= INT32_LIMIT and tensor.untyped_storage().nbytes() <= INT32_LIMIT
        ):
            continue
        shape, strides, width = tuple(tensor.shape), tensor.stride(), tensor.element_size()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if tensor.numel() > INT32_LIMIT or (0 < tensor.numel() < span and span * width > INT32_LIMIT):
            return LargeTensor(shape, strides, trees.dtype_name(tensor), tensor.numel(), span * width)
    return None


def _error_on_cpu(op: private_operators.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exception | None:
    """Run the operation on the CPU without side effects, and return its exception, if any."""
    written = bool(private_operators.written_names(op))

    def on_cpu(value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return torch.Generator()
        return value.detach().to("cpu", copy=written) if isinstance(value, torch.Tensor) else value

    with private_dispatcher.unobserved(), torch.random.fork_rng(devices=[]):
        args, kwargs = private_pytree.tree_map(on_cpu, (args, kwargs))
        try:
            op(*args, **kwargs)
        except Exception as error:
            return error
    return None


def _dispatch_to_checks(op: private_operators.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hand an intercepted operation to the innermost OpChecks of its thread."""
    thread, entries = threading.get_ident(), _active[::-1]
    for owner, checks in entries:
        if owner == thread:
            return checks._run(op, args, kwargs)
    if entries and private_autograd.in_backward():  # autograd gives each GPU a thread of its own
        return entries[0][1]._run(op, args, kwargs)
    return op(*args, **kwargs)


def paused(is_paused: bool) -> AbstractContextManager[Any]:
    """Return a context that suspends this thread's checks, or with False resumes them."""
    return _interceptor.paused(is_paused)


@lru_cache(maxsize=4096)
def is_never_fatal(function: Any) -> bool:
    """Return whether a torch function is an operator that ``fatal_only`` intercepts only to launch it unchecked."""
    is_torchs = isinstance(function, BuiltinFunctionType | MethodDescriptorType) or (
        getattr(function, "__module__", None) == "torch.nn.functional"
    )
    return is_torchs and function.__name__ in table.NEVER_FATAL


def any_open() -> bool:
    """Return whether any thread has the operation checks on."""
    return bool(_active)
