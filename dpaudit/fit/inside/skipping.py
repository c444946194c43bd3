"""The dispatch mode that computes small operations, skips large ones, and shows every result to the ledger.

An operation is computed if all its tensors are small, or if it prepares real data on the host. Otherwise its results
are blanks, and what it would write to stays as it is.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.data import get_worker_info

from dpaudit.core import frames
from dpaudit.core.torch_private import memory as private_memory
from dpaudit.core.torch_private import operators as private_operators
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.torch_private.operators import Op, op_name
from dpaudit.core.trees import tensors_in
from dpaudit.fit.evidence import Role
from dpaudit.fit.inside import blanks, checkpoints, layouts, made_up
from dpaudit.fit.inside.blanks import Layout, blank
from dpaudit.fit.inside.ledger import entry_of, gpu_of
from dpaudit.fit.inside.process import Process

__tracebackhide__ = True

_LARGEST_HOST_DATA, _ALL_HOST_DATA = 2**28, 2**30  # bytes that one factory such as `randn` really fills, and all do
_LARGEST_FALLBACK = 2**30  # bytes of operands with which an operator that has no meta kernel is run on the CPU
_IGNORED_NAMESPACES = ("profiler", "prim")


class _Call(NamedTuple):
    """An operator's call, with what its operands say about its results."""

    op: Op
    args: Any
    kwargs: dict[str, Any]
    operands: list[Tensor]
    is_made_up: bool
    on_host: bool


class Placement(Protocol):
    """What the function mode knows about the devices of the operators under it."""

    def gpu_for(self, operand_gpu: int | None, has_operands: bool) -> int | None: ...

    def refuse(self, what: str) -> Exception: ...


class _Facts(NamedTuple):
    name: str
    is_composite: bool
    is_passed_on: bool  # a view, or a question about a layout
    writes: bool
    is_elementwise: bool
    ignores_values: bool  # it reads only its operand's layout, as `zeros_like` does
    has_dynamic_shape: bool


@cache
def _facts(op: Op) -> _Facts:
    name, schema = op_name(op), private_memory.schema_of(op)
    has_tensors = any("Tensor" in str(part.type) for part in (*schema.arguments, *schema.returns))
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return _Facts(
        name,
        private_operators.is_composite(op),
        op.namespace in _IGNORED_NAMESPACES
        or (op.namespace != "c10d" and not has_tensors)
        or (is_view and name not in ("lift_fresh", "set_", "resize_", "resize_as_"))
        or name in ("is_same_size", "is_set_to", "record_stream", "is_pinned"),
        schema.is_mutable,
        torch.Tag.pointwise in op.tags or "foreach" in name,
        name.endswith("_like") or name.startswith("new_"),
        torch.Tag.dynamic_output_shape in op.tags or name == private_memory.PACK_SEQUENCE,
    )


def _is_made_up(tensor: Tensor) -> bool:
    return (entry := entry_of(tensor.untyped_storage())) is not None and entry.is_made_up


def _is_small(tensor: Tensor) -> bool:
    return blanks.is_small(tensor.numel(), tensor.dtype)


def _callers() -> Iterator[Any]:
    return (frame for frame in frames.outwards() if frames.code_owner(frame.f_code.co_filename) != frames.PLUMBING)


def is_for_communication() -> bool:
    """Return whether DDP, FSDP or a collective asked for the running operator."""
    return private_memory.is_communication_code(_callers())


def _is_building_module() -> bool:
    constructors = (frame for frame in frames.outwards() if frame.f_code.co_name == "__init__")
    return any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in constructors)


def _one_call_for_each_position(op: Op, args: Any) -> list[list[Any]]:
    """Return the arguments of the calls that a foreach operator stands for, or none for any other operator.

    DTensor plans a long list in quadratic time, but remembers its plan for a tensor whose layout it has met.
    """
    is_foreach = not private_operators.is_higher_order(op) and op_name(op).startswith("_foreach")
    if not is_foreach or len(args[0]) < 2 or any(isinstance(value, Tensor) and value.dim() for value in args):
        return []
    return [[[value[index]] if isinstance(value, list) else value for value in args] for index in range(len(args[0]))]


class Skipping(private_memory.UncompiledDispatchMode):
    """The dispatch mode of one thread."""

    supports_higher_order_operators = True

    def __init__(self, process: Process, placement: Placement) -> None:
        super().__init__()
        self._process, self._ledger, self._placement = process, process.ledger, placement

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private_memory.in_fake_mode():
            return op(*args, **kwargs)
        if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            if calls := _one_call_for_each_position(op, args):
                with self:
                    results = [op(*call, **kwargs) for call in calls]
                return None if results[0] is None else [result[0] for result in results]
            return NotImplemented  # a wrapper, such as DTensor, comes back with the tensors inside it
        if private_operators.is_higher_order(op):
            raise self._placement.refuse(f"the memory of {op.name()}")
        if op.namespace == private_memory.WRITTEN_IN_PYTHON:
            with self:
                return private_memory.run_cpu_kernel(op, *args, **kwargs)
        facts = _facts(op)
        with no_function_modes():
            if facts.is_composite:  # under inference mode
                with self:
                    kernel = self._process.composites.get(op)
                    return kernel(*args, **kwargs) if kernel else private_memory.decompose(op, *args, **kwargs)
            if facts.is_passed_on or get_worker_info() is not None:
                return op(*args, **kwargs)
            operands = tensors_in((*args, *kwargs.values()))
            if op.namespace == "c10d":
                return self._process.collectives.run(op, args, kwargs)
            if facts.name in private_memory.FUNCTIONAL_WAITS:
                return args[0]
            if any(operand.is_meta for operand in operands) and not facts.writes and "device" not in kwargs:
                return op(*args, **kwargs)
            device = kwargs.get("device") or (operands[0].device if operands else None)
            if device is not None and device.type == "meta":
                return op(*args, **kwargs)
            if not all(operand.layout is torch.strided and not operand.is_nested for operand in operands):
                return self._run_unmeasured(op, args, kwargs, operands)
            return self._run_and_record(op, facts, args, kwargs, operands)

    def _run_and_record(self, op: Op, facts: _Facts, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        operand_gpu, is_made_up = None, False
        for operand in operands:
            storage = operand.untyped_storage()
            if operand_gpu is None:
                operand_gpu = gpu_of(storage)
            is_made_up = is_made_up or ((entry := entry_of(storage)) is not None and entry.is_made_up)
        # Data from Python or NumPy may yet be copied, so only its tag tells whether it is the tensor on the GPU.
        gpu = None if facts.name == "lift_fresh" else self._placement.gpu_for(operand_gpu, bool(operands))
        on_host = gpu is None and operand_gpu is None
        if facts.name in ("lift_fresh", "set_", "resize_", "resize_as_"):
            result, is_made_up = self._reshape(op, facts, args, kwargs), False
        elif on_host and not is_made_up and self._is_host_data(op, facts, args, kwargs, operands):
            result = op(*args, **kwargs)
        else:
            result, is_made_up = self._run_or_skip(_Call(op, args, kwargs, operands, is_made_up, on_host), facts)
        results = tensors_in([result])
        if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in results):
            if not on_host:
                self._process.cannot_forecast("sparse and nested tensors")
            return result
        role = None if gpu is None or facts.writes else self._role(op, facts, operand_gpu, results)
        for tensor in results:
            if not tensor.is_meta:
                self._ledger.track(tensor, gpu, role).is_made_up |= is_made_up
        if gpu is not None and facts.name not in ("set_", "resize_"):
            self._process.workspaces.record(op, args, kwargs, operands, results, gpu)
        return result

    def _role(self, op: Op, facts: _Facts, operand_gpu: int | None, results: list[Tensor]) -> Role | None:
        """Return what an operator's results are for, or None if the phase tells that."""
        if op.namespace in private_memory.FUNCTIONAL_COLLECTIVES:
            return Role.COMMUNICATION
        if self._ledger.trace.uses_nccl and not all(map(_is_small, results)) and is_for_communication():
            return Role.COMMUNICATION
        return Role.INPUTS if facts.name == private_memory.COPY and operand_gpu is None else None

    def _is_host_data(self, op: Op, facts: _Facts, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> bool:
        """Return whether an operation on real values on the host is computed. One that makes weights is not."""
        if operands:
            if (source := operands[0]).is_meta:  # Module.to_empty
                return False
            is_copy = facts.name in (private_memory.COPY, "clone") and source.is_floating_point()
            return not (is_copy and not _is_small(source) and checkpoints.is_from_file(source))
        try:
            made = layouts.result_layouts(op, args, kwargs, False)[1]
        except NotImplementedError:
            return True
        if all(layout.is_small for layout in made):
            return True
        size = sum(layout.size for layout in made)
        if size > min(_LARGEST_HOST_DATA, _ALL_HOST_DATA - self._process.host_bytes) or _is_building_module():
            return False
        self._process.host_bytes += size
        return True

    def _reshape(self, op: Op, facts: _Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that gives a tensor another storage or size, and return that tensor."""
        if facts.name.startswith("resize"):
            tensor, shape = args[0], tuple(args[1].shape if isinstance(args[1], Tensor) else args[1])
            storage, layout = tensor.untyped_storage(), Layout.contiguous(shape, tensor.dtype)
            if layout.size > private_memory.mapped_bytes(storage) and blanks.is_blank(storage):
                self._replace_storage(tensor, layout)
        return op(*args, **kwargs)

    def _replace_storage(self, tensor: Tensor, layout: Layout) -> None:
        gpu = gpu_of(tensor.untyped_storage())
        tensor.set_(blank(layout).untyped_storage(), 0, layout.shape, layout.stride)
        self._ledger.track(tensor, gpu).is_made_up = True

    def _run_or_skip(self, call: _Call, facts: _Facts) -> tuple[Any, bool]:
        """Return an operation's result, and whether its values are made up."""
        op, args, kwargs, operands, is_made_up, on_host = call
        if facts.name == private_memory.FIND_INFINITIES or (is_made_up and facts.name in private_memory.ASSERTIONS):
            return None, False
        if facts.name == private_memory.READ_NUMBER:
            if is_made_up and not operands[0].is_floating_point():
                self._process.note_read()
            return op(*args, **kwargs), False
        if facts.name in ("equal", "allclose") and not all(map(_is_small, operands)):
            return operands[0].shape == operands[1].shape, False
        if facts.name == "index":
            args = args[0], [part for index in args[1] for part in self._as_positions(index, on_host)]
            operands = tensors_in(args)
        elif facts.has_dynamic_shape and kwargs.get("output_size") is None:
            return self._run_dynamic(call, facts)
        is_functional_collective = op.namespace in private_memory.FUNCTIONAL_COLLECTIVES
        can_compute = all(map(_is_small, operands)) and not is_functional_collective
        if facts.writes:
            return self._write(op, args, kwargs, can_compute, is_made_up), False
        try:
            structure, made = layouts.result_layouts(op, args, kwargs, facts.is_elementwise)
        except NotImplementedError:
            return self._run_unmeasured(op, args, kwargs, operands, is_tracked=True), is_made_up
        if structure is layouts.ALIAS:
            return op(*args, **kwargs), False
        if facts.ignores_values:
            can_compute, is_made_up = True, False
        if can_compute and all(layout.is_small for layout in made):
            # A kernel may be CUDA's alone, or reject made-up values.
            with suppress(*((RuntimeError, IndexError) if is_made_up else (NotImplementedError,))):
                result = op(*args, **kwargs)
                if "empty" in facts.name:
                    result.untyped_storage().fill_(0)
                elif is_made_up:
                    made_up.make_plausible(op, args, kwargs, result, was_computed=True)
                return result, is_made_up
        result = layouts.mapped(structure, Layout, blank)
        made_up.make_plausible(op, args, kwargs, result, was_computed=False)
        return result, True

    def _write(self, op: Op, args: Any, kwargs: dict[str, Any], can_compute: bool, is_made_up: bool) -> Any:
        """Run or skip an operator that writes to its arguments, and return its result."""
        schema, written = private_memory.schema_of(op), private_operators.written_tensors(op, args, kwargs)
        outs = tensors_in(value for name, value in kwargs.items() if name in private_operators.written_names(op))
        returns_new = any(result.alias_info is None for result in schema.returns)
        structure = None
        if returns_new or any(not out.numel() for out in outs):
            structure, made = layouts.result_layouts(op, args, kwargs, False)
            can_compute = can_compute and all(layout.is_small for layout in made)
            for out, layout in zip(outs, made, strict=False):
                if not can_compute and out.shape != layout.shape:
                    self._replace_storage(out, layout)
        # Writing to a small part of a blank would take a page for each row.
        if can_compute and not any(blanks.is_blank(tensor.untyped_storage()) for tensor in written):
            with suppress(*((RuntimeError, IndexError) if is_made_up else (NotImplementedError,))):
                result = op(*args, **kwargs)
                if is_made_up:
                    self._mark_made_up(written)
                    with suppress(RuntimeError):  # an expanded tensor
                        made_up.make_plausible(op, args, kwargs, written, was_computed=True)
                return result
        self._mark_made_up(written)
        if returns_new:
            return layouts.mapped(structure, Layout, blank)
        arguments = private_operators.named_arguments(op, args, kwargs)
        returned = [arguments[name] for name in private_operators.written_names(op)][: len(schema.returns)]
        return returned[0] if len(returned) == 1 else tuple(returned) or None

    def _mark_made_up(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            (entry_of(storage) or self._ledger.track(tensor, gpu_of(storage))).is_made_up = True

    def _as_positions(self, index: Tensor | None, on_host: bool) -> list[Tensor | None]:
        """Return the integer indices that stand for one index of ``tensor[...]``, which may be a mask."""
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        return list(self._nonzero(index, on_host).unbind(1))

    def _nonzero(self, mask: Tensor, on_host: bool) -> Tensor:
        if not _is_made_up(mask) or (on_host and _is_small(mask)):
            return mask.nonzero()
        if not on_host:
            self._process.note_bound(mask.numel())
        return made_up.every_position(mask)

    def _run_dynamic(self, call: _Call, facts: _Facts) -> tuple[Any, bool]:
        """Return the result of an operator whose shape depends on values, and whether its values are made up."""
        op, args, kwargs, operands, is_made_up, on_host = call
        if facts.name == "nonzero" and not facts.writes:
            return self._nonzero(args[0], on_host), is_made_up
        if facts.name == "masked_select" and not facts.writes and not all(map(_is_small, operands)):
            repeats = math.prod(torch.broadcast_shapes(args[0].shape, args[1].shape)) // max(args[1].numel(), 1)
            return blank(Layout.contiguous((len(self._nonzero(args[1], on_host)) * repeats,), args[0].dtype)), True
        if facts.name == private_memory.PACK_SEQUENCE and not _is_small(args[0]):
            batch_sizes = op(torch.empty(*args[0].shape[:2], 1, device="cpu"), *args[1:], **kwargs)[1]
            rows = blank(Layout.contiguous((int(batch_sizes.sum()), *args[0].shape[2:]), args[0].dtype))
            self._ledger.track(rows, gpu_of(args[0].untyped_storage())).is_made_up = True
            self._ledger.track(batch_sizes, None)
            return (rows, batch_sizes), False
        result = self._run_unmeasured(op, args, kwargs, operands, is_tracked=True)
        if is_made_up and not on_host and "ctc_loss" not in facts.name:
            self._process.note_read()
            if facts.name == "repeat_interleave":
                self._process.cannot_forecast("a repeat_interleave that has made-up counts and no output_size")
            elif "unique" in facts.name and not blanks.is_small(operands[0].numel(), torch.float32):
                self._process.cannot_forecast(f"the size of {facts.name.strip('_2')}'s result")
        return result, is_made_up

    def _run_unmeasured(
        self, op: Op, args: Any, kwargs: dict[str, Any], operands: list[Tensor], is_tracked: bool = False
    ) -> Any:
        """Run an operator on the CPU, since only that tells its result, unless it is too large. Returns the result."""
        dense = [operand for operand in operands if operand.layout is torch.strided and not operand.is_nested]
        if sum(operand.nbytes for operand in dense) > _LARGEST_FALLBACK:
            raise self._placement.refuse(f"{op_name(op)} on tensors of this size")
        is_on_gpu = any(gpu_of(operand.untyped_storage()) is not None for operand in dense)
        if is_on_gpu and not is_tracked:
            self._process.cannot_forecast("sparse and nested tensors")
        elif is_on_gpu and op.namespace != "aten":
            self._process.cannot_forecast(f"{op_name(op)}, which has no meta kernel")
        return op(*args, **kwargs)
