"""Identifies random draws and BatchNorm calls, so that those of the two runs can be paired."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpaudit.core import frames
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.core.torch_private import tensors as private_tensors

BATCH_NORM = "batch_norm"


class DrawFacts(NamedTuple):
    """The shape of a draw or of a BatchNorm's input, and the sums by which its rows are recognised."""

    shape: tuple[int, ...]
    sums: Tensor | None


def is_replayed(name: str, drawn: Tensor) -> bool:
    """Return whether the reference needs the ranks' values of this draw.

    It does not for initial weights, which are passed on whole, nor for a loader's seed, since the batches are.
    """
    if name == "random_" and not drawn.ndim:
        return False
    return private_tensors.has_readable_values(drawn) and all(
        frame.f_globals is not vars(torch.nn.init) for frame in _callers()
    )


def generator_of(drawn: Tensor) -> torch.Generator:
    """Return the default generator of the device that the tensor is really on."""
    with private_modes.no_function_modes():
        return torch.cuda.default_generators[drawn.get_device()] if drawn.is_cuda else torch.default_generator


def _callers() -> Iterator[FrameType]:
    """Yield the nearest few calling frames, which are the same in a replica's thread as in the script's."""
    return islice((frame for frame in frames.outwards() if not _only_passes_on(frame.f_code)), 3)


def _only_passes_on(code: CodeType) -> bool:
    """Return whether a function is ours, a function mode's, or a wrapper that takes ``*args``."""
    is_wrapper = bool(code.co_flags & inspect.CO_VARARGS) or code.co_name == "__torch_function__"
    return is_wrapper or frames.is_dpaudit_code(code.co_filename)


def draw_key(name: str, drawn: Tensor) -> Hashable:
    """Return the tape's key for a draw. It has no line, since a replica's thread has none of the script's frames."""
    return "draw", name, drawn.ndim, torch.is_grad_enabled()


def row_sums(tensor: Tensor) -> Tensor:
    """Return the sum of each row, by which the row is recognised in the other run."""
    return tensor.detach().reshape(len(tensor), -1).sum(1, dtype=torch.float32).cpu()


def row_sums_near(drawn: Tensor) -> Tensor | None:
    """Return the row sums of the callers' nearest argument with as many rows as the draw, such as dropout's input."""
    for frame in _callers() if drawn.ndim and drawn.numel() else ():
        names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        arguments: list[Any] = list(map(frames.variables(frame).get, names))
        for value in filter(private_tensors.has_readable_values, arguments):
            if (
                value is not drawn
                and value.shape[:1] == drawn.shape[:1]
                and value.is_floating_point()
                and value.numel()
            ):
                return row_sums(value)
    return None


def normalise_by_chunk(batch_norm: Callable[..., Tensor], chunks: list[Tensor | None], *args: Any) -> Tensor:
    """Return ``torch.batch_norm(*args)`` with each chunk of rows normalised apart, as on its own device.

    Only the first chunk updates the running statistics, and none does if that is None.
    """
    values, weight, bias, mean, variance, *rest = args
    results = [
        batch_norm(values[chunk], weight, bias, *((None, None) if device else (mean, variance)), *rest)
        for device, chunk in enumerate(chunks)
        if chunk is not None
    ]
    return torch.cat(results)[torch.cat([chunk for chunk in chunks if chunk is not None]).argsort()]
