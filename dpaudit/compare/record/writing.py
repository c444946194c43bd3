"""Writes a rank's draws, data, results and reported numbers to the tape."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dpaudit.compare.events.batch_data import DataFacts, data_key, sample_digests
from dpaudit.compare.events.draw_facts import DrawFacts, draw_key, row_sums, row_sums_near
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.reported_numbers import POOLED, WAITED, NumberFacts, ReportedNumber
from dpaudit.compare.events.rng import RngDigest
from dpaudit.compare.events.summaries import Summary
from dpaudit.compare.events.tape import Writer
from dpaudit.compare.events.written_files import is_written_file
from dpaudit.core import numerics
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.report.records import Location


def record_draw(tape: Writer, name: str, drawn: Tensor, replica: int) -> None:
    """Write a random tensor, with the row sums of the input that it is drawn for."""
    if not private_autograd.in_backward():  # a checkpoint repeats its draws, and the reference its own
        key = draw_key(name, drawn)
        with private_dispatcher.unobserved():
            facts = DrawFacts(tuple(drawn.shape), row_sums_near(drawn))
            tape.add(key, facts, drawn.bool() if name == "bernoulli_" else drawn, replica)


def record_rows(tape: Writer, name: str, values: Tensor, replica: int) -> None:
    """Write the shape and row sums of what goes into an operation across the batch, such as a training BatchNorm."""
    if not private_autograd.in_backward():
        key = draw_key(name, values)
        with private_dispatcher.unobserved():
            tape.add(key, DrawFacts(tuple(values.shape), row_sums(values)), replica=replica)


def record_data(tape: Writer, operation: str, data: Sequence[Tensor], rng_digest: RngDigest | None) -> None:
    """Write the data that an operation uses, for the case that no DataLoader gave it."""
    with private_modes.no_function_modes():
        tape.add(
            data_key(operation, data), DataFacts(tuple(tuple(tensor.shape) for tensor in data), rng_digest), list(data)
        )


def record_result(tape: Writer, operation: str, summary: Summary) -> None:
    """Write the summary of an operation's result."""
    tape.add(("result", here(), operation), summary)


def record_numbers(tape: Writer, place: Location | None, numbers: Iterable[ReportedNumber]) -> None:
    """Write the numbers that a line reports, each with what has come before it in this window."""
    events = tape.window.events
    follows_evaluation = "evaluation" in events and not is_written_file(place)
    for number in numbers:
        tape.add(("number", place), NumberFacts(number, follows_evaluation, POOLED in events, WAITED in events))


def record_evaluation(tape: Writer, data: Sequence[Tensor]) -> None:
    """Write the size of a batch that is evaluated.

    For the window's first, add its samples' hashes: the reference may have drawn others.
    """
    with private_dispatcher.unobserved():
        is_first = "evaluation" not in tape.window.events
        tape.add("evaluation", (len(data[0]), sample_digests(data[0]) if is_first else []))


def half_precision_error(tensor: Tensor) -> float:
    """Return the largest norm of the error that this tensor got as it was cast to half precision; 0 for other types."""
    with private_dispatcher.unobserved():
        if tensor.dtype not in (torch.float16, torch.bfloat16):
            return 0.0
        limits = torch.finfo(tensor.dtype)
        return limits.eps / 2 * (numerics.norm([tensor]) + limits.smallest_normal * tensor.numel() ** 0.5)
