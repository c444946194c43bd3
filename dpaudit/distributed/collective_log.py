"""Records the sequence of collectives in each process group."""

import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from dpaudit.core import frames, tolerances, trees
from dpaudit.core.frames import Site
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.core.torch_private import fsdp as private_fsdp
from dpaudit.distributed import source
from dpaudit.distributed.evidence import Collective, CollectiveLog, Group, Initiator, Operation, Position
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.report import wording

LATEST, FIRSTS = 32, 64  # collectives kept of each group
MAX_GROUPS = 64
MAX_OPERATIONS = 1024
ROUTINE = 16  # repeats after which a frequent call is no longer published before it is made


def group_of(process_group: Any) -> Group:
    """Return a process group's name and global ranks."""
    return Group(process_group.group_name, tuple(dist.get_process_group_ranks(process_group)))


@dataclass
class _Known:
    """An operation that was seen before: how many ``times``, and the number of its ``latest`` call."""

    operation: Operation
    times: int = 0
    latest: int = 0


@dataclass
class _Log:
    """One group's collectives: the first call of each operation, and the latest calls."""

    count: int = 0
    firsts: list[Collective] = field(default_factory=list)
    latest: deque[Collective] = field(default_factory=lambda: deque(maxlen=LATEST))


class CollectiveLogs:
    """The logs of all process groups on this rank.

    ``positions`` tells how far the open loaders are. ``publish`` is called before an unusual collective, and told
    whether it is a new one.
    """

    def __init__(self, positions: Callable[[], tuple[Position, ...]], publish: Callable[[bool], None]) -> None:
        self._positions = positions
        self._publish = publish
        self._logs: dict[Group, _Log] = {}
        self._known: dict[Hashable, _Known] = {}
        self.last_group: Group | None = None
        self.overflowed = False
        self._timeouts: dict[str, float | None] = {}  # in seconds, by the group's name
        self._deadline: float | None = None  # of the latest collective, by time.monotonic

    def register(self, process_group: Any) -> Group:
        """Return a process group's record, and remember its timeout."""
        group = group_of(process_group)
        if group.name not in self._timeouts and len(self._timeouts) < MAX_GROUPS:
            self._timeouts[group.name] = private_c10d.timeout_of(process_group)
        return group

    @property
    def is_past_timeout(self) -> bool:
        """Whether the latest collective began so long ago that its timeout has run out."""
        return self._deadline is not None and time.monotonic() >= self._deadline

    def _start_timeout(self, seconds: float | None) -> None:
        self._deadline = time.monotonic() + tolerances.TIMEOUT_SHARE * seconds if seconds else None

    def add_call(self, call: CollectiveCall, stack: tuple[Site, ...]) -> None:
        """Record a collective, send or receive that the script or FSDP is about to make."""
        group = self.register(call.process_group)
        if call.operation not in ("send", "recv"):
            # Layers of one size would otherwise be mixed in silence.
            unit = private_fsdp.communicating_unit() if call.operation in ("all_gather", "reduce_scatter") else ""
            suffix = f" for FSDP's unit {unit}" if unit else ""
            self.add(group, "call", call.operation, _arguments(call) + suffix, describe(call) + suffix, stack, unit)
            if call.timeout:
                self._start_timeout(call.timeout)
            return
        if call.peer is None:
            group = replace(group, carries="messages from any rank")
        else:
            ends = dist.get_rank(), group.ranks[call.peer]
            group = Group(group.name, ends if call.operation == "send" else ends[::-1], "messages")
        self.add(group, "call", "message", "", describe(call), stack)

    def add(
        self,
        group: Group,
        initiator: Initiator,
        name: str,
        arguments: str,
        text: str,
        stack: tuple[Site, ...],
        unit: str = "",
    ) -> None:
        """Record a collective that is about to be made, and publish the evidence first unless it is routine."""
        if group not in self._logs and len(self._logs) >= MAX_GROUPS:
            self.overflowed = True
            return
        log = self._logs.get(group) or self._logs.setdefault(group, _Log())
        key = (group, initiator, arguments, text, *((id(code), line) for code, line in stack))
        if (known := self._known.get(key)) is None:
            if len(self._known) >= MAX_OPERATIONS:
                del self._known[next(iter(self._known))]
            lines = frames.locations(stack)
            known = self._known[key] = _Known(
                Operation(initiator, name, arguments, text, lines[:3], source.branches(lines), unit)
            )
        collective = Collective(log.count, known.operation, self._positions())
        if not known.times and len(log.firsts) < FIRSTS:
            log.firsts.append(collective)
        routine = known.times >= ROUTINE and log.count - known.latest <= LATEST // 4
        known.times, known.latest = known.times + 1, log.count
        log.latest.append(collective)
        log.count += 1
        self.last_group = group
        if not routine:  # gloo aborts the process on a size mismatch, so tell the others first
            self._publish(known.times <= 2)
        self._start_timeout(self._timeouts.get(group.name))

    def evidence(self) -> tuple[CollectiveLog, ...]:
        logs = []
        for group, log in list(self._logs.items()):
            kept = {collective.number: collective for collective in [*log.firsts, *list(log.latest)]}
            if kept:
                logs.append(CollectiveLog(group, max(kept) + 1, tuple(kept[number] for number in sorted(kept))))
        return tuple(logs)


def describe(call: CollectiveCall) -> str:
    """Return a phrase such as ``all_reduce of (4,) float32``, naming the function that the script called."""
    if (function := call.function) != call.operation:
        return function + _options(call)
    shapes = wording.listing(
        (f"{wording.shape(tuple(tensor.shape))} {trees.dtype_name(tensor)}" for tensor in call.inputs), 3
    )
    return (f"{call.operation} of {shapes}" if shapes else call.operation) + _options(call)


def _options(call: CollectiveCall) -> str:
    root = "" if call.root is None else f", root {call.root}"
    return root if call.reduction in ("", "SUM") else f"{root}, {call.reduction}"


def _arguments(call: CollectiveCall) -> str:
    """Return, as text to compare, the sizes and options on which all ranks must agree."""
    return _sizes(call.operation, call.inputs, call.outputs) + _options(call)


def _sizes(operation: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> str:
    """Return the sizes and dtypes that must be equal on all ranks; none where each may send its own amount."""
    match operation:
        case "all_reduce" | "reduce":
            return str([([size for size in tensor.shape if size != 1], tensor.dtype) for tensor in inputs])
        case "broadcast" | "gather" | "reduce_scatter":
            return str([(tensor.numel(), tensor.dtype) for tensor in inputs])
        case "all_gather" | "scatter":
            return str((sum(tensor.numel() for tensor in outputs), outputs[0].dtype))
    return ""
