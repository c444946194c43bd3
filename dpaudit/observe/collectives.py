"""The sequence of collectives in each process group."""

import sys
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.distributed as dist

from dpaudit.core import frames, trees
from dpaudit.core.frames import Site
from dpaudit.core.torch_private import distributed as private
from dpaudit.distributed import source
from dpaudit.distributed.evidence import Collective, CollectiveLog, Operation, Position
from dpaudit.distributed.rules.lockstep import ANY_SOURCE, MESSAGES
from dpaudit.report import wording

LATEST, FIRSTS = 32, 64  # collectives kept of each group
MOST_GROUPS = 64
MOST_OPERATIONS = 1024
ROUTINE = 16  # repeats after which a frequent call is no longer published before it is made

Group = tuple[str, tuple[int, ...]]  # its name and its global ranks


def group_of(process_group: Any) -> Group:
    return process_group.group_name, tuple(dist.get_process_group_ranks(process_group))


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
        self.last_group = ""
        self.overflowed = False

    def add(
        self, group: Group, kind: Literal["call", "step", "upkeep"], terms: str, text: str, stack: tuple[Site, ...]
    ) -> None:
        """Note a collective that is about to be made."""
        if group not in self._logs and len(self._logs) >= MOST_GROUPS:
            self.overflowed = True
            return
        log = self._logs.get(group) or self._logs.setdefault(group, _Log())
        key = (group[0], kind, terms, text, *((id(code), line) for code, line in stack))
        if (known := self._known.get(key)) is None:
            if len(self._known) >= MOST_OPERATIONS:
                del self._known[next(iter(self._known))]
            lines = frames.locations(stack)
            known = self._known[key] = _Known(Operation(kind, terms, text, lines[:3], source.guards(lines)))
        made = Collective(log.count, known.operation, self._positions())
        if not known.times and len(log.firsts) < FIRSTS:
            log.firsts.append(made)
        routine = known.times >= ROUTINE and log.count - known.latest <= LATEST // 4
        known.times, known.latest = known.times + 1, log.count
        log.latest.append(made)
        log.count += 1
        self.last_group = group[0]
        if not routine:  # gloo aborts the process on a size mismatch, so tell the others first
            self._publish(known.times <= 2)

    def evidence(self) -> tuple[CollectiveLog, ...]:
        logs = []
        for (name, ranks), log in list(self._logs.items()):
            kept = {made.number: made for made in [*log.firsts, *list(log.latest)]}
            if kept:
                logs.append(CollectiveLog(name, ranks, max(kept) + 1, tuple(kept[number] for number in sorted(kept))))
        return tuple(logs)


@dataclass(frozen=True)
class Request:
    """One call of a ProcessGroup method, in the terms of its operation."""

    operation: str
    group: Group
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    terms: str
    text: str


def request(method: str, process_group: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request | None:
    """None for a call that is accounted for otherwise."""
    operation = public = private.COLLECTIVES[method]
    frame = sys._getframe(1)
    while frame.f_back and (module := frame.f_globals.get("__name__", "")).startswith(("torch.", "dpaudit.")):
        name = frame.f_code.co_name
        if private.is_part_of_reduction(module, name):
            return None
        if name.endswith(("_object", "_object_list")):
            public = name
        frame = frame.f_back
    group = group_of(process_group)
    parts = list(filter(None, map(_tensors_in, args)))
    outputs, inputs = (parts[0], parts[-1]) if parts else ([], [])
    shapes = wording.listing((f"{wording.shape(tuple(t.shape))} {trees.dtype_name(t)}" for t in inputs), 3)
    text = f"{public} of {shapes}" if shapes and public == operation else public
    if operation in ("send", "recv"):
        if method == "recv_anysource":
            return Request(operation, (ANY_SOURCE, group[1]), inputs, outputs, "message", text)
        own, peer = dist.get_rank(), group[1][args[1]]
        ends = (own, peer) if operation == "send" else (peer, own)
        return Request(operation, (f"{MESSAGES}{group[0]}", ends), inputs, outputs, "message", text)
    options = next((value for value in (*args, *kwargs.values()) if type(value).__name__.endswith("Options")), None)
    detail = f", root {options.rootRank}" if hasattr(options, "rootRank") else ""  # type: ignore[union-attr]
    if hasattr(options, "reduceOp"):
        detail += f", {options.reduceOp.op.name}"  # type: ignore[union-attr]
    terms = f"{operation} {_sizes(operation, inputs, outputs)}{detail}"
    return Request(operation, group, inputs, outputs, terms, text + detail.removesuffix(", SUM"))


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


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
