import os
import socket
import subprocess
import sys
import tempfile
import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from dpaudit.isolation.choice import CHOSEN_BARRIER, choose_barrier
from dpaudit.isolation.run import IsolationOptions, isolated_run
from dpaudit.isolation.settings import IsolationError
from dpaudit.processes.folder import variables_to_join

BARRIERS = ["namespaces", "landlock"] if sys.platform == "linux" else ["sandbox-exec"]


def require(barrier):
    with mock.patch.dict(os.environ, {CHOSEN_BARRIER: barrier}):
        try:
            choose_barrier(os.path.realpath(tempfile.gettempdir()))
        except IsolationError as error:
            pytest.skip(str(error))


@pytest.fixture(params=BARRIERS)
def barrier(request, monkeypatch):
    """Runs the test behind each barrier of this system."""
    require(request.param)
    monkeypatch.setenv(CHOSEN_BARRIER, request.param)
    return request.param


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


def snapshot(folder):
    """All that a change could touch: each entry's contents, mode, time and number of links."""

    def describe(path):
        status = path.lstat()
        contents = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        return contents, status.st_mode, status.st_mtime_ns, status.st_nlink

    return {str(path.relative_to(folder)): describe(path) for path in Path(folder).rglob("*")}


@contextmanager
def isolated(*command, **options):
    """Run a command to its end. Yields the run, whose files are still there, and the finished process."""
    with isolated_run(IsolationOptions(**options)) as run:
        words, environment = run.wrap(list(map(str, command)), os.environ | variables_to_join(os.environ, []))
        yield run, subprocess.run(words, env=environment, capture_output=True, text=True, timeout=300)


def python(source, *arguments, **options):
    """As ``isolated``, for a script.py with this source."""
    Path("script.py").write_text(textwrap.dedent(source).lstrip("\n"))
    return isolated(sys.executable, "script.py", *arguments, **options)


class Server:
    """A socket of the real machine, which counts who reaches it."""

    def __init__(self, family=socket.AF_INET, kind=socket.SOCK_STREAM, address=("127.0.0.1", 0)):
        self.socket = socket.socket(family, kind)
        self.socket.bind(address)
        if kind == socket.SOCK_STREAM:
            self.socket.listen()
        self.socket.setblocking(False)
        self.address = self.socket.getsockname()

    def was_reached(self):
        try:
            self.socket.accept()[0].close() if self.socket.type == socket.SOCK_STREAM else self.socket.recv(1)
        except BlockingIOError:
            return False
        return True


@pytest.fixture
def server():
    server = Server()
    with server.socket:
        yield server
