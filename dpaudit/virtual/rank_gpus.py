"""Finds a rank that puts tensors on another rank's GPU.

A rank's *home* is a GPU that holds its DDP model, or tensors of its collectives. Each rank writes its homes to the
job's store. If rank 1 is at home on cuda:1 and loads a checkpoint onto cuda:0, it finds rank 0's name there for cuda:0.
A GPU that is nobody's home, such as a spare one for a second model, is free for any rank to use.
"""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dpaudit.core import frames
from dpaudit.core.environment import VISIBLE
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import c10d as private_c10d
from dpaudit.core.torch_private import ddp as private_ddp
from dpaudit.observe.collectives import observing_collectives
from dpaudit.report.records import Finding
from dpaudit.virtual import rules
from dpaudit.virtual.machine import Machine, active

__tracebackhide__ = True


def gpu_name(index: int) -> str:
    """Return a name for this rank's ``cuda:index`` that is the same in each rank that can see that GPU."""
    rank, machine = dist.get_rank(), active()
    visible = [name.strip() for name in os.environ.get(VISIBLE, "").split(",") if name.strip()]
    if machine is not None and len(visible) >= machine.count:
        gpu = visible[index]
    else:  # a shorter list is the shell's, and numbers the real GPUs
        gpu = f"virtual {index}" if visible else str(index)
    node = rank - int(os.environ.get("LOCAL_RANK", rank))  # tells apart launchers that share a host
    return f"{socket.gethostname()}/{node}/{gpu}"


def _key(index: int) -> str:
    return f"dpaudit/home/{gpu_name(index)}"


class _RankGpus:
    """One rank's homes, and its findings by GPU."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._process = machine, os.getpid()
        self._homes: set[int] = set()
        self._findings: dict[int, Finding] = {}

    def sends(self, tensors: Sequence[Tensor]) -> None:
        """Take the GPUs of these tensors for homes, and then look up the other GPUs that this rank has used."""
        machine = active()
        is_rank = dist.is_initialized() and dist.get_world_size() > 1 and os.getpid() == self._process
        if machine is None or not is_rank:
            return
        indices = {tag.index for tag in map(machine.tag_of, tensors) if tag.certain and tag.index is not None}
        with suppress(RuntimeError):  # the rank that served the store has ended
            for index in indices - self._homes:
                self._homes.add(index)
                if finding := self._findings.pop(index, None):
                    machine.withdraw(finding)
                private_c10d.base_store().compare_set(_key(index), "", str(dist.get_rank()))
            if self._homes:
                for index in self._machine.first_uses.keys() - self._homes - self._findings.keys():
                    self._look_up(index)

    def _look_up(self, index: int) -> None:
        """Record a finding if this GPU is another rank's home by now."""
        store, use = private_c10d.base_store(), self._machine.first_uses[index]
        if store.check([_key(index)]):
            owner = int(store.get(_key(index)))
            finding = rules.wrong_gpu(index, owner, sorted(self._homes), use.arrival, use.was_current)
            self._findings[index] = replace(finding, location=frames.location(use.site))
            self._machine.record(self._findings[index])


@contextmanager
def watching_rank_gpus(machine: Machine) -> Iterator[None]:
    """Report it if this process is a rank, and puts tensors on another rank's GPU before or inside its group's life."""
    rank_gpus = _RankGpus(machine)

    def wrapping(group: Any, parameters: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        rank_gpus.sends(parameters)

    machine.on_first_use.append(listener := lambda: rank_gpus.sends(()))
    try:
        with (
            observing_collectives(lambda call: rank_gpus.sends(call.inputs)),
            patched([Patch(*private_ddp.VERIFY_PARAMETERS, notifying(wrapping))]),
        ):
            yield
    finally:
        machine.on_first_use.remove(listener)
