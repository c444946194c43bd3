"""The settings of a run (``Setup``), and the records of what it did (``Run`` and ``Forward``)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpaudit.core.batch import Batch
from dpaudit.core.paths import KeyPath
from dpaudit.dp.emulator.corrections import Correction, OperationKey
from dpaudit.dp.emulator.trace import Trace
from dpaudit.dp.evidence import Failure, Misplaced, Spot
from dpaudit.ops.checks.checker import OpChecks
from dpaudit.sandbox.fixed_draws import COINS, MIDDLE
from dpaudit.sandbox.objects import Change
from dpaudit.sandbox.writes import Write

HALF = frozenset({torch.float16, torch.bfloat16})

NormKey = tuple[Spot, int]  # and how often it had been reached before


class NormCall(NamedTuple):
    """The size of one batch norm call's input."""

    channels: int
    values: int  # per channel


@dataclass(frozen=True)
class Setup:
    """The settings of a run. Each switch undoes one of DataParallel's effects, or helps to measure."""

    restore_parameters: bool = False  # parameters() works in replicas
    isolate_state: bool = False  # a replica does not see what others wrote
    callers_autocast: bool = False
    copied_chunks: bool = False  # replica 0 too gets a copy of its chunk, and not a view of the input
    no_replicas: bool = False  # the model itself runs each chunk
    # For these batch-norm calls the whole batch stores its statistics here, and both sides use them as constants.
    norm_statistics: dict[NormKey, tuple[Tensor, Tensor] | None] | None = None
    widened: bool = False  # half precision is computed in float32
    devices: bool = True  # False: forward sees the real device
    fixed_draws: bool = True  # False: random numbers are really drawn
    draw: float = MIDDLE  # what a uniform draw gives
    jitter: float = 0.0  # the relative noise added to the inputs, and to whatever is computed from a weight
    jitter_in_replica: bool = False  # with jitter, the whole batch goes through one replica and not the model itself
    corrections: Mapping[OperationKey, Correction] = field(default_factory=dict)
    rows: Sequence[Sequence[int]] | None = None  # each forward's samples, which the corrections need
    through_wrapper: bool = False  # the whole batch goes through a subclass that turns the arguments into others
    traced: bool = False
    checks: OpChecks | None = None
    # Given an output's path and value, the gradient to send back through it. Without it there is no backward.
    grad_output_for: Callable[[KeyPath, Tensor, "Forward"], Tensor | None] | None = None


@dataclass
class Forward:
    """The record of one forward: on the whole batch, or in one replica."""

    inputs: Batch
    replica: int | None = None  # its virtual GPU
    number: int = 0  # among the forwards of its run
    output: Any = None
    on_host: frozenset[KeyPath] = frozenset()
    error: Exception | None = None
    failure: Failure | None = None
    trace: Trace | None = None
    misplaced: list[Misplaced] = field(default_factory=list)
    parameter_reads: list[Spot] = field(default_factory=list)
    norms: dict[NormKey, NormCall] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    operations: list[Any] = field(default_factory=list)
    draws: int = 0  # stands for how many random numbers it drew
    made_generator: bool = False  # one of its own, whose draws are not counted
    fixed_samplers: set[Any] = field(default_factory=set)  # whose results were replaced
    drew_one_number: bool = False  # from one of those, as a branch needs
    rejects_draws: bool = False  # a loop went on drawing until it got real numbers
    reads_values: bool = False  # it turned computed values into indices or Python numbers, so shapes may depend on them
    left_in_inputs: dict[KeyPath, Tensor] = field(default_factory=dict)  # what it stored in them, or wrote to
    parameter_writes: list[Spot] = field(default_factory=list)
    writes: Mapping[str, Write] = field(default_factory=dict)  # in place, to parameters and buffers
    changes: Mapping[str, Change] = field(default_factory=dict)
    backward_error: str | None = None
    backward_suspects: list[Spot] = field(default_factory=list)

    @property
    def drew_random(self) -> bool:
        """Whether it drew random numbers that the audit could not fix."""
        return bool(self.draws)

    @property
    def drew_masks(self) -> bool:
        """Whether it drew a random mask, as ``bernoulli`` does."""
        return bool(self.fixed_samplers & COINS)


@dataclass
class Run:
    """The record of one run: a forward on the whole batch, or one for each replica."""

    forwards: list[Forward] = field(default_factory=list)
    chunks: list[Batch] = field(default_factory=list)  # what scatter made, also if no replica then ran
    output: Any = None
    gathered: bool = False
    failure: Failure | None = None
    changes: Mapping[str, Change] = field(default_factory=dict)  # to Python objects, at the end
    writes: Mapping[str, Write] = field(default_factory=dict)  # in place, to tensors that replicas share
    gradients: Mapping[str, Tensor | None] = field(default_factory=dict)

    @property
    def crashed(self) -> bool:
        """Whether it failed before every replica had returned."""
        return self.failure is not None and self.failure.stage != "gather"
