"""Lets a few ranks run in place of all: the process group sends nothing, and each collective is answered here.

A rank takes the others' data to equal its own. Only what a rank cannot know that way really passes between the running
ranks, through the store: small broadcasts and messages, such as pickled objects, and the waiting in a barrier.
"""

import functools
import inspect
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dpaudit.core.patches import Patch
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.core.torch_private import memory as private_memory
from dpaudit.core.torch_private.operators import Op, named_arguments
from dpaudit.core.trees import tensors_in
from dpaudit.fit.inside import blanks
from dpaudit.fit.inside.ledger import Ledger, entry_of

__tracebackhide__ = True

_MOST_FLOATS_SENT = 64  # more than that are weights, buffers or activations, whose values decide nothing
_MOST_BYTES_SENT = 2**22
_POLL = 0.005  # seconds


def _is_sent(tensor: Tensor) -> bool:
    most = _MOST_FLOATS_SENT * tensor.itemsize if tensor.is_floating_point() else _MOST_BYTES_SENT
    return 0 < tensor.nbytes <= most


class Collectives:
    """Answers the c10d operators of one rank. ``running_ranks`` is empty if all ranks run."""

    def __init__(self, ledger: Ledger, running_ranks: tuple[int, ...]) -> None:
        self._ledger, self._running_ranks = ledger, running_ranks
        self._store: Any = None
        self._counts: Counter[str] = Counter()

    def patches(self) -> Iterator[Patch]:
        """Yield the patch that makes every process group a fake one. It must be opened before NCCL's emulation."""
        yield Patch(*private_c10d.MAKE_GROUP, self._making_fake_groups)

    def _making_fake_groups(self, make_group: Any) -> Any:
        signature = inspect.signature(make_group)

        @functools.wraps(make_group)
        def make(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            backend, call.arguments["backend"] = call.arguments["backend"], dist.Backend(private_memory.fake_backend())
            for name in ("backend_options", "pg_options", "device_id"):
                call.arguments.pop(name, None)
            group, store = make_group(*call.args, **call.kwargs)
            if isinstance(group, dist.ProcessGroup):
                private_c10d.rename_backend(group, backend)
                if not dist.is_initialized():
                    trace, self._store = self._ledger.trace, store
                    trace.rank, trace.world_size, trace.uses_nccl = group.rank(), group.size(), True
            return group, store

        return make

    def leave(self) -> None:
        """Tell the other ranks not to wait for this one any more."""
        if self._store is not None:
            try:
                self._store.set(f"dpaudit/fit/left/{self._ledger.trace.rank}", "")
            except RuntimeError:  # the rank that served the store has ended
                return

    def run(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        """Fill in a collective's outputs as far as they are small, and return what the operator returns."""
        arguments = named_arguments(op, args, kwargs)
        if "process_group" not in arguments:
            return None
        group = private_c10d.unboxed(arguments["process_group"])
        operation = private_c10d.OPERATIONS[op.name().partition("::")[2]]
        inputs, outputs = (
            tensors_in(arguments[name] for name in names if name in arguments)
            for names in (private_c10d.INPUTS, private_c10d.OUTPUTS)
        )
        ranks, me = dist.get_process_group_ranks(group), self._ledger.trace.rank
        channel = f"{group.group_name}/{operation}"
        if operation == "barrier":
            self._meet(channel, ranks)
        elif operation in ("send", "recv"):
            self._ledger.trace.uses_point_to_point = True
            peer = ranks[arguments.get("dst", arguments.get("src", 0))]
            source, target = (me, peer) if operation == "send" else (peer, me)
            self._pass_on(f"{group.group_name}/{source}/{target}", source, outputs)
        elif operation == "broadcast":
            self._pass_on(channel, ranks[arguments["root_rank"]], outputs)
        elif operation == "scatter":
            parts = inputs or outputs * len(ranks)
            for rank, part in zip(ranks, parts, strict=False):
                if (inputs or rank == me) and self._is_running(rank):
                    self._pass_on(f"{channel}/{rank}", ranks[arguments["root_rank"]], [part])
            self._fill(outputs, inputs[group.rank() :][:1])
        else:
            is_sum = private_c10d.reduction_name(arguments.get("reduce_op")) == "SUM"
            self._fill(outputs, inputs, factor=len(ranks) if is_sum else 1)
        returns = private_memory.schema_of(op).returns
        work = private_memory.finished_work(outputs)
        return None if not returns else work if len(returns) == 1 else (args[0], work)

    def _fill(self, outputs: list[Tensor], inputs: list[Tensor], factor: int = 1) -> None:
        """Write into the outputs what ranks that all have this one's inputs would put there."""
        for output, source in zip(outputs, itertools.cycle(inputs)):
            storages = output.untyped_storage(), source.untyped_storage()
            is_small = all(blanks.is_small(tensor.numel(), tensor.dtype) for tensor in (output, source))
            is_filled = is_small and not blanks.is_blank(storages[0]) and source.numel() > 0
            if is_filled:
                repeats = -(-output.numel() // source.numel())
                values = source.detach().flatten().repeat(repeats)[: output.numel()].view(output.shape)
                output.detach().copy_(values * factor if factor > 1 else values)
            target, origin = map(entry_of, storages)
            if target is not None:
                target.is_made_up |= not is_filled or (origin is not None and origin.is_made_up)

    def _is_running(self, rank: int) -> bool:
        return not self._running_ranks or rank in self._running_ranks

    def _next_key(self, channel: str) -> str:
        self._counts[channel] += 1
        return f"dpaudit/fit/{channel}/{self._counts[channel]}"

    def _wait_for(self, key: str, rank: int) -> bool:
        """Wait until a rank has set a key, and return True; or False if it does not run or has ended."""
        while self._is_running(rank):
            try:
                has_left = self._store.check([f"dpaudit/fit/left/{rank}"])
                if self._store.check([key]):
                    return True
            except RuntimeError:  # the rank that served the store has ended
                break
            if has_left:
                break
            time.sleep(_POLL)
        return False

    def _meet(self, channel: str, ranks: list[int]) -> None:
        key = self._next_key(channel)
        self._store.set(f"{key}/{self._ledger.trace.rank}", "")
        for rank in ranks:
            self._wait_for(f"{key}/{rank}", rank)

    def _pass_on(self, channel: str, source: int, tensors: list[Tensor]) -> None:
        """Give the small ones of these tensors the values that they have on the rank ``source``."""
        for tensor in tensors:
            entry = entry_of(tensor.untyped_storage())
            key = self._next_key(channel) if _is_sent(tensor) else None
            if source == self._ledger.trace.rank:
                if key:
                    data = tensor.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
                    self._store.set(key, bytes([bool(entry and entry.is_made_up)]) + data)
                continue
            is_made_up = True
            if key and self._wait_for(key, source):
                message = self._store.get(key)
                if len(message) == 1 + tensor.nbytes:
                    values = torch.frombuffer(bytearray(message[1:]), dtype=tensor.dtype)
                    tensor.detach().copy_(values.view(tensor.shape))
                    is_made_up = bool(message[0])
            if entry is not None:
                entry.is_made_up |= is_made_up
