"""What one rank tells the others. Its size is bounded, and it holds digests and counts, never data."""

import base64
import math
import os
from array import array
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from dpaudit.report import wording
from dpaudit.report.records import Call, Finding, Location, Mesh, NotChecked, Shape, TensorRecord

T = TypeVar("T")

# "stopped": by a signal or a step limit. "lost" is set by the reader, for a rank that fell silent.
RankStatus = Literal["running", "finished", "stopped", "failed", "lost"]
Maker = Literal["call", "step", "upkeep"]  # of a collective: the script; DDP in a training step; DDP otherwise
# "sharded": by FSDP or DTensor. "stage": of a pipeline. "plain": in no wrapper. "loose": see Model.
ModelKind = Literal["ddp", "sharded", "stage", "plain", "loose"]
Sketch = tuple[float, float]  # of a tensor: see `digests.sketches`
Packed = str  # unsigned 32-bit numbers; see `pack`


@dataclass(frozen=True)
class Operation:
    """A collective, as made from one place."""

    kind: Maker
    name: str  # a torch collective's, or "gradients", "buckets", "buffers" or "construction"
    terms: str  # what else all ranks must agree on; only ever compared
    text: str
    stack: tuple[Location, ...]  # the user's lines, innermost first
    guards: tuple[str, ...] = ()  # the branches of `if` statements that led to it, for choosing a line
    unit: str = ""  # the layer for which FSDP makes it

    @property
    def contract(self) -> tuple[str, str]:
        return self.name, self.terms


@dataclass(frozen=True)
class Position:
    """How far a rank is into a pass over a DataLoader."""

    loader: str
    number: int
    batches: int


@dataclass(frozen=True)
class Collective:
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
class Pooling:
    """How the results of an evaluation pass were brought together."""

    text: str
    location: Location | None
    shortfall: int | None  # by how much a summed count fell short of the samples loaded; None if there was no count
    may_trim: bool  # the last results were cut, masked or taken out of sight, or were not followed


@dataclass(frozen=True)
class Pass:
    """One pass over a DataLoader."""

    loader: str  # the same on all ranks; only ever compared
    number: int  # among the passes over this loader
    location: Location | None = None
    origin: Location | None = None  # where the sampler or the loader was made
    division: Location | None = None  # where its data was divided by rank
    shortcut: Location | None = None  # where its loop may skip a batch or end early
    sampler: str = ""  # empty for an iterable dataset
    sharding: str = ""  # a DistributedSampler's settings that ranks must share
    shards: int | None = None
    shard: int | None = None
    share: int | None = None  # the samples that the sampler gives this rank
    epoch: int | None = None
    shuffles: bool = False
    replacement: bool = False
    workers: int = 0
    table: str = ""  # a digest of the dataset's stored rows; empty if none were found
    size: int | None = None
    batch_size: int = 0
    batches: int = 0
    samples: int = 0
    ended: bool = False
    complete: bool = False  # seen from its first batch to its last
    trained: bool = False
    fed: tuple[str, ...] = ()  # the models that were trained on all of what it loaded
    indices: Packed = ""  # scrambled; only those below 2**32 >> thinning
    thinning: int = 0
    order: Packed = ""  # the latest indices
    rows: Packed = ""  # digests of the first samples
    pooling: Pooling | None = None


@dataclass(frozen=True)
class Weights:
    """A sketch of the parameters just before an optimizer step."""

    syncs: int  # gradient reductions so far
    since: int  # optimizer steps since the last of them
    steps: int
    names: tuple[str, ...]
    copies: tuple[str, ...]  # equal on the ranks that hold the same shard
    sketches: tuple[Sketch, ...]
    gradient: float | None = None  # the norm of all gradients
    settings: str = ""


@dataclass(frozen=True)
class Named:
    """A module or parameter, and where it was made."""

    name: str
    location: Location | None = None
    detail: str = ""


@dataclass(frozen=True)
class Unsynced:
    """An optimizer step on gradients that had not been averaged."""

    how: Literal["no_sync", "bypass", "second backward"]
    location: Location | None


@dataclass(frozen=True)
class Unused:
    names: tuple[str, ...]
    count: int
    owner: Named
    step: int
    certain: bool  # False while a further backward could still reach them
    static_graph: bool = False


@dataclass(frozen=True)
class Norm:
    """A layer that takes statistics over this rank's batch."""

    name: str
    location: Location | None
    samples: int
    shape: Shape | None = None  # of its input, unless that is out of sight

    @property
    def size(self) -> tuple[int, int]:
        """The samples, and the values in each channel."""
        return self.samples, self.samples * math.prod((self.shape or ())[2:])


@dataclass(frozen=True)
class Replicated:
    """A layer's input, which tensor parallelism takes to be the same on these ranks."""

    step: int
    turn: int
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


@dataclass(frozen=True)
class Model:
    """A model or, if it is "loose", an optimizer's parameters that belong to none."""

    name: str
    ranks: tuple[int, ...]  # those that divide its batches between them
    kind: ModelKind = "ddp"
    holders: tuple[int, ...] = ()  # those that hold a shard of it
    mesh: Mesh | None = None  # these five for a sharded model
    parameters: tuple[TensorRecord, ...] = ()
    buffers: tuple[Buffer, ...] = ()  # before its first call
    seeded_at: Location | None = None  # before it was built
    replicated: tuple[Replicated, ...] = ()
    replaced: Named | None = None  # a parameter in whose place an optimizer holds the unsharded one, and that optimizer
    unreduced: str = ""  # a parameter whose gradient FSDP had not reduced at an optimizer step
    is_stage: bool | None = None  # whether a pipeline calls it, whatever its kind; None before its first call
    syncs: int = 0
    weights: tuple[Weights, ...] = ()
    stepped_at: Location | None = None
    loaded_at: Location | None = None
    unsynced: Unsynced | None = None
    unmanaged: tuple[Named, ...] = ()  # trainable, and torch may not average their gradients
    averaged: bool = False  # the script averages the weights itself or, if it is plain, exchanges anything that large
    joined: bool = False
    unused: Unused | None = None
    norm: Norm | None = None  # the one that sees least
    norms: int = 0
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
    """A gather of a tensor with a graph, whose graphless result was then trained on."""

    text: str
    location: Location | None
    used_at: Location | None
    ranks: tuple[int, ...]
    deliberate: bool  # made under no_grad
    reinserted: bool  # the rank's own tensor was put back among the gathered ones
    gradient: float  # the norm of the gradient where the result met the graph


@dataclass(frozen=True)
class Draw:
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
    bites: bool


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


@dataclass(frozen=True)
class Rank:
    rank: int
    world: int
    status: RankStatus = "running"
    error: str = ""
    at: Location | None = None  # where it failed, or stands still
    bypass: Bypass | None = None  # that it failed of
    idle: bool = False
    last_group: Group | None = None
    logs: tuple[CollectiveLog, ...] = ()
    passes: tuple[Pass, ...] = ()
    models: tuple[Model, ...] = ()
    losses: tuple[Loss, ...] = ()
    gathers: tuple[Gather, ...] = ()
    draws: tuple[Draw, ...] = ()
    buffers: tuple[Buffer, ...] = ()
    clips: tuple[Clip, ...] = ()
    files: tuple[File, ...] = ()
    calls: tuple[Call, ...] = ()
    findings: tuple[Finding, ...] = ()  # by the other audits in its process
    not_checked: tuple[NotChecked, ...] = ()

    @property
    def troubled(self) -> bool:
        """Whether it stands still, or came to an early end."""
        return self.idle if self.status == "running" else self.status != "finished"


Job = Mapping[int, Rank]
Judgement = Finding | NotChecked


def pack(numbers: Iterable[int]) -> Packed:
    return base64.b64encode(array("I", numbers).tobytes()).decode()


def unpack(packed: Packed) -> list[int]:
    return array("I", base64.b64decode(packed)).tolist()


def aligned(job: Job, items: Callable[[Rank], Iterable[T]], key: Callable[[T], Hashable]) -> list[dict[int, T]]:
    """The ranks' items that have the same key, each set by rank."""
    sets: dict[Hashable, dict[int, T]] = {}
    for rank in sorted(job):
        for item in items(job[rank]):
            sets.setdefault(key(item), {})[rank] = item
    return list(sets.values())


def replicas(job: Job, *, holders: bool = False) -> list[dict[int, Model]]:
    """Each model on the ranks that divide its batches, or on all that hold a part of it."""
    return aligned(
        job, lambda rank: rank.models, lambda model: (model.name, (holders and model.holders) or model.ranks)
    )


def differ(sketches: Iterable[Sketch], tolerance: float) -> float:
    """By what share of their norm the sketched tensors differ; 0 if that is within the tolerance."""
    projections, norms = zip(*sketches, strict=True)
    gap = max(max(projections) - min(projections), max(norms) - min(norms))
    return gap / max(norms) if gap > tolerance * max(norms) else 0.0


def first(by_rank: Mapping[int, T]) -> T:
    return next(iter(by_rank.values()))


def line(location: Location | None) -> str:
    """Without the folder, which may differ between nodes."""
    return f"{os.path.basename(location.file)}:{location.line}" if location else "an unknown line"


def who(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {wording.listing(numbers)}"


def grouped(values: Mapping[int, T]) -> dict[T, list[int]]:
    """The ranks that have each value."""
    groups: dict[T, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(value, []).append(rank)
    return groups


def per_rank(values: Mapping[int, object]) -> str:
    """``5 on rank 0 and 3 on ranks 1 and 2``."""
    return wording.listing(f"{value} on {who(ranks)}" for value, ranks in grouped(values).items())
