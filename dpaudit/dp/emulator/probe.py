"""Virtual GPUs for an audit: they observe each operation, note device faults and carry on."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dpaudit.core import frames
from dpaudit.core.patches import Patch, Shared, patched
from dpaudit.core.torch_private.modules import no_autocast
from dpaudit.core.trees import tensors_in
from dpaudit.dp.emulator import fixed_draws
from dpaudit.dp.emulator.prepared import PreparedModel
from dpaudit.dp.emulator.runs import HALF, Forward, NormCall, Setup
from dpaudit.dp.emulator.weights import NAME, alias
from dpaudit.dp.evidence import Misplaced, Spot
from dpaudit.virtual import legacy, shortcuts
from dpaudit.virtual.gpus import VirtualGpus
from dpaudit.virtual.machine import active, seen_by_this_thread
from dpaudit.virtual.tags import DeviceTag, set_tag, tag_carrier, tag_on
from dpaudit.virtual.tensor_calls import function_name, getter

_NORM_OPTIONS = ("weight", "bias", "training", "momentum", "eps")
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
# Changes that pass no operator: setters, and calls that hand the memory to code which may then write to it.
_UNSEEN_WRITES = {
    _SET_DATA,
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    Tensor.requires_grad_,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.data_ptr,
}
_TOUCH_GRADIENTS = {getter("grad"), Tensor.register_hook}
# After this many draws at one line, a loop may be waiting for a different number.
_MOST_FIXED_DRAWS = 2000
# Their rounding depends on the kernel, and so on the batch size.
_SUMS = (
    "linear",
    "matmul",
    "mm",
    "conv",
    "einsum",
    "attention",
    "lstm",
    "gru",
    "rnn",
    "sum",
    "mean",
    "norm",
    "softmax",
)


class Probe(VirtualGpus):
    def __init__(self, sandbox: PreparedModel, setup: Setup, count: int, run_replica: Any) -> None:
        super().__init__(count, sandbox.backing)
        self.writes, self.registered = sandbox.writes, sandbox.tensors
        self.setup = setup
        self.run_replica = run_replica  # type: ignore[method-assign]
        self.forward: Forward | None = None  # the forward in progress
        self.outer_frame: FrameType | None = None
        self._visits: Counter[Any] = Counter()
        self._noise = torch.Generator().manual_seed(0)

    def __enter__(self) -> "Probe":
        super().__enter__()
        self._undo.enter_context(_truthful_to_libraries)
        self._undo.enter_context(legacy.constructors_seen)
        return self

    def begin(self, forward: Forward | None) -> None:
        self.forward, self.outer_frame = forward, sys._getframe(1) if forward else None
        self._visits.clear()

    def default_tag(self, tensor: Tensor) -> DeviceTag:
        # Everything that the model holds is tagged, so this came from a custom kernel or from autograd.
        return DeviceTag(self.current, certain=False)

    def replica_copy(self, tensor: Tensor, index: int) -> Tensor:
        copy = alias(tensor)
        set_tag(tag_carrier(copy), DeviceTag(index))
        return copy

    def replica_autocast_dtype(self) -> torch.dtype:
        return torch.get_autocast_dtype(self.backing.type) if self.setup.callers_autocast else torch.float16

    def misplaced(self, operation: str, problem: str, tags: Sequence[DeviceTag]) -> None:
        forward = self.forward
        if forward is None or forward.replica is None or len(forward.misplaced) >= 100:
            return
        found = Misplaced(self.spot(operation), forward.replica, problem)
        if stray := next((tag for tag in tags if tag.index != self.current), None):
            origin = stray.origin if isinstance(stray.origin, str) else frames.location(stray.origin)
            found = replace(found, stray=str(stray), origin=origin, is_original=origin in self.registered)
        forward.misplaced.append(found)

    def where(self) -> tuple[frames.Site, str | None]:
        """The line being run, and the innermost module."""
        return frames.current_site(self.outer_frame), module_name(frames.outwards(stop=self.outer_frame))

    def spot(self, operation: str = "") -> Spot:
        site, module = self.where()
        return Spot(frames.location(site), module, operation)

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in _UNSEEN_WRITES:
            self.writes.before_write(args[0], args[1] if func == _SET_DATA else None)
        written = self.writes.latest = [args[0]] if func == _SET_DATA else []
        forward = self.forward
        if forward is None:
            return super().dispatch(func, args, kwargs)
        if func in _TOUCH_GRADIENTS:
            forward.backward_suspects.append(self.spot(function_name(func)))
        try:
            if self.setup.widened and func not in _UNSEEN_WRITES:
                result = self._compute_widened(forward, func, args, kwargs)
            else:
                result = self._compute(forward, func, args, kwargs)
        except Exception:
            if forward.trace:
                forward.trace.add(function_name(func), self.where(), tensors_in((*args, *kwargs.values())), None, [])
            raise
        forward.operations.add(func)
        if written and (forward.trace or self.setup.jitter):  # kernels also write to their own results
            written = [
                t
                for t in tensors_in((*args, *kwargs.values()))
                if any(tag_carrier(t) is tag_carrier(w) for w in written)
            ]
        if isinstance(result, Tensor):
            forward.dtypes.add(result.dtype)
        if self.setup.jitter and not written and any(part in function_name(func) for part in _SUMS):
            self._shake(result)
        if forward.trace and (results := tensors_in((result,)) or written):
            forward.trace.add(
                function_name(func), self.where(), tensors_in((*args, *kwargs.values())), results, written
            )
        return result

    def _compute(self, forward: Forward, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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
        elif (fixed_draw := fixed_draws.FIXED_DRAWS.get(func)) and self.setup.fixed_draws:
            self._visits[func] += 1
            if self._visits[func] < _MOST_FIXED_DRAWS or "rand" not in function_name(func):
                return fixed_draw(lambda *args, **kwargs: dispatch(func, args, kwargs), args, kwargs)
        return dispatch(func, args, kwargs)

    def _on_real_device(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _compute_widened(self, forward: Forward, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        dispatch = super().dispatch

        twins: list[tuple[Tensor, Tensor]] = []

        def wide(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(wide, value))
            if isinstance(value, Tensor) and value.dtype in HALF:
                twins.append((value, dispatch(Tensor.float, (value,), {})))
                return twins[-1][1]
            return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value

        func = Tensor.float if func in (Tensor.half, Tensor.bfloat16) else func
        with no_autocast():
            wide_args, wide_kwargs = wide(args), {name: wide(value) for name, value in kwargs.items()}
            self.writes.latest.clear()
            result = self._compute(forward, func, wide_args, wide_kwargs)
        # A write must reach the operand itself.
        changed = {id(tag_carrier(tensor)) for tensor in self.writes.latest}
        if any(id(tag_carrier(twin)) in changed for _, twin in twins):
            return self._compute(forward, func, args, kwargs)
        return result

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

    def _shake(self, result: Any) -> None:
        for tensor in tensors_in((result,)):
            if tensor.is_floating_point() and tensor.layout == torch.strided and tag_on(tag_carrier(tensor)):
                noise = torch.randn(4099, generator=self._noise, device="cpu").to(tensor.device)
                noise = noise.repeat(tensor.numel() // len(noise) + 1)[: tensor.numel()].view(tensor.shape)
                tensor.data.addcmul_(tensor.data, noise.to(tensor.dtype), value=self.setup.jitter)


def module_name(stack: Iterable[FrameType]) -> str | None:
    """The name of the innermost audited module that has a method among these frames. None for the model itself."""
    modules = (vars(module) for module, _ in frames.methods(stack, torch.nn.Module))
    return next((attributes[NAME] for attributes in modules if NAME in attributes), None) or None


def _truthful(virtual: Any) -> Any:
    """Libraries cache whether there is a GPU, and must not go on believing it after the audit."""

    def ask() -> Any:
        probe = active()
        if isinstance(probe, Probe) and probe.forward is not None:
            asker = frames.code_owner(frames.caller().f_code.co_filename)
            if asker == frames.LIBRARY or not probe.setup.devices:
                with seen_by_this_thread(None):
                    return virtual()
        return virtual()

    return ask


_truthful_to_libraries = Shared(
    lambda: patched(Patch(torch.cuda, name, _truthful) for name in ("is_available", "device_count"))
)
