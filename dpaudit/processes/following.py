"""Makes this process join a job, and makes its children join every job that it belongs to.

A new interpreter finds the jobs through its environment (see startup/sitecustomize.py), and a forked one inherits them.
The patches made here are listed in this package's docstring.
"""

import atexit
import dis
import functools
import inspect
import itertools
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import spawn
from types import FrameType
from typing import Any

import torch.distributed as dist

from dpaudit.core import frames
from dpaudit.core.patches import Patch, Shared, patched
from dpaudit.core.session import Session
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.core.torch_private.lookup import exiting_on_missing_names
from dpaudit.distributed import job
from dpaudit.processes import merging, start_methods, stores, systems, watchdog
from dpaudit.processes.folder import JOBS, JobFolder, variables_to_join
from dpaudit.processes.in_process import auditing
from dpaudit.processes.plan import Plan
from dpaudit.processes.quick import agreement
from dpaudit.processes.quick.fast_forward import fast_forwarding
from dpaudit.processes.reporter import ProcessReporter
from dpaudit.report.records import Finding

_POPEN = inspect.signature(subprocess.Popen.__init__)


@dataclass(eq=False)
class _Watch:
    """One job that this process belongs to: a ``dpaudit.watch`` block of its own, or a job that it has joined."""

    folder: JobFolder
    session: Session
    reporter: ProcessReporter | None = None  # None in the process that opened the watch


_open_watches: list[_Watch] = []
_exit_cause: BaseException | None = None  # why sys.exit was called, which an exit handler has no other way to learn


@contextmanager
def following_children(session: Session, plan: Plan) -> Iterator[Callable[[], None]]:
    """Audit the processes that the block starts, and merge their findings into the session when it ends.

    Yields a function that merges those of the children that have ended so far.
    """
    with JobFolder.create(plan) as folder, _passed_to_children(watch := _Watch(folder, session)):
        new_findings: list[Finding] = []

        def collect() -> None:
            if not watch.reporter:
                new_findings.extend(
                    merging.merge_states(session, [state for state in folder.states() if state.has_ended])
                )

        try:
            yield collect
        finally:
            if watch.reporter:  # a forked child has come out of the block
                watch.reporter.leave(sys.exc_info()[1])
            else:
                new_findings += merging.merge_states(session, states := folder.states())
                session.note(*merging.early_ends(states, folder.join_errors(), session.report()))
    if new_findings:
        session.announce(new_findings)


def join(path: str, at_exit: Callable[[Callable[[], None]], object] = atexit.register) -> None:
    """Audit this process, for the rest of its life, as a part of the job whose folder is ``path``."""
    folder = JobFolder(path)
    if any(watch.folder.path == folder.path for watch in _open_watches) or not folder.path.exists():
        return
    with exiting_on_missing_names():
        plan, session, contexts = folder.plan(), Session(), ExitStack()
    session.ignore = plan.ignore
    with session.guarded("a child process"):
        if plan.is_rehearsal:
            contexts.enter_context(patched(stores.patches()))
            contexts.enter_context(start_methods.default_as_on_linux())
            contexts.enter_context(start_methods.explaining_failures(session))
        if plan.quick:
            agreement.running_ranks = plan.running_ranks
            contexts.enter_context(fast_forwarding(session, plan.quick, ends=not plan.is_paced))
        contexts.enter_context(auditing(session, plan))
        for extra in plan.extras:
            contexts.enter_context(extra(session))
        if folder.is_supervised and dist.is_available():
            contexts.enter_context(
                patched(Patch(work_type, "wait", watchdog.traceable_wait) for work_type in private_c10d.AWAITED)
            )
    reporter = ProcessReporter(folder, session, plan.steps, contexts)
    contexts.enter_context(_passed_to_children(_Watch(folder, session, reporter)))
    *_, outermost_frame = frames.outwards(sys._current_frames().get(threading.main_thread().ident or 0))

    def exit_cause() -> BaseException | None:
        return None if _has_returned(outermost_frame) else getattr(sys, "last_value", _exit_cause)

    job.explain_exit_by(exit_cause)
    at_exit(lambda: _leave(exit_cause()))
    reporter.register()


def _has_returned(frame: FrameType) -> bool:
    """Return whether a frame ended normally. If the outermost did, the script caught any ``sys.exit`` it raised."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _reporters() -> list[ProcessReporter]:
    return [watch.reporter for watch in _open_watches if watch.reporter]


def _leave(error: BaseException | None) -> None:
    """Conclude the audit of this process in each job that it has joined."""
    for reporter in reversed(_reporters()):
        reporter.leave(error)


@contextmanager
def _passed_to_children(watch: _Watch) -> Iterator[None]:
    """Make the children that start inside the block join this watch's job."""
    _follow_forks()
    _open_watches.append(watch)
    os.environ.update(variables_to_join(os.environ, [watch.folder]))
    try:
        with _patches:
            yield
    finally:
        _open_watches.remove(watch)
        _remove_from_variable(JOBS, str(watch.folder.path))
        if JOBS not in os.environ:
            _remove_from_variable("PYTHONPATH", variables_to_join({}, [])["PYTHONPATH"])


def _remove_from_variable(variable: str, entry: str) -> None:
    """Remove one entry from a list of paths. Watches may end in any order, and the script may have added entries."""
    if kept := [other for other in os.environ.pop(variable, entry).split(os.pathsep) if other != entry]:
        os.environ[variable] = os.pathsep.join(kept)


@functools.cache
def _follow_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    """Give a forked child a reporter of its own in each job."""
    global _exit_cause
    _exit_cause = None
    for watch in reversed(list(_open_watches)):
        watch.session.after_fork()
        if watch.reporter:
            watch.reporter = watch.reporter.for_forked_child()
        else:
            watch.reporter = ProcessReporter(watch.folder, watch.session, None, ExitStack())
        if not watch.folder.path.exists():  # a fork server has outlived the watch that it started in
            watch.reporter.contexts.close()


def _popen_that_joins(original: Any) -> Any:
    """Wrap ``Popen.__init__`` so that a Python child joins even if it is given an environment of its own."""

    def start(*args: Any, **kwargs: Any) -> None:
        call = _POPEN.bind(*args, **kwargs)
        given = call.arguments.get("env")
        environment = os.environ if given is None else given
        command = _command_args(call.arguments["args"])
        is_python = bool(command) and os.path.basename(command[0]).startswith("python")
        if (is_python or JOBS in environment) and all(isinstance(name, str) for name in environment):
            call.arguments["env"] = {
                **environment,
                **variables_to_join(environment, (watch.folder for watch in _open_watches)),
            }
        if is_python:
            _note_if_unreachable(command[1:])
        original(*call.args, **call.kwargs)

    return start


def _recording_exit_status(original: Any) -> Any:
    """Wrap ``Popen.wait`` or ``poll`` to record the status. After ``raise SystemExit`` only the parent knows it."""

    def status(child: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> int | None:
        if (code := original(child, *args, **kwargs)) and code > 0:
            for watch in _open_watches:
                watch.folder.write_exit_status(child.pid, code)
        return code

    return status


def _command_args(command: Any) -> list[str]:
    if isinstance(command, str):
        with suppress(ValueError):  # a quote is not closed
            return systems.split_arguments(command)
    return list(map(os.fsdecode, command)) if isinstance(command, list | tuple) else []


def _note_if_unreachable(python_args: list[str]) -> None:
    """Report a user's script that is started with a flag under which Python ignores our sitecustomize.py."""
    flags = list(itertools.takewhile(lambda arg: arg.startswith("-"), python_args))
    script = next(iter(python_args[len(flags) :]), "")
    is_users = script.endswith(".py") and frames.code_owner(os.path.abspath(script)) == frames.USER
    if is_users and {"-I", "-E", "-S"} & set(flags):
        for watch in _open_watches:
            watch.session.skip(script, "it was started with -I, -E or -S, which keep dpaudit out", "inconclusive")


class _JoinWhenUnpickled:
    """An object whose unpickling makes the process join a watch's job."""

    def __init__(self, watch: _Watch) -> None:
        self._path = str(watch.folder.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return join, (self._path,)


def _preparation_that_joins(original: Any) -> Any:
    """Wrap ``get_preparation_data`` for a fork server's children, whose environment may be older than the watch."""

    def prepare(name: str) -> dict[str, Any]:
        data = original(name)
        popen = frames.caller().f_locals.get("self")
        if getattr(popen, "method", None) == "forkserver":
            data["dpaudit"] = [_JoinWhenUnpickled(watch) for watch in _open_watches]
        return data

    return prepare


def _note_exit(status: object) -> None:
    """Remember the first cause of a failing exit. A launcher's own exit follows the one that has the cause."""
    global _exit_cause
    if status in (0, None):
        _exit_cause = None
    elif _reporters() and _exit_cause is None:
        _exit_cause = sys.exc_info()[1] or SystemExit(status)


def _sys_exit_that_records(original: Any) -> Any:
    def exit(status: object = None, /) -> None:
        _note_exit(status)
        original(status)

    return exit


def _os_exit_that_saves(original: Any) -> Any:
    """Wrap ``os._exit``, which skips exit handlers. It is also how multiprocessing ends a forked child."""

    def exit(status: int) -> None:
        try:
            _note_exit(status)
            _leave(_exit_cause)
        finally:
            original(status)

    return exit


def _rendezvous_that_registers(original: Any) -> Any:
    """Wrap ``rendezvous`` to save the rank and the world size before the rank waits for the others."""

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Any:
        for reporter in _reporters():
            start_methods.note_if_rerunning_main(reporter.session)
            reporter.register((rank, world_size) if min(rank, world_size) >= 0 else None)
        return original(url, rank, world_size, **kwargs)

    return rendezvous


def _set_group_that_activates(original: Any) -> Any:
    """Wrap the function that sets the default process group, to mark the process as active."""

    def set_default_group(group: Any) -> None:
        original(group)
        if group is not None:
            for reporter in _reporters():
                reporter.mark_active((dist.get_rank(), dist.get_world_size()))

    return set_default_group


def _all_patches() -> Iterator[Patch]:
    yield Patch(subprocess.Popen, "__init__", _popen_that_joins)
    yield from (Patch(subprocess.Popen, name, _recording_exit_status) for name in ("wait", "poll"))
    yield Patch(spawn, "get_preparation_data", _preparation_that_joins)
    yield Patch(sys, "exit", _sys_exit_that_records)
    yield Patch(os, "_exit", _os_exit_that_saves)
    if dist.is_available():
        yield Patch(*private_c10d.RENDEZVOUS, _rendezvous_that_registers)
        yield Patch(*private_c10d.SET_DEFAULT_GROUP, _set_group_that_activates)


_patches = Shared(lambda: patched(_all_patches()))
