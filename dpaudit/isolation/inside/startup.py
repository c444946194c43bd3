"""Prepares a Python process for the isolated runs that it is inside."""

import faulthandler
import os
import signal
import sys
from contextlib import suppress

from dpaudit.isolation.inside import renames, sockets, trackers
from dpaudit.isolation.inside.patching import patch_for_good
from dpaudit.isolation.settings import STACKS, Settings, enclosing_runs

if sys.platform == "linux":
    from dpaudit.isolation.linux import libc


def start() -> None:
    """Install the patches, for the rest of the process's life. ``sitecustomize`` calls this."""
    if not (runs := enclosing_runs()):
        return
    patch_for_good(trackers.PATCHES)
    if not (runs := [settings for settings in runs if settings.barrier != "none"]):
        return
    patch_for_good([*renames.PATCHES, *sockets.patches(runs[-1])])
    if sys.platform == "linux" and runs[0].monitor_address:
        _serve_monitor(runs[0])  # a process has a single monitor, that of the outermost run
        os.register_at_fork(after_in_child=lambda: _serve_monitor(runs[0]))
    if sys.platform == "linux" and not (runs[-1].allow_network or runs[-1].has_outside_ranks):
        libc.use_no_name_server()
    for settings in runs:
        if settings.has_private_view:
            from dpaudit.isolation.inside.file_functions import use_private_view

            use_private_view(settings)


def _serve_monitor(settings: Settings) -> None:
    """Let the monitor read this process's paths and addresses, and ask with SIGURG for its stack."""
    with suppress(OSError):
        stack_file = os.open(settings.path(STACKS, str(os.getpid())), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(signal.SIGURG, stack_file, all_threads=False)
    with suppress(OSError):  # most systems need no such permission
        libc.let_read_memory(settings.monitor_pid)
