import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import dpaudit
from dpaudit.cli import main
from tests import warm


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(dpaudit.__file__).parent.parent), prepend=os.pathsep)


@pytest.fixture
def write():
    def write(name, *texts):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("".join(map(textwrap.dedent, texts)), encoding="utf-8")
        return name

    return write


@pytest.fixture
def python():
    """In a new interpreter, which takes seconds if it imports torch."""

    def python(*words):
        return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=400)

    return python


@pytest.fixture
def run_afresh(python):
    """``dpaudit run`` as a user starts it, for tests of how a job's processes begin and end."""
    return functools.partial(python, "-m", "dpaudit", "run")


@pytest.fixture
def run(command):
    return functools.partial(command, "run")


@pytest.fixture
def command(capfd, monkeypatch):
    """A command, in this process. Its jobs are forked from a server that has imported torch."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["dpaudit"])

    def command(*words):
        try:
            with warm.jobs():
                status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return subprocess.CompletedProcess(words, status, *capfd.readouterr())

    return command
