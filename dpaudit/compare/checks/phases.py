"""Tells the reference's training from its evaluations, and marks each tensor with the one that it comes from."""

from typing import Any

import torch
from torch import Tensor, nn

from dpaudit.compare.checks import evaluations
from dpaudit.compare.checks.evaluations import EVALUATION, TRAINING, Evaluations
from dpaudit.compare.events.batch_data import tensors_of
from dpaudit.compare.events.reported_numbers import CONVERSIONS, FORMATS
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.compare.reference.row_order import BatchLayout
from dpaudit.core import trees
from dpaudit.observe.loaders import LoaderPass


class Phases:
    """Knows whether the script trains or evaluates, and tells the ``Evaluations`` what it does in either."""

    def __init__(self, state: ReplayState, all_evaluations: Evaluations) -> None:
        self._state, self._evaluations = state, all_evaluations
        self._source = TRAINING  # of the running model's outputs
        self._training_batch_step = 0  # the latest step before which a loader gave a batch to train on
        self._evaluation_batch_step = 0  # the same for a batch to evaluate
        self._evaluated_layout: BatchLayout | None = None  # of the latest batch that a loader gave to evaluate
        self._trained_on: list[BatchLayout] = []  # the batches of this window's backward passes
        self._loaded: list[BatchLayout] = []  # this window's training batches, which may all come before a backward

    @property
    def is_training(self) -> bool:
        """Whether what is computed now may go into a backward pass of this window."""
        return torch.is_grad_enabled() and self._state.backwards < self._state.expected_backwards

    def is_evaluating(self, in_model: bool) -> bool:
        """Return whether what is computed now belongs to an evaluation."""
        if in_model:
            return self._source == EVALUATION
        return not (self.is_training or self._training_batch_step == self._state.step)

    def on_training_batch(self, batch: Any) -> None:
        """Note a batch from a loader that the ranks train on."""
        evaluations.mark(tensors_of(batch), TRAINING)
        self._training_batch_step = self._state.step
        self._loaded.append(self._state.batch.layout)

    def on_evaluation_batch(self, loader_pass: LoaderPass, length: int) -> None:
        """Note a batch from any other loader, which has ``length`` of them."""
        self._evaluation_batch_step, self._evaluated_layout = self._state.step, self._state.batch.layout
        self._evaluations.delivered(loader_pass, length)

    def enter_model(self, model: nn.Module, inputs: list[Tensor], data: list[Tensor]) -> bool:
        """Note the start of an outermost forward, and return whether it is an evaluation's."""
        is_trained = self.is_training and model.training
        if is_trained:
            self._evaluations.on_training_use(inputs)
        if is_trained or evaluations.source_of(inputs) == TRAINING or not self._evaluations.is_evaluation(model):
            self._source = TRAINING
            return False
        self._source = EVALUATION
        if self._evaluation_batch_step != self._state.step:
            self._evaluations.on_manual_batch(data)
        self._evaluations.on_input(data)
        return True

    def leave_model(self, outputs: list[Tensor]) -> None:
        """Mark the outputs of an outermost forward."""
        evaluations.mark(outputs, self._source)
        if self._source == EVALUATION:
            self._evaluations.on_output(outputs)

    def on_operation(
        self, operation: str, operands: list[Tensor], written: list[Tensor], result: Any, in_model: bool
    ) -> None:
        """Pass the operands' mark on to the result, or note the values that leave torch."""
        if in_model and self._source == TRAINING:
            return
        if operation in CONVERSIONS and operands:
            self._evaluations.on_converted(operands[0], operation in FORMATS)
        elif source := evaluations.source_of(operands) or (EVALUATION if in_model else None):
            if source == TRAINING and isinstance(result, Tensor) and result.requires_grad:
                self._evaluations.on_training_use(operands)
            is_gather_collective = "gather" in operation and operation != "gather"  # its outputs are among its operands
            results = written or trees.tensors_in([result])
            if source == EVALUATION and not in_model:
                evaluated = [operand for operand in operands if evaluations.source_of([operand])]
                is_slicing = operation == "__getitem__" and len(operands) == 1
                self._evaluations.picked.on_operation(evaluated, results, is_slicing)
            evaluations.mark(operands if is_gather_collective else results, source)

    def after_backward(self) -> None:
        """Count the latest batch as trained on, unless it has been or is an evaluation's."""
        latest = self._state.batch.layout
        if not any(layout is latest for layout in (*self._trained_on[-1:], self._evaluated_layout)):
            self._trained_on.append(latest)

    def take_trained_samples(self) -> int:
        """Return the number of samples in this window's backward passes, and forget them."""
        counts = self._trained_on, self._loaded[: self._state.backwards]
        self._trained_on, self._loaded = [], []
        return max(sum(sum(layout.sizes) for layout in layouts) for layouts in counts)
