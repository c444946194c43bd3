"""Tells a Python script from a command among the words that follow dpaudit's options. Does not import torch."""

import os
import re
import shutil
from argparse import Namespace
from importlib.util import find_spec

from dpaudit.cli.output import UsageError
from dpaudit.core import options
from dpaudit.processes.plan import Script
from dpaudit.processes.script import search_first

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")  # only for the message that --ranks is one launcher too many


def script_of(args: Namespace) -> Script:
    """Return the script, module or command that the arguments name. Raises UsageError if it cannot run."""
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        raise UsageError(f"name a script, a command, or a module after -m: dpaudit {args.command} --gpus 4 train.py")
    if args.ranks and "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("torchrun has started the ranks already; leave out --ranks")
    name, *arguments = words
    if args.module:
        search_first(os.getcwd())
        package = name.partition(".")[0]  # looking further would run the package
        if not package or find_spec(package) is None:
            raise UsageError(f"no module named {name!r}")
    elif program := _program_for(name):
        if args.ranks and os.path.basename(name) in _LAUNCHERS:
            raise UsageError(f"{name} starts the ranks itself; leave out --ranks, and give it GPUs with --gpus")
        return Script(program[0], (*program[1:], *arguments), is_command=True)
    elif not os.access(name, os.R_OK):
        raise UsageError(f"cannot open {name!r}: no such readable file, and no such command on the PATH")
    elif os.path.isdir(name) and not _is_package(name):
        raise UsageError(f"{name!r} is not a script, and has no __main__.py")
    else:
        try:
            options.refuse_notebook(name)
        except ValueError as error:
            raise UsageError(error) from None
    return Script(name, tuple(arguments), args.module)


def _is_package(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, "__main__.py"))


def _program_for(name: str) -> list[str]:
    """Return the words that start ``name`` as a command, or [] if it is Python's to run or does not exist."""
    if os.path.isfile(name) and os.access(name, os.R_OK):
        return _program_for_file(name)
    if os.path.exists(name) and (_is_package(name) or not os.path.isdir(name)):  # the latter may be a pipe
        return []
    if _ASSIGNMENT.match(name) and (env := shutil.which("env")):  # CUDA_VISIBLE_DEVICES=0,1 torchrun ...
        return [env, name]
    return [path] if (path := shutil.which(name)) else []


def _program_for_file(path: str) -> list[str]:
    """Return the words that start a shell script or a compiled program, or [] for any other file."""
    if path.endswith(".py"):
        return []
    with open(path, "rb") as file:
        first_line = file.readline(256)
    if first_line.startswith(b"#!"):
        interpreter = os.fsdecode(first_line[2:]).split()
        if interpreter and not shutil.which(interpreter[0]) and b"python" not in first_line:
            raise UsageError(f"cannot run {path!r}: its first line names {interpreter[0]!r}, which does not exist")
        return [*interpreter, path] if interpreter and b"python" not in first_line else []
    if path.endswith((".sh", ".bash")) and (bash := shutil.which("bash")):
        return [bash, path]
    is_compiled = b"\0" in first_line and not first_line.startswith(b"PK") and not path.endswith(".pyc")
    return [os.path.abspath(path)] if is_compiled and os.access(path, os.X_OK) else []
