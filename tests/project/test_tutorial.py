"""The tutorial, followed as a reader would: save each file, apply each diff, and run each command."""

import os
import re
import shlex
from pathlib import Path

from dpaudit.cli import main
from tests import warm
from tests.project.test_manual import ROOT, text_of


def save(code):
    Path(code.splitlines()[0].removeprefix("# ")).write_text(code)


def apply(diff):
    header, *lines = diff.splitlines(keepends=True)
    file = Path(header.removeprefix("--- ").strip())
    old, new = ("".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
    assert file.read_text().count(old) == 1
    later = file.stat().st_mtime + 2  # cached bytecode is reused for a file of the same size and second
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, (later, later))


def run(command, capfd):
    """The exit status, and all that was printed."""
    program, *words = shlex.split(command)
    if program == "dpaudit":
        with warm.jobs():
            return main(words), "".join(capfd.readouterr())
    done = warm.run(*words) if program == "python" else warm.run("-m", program, *words)
    return done.returncode, done.stdout + done.stderr


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # a fix may keep the file's size and its second
    statuses, printed = [], ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text_of(ROOT / "docs/tutorial.md"), re.S | re.M):
        if language == "sh":
            status, printed = run(block, capfd)
            statuses.append(status)
        elif language == "text":
            unwrapped = " ".join(printed.split())
            assert [line for line in block.splitlines() if " ".join(line.split()) not in unwrapped] == [], printed
        else:
            {"python": save, "diff": apply}[language](block)
    assert statuses == [0, 0, 0, 1, 0, 1, 0]
