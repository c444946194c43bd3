"""Names the line and the module that are running an operation, from the stack alone."""

import sys
import threading

from torch import nn

from dpaudit.core import frames
from dpaudit.core.unwrapping import PARALLEL_WRAPPERS, unwrap
from dpaudit.report.records import Location


def here(model: object = None) -> tuple[Location | None, str | None]:
    """Return the user's line, and the name of the innermost running module within ``model`` or the outermost one."""
    start = sys._getframe(1)
    running = [
        method
        for method in frames.methods(frames.outwards(start), nn.Module)
        if not isinstance(method[0], PARALLEL_WRAPPERS)
    ]
    roots = [model] if isinstance(model, nn.Module) else []
    roots += [module for module, _ in reversed(running)]
    for root in roots:
        names = {id(module): name for name, module in unwrap(root, runnable=True).named_modules()}
        if inside := [(names[id(module)], frame) for module, frame in running if id(module) in names]:
            break
    else:
        return frames.here(), None
    # A library's forward says more than the script that called it; torch's own layers say less.
    frame = frames.user_frame(start, stop=inside[-1][1].f_back)
    if frames.code_owner(frame.f_code.co_filename) >= frames.TORCH:
        frame = frames.user_frame(start)
    site = frames.site_of(frame, inside[-1][1].f_back)
    if frames.code_owner(frame.f_code.co_filename) >= frames.TORCH:  # in a replica's thread, while the script waits
        site = next(iter(frames.stack_of(threading.main_thread().ident or 0)), site)
    return frames.location(site), inside[0][0] or None


def called_by_library() -> bool:
    """Return whether an installed package made the running torch call, and not the user's own code."""
    owners = (frames.code_owner(frame.f_code.co_filename) for frame in frames.outwards())
    return next((code_owner for code_owner in owners if code_owner < frames.TORCH), None) == frames.LIBRARY
