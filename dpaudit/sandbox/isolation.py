"""Calls any callable, and puts back its state and the random state. ``Undo`` sees to the values of tensors."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from dpaudit.core import trees
from dpaudit.core.paths import KeyPath, root
from dpaudit.core.torch_private import modules
from dpaudit.dp.emulator.backward import graph_nodes
from dpaudit.dp.emulator.fixed_draws import RandomState
from dpaudit.sandbox.objects import Snapshot, is_lazy, is_scripted
from dpaudit.virtual import machine
from dpaudit.virtual.gpus import VirtualGpus


@contextmanager
def isolated(model: Any, args: Any, kwargs: Any, has_gpu: bool) -> Iterator[Callable[[], Any]]:
    module = model if isinstance(model, nn.Module) else nn.Module()
    if is_scripted(module) or is_lazy(module):
        model = module = copy.deepcopy(model)
    snapshot = Snapshot(module, [("model", model), ("args", args), ("kwargs", kwargs)])
    with ExitStack() as stack:
        generators = [*snapshot.generators, *torch.cuda.default_generators]
        stack.callback(RandomState(torch.device("cpu"), generators).restore)
        stack.callback(snapshot.restore)
        for tensor in chain(module.parameters(), snapshot.tensors.values()):
            if tensor.requires_grad and tensor.is_leaf:
                stack.callback(setattr, tensor, "grad", tensor.grad)
        stack.enter_context(modules.eager_functions())
        args, kwargs = _with_aliases((args, kwargs))
        if not has_gpu and machine.active() is None:
            stack.enter_context(_StandIn(1))
        yield lambda: model(*args, **kwargs)


def graph_leaves(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [node.variable for node in graph_nodes(outputs) if node.name() == "torch::autograd::AccumulateGrad"]


class _StandIn(VirtualGpus):
    """Lets code that says "cuda" run without a GPU. Host and GPU count as one device."""

    def misplaced(self, *details: Any) -> None:
        pass


class _Intermediate(torch.autograd.Function):
    """The same memory as a result of the graph, which unlike a leaf may be changed in place."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.data

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return gradients


def _with_aliases(inputs: Any) -> Any:
    """New tensors over the same memory: the layout is kept, and the caller's graph stays out of reach."""
    aliases: dict[int, torch.Tensor] = {}

    def alias(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in aliases:
            leaf = value.data.requires_grad_() if value.requires_grad else value.data
            aliases[id(value)] = leaf if value.is_leaf else _Intermediate.apply(leaf)
        return aliases[id(value)]

    return trees.mapped(inputs, root(), alias)
