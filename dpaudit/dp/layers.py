"""Builds the layer table with torchinfo. No finding rests on it."""

from typing import Any

import torch
from torch import nn

from dpaudit.core.batch import Batch, chunk_rows
from dpaudit.dp.emulator.emulator import Emulator
from dpaudit.dp.wrappers import Target
from dpaudit.report.records import Layer


class _WithArguments(nn.Module):
    """A model with its arguments bound. torchinfo inspects arguments and raises on many kinds, so it is shown none."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__()
        self.model, self.call = model, lambda: model(*batch.args, **batch.kwargs)

    def train(self, mode: bool = True) -> "_WithArguments":
        """Do nothing: torchinfo sets one mode throughout, and the table is to show each layer in its own."""
        return self

    def forward(self, placeholder: torch.Tensor) -> torch.Tensor:
        self.call()
        return placeholder


def layer_table(target: Target, batch: Batch) -> tuple[Layer, ...]:
    """Return a row for each layer, with the shapes that it has on the first chunk."""
    import torchinfo  # it imports slowly, and is seldom needed

    chunk = batch.head(target.dim, len(chunk_rows(batch.size(target.dim), target.replicas)[0]))

    def summarise(emulator: Emulator) -> Any:
        moved = chunk.with_tensors(lambda _, tensor: tensor.detach().to(emulator.backing, copy=True))
        model = _WithArguments(emulator.module, moved)
        try:
            return torchinfo.summary(model, input_data=torch.zeros(1), device=emulator.backing, verbose=0, depth=4)
        finally:
            torchinfo.torchinfo.clear_cached_forward_pass()

    summary = Emulator(target, chunk, randomize_zero_weights=False).run(summarise)
    return tuple(
        Layer(
            str(layer.var_name),
            layer.class_name,
            layer.depth - 1,
            _shape(layer.input_size),
            _shape(layer.output_size),
            max(layer.num_params, 0),
        )
        for layer in summary.summary_list
        if 0 < layer.depth <= 4
    )


def _shape(sizes: Any) -> tuple[int, ...] | None:
    return tuple(sizes) if sizes and all(isinstance(size, int) for size in sizes) else None
