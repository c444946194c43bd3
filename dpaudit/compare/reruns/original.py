"""The reshuffle's first run. Each rank puts its batches, gradients, buffers and weights on a tape that is kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dpaudit.compare.events import weights
from dpaudit.compare.events.batch_data import data_key
from dpaudit.compare.events.lines import calling_owner, here
from dpaudit.compare.events.loader_facts import on_gpu
from dpaudit.compare.events.samples import SampleKeeper
from dpaudit.compare.events.tape import Writer
from dpaudit.compare.folder import Folder
from dpaudit.compare.reference.constants import is_multiple
from dpaudit.compare.rerun_evidence import Division, RerunStep
from dpaudit.compare.reruns.rerun import LoadedPass, Rerun
from dpaudit.core import frames, numerics
from dpaudit.core.session import Session
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.observe.collectives import CollectiveCall, observing_collectives
from dpaudit.observe.loaders import LoaderPass
from dpaudit.observe.training_passes import BackwardSources
from dpaudit.report.records import Location

__tracebackhide__ = True

MOST_STEPS, MOST_BYTES = 32, 2**30  # of a rank's tape; it always has two steps


class Original(Rerun):
    """Records the first steps, with the batches as the script divides them."""

    def __init__(self, folder: Folder, session: Session) -> None:
        super().__init__(folder, Division.ORIGINAL, session)
        self._tape, self._samples = Writer(folder), SampleKeeper()
        self._passes: WeakKeyDictionary[LoaderPass, LoadedPass] = WeakKeyDictionary()
        self._sources = BackwardSources()
        self._trained: weights.Tensors = {}
        self._gradient_norm = 0.0
        self._bytes = 0
        self._scaling: dict[Location | None, list[float]] = {}  # of this step: each line's divisors, or 0 for a sum

    def on_model_found(self, name: str) -> None:
        self._tape.add(("model", name), value=weights.read(self.models.tensors(name)))

    def batch_to_use(self, loader_pass: LoaderPass, loader: DataLoader[Any], loaded: Any) -> Any:
        """Write the script's batch with its samples, and return it."""
        facts = self._passes.setdefault(loader_pass, LoadedPass(self.datasets.name(loader)))
        self._tape.add(("batch", facts.dataset), facts, [loaded, self._samples.take(), on_gpu(loaded)])
        self._sources.delivered(loader_pass)
        return loaded

    def on_data_used(self, operation: str, data: list[Tensor], beside: Tensor | None) -> None:
        if self.feeds_by_hand:
            with private_modes.no_function_modes():
                self._tape.add(data_key(operation, data), value=list(data))

    def on_model_return(self, outputs: list[Tensor]) -> None:
        if not torch.is_grad_enabled():
            self._sources.evaluated()

    def on_division(self, operation: str, result: Tensor, divisor: float) -> None:
        """Note a loss or a gradient that is scaled by a multiple of the world size, but not by torch's own code."""
        is_scalar = isinstance(result, Tensor) and result.numel() == 1
        is_gradient = not is_scalar and self._tape.window.backwards and not self.is_before_backward
        is_on_the_way = is_gradient or (is_scalar and result.requires_grad)
        if is_on_the_way and is_multiple(divisor, self.membership()[1]) and calling_owner() != frames.TORCH:
            self._scaling.setdefault(here(), []).append(divisor)

    def _on_collective(self, call: CollectiveCall) -> None:
        """Note a sum or a gather on the way to the loss. Inside a model, gathers are FSDP's."""
        pools = call.operation == "all_reduce" or (call.operation == "all_gather" and not self.in_model)
        is_torchs = call.by_ddp or private_autograd.in_backward() or private_dtensor.in_pipeline()
        if pools and self.is_before_backward and not is_torchs:
            self._scaling.setdefault(here(), []).append(0)

    def _take_scaling_lines(self) -> tuple[Location | None, ...]:
        """Return the lines at which this step may depend on the world size, and forget them."""
        scaling, self._scaling = self._scaling, {}
        # Accumulation explains one division by the number of backward passes for each of them, and no second.
        backwards = self._tape.window.backwards
        explained = {backwards} if sum(divisors.count(backwards) for divisors in scaling.values()) <= backwards else ()
        lines = [line for line, divisors in scaling.items() if set(divisors).difference(explained)]
        return (*lines, *(edit.location for edit in self.facts.edits if edit.operation == "all_reduce"))

    def after_backward(self) -> None:
        super().after_backward()
        self._tape.window.backwards += 1
        self._note_training()

    def _note_training(self) -> None:
        for loader_pass in self._sources.backward():
            self._passes[loader_pass].trained = True
            self.trained_datasets.add(self._passes[loader_pass].dataset)

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._tape.window.backwards:  # a pipeline's later stages may call it out of our sight
            self._note_training()
        self._trained = self.models.trained(optimizer, self.models.tensors())
        gradients = weights.gradients(self._trained)
        with private_dispatcher.unobserved():
            self._gradient_norm = numerics.norm([gradient.to_dense() for gradient in gradients.values()])
        self._tape.add("step", value=[gradients, weights.read(self.buffers())])

    def after_step(self, optimizer: Optimizer) -> None:
        facts, window = self.facts, self._tape.window
        self._tape.add("weights", value=weights.read(self._trained))
        results, scaled_at = self.take_results(), self._take_scaling_lines()
        self.steps.append(
            RerunStep(facts.loss, self._gradient_norm, 0, tuple(self._trained), facts.backward_at, results, scaled_at)
        )
        self._trained = {}
        if not self._tape.close_window(*self.membership()):
            self.is_over = True
            return
        self._bytes += (self.folder.path / window.values).stat().st_size
        self.is_over = len(self.steps) >= MOST_STEPS or (len(self.steps) > 1 and self._bytes > MOST_BYTES)
        self.save()

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            super().running(),
            self._samples.keeping(lambda loader: not self.is_over),
            observing_collectives(self.guarded(self._on_collective)),
        ):
            yield
