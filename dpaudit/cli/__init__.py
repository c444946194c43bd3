"""The command line. Only ``run`` and ``check`` import torch, and only once their arguments are accepted."""

import sys
from collections.abc import Sequence
from importlib import import_module

from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.cli.parser import parse


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        return int(import_module(f"{__name__}.{args.command}").main(args))
    except UsageError as error:
        print(f"dpaudit {args.command}: error: {error}", file=sys.stderr)
        return ExitStatus.UNUSABLE.value
