"""cuDNN's recurrent layers, which keep one reserve for backward where the CPU keeps each step's gates.

cuDNN does not document its sizes. The formulas here were derived from 785 layers that ``scripts/memory_table/``
measured. Packed sequences and projections were each measured in one layer only, and float64 in none, so for those the
error band reaches from nothing to half as much again.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.torch_private.operators import Op
from dpaudit.fit.evidence import MIB
from dpaudit.fit.inside.ledger import Ledger, entry_of, gpu_of

__tracebackhide__ = True

aten = torch.ops.aten
_PER_LAYER = 8 * MIB  # of each direction, in the workspace
_SEGMENT = 256  # steps whose gates are computed at once, in a layer with one direction


class _Cell(NamedTuple):
    """How many tensors a kind of cell has, each of the size of one direction's output or hidden state."""

    gates: int
    kept: int  # outputs that a layer keeps for backward
    states: int  # in forward's workspace, for each layer
    backward_states: int
    persistent_backward: int  # outputs in backward's workspace under the persistent algorithm
    # torch chooses that algorithm up to these hidden sizes, in forward and in backward.
    persistent_sizes: tuple[int, int]


CELLS = {
    "RNN": _Cell(1, 1, 3, 6, 12, (384, 256)),
    "GRU": _Cell(3, 6, 5, 10, 17, (192, 128)),
    "LSTM": _Cell(4, 5, 10, 16, 15, (192, 128)),
}


@dataclass(frozen=True)
class Sizes:
    """The sizes of one call of an RNN, LSTM or GRU."""

    cell: _Cell
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int
    directions: int
    dtype: torch.dtype
    has_dropout: bool
    packed_tokens: int = 0  # of a PackedSequence
    projection: int = 0

    @property
    def is_measured(self) -> bool:
        """Whether the sweep had such calls."""
        return not (self.packed_tokens or self.projection or self.dtype is torch.float64)

    def _for_each_token(self, width: int) -> int:
        return (self.packed_tokens or self.steps * self.batch) * width * self.dtype.itemsize

    @property
    def _state(self) -> int:
        return self.batch * self.hidden * self.dtype.itemsize

    def reserve(self) -> int:
        """Return the bytes that a training call keeps for backward."""
        output = self._for_each_token(self.hidden * self.directions)
        projected = output + self._for_each_token(self.projection * self.directions) if self.projection else 0
        mask = output // (8 * self.dtype.itemsize) * self.directions if self.has_dropout else 0
        return (output * self.cell.kept + projected) * self.layers + (output + mask) * (self.layers - 1)

    def workspace(self, is_training: bool, in_backward: bool = False) -> int:
        """Return the bytes that forward holds while it runs, or each half of backward."""
        cell, is_deep, is_two_way = self.cell, self.layers > 1, self.directions == 2
        is_persistent = self.hidden <= cell.persistent_sizes[in_backward] and self.dtype is not torch.bfloat16
        is_persistent = is_persistent and self.is_measured
        x = 0 if self.packed_tokens else self._for_each_token(self.inputs)  # a packed input is not copied
        output = self._for_each_token(self.hidden)
        state = self._state * self.layers * self.directions
        columns = self.inputs + self.hidden + (self.layers - 1) * (self.directions + 1) * self.hidden
        weights = cell.gates * self.hidden * columns * self.directions * self.dtype.itemsize

        size = x + (cell.states + 2 * is_two_way) * state
        if is_two_way:
            size += (2 * cell.gates + (4 if self.packed_tokens else 6)) * output
        else:
            size += output + cell.gates * (output if is_persistent else min(output, self._state * _SEGMENT))
        if is_persistent:
            size += 4 * cell.gates * output - (cell.gates - 2) * state
        if is_training:  # one size serves forward and both halves of backward
            outputs = cell.persistent_backward if is_persistent else 3
            outputs += 3 + 2 * is_deep if is_two_way else is_deep if is_persistent else -is_deep
            states = cell.backward_states - (4 if is_persistent and cell.gates > 1 else 0)
            for_weights = 2 * x + self.directions**2 * max(x, output) + outputs * output + states * state
            size = max(size + (output if self.has_dropout and not is_two_way else 0), for_weights)
        return _PER_LAYER * self.layers * self.directions + weights + size


class _Recurrent(torch.autograd.Function):
    """Allocates what torch's binding of cuDNN does, in its order. The input is time-major or packed."""

    @staticmethod
    def forward(ctx: Any, ledger: Ledger, sizes: Sizes, training: bool, states: int, x: Tensor, *rest: Tensor) -> Any:
        ctx.ledger, ctx.sizes, ctx.states, ctx.gpu = ledger, sizes, states, gpu_of(tag_carrier(x)) or 0
        steps = x.contiguous()
        y = _made_up(x, *x.shape[:-1], rest[0].shape[-1] * sizes.directions)
        final_states = [_made_up(x, *state.shape) for state in rest[:states]]
        weights = rest[states:]
        # torch keeps the weights in one buffer only for some dtypes, and otherwise copies them to one in each call.
        is_flat = x.dtype in torch.backends.cudnn.CUDNN_TENSOR_DTYPES
        flat = _made_up(x, 0 if is_flat else sum(weight.numel() for weight in weights))
        workspace = ledger.hold(sizes.workspace(training), ctx.gpu, "bounded")
        reserve = _made_up(x, sizes.reserve() // x.itemsize if training else 0)
        if not sizes.is_measured and (entry := entry_of(tag_carrier(reserve))):
            entry.block.certainty = "bounded"
            allowance = ledger.hold((reserve.nbytes + workspace.size) // 2, ctx.gpu, "possible")
            weakref.finalize(reserve.untyped_storage(), ledger.release, allowance)
        ledger.release(workspace)
        del steps
        ctx.save_for_backward(x, y, reserve, flat, *rest)
        return y, *final_states

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *state_grads: Tensor) -> Any:
        x, _, _, _, *rest = ctx.saved_tensors
        states, weights, ledger = rest[: ctx.states], rest[ctx.states :], ctx.ledger
        with no_function_modes():
            copies = [x.contiguous(), grad.contiguous()]
            grads = [_made_up(x, *tensor.shape) for tensor in (x, *states)]
            _use_workspace(ledger, ctx.sizes, ctx.gpu)
            del copies[:]
            if not any(ctx.needs_input_grad[5 + ctx.states :]):
                return None, None, None, None, *grads, *(None for _ in weights)
            copies.append(x.contiguous())
            flat = _made_up(x, sum(weight.numel() for weight in weights))
            _use_workspace(ledger, ctx.sizes, ctx.gpu)
            parts = flat.split([weight.numel() for weight in weights])
            grads += [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
        return None, None, None, None, *grads


def _use_workspace(ledger: Ledger, sizes: Sizes, gpu: int) -> None:
    ledger.release(ledger.hold(sizes.workspace(True, in_backward=True), gpu, "bounded"))


def _made_up(like: Tensor, *shape: int) -> Tensor:
    tensor = like.new_empty(shape)
    if entry := entry_of(tag_carrier(tensor)):
        entry.is_made_up = True
    return tensor


def _run(ledger: Ledger, cell: _Cell, x: Tensor, *args: Any) -> Any:
    """Run either overload of a recurrent operator: for a padded batch, or for a packed one with its batch sizes."""
    is_packed = isinstance(args[0], Tensor) and not args[0].is_floating_point()
    state, weights, _, layers, dropout, training, is_bidirectional, *layout = args[is_packed:]
    states: Sequence[Tensor] = state if isinstance(state, list | tuple) else [state]
    if not torch.backends.cudnn.enabled:
        return NotImplemented
    is_batch_first = any(layout)
    x = x.transpose(0, 1) if is_batch_first else x
    steps, batch = (len(args[0]), int(args[0][0])) if is_packed else x.shape[:2]
    hidden, directions = states[-1].shape[-1], 2 if is_bidirectional else 1
    tokens, projection = len(x) if is_packed else 0, 0 if states[0].shape[-1] == hidden else states[0].shape[-1]
    has_dropout = training and dropout > 0 and layers > 1
    sizes = Sizes(cell, steps, batch, x.shape[-1], hidden, layers, directions, x.dtype, has_dropout, tokens, projection)
    y, *final_states = _Recurrent.apply(ledger, sizes, training, len(states), x, *states, *weights)
    return y.transpose(0, 1) if is_batch_first else y, *final_states


def kernels(ledger: Ledger) -> dict[Op, Callable[..., Any]]:
    """Return the kernel for each recurrent operator."""
    names = {aten.lstm: "LSTM", aten.gru: "GRU", aten.rnn_tanh: "RNN", aten.rnn_relu: "RNN"}
    return {
        op: partial(_run, ledger, CELLS[name]) for packet, name in names.items() for op in (packet.input, packet.data)
    }
