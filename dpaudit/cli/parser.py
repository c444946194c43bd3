"""The argparse definitions of all commands. Does not import torch."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dpaudit import __version__
from dpaudit.cli import notation
from dpaudit.core import options
from dpaudit.core.project_settings import ProjectSettings, project_settings
from dpaudit.fit import cards
from dpaudit.processes import systems
from dpaudit.report.ignoring import Ignore

_EXIT_STATUSES = "exit status: 0 passed; 1 failed; 2 inconclusive, or wrong usage; 3 your script failed"
# How a saved report begins, in every release.
_REPORT_OPENINGS = {
    "JSON": re.compile(rb'\{\s*"schema_version":\s*\d+,\s*"ok":'),
    "HTML": re.compile(rb"<!doctype html>.*<title>dpaudit", re.DOTALL),
}


class _Parser(argparse.ArgumentParser):
    """An ArgumentParser whose output survives a closed pipe, which argparse's own does only from Python 3.11 on."""

    def _print_message(self, message: str, file: Any = None) -> None:
        with suppress(OSError):
            super()._print_message(message, file)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the parsed arguments, with the project's settings as defaults. Exits with status 2 on wrong usage."""
    parser = _Parser(
        prog="dpaudit",
        description="Will this PyTorch model compute on N GPUs what it computes on one?",
        epilog=_EXIT_STATUSES,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"dpaudit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, summary, add_options in (
        ("run", "run a script and audit every DataParallel and DDP model that it calls", _run_options),
        ("compare", "run a script on several devices and on one, and compare the training", _compare_options),
        ("fit", "forecast each GPU's peak memory for a script at its real size, without a GPU", _fit_options),
        ("check", "audit one model on random inputs of given shapes", _check_options),
        ("show", "print a saved report", _show_options),
        ("explain", "explain a rule, or list them all", _explain_options),
    ):
        add_options(
            commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_STATUSES, allow_abbrev=False)
        )
    args = parser.parse_args(argv, argparse.Namespace(json=None, log=None))
    if args.command != "explain":
        try:
            if args.json and args.json == args.html:
                raise ValueError("--json and --html name the same file")
            _apply_settings(args, project_settings(Path.cwd()))
        except ValueError as error:
            parser.exit(2, f"dpaudit {args.command}: error: {error}\n")
    return args


def _apply_settings(args: argparse.Namespace, project: ProjectSettings) -> None:
    """Fill in from ``[tool.dpaudit]`` the options that were not given. Ignored rules add up."""
    args.ignore, args.fail_on = [*project.ignore, *args.ignore], args.fail_on or project.fail_on
    if args.command in ("run", "compare", "fit"):
        args.gpus = args.gpus or project.gpus
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            args.ranks = args.ranks or project.ranks
    elif args.command == "check" and not args.compare_devices:
        args.replicas = args.replicas or project.replicas or project.gpus


def _script_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that say which script to run, and on what."""
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE | -- COMMAND) [ARGS ...]"
    add = parser.add_argument
    add("script", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="all that follows the script is the script's")
    add("-m", dest="module", action="store_true", help="SCRIPT is a module's name, as with python -m")
    add("--gpus", type=_device_count, metavar="N", help="give the script N virtual GPUs")
    add("--ranks", type=_device_count, metavar="N", help="start N processes on this machine, as torchrun would")


def _job_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that ``run`` and ``compare`` share."""
    _script_options(parser)
    add = parser.add_argument
    add("--quick", action="store_true", help="jump over most steps and epochs, to the script's end; writes no file")
    add(
        "--time-budget",
        type=_seconds,
        metavar="SECONDS",
        help="end --quick after training for this long (default: 60, once it has taken 64 steps)",
    )
    add("--steps", type=_positive, metavar="N", help="end the script after N audited calls")
    add("--allow-network", action="store_true", help="let compare or --quick download, and keep the downloads")
    add("--no-isolation", action="store_true", help="let compare or --quick change real files, and upload")
    add("--check-ops", action="store_true", help="check indices and values before each risky operation")
    add("-v", "--verbose", action="store_true", help="print the whole report, with every table of shapes")
    _report_options(parser)


def _run_options(parser: argparse.ArgumentParser) -> None:
    _job_options(parser)
    parser.add_argument(
        "--log",
        choices=options.LOG_MODES,
        help="print the chunks of each DataParallel call that has new shapes, or of all calls",
    )


def _compare_options(parser: argparse.ArgumentParser) -> None:
    _job_options(parser)
    parser.add_argument(
        "--one-device-args",
        type=_argument_type(lambda text: tuple(systems.split_arguments(text))),
        default=(),
        metavar="'ARGS'",
        help="further arguments for the run on one device: --one-device-args='--batch-size 64'",
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="the seed for what the script leaves unseeded (default: 0)"
    )


def _fit_options(parser: argparse.ArgumentParser) -> None:
    _script_options(parser)
    parser.description = f"{parser.description}; a {{}} among ARGS finds the largest value that fits"
    add = parser.add_argument
    add("--card", type=_argument_type(cards.card_named), metavar="NAME", help=f"the GPU: {', '.join(cards.CARDS)}")
    add("--memory", type=_argument_type(cards.size_in_bytes), metavar="SIZE", help="each GPU's memory, such as 24GB")
    add("--longest", action="store_true", help="read each dataset, and measure a batch of its largest samples")
    add("--time-budget", type=_seconds, metavar="SECONDS", help="end the script after this long, as under --quick")
    add("--allow-network", action="store_true", help="let the script download, and keep the downloads")
    add("--no-isolation", action="store_true", help="let the script write made-up weights to real files, and upload")
    add("-v", "--verbose", action="store_true", help="print the whole report, with every table of shapes")
    _report_options(parser)


def _check_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        metavar="FILE:NAME",
        help="a class, factory or model: model.py:Net, pkg.nets:build, 'm.py:Net(8, k=3)'",
    )
    add(
        "--input",
        type=_argument_type(notation.input_spec),
        action="append",
        required=True,
        metavar="[NAME=]SHAPE[:DTYPE[:RANGE]]",
        help="one argument of forward, filled at random; repeatable: 6,10,2  ids=8,64:int64:30522  mask=8,64:bool",
    )
    add(
        "--arg",
        type=_argument_type(notation.argument),
        action="append",
        default=[],
        metavar="[NAME=]VALUE",
        help="one argument of the constructor, as a Python literal or a bare word; repeatable",
    )
    add("--replicas", type=_device_count, metavar="N", help="how many GPUs to emulate")
    add("--dim", type=int, help="the axis that DataParallel splits (default: 0)")
    add(
        "--batch-dims",
        type=_argument_type(notation.axes),
        metavar="AXES",
        help="the inputs' true batch axes: 1  or  1,None",
    )
    add("--reduce", choices=("mean", "sum"), help="how your script reduces a loss that the model returns")
    add("--eval", action="store_true", help="put the model in eval mode first")
    add("--sweep", action="store_true", help="also try other batch sizes and replica counts")
    add("--layers", action="store_true", help="add a table of the layers")
    add("--compare-devices", action="store_true", help="compare the CPU with the GPU instead, operation by operation")
    add("--save-repro", type=Path, metavar="DIR", help="with --compare-devices: save a script that shows a mismatch")
    _report_options(parser)


def _show_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", type=Path, metavar="REPORT.json", help="a file written by --json")
    _report_options(parser, json=False)


def _explain_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", metavar="RULE", help="the name in a finding's brackets")


def _report_options(parser: argparse.ArgumentParser, json: bool = True) -> None:
    add = parser.add_argument_group("report").add_argument
    if json:
        add(
            "--json",
            type=_argument_type(partial(_report_file, "JSON")),
            metavar="FILE",
            help="write the report as JSON",
        )
    add(
        "--html",
        type=_argument_type(partial(_report_file, "HTML")),
        metavar="FILE",
        help="write the report as one web page",
    )
    add(
        "--ignore",
        type=_argument_type(_ignore_entry),
        action="append",
        default=[],
        metavar="RULE[:PATTERN]",
        help="leave out a rule, everywhere or for the paths and modules that match; repeatable",
    )
    add(
        "--fail-on",
        choices=list(options.FAIL_LEVELS),
        help="the mildest severity that gives exit status 1 (default: warning)",
    )


def _argument_type(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap a converter for ``type=``, so that argparse shows the text of its ValueError."""

    def converter(text: str) -> Any:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return converter


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a count of 1 or more, such as 4, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    """Return the seconds in a duration such as 90, 90s, 5m or 1h."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(s|m|min|h)?", text.strip())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"expected a time above zero, such as 90 (seconds) or 5m, not {text!r}")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


_device_count = _argument_type(lambda text: options.device_count("the count", _positive(text)))


def _ignore_entry(text: str) -> str:
    Ignore(text)
    return text


def _report_file(form: str, text: str) -> Path:
    """Return a report's path, checked before a long run starts, and absolute as the script may change directory."""
    path = Path(os.path.expanduser(text)).absolute()
    if os.path.isdir(path):
        raise ValueError(f"{text!r} is a directory; name a file")
    if path.suffix == ".py":
        raise ValueError(f"will not write a report over {text!r}; is the report's file name missing?")
    if os.path.isfile(path):
        path = path.resolve()  # /dev/stdout names the file that it was sent to only until that is first replaced
        if not _is_replaceable(path, form):
            raise ValueError(f"will not write over {text!r}, which is not dpaudit's {form} report; name another file")
    elif os.path.exists(path):  # a pipe or a device
        return path
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"cannot write {text!r}: {folder} is not a writable directory")
    return path


def _is_replaceable(path: Path, form: str) -> bool:
    """Return whether a file is empty, or is an earlier report in this form."""
    with suppress(OSError), path.open("rb") as file:
        opening = file.read(1024)
        return not opening or _REPORT_OPENINGS[form].match(opening) is not None
    return False
