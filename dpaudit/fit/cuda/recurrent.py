"""cuDNN's recurrent layers, which keep one reserve for backward where the CPU keeps each step's gates.

cuDNN does not document its sizes. The formulas here give those of a float32 LSTM of three layers on an H100, and are
extended to other layers by what their backward needs. The error band therefore does not rely on them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.torch_private.operators import Op
from dpaudit.fit.inside.ledger import Ledger, entry_of, gpu_of

__tracebackhide__ = True

aten = torch.ops.aten
_KEPT = {1: 1, 3: 6, 4: 5}  # by the number of gates: tensors of the output's size that a layer keeps for backward


@dataclass(frozen=True)
class Sizes:
    """The sizes of one call of an RNN, LSTM or GRU."""

    gates: int  # 1, 4 or 3
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int
    directions: int
    itemsize: int
    has_dropout: bool

    @property
    def _output(self) -> int:
        return self.steps * self.batch * self.hidden * self.directions * self.itemsize

    def reserve(self) -> int:
        """Return the bytes that a training call keeps for backward."""
        between_layers = (self.layers - 1) * (2 if self.has_dropout else 1)
        return self._output * (_KEPT[self.gates] * self.layers + between_layers)

    def workspace(self) -> int:
        """Return the bytes that forward holds while it runs, and so does each half of backward."""
        return self.layers * (2 * self._output + (16 * self.gates + 10) * self._output // self.steps)

    def workspace_allowance(self) -> int:
        """Return the bytes by which the workspace may be larger: the gates of every step, and a copy of the input."""
        return self.layers * self.gates * self._output + self.steps * self.batch * self.inputs * self.itemsize


class _Recurrent(torch.autograd.Function):
    """Allocates what torch's binding of cuDNN does, in its order. The input is time-major or packed."""

    @staticmethod
    def forward(ctx: Any, ledger: Ledger, sizes: Sizes, training: bool, states: int, x: Tensor, *rest: Tensor) -> Any:
        ctx.ledger, ctx.sizes, ctx.states, ctx.gpu = ledger, sizes, states, gpu_of(tag_carrier(x)) or 0
        steps = x.contiguous()
        y = _made_up(x, *x.shape[:-1], rest[0].shape[-1] * sizes.directions)
        final_states = [_made_up(x, *state.shape) for state in rest[:states]]
        workspace = ledger.hold(sizes.workspace(), ctx.gpu, "bounded")
        reserve, allowance = (
            _estimate(x, sizes.reserve() if training else 0, kind) for kind in ("bounded", "possible")
        )
        ledger.release(ledger.hold(sizes.workspace_allowance(), ctx.gpu, "possible"))
        ledger.release(workspace)
        del steps
        ctx.save_for_backward(x, y, reserve, allowance, *rest)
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
    workspace = ledger.hold(sizes.workspace(), gpu, "bounded")
    ledger.release(ledger.hold(sizes.workspace_allowance(), gpu, "possible"))
    ledger.release(workspace)


def _estimate(like: Tensor, size: int, certainty: Any) -> Tensor:
    """Return a tensor of this many bytes, which is a size that only the error band can vouch for."""
    tensor = like.new_empty(size // like.itemsize)
    if entry := entry_of(tag_carrier(tensor)):
        entry.block.certainty = certainty
    return tensor


def _made_up(like: Tensor, *shape: int) -> Tensor:
    tensor = like.new_empty(shape)
    if entry := entry_of(tag_carrier(tensor)):
        entry.is_made_up = True
    return tensor


def _run(ledger: Ledger, gates: int, x: Tensor, *args: Any) -> Any:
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
    sizes = Sizes(gates, steps, batch, x.shape[-1], hidden, layers, directions, x.itemsize, training and dropout > 0)
    y, *final_states = _Recurrent.apply(ledger, sizes, training, len(states), x, *states, *weights)
    return y.transpose(0, 1) if is_batch_first else y, *final_states


def kernels(ledger: Ledger) -> dict[Op, Callable[..., Any]]:
    """Return the kernel for each recurrent operator."""
    gates = {aten.lstm: 4, aten.gru: 3, aten.rnn_tanh: 1, aten.rnn_relu: 1}
    return {op: partial(_run, ledger, count) for packet, count in gates.items() for op in (packet.input, packet.data)}
