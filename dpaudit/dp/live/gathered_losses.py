"""Follows a model's gathered losses into the script's backward pass, which shows how the script reduces them."""

import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import isclose, isfinite
from typing import Any

import torch
from torch import Tensor

from dpaudit.core import frames, tolerances, trees
from dpaudit.core.batch import Batch, chunk_rows
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.core.session import Session
from dpaudit.dp.evidence import Evidence, Output, Relation
from dpaudit.dp.live import gradient_probe
from dpaudit.dp.rules import gather, loss_use
from dpaudit.dp.rules.loss_use import LossUse, Reduction
from dpaudit.report.records import Finding, Location, NotChecked

__tracebackhide__ = True

_TRIES = 32  # calls that are followed after a comparison: the first may overflow, or give the loss no weight
_CALLERS, _LINES = 4, 200  # where the reducing line is looked for
_REDUCTIONS: dict[str, Reduction] = {"MeanBackward": "mean", "SumBackward": "sum"}


@dataclass
class PendingLosses:
    """The outputs of one kind of call that are judged by their use in backward.

    Each line that calls the model may reduce them in its own way.
    """

    evidence: Evidence
    outputs: dict[KeyPath, Output]
    tries: Counter[tuple[frames.Site, KeyPath]] = field(default_factory=Counter)
    zero_checks_left: int = _TRIES

    def has_left_zero(self, result: Any) -> bool:
        """Return whether an output that was zero when compared, and so could be a sum or a mean, is no longer zero."""
        zeros = {path for path, output in self.outputs.items() if output.is_zero}
        if not (zeros and self.zero_checks_left):
            return False
        self.zero_checks_left -= 1
        return any(tensor.any() for path, tensor in trees.tensors(result, OUTPUT).items() if path in zeros)


@dataclass(frozen=True)
class _GatheredCall:
    """One call whose losses wait for their gradients."""

    pending_losses: PendingLosses
    site: frames.Site
    rows: tuple[int, ...]
    values: dict[KeyPath, Tensor]  # detached
    callers: Sequence[frames.Site]


class GatheredLosses:
    """Judges how a script reduces the per-replica losses of one model."""

    def __init__(self, session: Session, lifetime: ExitStack) -> None:
        self._session, self._lifetime = session, lifetime
        self._latest: PendingLosses | None = None
        self._unjudged: dict[KeyPath, set[Finding]] = {}
        self._unseen: dict[KeyPath, NotChecked] = {}  # on one device, until a backward pass reaches them
        self._faulty: set[KeyPath] = set()
        self._usual: dict[KeyPath, tuple[Relation, Reduction]] = {}  # as last seen with several replicas

    def take_over(self, evidence: Evidence) -> tuple[Evidence, PendingLosses]:
        """Return the evidence without the outputs that are judged here, and those outputs, to pass to ``follow``."""
        # A random mask may have let nothing through under the usual draw.
        drawn = {
            output.path: output
            for _, other in evidence.alternatives
            for output in loss_use.judged_by_use(other)
            if not output.is_zero
        }
        evidence = replace(
            evidence,
            outputs=tuple(drawn.get(output.path, output) if output.is_zero else output for output in evidence.outputs),
        )
        outputs = {output.path: output for output in loss_use.judged_by_use(evidence)}
        for path, output in outputs.items():
            # A loop that reduces rightly in training is trusted to do so in evaluation.
            if path not in self._faulty and (path not in self._usual or gather.is_biased(output)):
                self._suppose(path, info := loss_use.unjudged(output, evidence))
                if self._is_undecided(info, evidence) and path not in self._usual and path not in self._unseen:
                    self._unseen[path] = loss_use.reduction_unseen(output, evidence, has_gradient=False)
                    self._session.skip_for_now(self._unseen[path])
        pending_losses = PendingLosses(evidence, outputs)
        if outputs and evidence.call.runner != "emulated":
            if self._latest is None:
                self._lifetime.push(self._explain_final_error)
            self._latest = pending_losses
        return loss_use.without_stacked(evidence), pending_losses

    def _is_undecided(self, info: Finding | None, evidence: Evidence) -> bool:
        """Return whether an unjudged loss may hide an error: on one device, nothing raises if it is never reduced."""
        return evidence.call.runner == "emulated" and info is not None and info not in self._session.ignored

    def _explain_final_error(self, error_type: object, error: BaseException | None, trace: object) -> None:
        """Record a finding if the script died of the error that ``item`` raises for one number per replica."""
        if isinstance(error, Exception) and self._latest and self._latest.outputs:
            evidence, output = self._latest.evidence, next(iter(self._latest.outputs.values()))
            try:
                torch.zeros(len(evidence.rows), device="cpu").item()
            except Exception as refusal:
                if repr(refusal) == repr(error):
                    self._refuse(evidence, output, "item", frames.location(frames.error_site(error)))

    def _suppose(self, path: KeyPath, info: Finding | None) -> None:
        """Add a provisional finding for an output, once per rule. It is withdrawn when backward shows the use."""
        known = self._unjudged.setdefault(path, set())
        if info and all(other.rule != info.rule for other in known):
            known.add(info)
            self._session.suppose(info)

    def follow(
        self, pending_losses: PendingLosses, batch: Batch, result: Any, callers: Sequence[frames.Site] = ()
    ) -> None:
        """Mark a call's gathered losses, so that they are judged when a backward pass reaches them.

        The reducing line is looked for from ``callers`` onwards, by default from the lines that made this call.
        """
        evidence, site = pending_losses.evidence, frames.current_site()
        known = (path for path, output in pending_losses.outputs.items() if evidence.compared and not output.is_zero)
        paths = [path for path in known if pending_losses.tries[site, path] < _TRIES]
        if not paths:
            return
        pending_losses.tries.update((site, path) for path in paths)
        tensors = trees.tensors(result, OUTPUT)
        size = batch.size(evidence.call.dim)
        is_as_compared = size == sum(evidence.rows) or evidence.custom_scatter
        rows = evidence.rows if is_as_compared else tuple(map(len, chunk_rows(size, evidence.call.replicas)))
        stacked = [output.path for output in loss_use.judged_by_use(evidence) if output.path in tensors]
        stack = (frame for frame in frames.outwards() if frames.code_owner(frame.f_code.co_filename) < frames.TORCH)
        callers = callers or [(frame.f_code, frame.f_lineno) for frame in stack][:_CALLERS]
        call = _GatheredCall(
            pending_losses, site, rows, {path: tensors[path].detach().clone() for path in stacked}, callers
        )
        for path in tensors.keys() & paths:
            on_gradient = functools.partial(self._on_gradient, call, pending_losses.outputs[path])
            on_refusal = functools.partial(self._on_refusal, evidence, pending_losses.outputs[path])
            gradient_probe.mark(tensors[path], gradient_probe.Mark(on_gradient, on_refusal, tensors[path].numel()))

    def _on_refusal(self, evidence: Evidence, output: Output) -> None:
        """Record that backward was called on an unreduced loss. It is not announced, as torch's own error follows."""
        with self._session.guarded(f"the use of {output.path}"):
            if evidence.call.runner != "emulated":
                self._refuse(evidence, output, "backward", frames.here())

    def _refuse(self, evidence: Evidence, output: Output, method: str, location: Location | None) -> None:
        self._session.withdraw(*self._unjudged.pop(output.path, ()))
        self._session.record([loss_use.refused(output, evidence, method, location)])

    def _on_gradient(self, call: _GatheredCall, output: Output, flow: gradient_probe.GradientFlow) -> None:
        new: list[Finding] = []
        with self._session.guarded(f"the use of {output.path}"), torch.no_grad():
            if use := _measure(call, output, flow):
                call.pending_losses.tries[call.site, output.path] = _TRIES
                new = self._judge(output, call.pending_losses.evidence, use)
        self._session.announce(new)

    def _judge(self, output: Output, evidence: Evidence, use: LossUse) -> list[Finding]:
        """Judge one measured use of a loss, and return the findings that are new."""
        path = output.path
        if len(use.rows) > 1:
            self._usual[path] = output.relation, use.reduction
        elif path in self._usual:  # one value is its own mean and sum, so the earlier calls must say which is meant
            relation, reduction = self._usual[path]
            output, use = replace(output, relation=relation), replace(use, reduction=reduction)
        result = loss_use.judged(output, evidence, use)
        self._session.withdraw(*self._unjudged.pop(path, ()))
        if path in self._unseen:
            self._session.withdraw(self._unseen.pop(path))
        is_unjudged = result is not None and result.severity == "info" and not loss_use.shows_reduction(output, use)
        if is_unjudged and self._is_undecided(result, evidence):
            self._session.note(loss_use.reduction_unseen(output, evidence, has_gradient=True))
        if result and result.severity != "info":
            self._faulty.add(path)
            return self._session.record([result])
        self._suppose(path, result)
        return []


def _measure(call: _GatheredCall, output: Output, flow: gradient_probe.GradientFlow) -> LossUse | None:
    """Return how a backward pass reduced and scaled a loss.

    None if it shows nothing: it overflowed, or the loss or its weight is zero.
    """
    evidence, ran = call.pending_losses.evidence, len(call.rows)
    gradients = [*(stage.gradient for stage in flow.stages), flow.gradient]
    if any(gradient.is_complex() for gradient in gradients) or not call.values[output.path].any():
        return None
    totals = [gradient.double().sum().item() for gradient in gradients]
    if not all(total and isfinite(total) for total in totals):
        return None
    tolerance = max(
        tolerances.DP_LOSS_WEIGHT_TOLERANCE, *(2 * torch.finfo(gradient.dtype).eps for gradient in gradients)
    )
    gains = [after / before for before, after in pairwise(totals)]
    sizes = [gradient.numel() for gradient in gradients]
    weights: tuple[float, ...] = ()
    reduction: Reduction
    if evidence.call.runner == "emulated":
        operations = [stage.operation.rstrip("0123456789") for stage in flow.stages[1:]]
        reduction = next((_REDUCTIONS[name] for name in reversed(operations) if name in _REDUCTIONS), "other")
        factors = [gain for name, gain in zip(operations, gains, strict=False) if name not in _REDUCTIONS]
    elif flow.gradient.dim() and flow.gradient.size(evidence.call.dim) == ran:
        weights = tuple(flow.gradient.double().movedim(evidence.call.dim, 0).reshape(ran, -1).sum(1).tolist())
        # The root's own gradient is a step too, from the number 1.
        reduction, factors = _reduction([totals[0], *gains], [1, *sizes], ran, tolerance)
    else:
        return None
    summed = (other.path for other in evidence.outputs if other.relation == "sum" and other.path != output.path)
    counts = tuple(call.values[path].double().mean().item() for path in summed if path in call.values)
    lines = _lines_after(call.callers)
    return LossUse(call.rows, weights, reduction, tuple(factors), counts, flow.is_whole_loss, tolerance, lines)


def _reduction(gains: list[float], sizes: list[int], ran: int, tolerance: float) -> tuple[Reduction, list[float]]:
    """Return the reduction of the last step that spreads the gradient over the replicas, and the other steps' gains."""
    growths = [after / before for before, after in pairwise(sizes)]
    spreading = [index for index in range(len(gains)) if growths[index] > 1 and growths[index] % ran == 0]
    if not spreading or ran == 1:
        return "other", gains
    step = spreading[-1]
    others = gains[:step] + gains[step + 1 :]
    if isclose(gains[step], 1, rel_tol=tolerance):
        return "mean", others
    return "sum" if isclose(gains[step], growths[step], rel_tol=tolerance) else "other", others


def _lines_after(callers: Sequence[frames.Site]) -> tuple[Location, ...]:
    """Return the lines from each caller's line onwards, among which the reducing line is looked for."""
    sites = (
        (code, line)
        for code, start in callers
        for line in sorted({line for _, _, line in code.co_lines() if line and start <= line < start + _LINES})
    )
    return frames.locations(tuple(sites))
