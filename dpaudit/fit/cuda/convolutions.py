"""The workspaces of cuDNN's convolutions, from the most similar of those that were measured.

Tensor cores read the channels-last format, with channels padded to 16 bytes. For any other, cuDNN copies some of the
input, the weight and the output into its workspace, and it may add partial sums. Heuristics that it does not document
choose among these algorithms. So each neighbour in ``convolutions.csv`` says which copies its workspace held and how
much more, and that is applied to the sizes at hand. ``scripts/memory_table/`` makes the table.
"""

import csv
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from dpaudit.fit.allocator import rounded_up
from dpaudit.fit.evidence import MIB
from dpaudit.fit.inside.layouts import is_channels_last

FORWARD, FOR_INPUT, FOR_WEIGHT = range(3)  # the three calls of cuDNN
COLUMNS = "forward_kib", "for_input_kib", "for_weight_kib"

_NEIGHBOURS = 3
_ALIGNMENT = 16  # bytes
_LARGEST_SUMS = 36 * MIB  # partial sums grow with the card, and not with the tensors


class Convolution(NamedTuple):
    """The sizes of a convolution. A transposed one is described by the plain one whose backward it is."""

    dims: int
    itemsize: int
    is_channels_last: int
    batch: int
    inputs: int  # channels
    outputs: int
    groups: int
    input_positions: int  # in one channel of one sample
    output_positions: int
    kernel: int  # its number of positions
    stride: int  # the product over the axes

    def tensors(self, alignment: int = 1) -> tuple[int, int, int]:
        """Return the bytes of the input, the weight and the output, with each group's channels aligned."""
        inputs, outputs = (
            rounded_up(channels // self.groups * self.itemsize, alignment) * self.groups
            for channels in (self.inputs, self.outputs)
        )
        weight = inputs * outputs * self.kernel // (self.groups * self.itemsize)
        return self.batch * inputs * self.input_positions, weight, self.batch * outputs * self.output_positions

    def copies(self) -> tuple[int, ...]:
        """Return the bytes of the copies that each kind of algorithm makes. The first kind is the usual one."""
        x, weight, y = self.tensors(_ALIGNMENT)
        usual, widening = x + weight + y, 4 // self.itemsize
        return usual, 0, sum(self.tensors()), x + weight, weight + y, usual + y * widening, usual + x * widening

    def place(self) -> list[float]:
        """Return coordinates in which convolutions that get the same algorithm lie close together."""
        inputs, outputs = math.log2(self.inputs // self.groups), math.log2(self.outputs // self.groups)
        return [
            16 * (self.groups == self.inputs > 1),
            8 * self.is_channels_last,
            8 * (self.kernel == self.stride == 1),
            4 * (self.groups > 1),
            2 * (self.outputs // self.groups * self.itemsize % _ALIGNMENT > 0),
            2 * (self.dims == 3),
            self.dims == 1,
            0.8 * self.itemsize,
            1.5 * math.log2(self.kernel) / self.dims,
            0.8 * math.log2(self.stride) / self.dims,
            *(min(channels, 5) for channels in (inputs, outputs)),
            *(0.5 * channels for channels in (inputs, outputs, math.log2(self.groups))),
            0.25 * math.log2(self.batch * self.output_positions),
            0.1 * math.log2(self.batch),
            0.1 * math.log2(self.input_positions),
        ]


class Measurement(NamedTuple):
    """A row of the table: a convolution, and the bytes of the workspace of each call."""

    convolution: Convolution
    workspaces: tuple[int, ...]

    @classmethod
    def of(cls, row: Mapping[str, str]) -> "Measurement":
        """Return the measurement in a row of the file."""
        convolution = Convolution(*(int(row[name]) for name in Convolution._fields))
        return cls(convolution, tuple(int(row[name]) * 1024 for name in COLUMNS))

    def applied_to(self, other: Convolution, call: int) -> int:
        """Return the workspace that another convolution would have with the algorithm that this one got."""
        measured, copies = self.workspaces[call], self.convolution.copies()
        if 0 <= measured - copies[0] < _LARGEST_SUMS:
            kind = 0
        else:
            kind = copies.index(max(size for size in copies if size <= measured))
        rest = measured - copies[kind]
        if rest >= _LARGEST_SUMS:
            rest = rest * sum(other.tensors()) // sum(self.convolution.tensors())
        return other.copies()[kind] + rest


@cache
def _table() -> tuple[list[Measurement], Any]:
    with Path(__file__).with_suffix(".csv").open() as file:
        rows = [Measurement.of(row) for row in csv.DictReader(line for line in file if not line.startswith("#"))]
    return rows, numpy.array([row.convolution.place() for row in rows], dtype=float)


@cache
def workspace(convolution: Convolution, call: int) -> tuple[int, int]:
    """Return the likeliest bytes of a call's workspace, and the most that the error band allows for."""
    rows, places = _table()
    nearest = numpy.square(places - convolution.place()).sum(1).argsort(kind="stable")[:_NEIGHBOURS]
    sizes = sorted(rows[index].applied_to(convolution, call) for index in nearest)
    return sizes[_NEIGHBOURS // 2], sizes[-1]


def workspaces(arguments: dict[str, Any], results: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """Yield those two sizes for a convolution or, in backward, for each gradient in turn."""
    x, weight, is_transposed = arguments["input"], arguments["weight"], arguments["transposed"]
    y = arguments["grad_output"] if "grad_output" in arguments else results[0]
    if not (torch.backends.cudnn.enabled and x.numel() and y.numel()):
        return
    is_last, dims, stride = is_channels_last(x) or is_channels_last(weight), x.dim() - 2, arguments["stride"]
    x, y = (y, x) if is_transposed else (x, y)
    convolution = Convolution(
        *(dims, x.itemsize, is_last, x.shape[0], x.shape[1], y.shape[1], arguments["groups"]),
        *(x.shape[2:].numel(), y.shape[2:].numel(), weight.shape[2:].numel()),
        stride=math.prod(stride) ** (dims // len(stride)),
    )
    forward, for_input = (FOR_INPUT, FORWARD) if is_transposed else (FORWARD, FOR_INPUT)
    wanted = zip((for_input, FOR_WEIGHT), arguments.get("output_mask", ()), strict=False)
    calls = [call for call, is_wanted in wanted if is_wanted] if "output_mask" in arguments else [forward]
    yield from (workspace(convolution, call) for call in calls)
