"""The sequence of collectives in each process group."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from dpaudit.core import frames, trees
from dpaudit.core.frames import Site
from dpaudit.core.torch_private import fsdp as private_fsdp
from dpaudit.distributed import source
from dpaudit.distributed.evidence import Collective, CollectiveLog, Group, Maker, Operation, Position
from dpaudit.observe.collectives import CollectiveCall
from dpaudit.report import wording

LATEST, FIRSTS = 32, 64  # collectives kept of each group
MOST_GROUPS = 64
MOST_OPERATIONS = 1024
ROUTINE = 16  # repeats after which a frequent call is no longer published before it is made


def group_of(process_group: Any) -> Group:
    return Group(process_group.group_name, tuple(dist.get_process_group_ranks(process_group)))


@dataclass
class _Known:
    operation: Operation
    times: int = 0
    latest: int = 0


@dataclass
class _Log:
    count: int = 0
    firsts: list[Collective] = field(default_factory=list)
    latest: deque[Collective] = field(default_factory=lambda: deque(maxlen=LATEST))


class CollectiveLogs:
    def __init__(self, positions: Callable[[], tuple[Position, ...]], publish: Callable[[bool], None]) -> None:
        self._positions = positions
        self._publish = publish
        self._logs: dict[Group, _Log] = {}
        self._known: dict[Hashable, _Known] = {}
        self.last_group: Group | None = None
        self.overflowed = False

    def add_call(self, call: CollectiveCall, stack: tuple[Site, ...]) -> None:
        group = group_of(call.process_group)
        if call.operation not in ("send", "recv"):
            # Layers of one size would otherwise be mixed in silence.
            unit = private_fsdp.communicating_unit() if call.operation in ("all_gather", "reduce_scatter") else ""
            suffix = f" for FSDP's unit {unit}" * bool(unit)
            self.add(group, "call", call.operation, _terms(call) + suffix, describe(call) + suffix, stack, unit)
            return
        if call.peer is None:
            group = replace(group, carries="messages from any rank")
        else:
            ends = dist.get_rank(), group.ranks[call.peer]
            group = Group(group.name, ends if call.operation == "send" else ends[::-1], "messages")
        self.add(group, "call", "message", "", describe(call), stack)

    def add(
        self, group: Group, kind: Maker, name: str, terms: str, text: str, stack: tuple[Site, ...], unit: str = ""
    ) -> None:
        """Note a collective that is about to be made."""
        if group not in self._logs and len(self._logs) >= MOST_GROUPS:
            self.overflowed = True
            return
        log = self._logs.get(group) or self._logs.setdefault(group, _Log())
        key = (group, kind, terms, text, *((id(code), line) for code, line in stack))
        if (known := self._known.get(key)) is None:
            if len(self._known) >= MOST_OPERATIONS:
                del self._known[next(iter(self._known))]
            lines = frames.locations(stack)
            known = self._known[key] = _Known(Operation(kind, name, terms, text, lines[:3], source.guards(lines), unit))
        made = Collective(log.count, known.operation, self._positions())
        if not known.times and len(log.firsts) < FIRSTS:
            log.firsts.append(made)
        routine = known.times >= ROUTINE and log.count - known.latest <= LATEST // 4
        known.times, known.latest = known.times + 1, log.count
        log.latest.append(made)
        log.count += 1
        self.last_group = group
        if not routine:  # gloo aborts the process on a size mismatch, so tell the others first
            self._publish(known.times <= 2)

    def evidence(self) -> tuple[CollectiveLog, ...]:
        logs = []
        for group, log in list(self._logs.items()):
            kept = {made.number: made for made in [*log.firsts, *list(log.latest)]}
            if kept:
                logs.append(CollectiveLog(group, max(kept) + 1, tuple(kept[number] for number in sorted(kept))))
        return tuple(logs)


def describe(call: CollectiveCall) -> str:
    """In the terms of the function that the script called."""
    if (function := call.function) != call.operation:
        return function + _options(call)
    shapes = wording.listing((f"{wording.shape(tuple(t.shape))} {trees.dtype_name(t)}" for t in call.inputs), 3)
    return (f"{call.operation} of {shapes}" if shapes else call.operation) + _options(call)


def _options(call: CollectiveCall) -> str:
    root = "" if call.root is None else f", root {call.root}"
    return root if call.reduction in ("", "SUM") else f"{root}, {call.reduction}"


def _terms(call: CollectiveCall) -> str:
    return _sizes(call.operation, call.inputs, call.outputs) + _options(call)


def _sizes(operation: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> str:
    """What must be equal on all ranks. Each may send its own amount, where the receivers are told."""
    match operation:
        case "all_reduce" | "reduce":
            return str([([size for size in tensor.shape if size != 1], tensor.dtype) for tensor in inputs])
        case "broadcast" | "gather" | "reduce_scatter":
            return str([(tensor.numel(), tensor.dtype) for tensor in inputs])
        case "all_gather" | "scatter":
            return str((sum(tensor.numel() for tensor in outputs), outputs[0].dtype))
    return ""
