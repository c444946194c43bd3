"""What a report calls a model: the user's class, or where that says nothing, the user's variable."""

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
    model = unwrap(model)
    kind = getattr(model, "original_name", None) if isinstance(model, torch.jit.ScriptModule) else None
    kind = kind or private_modules.class_name(model)
    if kind not in taken and kind not in (container.__name__ for container in _CONTAINERS):
        return kind
    numbered = (f"{kind}#{number}" for number in range(2, MOST_NAMESAKES + 1))
    variables = (*_variables(model), *(_assigned() if is_being_wrapped else ()))
    free = (name for name in (*variables, kind, *numbered) if name not in taken)
    return next(free, f"{kind}#{MOST_NAMESAKES + 1}+")


def _assigned() -> list[str]:
    """The variable of ``critic = DDP(Net())``, which does not hold the model yet."""
    places = frames.locations(frames.sites(sys._getframe()))
    source = next((place.source for place in places if not place.source.startswith("return ")), "")
    return re.findall(r"^(?:self\.)?([^\W_]\w*)\s*=[^=]", source)


def _variables(model: nn.Module) -> Iterator[str]:
    """Outermost first: a script calls it ``generator``, and the helper that runs it ``model``."""
    own = [frame for frame in frames.outwards() if frames.code_owner(frame.f_code.co_filename) == frames.USER]
    for frame in reversed(own):
        scope = dict(frame.f_locals)
        holder = scope.pop("self", None)
        scope |= dict(holder.named_children()) if isinstance(holder, nn.Module) else getattr(holder, "__dict__", {})
        named = (name for name, value in scope.items() if unwrap(value) is model)
        yield from (name for name in named if name.isidentifier() and not name.startswith("_"))
