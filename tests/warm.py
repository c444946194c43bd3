"""``Popen`` for Python commands, whose processes are forked from a server that has imported torch.

That saves some seconds for each. The child gets the caller's environment, folder and streams, runs its program at the
top of its stack, and ends as Python does. It joins a job at once, where a new interpreter would as it imports torch.
"""

import atexit
import functools
import importlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from dpaudit.isolation import launcher
from dpaudit.isolation.inside import startup
from dpaudit.isolation.settings import load_settings
from dpaudit.processes import supervisor

PRELOADED = (
    "torch._dynamo",
    "dpaudit.processes.ranks",
    "dpaudit.compare.reference_run",
    "dpaudit.compare.entry_points",
    "dpaudit.compare.reruns.original",
    "dpaudit.compare.reruns.reshuffled",
    "dpaudit.compare.reruns.same_batch",
    "dpaudit.distributed.recorder",
)
_starting = threading.Lock()


@functools.cache
def _server():
    ours, theirs = socket.socketpair()
    root = str(Path(__file__).parents[1])
    search = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": search, "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", __name__, str(theirs.fileno())]
    with theirs:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        process = subprocess.Popen(command, cwd=root, env=environment, pass_fds=[theirs.fileno()], **streams)
    maker = os.getpid()
    atexit.register(lambda: os.getpid() == maker and (ours.shutdown(socket.SHUT_RDWR), process.wait()))
    return ours


class Popen:
    """Streams are inherited, or else files or ``DEVNULL``."""

    def __init__(self, command, env=None, cwd=None, stdin=None, stdout=None, stderr=None, close_fds=None):
        self.returncode = None
        self._connection, theirs = socket.socketpair()
        with theirs, open(os.devnull, "r+b") as null, _starting:
            streams = [null if stream == subprocess.DEVNULL else stream for stream in (stdin, stdout, stderr)]
            descriptors = [number if stream is None else stream.fileno() for number, stream in enumerate(streams)]
            socket.send_fds(_server(), [b"."], [theirs.fileno(), *descriptors])
        words = [str(word) for word in command[1:]]
        self._connection.sendall(pickle.dumps((words, dict(os.environ if env is None else env), cwd or os.getcwd())))
        self.pid = self._number()

    def _number(self):
        return int(self._connection.recv(12, socket.MSG_WAITALL))

    def poll(self, seconds=0):
        if self.returncode is None and select.select([self._connection], [], [], seconds)[0]:
            self.returncode = self._number()
            self._connection.close()
        return self.returncode

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.poll(None)


def run(*words, timeout=400, **options):
    """``python WORDS``, to its end."""
    with tempfile.TemporaryFile("a+") as stdout, tempfile.TemporaryFile("a+") as stderr:
        with Popen([sys.executable, *words], stdout=stdout, stderr=stderr, **options) as process:
            if process.poll(timeout) is None:
                os.kill(process.pid, signal.SIGKILL)
        stdout.seek(0), stderr.seek(0)
        return subprocess.CompletedProcess(words, process.returncode, stdout.read(), stderr.read())


@contextmanager
def jobs(log=None):
    """The jobs that this process starts meanwhile are forked. ``log`` takes what they would write to the terminal."""
    start = functools.partial(Popen, stdout=log, stderr=log)
    with mock.patch.object(supervisor, "subprocess", SimpleNamespace(Popen=start)):
        yield


def _serve(control):
    """Returns only in a child, with its request."""
    for name in PRELOADED:
        importlib.import_module(name)
    importlib.import_module("dpaudit.processes.ranks").freeze_heap()
    while descriptors := socket.recv_fds(control, 1, 4)[1]:
        if not os.fork():
            control.close()
            return _start(socket.socket(fileno=descriptors[0]), descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
        os.waitpid(-1, os.WNOHANG)
    with suppress(ChildProcessError):  # so that their CPU time counts as the suite's
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    os._exit(0)


def _start(line, streams):
    """One process stays, to tell the caller the other's status."""
    with line.makefile("rb") as file:
        request = pickle.load(file)
    if pid := os.fork():
        with ExitStack() as ending:
            ending.callback(os._exit, 0)
            line.sendall(b"%12d" % pid)
            line.sendall(b"%12d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    line.close()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    return request


def _be_python(words, environment, folder):
    import numpy
    import torch

    from dpaudit.processes import following, ranks
    from dpaudit.processes.folder import JOBS
    from dpaudit.processes.plan import Script
    from dpaudit.processes.script import run_as_main

    os.environ.clear()
    os.environ.update({"PYTHONHASHSEED": "0", **environment})  # with one, ranks are forked even if the script has sets
    os.chdir(folder)
    tempfile.tempdir = None
    if launcher.__file__ in words:  # a fork has a single thread, so it can enter the barrier itself
        settings_file, _, *words = words[words.index(launcher.__file__) + 1 :]
        launcher.enter_barrier(load_settings(settings_file))
    startup.start()
    torch.default_generator.seed()
    numpy.random.seed()
    torch._dynamo.config.disable = environment.get("TORCH_COMPILE_DISABLE") == "1"
    if words[0] == "-u":
        sys.stdout.reconfigure(write_through=True)
        words = words[1:]
    if words[:2] == ["-m", ranks.__name__]:
        return ranks.main(*words[2:])
    for path in filter(None, environment.get(JOBS, "").split(os.pathsep)):
        following.join(path)
    is_module = words[0] == "-m"
    name, *arguments = words[1:] if is_module else words
    run_as_main(Script(name, tuple(arguments), is_module))


if __name__ == "__main__":
    _be_python(*_serve(socket.socket(fileno=int(sys.argv[1]))))
