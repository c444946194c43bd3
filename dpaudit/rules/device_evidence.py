"""What the operation checks observe. Positions and one offending index, never a tensor's other contents."""

from dataclasses import dataclass
from typing import Literal

from dpaudit.records import Location, Shape


@dataclass(frozen=True)
class Place:
    """One call of an operation."""

    op: str
    location: Location | None = None
    module: str | None = None
    replica: int | None = None
    backward: bool = False


@dataclass(frozen=True)
class Entries:
    """The offending entries of an argument: the first one's position, and how many there are."""

    argument: str
    shape: Shape
    position: Shape
    count: int


@dataclass(frozen=True)
class OutOfRange:
    entries: Entries
    value: int
    lowest: int
    size: int | None  # None: there is no upper limit
    counts: Literal["rows", "axis", "classes", "elements", "offsets"]
    indexed: Shape = ()
    axis: int = 0
    ignore_index: int | None = None


@dataclass(frozen=True)
class IndexShape:
    """An index that does not go with the tensor it addresses or with the source it places."""

    kind: Literal["axes", "too-long", "source", "vector", "slices", "mask", "broadcast", "too-few"]
    index: Shape
    indexed: Shape
    fitting: Shape  # of the index, or of the source where the kind concerns it
    source: Shape = ()
    axis: int = 0


@dataclass(frozen=True)
class InvalidValue:
    entries: Entries
    use: Literal["probability", "label", "weight", "rate", "divisor", "repeats", "assertion", "cast"]
    found: str  # a class of values: "NaN", "negative"
    dtype: str = ""
    devices_agree: bool = False


@dataclass(frozen=True)
class Unspecified:
    kind: Literal["writes", "ties", "unsorted", "modes"]
    shape: Shape
    count: int = 0


@dataclass(frozen=True)
class LargeTensor:
    shape: Shape
    strides: Shape
    dtype: str
    elements: int
    span_bytes: int


Problem = OutOfRange | IndexShape | InvalidValue | Unspecified | LargeTensor


@dataclass(frozen=True)
class Fault:
    problem: Problem
    place: Place
    fatal: bool = False  # the operation was not launched, and an exception was raised in its stead
    cpu_error: str = ""
