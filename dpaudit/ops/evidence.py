"""The records that checks and replays produce. They hold positions and one offending index, never other contents."""

from dataclasses import dataclass
from typing import Literal

from dpaudit.report.records import Location, Shape


@dataclass(frozen=True)
class OpSite:
    """An operator's name, and where in the model it was called."""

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
    """An index outside ``lowest`` to ``size - 1``. ``counts`` says what it indexes."""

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
    """A value outside the domain of its ``use``, such as a probability above 1."""

    entries: Entries
    use: Literal["probability", "label", "weight", "rate", "divisor", "repeats", "assertion", "cast"]
    found: str  # a class of values: "NaN", "negative"
    dtype: str = ""
    devices_agree: bool = False


@dataclass(frozen=True)
class Unspecified:
    """Arguments for which torch leaves the result to the device, such as ties in ``topk``."""

    kind: Literal["writes", "ties", "unsorted", "modes"]
    shape: Shape
    count: int = 0


@dataclass(frozen=True)
class LargeTensor:
    """A tensor whose elements or bytes cannot be indexed with 32 bits."""

    shape: Shape
    strides: Shape
    dtype: str
    elements: int
    span_bytes: int


Problem = OutOfRange | IndexShape | InvalidValue | Unspecified | LargeTensor


@dataclass(frozen=True)
class Fault:
    """A problem, and the call of an operation that has it."""

    problem: Problem
    op_site: OpSite
    fatal: bool = False  # the operation was not launched, and an exception was raised in its stead
    cpu_error: str = ""


@dataclass(frozen=True)
class Operand:
    """A tensor argument, as the kernel got it."""

    name: str
    shape: Shape
    strides: Shape
    offset: int
    dtype: str


@dataclass(frozen=True)
class Discrepancy:
    """How far apart the two devices' values of one result are."""

    result: str
    shape: Shape
    count: int = 0  # of entries beyond the tolerance
    position: Shape = ()  # of the largest difference
    difference: float = 0.0
    tolerance: float = 0.0
    other_shape: Shape | None = None  # the GPU's, if it is not the CPU's


Explanation = Literal[
    "none", "tf32", "random", "sign", "order", "cast", "precision", "conditioning", "rank", "masked",
    "library", "cpu-lacks", "gpu-lacks", "cpu-raises", "gpu-raises",
]  # fmt: skip


@dataclass(frozen=True)
class Difference:
    """An operation whose outcome depends on the device."""

    explanation: Explanation
    op_site: OpSite
    operands: tuple[Operand, ...] = ()
    gap: Discrepancy | None = None
    error: str = ""
    compared: bool = True  # False: there was no second device
    reaches_output: bool | None = None  # with the other device's choice put in; None: not tried
    repro: str | None = None
