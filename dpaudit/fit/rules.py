"""Words what a forecast found. Does not import torch."""

import math
from collections.abc import Iterator, Sequence

from dpaudit.fit import cards
from dpaudit.fit.breakdown import Moment
from dpaudit.fit.evidence import Mark, Trace
from dpaudit.fit.forecast import Forecast
from dpaudit.fit.growth import Growth
from dpaudit.report import memory, wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, GpuMemory, Location, NotChecked, Shape
from dpaudit.report.wording import size

_MOST_PARTS, _MOST_SAVINGS = 4, 3


def out_of_memory(label: str, gpu: GpuMemory, forecast: Forecast, ranks: tuple[int, ...]) -> Finding | None:
    """Return the finding for a GPU on which the job does not fit, at the request that would raise."""
    if gpu.capacity is None or (shortage := forecast.shortage(gpu.capacity)) is None:
        return None
    block, moment = shortage.block, Moment.at(forecast.events, shortage.position - 1)
    tensor = f" for a {block.dtype} tensor of shape {wording.shape(block.shape)}" if block.shape else ""
    held = [f"{size(held)} of {role.value}" for role, held in moment.sizes.most_common(_MOST_PARTS)]
    return finding(
        "out-of-memory",
        f"{label} would run out of memory in {moment.phase}: the job needs {size(gpu.needed)}, and has "
        f"{size(forecast.usable(gpu.capacity))}",
        location=block.location,
        module=block.module or None,
        notes=[f"it asks for {size(block.size)}{tensor}" + (f", and holds {wording.listing(held)}" if held else "")],
        help="; ".join(memory.savings(gpu)[:_MOST_SAVINGS]),
        ranks=ranks,
    )


def memory_growth(
    label: str, gpu: GpuMemory, forecast: Forecast, growth: Growth, ranks: tuple[int, ...]
) -> Finding | None:
    """Return the finding for a leak, or for a pile that fills the card before its loop ends."""
    room = None if gpu.capacity is None else forecast.usable(gpu.capacity) - forecast.overhead
    if growth.is_leak:
        message = f"the memory held on {label} grows by {size(growth.size)} with every optimizer step"
        steps = 0 if room is None else (room - forecast.measured_limit) // growth.size
        note = f"at that rate it is full after about {steps:,} more steps" if steps > 0 else ""
    elif room is not None and growth.final_peak > room > forecast.measured_limit:
        unit = "batch" if growth.loop else "optimizer step"
        message = f"the memory held on {label} grows by {size(growth.size)} with every {unit}, until it runs out"
        when = "before the oldest are freed"
        if growth.loop:
            where = f" at {growth.loop.location}" if growth.loop.location else ""
            when = f"within the {growth.loop.length:,} batches of the loop{where}"
        note = f"{when} it would need {size(gpu.needed)}"
    else:
        return None
    return finding(
        "memory-growth",
        message,
        location=growth.location,
        notes=["tensors from this line stay alive", note],
        help="keep `.item()` or `.detach().cpu()` of a result, and not the tensor itself or its graph",
        ranks=ranks,
    )


def doubts(label: str, gpu: GpuMemory, forecast: Forecast, capacity: int) -> Iterator[NotChecked]:
    """Yield an entry if the GPU's capacity is inside the band, or is enough only until tensors have piled up."""
    what, has = f"whether the job fits on {label}", forecast.usable(capacity)
    if gpu.verdict == "too close to call":
        needs = f"the job needs {size(gpu.needed)} ({size(gpu.least)} to {size(gpu.most)}), and has {size(has)}"
        yield NotChecked(what, f"too close to call: {needs}; make it smaller, or try it on the card", "inconclusive")
    elif gpu.needed > has >= forecast.overhead + forecast.measured_limit:
        reason = (
            "it runs out of memory, unless the script frees the tensors that pile up in the steps that were skipped"
        )
        yield NotChecked(what, reason, "inconclusive")


def unreached(traces: Sequence[Trace]) -> Iterator[NotChecked]:
    """Yield an entry if a script that trains did not come as far as the usual peak."""
    for trace in traces:
        phases = {event.phase for events in trace.events.values() for event in events if isinstance(event, Mark)}
        only_evaluates = "evaluation" in phases and "forward" not in phases and not trace.has_run_backward
        if not trace.has_optimizer or only_evaluates:
            continue
        is_cut = any(loop.length is None or count < loop.length for loop, count in trace.batches.items())
        if trace.has_run_backward and (is_cut or trace.is_shortened) and trace.steps < 2:
            reason = "the shortened run did not reach it; accumulate over fewer batches, which takes the same memory"
            yield NotChecked("the second optimizer step, where the peak usually is", reason, "inconclusive")
        elif not trace.steps:
            reason = (
                "the script made an optimizer but took no step; check that it has batches left to train on, and that "
                "it waits neither for many batches nor for a loss, whose value is made up here"
            )
            yield NotChecked("the optimizer's steps, where the peak usually is", reason, "inconclusive")


def unmeasured_piles(forecasts: Sequence[Forecast]) -> Iterator[NotChecked]:
    """Yield an entry for tensors that pile up over steps, batches or epochs of which an unknown number were skipped."""
    for growth in (growth for forecast in forecasts for growth in forecast.growths if growth.unmeasured_unit):
        reason = (
            f"they grow by {size(growth.size)} with every {growth.unmeasured_unit}, and the shortened run cannot tell "
            "how far; keep them on the host"
        )
        yield NotChecked(f"the tensors that are kept from {growth.location}", reason, "inconclusive")


def shared_gpu(users: Sequence[GpuMemory], capacity: int | None) -> NotChecked:
    """Return the entry for a GPU that several processes use. It decides the verdict if they may exceed ``capacity``."""
    together = size(sum(gpu.most for gpu in users))
    reason = f"{len(users)} processes use it, and together they need up to {together}; give each rank its own"
    return NotChecked(f"whether the job fits on GPU {users[0].device}", reason, "inconclusive" if capacity else "limit")


def varying_lengths(traces: Sequence[Trace], longest: bool) -> Iterator[NotChecked]:
    """Yield an entry for each loop whose batches differ in more than their number of samples."""
    passes_by_line: dict[Location | None, list[list[Shape]]] = {}
    for trace in traces:
        for location, by_step in trace.step_shapes.items() if trace.is_shortened else ():
            if _vary(shapes := list(by_step.values())):
                yield _unmeasured_shapes(f"other inputs of the model at {location}", shapes, "pad them to the longest")
        for loop, shapes in trace.input_shapes.items():
            is_cut = loop.length is None or trace.batches[loop] < loop.length
            if is_cut and _vary(shapes):
                passes_by_line.setdefault(loop.location, []).append(shapes)
    streams = {loop.location for trace in traces for loop in trace.input_shapes if loop.length is None}
    for location, passes in passes_by_line.items():
        shapes = [shape for shapes in passes for shape in shapes]
        what = f"other batches of the loop at {location}" if location else "other batches"
        if location in streams:
            yield _unmeasured_shapes(what, shapes, "pad them to the longest")
        elif not longest:
            yield _unmeasured_shapes(what, shapes, "--longest finds the longest")
        elif any(max(map(math.prod, batches)) > math.prod(batches[0]) for batches in passes):
            yield _unmeasured_shapes(what, shapes, "the largest samples made a smaller batch, so pad to the longest")
        else:
            largest = wording.shape(max(shapes, key=math.prod))
            yield NotChecked(what, f"--longest measured a batch of the largest samples, with shape {largest}")


def _unmeasured_shapes(what: str, shapes: Sequence[Shape], advice: str) -> NotChecked:
    largest = wording.shape(max(shapes, key=math.prod))
    return NotChecked(
        what, f"their shapes vary, and the largest that was measured is {largest}; {advice}", "inconclusive"
    )


def _vary(shapes: Sequence[Shape]) -> bool:
    """Return whether batches differ in more than a last one that is shorter on one axis."""
    changed = [(usual, length) for usual, length in zip(shapes[0], shapes[-1], strict=False) if usual != length]
    return len(set(shapes[:-1])) > 1 or len(changed) > 1 or any(length > usual for usual, length in changed)


def conclusion(
    gpus: Sequence[GpuMemory],
    forecasts: Sequence[Forecast],
    shared: Sequence[Sequence[GpuMemory]],
    card_name: str,
    is_complete: bool,
) -> str:
    """Return the line under the verdict. ``shared`` has the entries of each GPU that several processes use."""
    label, gpu = memory.fullest(gpus)
    on = "" if len(gpus) == 1 else " on each GPU" if len(memory.alike(gpus)) == 1 else f" on {label}"
    needs = f"the job needs {'' if is_complete else 'at least '}{size(gpu.needed)}{on}"
    if any(growth.is_leak for forecast in forecasts for growth in forecast.growths):
        needs, is_complete = f"{needs} at first", False
    if gpu.capacity is None:
        return f"{needs}; {_suitable_cards(forecasts, shared)}" if is_complete else needs
    verdicts = {gpu.verdict for gpu in gpus}
    verdict = next(word for word in ("does not fit", "unknown", "too close to call", "fits") if word in verdicts)
    has = f"{card_name or 'each GPU'} has {size(gpu.capacity)}"
    return f"{needs}, and {has}" if verdict == "unknown" else f"{verdict}: {needs}, and {has}"


def _suitable_cards(forecasts: Sequence[Forecast], shared: Sequence[Sequence[GpuMemory]]) -> str:
    most = max(*(forecast.most for forecast in forecasts), *(sum(gpu.most for gpu in users) for users in shared), 0)
    oldest = max(forecast.trace.least_capability for forecast in forecasts)
    names = [
        card.name
        for card in cards.CARDS.values()
        if card.memory >= most
        and card.capability >= oldest
        and all(forecast.verdict(card.memory) == "fits" for forecast in forecasts)
    ]
    return f"it fits on {wording.listing(names, len(names))}" if names else "no card that dpaudit knows has room for it"
