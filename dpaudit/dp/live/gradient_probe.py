"""Measures what a backward pass sends to chosen tensors, and how each step on the way scales it.

For ``(losses.mean() * 4 / 2).backward()`` with three losses, the gradient sums to 1 at the root, then to 0.5 and to 2,
and the mean spreads that 2 over three entries. The hooks only keep references, so the pass computes what it would have.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from dpaudit.core import taps
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private.autograd import in_backward

__tracebackhide__ = True

Node = Any
Edge = tuple[Node, int]

_MARKS = "dpaudit"  # the key in a node's metadata
# Backward passes that may miss a marked tensor, as a GAN's first does, before it counts as unused.
_MAX_MISSED_PASSES = 4


class Stage(NamedTuple):
    """The gradient on one edge between the root of a backward pass and the marked tensor."""

    operation: str  # the node that passed this gradient on; empty at the root
    gradient: Tensor


class GradientFlow(NamedTuple):
    """The gradients that one backward pass sent towards a marked tensor."""

    stages: list[Stage]  # the edges that all of the gradient passes through, from the root
    gradient: Tensor  # of the marked tensor
    is_whole_loss: bool  # nothing else that has a gradient was mixed in


@dataclass(eq=False)
class Mark:
    """A request to measure a tensor's gradient.

    It lives in the tensor's graph and dies with it. The callbacks run in the thread that calls backward.
    """

    on_gradient: Callable[[GradientFlow], None]
    on_refusal: Callable[[], None]  # backward was called on it although it is no scalar
    size: int  # of the tensor
    passes_left: int = _MAX_MISSED_PASSES


_waiting: weakref.WeakSet[Mark] = weakref.WeakSet()


def mark(tensor: Tensor, wanted: Mark) -> None:
    """Have the next backward pass that reaches a tensor measured.

    This needs ``backward_tapped``. Later in-place changes of the tensor count as steps on the way.
    """
    if tensor.grad_fn is not None:
        metadata: Any = tensor.grad_fn.metadata
        metadata.setdefault(_MARKS, []).append((tensor.output_nr, wanted))
        _waiting.add(wanted)


def backward_tapped() -> patched:
    """Return a context manager that patches autograd so that marked tensors are measured."""
    return patched(
        [Patch(*private_autograd.RUN_BACKWARD, _measuring), Patch(*private_autograd.FILL_GRADIENTS, _noting_refusal)]
    )


def _is_wanted() -> bool:
    return bool(_waiting) and not (taps.is_paused() or in_backward())


def _measuring(original: Any) -> Any:
    """Wrap the engine's backward so that it probes the marked tensors in its graph."""

    def run_backward(roots: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        # What torch.autograd.grad returns does not reach the optimizer as it is.
        if not (_is_wanted() and kwargs.get("accumulate_grad")):
            return original(roots, gradients, *args, **kwargs)
        root_gradients = [(_edge(root), gradient) for root, gradient in zip(roots, gradients, strict=False)]
        nodes = _leaves_first([node for (node, _), _ in root_gradients])
        with ExitStack() as hooks:
            probes = [(wanted, _probe(root_gradients, nodes, edge, hooks)) for edge, wanted in _marks(nodes)]
            result = original(roots, gradients, *args, **kwargs)
        for wanted in list(_waiting):
            wanted.passes_left -= 1
            if wanted.passes_left <= 0:
                _waiting.discard(wanted)
        for wanted, read in probes:
            if flow := read():
                _waiting.discard(wanted)
                wanted.on_gradient(flow)
        return result

    return run_backward


def _noting_refusal(original: Any) -> Any:
    """Wrap the function that makes implicit gradients, to notice when it refuses a marked non-scalar."""

    def fill_gradients(roots: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(roots, gradients, *args, **kwargs)
        except RuntimeError:
            if _is_wanted():
                for root, given in zip(roots, gradients, strict=False):
                    for _, wanted in _marks(_leaves_first([_edge(root)[0]])) if given is None else ():
                        if 1 < wanted.size == root.numel():
                            wanted.on_refusal()
            raise

    return fill_gradients


def _edge(root: Any) -> Edge:
    return root.grad_fn if isinstance(root, Tensor) else root.node, root.output_nr


def _marks(nodes: Sequence[Node]) -> list[tuple[Edge, Mark]]:
    """Return the marks on these nodes that still wait for a gradient, each with its edge."""
    marks = (((node, output), wanted) for node in nodes for output, wanted in node.metadata.get(_MARKS, ()))
    return [(edge, wanted) for edge, wanted in marks if wanted in _waiting]


def _leaves_first(roots: Sequence[Node]) -> list[Node]:
    """Return the graph's nodes down to the marked ones, children first. It can be deeper than Python's stack."""
    order, seen, stack = [], set(), [(root, False) for root in roots]
    while stack:
        node, is_done = stack.pop()
        if is_done:
            order.append(node)
        elif node is not None and node not in seen:
            seen.add(node)
            stack.append((node, True))
            if _MARKS not in node.metadata:
                stack += [(child, False) for child, _ in node.next_functions]
    return order


def _probe(
    root_gradients: Sequence[tuple[Edge, Tensor]], nodes: Sequence[Node], target: Edge, hooks: ExitStack
) -> Callable[[], GradientFlow | None]:
    """Put hooks on the way to the target, and return the function that reads them after the pass."""
    onward: dict[Node, list[int]] = {}  # the nodes above the target, each with its inputs that lead there
    for node in nodes:
        if inputs := [
            position for position, edge in enumerate(node.next_functions) if edge == target or edge[0] in onward
        ]:
            onward[node] = inputs
    starts = [(edge, gradient) for edge, gradient in root_gradients if edge == target or edge[0] in onward]
    stages = [Stage("", gradient) for _, gradient in starts] if len(starts) == 1 else []
    arrived: list[Tensor | None] = []

    def keep(name: str, position: int, gradients: Sequence[Tensor | None], _: object) -> None:
        if (gradient := gradients[position]) is not None:
            stages.append(Stage(name, gradient))

    for node, position in _bottlenecks(onward, [edge for edge, _ in starts]):
        hooks.callback(node.register_hook(functools.partial(keep, node.name(), position)).remove)
    hooks.callback(target[0].register_prehook(lambda gradients: arrived.append(gradients[target[1]])).remove)
    is_whole = len(root_gradients) == 1 and all(
        len(inputs) == sum(child is not None for child, _ in node.next_functions) for node, inputs in onward.items()
    )
    return lambda: GradientFlow(stages, arrived[0], is_whole) if starts and arrived and arrived[0] is not None else None


def _bottlenecks(onward: dict[Node, list[int]], starts: Sequence[Edge]) -> Iterator[Edge]:
    """Yield the edges that every path to the target passes through, starting from the root."""
    incoming = Counter(node for node, _ in starts)
    width = len(starts)
    for node, inputs in reversed(onward.items()):
        width += len(inputs) - incoming[node]
        incoming.update(node.next_functions[position][0] for position in inputs)
        if width == 1:
            yield node, inputs[0]
