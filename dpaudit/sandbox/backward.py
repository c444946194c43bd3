"""A backward pass that stays inside the audit's own tensors."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpaudit.core import frames
from dpaudit.core.frames import Spot
from dpaudit.core.torch_private.autograd import custom_function
from dpaudit.sandbox.writes import WriteLog


def graph_nodes(outputs: Sequence[Tensor]) -> Iterator[Any]:
    stack: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            stack += [parent for parent, _ in node.next_functions]


def backward(seeded: Sequence[tuple[Tensor, Tensor]], ours: Sequence[Tensor], writes: WriteLog) -> list[Spot]:
    """Fill ``.grad`` of our leaves alone. Returns where the user's own backward functions are defined."""
    outputs, seeds = zip(*seeded, strict=True)
    known = {id(leaf) for leaf in ours}
    strangers = any(output.is_leaf and id(output) not in known for output in outputs)
    custom, has_functions = [], False
    for node in graph_nodes(outputs):
        if hasattr(node, "variable"):
            strangers = strangers or id(node.variable) not in known
        elif (function := custom_function(node)) and not hasattr(node, "is_broadcast"):
            has_functions, code = True, getattr(function.backward, "__code__", None)
            if code and frames.code_owner(code.co_filename) < frames.TORCH:
                custom.append(Spot(frames.location((code, code.co_firstlineno)), operation="backward"))
    # Reentrant checkpoints refuse `inputs`, so it is given only when needed.
    with writes.needed(strangers or has_functions):
        torch.autograd.backward(outputs, seeds, inputs=ours if strangers else None)
    return custom
