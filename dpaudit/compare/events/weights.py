"""The script's weights and buffers, by names that are the same in both runs. They are read and written only here."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import fsdp as private_fsdp
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.core.torch_private import operators as private_operators
from dpaudit.core.unwrapping import unwrap

Tensors = Mapping[str, Tensor]


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().resolve_conj().as_subclass(Tensor)


def read(tensors: Tensors) -> dict[str, Tensor]:
    """This process's values, not copied."""
    with private_dispatcher.unobserved():
        return {name: private_dtensor.local_part(tensor).detach() for name, tensor in tensors.items()}


def write(tensors: Tensors, values: Tensors) -> None:
    with private_dispatcher.unobserved():
        for name, value in values.items():
            if name in tensors and tensors[name].shape == value.shape:
                with torch.inference_mode(tensors[name].is_inference()):
                    private_dtensor.local_part(tensors[name]).data.copy_(value)


def gradients(parameters: Tensors) -> dict[str, Tensor]:
    with private_dispatcher.unobserved():
        return read({name: tensor.grad for name, tensor in parameters.items() if tensor.grad is not None})


def write_gradients(parameters: Tensors, values: Tensors) -> None:
    with private_dispatcher.unobserved():
        for name, parameter in parameters.items():
            value, own = values.get(name), parameter.grad
            if value is not None and own is not None and value.layout == own.layout == torch.strided:
                private_dtensor.local_part(own).data.copy_(value)
            elif value is None or not private_dtensor.is_sharded(parameter):
                parameter.grad = None if value is None else value.to(parameter.device)


def norms(tensors: Tensors) -> dict[str, float]:
    with private_dispatcher.unobserved():
        wide = [one if one.dtype in (torch.float32, torch.float64) else one.abs().float() for one in _dense(tensors)]
        return dict(zip(tensors, map(float, private_operators.foreach_norm(wide) if wide else ()), strict=True))


def _dense(tensors: Tensors) -> Iterator[Tensor]:
    return (one.int() if one.dtype == torch.bool else one.to_dense() for one in tensors.values())


def _with_values(tensors: Tensors) -> dict[str, Tensor]:
    with private_dispatcher.unobserved():
        return {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}


def _modules(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(module := unwrap(module)) not in seen:
        seen.add(id(module))
        yield prefix, module
        for name, child in module.named_children():
            yield from _modules(child, f"{prefix}{name}.", seen)


def has_state(module: nn.Module) -> bool:
    return any(True for one in module.modules() for _ in private_fsdp.own_tensors(one))


class Models:
    """A model is a module that is part of no other. Which of its parts the script calls may depend on the devices."""

    def __init__(self) -> None:
        self._made: list[weakref.ref[nn.Module]] = []  # since the last look
        self._models: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._units: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # FSDP1's, which lie outside the models
        self._flat: dict[int, list[str]] = {}  # the names of each flat parameter's parts
        self._names: Counter[str] = Counter()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._first = ""  # the model whose tensors go by their own names
        self._last: dict[str, float] = {}
        self.statistics: set[str] = set()  # BatchNorm's, which belong to the first device by design

    def __getitem__(self, name: str) -> nn.Module:
        return self._models[name]

    def made(self, module: nn.Module) -> None:
        self._made.append(weakref.ref(module))

    def discover(self) -> list[str]:
        """The names of the models that have appeared."""
        made = [module for ref in self._made if (module := ref()) is not None]
        self._units.update(module for module in made if unwrap(module) is not module and private_fsdp.is_unit(module))
        made = [module for module in made if unwrap(module) is module]
        self._made = []
        if not (made := [module for module in made if has_state(module)]):
            return []
        owners = [*made, *self._models.values()]
        parts = {id(part) for owner in owners for path, part in _modules(owner, "", set()) if path}
        new = []
        for module in made:
            if id(module) not in parts and not any(module is known for known in self._models.values()):
                kind = private_modules.original_class_name(module)
                self._names[kind] += 1
                new.append(kind if self._names[kind] == 1 else f"{kind}#{self._names[kind]}")
                self._models[new[-1]] = module
        self._first = self._first or next(iter(new), "")
        return new

    def tensors(self, only: str | None = None, *, gathered: bool = False) -> dict[str, Tensor]:
        """FSDP's shards, or else whatever it has ``gathered`` from them for now."""
        found: dict[int, tuple[str, Tensor]] = {}
        held = private_fsdp.held_by(chain(self._units, *(root.modules() for root in self._models.values())))
        shards = None if gathered or not held else private_fsdp.by_layer(held)
        for model, root in list(self._models.items()):
            for prefix, module in (
                _modules(root, "" if model == self._first else f"{model}.", set()) if only in (None, model) else ()
            ):
                for name, tensor in private_fsdp.own_tensors(module, shards):
                    found.setdefault(id(tensor), (prefix + name, tensor))
                    if isinstance(module, private_modules.BatchNorm) and not isinstance(tensor, nn.Parameter):
                        self.statistics.add(prefix + name)
        self._flat = {}
        for one in (one for one in held if one.trained_as is not one.shard and id(one.shard) in found):
            self._flat.setdefault(id(one.trained_as), []).append(found[id(one.shard)][0])
        return _with_values(dict(found.values()))

    def within(self, parts: Iterable[nn.Module], tensors: Tensors) -> dict[str, Tensor]:
        """Those of the tensors that belong to these modules."""
        layers = [layer for part in parts for layer in part.modules()]
        shards = private_fsdp.by_layer(private_fsdp.held_by(layers))
        own = {id(tensor) for layer in layers for _, tensor in private_fsdp.own_tensors(layer, shards)}
        return {name: tensor for name, tensor in tensors.items() if id(tensor) in own}

    def trained(self, optimizer: Optimizer, tensors: Tensors) -> dict[str, Tensor]:
        number = self._optimizers.setdefault(optimizer, len(self._optimizers))
        names = {id(tensor): name for name, tensor in tensors.items()}
        parameters: list[Any] = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        found: dict[str, Tensor] = {}
        for at, parameter in enumerate(parameters):
            parts = {name: tensors[name] for name in self._flat.get(id(parameter), ()) if name in tensors}
            found |= parts or {names.get(id(parameter), f"optimizer {number + 1}'s tensor {at}"): parameter}
        return _with_values(found)

    def changed(self, values: Tensors) -> tuple[dict[str, float], list[str]]:
        """Their norms, and the names of those whose norm is not what it was at the last call."""
        now = norms(values)
        names = [name for name, norm in now.items() if self._last.get(name) != norm]
        self._last |= now
        return now, names
