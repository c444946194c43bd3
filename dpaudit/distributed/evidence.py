"""The records that one rank sends to the others, with ``Rank`` at the top. Does not import torch.

Their size is bounded, and they hold digests and counts, never data.
"""

import base64
import math
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from dpaudit.report.records import Call, Finding, Location, Mesh, NotChecked, Shape, TensorRecord

# "stopped": by a signal or a step limit. "lost" is set by the rank that reads it, when the sender has fallen silent.
RankStatus = Literal["running", "finished", "stopped", "failed", "lost"]
# Who makes a collective. "call": the script. "step": DDP, in a training step. "upkeep": DDP, at any other time.
Initiator = Literal["call", "step", "upkeep"]
# "sharded": by FSDP or DTensor. "stage": of a pipeline. "plain": in no wrapper. "loose": see Model.
ModelKind = Literal["ddp", "sharded", "stage", "plain", "loose"]
Sketch = tuple[float, float]  # of a tensor: see `digests.sketches`
Packed = str  # unsigned 32-bit numbers; see `pack`


@dataclass(frozen=True)
class Branch:
    """An ``if`` on the way to a collective, and whether its condition held."""

    location: Location
    is_taken: bool


@dataclass(frozen=True)
class Operation:
    """A collective as it is called from one place in the code."""

    initiator: Initiator
    name: str  # a torch collective's, or "gradients", "buckets", "buffers" or "construction"
    arguments: str  # the sizes, dtypes and options that all ranks must agree on; compared, and never shown
    text: str  # for messages
    stack: tuple[Location, ...]  # the user's lines, innermost first
    branches: tuple[Branch, ...] = ()  # that led to it, for choosing a line
    unit: str = ""  # the layer for which FSDP makes it

    @property
    def signature(self) -> tuple[str, str]:
        """What must be equal on all ranks for their calls to match."""
        return self.name, self.arguments


@dataclass(frozen=True)
class Position:
    """How far a rank is into a pass over a DataLoader."""

    loader: str
    number: int
    batches: int


@dataclass(frozen=True)
class Collective:
    """One call of a collective: its number in the group's sequence, and how far the open loaders were."""

    number: int
    operation: Operation
    positions: tuple[Position, ...] = ()


@dataclass(frozen=True)
class Group:
    """Ranks that must make the same calls in the same order. Messages have one for each sender and receiver."""

    name: str
    ranks: tuple[int, ...]
    carries: Literal["collectives", "messages", "messages from any rank"] = "collectives"


@dataclass(frozen=True)
class CollectiveLog:
    """One process group's collectives: the first of each kind, and the latest."""

    group: Group
    count: int
    kept: tuple[Collective, ...]


@dataclass(frozen=True)
class Aggregation:
    """The collective that combined the ranks' results of an evaluation pass."""

    text: str
    location: Location | None
    shortfall: int | None  # by how much a summed count fell short of the samples loaded; None if there was no count
    may_drop_padding: bool  # the last results were cut, masked or taken out of sight, or were not followed


@dataclass(frozen=True)
class WorkerStream:
    """A generator from which a loader's first worker drew for its first batch."""

    generator: str
    digest: int  # of its state before that batch
    seeded_at: Location | None  # by a worker_init_fn


@dataclass(frozen=True)
class Pass:
    """One pass over a DataLoader."""

    loader: str  # the same on all ranks; only ever compared
    number: int  # among the passes over this loader
    location: Location | None = None
    made_at: Location | None = None  # where the sampler or the loader was made
    divided_at: Location | None = None  # where its data was divided by rank
    skips_at: Location | None = None  # where its loop may skip a batch or end early
    sampler: str = ""  # empty for an iterable dataset
    sharding: str = ""  # a DistributedSampler's settings that ranks must share
    shards: int | None = None  # the sampler's num_replicas
    shard: int | None = None  # the sampler's rank
    share: int | None = None  # the samples that the sampler gives this rank
    epoch: int | None = None
    shuffles: bool = False
    replacement: bool = False
    workers: int = 0
    streams: tuple[WorkerStream, ...] = ()
    dataset_digest: str = ""  # a digest of the dataset's stored rows; empty if none were found
    positions_digest: int = 0  # of the integers that the dataset holds, by which it may map an index to its own shard
    size: int | None = None  # the dataset's length
    batch_size: int = 0
    batches: int = 0
    samples: int = 0
    ended: bool = False  # also by leaving the loop early
    complete: bool = False  # seen from its first batch to its last
    trained: bool = False
    fed: tuple[str, ...] = ()  # the models that were trained on all of what it loaded
    is_loop: bool = False  # a `for` statement reads it
    read_beside: tuple[str, ...] = ()  # the loaders that are zipped with it, or were read before it in its first steps
    indices: Packed = ""  # hashed sampler indices; only those below 2**32 >> thinning
    thinning: int = 0  # how often they were halved to stay few
    order: Packed = ""  # the latest indices
    head: Packed = ""  # indices of its first two batches, if --quick has skipped later ones
    rows: Packed = ""  # digests of the first samples
    aggregation: Aggregation | None = None

    def is_zipped_with(self, other: "Pass") -> bool:
        """Return whether one line or one ``for`` statement reads both passes, if they are open at the same time."""
        return self.location == other.location or (self.is_loop and other.is_loop)


@dataclass(frozen=True)
class WeightSketch:
    """A sketch of the parameters just before an optimizer step."""

    syncs: int  # gradient reductions so far
    steps_since_sync: int  # optimizer steps since the last of them
    steps: int
    names: tuple[str, ...]
    copies: tuple[str, ...]  # equal on the ranks that hold the same shard
    sketches: tuple[Sketch, ...]
    gradient: float | None = None  # the norm of all gradients
    settings: str = ""


@dataclass(frozen=True)
class NamedPart:
    """A module or parameter, and the line that made it."""

    name: str
    location: Location | None = None
    detail: str = ""  # what is special about it, as the record that holds it defines


@dataclass(frozen=True)
class UnsyncedStep:
    """An optimizer step on gradients that had not been averaged."""

    how: Literal["no_sync", "bypass", "second backward"]
    location: Location | None


@dataclass(frozen=True)
class UnusedParameters:
    """Parameters whose gradients DDP's reducer still waits for after a backward."""

    names: tuple[str, ...]
    count: int
    owner: NamedPart
    step: int
    certain: bool  # False while a further backward could still reach them
    static_graph: bool = False


@dataclass(frozen=True)
class BatchNormLayer:
    """A batch norm layer that takes its statistics over this rank's batch alone."""

    name: str
    location: Location | None
    samples: int
    shape: Shape | None = None  # of its input, unless that is out of sight

    @property
    def size(self) -> tuple[int, int]:
        """The number of samples, and the number of values in each channel."""
        return self.samples, self.samples * math.prod((self.shape or ())[2:])


@dataclass(frozen=True)
class ReplicatedInput:
    """A layer's input, which tensor parallelism takes to be the same on these ranks."""

    step: int
    turn: int  # among such tensors in this forward
    ranks: tuple[int, ...]
    layer: str
    location: Location | None
    sketch: Sketch
    batch: int  # a digest of the model's inputs
    loader: Location | None  # where the sampler that gave them was made


@dataclass(frozen=True)
class Buffer:
    """A buffer as it was when it went into a loss or, in step 0, before training."""

    key: str
    name: str
    location: Location | None
    step: int
    sketch: Sketch
    digest: int = 0  # in place of the sketch, for integers and the like, which must be exactly equal
    pattern: int = 0  # a digest of those that leaves out an offset, such as each rank may have by design


@dataclass(frozen=True)
class Model:
    """A model on one rank or, if its kind is "loose", an optimizer's parameters that belong to no model."""

    name: str
    ranks: tuple[int, ...]  # those that divide its batches between them
    kind: ModelKind = "ddp"
    holders: tuple[int, ...] = ()  # those that hold a shard of it
    mesh: Mesh | None = None  # these five for a sharded model
    parameters: tuple[TensorRecord, ...] = ()
    buffers: tuple[Buffer, ...] = ()  # before its first call
    seeded_at: Location | None = None  # before it was built
    replicated: tuple[ReplicatedInput, ...] = ()
    replaced: NamedPart | None = None  # a parameter whose unsharded copy an optimizer holds, and that optimizer's line
    unreduced: str = ""  # a parameter whose gradient FSDP had not reduced at an optimizer step
    is_stage: bool | None = None  # whether a pipeline calls it, whatever its kind; None before its first call
    syncs: int = 0  # gradient reductions or, without DDP, backward passes
    weights: tuple[WeightSketch, ...] = ()
    last_weights: tuple[WeightSketch, ...] = ()  # at the job's end: of the latest probes and, under DDP, of all weights
    stepped_at: Location | None = None
    loaded_at: Location | None = None
    unsynced: UnsyncedStep | None = None
    unmanaged: tuple[NamedPart, ...] = ()  # trainable, and torch may not average their gradients
    averaged: bool = False  # the script averages the weights itself or, if it is plain, exchanges anything that large
    joined: bool = False  # it ran out of data under join()
    unused: UnusedParameters | None = None
    norm: BatchNormLayer | None = None  # the batch norm layer that sees the fewest values
    norms: int = 0  # how many such layers there are
    forward_at: Location | None = None
    rows: Packed = ""  # digests of the first training inputs
    batches: int = 0  # how many distinct batches those came from


@dataclass(frozen=True)
class Loss:
    """One call of a torch loss function, and the weight that backward gave it."""

    model: str
    function: str
    location: Location | None
    step: int
    turn: int  # among this line's calls in the step
    count: float  # of the terms in it
    share: float | None  # the sum of their weights; None if those are not all alike
    short_batch: bool = False


@dataclass(frozen=True)
class Gather:
    """An all_gather of a tensor that needs a gradient, whose result, which has no ``grad_fn``, was trained on."""

    text: str
    location: Location | None
    used_at: Location | None
    ranks: tuple[int, ...]
    deliberate: bool  # made under no_grad
    reinserted: bool  # the rank's own tensor was put back among the gathered ones
    gradient: float  # the norm of the gradient where the result met the graph


@dataclass(frozen=True)
class RandomDraw:
    """Random numbers with a row for each sample of a training step."""

    model: str
    location: Location | None
    step: int
    shape: Shape
    digest: int
    is_mask: bool
    seeded_at: Location | None  # where the generator's state was last set, if that was seen


@dataclass(frozen=True)
class Clip:
    """A call of torch's clip_grad_norm_ on a rank's part of a model."""

    model: str
    location: Location | None
    number: int  # among this line's calls
    norm: float
    exceeds_limit: bool  # so the call changed the gradients


@dataclass(frozen=True)
class Bypass:
    """A sharded module that failed because it was entered past its hooks."""

    module: str
    location: Location | None
    by_fsdp: bool  # or else it is tensor-parallel


@dataclass(frozen=True)
class File:
    """A file that was written from its beginning."""

    identity: str  # a digest of the host's name and the path
    name: str
    location: Location | None
    holds_results: bool  # it was written after a model had run
    contents: tuple[str | None, ...] = (None,)  # for each of its first writes a digest, if that was of plain values


@dataclass(frozen=True)
class Rank:
    """All that one rank has observed, and how its process is doing."""

    rank: int
    world_size: int
    status: RankStatus = "running"
    error: str = ""
    location: Location | None = None  # where it failed, or makes no progress
    bypass: Bypass | None = None  # if that is why it failed
    idle: bool = False  # it has made no progress for a while
    last_group: Group | None = None  # of its latest collective
    past_timeout: bool = False  # that collective began longer ago than its timeout
    logs: tuple[CollectiveLog, ...] = ()
    passes: tuple[Pass, ...] = ()
    models: tuple[Model, ...] = ()
    losses: tuple[Loss, ...] = ()
    gathers: tuple[Gather, ...] = ()
    draws: tuple[RandomDraw, ...] = ()
    buffers: tuple[Buffer, ...] = ()
    clips: tuple[Clip, ...] = ()
    files: tuple[File, ...] = ()
    calls: tuple[Call, ...] = ()
    findings: tuple[Finding, ...] = ()  # by the other audits in its process
    not_checked: tuple[NotChecked, ...] = ()

    @property
    def is_stuck_or_ended_early(self) -> bool:
        """Whether the rank makes no progress, or ended before its script did."""
        return self.idle if self.status == "running" else self.status != "finished"


Job = Mapping[int, Rank]
Outcome = Finding | NotChecked


def pack(numbers: Iterable[int]) -> Packed:
    """Encode unsigned 32-bit numbers as text, which is far smaller than a JSON list."""
    return base64.b64encode(array("I", numbers).tobytes()).decode()


def unpack(packed: Packed) -> list[int]:
    """Return the numbers that ``pack`` encoded."""
    return array("I", base64.b64decode(packed)).tolist()
