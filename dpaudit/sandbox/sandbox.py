"""Prepares a model for repeated runs, and afterwards puts everything back, however the runs end."""

import copy
import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from dpaudit.core import taps
from dpaudit.core.patches import Shared
from dpaudit.core.torch_private import dynamo as private_dynamo
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.report import wording
from dpaudit.report.records import NotChecked
from dpaudit.sandbox.holders import cache_restorer
from dpaudit.sandbox.objects import Snapshot
from dpaudit.sandbox.rng import RandomState
from dpaudit.sandbox.writes import WriteLog, address

Result = TypeVar("Result")
_Self = TypeVar("_Self", bound="Sandbox")
_eager = Shared(private_dynamo.eager_functions)


class Sandbox:
    """Saves a model's Python state, gradients and RNG state.

    Whoever runs the model tells ``writes`` what is written.
    """

    def __init__(self, module: nn.Module, others: Iterable[tuple[str, Any]]) -> None:
        """``others`` are the named values that a run is given beside the module."""
        self.module, self._others = module, others
        self.scripted = any(isinstance(inner, torch.jit.ScriptModule) for inner in module.modules())
        self.lazy = False
        self._undo: list[Callable[[], object]] = []  # each does no harm if repeated

    def run(self: _Self, work: Callable[[_Self], Result]) -> Result:
        """Return ``work(self)``, and restore the model however that ends.

        It is no ``with`` block, which an interrupt can leave unclosed by arriving as it begins or ends.
        """
        stack = ExitStack()
        # Leaving this block again restores the state that it met, should an interrupt skip the end of one like it.
        function_mode_state = private_modes.no_function_modes()
        try:
            with function_mode_state:
                pass
            with stack:
                self.open(stack)
                return work(self)
        except BaseException:
            stack.close()
            self._put_back()
            function_mode_state.__exit__(None, None, None)
            raise

    def open(self, stack: ExitStack) -> None:
        """Save the state, and put its restoration on ``stack``. Subclasses add their own preparation."""
        stack.enter_context(taps.paused())
        stack.enter_context(_eager)
        stack.callback(self._put_back)
        with collector_paused(), private_modes.no_function_modes():
            self._save()

    def _save(self) -> None:
        if isinstance(self.module, torch.jit.ScriptModule):
            self.module = copy.deepcopy(self.module)
        self.snapshot = Snapshot(self.module, self._others)
        tensors = {
            **self.snapshot.reach.tensors,
            **dict(self.module.named_parameters()),
            **dict(self.module.named_buffers()),
        }
        self.random = RandomState(self.snapshot.reach.generators, (tensor.device for tensor in tensors.values()))
        self._undo += [self.random.restore, self.snapshot.restore_original]
        self._undo += map(cache_restorer, self.snapshot.reach.cached_functions)
        self.users_tensors = {name: tensor for name, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}
        leaves = {
            name: tensor for name, tensor in self.users_tensors.items() if tensor.requires_grad and tensor.is_leaf
        }
        self._gradients = [(tensor, tensor.grad) for tensor in leaves.values()]
        self.users_tensors |= {f"{name}.grad": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
        self.writes = WriteLog({})
        self._undo += [self.restore_gradients, lambda: self.writes.roll_back()]
        if self.scripted or any(map(nn.parameter.is_lazy, tensors.values())):
            copies: dict[int, Any] = {}
            for module in (self.module, *self.snapshot.reach.other_modules):
                self._replace_what_cannot_be_restored(module, copies)
        # The write log knows a tensor by its memory, which a sparse or an empty one lacks.
        self._unguarded = {
            name: (tensor, private_tensors.version(tensor))
            for name, tensor in self.users_tensors.items()
            if not address(tensor)
        }

    def _replace_what_cannot_be_restored(self, module: nn.Module, copies: dict[int, Any]) -> None:
        """Swap in copies of scripted modules, whose state is in C++, and of lazy tensors, which are lazy only once."""
        if isinstance(module, torch.jit.ScriptModule):
            return
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):  # it changes its class at the first call
            lazy_class = type(module)
            self._undo.append(lambda: setattr(module, "__class__", lazy_class))
        for registry in private_modules.registries(module):
            for key, value in list(registry.items()):
                if nn.parameter.is_lazy(value):
                    self.lazy = True
                    lazy_type: Any = type(value)
                    copy_of_lazy = lazy_type(value.requires_grad, value.device, value.dtype)
                    registry[key] = copies.setdefault(id(value), copy_of_lazy)
                elif isinstance(value, torch.jit.ScriptModule):
                    registry[key] = copy.deepcopy(value, copies)
                elif isinstance(value, nn.Module):
                    self._replace_what_cannot_be_restored(value, copies)

    def restore_gradients(self) -> None:
        """Give each leaf the ``.grad`` object that it had before."""
        for tensor, gradient in self._gradients:
            if tensor.grad is not gradient:
                tensor.grad = gradient

    def _put_back(self) -> None:
        with private_modes.no_function_modes():
            for undo in reversed(self._undo):
                undo()

    @property
    def unrestored(self) -> list[str]:
        """The names of what a run changed for good."""
        written = [
            name for name, (tensor, version) in self._unguarded.items() if private_tensors.version(tensor) != version
        ]
        return self.snapshot.unrestored + written

    def not_restored(self) -> Iterator[NotChecked]:
        """Yield the report's entries for state that could not be restored."""
        if names := self.unrestored:
            reason = (
                "forward changed it during the audit, and it cannot be put back: audit a model that you then discard"
            )
            yield NotChecked(f"the state of {wording.listing(names)}", reason)
        if not self.snapshot.reach.is_complete:
            reason = "it refers to too many objects to search, so what forward writes to the furthest is not undone"
            yield NotChecked("part of the model's state", reason)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector.

    Replicas and snapshots are thousands of short-lived objects, which set off collections of the whole heap.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
