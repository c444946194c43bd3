"""Detects sharded layers that are entered past the hooks which gather their weights or convert their inputs."""

import traceback
from collections.abc import Iterator
from types import FrameType

from torch import nn

from dpaudit.core import frames, trees
from dpaudit.core.torch_private import deepspeed as private_deepspeed
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import fsdp as private_fsdp
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.distributed.evidence import Bypass
from dpaudit.observe import creation
from dpaudit.report.records import Location

Stack = list[tuple[FrameType, int]]  # innermost first, each frame with its line


def _units() -> list[nn.Module]:
    return private_fsdp.units(creation.instances_of(nn.Module))


def model_around(module: nn.Module) -> nn.Module:
    """Return the outermost FSDP unit that contains the module, or else the module, without DeepSpeed's engine."""
    module = private_deepspeed.module_in_engine(module)
    if next(module.parameters(), None) is None:
        return module
    around = [unit for unit in _units() if any(part is module for part in unit.modules())]
    return max(around, key=lambda unit: sum(1 for _ in unit.modules()), default=module)


def skips_unit(part: nn.Module, model: nn.Module) -> bool:
    """Return whether calling this part now would use weights whose FSDP unit is neither running nor inside it."""
    inside = set(map(id, part.modules()))
    return any(
        id(held.places[0][0]) in inside and not (held.is_in_use or id(held.unit) in inside)
        for held in private_fsdp.sharded_parameters(model.modules())
    )


def entry_into(module: nn.Module, stack: Stack | None = None) -> Location | None:
    """Return the line that entered the module: the innermost in no method of the module or of its parts."""
    stack = stack or [(frame, frame.f_lineno) for frame in frames.outwards()]
    inside = set(map(id, module.modules()))
    method_frames = {
        frame for owner, frame in frames.methods((frame for frame, _ in stack), nn.Module) if id(owner) in inside
    }
    sites = ((frame.f_code, line) for frame, line in stack if frame not in method_frames)
    return frames.location(min(sites, key=lambda site: frames.code_owner(site[0].co_filename), default=None))


def cause_of(error: BaseException) -> Bypass | None:
    """Return the layer that raised ``error``, if it did so because its hooks had been bypassed."""
    stack = list(traceback.walk_tb(error.__traceback__))[::-1]
    methods = frames.methods((frame for frame, _ in stack), nn.Module)
    forwards = [(owner, frame) for owner, frame in methods if frame.f_code.co_name == "forward"]
    if not forwards:
        return None
    layer, frame = forwards[0]
    operands = set(map(id, _operands([frame for frame, _ in stack], frame)))
    for held in private_fsdp.sharded_parameters(_units()):
        if not held.is_gathered and (id(held.shard) in operands or any(layer is place for place, _ in held.places)):
            return Bypass(private_modules.class_name(held.unit), entry_into(held.unit, stack), by_fsdp=True)
    caller = [frame for owner, frame in forwards if owner is layer][-1].f_back  # past any super().forward()
    was_called = caller is None or frames.code_owner(caller.f_code.co_filename) > frames.LIBRARY
    if not was_called and private_dtensor.converts_inputs(layer):
        return Bypass(private_modules.class_name(layer), entry_into(layer, stack), by_fsdp=False)
    return None


def _operands(innermost_first: list[FrameType], forward: FrameType) -> Iterator[object]:
    """Yield the tensors in torch's own frames, where the operation failed."""
    for frame in innermost_first[: innermost_first.index(forward)]:
        if frames.code_owner(frame.f_code.co_filename) == frames.TORCH:
            yield from trees.tensors_in(frame.f_locals.values())
