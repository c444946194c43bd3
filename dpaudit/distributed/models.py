"""Observes one model on one rank, however it is made parallel: its calls, its batches and its weights."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dpaudit.core import frames, trees
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import dynamo as private_dynamo
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.distributed import pass_log, shards, weight_log
from dpaudit.distributed.evidence import BatchNormLayer, Model, NamedPart, pack
from dpaudit.distributed.loader_log import PassLogs
from dpaudit.observe import creation, digests, loaders
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.report.records import Call

MAX_CALL_SIGNATURES = 16  # of a model; further calls are counted together
MAX_NAMES = 8


class CallCounter:
    """Counts a model's calls by signature: the training flag, and the inputs' shapes and dtypes."""

    def __init__(self, blank: Call) -> None:
        self._blank = blank
        self._calls: dict[Hashable, Call] = {}
        self._counts: Counter[Hashable] = Counter()
        self._new: Hashable = None

    def began(self, tensors: dict[KeyPath, torch.Tensor], training: bool) -> None:
        """Count a call with these input tensors."""
        key: Hashable = (
            training,
            *((path, tensor.is_nested or tensor.shape, tensor.dtype) for path, tensor in tensors.items()),
        )
        self._new = None
        if key not in self._calls:
            if len(self._calls) < MAX_CALL_SIGNATURES:
                self._new = key
                self._calls[key] = replace(self._blank, inputs=shards.records(tensors), training=training)
            else:
                self._calls.setdefault(key := training, replace(self._blank, training=training))
        self._counts[key] += 1

    def returned(self, output: Any) -> None:
        """Record the output's shapes, if this was the first call with its signature."""
        if self._new:
            outputs = shards.records(trees.tensors(output, OUTPUT))
            self._calls[self._new] = replace(self._calls[self._new], outputs=outputs)

    def evidence(self) -> list[Call]:
        return [replace(call, count=self._counts[key]) for key, call in list(self._calls.items()) if self._counts[key]]


class ModelObserver:
    """Base class of ``DdpObserver`` and ``UnwrappedObserver``, which gathers a ``Model`` record."""

    def __init__(self, module: nn.Module, facts: Model, passes: PassLogs, dim: int = 0) -> None:
        self.name = facts.name
        self.facts = facts
        self.module: Callable[[], nn.Module | None] = weakref.ref(module)
        self.weights = weight_log.WeightLog()
        self.calls = CallCounter(
            Call(self.name, rank=dist.get_rank(), runner="ddp", replicas=dist.get_world_size(), dim=dim)
        )
        self.syncs = 0
        self.forwards = 0  # since the optimizer's last step
        self.samples = 0  # in the latest training forward
        self.is_inspected = False  # whether the current step is one that is looked at closely
        self.in_forward = False
        self._passes = passes
        self._thread = threading.get_ident()
        self._feeds: list[tuple[tuple[pass_log.PassLog, int], torch.Size]] = []
        self._inputs: list[int] = []  # digests of the latest forward's rows
        self._batches: list[list[int]] = []
        self._norms: dict[int, BatchNormLayer] = {}  # by the layer's id

    def close(self) -> None:
        """Remove what was hooked into the model."""

    def conclude(self) -> None:
        """Record the last weights, as the job ends without an error."""
        self.weights.conclude()

    def check_reduction(self, certain: bool) -> None:
        """Record gradients that the last backward left unreduced. Call it outside backward.

        It is not ``certain`` while a further backward could still reach them.
        """

    def collective(self, call: CollectiveCall) -> None:
        """Note a collective that is not DDP's own."""

    @property
    def is_model(self) -> bool:
        """Whether it counts as a model. A module in no wrapper does only once an optimizer has stepped it."""
        return self.facts.kind != "plain" or self.weights.steps > 0

    @property
    def awaits_backward(self) -> bool:
        """Whether an inspected step is between its forward and its backward."""
        return self.is_inspected and self.forwards > 0

    def parameters(self) -> list[shards.Parameter]:
        """Return the model's parameters, under the names that they have without wrappers."""
        module = self.module()
        named = module.named_parameters() if module is not None else ()
        return [shards.Parameter(private_modules.unwrapped_name(name), value, None) for name, value in named]

    def trainable(self) -> list[shards.Parameter]:
        """Return the parameters that need a gradient."""
        return [parameter for parameter in self.parameters() if parameter.trained_as.requires_grad]

    def copies(self) -> list[tuple[str, shards.Parameter]]:
        """Return (replica group, parameter) for each trainable parameter that other ranks hold too."""
        return [("", parameter) for parameter in self.trainable()]

    def sketch(
        self, syncs: int, steps_since_sync: int, optimizer: torch.optim.Optimizer | None = None
    ) -> list[shards.Parameter]:
        """Add a sketch of the replicated parameters to the weight log, and return those parameters."""
        copies = self.copies()
        self.weights.add(
            [(copy, parameter.name, parameter.value) for copy, parameter in copies], syncs, steps_since_sync, optimizer
        )
        return [parameter for _, parameter in copies]

    def before_forward(self, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Count the call and, with gradients enabled, note which batches it takes."""
        self._thread = threading.get_ident()
        self.in_forward, self.is_inspected = True, False
        self._passes.model_ran()
        if self.facts.is_stage is None:
            self.facts = replace(self.facts, is_stage=private_dtensor.in_pipeline())
        with private_modes.no_function_modes():
            tensors = trees.call_tensors(args, kwargs)
            self.calls.began(tensors, (wrapper if (module := self.module()) is None else module).training)
            shape = next(
                (tensor.shape for tensor in tensors.values() if not tensor.is_nested and tensor.ndim), torch.Size()
            )
        if not torch.is_grad_enabled():
            return
        self.forwards += 1
        self.samples = shape[0] if shape else 0
        self.is_inspected = weight_log.is_due(self.syncs + 1)
        # An earlier forward that no backward followed was an evaluation, unless it was on the same batch.
        batches = [(log, log.batches) for log in self._passes.feeding()]
        self._feeds = [feed for feed in self._feeds[-16:] if feed[0] in batches] + [(batch, shape) for batch in batches]
        if self.syncs < pass_log.MAX_DIGESTED_BATCHES and sum(map(len, self._batches)) < pass_log.MAX_ROWS:
            self._digest_inputs(args, kwargs)

    def _digest_inputs(self, args: Any, kwargs: Any) -> None:
        if self.facts.forward_at is None:
            self.facts = replace(self.facts, forward_at=frames.here())
        with private_dispatcher.unobserved():
            parts = loaders.columns((args, kwargs))
            self._inputs = digests.row_digests(parts, len(parts[0])) if parts else []

    def after_forward(self, wrapper: Any, output: Any) -> None:
        """Record the output, and list the batch norm layers if compilation hides their kernels."""
        self.in_forward = False
        self.calls.returned(output)
        module = self.module()
        if self.is_inspected and not self._norms and module is not None and private_dynamo.hides_kernels(module):
            for name, layer in module.named_modules():
                if private_modules.uses_local_batch_statistics(layer):
                    self._norms[id(layer)] = BatchNormLayer(
                        private_modules.unwrapped_name(name), creation.created_at(layer), self.samples
                    )

    def backward_began(self) -> None:
        """Count the batches of the forwards since the last backward as trained on."""
        for (log, _), shape in self._feeds:
            log.fed(self.name, shape)
        if self._inputs and [self._inputs] != self._batches[-1:]:  # some methods run one batch twice
            self._batches.append(self._inputs[: pass_log.MAX_ROWS])
        self._feeds, self._inputs = [], []

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Count a step of an optimizer that trains this model, and sketch the weights if that is due."""
        self.forwards = 0
        ends_epoch = any(log.loader_pass.used_up for log in self._passes.feeding())
        if self.facts.kind != "ddp":  # which probes in backward, also on a rank that takes no step
            self.weights.probe(self.syncs)
        if (steps_since_sync := self.weights.before_step(self.syncs, ends_epoch)) is None:
            return
        unmanaged = self.unmanaged(self.sketch(self.syncs, steps_since_sync, optimizer))
        self.facts = replace(self.facts, stepped_at=frames.here(), unmanaged=tuple(unmanaged))

    def is_copied_in(self, optimizer: torch.optim.Optimizer) -> bool:
        """Return whether an optimizer that has none of the model's parameters trains a copy of them."""
        return False

    def note_copies(self, optimizer: torch.optim.Optimizer) -> None:
        """Record the size of that optimizer's copy."""

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Note that an optimizer, of this model or another, has taken a step."""

    def unmanaged(self, copied: list[shards.Parameter]) -> list[NamedPart]:
        """Return those of the replicated parameters whose gradients torch may not be averaging."""
        return []

    def normalised(self, shape: torch.Size) -> None:
        """Record the input of a batch norm layer. Its largest batch counts, as an epoch's last may be short."""
        layer = next((layer for layer, _ in frames.methods(frames.outwards(), nn.Module)), None)
        if (known := self._norms.get(id(layer))) is None:
            name = next((name for name, _ in self._running_layers()), "")
            made_at = creation.created_at(layer) if isinstance(layer, private_modules.BatchNorm) else None
            known = BatchNormLayer(private_modules.unwrapped_name(name), made_at or frames.here(), 0)
        if shape[0] > known.samples:
            self._norms[id(layer)] = replace(known, samples=shape[0], shape=tuple(shape))

    def _running_layers(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and the caller's frame of each of the model's running layers, innermost first."""
        module = self.module()
        names = {id(layer): name for name, layer in (module.named_modules() if module is not None else ())}
        for layer, frame in frames.methods(frames.outwards(), nn.Module):
            if id(layer) in names:
                yield names[id(layer)], frame.f_back

    def evidence(self) -> Model:
        """Return the record of the model so far."""
        batches, norms = list(self._batches), list(self._norms.values())
        return replace(
            self.facts,
            syncs=self.syncs,
            weights=self.weights.evidence(),
            last_weights=self.weights.last,
            norm=min(norms, key=lambda norm: norm.size, default=None),
            norms=len(norms),
            rows=pack(row for rows in batches for row in rows),
            batches=len(set(map(tuple, batches))),
        )
