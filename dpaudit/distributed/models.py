"""One model on one rank, however it is made parallel: its calls, its batches and its weights."""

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
from dpaudit.distributed.evidence import Model, Named, Norm, pack
from dpaudit.observe import creation, digests, loaders
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.report.records import Call

MOST_KINDS = 16  # of call; the rest are counted together
MOST_NAMES = 8


class Calls:
    """The kinds of call of a model, counted."""

    def __init__(self, blank: Call) -> None:
        self._blank = blank
        self._kinds: dict[Hashable, Call] = {}
        self._counts: Counter[Hashable] = Counter()
        self._new: Hashable = None

    def began(self, tensors: dict[KeyPath, torch.Tensor], training: bool) -> None:
        key: Hashable = (training, *((path, t.is_nested or t.shape, t.dtype) for path, t in tensors.items()))
        self._new = None
        if key not in self._kinds:
            if len(self._kinds) < MOST_KINDS:
                self._new = key
                self._kinds[key] = replace(self._blank, inputs=shards.records(tensors), training=training)
            else:
                self._kinds.setdefault(key := training, replace(self._blank, training=training))
        self._counts[key] += 1

    def returned(self, output: Any) -> None:
        if self._new:
            outputs = shards.records(trees.tensors(output, OUTPUT))
            self._kinds[self._new] = replace(self._kinds[self._new], outputs=outputs)

    def evidence(self) -> list[Call]:
        return [replace(call, count=self._counts[key]) for key, call in list(self._kinds.items()) if self._counts[key]]


class ModelObserver:
    def __init__(self, module: nn.Module, facts: Model, passes: pass_log.PassLogs, dim: int = 0) -> None:
        self.name = facts.name
        self.facts = facts
        self.module: Callable[[], nn.Module | None] = weakref.ref(module)
        self.weights = weight_log.WeightLog()
        self.calls = Calls(Call(self.name, rank=dist.get_rank(), runner="ddp", replicas=dist.get_world_size(), dim=dim))
        self.syncs = 0
        self.forwards = 0  # since the optimizer's last step
        self.samples = 0  # in the latest training forward
        self.studied = False  # whether the current step is one that is looked at closely
        self.in_forward = False
        self._passes = passes
        self._thread = threading.get_ident()
        self._feeds: list[tuple[tuple[pass_log.PassLog, int], torch.Size]] = []
        self._inputs: list[int] = []  # digests of the latest forward's rows
        self._batches: list[list[int]] = []
        self._norms: dict[int, Norm] = {}  # by the layer's id

    def close(self) -> None:
        """Remove what was hooked into the model."""

    def check_reduction(self, certain: bool) -> None:
        """Called outside backward: has the last one left the averaging of the gradients unfinished?"""

    def collective(self, call: CollectiveCall) -> None:
        """The script makes a collective of its own."""

    @property
    def is_model(self) -> bool:
        """A module in no wrapper is taken for one only once it is trained."""
        return self.facts.kind != "plain" or self.weights.steps > 0

    @property
    def awaits_backward(self) -> bool:
        return self.studied and self.forwards > 0

    def parameters(self) -> list[shards.Parameter]:
        module = self.module()
        named = module.named_parameters() if module is not None else ()
        return [shards.Parameter(private_modules.own_name(name), value, None) for name, value in named]

    def trainable(self) -> list[shards.Parameter]:
        return [one for one in self.parameters() if one.trained_as.requires_grad]

    def copies(self) -> list[tuple[str, shards.Parameter]]:
        """The trainable parameters that other ranks have too, each after what those ranks have in common."""
        return [("", one) for one in self.trainable()]

    def sketch(self, syncs: int, since: int, optimizer: torch.optim.Optimizer | None = None) -> list[shards.Parameter]:
        copies = self.copies()
        self.weights.add([(copy, one.name, one.value) for copy, one in copies], syncs, since, optimizer)
        return [one for _, one in copies]

    def before_forward(self, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._thread = threading.get_ident()
        self.in_forward, self.studied = True, False
        self._passes.model_ran()
        if self.facts.is_stage is None:
            self.facts = replace(self.facts, is_stage=private_dtensor.in_pipeline())
        with private_modes.no_function_modes():
            tensors = trees.call_tensors(args, kwargs)
            self.calls.began(tensors, (wrapper if (module := self.module()) is None else module).training)
            shape = next((t.shape for t in tensors.values() if not t.is_nested and t.ndim), torch.Size())
        if not torch.is_grad_enabled():
            return
        self.forwards += 1
        self.samples = shape[0] if shape else 0
        self.studied = weight_log.is_due(self.syncs + 1)
        # An earlier forward that no backward followed was an evaluation, unless it was on the same batch.
        batches = [(log, log.batches) for log in self._passes.feeding()]
        self._feeds = [feed for feed in self._feeds[-16:] if feed[0] in batches] + [(batch, shape) for batch in batches]
        if self.syncs < pass_log.MOST_DIGESTED_BATCHES and sum(map(len, self._batches)) < pass_log.MOST_ROWS:
            self._digest_inputs(args, kwargs)

    def _digest_inputs(self, args: Any, kwargs: Any) -> None:
        if self.facts.forward_at is None:
            self.facts = replace(self.facts, forward_at=frames.here())
        with private_dispatcher.unobserved():
            parts = loaders.columns((args, kwargs))
            self._inputs = digests.row_digests(parts, len(parts[0])) if parts else []

    def after_forward(self, wrapper: Any, output: Any) -> None:
        self.in_forward = False
        self.calls.returned(output)
        module = self.module()
        if self.studied and not self._norms and module is not None and private_dynamo.hides_kernels(module):
            for name, layer in module.named_modules():
                if private_modules.uses_batch(layer):
                    self._norms[id(layer)] = Norm(
                        private_modules.own_name(name), creation.created_at(layer), self.samples
                    )

    def backward_began(self) -> None:
        for (log, _), shape in self._feeds:
            log.fed(self.name, shape)
        if self._inputs and [self._inputs] != self._batches[-1:]:  # some methods run one batch twice
            self._batches.append(self._inputs[: pass_log.MOST_ROWS])
        self._feeds, self._inputs = [], []

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.forwards = 0
        if (since := self.weights.before_step(self.syncs)) is None:
            return
        unmanaged = self.unmanaged(self.sketch(self.syncs, since, optimizer))
        self.facts = replace(self.facts, stepped_at=frames.here(), unmanaged=tuple(unmanaged))

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer, of this model or another, has taken a step."""

    def unmanaged(self, copied: list[shards.Parameter]) -> list[Named]:
        """Those whose gradients torch may not be averaging."""
        return []

    def normalised(self, shape: torch.Size) -> None:
        """Batch statistics are being taken. A layer's largest batch counts, as an epoch's last may be short."""
        layer = next((layer for layer, _ in frames.methods(frames.outwards(), nn.Module)), None)
        if (known := self._norms.get(id(layer))) is None:
            name = next((name for name, _ in self._running_layers()), "")
            made_at = creation.created_at(layer) if isinstance(layer, private_modules.BatchNorm) else None
            known = Norm(private_modules.own_name(name), made_at or frames.here(), 0)
        if shape[0] > known.samples:
            self._norms[id(layer)] = replace(known, samples=shape[0], shape=tuple(shape))

    def _running_layers(self) -> Iterator[tuple[str, Any]]:
        """The model's layers that are on the stack, innermost first: each one's name, and its caller's frame."""
        module = self.module()
        names = {id(layer): name for name, layer in (module.named_modules() if module is not None else ())}
        for layer, frame in frames.methods(frames.outwards(), nn.Module):
            if id(layer) in names:
                yield names[id(layer)], frame.f_back

    def evidence(self) -> Model:
        batches, norms = list(self._batches), list(self._norms.values())
        return replace(
            self.facts,
            syncs=self.syncs,
            weights=self.weights.evidence(),
            norm=min(norms, key=lambda norm: norm.size, default=None),
            norms=len(norms),
            rows=pack(row for rows in batches for row in rows),
            batches=len(set(map(tuple, batches))),
        )
