"""Carries the open watches into this process's children.

A new interpreter finds them through its environment (see startup/sitecustomize.py), and a forked one inherits them.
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
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing import spawn
from types import FrameType
from typing import Any

import torch.distributed as dist

from dpaudit.core import frames
from dpaudit.core.patches import Patch, Shared, patched
from dpaudit.core.session import Session
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.processes import merging, watchdog
from dpaudit.processes.folder import JOBS, JobFolder, carrying
from dpaudit.processes.in_process import auditing
from dpaudit.processes.isolation import private_view, shell
from dpaudit.processes.plan import Plan
from dpaudit.processes.quick import ended_before_failing, shortened
from dpaudit.processes.reporter import Member
from dpaudit.report.records import Finding

_POPEN = inspect.signature(subprocess.Popen.__init__)


@dataclass(eq=False)
class _Watch:
    folder: JobFolder
    session: Session
    member: Member | None = None  # None in the process that opened the watch


_open: list[_Watch] = []
_exit_cause: BaseException | None = None  # why sys.exit was called, which an exit handler has no other way to learn


@contextmanager
def following_children(session: Session, plan: Plan) -> Iterator[Callable[[], None]]:
    """Yields the function that brings in the reports of the children that have ended."""
    with JobFolder.made_for(plan) as folder, _carried(watch := _Watch(folder, session)):
        new: list[Finding] = []

        def collect() -> None:
            if not watch.member:
                new.extend(merging.merge_states(session, [state for state in folder.states() if state.has_ended]))

        try:
            yield collect
        finally:
            if watch.member:  # a forked child has come out of the block
                watch.member.leave(sys.exc_info()[1])
            else:
                new += merging.merge_states(session, states := folder.states())
                session.note(*merging.early_ends(states, folder.refusals(), session.report()))
    if new:
        session.announce(new)


def join(path: str, at_exit: Callable[[Callable[[], None]], object] = atexit.register) -> None:
    """Make this process, for the rest of its life, a member of the job that has this folder."""
    folder = JobFolder(path)
    if any(watch.folder.path == folder.path for watch in _open) or not folder.path.exists():
        return
    plan, session, contexts = folder.plan(), Session(), ExitStack()
    session.ignore = plan.ignore
    with session.guarded("a child process"):
        if plan.private_files:
            let_run = functools.partial(shell.let_run, session)
            contexts.enter_context(
                private_view.private_view(folder.path, private_view.shared_places(folder.path), let_run)
            )
        if plan.quick:
            contexts.enter_context(shortened(session, ends=not plan.is_paced))
        contexts.enter_context(auditing(session, plan))
        for extra in plan.extras:
            contexts.enter_context(extra(session))
        if plan.quick:
            contexts.enter_context(ended_before_failing(session))
        if folder.is_supervised and dist.is_available():
            contexts.enter_context(patched(Patch(kind, "wait", watchdog.with_a_frame) for kind in private_c10d.AWAITED))
    member = Member(folder, session, plan.steps, contexts)
    contexts.enter_context(_carried(_Watch(folder, session, member)))
    *_, program = frames.outwards(sys._current_frames().get(threading.main_thread().ident or 0))
    at_exit(lambda: _leave(None if _has_returned(program) else getattr(sys, "last_value", _exit_cause)))
    member.appear()


def _has_returned(frame: FrameType) -> bool:
    """If the program's outermost frame has, the script caught whatever it raised, a ``sys.exit`` included."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _members() -> list[Member]:
    return [watch.member for watch in _open if watch.member]


def _leave(error: BaseException | None) -> None:
    for member in reversed(_members()):
        member.leave(error)


@contextmanager
def _carried(watch: _Watch) -> Iterator[None]:
    _follow_forks()
    _open.append(watch)
    os.environ.update(carrying(os.environ, [watch.folder]))
    try:
        with _patches:
            yield
    finally:
        _open.remove(watch)
        _drop(JOBS, str(watch.folder.path))
        if JOBS not in os.environ:
            _drop("PYTHONPATH", carrying({}, [])["PYTHONPATH"])


def _drop(variable: str, entry: str) -> None:
    """Watches may end in any order, and the script may have added entries of its own."""
    if kept := [other for other in os.environ.pop(variable, entry).split(os.pathsep) if other != entry]:
        os.environ[variable] = os.pathsep.join(kept)


@functools.cache
def _follow_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forked)


def _forked() -> None:
    global _exit_cause
    _exit_cause = None
    for watch in reversed(list(_open)):
        watch.session.after_fork()
        watch.member = (
            watch.member.hand_on() if watch.member else Member(watch.folder, watch.session, None, ExitStack())
        )
        if not watch.folder.path.exists():  # a fork server has outlived the watch that it started in
            watch.member.contexts.close()


def _starting(original: Any) -> Any:
    """For a child that is given an environment of its own, or a command line that ignores it."""

    def start(*args: Any, **kwargs: Any) -> None:
        call = _POPEN.bind(*args, **kwargs)
        given = call.arguments.get("env")
        environment = os.environ if given is None else given
        words = _words(call.arguments["args"])
        is_python = bool(words) and os.path.basename(words[0]).startswith("python")
        if (is_python or JOBS in environment) and all(isinstance(name, str) for name in environment):
            call.arguments["env"] = {**environment, **carrying(environment, (watch.folder for watch in _open))}
        if is_python:
            _note_isolated(words[1:])
        original(*call.args, **call.kwargs)

    return start


def _awaiting(original: Any) -> Any:
    """A process cannot learn its own status from a ``raise SystemExit``, but its parent does."""

    def status(child: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> int | None:
        if (code := original(child, *args, **kwargs)) and code > 0:
            for watch in _open:
                watch.folder.write_status(child.pid, code)
        return code

    return status


def _words(command: Any) -> list[str]:
    if isinstance(command, str):
        return command.split()
    return list(map(os.fsdecode, command)) if isinstance(command, list | tuple) else []


def _note_isolated(words: list[str]) -> None:
    flags = list(itertools.takewhile(lambda word: word.startswith("-"), words))
    script = next(iter(words[len(flags) :]), "")
    is_users = script.endswith(".py") and frames.code_owner(os.path.abspath(script)) == frames.USER
    if is_users and {"-I", "-E", "-S"} & set(flags):
        for watch in _open:
            watch.session.skip(script, "it was started with -I, -E or -S, which keep dpaudit out", "inconclusive")


class _Join:
    """Joins when it is unpickled."""

    def __init__(self, watch: _Watch) -> None:
        self._path = str(watch.folder.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return join, (self._path,)


def _preparing(original: Any) -> Any:
    """A fork server's children have the server's environment, which may be older than the watch."""

    def prepare(name: str) -> dict[str, Any]:
        is_served = frames.caller().f_globals["__name__"].endswith("forkserver")
        return {**original(name), "dpaudit": list(map(_Join, _open))} if is_served else original(name)

    return prepare


def _note_exit(status: object) -> None:
    """A launcher's own exit with a failing status follows the one that has the cause."""
    global _exit_cause
    if status in (0, None):
        _exit_cause = None
    elif _members() and _exit_cause is None:
        _exit_cause = sys.exc_info()[1] or SystemExit(status)


def _exiting(original: Any) -> Any:
    def exit(status: object = None, /) -> None:
        _note_exit(status)
        original(status)

    return exit


def _exiting_at_once(original: Any) -> Any:
    """This is also how multiprocessing ends a forked child."""

    def exit(status: int) -> None:
        try:
            _note_exit(status)
            _leave(_exit_cause)
        finally:
            original(status)

    return exit


def _meeting(original: Any) -> Any:
    """A rank that waits for the others must be seen, with how many they are."""

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Any:
        for member in _members():
            member.appear((rank, world_size) if min(rank, world_size) >= 0 else None)
        return original(url, rank, world_size, **kwargs)

    return rendezvous


def _grouping(original: Any) -> Any:
    def set_default_group(group: Any) -> None:
        original(group)
        for member in _members() if group is not None else ():
            member.take_part((dist.get_rank(), dist.get_world_size()))

    return set_default_group


def _all_patches() -> Iterator[Patch]:
    yield Patch(subprocess.Popen, "__init__", _starting)
    yield from (Patch(subprocess.Popen, name, _awaiting) for name in ("wait", "poll"))
    yield Patch(spawn, "get_preparation_data", _preparing)
    yield Patch(sys, "exit", _exiting)
    yield Patch(os, "_exit", _exiting_at_once)
    if dist.is_available():
        yield Patch(*private_c10d.RENDEZVOUS, _meeting)
        yield Patch(*private_c10d.SET_DEFAULT_GROUP, _grouping)


_patches = Shared(lambda: patched(_all_patches()))
