"""A backward pass that accumulates gradients only into the audit's own tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from dpaudit.core import frames
from dpaudit.core.frames import Spot
from dpaudit.core.torch_private.autograd import custom_function, is_foreign_node


def graph_nodes(outputs: Sequence[Tensor]) -> Iterator[Any]:
    """Yield each node of the autograd graph behind the outputs, once."""
    stack: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            stack += [parent for parent, _ in node.next_functions]


def backward(
    seeded: Sequence[tuple[Tensor, Tensor]],
    leaves: Sequence[Tensor],
    intercepting: Callable[[bool], AbstractContextManager[Any]],
) -> list[Spot]:
    """Run backward from (output, gradient) pairs, and fill ``.grad`` of ``leaves`` alone.

    ``intercepting`` gives the context to run in. It is told whether the graph has more than torch's own derivatives
    and these leaves; those write to no other tensor, and use only the indices that forward used.

    Returns where the custom backward functions in the graph are defined.
    """
    outputs, seeds = zip(*seeded, strict=True)
    leaf_ids = {id(leaf) for leaf in leaves}
    reaches_other_leaves = any(output.is_leaf and id(output) not in leaf_ids for output in outputs)
    custom_backwards, has_functions = [], False
    for node in graph_nodes(outputs):
        if hasattr(node, "variable"):
            reaches_other_leaves = reaches_other_leaves or id(node.variable) not in leaf_ids
        elif (function := custom_function(node)) and not hasattr(node, "is_broadcast"):
            has_functions, code = True, getattr(function.backward, "__code__", None)
            if code and frames.code_owner(code.co_filename) < frames.TORCH:
                custom_backwards.append(Spot(frames.location((code, code.co_firstlineno)), operation="backward"))
        else:
            has_functions = has_functions or is_foreign_node(node)
    # Reentrant checkpoints refuse `inputs`, so it is given only when needed.
    with intercepting(reaches_other_leaves or has_functions):
        torch.autograd.backward(outputs, seeds, inputs=leaves if reaches_other_leaves else None)
    return custom_backwards
