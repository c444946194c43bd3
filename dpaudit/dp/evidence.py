"""The records of what is known about one DataParallel call, from which the rules make findings.

Real and emulated runs both yield them. They hold no tensors, and this module does not import torch.
"""

from dataclasses import dataclass
from typing import Literal

from dpaudit.core.frames import Spot
from dpaudit.core.paths import KeyPath
from dpaudit.ops.evidence import Fault
from dpaudit.report.records import AxisSource, Call, Location, NotChecked, Shape

# What a value in the output is, as far as gather cares.
ValueKind = Literal["tensor", "none", "sequence", "dict", "text", "iterable", "object"]
CutKind = Literal[
    "axis",  # it is cut along another axis than its batch axis
    "shared",  # it has no batch axis, and every replica needs all of it
    "unsplit",  # it holds per-sample data that scatter does not cut
    "items",  # a list with one entry per sample, and scatter cuts inside each entry
    "packed",  # a PackedSequence
    "rows",  # it has several rows per sample, and is cut in the middle of a sample
]
DepartureKind = Literal[
    "mixing",  # it combines values of several samples
    "size",  # it depends on the batch size, or on row numbers
    "squeeze",  # it goes wrong where an axis of a chunk has length 1
    "data",  # it needs samples that this chunk lacks
    "replica",  # the model itself gets the same chunk right
    "view",  # replica 0 fails because its chunk is a view of the input
    "weight-write",  # it writes to a parameter in place
]
WriteEffect = Literal[
    "carried",  # a lost assignment that the next call depends on
    "stashed",  # a lost assignment that forward itself never reads
    "kept",  # a lost assignment that only the assigning function reads
    "scratch",  # a lost assignment that hands a value to another part of forward
    "first-only",  # an in-place update, of which only replica 0's is kept
    "clobbered",  # a shared object ends up different from one device's
    "read-back",  # a replica reads what another wrote to a shared object
    "raced",  # all replicas store equal tensors, of their own devices, in a shared object
    "in-input",  # a result is left in an argument
    "input-cache",  # an argument, such as a key-value cache, is updated in place
    "input-scratch",  # an argument is used as working memory
]
Stage = Literal["scatter", "replica", "gather"]

# How the replicas' values for one output stand to the one-device value.
Relation = Literal[
    "unknown",
    "equal",  # the gathered value is the one-device value
    "joined",  # it would be, if joined along `axis`
    "reordered",  # the same rows in another order
    "padded",  # right, but each replica padded to a length of its own
    "items",  # a list with one entry per sample
    "same",  # every replica returns the one-device value
    "sum",
    "mean",
    "weighted",  # the mean, weighted by chunk size
    "max",
    "min",
    "reduced",  # no batch axis, and none of the above recovers it
    "different",
]


@dataclass(frozen=True)
class Failure:
    """An exception in scatter, in a replica or in gather."""

    stage: Stage
    error: str
    spot: Spot = Spot()
    replica: int | None = None


@dataclass(frozen=True)
class Part:
    """The type and shape of what one forward returned at one path of its output."""

    kind: ValueKind
    type_name: str
    shape: Shape | None = None
    length: int | None = None
    on_host: bool = False
    dtype: str = ""


@dataclass(frozen=True)
class Output:
    """One path in the output, across the replicas and on one device. A part is None where a forward had nothing."""

    path: KeyPath
    parts: tuple[Part | None, ...] = ()
    whole: Part | None = None
    relation: Relation = "unknown"
    axis: int | None = None
    is_right: bool = False  # the gathered value is the one-device value
    joined_on: int | None = None  # by gather, where its result shows it
    gap: float | None = None  # the largest difference, or for a scalar that of the replicas' mean; relative
    is_garbled: bool = False  # a dict whose class, when gather calls it, does not keep the joined tensors
    is_zero: bool = False  # on both sides, which any relation would give
    bracketed: bool = False  # a scalar whose one-device value lies between the replicas' values
    spot: Spot = Spot()

    @property
    def is_scalar(self) -> bool:
        """Whether the one-device value is a tensor with a single element."""
        return self.whole is not None and self.whole.shape is not None and set(self.whole.shape) <= {1}

    def joins_along(self, dim: int) -> bool:
        """Return whether the replicas' values are right and gather, along ``dim``, joins them on their batch axis."""
        shape = self.whole.shape if self.whole else None
        axes = (dim, dim + len(shape or ())) if self.joined_on is None else (self.joined_on,)
        return self.relation == "joined" and self.axis in axes


@dataclass(frozen=True)
class WrongCut:
    """An input that scatter does not cut as the model needs."""

    path: KeyPath
    kind: CutKind
    source: AxisSource
    axis: int | None = None
    type_name: str = "Tensor"
    split_on: int | None = None  # if not the DataParallel's dim
    spot: Spot = Spot()
    fails_uncut: bool = False  # a replica raises when it gets all of this input, too


@dataclass(frozen=True)
class Departure:
    """The first operation at which a replica stops computing its share of the whole batch."""

    kind: DepartureKind
    spot: Spot
    replica: int
    rows: int
    size: int  # of the whole batch
    path: KeyPath | None = None
    failure: Failure | None = None
    gap: float | None = None
    tolerance: float | None = None
    shapes: tuple[Shape, Shape] | None = None  # the operation's result in the replica and on one device
    independent: bool = False  # the other samples' values were found not to matter
    is_later: bool = False  # it showed once an earlier fault was set aside
    links: KeyPath | None = None  # an input of the operation that may link rows of the batch, as a graph's edges do


@dataclass(frozen=True)
class ChunkNorm:
    """Batch norm layers that take their statistics from a chunk and not from the whole batch."""

    spot: Spot  # of the call with the fewest values
    layers: int
    samples: int  # in the smallest chunk
    gap: float | None  # the largest change in an output, relative to its size
    values: int  # per channel, in the smallest chunk
    whole_values: int


@dataclass(frozen=True)
class StateWrite:
    """A write in forward, to an attribute, buffer, argument or shared object, and what becomes of it."""

    name: str
    effect: WriteEffect
    spot: Spot = Spot()


@dataclass(frozen=True)
class Misplaced:
    """An operation that CUDA refuses because of its operands' devices."""

    spot: Spot
    replica: int
    problem: str
    stray: str | None = None  # the other device; None if the operation needs a tensor on the host
    origin: str | Location | None = None  # the stray tensor's name, or the line that made it
    is_original: bool = False  # a parameter or buffer of the original model


@dataclass(frozen=True)
class ParametersRead:
    """A call of ``parameters()`` that matters, in a replica, where it yields nothing."""

    spot: Spot
    failure: Failure | None
    gradients: tuple[str, ...] = ()  # those that change, if the outputs do not


@dataclass(frozen=True)
class AutocastChange:
    """The caller's autocast dtype, and the other one that the replicas compute in."""

    caller: str
    replicas: str


@dataclass(frozen=True)
class GradientGap:
    """Parameters whose gradients differ from one device's although the outputs agree."""

    names: tuple[str, ...]
    gap: float | None  # None: zeros in place of no gradient
    tolerance: float = 0.0
    spot: Spot = Spot()
    error: str | None = None


@dataclass(frozen=True)
class DroppedOutput:
    """An output that differs between the replicas, and of which ``out_dims=None`` keeps only replica 0's."""

    output: Output


Cause = Departure | ChunkNorm | StateWrite | Misplaced | ParametersRead | AutocastChange | GradientGap | DroppedOutput


@dataclass(frozen=True)
class Fix:
    """A DataParallel call that was run and matched one device."""

    call: str
    exact: bool  # False: it matched with the other findings set aside


@dataclass(frozen=True)
class Evidence:
    """Everything that is known about one call: the input of ``rules/diagnosis.py``."""

    call: Call
    rows: tuple[int, ...] = ()  # of each replica that the outputs come from
    batch_axes: tuple[tuple[KeyPath, int | Literal["items"]], ...] = ()  # of the input tensors, arrays and lists
    outputs: tuple[Output, ...] = ()
    failure: Failure | None = None
    cuts: tuple[WrongCut, ...] = ()
    causes: tuple[Cause, ...] = ()
    fix: Fix | None = None
    per_replica_inputs: tuple[KeyPath, ...] = ()  # repeated for each replica, as Trainer's num_items_in_batch
    custom_scatter: bool = False  # a subclass scatters or gathers in its own way
    custom_gather: bool = False
    replicas_assumed: bool = False  # neither the user nor the machine gave their number
    time_major_layers: tuple[str, ...] = ()
    full_call: Call | None = None  # if `call` had to be shrunk to fit on one device
    compared: bool = False  # with the whole batch; if not, there are shapes only
    faults: tuple[Fault, ...] = ()  # from the operation checks
    # The same call under other conditions, each with a phrase such as "when a random draw is low".
    alternatives: tuple[tuple[str, "Evidence"], ...] = ()
    called_at: Location | None = None
    unrestored: tuple[str, ...] = ()  # state that the audit changed and could not put back
    not_checked: tuple[NotChecked, ...] = ()
