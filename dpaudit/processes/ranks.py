"""``--ranks N``: what torchrun does on one machine, on loopback.

This is a program of its own, so that a forked rank runs the script at the top of its stack and ends as Python does.
With a count of 0 the script runs in this process, as no rank, but in the job from its first line.
"""

import atexit
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator

import numpy
import torch

from dpaudit.core.torch_private.lookup import exiting_on_missing_names
from dpaudit.processes import signals, systems
from dpaudit.processes.folder import JobFolder, variables_to_join
from dpaudit.processes.plan import Script
from dpaudit.processes.script import print_traceback, run_as_main

with exiting_on_missing_names():
    from dpaudit.processes import following, stores

_POLL = 0.05

Poll = Callable[[], int | None]  # a process's exit status, once it has one


def main(path: str, count: str, *words: str) -> None:
    """Run the script of ``words`` as ``count`` ranks of the job whose folder is ``path``, and exit with its status."""
    folder, script = JobFolder(path), Script.from_words(words)
    if count == "0":
        return _run_script(folder, script)
    listener = socket.create_server((systems.LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    if forks := _may_fork() and not script.is_command:
        if not torch.cuda.device_count():  # or else importing it might start CUDA
            importlib.import_module("torch._dynamo")  # every optimizer does
        freeze_heap()
    ranks: dict[int, Poll] = {}
    for variables in _rank_variables(int(count), port, folder.plan().running_ranks):
        if not forks:
            # Seeds that differ, as those of real ranks do, yet repeat from run to run.
            environment = {"PYTHONHASHSEED": variables["RANK"], **os.environ, **variables}
            environment |= variables_to_join(environment, [folder])
            process = subprocess.Popen(script.command([sys.executable, "-u"]), env=environment, close_fds=False)
            ranks[process.pid] = process.poll
        elif pid := os.fork():
            ranks[pid] = _poll_of(pid)
        else:
            listener.close()
            os.environ.update(variables)
            return _run_script(folder, script)
    store = stores.serve(listener)  # as under torchrun, it outlives any rank
    status = _wait_for(ranks, folder)
    del store
    os._exit(status)  # spares the second that torch takes to unload


def freeze_heap() -> None:
    """Keep the garbage collector off all present objects, so that forked processes go on sharing their pages."""
    gc.freeze()
    if "triton" in sys.modules:  # it reports its frozen objects as leaked; collecting them makes each exit slower
        atexit.register(gc.unfreeze)


def _rank_variables(count: int, port: int, only: tuple[int, ...] = ()) -> Iterator[dict[str, str]]:
    """Yield, for each rank or for ``only`` those, the environment variables that torchrun would set."""
    shared = {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(count)),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": systems.LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }
    for rank in only or range(count):
        yield shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))


def _may_fork() -> bool:
    """Return whether the ranks can be forked, which saves importing torch in each.

    Forked ranks share one hash seed. Real ranks do so only if PYTHONHASHSEED fixes it, and otherwise go through a set
    in different orders.
    """
    return sys.platform == "linux" and os.environ.get("PYTHONHASHSEED", "").isdigit()


def _run_script(folder: JobFolder, script: Script) -> None:
    """Join the job and run the script in this process."""
    # A new process would seed these from the system. Python's own generator does so after a fork.
    torch.default_generator.seed()
    numpy.random.seed()
    following.join(str(folder.path))
    try:
        run_as_main(script)
    except SystemExit as exit:
        sys.exit(exit.code)  # shows the cause to `following`
    except BaseException as error:
        print_traceback(error)
        sys.exit(1)


def _poll_of(pid: int) -> Poll:
    """Return the equivalent of ``Popen.poll`` for a forked child."""

    def poll() -> int | None:
        done, status = os.waitpid(pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if done else None

    return poll


def _wait_for(ranks: dict[int, Poll], folder: JobFolder) -> int:
    """Wait for the ranks, and return the first failing status or 0. After a failure the other ranks are ended."""
    failure, deadline = 0, float("inf")
    with signals.forwarded(lambda: list(ranks)) as received:
        while ranks:
            time.sleep(_POLL)
            for pid, poll in list(ranks.items()):
                if (status := poll()) is not None:
                    del ranks[pid]
                    failure = failure or (status if status >= 0 else 128 - status)
            if (failure or set(received) - {signal.SIGINT}) and deadline == float("inf"):
                deadline = time.monotonic() + signals.GRACE
                if not received or received[-1] == signal.SIGINT:  # any other signal was forwarded to them
                    signals.send(ranks, signal.SIGTERM)
            if time.monotonic() > deadline or not folder.has_living_supervisor:
                signals.send(ranks, signals.KILL)
    return failure


if __name__ == "__main__":
    main(*sys.argv[1:])
