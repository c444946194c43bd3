"""The virtual GPUs of an audit, which observe each operation, and note device faults in place of raising them."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dpaudit.core import frames
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import operators as private_operators
from dpaudit.core.torch_private.tensors import set_data
from dpaudit.core.trees import tensors_in
from dpaudit.dp.emulator import precision_changes
from dpaudit.dp.emulator.cuda_queries import cuda_queries_patched
from dpaudit.dp.emulator.prepared import PreparedModel
from dpaudit.dp.emulator.runs import Forward, NormCall, Setup
from dpaudit.dp.emulator.weights import NAME, alias
from dpaudit.dp.evidence import Misplaced, Spot
from dpaudit.ops.checks import checker
from dpaudit.sandbox import fixed_draws
from dpaudit.sandbox.writes import address
from dpaudit.virtual import legacy, shortcuts
from dpaudit.virtual.gpus import VirtualGpus
from dpaudit.virtual.tags import DeviceTag, set_tag
from dpaudit.virtual.tensor_calls import function_name, getter

_NORM_OPTIONS = ("weight", "bias", "training", "momentum", "eps")
# Changes that pass no operator: setters, and calls that hand the memory to code which may then write to it.
_UNSEEN_WRITES = {
    set_data,
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    Tensor.requires_grad_,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.data_ptr,
}
_TOUCH_GRADIENTS = {getter("grad"), Tensor.register_hook}
# After this many draws at one line, a loop may be waiting for a different number.
_MAX_FIXED_DRAWS = 256
_TO_PYTHON = {
    Tensor.item,
    Tensor.tolist,
    Tensor.__bool__,
    Tensor.__int__,
    Tensor.__float__,
    Tensor.numpy,
    Tensor.__array__,
}


class Probe(VirtualGpus):
    """Virtual GPUs that apply a ``Setup`` to every torch function, and record what they see in the current forward."""

    def __init__(self, sandbox: PreparedModel, setup: Setup, count: int, run_replica: Any) -> None:
        super().__init__(count, sandbox.backing)
        self.writes, self.registered = sandbox.writes, sandbox.tensors
        self.setup, self._weights = setup, sandbox.addresses
        self.kind = "cuda" if setup.devices else self.backing.type  # the device type that the model sees
        self._are_together = sandbox.replicas_wait
        self.run_replica = run_replica  # type: ignore[method-assign]
        self.forward: Forward | None = None  # the forward in progress
        self.outer_frame: FrameType | None = None
        self._corrected_names = {name for name, _, _ in setup.corrections}
        self._noise = torch.Generator().manual_seed(0)

    def start_thread(self) -> None:
        super().start_thread()
        self._visits: Counter[Any] = Counter()

    def __enter__(self) -> "Probe":
        super().__enter__()
        self._undo.enter_context(cuda_queries_patched(self, self._stack, truthful=not self.setup.devices))
        self._undo.enter_context(legacy.constructors_seen)
        return self

    def begin(self, forward: Forward | None) -> None:
        """Attribute the operations from now on to this forward, or to none."""
        self.forward, self.outer_frame = forward, sys._getframe(1) if forward else None
        self._visits.clear()

    def default_tag(self, tensor: Tensor) -> DeviceTag:
        """Return the device of a tensor that has no tag: the current one, marked as uncertain."""
        # Everything that the model holds is tagged, so this came from a custom kernel or from autograd.
        return DeviceTag(self.current, certain=False)

    def replica_copy(self, tensor: Tensor, index: int) -> Tensor:
        """Return a weight's copy for the replica on this virtual GPU."""
        # Replicas that run one after another can share the memory, as each one's writes are undone.
        with self.writes.needed(False):
            copy = tensor.detach().clone() if index and self._are_together else alias(tensor)
        set_tag(tag_carrier(copy), DeviceTag(index))
        return copy

    def replica_autocast_dtype(self) -> torch.dtype:
        """Return the replicas' autocast dtype: float16, as in torch, unless the setup passes on the caller's."""
        return torch.get_autocast_dtype(self.kind) if self.setup.callers_autocast else torch.float16

    def misplaced(self, operation: str, problem: str, tags: Sequence[DeviceTag]) -> None:
        """Record an operation that CUDA would refuse because of its operands' devices."""
        forward = self.forward
        if forward is None or forward.replica is None or len(forward.misplaced) >= 100:
            return
        fault = Misplaced(self.spot(operation), forward.replica, problem)
        if stray := next((tag for tag in tags if tag.index != self.current), None):
            origin = stray.origin if isinstance(stray.origin, str) else frames.location(stray.origin)
            fault = replace(fault, stray=str(stray), origin=origin, is_original=origin in self.registered)
        forward.misplaced.append(fault)

    def needs_host(self, operation: str, error: Exception, tag: DeviceTag) -> None:
        """Record an operation that was given a GPU tensor and needs one on the CPU."""
        self.misplaced(operation, str(error), [tag])

    def _stack(self) -> Iterator[FrameType]:
        """Return the frames of the forward in progress."""
        return frames.outwards(stop=self.outer_frame) if self.forward else iter(())

    def add_jitter(self, tensors: Iterable[Tensor]) -> None:
        """Add noise of rounding's size to these tensors, in place."""
        for tensor in tensors:
            precision_changes.add_jitter(tensor, self.setup.jitter, self._noise)

    def where(self) -> tuple[frames.Site, str | None]:
        """Return the line being run, and the name of the innermost module."""
        return frames.current_site(self.outer_frame), module_name(frames.outwards(stop=self.outer_frame))

    def spot(self, operation: str = "") -> Spot:
        """Return the line and the module being run, as a record for the evidence."""
        site, module = self.where()
        return Spot(frames.location(site), module, operation)

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run one torch function under the setup, add it to the trace, and return its result."""
        if func in _UNSEEN_WRITES:
            self.writes.before_write(args[0], args[1] if func == set_data else None)
        written = self.writes.latest = [args[0]] if func == set_data else []
        forward = self.forward
        if forward is None:
            return super().dispatch(func, args, kwargs)
        if func in _TOUCH_GRADIENTS:
            forward.backward_suspects.append(self.spot(function_name(func)))
        operands = tensors_in((*args, *kwargs.values())) if forward.trace or self.setup.jitter else []
        try:
            compute = self._corrected if self.setup.corrections else self._at_precision
            if func is torch.autograd.backward:  # the audit's own call has paused what its graph does not need
                result = compute(forward, func, args, kwargs)
            else:
                with (
                    self.writes.needed("out" in kwargs or not private_operators.writes_only_to_out(func)),
                    checker.paused(self.setup.checks is None and checker.is_never_fatal(func)),
                ):
                    result = compute(forward, func, args, kwargs)
        except Exception:
            if forward.trace:
                forward.trace.add(function_name(func), self.where(), operands, None, [])
            raise
        self._note_result(forward, func, args, result)
        if self.setup.jitter and (given := set(map(address, operands))) & self._weights:
            self.add_jitter(tensor for tensor in tensors_in((result,)) if address(tensor) not in given)
        if forward.trace:
            changed = set(map(address, written))  # kernels also write to their own results
            written = [operand for operand in operands if address(operand) in changed]
            if results := tensors_in((result,)) or written:
                forward.trace.add(function_name(func), self.where(), operands, results, written)
        return result

    def _note_result(self, forward: Forward, func: Any, args: Sequence[Any], result: Any) -> None:
        """Record the operation, its dtype, and whether it turns computed values into indices or Python numbers."""
        forward.operations.append(func)
        if isinstance(result, Tensor):
            forward.dtypes.add(result.dtype)
            if result.is_floating_point():
                return
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            forward.reads_values |= func in _TO_PYTHON or not all(
                tensor.is_floating_point() for tensor in tensors_in((result,))
            )

    def _corrected(self, forward: Forward, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Compute an operation, or return this replica's rows of the one-device result if it has a correction."""
        key = (name, *self.where()) if (name := function_name(func)) in self._corrected_names else None
        if key is None or (correction := self.setup.corrections.get(key)) is None:
            return self._at_precision(forward, func, args, kwargs)
        visit = self._visits[key]
        self._visits[key] += 1
        if self.setup.rows and (share := correction.share(visit, self.setup.rows[forward.number])) is not None:
            set_tag(tag_carrier(share), DeviceTag(self.current))
            return share
        result = self._at_precision(forward, func, args, kwargs)
        if not self.setup.rows and isinstance(result, Tensor) and visit == len(correction.values):
            correction.values.append(result.detach().clone())
        return result

    def _at_precision(self, forward: Forward, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Compute an operation, in float32 if the setup widens half precision."""
        if not self.setup.widened or func in _UNSEEN_WRITES:
            return self._compute(forward, func, args, kwargs)
        return precision_changes.widened(
            partial(self._compute, forward), super().dispatch, self.writes, func, args, kwargs
        )

    def _compute(self, forward: Forward, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Compute an operation, with batch norm statistics and random draws fixed as the setup says."""
        dispatch = super().dispatch if self.setup.devices else self._on_real_device
        if func is torch.batch_norm and len(args) == 9:
            func, args, kwargs = (
                F.batch_norm,
                (args[0], *args[3:5]),
                dict(zip(_NORM_OPTIONS, (*args[1:3], *args[5:8]), strict=True)),
            )
        if func is F.batch_norm and kwargs.get("training"):
            args, kwargs = self._normalisation(forward, args, kwargs)
        elif func is F.embedding:
            kwargs = shortcuts.sparse_for_replica(args, kwargs)
        elif func in fixed_draws.NOISY_LAYERS and self.setup.fixed_draws:
            return fixed_draws.NOISY_LAYERS[func](partial(_launch, dispatch, func), args, kwargs, self.setup.draw)
        elif func in fixed_draws.SAMPLERS and self.setup.fixed_draws:
            self._visits[site := (func, self.where())] += 1
            if self._visits[site] < _MAX_FIXED_DRAWS:
                result = fixed_draws.SAMPLERS[func](partial(_launch, dispatch, func), args, kwargs, self.setup.draw)
                forward.fixed_samplers.add(func)
                forward.drew_one_number |= result.numel() == 1 and func is not torch.randperm  # that can only be 0
                return result
            forward.rejects_draws = True
        return dispatch(func, args, kwargs)

    def _on_real_device(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _normalisation(
        self, forward: Forward, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], Any]:
        """Note a batch norm that takes statistics, and hand it the whole batch's if they are held fixed."""
        data, spot = args[0], self.spot("batch_norm")
        if data.dim() < 2:
            return args, kwargs
        key = (spot, self._visits[spot])
        if self.in_backward:  # a checkpoint runs it again
            key = (spot, key[1] % max(sum(seen == spot for seen, _ in forward.norms), 1))
        self._visits[spot] += 1
        forward.norms[key] = NormCall(data.shape[1], data.numel() // max(data.shape[1], 1))
        fixed = self.setup.norm_statistics
        if fixed is None or key not in fixed:
            return args, kwargs
        if fixed[key] is None and forward.replica is None:
            like = next((tensor for tensor in (kwargs.get("weight"), args[1]) if tensor is not None), data)
            others = [axis for axis in range(data.dim()) if axis != 1]
            variance, mean = torch.var_mean(data.detach().to(like.dtype), others, correction=0)
            fixed[key] = mean, variance
        statistics = fixed[key]
        if statistics is None or len(statistics[0]) != data.shape[1]:
            return args, kwargs
        return (data, *statistics, *args[3:]), {**kwargs, "training": False}


def _launch(dispatch: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return dispatch(func, args, kwargs)


def module_name(stack: Iterable[FrameType]) -> str | None:
    """Return the name of the innermost audited module with a method among these frames. None for the model itself."""
    modules = (vars(module) for module, _ in frames.methods(stack, torch.nn.Module))
    return next((attributes[NAME] for attributes in modules if NAME in attributes), None) or None
