"""The frozen records that the checks return, and ``Evidence``, which sums them up. Does not import torch.

"Many" is the run on several devices, and "one device" the reference. A gap is a measured difference between the two.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic, Literal, NamedTuple, TypeVar

from dpaudit.core import tolerances
from dpaudit.report.records import Location, NotChecked, Step, TensorRecord

Gap = TypeVar("Gap")


class Unequal(Enum):
    """Why the two runs did not do the same work in a step, so that a difference proves nothing.

    If several hold, the first in this order is reported. The values are the sentences for the report.
    """

    NOT_FINITE = "the loss is not finite in either run"
    OVERFLOW = "the scaled gradients overflow on one device only"
    ACCUMULATION = "one device accumulates another number of batches in a step than the ranks do"
    SKIPPED_BATCHES = "one device passes over another number of batches than the ranks do"
    RANDOM_DRAWS = "the ranks drew random numbers that one device cannot repeat"
    SAMPLES = "the ranks' samples could not be given to one device"
    FUSED_LAYER = "it showed only in forward in which order a fused layer has the ranks' rows"
    SHAPES = "the ranks' batches have shapes that cannot be joined into one"


class Pair(NamedTuple):
    """One quantity in both runs."""

    many: float
    one_device: float

    @property
    def ratio(self) -> float | None:
        return self.many / self.one_device if self.one_device else None


@dataclass(frozen=True)
class Origin:
    """The line at which a difference in the gradient starts. ``rules/advice.py`` explains each kind."""

    kind: (
        Literal["values", "carried", "scale", "term"]  # in forward
        | Literal["flow", "function", "hook", "collective", "parameter", "backward"]  # in backward
        | Literal["edit", "norm", "accumulated", "race"]  # after it
    )
    location: Location | None
    operation: str = ""
    is_statistic: bool = False  # what differs is, or has met, a sum or a mean over one rank's batch
    is_in_framework: bool = False  # it starts in a framework's loop, and this is the script's last line before that
    ratio: float | None = None  # of a term's weight in the loss, to its weight on one device
    is_traced: bool = True  # if not, the line is only known to use or hook the parameter that differs


@dataclass(frozen=True)
class TensorGap:
    """Tensors that differ. The norms and the line are those of the first."""

    step: int
    names: tuple[str, ...]
    norms: Pair
    location: Location | None


@dataclass(frozen=True)
class InitialWeightsGap(TensorGap):
    """Weights that start otherwise than another random initialisation explains."""

    is_repeated: bool = False  # every rank has drawn the same values for its part


@dataclass(frozen=True)
class StateGap(TensorGap):
    """Buffers or weights that were changed otherwise outside the optimizer."""

    outliers: int = 0  # the elements of the first that differ, of `size`; 0 if they were not counted
    size: int = 0


@dataclass(frozen=True)
class UpdateGap(TensorGap):
    """Parameters that the optimizer moved otherwise, from equal gradients and settings."""

    trained: tuple[str, ...] = ()  # all of this optimizer's parameters


@dataclass(frozen=True)
class GradientGap:
    """Gradients that differ, on the same samples and from the same weights."""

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
    is_slight: bool  # an activation that rounding put on the other side of a kink, such as ReLU's, could do as much
    rank_drift: TensorGap | None = None  # weights that differ between the ranks; the norms are rank 0's and another's
    lead: int = 0  # the number of batches by which the ranks are further through their loader
    trained: tuple[str, ...] = ()  # all of this optimizer's parameters
    is_padded: bool = False  # one device's batch has more padding than a rank's
    scaled_term: Origin | None = None  # a second fault: a term of the loss that is off by the world size
    whole: float = 0.0  # the relative difference of all together
    may_be_rounding: bool = False  # it is in half precision, and has the marks of rounding that a deep model enlarges
    widened_steps: int = 0  # if it showed only with half precision computed in float32: the steps that were compared so


@dataclass(frozen=True)
class EqualGradient:
    """A step whose gradients agree."""

    gap: float  # the relative difference of all together
    step: int = 0
    trained: tuple[str, ...] = ()  # all of this optimizer's parameters
    roundings: float = 0.0  # in half precision: that difference, or one tensor's, in roundings of one operation


@dataclass(frozen=True)
class UnequalStep:
    """A step that differs, but in which the runs did not do the same work."""

    step: int
    reason: Unequal


@dataclass(frozen=True)
class SettingGap:
    """An optimizer's setting that differs, such as its learning rate."""

    step: int
    name: str
    values: Pair
    location: Location | None
    scheduler_steps: Pair | None


@dataclass(frozen=True)
class Rates:
    """One optimizer's learning rates at one of its steps, whether they differ or not."""

    step: int
    number: int  # of the step among this optimizer's, from 1
    values: tuple[Pair, ...]  # for each parameter group
    location: Location | None = None
    scheduler_steps: Pair | None = None
    given: float | None = None  # the ratio of the rates that the optimizers were made with
    trained: tuple[str, ...] = ()  # all of this optimizer's parameters
    backwards: int = 0  # the reference's backward passes so far
    follows_jump: bool = False  # --quick has left out earlier steps


@dataclass(frozen=True)
class ShortSchedule:
    """A schedule that was planned for N times the steps that the script takes."""

    steps: int
    planned: int
    last_rate: float
    planned_rate: float  # at the schedule's end
    location: Location | None


@dataclass(frozen=True)
class TrainedGap:
    """Parameters that only one of the runs trains."""

    step: int
    only_many: tuple[str, ...]
    only_one: tuple[str, ...]
    location: Location | None


@dataclass(frozen=True)
class LoadGap:
    """A call of ``load_state_dict`` that misses another number of keys."""

    step: int
    missing: Pair
    is_prefixed: bool  # the keys would have matched but for the wrapper's `module.`
    location: Location | None


@dataclass(frozen=True)
class MetricGap:
    """A reported number that differs, or that agrees only by chance."""

    step: int
    label: str
    values: Pair
    rank: int
    samples: Pair  # that this rank and the reference evaluated
    reported_at: Location | None
    computed_at: Location | None
    of_training: bool = False  # it is a training loss, not an evaluation's result
    padding: float = 0.0  # the share of the samples that the ranks evaluated twice
    pooled_at: Location | None = None  # the ranks' first collective after the evaluation began, other than a barrier
    is_tie: bool = False  # the values agree, but the rank has computed its own from its share alone


class MetricKey(NamedTuple):
    """Which number of a window: the line that reports it, its label, and how many such came before it."""

    place: Location | None
    label: str
    position: int = 0


@dataclass(frozen=True)
class MetricCandidate:
    """A reported number that may be an evaluation's result. Solo runs measure whether it is."""

    key: MetricKey
    step: int  # of its first report
    gap: "Recurring[MetricGap] | None" = None  # None if the runs agree on it
    is_likely: bool = False  # it works out from the evaluation's values, with digits enough to go by if need be
    may_tie: bool = False  # it is coarse, so that other outputs may well give the same number


@dataclass(frozen=True)
class Crash:
    """The exception that ended a process of the recorded run."""

    error: str
    location: Location | None
    time: float = 0.0  # by the wall clock
    is_in_collective: bool = False  # then it may only follow from another rank's
    other_key: str = ""  # a missing key as a dict has it, with or without the wrapper's `module.`
    inner_attribute: str = ""  # a wrapper's missing attribute, which its model has
    steps: int = 0  # that the ranks had taken
    spares_one_device: bool = False  # a solo run got further
    lacking_devices: int = 0  # the number of devices that the script asks for, if it was given fewer


@dataclass(frozen=True)
class UnreadSamples:
    """Samples that one device trains on, and no rank does."""

    step: int
    count: int
    total: int
    location: Location | None
    of_loader: bool = False  # they come from a DataLoader


@dataclass(frozen=True)
class SharedDraws:
    """All ranks draw the same numbers for their samples from Python's or NumPy's generator."""

    step: int
    generator: str
    seeded_at: Location | None


@dataclass(frozen=True)
class ComparedStep:
    """An optimizer step that went through all checks, whatever they found."""

    point: Step  # for the report's curves
    parameters: frozenset[str]
    is_regrouped: bool = False  # a parameter is in another of the optimizer's groups
    continues: bool = False  # it is a further part of the last step, for other parameter groups


@dataclass(frozen=True)
class Sharding:
    """The ranks train a sharded model."""

    is_tensor_parallel: bool  # several ranks take each batch
    by_hand: Literal["cut", "flat", None] = None  # parameters are cut, or an optimizer has shards of a flat copy


@dataclass(frozen=True)
class SplitByHand:
    """Each rank has a part of the model, and the parts cannot be matched with the whole."""


class Constant(NamedTuple):
    """A Python number that the script divides by."""

    divisor: float
    location: Location | None


@dataclass(frozen=True)
class Constants:
    """The first constant of each kind that may be right for the ranks, and wrong for the reference."""

    batch_size: Constant | None = None  # it divides a sum over a batch that was enlarged
    world_size: Constant | None = None  # a multiple of the world size that the script believes in, on the way to a step
    in_metrics: Constant | None = None  # the same anywhere else
    loss_divisor: Constant | None = None  # that world size itself, as an int; it divides a loss that backward reached
    is_loss_divisor_the_count: bool | None = None  # whether it stands for that number, if a solo run could tell


@dataclass(frozen=True)
class Recurring(Generic[Gap]):
    """The first gap of a kind, and how many there were."""

    first: Gap
    times: int = 1


@dataclass(frozen=True)
class MetricResults:
    """What the comparison of the reported numbers has found. A key stands for a line and a label."""

    compared: Mapping[Hashable, str] = field(default_factory=dict)  # the labels of the metrics
    gaps: Mapping[Hashable, Recurring[MetricGap]] = field(default_factory=dict)
    skips: tuple[NotChecked, ...] = ()
    evaluations: int = 0
    not_compared: tuple[str, ...] = ()  # phrases for the report
    candidates: tuple[MetricCandidate, ...] = ()  # that have not been measured
    unsettled: tuple[MetricGap, ...] = ()  # numbers that differ, of which solo runs could not tell if they are metrics
    evaluated_at: frozenset[Location | None] = frozenset()  # the lines that call a model to evaluate it
    unmatched: Mapping[MetricKey, int] = field(default_factory=dict)  # results that no rank reports, with their steps
    ranks_only: tuple[Location | None, ...] = ()  # lines that report after an evaluation, but not on one device


@dataclass(frozen=True)
class Evidence:
    """All that the reference has measured. The rules make the verdict from it; ``collecting.py`` builds it."""

    # The shape of the job.
    ranks: int = 1
    replicas: int = 1  # of DataParallel
    batch_sizes: tuple[int, ...] = ()  # the ranks' latest
    is_sharded: bool = False
    is_tensor_parallel: bool = False
    sharded_by_hand: Literal["cut", "flat", None] = None
    cut_parameters: Mapping[str, tuple[TensorRecord, ...]] = field(default_factory=dict)  # by the models' keys
    variables: Mapping[str, str] = field(default_factory=dict)  # what the script calls its models, by their keys
    libraries: frozenset[str] = frozenset()  # the training frameworks that it imported
    stepped_at: Location | None = None  # the latest call of an optimizer's step

    # What was compared.
    steps: int = 0
    equal_steps: int = 0
    nonzero_steps: int = 0  # those with a gradient that is not zero
    samples_per_step: int = 0  # the most, over all ranks and accumulated batches; 0 if they could not be counted
    has_optimizer: bool = False
    ranks_have_evaluated: bool = False  # also after the reference has failed
    checkpoints_saved: int = 0
    checkpoints_loaded: int = 0  # calls of load_state_dict that both runs made
    parameters: frozenset[str] = frozenset()
    largest_equal_gap: float = 0.0  # between whole gradients that were taken for equal
    doubtful: Mapping[tuple[str, ...], Recurring[EqualGradient]] = field(default_factory=dict)  # by optimizer
    curve: tuple[Step, ...] = ()
    stride: int = 1  # the curve has every stride-th step

    # What differs. The keys tell kinds of gap apart, and mean nothing to the rules.
    initial_weights: InitialWeightsGap | None = None
    load: LoadGap | None = None
    unread: UnreadSamples | None = None
    shared_draws: SharedDraws | None = None
    states: Mapping[Hashable, Recurring[StateGap]] = field(default_factory=dict)
    trained: TrainedGap | None = None
    is_regrouped: bool = False
    gradients: Mapping[Hashable, Recurring[GradientGap]] = field(default_factory=dict)
    settings: Mapping[Hashable, Recurring[SettingGap]] = field(default_factory=dict)
    rates: Mapping[Hashable, tuple[Rates, ...]] = field(default_factory=dict)  # of each optimizer, thinned out
    short_schedule: ShortSchedule | None = None
    updates: Mapping[Hashable, Recurring[UpdateGap]] = field(default_factory=dict)
    metrics: MetricResults = field(default_factory=MetricResults)
    crash: Crash | None = None
    outlasted: Literal["many", "one", None] = None  # the run that would have taken more steps

    # How far the reference can be trusted.
    unequal: Mapping[Unequal, Recurring[UnequalStep]] = field(default_factory=dict)
    enlarged: bool = False  # it was given larger batches than the script asked for
    is_schedule_by_samples: bool = False  # a solo run has shown that only this makes the learning rates differ
    loose_length: float = 0.0  # the share by which a loader's length was rounded up for that
    believed_ranks: int = 1  # it asked for a process group of this size
    constants: Constants = field(default_factory=Constants)
    is_split_by_hand: bool = False
    skips: tuple[NotChecked, ...] = ()  # dpaudit's own failures

    def is_more_than_rounding(self, gap: Recurring[GradientGap]) -> bool:
        """Return whether a gap is a fault: it is large, or there on step after step, or on each short batch."""
        return not gap.first.is_slight or gap.first.is_short or tolerances.is_recurring(gap.times, self.steps)

    def is_mostly(self, reason: Unequal) -> bool:
        """Return whether the work was unequal for this reason in more steps than can be trusted.

        Those are the steps that agree. An overflow is always seen, so it casts no doubt on those that differ either.
        """
        times = self.unequal[reason].times
        return times > (self.steps - times if reason is Unequal.OVERFLOW else self.equal_steps)


# What a check may return.
Record = (InitialWeightsGap | LoadGap | SharedDraws | StateGap | TrainedGap | GradientGap | SettingGap | UpdateGap) | (
    ComparedStep | EqualGradient | UnequalStep | Rates | Sharding | SplitByHand
)
