"""Records the line of the user's code that made each module, parameter, loader, sampler and optimizer."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch.nn.modules import module as modules
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.core import frames
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.observe.draws import observing_seeds
from dpaudit.report.records import Location

T = TypeVar("T")

_created: Any = WeakIdKeyDictionary()
_seeded: Any = WeakIdKeyDictionary()
# torch refuses to swap a parameter that has a weak reference, as to() does with DTensors. So it goes by its layer.
_layers: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()  # by the parameter's id
_parameters: Any = WeakIdKeyDictionary()  # for each layer, the sites by name


def created_at(instance: object) -> Location | None:
    """Return the line that made this object, or None if that was not seen."""
    if isinstance(instance, torch.Tensor):
        return frames.location(_registered_at(instance))
    return frames.location(_created.get(instance)) if hasattr(instance, "__weakref__") else None


def _registered_at(parameter: object) -> frames.Site | None:
    """Return where a parameter was first assigned to its layer."""
    if (layer := _layers.get(id(parameter))) is None:
        return None
    names = (name for name, candidate in layer.named_parameters(recurse=False) if candidate is parameter)
    return _parameters[layer].get(next(names, None))


def seeded_before(layer: object) -> Location | None:
    """Return the line that last seeded torch's generator before the layer made its first parameter."""
    return frames.location(_seeded.get(layer))


def instances_of(cls: type[T]) -> list[T]:
    """Return the recorded objects of this class that are still alive, oldest first."""
    return [instance for instance in list(_created) if issubclass(type(instance), cls)]


def _note(*instances: object) -> None:
    if not torch.compiler.is_compiling():
        site = frames.current_site()
        for instance in instances:
            if hasattr(instance, "__weakref__"):
                _created.setdefault(instance, site)


def _initialised(result: None, instance: object, /, *args: Any, **kwargs: Any) -> None:
    # A loader's iterator does not know the loader, so its samplers stand for it.
    _note(*(vars(instance).get(part) for part in ("sampler", "batch_sampler")), instance)


def recording_loaders() -> patched:
    """Return a block that remembers the line that makes each loader and distributed sampler."""
    return patched(Patch(cls, "__init__", notifying(after=_initialised)) for cls in (DataLoader, DistributedSampler))


@contextmanager
def recording_creation() -> Iterator[None]:
    """Remember the line that makes each module, parameter, loader, distributed sampler and optimizer."""
    seeds: deque[frames.Site] = deque(maxlen=1)

    def has_parameter(layer: torch.nn.Module, name: str, parameter: object) -> None:
        if torch.compiler.is_compiling():
            return
        _note(layer)
        if _registered_at(parameter) is None:
            _parameters.setdefault(layer, {})[name] = frames.current_site()
            _layers[id(parameter)] = layer
        if seeds:
            _seeded.setdefault(layer, seeds[0])

    def has_part(owner: object, name: str, part: object) -> None:
        _note(part, owner if name in private_modules.WRAPPED else None)

    with ExitStack() as stack:
        stack.enter_context(modules.register_module_parameter_registration_hook(has_parameter))
        stack.enter_context(modules.register_module_buffer_registration_hook(lambda owner, _, new: _note(owner)))
        stack.enter_context(modules.register_module_module_registration_hook(has_part))
        stack.enter_context(observing_seeds(lambda: seeds.append(frames.current_site())))
        stack.enter_context(recording_loaders())
        stack.enter_context(patched([Patch(torch.optim.Optimizer, "__init__", notifying(after=_initialised))]))
        yield
