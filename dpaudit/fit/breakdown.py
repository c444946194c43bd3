"""Says what a GPU's peak is made of, how memory rises and falls around it, and what would lower it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dpaudit.fit.evidence import MODEL_STATE, Block, Event, Mark, Role
from dpaudit.fit.forecast import Forecast, peak_of
from dpaudit.report.records import Location, MemoryPart, MemoryPoint, Saving, TensorGroup

_MOST_TENSORS, _MOST_POINTS = 8, 120
_LEAST_SAVING = 0.03  # of what is needed
_TEMPORARY = (Role.ACTIVATIONS, Role.BACKWARD, Role.GATHERED, Role.INPUTS, Role.OTHER, Role.OPTIMIZER_STEP)


@dataclass(frozen=True)
class Moment:
    """What a GPU holds just after one of its events."""

    blocks: list[Block]
    mark: Mark

    @classmethod
    def at(cls, events: Sequence[Event], position: int) -> "Moment":
        """Return the moment after the event at this position."""
        live: dict[Block, None] = {}
        mark = Mark("setup", 0)
        for event in events[: position + 1]:
            if isinstance(event, Mark):
                mark = event
            elif event in live:
                del live[event]
            elif event.certainty != "possible":
                live[event] = None
        return cls(list(live), mark)

    @property
    def sizes(self) -> Counter[Role]:
        sizes: Counter[Role] = Counter()
        for block in self.blocks:
            sizes[block.role] += block.size
        return sizes

    @property
    def phase(self) -> str:
        """The phase in words, such as ``the backward pass of step 2``."""
        step = self.mark.step + 1
        return {
            "setup": "the setup, before the first forward pass",
            "evaluation": "an evaluation",
            "saving": "the saving of a checkpoint",
            "other": f"the script's own work after step {self.mark.step}",
            "optimizer step": f"the optimizer's step {step}",
        }.get(self.mark.phase, f"the {self.mark.phase} pass of step {step}")


class Breakdown:
    """The peak of one GPU. It leaves out a workspace that cuDNN would do without."""

    def __init__(self, forecast: Forecast) -> None:
        self._forecast = forecast
        self._events = [
            event for event in forecast.events if getattr(event, "certainty", "") not in ("optional", "possible")
        ]
        self._peak, self._position = peak_of(self._events)
        self.moment = Moment.at(self._events, self._position)

    @property
    def location(self) -> Location | None:
        """The line that makes the last large block of the peak."""
        return _place(next((block.location for block in reversed(self.moment.blocks) if block.location), None))

    def parts(self) -> tuple[MemoryPart, ...]:
        """Return the parts of ``needed``, which add up to it."""
        forecast = self._forecast
        outside = {
            "kept from skipped batches": forecast.needed - forecast.overhead - forecast.measured_limit,
            "fragmentation": forecast.measured_limit - self._peak,
            "context and libraries": forecast.overhead,
        }
        return (*_parts(self.moment.sizes), *(MemoryPart(name, size) for name, size in outside.items() if size))

    def tensors(self) -> tuple[TensorGroup, ...]:
        """Return the largest groups of activations and temporaries. Layers that differ in their number are one."""
        groups = defaultdict(list)
        for block in self.moment.blocks:
            if block.role in _TEMPORARY and block.shape:
                module = re.sub(r"(?<![^.])\d+(?![^.])", "*", block.module)
                groups[block.role, module, block.location, block.shape, block.dtype].append(block)
        tensors = []
        for (role, pattern, location, shape, dtype), blocks in groups.items():
            module = pattern if len({block.module for block in blocks}) > 1 else blocks[0].module
            size = sum(block.size for block in blocks)
            tensors.append(TensorGroup(role.value, module, shape, dtype, len(blocks), size, _place(location)))
        return tuple(sorted(tensors, key=lambda group: -group.size)[:_MOST_TENSORS])

    def timeline(self) -> tuple[MemoryPoint, ...]:
        """Return the memory over the step with the peak. Each point is the highest of a stretch of events."""
        ends = [position for position, event in enumerate(self._events) if getattr(event, "event", "") == "step end"]
        start = max((end for end in ends if end < self._position), default=0)
        stop = min((end for end in ends if end > self._position), default=len(self._events))
        before = Moment.at(self._events, start)
        live, sizes, phase = set(before.blocks), before.sizes, before.mark.phase
        stretch, total = -(-(stop - start) // _MOST_POINTS), sum(sizes.values())
        highest: dict[int, tuple[int, str, Mapping[Role, int]]] = {}
        for offset, event in enumerate(self._events[start + 1 : stop]):
            if isinstance(event, Mark):
                phase = event.phase
                continue
            change = -event.size if event in live else event.size
            live ^= {event}
            sizes[event.role] += change
            total += change
            if total > highest.get(offset // stretch, (-1,))[0]:
                highest[offset // stretch] = total, phase, dict(sizes)
        return tuple(MemoryPoint(phase, _parts(sizes)) for _, phase, sizes in highest.values())

    def savings(self, neighbours: Sequence[Forecast]) -> tuple[Saving, ...]:
        """Return the changes that are worth making, best first. ``neighbours`` are the process's other GPUs."""
        worthwhile = (Saving(*saving) for saving in self._savings(neighbours))
        least = _LEAST_SAVING * (self._forecast.measured_limit + self._forecast.overhead)
        return tuple(sorted((saving for saving in worthwhile if saving.size >= least), key=lambda saving: -saving.size))

    def _without(self, blocks: Mapping[Block, float]) -> int:
        """Return how much less is needed if each of these blocks loses that share of its size.

        The peak may move to another phase, so the saving is often less than what those blocks hold at the old one.
        Fragmentation is taken to fall in proportion.
        """
        fall = self._peak - peak_of(self._events, blocks)[0]
        return fall and fall * self._forecast.measured_limit // self._peak

    def _savings(self, neighbours: Sequence[Forecast]) -> Iterator[tuple[str, int]]:
        forecast, trace, sizes = self._forecast, self._forecast.trace, self.moment.sizes
        blocks = {event for event in self._events if isinstance(event, Block)}

        def saved(share: float, *roles: Role, dtype: str = "") -> int:
            if not any(sizes[role] for role in roles):
                return 0
            return self._without({block: share for block in blocks if block.role in roles and dtype in block.dtype})

        per_sample = Role.ACTIVATIONS, Role.BACKWARD, Role.INPUTS, Role.GATHERED
        phase = self.moment.mark.phase
        if phase == "evaluation" and trace.kept_graphs:
            where = f" at {trace.kept_graphs[0]}" if trace.kept_graphs[0] else ""
            yield f"the evaluation{where} keeps its graph; put it under torch.no_grad()", sizes[Role.ACTIVATIONS]
        if trace.uses_data_parallel and neighbours:
            extra = forecast.measured_limit - max(neighbour.measured_limit for neighbour in neighbours)
            yield (
                f"DataParallel gives GPU {forecast.gpu} the gathered outputs, the loss and the optimizer's state; "
                "compute the loss inside forward, or use DDP",
                extra,
            )
        accumulating = "" if phase == "evaluation" else ", with gradient accumulation"
        yield f"half the batch size{accumulating}", saved(0.5, *per_sample)
        if phase in ("forward", "backward"):
            inside_modules = (block for block in blocks if block.role is Role.ACTIVATIONS and block.module)
            yield "activation checkpointing", self._without(dict.fromkeys(inside_modules, 1))
        if not any(block.dtype.endswith("float16") for block in blocks):
            yield "autocast to bfloat16", saved(0.5, Role.ACTIVATIONS, Role.BACKWARD, Role.GATHERED, dtype="float32")
        yield "an optimizer with fused=True or foreach=False", saved(1, Role.OPTIMIZER_STEP)
        has_master_weights = any(block.role is Role.WEIGHTS and block.dtype.endswith("float16") for block in blocks)
        if not (has_master_weights and (trace.is_sharded or trace.has_sharded_optimizer)):
            yield "weights in bfloat16", saved(0.5, *MODEL_STATE, Role.OPTIMIZER_STEP, dtype="float32")
        if trace.has_sharded_optimizer and not trace.is_sharded:
            weights = dict.fromkeys(trace.model_weights, 1 - 1 / trace.world_size)
            yield "sharding the weights too, with ZeRO-3 or FSDP", self._without(weights)
        elif not trace.is_sharded:
            ranks = trace.world_size if trace.world_size > 1 else max(len(trace.events), 2)
            yield f"sharding with FSDP over {ranks} GPUs", saved(1 - 1 / ranks, *MODEL_STATE, Role.OPTIMIZER_STEP)
        if not forecast.expandable:
            yield "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", forecast.measured_limit - self._peak


def _place(location: Location | None) -> Location | None:
    """Return a location without its source text, which the tables do not show and which may hold a secret."""
    return location and Location(location.file, location.line, location.function)


def _parts(sizes: Mapping[Role, int]) -> tuple[MemoryPart, ...]:
    return tuple(MemoryPart(role.value, sizes[role]) for role in Role if sizes.get(role, 0) > 0)
