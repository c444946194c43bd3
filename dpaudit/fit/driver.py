"""Runs a script with its large operations skipped, and makes the report of its memory. Does not import torch."""

import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from dpaudit.core.environment import VISIBLE
from dpaudit.core.merging import merge
from dpaudit.core.session import Session
from dpaudit.fit import cards, ranks, rules
from dpaudit.fit.breakdown import Breakdown
from dpaudit.fit.cards import Card
from dpaudit.fit.evidence import Settings, Trace
from dpaudit.fit.forecast import Forecast
from dpaudit.isolation.run import IsolationOptions, isolated_run
from dpaudit.processes import pickles
from dpaudit.processes.plan import Jumps, Plan, Script
from dpaudit.processes.supervisor import Outcome, run_job
from dpaudit.report import memory, skip_codes, wording
from dpaudit.report.ignoring import Ignore
from dpaudit.report.records import GpuMemory, NotChecked
from dpaudit.report.redaction import redact_results


@dataclass(frozen=True)
class Request:
    """What the user asks about a script. ``memory`` replaces the size of the ``card``."""

    gpus: int | None = None  # on each node
    ranks: int | None = None
    card: Card | None = None
    memory: int | None = None
    longest: bool = False
    ignore: Ignore = field(default_factory=Ignore)
    isolation: IsolationOptions = field(default_factory=IsolationOptions)
    python_flags: Sequence[str] = ()
    time_budget: float | None = None  # seconds

    @property
    def capacity(self) -> int | None:
        return self.memory or (self.card.memory if self.card else None)

    @property
    def gpus_per_node(self) -> int:
        return self.gpus or self.ranks or 1


def _recording(settings: Settings, session: Session) -> AbstractContextManager[Any]:
    from dpaudit.fit.inside.recording import recording  # it imports torch

    return recording(settings, session)


def forecast_script(
    script: Script, request: Request, on_progress: Callable[[Outcome], None] | None = None, **options: Any
) -> Outcome:
    """Run a script, and return its outcome with the forecast in the report. ``options`` go to ``Popen``."""
    running = ranks.first_choice(request.ranks) if request.ranks else ()
    while True:
        outcome, traces = _record(script, request, running, on_progress, options)
        is_over = not request.ranks or outcome.interrupted or not traces
        if is_over or (outcome.failed and not any(trace.uses_point_to_point for trace in traces)):
            break
        if (more := ranks.next_choice(request.ranks or 1, running, traces)) is None:
            break
        running = more
    return _with_forecast(outcome, traces, running, script, request)


def _record(
    script: Script,
    request: Request,
    running: tuple[int, ...],
    on_progress: Callable[[Outcome], None] | None,
    options: dict[str, Any],
) -> tuple[Outcome, list[Trace]]:
    """Run the job once with these of its ranks, and return its outcome and the traces of its processes."""
    card = request.card or cards.MEASURED
    with tempfile.TemporaryDirectory(prefix="dpaudit-") as folder, isolated_run(request.isolation, [folder]) as run:
        shown = replace(card, memory=request.capacity or card.memory)
        settings = Settings(folder, request.gpus_per_node, shown, running, request.longest)
        plan = Plan(
            ignore=request.ignore,
            audits=False,
            extras=(partial(_recording, settings),),
            quick=Jumps(request.time_budget, asked_by="fit"),
            is_rehearsal=True,
            running_ranks=running,
        )
        outcome = run_job(
            script,
            plan,
            ranks=request.ranks,
            isolated=run,
            # A real GPU would really allocate. Ranks with one hash seed can be forked, and import torch only once.
            env={VISIBLE: "", "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")},
            flags=request.python_flags,
            on_progress=on_progress,
            **options,
        )
        traces = [pickles.read(file) for file in sorted(Path(folder).glob("*.trace"))]
    return outcome, sorted(traces, key=lambda trace: trace.rank)


def _with_forecast(
    outcome: Outcome, traces: list[Trace], running: tuple[int, ...], script: Script, request: Request
) -> Outcome:
    session = Session()
    session.ignore = request.ignore
    merge(session, "the job", outcome.report)
    if any(skip.code == skip_codes.SCRIPT_CUT_SHORT for skip in outcome.report.not_checked):
        traces = [replace(trace, is_shortened=True) for trace in traces]
    session.note(*_gaps(traces, running, request))
    session.note(*rules.unreached(traces) if not outcome.failed else ())
    forecasts = [Forecast(trace, gpu) for trace in traces for gpu in sorted(trace.events)]
    session.note(*rules.unmeasured_piles(forecasts))
    is_complete = not session.report().undecided
    measured = [(_entry(forecast, forecasts, request.capacity, is_complete), forecast) for forecast in forecasts]
    entries = _for_all_ranks(measured, running, request)
    shared = _shared_gpus(entries, request)
    crowded = [users for users in shared if sum(gpu.most for gpu in users) > (request.capacity or math.inf)]
    session.note(*(rules.shared_gpu(users, request.capacity) for users in (crowded if request.capacity else shared)))
    in_doubt = {id(gpu) for users in crowded for gpu in users if gpu.verdict == "fits"}
    entries = [(replace(gpu, verdict="unknown") if id(gpu) in in_doubt else gpu, forecast) for gpu, forecast in entries]
    _judge(session, entries)
    gpus = tuple(gpu for gpu, _ in entries)
    card_name = request.card.name if request.card and not request.memory else ""
    session.compared = rules.conclusion(gpus, forecasts, shared, card_name, is_complete) if gpus else ""
    report = replace(session.report(), memory=gpus, isolation=outcome.report.isolation)
    return replace(outcome, report=redact_results(report, script.arguments))


def _gaps(traces: list[Trace], running: tuple[int, ...], request: Request) -> Iterator[NotChecked]:
    """Yield what the traces leave open."""
    if not traces:
        yield NotChecked("memory", "the script put no tensor on a GPU", "inconclusive")
    elif request.ranks and len(running) < request.ranks:
        reason = f"ranks {wording.listing(running, len(running))} ran in place of all {request.ranks}"
        if ranks.are_representative(running, traces):
            yield NotChecked("the other ranks", reason)
        else:
            yield NotChecked("the other ranks", f"{reason}, and they are not alike", "inconclusive")
    yield from rules.varying_lengths(traces, request.longest)


def _entry(forecast: Forecast, forecasts: list[Forecast], capacity: int | None, is_complete: bool) -> GpuMemory:
    """Return the report's entry for one GPU. Only "does not fit" can be said of a job that was not wholly seen."""
    breakdown = Breakdown(forecast)
    verdict = "" if capacity is None else forecast.verdict(capacity)
    neighbours = [other for other in forecasts if other.trace is forecast.trace and other is not forecast]
    return GpuMemory(
        rank=forecast.trace.rank,
        device=forecast.gpu,
        allocated=forecast.allocated,
        reserved=forecast.reserved,
        overhead=forecast.overhead,
        needed=forecast.needed,
        capacity=capacity,
        least=forecast.least,
        most=forecast.most,
        verdict=verdict if is_complete or verdict in ("", "does not fit") else "unknown",
        phase=breakdown.moment.phase,
        location=breakdown.location,
        parts=breakdown.parts(),
        tensors=breakdown.tensors(),
        savings=breakdown.savings(neighbours),
        timeline=breakdown.timeline(),
    )


def _for_all_ranks(
    measured: list[tuple[GpuMemory, Forecast]], running: tuple[int, ...], request: Request
) -> list[tuple[GpuMemory, Forecast]]:
    """Return the entries with one more for each GPU of a rank that did not run, copied from a rank that did."""
    if not (request.ranks and measured):
        return measured
    needed = {gpu.rank: max(other.needed for other, _ in measured if other.rank == gpu.rank) for gpu, _ in measured}
    entries = []
    for rank in range(request.ranks):
        source = rank if rank in running else ranks.stand_in(rank, needed)
        originals = [entry for entry in measured if entry[0].rank == source]
        for gpu, forecast in originals:
            # A GPU that several of the running ranks use is not the rank's own, and so is the same for all.
            is_common = len(users := {other.rank for other, _ in measured if other.device == gpu.device}) > 1
            is_common = is_common and len({user % request.gpus_per_node for user in users}) > 1
            own_gpus = max(request.gpus_per_node // request.ranks, 1)
            device = gpu.device if is_common else (gpu.device + (rank - source) * own_gpus) % request.gpus_per_node
            entries.append((gpu if rank == source else replace(gpu, rank=rank, device=device, timeline=()), forecast))
    return entries


def _shared_gpus(entries: list[tuple[GpuMemory, Forecast]], request: Request) -> list[list[GpuMemory]]:
    """Return, for each GPU that several processes use, the entries of those processes."""
    by_gpu = defaultdict(list)
    for gpu, forecast in entries:
        node = gpu.rank // request.gpus_per_node if request.ranks else 0
        by_gpu[node, gpu.rank if forecast.trace.visible_devices else None, gpu.device].append(gpu)
    return [users for users in by_gpu.values() if len(users) > 1]


def _judge(session: Session, entries: list[tuple[GpuMemory, Forecast]]) -> None:
    """Record the findings. What several GPUs have in common is worded for the one that needs the most."""
    gpus = [gpu for gpu, _ in entries]
    has_ranks = len({gpu.rank for gpu in gpus}) > 1
    fullest: dict[str, tuple[str, GpuMemory, Forecast]] = {}  # by verdict
    for gpu, forecast in sorted(entries, key=lambda entry: -entry[0].needed):
        label, rank = memory.name([gpu], gpus), (gpu.rank,) if has_ranks else ()
        fullest.setdefault(gpu.verdict, (label, gpu, forecast))
        session.record(
            filter(None, (rules.memory_growth(label, gpu, forecast, growth, rank) for growth in forecast.growths))
        )
    for verdict, (label, gpu, forecast) in fullest.items():
        if verdict == "does not fit":
            failing = tuple(sorted({other.rank for other in gpus if other.verdict == verdict})) if has_ranks else ()
            session.record(filter(None, [rules.out_of_memory(label, gpu, forecast, failing)]))
        elif gpu.capacity is not None:
            session.note(*rules.doubts(label, gpu, forecast, gpu.capacity))
