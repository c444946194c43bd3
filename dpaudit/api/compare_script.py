"""``dpaudit.compare_script``: a whole script on several devices against one. Does not import torch."""

import os
from collections.abc import Iterable

from dpaudit.compare.driver import Comparison
from dpaudit.core import options
from dpaudit.isolation.run import IsolationOptions
from dpaudit.processes.plan import Plan, Script
from dpaudit.report.ignoring import Ignore
from dpaudit.report.report import Report


def compare_script(
    script: str | os.PathLike[str],
    args: Iterable[object] = (),
    *,
    gpus: int | None = None,
    ranks: int | None = None,
    one_device_args: Iterable[object] = (),
    steps: int | None = None,
    ignore: str | Iterable[str] = (),
    allow_network: bool = False,
    isolation: bool = True,
    seed: int = 0,
) -> Report:
    """Run a script on several devices and on one, in processes of their own, as ``dpaudit compare`` does.

    If the script fails, the report is not ``ok``, and says why. Both runs are isolated: they change no file and
    send nothing. On a system that cannot enforce that, this raises RuntimeError.

    Args:
        script: the path of a Python file.
        args: its command-line arguments.
        gpus: give it this many virtual GPUs.
        ranks: start this many processes, as torchrun would.
        one_device_args: further arguments for the run on one device.
        steps: end the script after this many calls of a parallel model.
        ignore: rule names, each optionally narrowed to a path or module.
        allow_network: let the run on several devices connect, and keep what it downloads.
        isolation: False lets both runs change real files, and upload.
        seed: for the generators that the script leaves unseeded.
    """
    path = existing_script(script)
    gpus = None if gpus is None else options.device_count("gpus", gpus)
    ranks = None if ranks is None else options.device_count("ranks", ranks)
    plan = Plan(gpus, steps=None if steps is None else options.batch_size("steps", steps), ignore=Ignore(ignore))
    arguments, one_device_arguments = command_line("args", args), command_line("one_device_args", one_device_args)
    isolation_options = IsolationOptions(isolation, allow_network)
    seed = options.integer("seed", seed)
    outcome = Comparison(
        Script(path, arguments), plan, ranks, one_device_arguments, isolation=isolation_options, seed=seed
    ).run()
    if outcome.interrupted:
        raise KeyboardInterrupt
    return outcome.report


def existing_script(script: str | os.PathLike[str]) -> str:
    """Return a script's path, after checking that it can be run."""
    if not os.path.isfile(path := os.fspath(script)):
        raise FileNotFoundError(f"there is no script {path!r}")
    options.refuse_notebook(path)
    return path


def command_line(name: str, values: Iterable[object]) -> tuple[str, ...]:
    """Return command-line arguments as strings."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f'{name} must be a list of words, such as ["--epochs", 1], not {type(values).__name__}')
    return tuple(map(str, values))
