import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import dpaudit
from dpaudit.cli import main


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
    def python(*words):
        return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=400)

    return python


@pytest.fixture
def run(python):
    """``dpaudit run``, in a process of its own."""
    return lambda *words: python("-m", "dpaudit", "run", *words)


@pytest.fixture
def command(capsys, monkeypatch):
    """Any other command, in this process."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["dpaudit"])

    def command(*words):
        try:
            status = main(words)
        except SystemExit as stop:
            status = stop.code
        return subprocess.CompletedProcess(words, status, *capsys.readouterr())

    return command
