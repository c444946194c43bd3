"""Describes the model under audit, and copies its DataParallel as it would be on a machine with GPUs."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import takewhile, zip_longest
from typing import Any

import torch
from torch import nn

from dpaudit.core.batch import Batch
from dpaudit.core.patches import Patch
from dpaudit.core.torch_private.dynamo import uncompiled

DEFAULT_REPLICAS = 2


class TakesAxes:
    """The marker base class of ``dpaudit.DataParallel``, which imports this module and cannot be imported by it."""


@dataclass(frozen=True)
class Target:
    """The module under audit, the DataParallel around it if there is one, and the replica count and dim to split by."""

    module: nn.Module
    wrapper: nn.DataParallel[Any] | None
    replicas: int
    dim: int
    dim_assumed: bool = False
    replicas_assumed: bool = False
    is_live: bool = False  # a script is running the model, and goes on with it after the audit

    def _overrides(self, *names: str) -> bool:
        """Return whether a subclass of ``nn.DataParallel`` defines one of these methods."""
        wrapper_class = nn.DataParallel if self.wrapper is None else type(self.wrapper)
        subclasses = wrapper_class.__mro__[: wrapper_class.__mro__.index(nn.DataParallel)]
        return any(name in vars(base) for base in subclasses for name in names)

    @property
    def custom_scatter(self) -> bool:
        """Whether a subclass decides how the inputs are cut."""
        return self._overrides("scatter", "forward")

    @property
    def custom_gather(self) -> bool:
        """Whether a subclass other than dpaudit's decides how the outputs are joined."""
        return self._overrides("gather", "forward") and not self.takes_axes

    @property
    def takes_axes(self) -> bool:
        """Whether it is dpaudit's DataParallel, whose scatter and gather we know."""
        return isinstance(self.wrapper, TakesAxes)


def require_module(model: Any) -> None:
    """Raise TypeError unless the model is an ``nn.Module``."""
    if not isinstance(model, nn.Module):
        hint = f": pass an instance, {model.__name__}(...)" if isinstance(model, type) else ""
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}{hint}")


def target_of(model: Any, replicas: int | None, dim: int | None) -> Target:
    """Return the target for a model. ``replicas`` and ``dim`` default to those of its DataParallel."""
    require_module(model)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("a DistributedDataParallel is audited while it trains: use wrap or watch, or pass its .module")
    wrapper = uncompiled(model)
    if not isinstance(wrapper, nn.DataParallel):
        count = replicas or max(gpus := torch.cuda.device_count(), DEFAULT_REPLICAS)
        return Target(model, None, count, dim or 0, replicas_assumed=not replicas and count != gpus)
    wrapper_dim = vars(wrapper).get("dim")
    return Target(
        wrapper.module,
        wrapper,
        replicas or max(len(wrapper.device_ids), DEFAULT_REPLICAS),
        (wrapper_dim or 0) if dim is None else dim,
        dim is None and wrapper_dim is None,
        not replicas and len(wrapper.device_ids) < DEFAULT_REPLICAS,
    )


def without_init(wrapper_class: type[nn.DataParallel[Any]], **attributes: Any) -> nn.DataParallel[Any]:
    """Return a DataParallel made without its constructor, which would look for GPUs and move the module."""
    wrapper = wrapper_class.__new__(wrapper_class)
    nn.Module.__init__(wrapper)
    vars(wrapper).update(attributes)
    return wrapper


def copy_on_devices(
    wrapper: nn.DataParallel[Any] | None, module: nn.Module, count: int, dim: int
) -> nn.DataParallel[Any]:
    """Return a copy of the wrapper, of the same class, as it would be on a machine with ``count`` GPUs."""
    twin = without_init(nn.DataParallel) if wrapper is None else without_init(type(wrapper))
    for name, value in ({} if wrapper is None else vars(wrapper)).items():
        vars(twin)[name] = value.copy() if isinstance(value, dict) else value
    twin.module, twin.dim, twin.device_ids, twin.output_device = module, dim, list(range(count)), 0
    twin.src_device_obj = torch.device("cuda", 0)
    return twin


def forward_of(twin: nn.DataParallel[Any]) -> Callable[..., Any]:
    """Return the class's forward bound to a copy. One set on the instance would still be bound to the original."""
    return functools.partial(type(twin).forward, twin)


def early_imports(wrapper_class: type) -> list[Patch]:
    """Return patches that point a subclass's ``from torch... import parallel_apply`` at the patched function."""
    original = inspect.unwrap(torch.nn.parallel.parallel_apply)
    modules = {
        inspect.getmodule(base) for base in takewhile(lambda base: base is not nn.DataParallel, wrapper_class.__mro__)
    }
    return [
        Patch(module, name, lambda _: torch.nn.parallel.parallel_apply)
        for module in filter(None, modules)
        for name, value in vars(module).items()
        if value is original
    ]


def chunks_of(inputs: Sequence[Any], kwargs: Sequence[dict[str, Any]] | None) -> list[Batch]:
    """Return each replica's arguments, from what ``parallel_apply`` is given."""
    pairs = zip_longest(inputs, kwargs or ())
    return [
        Batch(tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,), named or {})
        for args, named in pairs
    ]


class ReplicaInContext(nn.Module):
    """A replica that enters a context in its own thread."""

    def __init__(self, replica: nn.Module, context: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self.replica, self.context = replica, context

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.context():
            return self.replica(*args, **kwargs)
