"""Names the script's weights and buffers alike in both runs, and reads and writes them unseen by the hooks."""

import gc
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
from dpaudit.observe import digests

Tensors = Mapping[str, Tensor]
Sketch = tuple[float, float]  # a tensor's projection on a fixed direction, and its norm

# The tape's keys for BatchNorm's running statistics: each rank's at a step, and rank 0's as it evaluates a model.
OWN_STATISTICS, EVALUATED_STATISTICS = "own statistics", "evaluated statistics"


def on_host(tensor: Tensor) -> Tensor:
    """Return the values as a plain CPU tensor, copied only if need be."""
    return tensor.detach().cpu().resolve_conj().as_subclass(Tensor)


def read(tensors: Tensors) -> dict[str, Tensor]:
    """Return this process's values of the tensors, or of its shards of them. They are not copied."""
    with private_dispatcher.unobserved():
        return {name: private_dtensor.local_part(tensor).detach() for name, tensor in tensors.items()}


def write(tensors: Tensors, values: Tensors) -> None:
    """Copy the values into the tensors that have the same name and shape."""
    with private_dispatcher.unobserved():
        for name, value in values.items():
            if name in tensors and tensors[name].shape == value.shape:
                with torch.inference_mode(tensors[name].is_inference()):
                    private_dtensor.local_part(tensors[name]).data.copy_(value)


def gradients(parameters: Tensors) -> dict[str, Tensor]:
    """Return this process's values of the gradients that are not None."""
    with private_dispatcher.unobserved():
        return read({name: tensor.grad for name, tensor in parameters.items() if tensor.grad is not None})


def write_gradients(parameters: Tensors, values: Tensors) -> None:
    """Give each parameter the gradient of its name, or None if there is none."""
    with private_dispatcher.unobserved():
        for name, parameter in parameters.items():
            value, gradient = values.get(name), parameter.grad
            if value is not None and gradient is not None and value.layout == gradient.layout == torch.strided:
                private_dtensor.local_part(gradient).data.copy_(value)
            elif value is None or not private_dtensor.is_sharded(parameter):
                parameter.grad = None if value is None else value.to(parameter.device)


def norms(tensors: Tensors) -> dict[str, float]:
    """Return each tensor's Euclidean norm, computed in at least float32."""
    with private_dispatcher.unobserved():
        wide = [
            tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.abs().float()
            for tensor in _dense(tensors)
        ]
        return dict(zip(tensors, map(float, private_operators.foreach_norm(wide) if wide else ()), strict=True))


def are_finite(tensors: Tensors) -> bool:
    """Return whether no element is infinite or NaN. The norm of a scaled gradient may overflow where none is."""
    with private_dispatcher.unobserved():
        return all(bool(tensor.isfinite().all()) for tensor in _dense(tensors))


def sketches(tensors: Tensors) -> dict[str, Sketch]:
    """Return each tensor's sketch. Unlike its norm, that changes when elements change places or signs."""
    with private_dispatcher.unobserved():
        return dict(zip(tensors, digests.sketches(list(_dense(tensors))), strict=True))


def _dense(tensors: Tensors) -> Iterator[Tensor]:
    return (tensor.int() if tensor.dtype == torch.bool else tensor.to_dense() for tensor in tensors.values())


def _with_values(tensors: Tensors) -> dict[str, Tensor]:
    with private_dispatcher.unobserved():
        return {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}


def _modules(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module once with its dotted prefix, as ``named_modules`` would if there were no wrappers."""
    if id(module := unwrap(module)) not in seen:
        seen.add(id(module))
        yield prefix, module
        for name, child in module.named_children():
            yield from _modules(child, f"{prefix}{name}.", seen)


def has_state(module: nn.Module) -> bool:
    """Return whether the module has any parameter or buffer."""
    return any(True for layer in module.modules() for _ in private_fsdp.own_tensors(layer))


class Models:
    """The script's models by key: the class name, with ``#2`` and so on for later ones.

    A model is a module that is part of no other. Which of its parts the script calls may depend on the devices.
    """

    def __init__(self) -> None:
        self._made: list[weakref.ref[nn.Module]] = []  # since the last look
        self._models: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._units: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # FSDP1's, which lie outside the models
        self._ddp: weakref.WeakSet[nn.parallel.DistributedDataParallel] = weakref.WeakSet()
        self._flat: dict[int, list[str]] = {}  # the names of each flat parameter's parts
        self._names: Counter[str] = Counter()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._first = ""  # the model whose tensors go by their own names
        self._last: dict[str, Sketch] = {}
        self.statistics: set[str] = set()  # BatchNorm's, which belong to the first device by design

    def __getitem__(self, name: str) -> nn.Module:
        return self._models[name]

    def made(self, module: nn.Module) -> None:
        """Note a module that has just been built, copied or unpickled."""
        self._made.append(weakref.ref(module))
        if isinstance(module, nn.parallel.DistributedDataParallel):
            self._ddp.add(module)

    def replicated(self, world_size: int, *, trainable: bool = False) -> set[int]:
        """Return the ids of the tensors that DDP keeps equal on all ranks, or of the ``trainable`` ones among them."""
        wrappers = [ddp for ddp in self._ddp if hasattr(ddp, "module") and ddp.process_group.size() == world_size]
        with private_dispatcher.unobserved():
            tensors = (tensor for ddp in wrappers for tensor in chain(ddp.parameters(), ddp.buffers()))
            return {id(tensor) for tensor in tensors if tensor.requires_grad or not trainable}

    def discover(self) -> Iterator[str]:
        """Yield the keys of the models that have appeared since the last call. Each lives until the last is yielded."""
        if any(True for model in self._new_models() for _ in model.parameters()):
            gc.collect()  # or else one run would count a model that the script has let go of, and the other not
        models, self._made = self._new_models(), []
        keys = []
        for model in models:
            class_name = private_modules.original_class_name(model)
            self._names[class_name] += 1
            keys.append(class_name if self._names[class_name] == 1 else f"{class_name}#{self._names[class_name]}")
            self._models[keys[-1]] = model
        self._first = self._first or next(iter(keys), "")
        yield from keys

    def _new_models(self) -> list[nn.Module]:
        """Return the living modules with state that were made since the last look, and are part of no other."""
        made = list({id(module): module for ref in self._made if (module := ref()) is not None}.values())
        self._units.update(module for module in made if unwrap(module) is not module and private_fsdp.is_unit(module))
        if not (made := [module for module in made if unwrap(module) is module and has_state(module)]):
            return []
        known = list(self._models.values())
        parts = {id(part) for owner in (*made, *known) for path, part in _modules(owner, "", set()) if path}
        parts.update(map(id, known))
        return [module for module in made if id(module) not in parts]

    def tensors(self, only: str | None = None, *, gathered: bool = False) -> dict[str, Tensor]:
        """Return the weights and buffers of all models, or ``only`` of one, by name.

        Under FSDP these are the shards, or with ``gathered`` whatever it has gathered from them for now.
        """
        by_id: dict[int, tuple[str, Tensor]] = {}
        held = private_fsdp.sharded_parameters(chain(self._units, *(root.modules() for root in self._models.values())))
        shards = None if gathered or not held else private_fsdp.by_layer(held)
        for model, root in list(self._models.items()):
            if only not in (None, model):
                continue
            for prefix, module in _modules(root, "" if model == self._first else f"{model}.", set()):
                for name, tensor in private_fsdp.own_tensors(module, shards):
                    by_id.setdefault(id(tensor), (prefix + name, tensor))
                    if isinstance(module, private_modules.BatchNorm) and not isinstance(tensor, nn.Parameter):
                        self.statistics.add(prefix + name)
        self._flat = {}
        for part in (part for part in held if part.trained_as is not part.shard and id(part.shard) in by_id):
            self._flat.setdefault(id(part.trained_as), []).append(by_id[id(part.shard)][0])
        return _with_values(dict(by_id.values()))

    def within(self, parts: Iterable[nn.Module], tensors: Tensors) -> dict[str, Tensor]:
        """Return those of the tensors that belong to these modules."""
        layers = [layer for part in parts for layer in part.modules()]
        shards = private_fsdp.by_layer(private_fsdp.sharded_parameters(layers))
        ids = {id(tensor) for layer in layers for _, tensor in private_fsdp.own_tensors(layer, shards)}
        return {name: tensor for name, tensor in tensors.items() if id(tensor) in ids}

    def running_statistics(self, tensors: Tensors) -> dict[str, Tensor]:
        """Return those of the tensors that are BatchNorm's running means and variances."""
        with private_dispatcher.unobserved():
            return {
                name: tensor
                for name, tensor in tensors.items()
                if name in self.statistics and tensor.is_floating_point()
            }

    def trained(self, optimizer: Optimizer, tensors: Tensors) -> dict[str, Tensor]:
        """Return the optimizer's parameters, by their names in ``tensors``. A flat parameter gives its parts."""
        number = self._optimizers.setdefault(optimizer, len(self._optimizers))
        names = {id(tensor): name for name, tensor in tensors.items()}
        parameters: list[Any] = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        trained: dict[str, Tensor] = {}
        for position, parameter in enumerate(parameters):
            parts = {name: tensors[name] for name in self._flat.get(id(parameter), ()) if name in tensors}
            trained |= parts or {names.get(id(parameter), f"optimizer {number + 1}'s tensor {position}"): parameter}
        return _with_values(trained)

    def changed(self, values: Tensors) -> tuple[dict[str, Sketch], list[str]]:
        """Return the sketches of these values, and the names of those that have changed since the last call."""
        now = sketches(values)
        names = [name for name, sketch in now.items() if self._last.get(name) != sketch]
        self._last |= now
        return now, names
