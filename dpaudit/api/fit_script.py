"""``dpaudit.fit_script``: each GPU's peak memory for a whole script. Does not import torch."""

import os
from collections.abc import Iterable

from dpaudit.api.compare_script import command_line, existing_script
from dpaudit.core import options
from dpaudit.fit import cards, search
from dpaudit.fit.driver import Request, forecast_script
from dpaudit.isolation.run import IsolationOptions
from dpaudit.processes.plan import Script
from dpaudit.report.ignoring import Ignore
from dpaudit.report.report import Report


def fit_script(
    script: str | os.PathLike[str],
    args: Iterable[object] = (),
    *,
    gpus: int | None = None,
    ranks: int | None = None,
    card: str | None = None,
    memory: int | str | None = None,
    longest: bool = False,
    ignore: str | Iterable[str] = (),
    allow_network: bool = False,
    isolation: bool = True,
) -> Report:
    """Forecast whether a script fits in GPU memory, as ``dpaudit fit`` does, and return the report.

    ``report.memory`` has an entry for each GPU. The report is not ``ok`` if the job does not fit, is too close to
    call, or fails. The run is isolated: it changes no file and sends nothing.

    Args:
        script: the path of a Python file.
        args: its command-line arguments. For a ``"{}"`` among them, the largest value that fits is found, and is
            ``report.largest_value``.
        gpus: the number of GPUs on each node; by default one for each rank.
        ranks: start this many ranks, as torchrun would.
        card: a name such as ``"h100"`` or ``"a100-40gb"``.
        memory: the memory of each GPU, in bytes or as text such as ``"24GB"``.
        longest: read each dataset, and measure a batch of its largest samples.
        ignore: rule names, each optionally narrowed to a path or module.
        allow_network: let the script connect, and keep what it downloads.
        isolation: False lets the script write its made-up weights to real files, and upload.
    """
    job = Script(existing_script(script), command_line("args", args))
    request = Request(
        None if gpus is None else options.device_count("gpus", gpus),
        None if ranks is None else options.device_count("ranks", ranks),
        None if card is None else cards.card_named(str(card)),
        None if memory is None else cards.size_in_bytes(str(memory)),
        longest,
        Ignore(ignore),
        IsolationOptions(isolation, allow_network),
    )
    if not search.has_placeholder(job):
        outcome = forecast_script(job, request)
    elif request.capacity is None:
        raise ValueError(f"to find the largest value for {search.PLACEHOLDER}, give card or memory")
    else:
        outcome = search.largest_that_fits(job, request, lambda value, outcome: None)
    if outcome.interrupted:
        raise KeyboardInterrupt
    return outcome.report
