"""Emulations for the places where torch makes or sorts tensors without the function mode seeing it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dpaudit.core import frames
from dpaudit.core.torch_private import virtual as private
from dpaudit.core.torch_private.common import no_function_modes, tree_leaves, tree_map
from dpaudit.core.trees import tensors_in
from dpaudit.virtual.machine import Entry, Machine, seen_by_this_thread
from dpaudit.virtual.tags import DeviceTag, adopt


def _hook_arguments(machine: Machine, original: Any, *args: Any, **kwargs: Any) -> Any:
    """A module's backward hook may keep the gradients that it is given."""
    if machine.in_backward:
        adopt(args, machine.gradient_tag)
    return original(*args, **kwargs)


def _unobserved(machine: Machine, original: Any, *args: Any, **kwargs: Any) -> Any:
    with no_function_modes():
        return original(*args, **kwargs)


def _scripted(machine: Machine, original: Any, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Scripted code runs on the backing device, and its results are where its inputs are."""
    leaves = tree_leaves((args, kwargs))
    indices = [machine.index_of(leaf) for leaf in leaves if isinstance(leaf, torch.device)]
    tags = [machine.tag_of(tensor) for tensor in tensors_in(leaves) or private.script_state(callee)]
    on_gpu = [tag for tag in tags if tag.index is not None]

    def physical(value: Any) -> Any:
        return machine.backing if isinstance(value, torch.device) and value.type == "cuda" else value

    if indices:
        args, kwargs = tree_map(physical, (args, kwargs))
    with seen_by_this_thread(None):
        result = original(callee, *args, **kwargs)
    # A guess, since the code may have moved them: such tensors go with any device.
    for index in [*(index for index in indices if index is not None), *(tag.index for tag in on_gpu)][:1]:
        adopt(tree_leaves(result), DeviceTag(index, frames.current_site(), certain=False))
    return result


def _group_by_device(machine: Machine, original: Any, lists: Sequence[Sequence[Any]], with_indices: bool) -> Any:
    """How optimizers and gradient clipping sort tensors, by those of the first list."""
    positions = defaultdict(list)
    for position, tensor in enumerate(lists[0] if lists else ()):
        positions[None if tensor is None else machine.tag_of(tensor).index].append(position)
    if not positions:
        return original(lists, with_indices)
    groups = {}
    for index, chosen in positions.items():
        part = [[tensors[position] for position in chosen] if tensors else [] for tensors in lists]
        for (device, dtype), (grouped, found) in original(part, with_indices).items():
            key = (device if index is None else torch.device("cuda", index), dtype)
            groups[key] = (grouped, [chosen[position] for position in found])
    return groups


def entries() -> Iterator[Entry]:
    yield *private.FULL_HOOK_GRADIENTS, _hook_arguments
    yield *private.MODULE_HOOK_CALL, _hook_arguments
    yield *private.GROUP_BY_DEVICE, _group_by_device
    yield from ((owner, name, _scripted) for owner, name in private.SCRIPT_CALLS)
    # Checkpointing notes its tensors' devices inside an operation, so it must read them back the same way.
    yield *private.CHECK_RECOMPUTED, _unobserved
    yield *private.CHECKPOINT_DEVICE_MODULE, lambda machine, original, *args: private.Started(original(*args))
