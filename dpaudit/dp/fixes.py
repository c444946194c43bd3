"""Writes a DataParallel call for the axes that were found, and keeps it only if it works.

The call is run as it would run on GPUs, with none of the effects of replication undone: on the example, and on other
samples in uneven chunks. Each time its gathered outputs and its gradients must equal one device's. Only what another
finding is about is left out: the statistics of batch norm, and a loss that comes back once per replica.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from dpaudit.core import axis_spec, trees
from dpaudit.core.batch import ITEMS, Axes, Axis, Batch, is_array
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.dp import examples, gradients, wrappers
from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.data_parallel import DataParallel
from dpaudit.dp.emulator.execution import OUT_OF_MEMORY
from dpaudit.dp.emulator.runs import Forward, Setup
from dpaudit.dp.evidence import AutocastChange, Departure, DroppedOutput, Fix
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.grad_outputs import GradOutputFunction, GradOutputs
from dpaudit.dp.relations import same_output
from dpaudit.dp.splits import Split

_MENDED_BY_AXES = ("equal", "joined", "items", "same")


@dataclass(frozen=True)
class _Candidate:
    """A call that may be offered, and the wrapper that it makes."""

    call: str
    wrapper: nn.DataParallel[Any]
    dim: int


def verified_fix(audit: AuditState) -> Fix | None:
    """Return a DataParallel call that was run and matched one device, or None if axes cannot help."""
    experiment, split = audit.experiment, audit.workaround or audit.split
    outputs = [output for output in split.measured if output.whole and output.whole.kind in ("tensor", "sequence")]
    misjoined = any(output.is_garbled for output in split.outputs) or any(
        output.relation in _MENDED_BY_AXES[1:] and not (output.is_right or output.joins_along(experiment.dim))
        for output in outputs
    )
    if not (audit.cuts or audit.workaround or audit.base.miscounted or misjoined or audit.has(AutocastChange)):
        return None
    # A loss comes back as a vector, as it does from nn.DataParallel; that stays a finding of its own.
    losses = {output.path for output in outputs if output.relation not in _MENDED_BY_AXES}
    if (
        not outputs
        or split.is_wrong
        or any(output.path in losses and output.whole and output.whole.shape != () for output in outputs)
    ):
        return None
    out_axes: dict[KeyPath, Axis] = {
        output.path: ITEMS if output.relation == "items" else output.axis for output in outputs
    }
    out_axes |= dict.fromkeys(losses, 0)
    for candidate in _candidates(experiment, split.axes, out_axes):
        if _works(experiment, split, candidate, out_axes, losses):
            mended = (AutocastChange, DroppedOutput, *([Departure] if audit.workaround else []))
            return Fix(candidate.call, exact=not losses and all(isinstance(cause, mended) for cause in audit.causes))
    return None


def _candidates(experiment: Experiment, in_axes: Axes, out_axes: Axes) -> Iterator[_Candidate]:
    """Yield torch's own DataParallel if one ``dim`` describes all inputs and outputs, and then dpaudit's."""
    in_axes = {path: None for path, node in experiment.inputs.nodes() if is_array(node)} | dict(in_axes)
    dim, *others = {*in_axes.values(), *out_axes.values()}
    if isinstance(dim, int) and not others and dim != experiment.dim:
        yield _Candidate(f"nn.DataParallel(model, dim={dim})", wrappers.without_init(nn.DataParallel), dim)
    specs: dict[str, Any] = {
        "in_dims": axis_spec.in_dims_for(experiment.inputs, in_axes),
        "out_dims": axis_spec.spec_for(experiment.whole.output, OUTPUT, out_axes),
    }
    arguments = ", ".join(f"{name}={spec!r}" for name, spec in specs.items())
    yield _Candidate(f"dpaudit.DataParallel(model, {arguments})", wrappers.without_init(DataParallel, **specs), 0)


def _works(experiment: Experiment, split: Split, candidate: _Candidate, out_axes: Axes, losses: set[KeyPath]) -> bool:
    """Return whether a candidate matches one device on the example, and on a second input."""

    def matches(inputs: Batch) -> bool | None:
        return _matches(experiment, candidate, inputs, out_axes, losses)

    if not split.size or not matches(experiment.inputs):  # an empty batch shows nothing
        return False
    # The last chunk is one sample short. A model that takes only one batch size gets other samples in that size.
    for size in (3 * experiment.replicas - 1, split.size):
        try:
            result = matches(examples.second_input(experiment.inputs, split.axes, split.size, size))
        except OUT_OF_MEMORY:
            continue
        if result is not None:
            return result
    return False


def _matches(
    experiment: Experiment, candidate: _Candidate, inputs: Batch, out_axes: Axes, losses: Collection[KeyPath]
) -> bool | None:
    """Return whether a candidate gives one device's outputs and gradients. None if one device fails on the inputs."""
    emulator, reference_inputs = experiment.emulator, experiment.for_one_device(inputs)
    setup = _as_on_gpus(experiment.setup)
    grad_outputs = GradOutputs(skipped=losses)
    reference = emulator.whole(reference_inputs, replace(setup, grad_output_for=grad_outputs.for_whole))
    if reference.failure:
        return None
    shares = _gathered_shares(grad_outputs, out_axes)
    run = emulator.split(inputs, replace(setup, grad_output_for=shares), candidate.wrapper, candidate.dim)
    if not run.gathered or any(forward.misplaced for forward in run.forwards):
        return False
    if not same_output(run.output, reference.output, OUTPUT, experiment.tolerance, experiment.noise, losses):
        return False
    if reference.forwards[0].backward_error:
        return True
    return not any(forward.backward_error for forward in run.forwards) and not gradients.beyond_rounding(
        experiment, reference_inputs, setup, losses, reference, run
    )


def _as_on_gpus(setup: Setup) -> Setup:
    """Return a setup that measures as this one does, but undoes no effect of replication other than batch norm's."""
    return Setup(
        norm_statistics=setup.norm_statistics and dict.fromkeys(setup.norm_statistics),
        widened=setup.widened,
        devices=setup.devices,
        fixed_draws=setup.fixed_draws,
        draw=setup.draw,
    )


def _gathered_shares(grad_outputs: GradOutputs, out_axes: Axes) -> GradOutputFunction:
    """Return a function that gives each replica what backward would send it through a gather along ``out_axes``."""
    share = grad_outputs.for_replicas(lambda forward: 1.0)
    lists = [path for path, axis in out_axes.items() if axis == ITEMS]
    lengths: dict[KeyPath, dict[int, int]] = {path: {} for path in lists}  # by replica

    def gathered_share(path: KeyPath, output: Tensor, forward: Forward) -> Tensor | None:
        if parent := next(filter(path.is_within, lists), None):
            if forward.number not in lengths[parent]:
                lengths[parent][forward.number] = len(dict(trees.walk(forward.output, OUTPUT))[parent])
            start = sum(length for number, length in lengths[parent].items() if number < forward.number)
            path = KeyPath((*parent, start + path[len(parent)], *path[len(parent) + 1 :]))
        elif out_axes.get(path, 0) is None and forward.number:  # only replica 0's copy is kept
            return None
        return share(path, output, forward)

    return gathered_share
