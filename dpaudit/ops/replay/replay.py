"""Runs a model where it lives, and hands each operation with its outcome to an observer."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from dpaudit.core import frames, guard
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import operator_tables
from dpaudit.core.torch_private import operators as private_operators
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.trees import tensors_in
from dpaudit.ops.checks import table
from dpaudit.ops.checks.checker import OpChecks
from dpaudit.ops.evidence import OpSite
from dpaudit.ops.replay.op_call import CPU, Observer, OpCall, Outcome, Side, preserved, results_of
from dpaudit.report.records import NotChecked
from dpaudit.sandbox.writes import WriteLog, address

# An operation that is compared whole runs without its randomness, and with dense gradients.
_WHOLE_SETTINGS = {"dropout": 0.0, "dropout_p": 0.0, "train": True, "sparse": False}


class Replay(OpChecks):
    """Operation checks that also pass every operation to an observer, and log writes to tensors older than the run."""

    def __init__(self, model: object, observe: Observer, writes: WriteLog) -> None:
        super().__init__(model)
        self._writes = writes
        self._new_storages: set[StorageWeakRef] = set()  # by this run, so writes to them stay
        self.skipped: dict[NotChecked, None] = {}
        self._uses_gpu = False
        self._observe = observe
        self.launched: str | None = None  # the checked operation that is running
        self._forward_sites: dict[int, OpSite | None] = {}  # by autograd node; None: compared with its forward

    @contextmanager
    def running(self) -> Iterator[None]:
        """Intercept this thread's operations within the block."""
        with ExitStack() as stack:
            stack.enter_context(self)
            stack.enter_context(_EveryOperation(self))
            yield

    def launch(self, op: private_operators.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Backward may repeat forward's operations, for checkpointing.
        whole = private_operators.op_name(op) in table.COMPARED_WHOLE and not private_autograd.in_backward()
        if whole:
            self._compare_whole(op, private_operators.named_arguments(op, args, kwargs))
        first_node, self.launched = private_autograd.next_node_number(), private_operators.op_name(op)
        try:
            return op(*args, **kwargs)
        finally:
            self.launched = None
            if whole:
                self._forward_sites |= dict.fromkeys(range(first_node, private_autograd.next_node_number()))

    def _compare_whole(self, op: private_operators.Op, arguments: dict[str, Any]) -> None:
        """Show the observer a composite operation such as an LSTM as one call, with its gradients."""
        arguments |= {name: value for name, value in _WHOLE_SETTINGS.items() if name in arguments}
        with_gradients = torch.is_grad_enabled()
        own_graph = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        op_site = self.op_site(op)
        with private_modes.no_dispatch_modes(), torch.inference_mode(False), own_graph, self._guarded(op_site):
            if op_call := self._op_call(op, arguments, op_site):
                op_call = replace(op_call, with_gradients=with_gradients)
                self._observe(op_call, op_call.run(Side(op_call.gpu) if op_call.gpu else CPU))

    def dispatch(self, op: private_operators.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one primitive operation, show it to the observer, and return its result."""
        arguments = private_operators.named_arguments(op, args, kwargs)
        read = tensors_in(arguments.values())
        for target in private_operators.written_tensors(op, args, kwargs):
            if _storages([target]) - self._new_storages:  # also one that only a library's global knows
                if not self._writes.guards(target):
                    self._writes.guard(f"at {address(target)}", target)
                self._writes.before_write(target)
        op_call = None
        if (op_site := self._site_to_compare(op)) is not None:
            with self._guarded(op_site):
                if op_call := self._op_call(op, arguments, op_site):
                    op_call = replace(op_call, arguments=preserved(op, arguments))
        try:
            returned = op(*args, **kwargs)
        except Exception as error:
            if op_call:
                self._tell_observer(op_call, error)
            raise
        self._new_storages |= _storages(tensors_in([returned])) - _storages(read)
        if op_call and not private_autograd.in_backward() and op_call.name not in table.INTERCEPTED:
            self.check_size(op, (*args, returned))
        if op_call and self._are_plain(tensors_in([returned]), op_call.op_site):
            self._tell_observer(op_call, results_of(op, arguments, returned))
        return returned

    def _tell_observer(self, op_call: OpCall, outcome: Outcome) -> None:
        with self._guarded(op_call.op_site), private_dispatcher.unobserved():
            self._observe(op_call, outcome)

    def _site_to_compare(self, op: private_operators.Op) -> OpSite | None:
        """Return where the operation is called, or None if it is not compared. Backward gets its forward's line."""
        if self.launched in table.COMPARED_WHOLE or op.namespace in operator_tables.UNREPEATABLE_NAMESPACES:
            return None
        op_site = self.op_site(op)
        if not op_site.backward:
            self._forward_sites.setdefault(private_autograd.next_node_number() - 1, op_site)
        elif (node := private_autograd.running_node_number()) in self._forward_sites:
            if (forward := self._forward_sites[node]) is None:
                return None
            if not _in_users_backward():
                op_site = replace(op_site, location=forward.location, module=forward.module)
        return (
            op_site
            if private_operators.computes_tensors(op)
            and private_operators.op_name(op) not in operator_tables.NOT_ARITHMETIC
            else None
        )

    def _op_call(self, op: private_operators.Op, arguments: dict[str, Any], op_site: OpSite) -> OpCall | None:
        tensors = tensors_in(arguments.values())
        devices = {tensor.device for tensor in tensors} | set(filter(None, [arguments.get("device")]))
        gpu = next((device for device in devices if device.type == "cuda"), None)
        self._uses_gpu |= gpu is not None
        if (self._uses_gpu and gpu is None) or (
            len(devices) > 1 and private_operators.op_name(op) in operator_tables.TRANSFERS
        ):
            return None  # what a model on the GPU does on the host, it always does there
        return OpCall(op, arguments, op_site, gpu) if self._are_plain(tensors, op_site) else None

    def _are_plain(self, tensors: list[torch.Tensor], op_site: OpSite) -> bool:
        plain = all(private_tensors.is_dense(tensor) and (tensor.is_cpu or tensor.is_cuda) for tensor in tensors)
        if not plain:
            self.skipped[NotChecked(op_site.op, "only plain dense tensors on a CPU or a CUDA GPU are compared")] = None
        return plain

    def _guarded(self, op_site: OpSite) -> AbstractContextManager[None]:
        """Return a guard that makes a failure to compare, say for lack of memory, a skipped check."""
        return guard.guarded(op_site.op, self.skipped.setdefault)


def _storages(tensors: list[torch.Tensor]) -> set[StorageWeakRef]:
    return {
        StorageWeakRef(tensor.untyped_storage())
        for tensor in tensors
        if private_tensors.is_dense(tensor) and not tensor.is_meta
    }


def _in_users_backward() -> bool:
    """Return whether the user's code is running this part of backward, as in a custom Function."""
    frame = frames.user_frame(sys._getframe(), stop=private_autograd.backward_caller())
    return frames.code_owner(frame.f_code.co_filename) < frames.TORCH


class _EveryOperation(private_modes.TorchDispatchMode):
    """The dispatch mode that decomposes composite operators, and hands the primitive ones to the replay."""

    supports_higher_order_operators = True

    def __init__(self, replay: Replay) -> None:
        super().__init__()
        self.replay = replay

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private_operators.is_higher_order(op):
            self.replay.skipped[NotChecked(op.name(), "operations that take functions are not compared")] = None
            return op(*args, **(kwargs or {}))
        with private_modes.no_function_modes(), private_dispatcher.lazy_flags_honoured():
            if private_operators.is_composite(op) and all(map(private_tensors.is_dense, tensors_in(args))):
                with self:
                    return private_dispatcher.run_composite(
                        op, args, kwargs or {}, intercepted=self.replay.launched is None
                    )
            return self.replay.dispatch(op, args, kwargs or {})
