"""Saves a tensor just before it is written to, so that runs can share the model's memory and leave it as it was."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dpaudit.core import numerics
from dpaudit.core.frames import Spot
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import operators as private_operators
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.torch_private.tensors import behind_functorch


@dataclass(frozen=True)
class Write:
    """The value that a run left in a tensor, and where it first wrote to it."""

    value: Tensor
    spot: Spot


@dataclass
class _Saved:
    view: Tensor  # the tensor as it was, sharing its memory
    memory: torch.UntypedStorage
    requires_grad: bool
    reset_version: Callable[[], None]
    spot: Spot
    assigned: Tensor | None = None  # to a replica's copy, through .data


def address(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, or 0 for a sparse tensor or a wrapper subclass, which have none."""
    try:
        return behind_functorch(tensor).untyped_storage().data_ptr()
    except RuntimeError:
        return 0


class WriteLog:
    """A copy-on-write undo log for named tensors, which it knows by their storage."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.spot: Callable[[], Spot] = Spot  # says where the running code is
        self.latest: list[Tensor] = []  # all that were written since the reader last cleared it, guarded or not
        self._tensors: dict[str, Tensor] = {}
        self._names: dict[int, list[str]] = {}
        self._saved: dict[str, _Saved] = {}
        self._modules = 0
        for name, tensor in tensors.items():
            self.guard(name, tensor)

    def guard(self, name: str, tensor: Tensor) -> None:
        """Save this tensor before any write to its storage."""
        if storage_address := address(tensor):
            self._tensors[name] = tensor
            self._names.setdefault(storage_address, []).append(name)

    def guards(self, tensor: Tensor) -> bool:
        """Return whether the tensor shares its storage with a guarded one."""
        return address(tensor) in self._names

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Intercept this thread's writes at the dispatcher, which scripted code and extensions' operators pass too."""
        if self._modules != len(sys.modules):  # listing the operators is slow, and a library brings new ones
            self._modules = len(sys.modules)
            _writers.register(private_operators.writing_operators(), _before_operator)
        before, _this_thread.log = _this_thread.log, self
        try:
            with _writers.on():
                yield
        finally:
            _this_thread.log = before

    def needed(self, is_needed: bool) -> AbstractContextManager[Any]:
        """Return a context that pauses the interception unless ``is_needed``.

        That is for speed: kernels write to their own results all the time, and each such write comes through Python.
        """
        return _writers.paused(not is_needed)

    def before_write(self, target: Tensor, new_data: Tensor | None = None) -> None:
        """Save the guarded tensors that share the target's storage. ``new_data`` is being assigned to its ``.data``."""
        memory = None
        for name in self._names.get(address(target), ()):
            tensor = self._tensors[name]
            if name not in self._saved:
                with private_dispatcher.unobserved():
                    if memory is None or memory.nbytes() != tensor.untyped_storage().nbytes():
                        memory = tensor.untyped_storage().clone()
                    version = private_tensors.version_keeper(tensor)
                    self._saved[name] = _Saved(tensor.data, memory, tensor.requires_grad, version, self.spot())
            # The first replica shares a buffer's tensor with the model, but of a parameter only the memory.
            if new_data is not None and not isinstance(tensor, torch.nn.Parameter):
                self._saved[name].assigned = new_data

    def pending(self) -> dict[str, Spot]:
        """Return where each tensor was first written to since its last rollback, even if its value stayed."""
        return {name: saved.spot for name, saved in self._saved.items()}

    def roll_back(self, only: Callable[[str], bool] = lambda name: True) -> dict[str, Write]:
        """Undo the writes, and return the values of the tensors that they changed.

        An entry is dropped only once it is undone, so a second call finishes one that was interrupted.
        """
        chosen = {address(saved.view) for name, saved in self._saved.items() if only(name)}
        entries = {name: saved for name, saved in self._saved.items() if address(saved.view) in chosen}
        with private_dispatcher.unobserved():
            values = {
                name: (self._tensors[name] if saved.assigned is None else saved.assigned).clone()
                for name, saved in entries.items()
            }
            for name, saved in reversed(entries.items()):
                self._restore(name, saved)
                del self._saved[name]
            # Several names for one tensor are one write.
            changed: dict[object, tuple[str, Write]] = {}
            for name, value in values.items():
                if value.shape != (old := self._tensors[name]).shape or numerics.gap(value, old, 0).outliers:
                    changed.setdefault((old.data_ptr(), old.shape), (name, Write(value, entries[name].spot)))
        return dict(changed.values())

    def _restore(self, name: str, saved: _Saved) -> None:
        tensor, memory = self._tensors[name], saved.view.untyped_storage()
        if memory.nbytes() != saved.memory.nbytes():
            memory.resize_(saved.memory.nbytes())
        memory.copy_(saved.memory)
        tensor.data = saved.view
        if tensor.is_leaf and tensor.requires_grad != saved.requires_grad:
            tensor.requires_grad_(saved.requires_grad)
        saved.reset_version()  # or a backward that is still to come would refuse the tensor
        if storage_address := address(tensor):  # resizing moves the memory
            self._names.setdefault(storage_address, [name])


class _ThreadState(threading.local):
    log: WriteLog | None = None


_this_thread = _ThreadState()
_writers = private_dispatcher.Interceptor(private_dispatcher.WRITES_KEY)


def _before_operator(op: private_operators.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if log := _this_thread.log:
        for target in private_operators.written_tensors(op, args, kwargs):
            log.latest.append(target)
            log.before_write(target)
    return op(*args, **kwargs)
