"""What is audited: a module, the DataParallel around it if there is one, and the settings that apply."""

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
    """Marks ``dpaudit.DataParallel``, which is built on this module."""


@dataclass(frozen=True)
class Target:
    module: nn.Module
    wrapper: nn.DataParallel[Any] | None
    replicas: int
    dim: int
    dim_assumed: bool = False

    def _overrides(self, *names: str) -> bool:
        kind = nn.DataParallel if self.wrapper is None else type(self.wrapper)
        below = kind.__mro__[: kind.__mro__.index(nn.DataParallel)]
        return any(name in vars(base) for base in below for name in names)

    @property
    def own_scatter(self) -> bool:
        return self._overrides("scatter", "forward")

    @property
    def own_gather(self) -> bool:
        return self._overrides("gather", "forward") and not self.takes_axes

    @property
    def takes_axes(self) -> bool:
        """Whether it is dpaudit's DataParallel, whose scatter and gather we know."""
        return isinstance(self.wrapper, TakesAxes)


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        hint = f": pass an instance, {model.__name__}(...)" if isinstance(model, type) else ""
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}{hint}")


def target_of(model: Any, replicas: int | None, dim: int | None) -> Target:
    require_module(model)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("a DistributedDataParallel is audited while it trains: use wrap or watch, or pass its .module")
    wrapper = uncompiled(model)
    if not isinstance(wrapper, nn.DataParallel):
        return Target(model, None, replicas or max(torch.cuda.device_count(), DEFAULT_REPLICAS), dim or 0)
    own_dim = vars(wrapper).get("dim")
    replicas = replicas or max(len(wrapper.device_ids), DEFAULT_REPLICAS)
    return Target(wrapper.module, wrapper, replicas, (own_dim or 0) if dim is None else dim, dim is None is own_dim)


def blank(kind: type[nn.DataParallel[Any]], **attributes: Any) -> nn.DataParallel[Any]:
    """A DataParallel made without its constructor, which would look for GPUs and move the module."""
    wrapper = kind.__new__(kind)
    nn.Module.__init__(wrapper)
    vars(wrapper).update(attributes)
    return wrapper


def on_devices(wrapper: nn.DataParallel[Any] | None, module: nn.Module, count: int, dim: int) -> nn.DataParallel[Any]:
    """A twin of the wrapper, of the same class, as it would be on a machine with ``count`` GPUs."""
    twin = blank(nn.DataParallel) if wrapper is None else blank(type(wrapper))
    for name, value in ({} if wrapper is None else vars(wrapper)).items():
        vars(twin)[name] = value.copy() if isinstance(value, dict) else value
    twin.module, twin.dim, twin.device_ids, twin.output_device = module, dim, list(range(count)), 0
    twin.src_device_obj = torch.device("cuda", 0)
    return twin


def forward_of(twin: nn.DataParallel[Any]) -> Callable[..., Any]:
    """The class's forward: one set on the instance would still be bound to the original."""
    return functools.partial(type(twin).forward, twin)


def early_imports(kind: type) -> list[Patch]:
    """Lead a subclass's own ``from torch... import parallel_apply`` to whatever stands for that function now."""
    original = inspect.unwrap(torch.nn.parallel.parallel_apply)
    homes = {inspect.getmodule(base) for base in takewhile(lambda base: base is not nn.DataParallel, kind.__mro__)}
    return [
        Patch(home, name, lambda _: torch.nn.parallel.parallel_apply)
        for home in filter(None, homes)
        for name, value in vars(home).items()
        if value is original
    ]


def chunks_of(inputs: Sequence[Any], kwargs: Sequence[dict[str, Any]] | None) -> list[Batch]:
    """Each replica's arguments, from what ``parallel_apply`` is given."""
    pairs = zip_longest(inputs, kwargs or ())
    return [
        Batch(tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,), named or {})
        for args, named in pairs
    ]


class Inside(nn.Module):
    """A replica that enters a context in its own thread."""

    def __init__(self, replica: nn.Module, context: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self.replica, self.context = replica, context

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.context():
            return self.replica(*args, **kwargs)
