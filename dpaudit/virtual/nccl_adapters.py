"""Adapts the calls that NCCL takes and gloo does not. Each becomes exactly one collective that gloo takes.

NCCL sees flat memory and checks only the number of elements, where gloo wants exact shapes. Each adapter takes the
original ProcessGroup method, then that method's arguments, and returns its ``Work``. An adapter that must copy its
result waits for it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.core.torch_private.modes import no_function_modes

_GLOO_AVERAGES = torch.__version__ >= "2.13"


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)


def _viewed(tensor: Tensor, *shape: int) -> Tensor:
    """Return a view of this shape. A tensor that does not fit is returned as it is, for gloo to refuse."""
    fits = tensor.is_contiguous() and tensor.numel() == torch.Size(shape).numel()
    return tensor.detach().view(shape) if fits and tensor.shape != shape else tensor


def _joined(part: Tensor, whole: Tensor, world_size: int) -> tuple[Tensor, Tensor]:
    """Return views of both tensors in which ``whole`` is the ``part`` of every rank, concatenated along dim 0."""
    part = part if part.ndim else _viewed(part, 1)
    return part, _viewed(whole, world_size * len(part), *part.shape[1:])


def _padded(tensor: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(_flat(tensor), (0, size - tensor.numel()))


def _fill(work: Any, outputs: list[Tensor], parts: Any) -> Any:
    """Wait for ``work``, copy the start of each flat part into its output, and return ``work``."""
    work.wait()
    for output, part in zip(outputs, parts, strict=True):
        output.detach().copy_(part[: output.numel()].view(output.shape))
    return work


def _averages_by_hand(opts: Any, inputs: list[Tensor]) -> bool:
    """Return whether the call asks for ``ReduceOp.AVG`` and gloo cannot compute it."""
    is_native = _GLOO_AVERAGES and all(tensor.is_floating_point() for tensor in inputs)
    return opts.reduceOp.op == dist.ReduceOp.AVG and not is_native


def _reducing(
    call: Callable[[list[Tensor]], Any], inputs: list[Tensor], outputs: list[Tensor], opts: Any, world_size: int
) -> Any:
    """Reduce with ``call(inputs)`` and return its ``Work``, emulating AVG, PREMUL_SUM and the sum of bools."""
    op = opts.reduceOp
    if op.op == dist.ReduceOp.SUM and inputs[0].dtype == torch.bool:  # a sum of bytes is no valid bool
        opts.reduceOp = dist.ReduceOp.MAX
    if op.op == dist.ReduceOp.PREMUL_SUM:
        opts.reduceOp, factor = dist.ReduceOp.SUM, private_c10d.premul_factor(op)
        return call(
            [tensor.detach().mul_(factor) if inputs is outputs else tensor.detach() * factor for tensor in inputs]
        )
    if not _averages_by_hand(opts, inputs):
        return call(inputs)
    opts.reduceOp = dist.ReduceOp.SUM
    (work := call(inputs)).wait()
    for output in outputs:
        output.detach().div_(world_size, rounding_mode=None if output.is_floating_point() else "trunc")
    return work


def all_reduce(method: Any, group: Any, tensors: list[Tensor], opts: Any) -> Any:
    """Adapt the reduce operators that gloo lacks."""
    return _reducing(lambda inputs: method(group, inputs, opts), tensors, tensors, opts, group.size())


def reduce(method: Any, group: Any, tensors: list[Tensor], opts: Any) -> Any:
    """Reduce a copy on all ranks but the root: gloo leaves partial sums there, and NCCL changes nothing."""
    buffers = tensors if group.rank() == opts.rootRank else [tensor.detach().clone() for tensor in tensors]
    return all_reduce(method, group, buffers, opts)


def all_gather_single(method: Any, group: Any, output: Tensor, tensor: Tensor, *opts: Any) -> Any:
    """Adapt an output of any shape that has the right number of elements."""
    if output.ndim:  # an observer follows what the script does with the output, so that stays the script's tensor
        tensor = _viewed(tensor, len(output) // group.size(), *output.shape[1:])
    tensor, output = _joined(tensor, output, group.size())
    return method(group, output, tensor, *opts)


def gather_single(method: Any, group: Any, output: Tensor, tensor: Tensor, opts: Any) -> Any:
    """Adapt it as a ``gather`` into views of the root's output, since gloo has no such collective."""
    is_root = group.rank() == opts.rootRank
    with torch.no_grad():  # not detach(): an observer finds the script's tensor as the views' base
        outputs = [list(output.view(group.size(), *tensor.shape))] if is_root else []
    return private_c10d.gloo_method("gather")(group, outputs, [tensor], opts)


def all_gather(method: Any, group: Any, outputs: list[list[Tensor]], tensors: list[Tensor], *opts: Any) -> Any:
    """Adapt outputs of another shape, and uneven sizes, which are padded to the largest."""
    (parts,), (tensor,) = outputs, tensors
    sizes = [part.numel() for part in parts]
    if len(set(sizes)) < 2 or len(sizes) != group.size() or sizes[group.rank()] != tensor.numel():
        return method(group, [[_viewed(part, *tensor.shape) for part in parts]], tensors, *opts)
    rows = list(tensor.new_empty(len(parts), max(sizes)))
    return _fill(method(group, [rows], [_padded(tensor, max(sizes))], *opts), parts, rows)


def reduce_scatter_single(method: Any, group: Any, output: Tensor, tensor: Tensor, opts: Any) -> Any:
    """Adapt an input of any shape that has the right number of elements."""
    output, tensor = _joined(output, tensor, group.size())
    needs_copy = _averages_by_hand(opts, [tensor])  # gloo writes its result again at each wait, over the division

    def call(inputs: list[Tensor]) -> Any:
        if needs_copy:
            return _fill(method(group, result := torch.empty_like(output), *inputs, opts), [output], [_flat(result)])
        return method(group, output, *inputs, opts)

    return _reducing(call, [tensor], [output], opts, group.size())


def reduce_scatter(method: Any, group: Any, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Any:
    """Adapt a list of inputs, of uneven sizes too, by padding and concatenating them."""
    (output,), (parts,) = outputs, tensors
    if len(parts) != group.size() or parts[group.rank()].numel() != output.numel():
        return method(group, outputs, tensors, opts)
    size = max(part.numel() for part in parts)
    whole, result = torch.cat([_padded(part, size) for part in parts]), output.new_empty(size)
    work = reduce_scatter_single(private_c10d.gloo_method("reduce_scatter_single"), group, result, whole, opts)
    return _fill(work, outputs, [result])


def all_to_all(method: Any, group: Any, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Any:
    """Adapt lists of tensors, by one ``all_to_all_single`` of their concatenation."""
    sent, received = [tensor.numel() for tensor in tensors], [output.numel() for output in outputs]
    whole, result = torch.cat(list(map(_flat, tensors))), outputs[0].new_empty(sum(received))
    work = private_c10d.gloo_method("all_to_all_single")(group, result, whole, received, sent, opts)
    return _fill(work, outputs, result.split(received))


class _StagedReceive(dist.Work if dist.is_available() else object):  # type: ignore[misc]
    """The ``Work`` of a receive into staging tensors. Waiting copies them to the script's tensors."""

    def __init__(self, work: Any, outputs: list[Tensor], staged: list[Tensor]) -> None:
        super().__init__()
        self._pending = [(work, outputs, [_flat(tensor) for tensor in staged])]

    def wait(self, timeout: Any = None) -> bool:
        with no_function_modes():
            while self._pending:
                _fill(*self._pending.pop())
        return True


def _staged(tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors as contiguous host memory, which gloo's messages need even where a real GPU is the backing."""
    return [tensor if tensor.is_cpu and tensor.is_contiguous() else tensor.cpu().contiguous() for tensor in tensors]


def send(method: Any, group: Any, tensors: list[Tensor], *args: Any) -> Any:
    """Adapt tensors that are not contiguous host memory."""
    return method(group, _staged(tensors), *args)


def recv(method: Any, group: Any, tensors: list[Tensor], *args: Any) -> Any:
    """Adapt tensors that are not contiguous host memory."""
    work = method(group, staged := _staged(tensors), *args)
    return work if staged[0] is tensors[0] else _StagedReceive(work, tensors, staged)


ADAPTERS: dict[str, Callable[..., Any]] = {
    form.__name__: form
    for form in (
        all_reduce,
        reduce,
        all_gather_single,
        gather_single,
        all_gather,
        reduce_scatter_single,
        reduce_scatter,
        all_to_all,
        send,
        recv,
    )
}
