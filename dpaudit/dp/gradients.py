"""Sends the same gradient back through the whole batch and through the replicas, and compares what arrives."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from dpaudit.core import tolerances
from dpaudit.core.numerics import dense, norm
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.emulator.runs import Forward, Run
from dpaudit.dp.evidence import GradientGap, Output, ParametersRead, Spot
from dpaudit.dp.grad_outputs import GradOutputs
from dpaudit.dp.relations import joining_axis
from dpaudit.report import wording


def compare(audit: AuditState) -> None:
    """Add the gradients that differ from one device's to the audit's causes.

    The backward passes of the first runs are reused if each replica was given the right share of the output gradients.
    """
    if audit.backward_runs is None:
        return
    experiment, split, (first, reference, guessed) = audit.experiment, audit.split, audit.backward_runs
    if not first.whole or audit.unrepeatable:
        return
    if experiment.emulator.replicas_wait and experiment.setup.norm_statistics is not None:
        audit.skip("gradients", "the statistics that replicas share cannot be held fixed, as the model's own are")
        return
    counts, outputs = [len(rows) for rows in split.rows], {output.path: output for output in split.outputs}
    summed = {path for path, output in outputs.items() if output.relation == "sum"}
    skipped = {path for path in first.whole if path not in outputs or not _has_shares(outputs[path], counts)}
    if len(skipped) == len(first.whole):
        audit.skip("gradients", "they can be compared only through outputs that match")
        return
    if skipped:
        audit.skip(f"gradients through {wording.listing(sorted(map(str, skipped)), 3)}", "the values do not match")
    replicas, grad_outputs = split.run, first

    def share_of(forward: Forward) -> float:
        return counts[forward.number] / max(sum(counts), 1)

    was_sent = replicas is guessed and not first.deferred
    shares_were_right = not (skipped or summed) and experiment.size == split.size
    if not (was_sent and shares_were_right):
        grad_outputs = GradOutputs(skipped, summed)
        reference = experiment.emulator.whole(
            experiment.reference_inputs, replace(experiment.setup, grad_output_for=grad_outputs.for_whole)
        )
        replicas = experiment.again(split, grad_output_for=grad_outputs.for_replicas(share_of)).run
    if error := reference.forwards[0].backward_error:
        audit.skip("gradients", f"backward fails on one device too ({error})")
        return
    tolerance = experiment.native_precision.gradient_tolerance
    suspects = (spot for forward in (*replicas.forwards, *reference.forwards) for spot in forward.backward_suspects)
    spot = next((spot for spot in suspects if spot.location), Spot())
    if error := next((forward.backward_error for forward in replicas.forwards if forward.backward_error), None):
        audit.causes.append(GradientGap((), torch.inf, tolerance, spot, error))
        return
    gaps, zeros = _gaps(reference, replicas, tolerance)
    if gaps:
        # In an ill-conditioned model, rounding alone moves the gradients.
        jittered = replace(experiment.setup, jitter=experiment.jitter, grad_output_for=GradOutputs(skipped).for_whole)
        noise, _ = _gaps(
            reference,
            experiment.emulator.whole(experiment.reference_inputs, jittered),
            tolerance / tolerances.DP_GRADIENT_NOISE_FACTOR,
        )
        gaps = {
            name: gap
            for name, gap in gaps.items()
            if not gap <= tolerances.DP_GRADIENT_NOISE_FACTOR * noise.get(name, 0.0)
        }
        if gaps:
            audit.causes.append(GradientGap(tuple(gaps), max(gaps.values()), tolerance, spot))
        else:
            audit.skip("gradients", "rounding or chance alone changes them as much")
    elif audit.parameter_read and not audit.has(ParametersRead):
        without = experiment.again(
            split, restore_parameters=False, grad_output_for=grad_outputs.for_replicas(share_of)
        ).run
        if names := tuple(_gaps(replicas, without, tolerance)[0]):
            audit.causes.append(ParametersRead(audit.parameter_read, None, names))
    if zeros and not skipped:  # otherwise the outputs that were left out may use them
        audit.causes.append(GradientGap(tuple(zeros), None))


def _has_shares(output: Output, rows: Sequence[int]) -> bool:
    """Return whether each replica can be given its part of this output's gradient."""
    if output.relation in ("equal", "joined"):
        shapes = [part.shape for part in output.parts if part and part.shape is not None]
        whole = output.whole.shape if output.whole else None
        if whole in shapes:  # with data-dependent sizes one replica may have all the rows, and be taken for a reduction
            return len(rows) == 1
        return whole is not None and joining_axis(shapes, whole) is not None
    return output.relation in ("same", "sum", "weighted") or (output.relation == "mean" and len(set(rows)) == 1)


def _gaps(single: Run, replicas: Run, tolerance: float) -> tuple[dict[str, float], list[str]]:
    """Return the relative differences beyond the tolerance, and the parameters that got zeros for no gradient."""
    expected = {name: dense(grad) for name, grad in single.gradients.items() if grad is not None and grad.numel()}
    norms = {name: norm([grad]) for name, grad in expected.items()}
    typical = {name: size / expected[name].numel() ** 0.5 for name, size in norms.items() if size < torch.inf}
    floor = tolerances.DP_NEGLIGIBLE_GRADIENT * max(typical.values(), default=0.0)
    relative, zeros = {}, []
    for name, grad in replicas.gradients.items():
        if name in typical:
            difference = norms[name] if grad is None else norm([dense(grad) - expected[name]])
            size = norms[name] + floor * expected[name].numel() ** 0.5 * min(
                tolerance * tolerances.DP_GRADIENT_FLOOR_FACTOR, 1
            )
            if not difference <= tolerance * size:
                relative[name] = difference / norms[name] if norms[name] else torch.inf
        elif name not in expected and grad is not None and grad.numel():
            if dense(grad).any():
                relative[name] = torch.inf
            else:
                zeros.append(name)
    return relative, zeros
