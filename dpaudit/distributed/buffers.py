"""Follows the buffers that change in training, for a step or two, to see with which values they enter the loss."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.core import frames
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.distributed.evidence import Buffer, Sketch
from dpaudit.distributed.phrases import line
from dpaudit.observe import creation, digests
from dpaudit.observe.uses import Guard, TensorUse, UseTracker
from dpaudit.report.records import Location

SEARCHED_STEPS, FOLLOWED_STEPS = 4, 2
MAX_BUFFERS, MAX_FOLLOWED, MAX_READS = 256, 16, 256


class BufferLog:
    """Finds buffers that change between steps, and sketches them where they enter the autograd graph."""

    def __init__(self, guarded: Guard) -> None:
        self._guarded = guarded
        self._tracker = UseTracker(guarded)
        self._steps = self._reads = 0
        self._last_step = SEARCHED_STEPS
        self._before: dict[tuple[int, str], Sketch] = {}
        self._keys: Any = WeakIdKeyDictionary()  # of the followed buffers
        self._sources: Any = WeakIdKeyDictionary()  # for what is computed from them: the values read, by key
        self._names: dict[str, tuple[str, Location | None]] = {}
        self._written_at: dict[str, Location | None] = {}
        self._records: dict[tuple[str, int], Sketch] = {}

    def release(self) -> None:
        """Stop following the buffers."""
        self._tracker.release()

    def stepped(self, models: Iterable[nn.Module | None]) -> None:
        """After an optimizer step, look for buffers that have changed, or stop following those that were found."""
        self._steps += 1
        if self._steps > self._last_step or (self._names and self._steps < self._last_step):
            return
        if self._names:
            self.release()
            return
        layers = [
            *creation.instances_of(nn.Module),
            *(layer for model in models if model is not None for layer in model.modules()),
        ]
        # torch's own running statistics have rules of their own.
        custom_layers = {id(layer): layer for layer in layers if not type(layer).__module__.startswith("torch.")}
        named = ((layer, *pair) for layer in custom_layers.values() for pair in layer.named_buffers(recurse=False))
        with private_dispatcher.unobserved():
            readable = (
                (layer, name, tensor)
                for layer, name, tensor in named
                if private_tensors.has_readable_values(tensor) and tensor.is_floating_point()
            )
            buffers = list(islice(readable, MAX_BUFFERS))
            sketches = digests.sketches([tensor for *_, tensor in buffers])
        before, self._before = self._before, {}
        namesakes: Counter[str] = Counter()
        for (layer, name, tensor), sketch in zip(buffers, sketches, strict=True):
            self._before[id(layer), name] = sketch
            if before.get((id(layer), name), sketch) != sketch and len(self._names) < MAX_FOLLOWED:
                label, made_at = f"{type(layer).__name__}.{name}", creation.created_at(layer)
                namesakes[description := f"{label} from {line(made_at)}"] += 1
                self._keys[tensor] = key = f"{description} #{namesakes[description]}"
                self._names[key] = label, made_at
        if self._names:
            self._last_step = self._steps + FOLLOWED_STEPS
            if UseTracker.is_harmless():
                self._tracker.follow(list(self._keys), self._used)

    def exchanged(self, tensors: Iterable[torch.Tensor]) -> None:
        """Forget where these tensors came from: what a collective fills in is no longer this rank's own."""
        for tensor in tensors if self._sources else ():
            self._sources.pop(tensor, None)

    def _used(self, use: TensorUse) -> list[torch.Tensor]:
        """Carry the buffers' sketches on to the results, and return those that have no ``grad_fn`` yet."""
        results = [tensor for tensor in use.results if tensor not in self._keys]
        for tensor in use.results:
            if tensor in self._keys and use.name.endswith("_"):
                self._written_at.setdefault(self._keys[tensor], frames.here())
        if not results or use.takes_only_shape or self._reads > MAX_READS:
            return []
        sources: dict[str, Sketch] = {}
        for tensor in use.followed:
            sources |= self._sources.get(tensor, {})
            if tensor in self._keys:
                self._reads += 1
                with private_dispatcher.unobserved():
                    (sources[self._keys[tensor]],) = digests.sketches([tensor])
        for tensor in results:
            if tensor.grad_fn is None:
                self._sources[tensor] = sources
            else:
                tensor.grad_fn.register_prehook(self._guarded(partial(self._reached, self._steps, sources)))
        return [tensor for tensor in results if tensor.grad_fn is None]

    def _reached(self, step: int, sources: dict[str, Sketch], gradients: Any) -> None:
        """Record the sketches, now that backward has shown that the loss depends on them."""
        for key, sketch in sources.items():
            self._records.setdefault((key, step + 1), sketch)

    def evidence(self) -> tuple[Buffer, ...]:
        return tuple(
            Buffer(key, self._names[key][0], self._written_at.get(key) or self._names[key][1], step, sketch)
            for (key, step), sketch in list(self._records.items())
        )
