"""One call of any callable, in a sandbox."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from dpaudit.core import trees
from dpaudit.core.paths import KeyPath, root
from dpaudit.sandbox.backward import graph_nodes
from dpaudit.sandbox.sandbox import Sandbox
from dpaudit.virtual import machine
from dpaudit.virtual.gpus import VirtualGpus


class ModelCall(Sandbox):
    """A sandbox that calls a module or a function with fixed arguments, on a virtual GPU if there is no real one."""

    def __init__(self, model: Any, args: Any, kwargs: Any, has_gpu: bool) -> None:
        super().__init__(
            model if isinstance(model, nn.Module) else nn.Module(),
            [("model", model), ("args", args), ("kwargs", kwargs)],
        )
        self._model, self._arguments, self._has_gpu = model, (args, kwargs), has_gpu

    def open(self, stack: ExitStack) -> None:
        super().open(stack)
        self.snapshot.start_here()
        self._arguments = _with_aliases(self._arguments)
        if not self._has_gpu and machine.active() is None:
            stack.enter_context(_LenientGpu(1))

    def __call__(self) -> Any:
        args, kwargs = self._arguments
        return (self.module if isinstance(self._model, nn.Module) else self._model)(*args, **kwargs)


def graph_leaves(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the leaf tensors that backward from the outputs would reach."""
    return [node.variable for node in graph_nodes(outputs) if node.name() == "torch::autograd::AccumulateGrad"]


class _LenientGpu(VirtualGpus):
    """Lets code that says "cuda" run without a GPU. Host and GPU count as one device."""

    def misplaced(self, *details: Any) -> None:
        pass


class _Intermediate(torch.autograd.Function):
    """Turns a leaf into a non-leaf over the same memory, which may then be changed in place."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.data

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return gradients


def _with_aliases(inputs: Any) -> Any:
    """Return the inputs as new tensors over the same memory: the layout is kept, and the caller's graph is cut off."""
    aliases: dict[int, torch.Tensor] = {}

    def alias(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in aliases:
            leaf = value.data.requires_grad_() if value.requires_grad else value.data
            aliases[id(value)] = leaf if value.is_leaf else _Intermediate.apply(leaf)
        return aliases[id(value)]

    return trees.mapped(inputs, root(), alias)
