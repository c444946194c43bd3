"""What a process is told, and what it records. Does not import torch."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from dpaudit.fit.cards import Card
from dpaudit.report.records import Location, Shape

MIB = 2**20

Phase = Literal["setup", "forward", "backward", "optimizer step", "evaluation", "saving", "other"]
Certainty = Literal[
    "certain",
    "optional",  # cuDNN chooses an algorithm that needs no workspace if there is no room for one
    "bounded",  # it may be smaller: made-up values decide its shape, or cuDNN its size
    "possible",  # an allowance for a kernel that was never measured
]


class Role(Enum):
    """What a block is for. The values are the names in the report."""

    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    ACTIVATIONS = "activations"
    INPUTS = "inputs"
    WEIGHT_CASTS = "autocast's copies of weights"
    BACKWARD = "temporaries of backward"
    OPTIMIZER_STEP = "temporaries of the optimizer"
    GATHERED = "gathered outputs"
    COMMUNICATION = "communication buffers"
    WORKSPACES = "workspaces"
    OTHER = "other tensors"


MODEL_STATE = (Role.WEIGHTS, Role.GRADIENTS, Role.OPTIMIZER_STATE)


@dataclass(frozen=True)
class Settings:
    """What each process of the job needs to know."""

    folder: str  # where it leaves its trace
    gpus: int
    card: Card
    running_ranks: tuple[int, ...] = ()  # empty if the script starts its ranks itself, and so all of them
    longest: bool = False


@dataclass(eq=False, slots=True)
class Block:
    """One request to the allocator. It occurs twice among the events: where it is allocated, and where it is freed."""

    size: int
    role: Role
    gpu: int | None  # None: the host
    stream: int = 0
    certainty: Certainty = "certain"
    location: Location | None = None
    module: str = ""
    shape: Shape = ()
    dtype: str = ""


@dataclass(eq=False, frozen=True)
class Loop:
    """One pass over a DataLoader."""

    location: Location | None
    length: int | None


@dataclass(frozen=True)
class Bounded:
    """The lists that grow with each batch or step, but only up to a length that the short run does not reach."""

    size: float  # bytes that they gain each time; infinite if they keep graphs
    remaining: int  # batches or steps until they stop


@dataclass(frozen=True)
class Mark:
    """A moment in the script. ``phase`` and ``step`` hold until the next mark."""

    phase: Phase
    step: int  # the optimizer steps that are over
    event: Literal["", "batch", "step end", "empty cache"] = ""
    loop: Loop | None = None  # with "batch", which marks the first call of a model on each of its batches
    bounded: Bounded | None = None  # with "batch" and "step end"


Event = Block | Mark


@dataclass
class Trace:
    """What one process recorded."""

    rank: int = 0
    world_size: int = 1
    events: dict[int, list[Event]] = field(default_factory=dict)  # by GPU
    memory_fractions: dict[int, float] = field(default_factory=dict)  # from set_per_process_memory_fraction
    allocator_options: str = ""  # PYTORCH_CUDA_ALLOC_CONF
    visible_devices: str = ""  # CUDA_VISIBLE_DEVICES, if the script has hidden GPUs with it
    batches: Counter[Loop] = field(default_factory=Counter)  # that were loaded
    input_shapes: dict[Loop, list[Shape]] = field(default_factory=dict)  # of the model's largest input, for each batch
    step_shapes: dict[Location | None, dict[int, Shape]] = field(default_factory=dict)  # without one, by line and step
    is_shortened: bool = False  # steps were jumped over, or the script was ended
    kinds_of_ranks: tuple[int, ...] = ()  # for each rank, the first that the script's conditions treat alike
    steps: int = 0  # of optimizers
    has_optimizer: bool = False
    has_run_backward: bool = False
    kept_graphs: list[Location | None] = field(default_factory=list)  # evaluations that no backward followed
    uses_nccl: bool = False
    uses_data_parallel: bool = False
    least_capability: tuple[int, int] = (0, 0)  # of a card that has the attention kernels which were chosen
    uses_point_to_point: bool = False  # as the stages of a pipeline do, which are not alike
    is_sharded: bool = False
    has_sharded_optimizer: bool = False  # it steps only this rank's part of the weights, as in ZeRO 1 and 2
    model_weights: set[Block] = field(default_factory=set)  # the models' parameters, without an optimizer's copies
    is_compiled: bool = False
    has_called_model: bool = False
