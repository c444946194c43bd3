"""The command line. ``parser.py`` reads the arguments, and each command's module has a ``main`` that calls a feature.

``dpaudit run --gpus 2 train.py`` passes through ``parser.py`` and ``run.py``, which starts the job in ``processes/``.
``progress.py`` shows how far it is, and ``output.py`` prints and saves the report and chooses the exit status.
Only ``check`` imports torch into this process, and only once its arguments are accepted.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from dpaudit.cli import output
from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.cli.parser import parse
from dpaudit.core.torch_private.lookup import MissingName, raising_missing_names
from dpaudit.isolation.settings import IsolationError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv``, by default this process's arguments, and return its exit status."""
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        try:
            with raising_missing_names():
                return int(import_module(f"{__name__}.{args.command}").main(args))
        except (UsageError, IsolationError, MissingName) as error:
            output.emit(f"dpaudit {args.command}: error: {error}\n", sys.stderr)
            return ExitStatus.UNUSABLE.value
    finally:
        # Python would meet a closed pipe as it flushes at exit, print an error and change the status.
        for stream in (sys.stdout, sys.stderr):
            with suppress(UsageError):
                output.emit("", stream)
