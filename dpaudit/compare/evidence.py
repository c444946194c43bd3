"""What the reference measured. Does not import torch. "Many" is the run on several devices, "one" the reference."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from dpaudit.report.records import Location, NotChecked, Step

Value = TypeVar("Value")

CHANCE = "the ranks drew random numbers that one device cannot repeat"
NOT_FINITE = "the loss is not finite in either run"
MOST_POINTS = 256  # of the curves


class Pair(NamedTuple):
    many: float
    one: float

    @property
    def ratio(self) -> float | None:
        return self.many / self.one if self.one else None


@dataclass(frozen=True)
class Origin:
    """The line at which a difference starts."""

    kind: Literal["values", "carried", "scale", "edit", "norm", "accumulated", "backward"]
    location: Location | None
    operation: str = ""


@dataclass(frozen=True)
class GradientGap:
    step: int
    names: tuple[str, ...]  # of the parameters that differ, the worst first
    others: tuple[str, ...]  # of those that agree
    norms: Pair  # of the worst
    gap: float  # of the worst, relative to its norm
    factor: float | None  # if those that differ are all this many times one device's
    loss: Pair
    origin: Origin
    sizes: tuple[int, ...]  # of the ranks' batches
    is_short: bool  # the batch was smaller than the usual one
    is_slight: bool  # a value that rounding put on the other side of a kink could do as much
    apart: "TensorGap | None" = None  # what the ranks computed with, and have different values of
    lead: int = 0  # the batches by which the ranks are further through their loader


@dataclass(frozen=True)
class SettingGap:
    """An optimizer's setting, such as its learning rate."""

    step: int
    name: str
    values: Pair
    location: Location | None
    scheduler_steps: Pair | None


@dataclass(frozen=True)
class TensorGap:
    """An update, or state that no optimizer trains."""

    step: int
    names: tuple[str, ...]
    norms: Pair
    location: Location | None


@dataclass(frozen=True)
class TrainedGap:
    step: int
    only_many: tuple[str, ...]
    only_one: tuple[str, ...]
    location: Location | None


@dataclass(frozen=True)
class LoadGap:
    step: int
    missing: Pair  # keys
    is_prefixed: bool  # the keys would have matched but for the wrapper's name before them
    location: Location | None


@dataclass(frozen=True)
class FigureGap:
    step: int
    label: str
    values: Pair
    rank: int
    samples: Pair  # that this rank and the reference evaluated
    reported_at: Location | None
    computed_at: Location | None
    of_training: bool = False


@dataclass(frozen=True)
class UnreadSamples:
    step: int
    count: int
    total: int
    location: Location | None
    of_loader: bool = False


@dataclass(frozen=True)
class SharedDraws:
    """From Python's or NumPy's generator."""

    step: int
    generator: str
    seeded_at: Location | None


@dataclass
class Recurring(Generic[Value]):
    first: Value
    times: int = 0


@dataclass
class Evidence:
    ranks: int = 1
    replicas: int = 1
    steps: int = 0
    equal_steps: int = 0
    parameters: set[str] = field(default_factory=set)
    figures: set[object] = field(default_factory=set)  # those that were compared
    has_evaluated: bool = False
    largest: float = 0.0  # relative difference between whole gradients that were taken for equal
    enlarged: bool = False  # the reference was given larger batches than the script asked for
    batch_sizes: tuple[int, ...] = ()  # the ranks' latest
    loose_length: float = 0.0  # the share by which a loader's length was rounded up for that
    is_sharded: bool = False
    is_tensor_parallel: bool = False  # sharded, and several ranks take each batch
    variables: dict[str, str] = field(default_factory=dict)  # what the script calls its models, by their keys
    libraries: set[str] = field(default_factory=set)

    gradients: dict[object, Recurring[GradientGap]] = field(default_factory=dict)
    settings: dict[str, Recurring[SettingGap]] = field(default_factory=dict)
    rate_ratios: list[float] = field(default_factory=list)  # the first, the least and the largest
    updates: dict[object, Recurring[TensorGap]] = field(default_factory=dict)
    states: dict[object, Recurring[TensorGap]] = field(default_factory=dict)
    reports: dict[object, Recurring[FigureGap]] = field(default_factory=dict)
    start: TensorGap | None = None
    trained: TrainedGap | None = None
    is_regrouped: bool = False  # a parameter is in another of the optimizer's groups
    shared_draws: SharedDraws | None = None
    load: LoadGap | None = None
    unread: UnreadSamples | None = None
    outlasted: Literal["many", "one", None] = None  # the run that would have taken more steps
    stepped_at: Location | None = None

    unequal: dict[str, Recurring[int]] = field(default_factory=dict)  # why steps that differ prove nothing
    is_split_by_hand: bool = False
    believed_ranks: int = 1  # the reference asked for a group of this size
    skips: dict[NotChecked, None] = field(default_factory=dict)

    curve: list[Step] = field(default_factory=list)
    stride: int = 1

    def plot(self, step: Step) -> None:
        """The curves keep every ``stride``-th step, the latest, and the first that differs."""
        parting = next((point.step for point in self.curve if point.differs), None)
        if len(self.curve) >= MOST_POINTS:
            self.stride *= 2
        kept = (point for point in self.curve if (point.step - 1) % self.stride == 0 or point.step == parting)
        self.curve = [*kept, step]


def note(found: dict[Any, Recurring[Value]], key: object, gap: Value, most: int = 16) -> None:
    """Keep the first gap of each kind, and count them."""
    if key in found or len(found) < most:
        found.setdefault(key, Recurring(gap)).times += 1
