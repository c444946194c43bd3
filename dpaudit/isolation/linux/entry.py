"""Puts the launcher's process behind a Linux barrier, and connects it to the monitor."""

import errno
import os
import socket

from dpaudit.isolation.linux import landlock, namespaces, seccomp
from dpaudit.isolation.settings import Settings, enclosing_runs


def enter(settings: Settings) -> None:
    """Enter the run's barrier, or raise OSError."""
    with socket.socket(socket.AF_UNIX) as monitor:
        if settings.monitor_address:  # a trial has none; from a private network it could not be reached
            monitor.connect(settings.monitor_address)
        if settings.barrier == "namespaces":
            namespaces.enter(settings)
        else:
            landlock.restrict_writes(settings.writable_folders)
        try:
            listener = seccomp.install_filter(watch_files=settings.barrier == "landlock")
        except OSError as error:
            if _can_do_without_monitor(settings, error):
                return
            raise
        if settings.monitor_address:
            socket.send_fds(monitor, [b"."], [listener])
            os.close(listener)
        else:
            os._exit(0)  # the trial has succeeded, and nobody would answer its next system call


def _can_do_without_monitor(settings: Settings, error: OSError) -> bool:
    """With overlays and a private or an open network, the monitor only adds to the report.

    A process can have a single monitor. In a nested run, that of the outer run goes on guarding the real machine.
    """
    if settings.barrier == "namespaces" and (settings.has_private_network or settings.allow_network):
        return True
    outer_runs = [run for run in enclosing_runs() if run.folder != settings.folder and run.monitor_address]
    return error.errno == errno.EBUSY and bool(outer_runs)
