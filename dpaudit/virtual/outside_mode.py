"""Emulates the calls in which torch makes or groups tensors without the function mode seeing it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from dpaudit.core import frames
from dpaudit.core.patches import Patch
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import jit as private_jit
from dpaudit.core.torch_private import optim as private_optim
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.torch_private.modes import no_function_modes
from dpaudit.core.torch_private.pytree import tree_leaves, tree_map
from dpaudit.core.trees import tensors_in
from dpaudit.virtual import autocast, rules
from dpaudit.virtual.machine import EmulatedCall, Machine, active, seen_by_this_thread
from dpaudit.virtual.tags import DeviceTag, tag_untagged

__tracebackhide__ = True


def _unobserved(machine: Machine, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the original with function modes off, and return its result."""
    with no_function_modes():
        return original(*args, **kwargs)


def _scripted(machine: Machine, original: Any, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run TorchScript on the backing device, and return its results tagged with the device of its inputs."""
    leaves = tree_leaves((args, kwargs))
    indices = [machine.index_of(leaf) for leaf in leaves if isinstance(leaf, torch.device)]
    tags = [machine.tag_of(tensor) for tensor in tensors_in(leaves) or private_jit.script_state(callee)]
    on_gpu = [tag for tag in tags if tag.index is not None]

    def physical(value: Any) -> Any:
        return machine.backing if isinstance(value, torch.device) and value.type == "cuda" else value

    if indices:
        args, kwargs = tree_map(physical, (args, kwargs))
    autocasts = machine.on_cpu and bool(on_gpu) and torch.is_autocast_enabled("cuda")
    with seen_by_this_thread(None), autocast.on_the_cpu() if autocasts else nullcontext():
        result = original(callee, *args, **kwargs)
    # A guess, since the code may have moved them: such tensors go with any device.
    if gpus := [index for index in (*indices, *(tag.index for tag in on_gpu)) if index is not None]:
        tag_untagged(tree_leaves(result), DeviceTag(gpus[0], frames.current_site(), certain=False))
    return result


def _group_by_device(machine: Machine, original: Any, lists: Sequence[Sequence[Any]], with_indices: bool) -> Any:
    """Return tensors grouped by the virtual device and dtype of the first list, for optimizers and clipping."""
    positions = defaultdict(list)
    for position, tensor in enumerate(lists[0] if lists else ()):
        positions[None if tensor is None else machine.tag_of(tensor).index].append(position)
    if not positions:
        return original(lists, with_indices)
    groups = {}
    for index, chosen in positions.items():
        part = [[tensors[position] for position in chosen] if tensors else [] for tensors in lists]
        for (device, dtype), (grouped, indices) in original(part, with_indices).items():
            key = (device if index is None else torch.device("cuda", index), dtype)
            groups[key] = (grouped, [chosen[position] for position in indices])
    return groups


def _nested_tensor(machine: Machine, original: Any, tensors: Any, *, device: Any = None, **options: Any) -> Any:
    """Return a nested tensor that is made on the backing device and tagged with the virtual one."""
    if device is not None:
        index = machine.index_of(device)
    else:
        index = next((machine.tag_of(source).index for source in tensors_in(tensors)), None)
    if index is None or options.get("layout") is torch.jagged:  # that one is made in Python, in sight
        return original(tensors, device=device, **options)
    tag_untagged(
        [made := original(tensors, device=machine.backing, **options)], DeviceTag(index, frames.current_site())
    )
    return made


def _on_the_backing(make_wrapper: Any) -> Any:
    """Return a maker of wrapper subclasses that uses the backing device where it is given a virtual one."""

    def make(*args: Any, **kwargs: Any) -> Any:
        machine = active()
        devices = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.device)]
        if machine is None or not devices or (index := machine.index_of(devices[0])) is None:
            return make_wrapper(*args, **kwargs)
        args = tuple(machine.backing if value is devices[0] else value for value in args)
        kwargs = {name: machine.backing if value is devices[0] else value for name, value in kwargs.items()}
        tag_untagged([wrapper := make_wrapper(*args, **kwargs)], DeviceTag(index, frames.current_site(), certain=False))
        return wrapper

    return staticmethod(make)


def _from_dlpack(machine: Machine, original: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    """Return a tensor from DLPack with its source's tag. A bare capsule has none, so its device is a guess."""
    result = original(source, *args, **kwargs)
    if isinstance(source, torch.Tensor):
        tag_untagged([result], machine.tag_of(source))
    elif not hasattr(source, "__dlpack__"):
        tag_untagged([result], DeviceTag(machine.current, certain=False))
    return result


def check_rng_state(machine: Machine, state: Any) -> None:
    """Refuse an RNG state that is on a GPU, as it is in a checkpoint loaded with ``map_location="cuda"``."""
    if isinstance(state, torch.Tensor) and (tag := machine.tag_of(state)).index is not None and tag.certain:
        finding = rules.wrong_device("set_rng_state", "cpu", str(tag), tag.location)
        machine.reject(TypeError("RNG state must be a torch.ByteTensor"), finding)


def _set_rng_state(machine: Machine, original: Any, new_state: Any) -> None:
    check_rng_state(machine, new_state)
    original(new_state)


def _checkpoint_frame(machine: Machine, original: Any, frame: Any, *args: Any, **kwargs: Any) -> None:
    """Make checkpointing always read the backing device: it looks both inside operations and in custom Functions."""
    original(frame, *args, **kwargs)
    if frame.metadata_fn is not None:
        frame.metadata_fn = partial(_unobserved, machine, frame.metadata_fn)


def emulated_calls() -> Iterator[EmulatedCall]:
    """Yield the emulations of this module's functions."""
    yield *private_optim.GROUP_BY_DEVICE, _group_by_device
    yield from ((owner, name, _scripted) for owner, name in private_jit.SCRIPT_CALLS)
    yield *private_autograd.CHECKPOINT_FRAME, _checkpoint_frame
    yield (
        *private_autograd.CHECKPOINT_DEVICE_MODULE,
        lambda machine, original, *args: private_autograd.InitializedDeviceModule(original(*args)),
    )
    yield from ((owner, "from_dlpack", _from_dlpack) for owner in (torch, torch.utils.dlpack))
    yield torch.nested, "nested_tensor", _nested_tensor
    yield from ((owner, "set_rng_state", _set_rng_state) for owner in (torch, torch.random))


def class_patches() -> Iterator[Patch]:
    """Yield the patch that makes wrapper subclasses on the backing device."""
    yield Patch(*private_tensors.MAKE_WRAPPER, _on_the_backing, is_class=True)  # it stays a static method
