"""Opens everything that records a script in one process, and leaves the trace for the driver."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from dpaudit.core.environment import VISIBLE
from dpaudit.core.imports import patched_on_import
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.session import Session
from dpaudit.core.torch_private import memory as private_memory
from dpaudit.fit.cuda import composites
from dpaudit.fit.evidence import Event, Mark, Settings
from dpaudit.fit.inside import checkpoints, replicas, user_source
from dpaudit.fit.inside.gpus import ForecastGpus
from dpaudit.fit.inside.longest import LongestBatches, RareLongerSample
from dpaudit.fit.inside.phases import Phases
from dpaudit.fit.inside.process import Process
from dpaudit.fit.inside.shape_audit import auditing_data_parallel
from dpaudit.fit.inside.statistics import Statistics, allocator_options
from dpaudit.observe.loaders import observing_loaders
from dpaudit.processes import pickles
from dpaudit.virtual.gpus import patches_for
from dpaudit.virtual.nccl import nccl_on_gloo

__tracebackhide__ = True


@contextmanager
def recording(settings: Settings, session: Session) -> Iterator[None]:
    """Record what this process allocates on its virtual GPUs inside the block."""
    _spread_over_nodes(settings)
    process = Process(settings, session)
    ledger = process.ledger
    process.composites = composites.kernels(ledger, settings.card)
    with ExitStack() as stack:
        stack.callback(_save, process)
        stack.enter_context(gpus := ForecastGpus(process, ""))
        if os.environ.get(VISIBLE) == "":  # it has hidden the real GPUs from torch, and is not the script's business
            del os.environ[VISIBLE]
        if dist.is_available():
            stack.enter_context(patched(process.collectives.patches()))
            stack.enter_context(nccl_on_gloo(gpus))
            stack.callback(process.collectives.leave)
        emulated_calls = [
            *replicas.emulated_calls(),
            *checkpoints.emulated_calls(),
            *Statistics(ledger, settings.card).emulated_calls(),
        ]
        patches = [
            *patches_for(emulated_calls),
            *checkpoints.patches(),
            *checkpoints.resizing_patches(ledger),
            Patch(torch, "clear_autocast_cache", notifying(gpus.half_precision.clear_cache)),
        ]
        stack.enter_context(patched(patches))
        stack.enter_context(patched_on_import(checkpoints.rows()))
        stack.enter_context(private_memory.composites_replaced(process.composites))
        stack.enter_context(observing_loaders((LongestBatches if settings.longest else RareLongerSample)(session)))
        if settings.gpus > 1 and not settings.running_ranks:
            stack.enter_context(auditing_data_parallel(session))
        stack.enter_context(Phases(process).observing())
        yield


def _spread_over_nodes(settings: Settings) -> None:
    """Give a rank the variables of a job on several nodes, if there are more ranks than each node has GPUs."""
    if settings.running_ranks and (world_size := int(os.environ.get("WORLD_SIZE", 1))) > settings.gpus:
        node, local_rank = divmod(int(os.environ["RANK"]), settings.gpus)
        os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(settings.gpus))
        os.environ.update(GROUP_RANK=str(node), GROUP_WORLD_SIZE=str(-(-world_size // settings.gpus)))


def _relabel_trained_evaluations(events: list[Event]) -> None:
    """Call an evaluation a forward pass if backward follows it, as it does for a model with frozen statistics."""
    following = None
    for position in reversed(range(len(events))):
        if isinstance(mark := events[position], Mark):
            if mark.phase == "evaluation" and following == "backward":
                events[position] = replace(mark, phase="forward")
            following = mark.phase


def _save(process: Process) -> None:
    trace = process.ledger.trace
    if process.ledger.settle() and get_worker_info() is None:
        for events in trace.events.values():
            _relabel_trained_evaluations(events)
        trace.allocator_options = allocator_options()
        visible = os.environ.get(VISIBLE, "")
        trace.visible_devices = visible if len(visible.split(",")) < process.settings.gpus else ""
        if trace.world_size == 1 and process.settings.running_ranks:  # a rank that made no process group
            trace.rank = int(os.environ.get("RANK", 0))
        if running := process.settings.running_ranks:
            with process.session.guarded("the conditions on the rank"):
                trace.kinds_of_ranks = user_source.kinds_of_ranks(running[-1] + 1, process.settings.gpus)
        pickles.write(Path(process.settings.folder, f"{os.getpid()}.trace"), trace)
