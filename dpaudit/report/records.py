"""What a report is made of. The field names are those of the JSON format."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from typing import Literal

from dpaudit import __version__
from dpaudit.report.words import listing, printable

Shape = tuple[int, ...]
Severity = Literal["error", "warning", "info"]
AxisSource = Literal["measured", "declared", "guessed", "absent", "unknown"]
# "inconclusive": a comparison that the user asked for was not made. "limit": a side check, or a cut they asked for.
NotCheckedKind = Literal["limit", "inconclusive"]
Verdict = Literal["passed", "failed", "inconclusive"]
# "unknown": a part of the job could not be forecast. "": no card or size was given.
MemoryVerdict = Literal["fits", "does not fit", "too close to call", "unknown", ""]
Runner = Literal["emulated", "real", "virtual", "ddp", "devices"]

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
WHOLE = "whole"  # the placement of a sharded model's parameter that is not sharded


@dataclass(frozen=True)
class Location:
    """A line of source code."""

    file: str
    line: int
    function: str = ""
    source: str = ""
    # For a line in a library: the place and the source of the line in the model's forward that led there.
    reached_from: str = field(default="", compare=False)

    def __str__(self) -> str:
        """Return ``file:line in function``, with the file relative to the working directory or to site-packages."""
        file = self.file.rpartition("site-packages" + os.sep)[2]
        with suppress(OSError):  # the script has removed its working directory
            file = file.removeprefix(os.getcwd() + os.sep)
        return f"{file}:{self.line}" + (f" in {self.function}" if self.function else "")


@dataclass(frozen=True)
class Finding:
    """One cause of a difference: what it is, where it is, and what to do."""

    rule: str
    severity: Severity
    message: str
    path: str | None = None
    module: str | None = None
    location: Location | None = None
    notes: tuple[str, ...] = ()
    help: str = ""
    model: str | None = None
    ranks: tuple[int, ...] = ()

    @property
    def headline(self) -> str:
        """The severity, the rule and the message, in one line."""
        return f"{self.severity}[{self.rule}]: {self.message}"

    @property
    def context(self) -> str:
        """The module and the ranks that it concerns, or an empty string."""
        parts = [f"module {self.module}"] if self.module else []
        if self.ranks:
            parts.append(f"{'rank' if len(self.ranks) == 1 else 'ranks'} {listing(self.ranks, 9)}")
        return ", ".join(parts)

    @property
    def all_notes(self) -> tuple[str, ...]:
        """The notes, after one on the model's line that led to a library's."""
        reached_from = self.location.reached_from if self.location else ""
        return (f"reached from {reached_from}", *self.notes) if reached_from else self.notes

    def details(self, name_model: bool = False) -> list[tuple[str, str]]:
        """Return the lines under the headline, each as a label and a text."""
        context = ", ".join(filter(None, [f"model {self.model}" if name_model and self.model else "", self.context]))
        lines = []
        if self.location:
            lines.append(("    -->", f"{self.location} ({context})" if context else str(self.location)))
            if self.location.source:
                lines.append(("      |", f"  {self.location.source}"))
        elif context:
            lines.append(("    -->", context))
        lines += [("  note:", note) for note in self.all_notes]
        if self.help:
            lines.append(("  help:", self.help))
        return lines

    def __str__(self) -> str:
        """Return the finding as a report prints it."""
        lines = (f"{label} {text}".replace("\n", "\n" + " " * (len(label) + 1)) for label, text in self.details())
        return printable("\n".join([self.headline, *lines]))


@dataclass(frozen=True)
class TensorRecord:
    """One input or output. An output's ``shape`` is the gathered one, or None where gather failed."""

    path: str
    shape: Shape | None
    dtype: str
    chunks: tuple[Shape | None, ...] = ()  # None: that replica did not have this tensor
    batch_dim: int | None = None
    batch_dim_source: AxisSource = "unknown"
    one_device_shape: Shape | None = None
    placement: str = ""  # of a sharded tensor on its mesh; its ``chunks`` are the ranks' shards
    offsets: tuple[Shape | None, ...] = ()  # where each of a parameter's shards begins


@dataclass(frozen=True)
class Mesh:
    """The ranks that hold a sharded model, as an array."""

    ranks: tuple[int, ...]  # row by row
    shape: Shape
    axes: tuple[str, ...] = ()  # their names, if they have any


@dataclass(frozen=True)
class Call:
    """One distinct kind of call, and how often it was made."""

    model: str
    inputs: tuple[TensorRecord, ...] = ()
    outputs: tuple[TensorRecord, ...] = ()
    count: int = 1
    rank: int | None = None
    runner: Runner = "emulated"
    replicas: int = 1
    dim: int = 0
    dim_assumed: bool = False  # a DataParallel built without a GPU does not store its dim
    training: bool = False
    parameters: tuple[TensorRecord, ...] = ()  # of a sharded model, in its first call; chunks go by rank
    mesh: Mesh | None = None  # with ``parameters``
    shapes_only: bool = False  # it was watched, and no call of its kind was compared with one device

    @property
    def is_unsplit(self) -> bool:
        """Whether DataParallel is known to leave this call's samples, if it has any, on one replica."""
        most_chunks = max((len(record.chunks) for record in (*self.inputs, *self.outputs)), default=0)
        is_empty = bool(self.inputs) and all(0 in (record.shape or ()) for record in self.inputs)
        # A lone chunk that is smaller than its input was split off, and the other samples were dropped.
        is_cut = any(
            prod(chunk) < prod(record.shape or ()) for record in self.inputs for chunk in record.chunks[:1] if chunk
        )
        return self.runner != "ddp" and ((most_chunks == 1 and not is_cut) or (most_chunks > 1 and is_empty))


@dataclass(frozen=True)
class NotChecked:
    """A check that was skipped, and why. ``what`` and ``reason`` are for people; logic reads only the other fields."""

    what: str
    reason: str
    kind: NotCheckedKind = "limit"
    code: str = ""  # one of ``report/skip_codes.py``, where another part of dpaudit acts on this entry
    ranks: tuple[int, ...] = ()  # those that did not reach their end, with the code PROCESS_CUT_SHORT

    def __str__(self) -> str:
        return f"{self.what}: {self.reason}"


@dataclass(frozen=True)
class Layer:
    """One row of the layer table, for the first replica's chunk."""

    name: str
    kind: str
    depth: int
    input_shape: Shape | None
    output_shape: Shape | None
    parameters: int


@dataclass(frozen=True)
class Step:
    """One optimizer step of a compared script. Each pair is for several devices, then one; None is not finite."""

    step: int
    loss: tuple[float | None, ...]
    gradient_norm: tuple[float | None, ...]
    learning_rate: tuple[float | None, ...]
    differs: bool = False


@dataclass(frozen=True)
class Coverage:
    """What the comparison of a script has covered. A pass is computed from it, and proves no more than it lists."""

    steps: int = 0  # of an optimizer
    nonzero_steps: int = 0  # those with a gradient that is not zero
    samples_per_step: int = 0  # the most, over all devices and accumulated batches; 0 if they could not be counted
    parameters: int = 0
    evaluations: int = 0
    metrics: tuple[str, ...] = ()  # their labels; a number without one has an empty label
    checkpoints_saved: int = 0
    checkpoints_loaded: int = 0
    not_compared: tuple[str, ...] = ()  # what was seen, but not compared
    comparisons: tuple[str, ...] = ()  # those made: "one device", "reshuffle", "same batch", "one device in float32"
    seed: int | None = None  # of what the script left unseeded


@dataclass(frozen=True)
class Isolation:
    """How a rehearsal was kept from the real machine, and what a real run would have done to the files."""

    barrier: str  # "namespaces", "landlock", "sandbox-exec", or "none" with --no-isolation
    network_allowed: bool = False
    written: tuple[str, ...] = ()  # a long list is cut short, and ends with the number of the others
    removed: tuple[str, ...] = ()
    downloads: tuple[str, ...] = ()  # the files that were kept for real, with --allow-network


@dataclass(frozen=True)
class MemoryPart:
    """The bytes that one kind of thing, such as the gradients, takes on a GPU."""

    name: str
    size: int


@dataclass(frozen=True)
class MemoryPoint:
    """What is allocated on a GPU at one moment."""

    phase: str
    parts: tuple[MemoryPart, ...]


@dataclass(frozen=True)
class TensorGroup:
    """Tensors of one shape that the same line and kind of module made. ``size`` is the bytes of all of them."""

    part: str
    module: str
    shape: Shape
    dtype: str
    count: int
    size: int
    location: Location | None = None


@dataclass(frozen=True)
class Saving:
    """A change to the job, and the most bytes by which it could lower a GPU's peak."""

    change: str
    size: int


@dataclass(frozen=True)
class GpuMemory:
    """The forecast for one GPU, in bytes."""

    rank: int
    device: int
    allocated: int  # the peak, as torch.cuda.max_memory_allocated() gives it
    reserved: int  # the peak, on a card with room to spare
    overhead: int  # outside the allocator: CUDA's context and libraries
    needed: int  # the least memory in which the job runs, overhead included
    capacity: int | None = None
    least: int = 0  # the error band of ``needed``
    most: int = 0
    verdict: MemoryVerdict = ""
    phase: str = ""  # of the peak
    location: Location | None = None  # of the peak
    parts: tuple[MemoryPart, ...] = ()  # they add up to ``needed``
    tensors: tuple[TensorGroup, ...] = ()  # the largest activations and temporaries at the peak
    savings: tuple[Saving, ...] = ()
    timeline: tuple[MemoryPoint, ...] = ()  # over the step with the peak; empty for a rank that another stood in for


@dataclass(frozen=True, repr=False)
class Results:
    """A report's data. ``Report`` adds the methods that print and save it."""

    findings: tuple[Finding, ...] = ()
    calls: tuple[Call, ...] = ()
    not_checked: tuple[NotChecked, ...] = ()
    layers: tuple[Layer, ...] = ()
    compared: str = ""  # the line under the verdict, where the calls do not say all that was compared
    steps: tuple[Step, ...] = ()  # a sample, if there were many
    ignored: tuple[Finding, ...] = ()  # accepted by an option, a setting or a comment; they do not affect the verdict
    dpaudit_version: str = __version__  # the release that made the report; empty if it was saved before 0.2.0
    isolation: Isolation | None = None  # None for a real run
    coverage: Coverage | None = None  # of a compared script
    memory: tuple[GpuMemory, ...] = ()  # of ``dpaudit fit``, an entry for each GPU
    largest_value: int | None = None  # that fits, for a ``{}`` in the arguments of ``dpaudit fit``

    @property
    def undecided(self) -> tuple[NotChecked, ...]:
        """The entries of ``not_checked`` that keep the verdict from being "passed"."""
        return tuple(skip for skip in self.not_checked if skip.kind == "inconclusive")

    @property
    def verdict(self) -> Verdict:
        """Failed if a finding is an error or a warning, and else inconclusive if a comparison was not made."""
        if any(finding.severity != "info" for finding in self.findings):
            return "failed"
        return "inconclusive" if self.undecided else "passed"

    @property
    def ok(self) -> bool:
        """True only when the verdict is "passed"."""
        return self.verdict == "passed"

    @property
    def inputs(self) -> tuple[TensorRecord, ...]:
        """The first call's inputs."""
        return self.calls[0].inputs if self.calls else ()

    @property
    def outputs(self) -> tuple[TensorRecord, ...]:
        """The first call's outputs."""
        return self.calls[0].outputs if self.calls else ()
