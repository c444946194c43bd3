"""Adapts the calls that NCCL takes and gloo does not. Each becomes exactly one collective that gloo takes.

NCCL sees flat memory and checks only the number of elements, where gloo wants exact shapes. Each adapter takes the
original ProcessGroup method, then that method's arguments, and returns its ``Work``. An adapter that must copy its
result waits for it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import pytree as private_pytree
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.trees import tensors_in
from dpaudit.observe.collectives import CollectiveCall, replacing_collective
from dpaudit.virtual import nccl_work
from dpaudit.virtual.machine import active
from dpaudit.virtual.nccl_groups import group_states

_GLOO_AVERAGES = torch.__version__ >= "2.13"


def is_float8(tensor: Tensor) -> bool:
    """Return whether it has a floating-point dtype of one byte, all of which gloo lacks."""
    return tensor.is_floating_point() and tensor.dtype.itemsize == 1


def _replaced(args: Any, chosen: Callable[[Tensor], bool], convert: Callable[[Tensor], Tensor]) -> Any:
    """Return the arguments with the chosen tensors converted, in lists too."""
    return private_pytree.tree_map(
        lambda value: convert(value) if isinstance(value, Tensor) and chosen(value) else value, args
    )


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


def _copy(outputs: list[Tensor], parts: Any) -> None:
    """Copy the start of each flat part into its output."""
    for output, part in zip(outputs, parts, strict=True):
        output.detach().copy_(part[: output.numel()].view(output.shape))


def _fill(work: Any, outputs: list[Tensor], parts: Any) -> Any:
    """Wait for ``work``, copy its flat parts into the outputs, and return ``work``."""
    work.wait()
    _copy(outputs, parts)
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
    return _past_autograd(private_c10d.gloo_method("gather"))(group, outputs, [tensor], opts)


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
    single = _past_autograd(private_c10d.gloo_method("reduce_scatter_single"))
    work = reduce_scatter_single(single, group, result, whole, opts)
    return _fill(work, outputs, [result])


def all_to_all(method: Any, group: Any, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Any:
    """Adapt lists of tensors, by one ``all_to_all_single`` of their concatenation."""
    sent, received = [tensor.numel() for tensor in tensors], [output.numel() for output in outputs]
    whole, result = torch.cat(list(map(_flat, tensors))), outputs[0].new_empty(sum(received))
    work = private_c10d.gloo_method("all_to_all_single")(group, result, whole, received, sent, opts)
    return _fill(work, outputs, result.split(received))


def _staged(tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors as contiguous host memory, which gloo's messages need even where a real GPU is the backing."""
    return [tensor if tensor.is_cpu and tensor.is_contiguous() else tensor.cpu().contiguous() for tensor in tensors]


def send(method: Any, group: Any, tensors: list[Tensor], *args: Any) -> Any:
    """Adapt tensors that are not contiguous host memory."""
    return nccl_work.Messages([method(group, _staged(tensors), *args)], tensors)


def recv(method: Any, group: Any, tensors: list[Tensor], *args: Any) -> Any:
    """Adapt tensors that are not contiguous host memory."""
    work = method(group, staged := _staged(tensors), *args)
    copy_back = None if staged[0] is tensors[0] else partial(_copy, tensors, list(map(_flat, staged)))
    return nccl_work.Messages([work], tensors, copy_back)


_ADAPTERS: dict[str, Callable[..., Any]] = {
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
REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_single", "reduce_scatter_coalesced")


def _past_autograd(method: Any) -> Any:
    """Return a ProcessGroup method that takes tensors which need a gradient, as NCCL does by writing raw memory.

    gloo splits its outputs into views and fills them with ``copy_``, which autograd refuses for those and for leaves.
    It fills any tensor on a real GPU in that way, which would also cut the tensor off from its graph.
    """

    def is_guarded(tensor: Tensor) -> bool:
        return tensor.requires_grad and (tensor.is_leaf or private_tensors.base_of(tensor) is not None)

    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(tensor.requires_grad for tensor in tensors_in(args)):
            return method(group, *args, **kwargs)
        if tensors_in(args[1:]):  # then the first argument has only outputs
            args = _replaced(args[0], is_guarded, Tensor.detach), *args[1:]
        args = _replaced(args[0], lambda tensor: tensor.requires_grad and not tensor.is_cpu, Tensor.detach), *args[1:]
        with private_dispatcher.views_untracked():
            return method(group, *args, **kwargs)

    return call


def on_gloo(form: str, method: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    """Make a call of a ProcessGroup method in a way that gloo takes, and return its ``Work``."""
    if any(map(is_float8, tensors_in(args))):
        if form not in REDUCTIONS:
            return on_gloo(form, method, group, *_replaced(args, is_float8, _as_bytes), **kwargs)
        wide = _replaced(args, is_float8, lambda tensor: tensor.detach().float())
        work = on_gloo(form, method, group, *wide, **kwargs)
        work.wait()
        for output, result in zip(tensors_in(args[:1]), tensors_in(wide[:1]), strict=True):
            output.detach().copy_(result)
        return work
    # torch.distributed always passes options. The methods' other overloads are gloo's as they are.
    has_options = type(args[-1]).__name__.endswith("Options") or form in ("all_gather", "send", "recv")
    if form in _ADAPTERS and has_options and not kwargs:
        work = _ADAPTERS[form](_past_autograd(method), group, *args)
    else:
        work = _past_autograd(method)(group, *args, **kwargs)
    return nccl_work.ReduceScatter(work, tensors_in(args[:1])) if work and form.startswith("reduce_scatter") else work


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().view(torch.uint8)


def _functional(name: str, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
    """Run a functional collective that only moves data, on bytes if its input is float8, and return its result."""
    tensor, *rest = arguments.values()
    if not is_float8(tensor) or active() is None:
        return call()
    operator = getattr(getattr(torch.ops, private_c10d.FUNCTIONAL), name)
    return operator(_as_bytes(tensor), *rest).view(tensor.dtype)


def _coalesced_all_gather(call: CollectiveCall, make: Callable[[], Any]) -> Any:
    """Gather the tensors one by one. gloo's coalesced form garbles mixed dtypes, and crashes on a real GPU's memory."""
    group = call.process_group
    if group not in group_states or (len(call.inputs) == 1 and call.inputs[0].is_cpu):
        return make()
    backend = private_c10d.backend_for(group, call.inputs[0].device)
    *earlier, last = (
        backend.allgather([list(output.detach().view(group.size(), tensor.numel()))], [_flat(tensor)])
        for output, tensor in zip(call.outputs, call.inputs, strict=True)
    )
    for work in earlier:
        work.wait()
    return last.boxed()


@contextmanager
def functional_collectives() -> Iterator[None]:
    """Make the functional collectives, which call gloo from C++, take float8 and a real GPU's tensors in the block."""
    handlers = {name: partial(_functional, name) for name in private_c10d.FUNCTIONAL_MOVES}
    with (
        private_dispatcher.intercepted(private_c10d.FUNCTIONAL, handlers),
        replacing_collective(private_c10d.COALESCED_ALL_GATHER, _coalesced_all_gather),
    ):
        yield
