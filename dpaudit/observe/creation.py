"""Where in the user's code things were called and made."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.core import frames
from dpaudit.core.frames import Site
from dpaudit.core.patches import swapped
from dpaudit.report.records import Location

_created: Any = WeakIdKeyDictionary()


def sites(frame: FrameType | None, worst: int = frames.USER) -> tuple[Site, ...]:
    """The user's lines in a stack, innermost first; failing any, a library's."""
    found = []
    current = frame
    while current is not None:
        if frames.code_owner(current.f_code.co_filename) <= worst:
            found.append((current.f_code, current.f_lineno))
        current = current.f_back
    return tuple(found) if found or worst != frames.USER else sites(frame, frames.LIBRARY)


def stack_of(thread: int) -> tuple[Site, ...]:
    """Hooks run in autograd's own threads on a GPU, while the user's thread waits in backward."""
    return sites(sys._getframe(1) if thread == threading.get_ident() else sys._current_frames().get(thread))


def locations(stack: tuple[Site, ...]) -> tuple[Location, ...]:
    return tuple(filter(None, map(frames.location, stack)))


def created_at(thing: object) -> Location | None:
    return frames.location(_created.get(thing)) if hasattr(thing, "__weakref__") else None


@contextmanager
def noting_creation() -> Iterator[None]:
    """Remember the line that makes each module, parameter, loader and distributed sampler."""

    def note(*things: object) -> None:
        if not torch.compiler.is_compiling():
            site = frames.current_site()
            for thing in things:
                if hasattr(thing, "__weakref__"):
                    _created.setdefault(thing, site)

    def noted(initialise: Any) -> Any:
        @wraps(initialise)
        def init(self: object, *args: Any, **kwargs: Any) -> None:
            initialise(self, *args, **kwargs)
            # A loader's iterator does not know the loader, so its samplers stand for it.
            note(*(vars(self).get(part) for part in ("sampler", "batch_sampler")), self)

        return init

    with ExitStack() as stack:
        stack.enter_context(modules.register_module_parameter_registration_hook(lambda owner, _, new: note(owner, new)))
        stack.enter_context(modules.register_module_buffer_registration_hook(lambda owner, _, new: note(owner)))
        stack.enter_context(modules.register_module_module_registration_hook(lambda owner, _, new: note(new)))
        for kind in (DataLoader, DistributedSampler):
            stack.enter_context(swapped(kind, "__init__", noted))
        yield
