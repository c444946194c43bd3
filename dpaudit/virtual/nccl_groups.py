"""Makes a gloo process group wherever a script asks for NCCL's, and keeps each such group's state.

``nccl.py`` checks the collectives that are made in these groups.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from dpaudit.core import frames
from dpaudit.core.patches import Patch
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.virtual.machine import active

__tracebackhide__ = True


@dataclass
class GroupState:
    """The state of a gloo process group that stands in for one of NCCL's."""

    store: Any
    takes_host_tensors: bool
    device_id: torch.device | None
    timeout: Any
    background: Any = None  # see background_group
    gpus: set[int] = field(default_factory=set)  # that this rank has used in it
    coalesced: list[Any] | None = None  # the works since coalescing began


group_states: WeakKeyDictionary[Any, GroupState] = WeakKeyDictionary()


def _is_nccl(backend: str) -> bool:
    """Return whether a backend is one of this torch's bindings of NCCL, such as ``nccl2`` or ``nccl-lazy``."""
    return backend.startswith("nccl") and backend in dist.Backend.backend_list


def _on_gloo(make_group: Any) -> Any:
    """Return a replacement for torch's maker of process groups, which makes a gloo group where NCCL is asked for."""
    signature = inspect.signature(make_group)

    def make(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        backend = dist.Backend(call.arguments["backend"])
        is_default = backend == dist.Backend.UNDEFINED  # whether that includes gloo depends on torch's release
        by_device = {"cpu": "gloo", "cuda": "nccl"} if is_default else private_c10d.backends_by_device(backend)
        device_id = call.arguments.pop("device_id", None)
        if not any(map(_is_nccl, by_device.values())):
            return make_group(*call.args, **call.kwargs)
        call.arguments["backend"] = dist.Backend("gloo")
        for name in ("backend_options", "pg_options"):
            call.arguments.pop(name, None)
        group, store = make_group(*call.args, **call.kwargs)
        if isinstance(group, dist.ProcessGroup):
            private_c10d.rename_backend(group, backend)
            group_states[group] = GroupState(store, "cpu" in by_device, device_id, call.arguments["timeout"])
        return group, store

    return make


def background_group(group: Any) -> Any:
    """Return a second gloo group, for the host collectives of another thread, such as ``async_save``'s.

    On real GPUs those do not queue with NCCL's.
    """
    if (state := group_states[group]).background is None:
        store = dist.PrefixStore("dpaudit/background", state.store)
        state.background = dist.ProcessGroupGloo(store, group.rank(), group.size(), state.timeout)
    return state.background


def _split(split_group: Any) -> Any:
    """Return a ``ProcessGroup.split_group`` whose new groups stand in for NCCL's if their parent does."""

    def split(parent: Any, *args: Any, **kwargs: Any) -> Any:
        if (state := group_states.get(parent)) is None:
            return split_group(parent, *args, **kwargs)
        kwargs.pop("opts", None)  # NCCL's options
        device_types = kwargs.pop("device_types", None)  # one gloo backend serves them all
        keeps_host = device_types is None or torch.device("cpu") in device_types
        if (group := split_group(parent, *args, **kwargs)) is not None:
            takes_host_tensors = state.takes_host_tensors and keeps_host
            group_states[group] = GroupState(
                group.get_group_store(), takes_host_tensors, state.device_id, state.timeout
            )
        return group

    return split


def _refuse_split(split_group: Any) -> Any:
    """Return a ``dist.split_group`` that says that it cannot be emulated, for releases in which it fails on gloo."""

    def refuse(parent_pg: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (parent_pg or dist.group.WORLD) in list(group_states) and (machine := active()):
            raise machine.refuse("dist.split_group before torch 2.16")
        return split_group(parent_pg, *args, **kwargs)

    return refuse


def _device_types(original: property) -> property:
    """Return a property that names only CUDA for an NCCL group, so that torch puts pickled objects on the GPU."""

    def device_types(group: Any) -> list[torch.device]:
        is_gpu_only = group in group_states and not group_states[group].takes_host_tensors and active()
        return [torch.device("cuda")] if is_gpu_only else original.__get__(group)

    return property(device_types)


def _bound_device(original: property) -> property:
    """Return a ``bound_device_id`` that is hidden from torch, which would split NCCL's communicator for new groups."""

    def device(group: Any) -> torch.device | None:
        is_shown = group in group_states and not frames.caller().f_globals.get("__name__", "").startswith("torch.")
        return group_states[group].device_id if is_shown else original.__get__(group)

    return property(device, original.fset)


def group_patches() -> Iterator[Patch]:
    """Yield the patches that make and split these groups, and that answer for their devices."""
    group = dist.ProcessGroup
    yield Patch(*private_c10d.MAKE_GROUP, _on_gloo)
    yield Patch(*private_c10d.DEFAULT_TIMEOUT, lambda original: lambda _: original("gloo"))
    if torch.__version__ >= "2.16":
        yield Patch(group, "split_group", _split)
    else:
        yield Patch(dist, "split_group", _refuse_split)
    yield Patch(group, private_c10d.DEVICE_TYPES, _device_types, is_class=True)
    yield Patch(group, "bound_device_id", _bound_device, is_class=True)
