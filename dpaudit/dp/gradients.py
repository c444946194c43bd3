"""Sends the same gradient back through the whole batch and through the replicas, and compares what arrives."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from dpaudit.core import tolerances
from dpaudit.core.batch import Batch
from dpaudit.core.numerics import dense, norm
from dpaudit.core.paths import KeyPath
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.emulator.runs import Run, Setup
from dpaudit.dp.evidence import GradientGap, Output, ParametersRead, Spot
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.grad_outputs import BackwardRuns, GradOutputs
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
    was_sent = replicas is guessed and not first.deferred
    shares = ((experiment.share_of(forward), split.share_of(forward)) for forward in guessed.forwards)
    shares_were_right = was_sent and not (skipped or summed) and all(given == due for given, due in shares)
    if not shares_were_right:
        grad_outputs, reference, replicas = _send_back(audit, skipped, summed)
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
        gaps = beyond_rounding(experiment, experiment.reference_inputs, experiment.setup, skipped, reference, replicas)
        if not gaps or not experiment.draws_match(replicas):
            audit.skip("gradients", "rounding or chance alone changes them as much")
        elif spot.location or not _blame_biased_means(audit, set(first.whole), skipped, summed):
            audit.causes.append(GradientGap(tuple(gaps), max(gaps.values()), tolerance, spot))
    elif audit.parameter_read and not audit.has(ParametersRead):
        without = experiment.again(
            split, restore_parameters=False, grad_output_for=grad_outputs.for_replicas(split.share_of)
        ).run
        if names := tuple(_gaps(replicas, without, tolerance)[0]):
            audit.causes.append(ParametersRead(audit.parameter_read, None, names))
    if zeros and not skipped and experiment.draws_match(replicas):  # or other outputs or draws may use them
        audit.causes.append(GradientGap(tuple(zeros), None))


def _send_back(audit: AuditState, skipped: set[KeyPath], summed: set[KeyPath]) -> BackwardRuns:
    """Run both sides again, with the same gradients sent back through all outputs but the ``skipped`` ones."""
    experiment, split, grad_outputs = audit.experiment, audit.split, GradOutputs(skipped, summed)
    reference = experiment.emulator.whole(
        experiment.reference_inputs, replace(experiment.setup, grad_output_for=grad_outputs.for_whole)
    )
    replicas = experiment.again(split, grad_output_for=grad_outputs.for_replicas(split.share_of)).run
    return BackwardRuns(grad_outputs, reference, replicas)


def _blame_biased_means(audit: AuditState, paths: set[KeyPath], skipped: set[KeyPath], summed: set[KeyPath]) -> bool:
    """Mark as biased the losses that alone make the gradients differ. Returns whether there are such.

    Chunks may count unequally and still have the right mean, because a fresh model has nearly the same loss on each.
    """
    experiment, outputs = audit.experiment, audit.split.outputs

    def differ_through(sent: set[KeyPath]) -> bool:
        _, *runs = _send_back(audit, paths - sent, summed)
        return bool(beyond_rounding(experiment, experiment.reference_inputs, experiment.setup, paths - sent, *runs))

    means = {output.path for output in outputs if output.is_scalar and output.relation in ("mean", "weighted")}
    means &= paths - skipped
    if not means or ((others := paths - skipped - means) and differ_through(others)):
        return False
    biased = {path for path in means if differ_through({path})}
    outputs[:] = [
        replace(output, relation="reduced", bracketed=True, gap=None) if output.path in biased else output
        for output in outputs
    ]
    return bool(biased)


def beyond_rounding(
    experiment: Experiment, inputs: Batch, setup: Setup, skipped: Collection[KeyPath], reference: Run, replicas: Run
) -> dict[str, float]:
    """Return the relative differences in gradients that rounding cannot explain, as it can in an ill-conditioned model.

    ``reference`` is the run of ``inputs`` under ``setup``, with no gradient sent through the ``skipped`` outputs.
    """
    tolerance, factor = experiment.native_precision.gradient_tolerance, tolerances.DP_GRADIENT_NOISE_FACTOR
    if not (gaps := _gaps(reference, replicas, tolerance)[0]):
        return {}
    jittered = replace(setup, jitter=experiment.jitter, grad_output_for=GradOutputs(skipped).for_whole)
    noise, _ = _gaps(reference, experiment.emulator.whole(inputs, jittered), tolerance / factor)
    return {name: gap for name, gap in gaps.items() if not gap <= factor * noise.get(name, 0.0)}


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
        if name in typical and (grad is None or grad.shape == expected[name].shape):  # not a repeated input's
            # Scatter sends an input's gradient back to where the input was, which may be the host.
            difference = norms[name] if grad is None else norm([dense(grad).to(expected[name].device) - expected[name]])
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
