"""Chooses a model's name in the report: its class, or where that says nothing, the user's variable."""

import re
import sys
from collections.abc import Container, Iterator

import torch
from torch import nn

from dpaudit.core import frames
from dpaudit.core.torch_private import modules as private_modules
from dpaudit.core.unwrapping import unwrap

_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
MOST_NAMESAKES = 20  # further models of one class, as a loop makes them, share a name and so their findings


def name_for(model: nn.Module, taken: Container[str], *, is_being_wrapped: bool = False) -> str:
    """Return a name for the model that is not yet ``taken``."""
    model = unwrap(model)
    class_name = getattr(model, "original_name", None) if isinstance(model, torch.jit.ScriptModule) else None
    class_name = class_name or private_modules.class_name(model)
    if class_name not in taken and class_name not in (container.__name__ for container in _CONTAINERS):
        return class_name
    numbered = (f"{class_name}#{number}" for number in range(2, MOST_NAMESAKES + 1))
    variables = (*_variables(model), *(_assigned() if is_being_wrapped else ()))
    free = (name for name in (*variables, class_name, *numbered) if name not in taken)
    return next(free, f"{class_name}#{MOST_NAMESAKES + 1}+")


def _assigned() -> list[str]:
    """Return the variable that the running line assigns: ``critic`` in ``critic = DDP(Net())``."""
    locations = frames.locations(frames.sites(sys._getframe()))
    source = next((location.source for location in locations if not location.source.startswith("return ")), "")
    return re.findall(r"^(?:self\.)?([^\W_]\w*)\s*=[^=]", source)


def _variables(model: nn.Module) -> Iterator[str]:
    """Yield the user's variables that hold the model.

    The outermost come first: a script calls it ``generator``, and the helper that runs it ``model``.
    """
    user_frames = [frame for frame in frames.outwards() if frames.code_owner(frame.f_code.co_filename) == frames.USER]
    for frame in reversed(user_frames):
        scope = dict(frames.variables(frame))
        holder = scope.pop("self", None)
        scope |= dict(holder.named_children()) if isinstance(holder, nn.Module) else getattr(holder, "__dict__", {})
        named = (name for name, value in scope.items() if unwrap(value) is model)
        yield from (name for name in named if name.isidentifier() and not name.startswith("_"))
