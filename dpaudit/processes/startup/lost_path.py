"""Brings a Python process back into its job after a shell script has replaced its path, as in ``PYTHONPATH=. python``.

Python then finds no ``sitecustomize.py`` of ours. It does import the module of each category in PYTHONWARNINGS, so a
command's job names this one there. The interpreter starts again with the path mended, before the script has begun.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


class Unused(Warning):
    """The category that PYTHONWARNINGS names. Nothing warns with it."""


_folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
if os.environ.get("DPAUDIT_JOBS") and os.name == "posix" and _HERE not in _folders:
    os.environ["PYTHONPATH"] = os.pathsep.join([_HERE, *_folders] if any(_folders) else [_HERE])
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
