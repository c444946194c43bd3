"""``audit_call``, which compares one call on emulated replicas with one device.

Where the model, the example or the device's memory does not allow the full audit, it retries with less.
"""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import nn

from dpaudit.core import frames, trees
from dpaudit.core.batch import Axes, Batch, shape_of
from dpaudit.core.guard import BadArgument
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.dp import examples, structure
from dpaudit.dp.chunk_shapes import scattered_shapes
from dpaudit.dp.emulator.emulator import Emulator
from dpaudit.dp.emulator.execution import OUT_OF_MEMORY
from dpaudit.dp.emulator.prepared import FirstCallFailed
from dpaudit.dp.emulator.runs import Setup
from dpaudit.dp.evidence import Evidence, Failure
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.grad_outputs import GradOutputs
from dpaudit.dp.other_draws import other_draws
from dpaudit.dp.steps import run_steps
from dpaudit.dp.wrappers import Target
from dpaudit.ops.checks.checker import OpChecks
from dpaudit.ops.evidence import Fault
from dpaudit.ops.rules import operations
from dpaudit.report import wording
from dpaudit.report.records import Call, NotChecked, Shape
from dpaudit.sandbox.collectives import CollectiveCalled
from dpaudit.sandbox.holders import IteratorNeeded

COMPARISON = "the comparison with one device"


class FailsOnOneDevice(ValueError):
    """The model raises on the whole batch too, so there is nothing to compare the replicas with."""


def blank_call(target: Target, name: str, batch: Batch) -> Call:
    """Return the report's record of a call, with its inputs' shapes and nothing measured yet."""
    inputs = structure.input_records(batch, (), {})
    return Call(
        name,
        inputs,
        training=getattr(target.module, "training", False),
        replicas=target.replicas,
        dim=target.dim,
        dim_assumed=target.dim_assumed,
    )


def time_major_layers(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the layers that have ``batch_first=False``."""
    return tuple(
        name or type(layer).__name__
        for name, layer in module.named_modules()
        if vars(layer).get("batch_first") is False
    )


def audit_call(target: Target, name: str, batch: Batch, declared: Axes) -> Evidence:
    """Return the evidence on one call.

    A batch that runs out of memory is halved until it fits. Raises ``FailsOnOneDevice`` if the model cannot run the
    batch at all.
    """
    for path, tensor in (
        *target.module.named_parameters(),
        *target.module.named_buffers(),
        *batch.tensors().items(),
    ):
        if tensor.is_meta:
            raise BadArgument(f"{path} is on the meta device, so it has no values to compare: give it real ones")
    call, example = blank_call(target, name, batch), batch
    while True:
        try:
            evidence = replace(
                _audit_example(target, call, example, declared),
                time_major_layers=time_major_layers(target.module),
                called_at=frames.here(),
            )
            return evidence if example is batch else _for_full_batch(evidence, target, batch, example)
        except CollectiveCalled:
            reason = (
                "forward calls a collective, so running it again would put the ranks out of step; "
                "audit the model before init_process_group, or audit the job with dpaudit run"
            )
            return Evidence(call, not_checked=(NotChecked(COMPARISON, reason, "inconclusive"),))
        except IteratorNeeded as needed:
            reason = (
                f"forward takes items from {needed}, which cannot be copied, so training would lose them; "
                "pass the item as an argument, or give dpaudit.audit a model that you then discard"
            )
            return Evidence(call, not_checked=(NotChecked(COMPARISON, reason, "inconclusive"),))
        except OUT_OF_MEMORY:
            pass  # leave the handler first, which lets go of the failed run's tensors
        size = example.size(target.dim)
        if size <= 2 or declared:
            reason = "the whole batch does not fit on one device; give a smaller example, or audit on the CPU"
            return Evidence(call, not_checked=(NotChecked(COMPARISON, reason, "inconclusive"),))
        example = example.head(target.dim, size // 2 // target.replicas * target.replicas or max(size // 2, 2))


def _for_full_batch(evidence: Evidence, target: Target, batch: Batch, example: Batch) -> Evidence:
    """Return the evidence on a shrunken example, with the shapes of the user's full batch added."""
    records = zip(example.tensors(), evidence.call.inputs, strict=True)
    axes = {path: (record.batch_dim, record.batch_dim_source) for path, record in records}
    chunks = [] if evidence.failure and evidence.failure.stage == "scatter" else scattered_shapes(target, batch)
    full_call = replace(evidence.call, inputs=structure.input_records(batch, chunks, axes), outputs=())
    reason = f"it does not fit on one device, so {example.size(target.dim)} samples were compared"
    return replace(
        evidence, full_call=full_call, not_checked=(NotChecked("the full batch", reason), *evidence.not_checked)
    )


def _audit_example(target: Target, call: Call, batch: Batch, declared: Axes) -> Evidence:
    """Audit with distinct samples and with zero weights randomized. If the model fails on that, use both as given."""

    def attempt(example: Batch, randomize_zero_weights: bool, setup: Setup) -> _Attempt:
        try:
            return Emulator(target, example, randomize_zero_weights).run(
                partial(_audit_in, call, example, declared, setup)
            )
        except FirstCallFailed as failure:
            is_explained = failure.faults and failure.faults[-1].fatal
            return _Attempt(_stopped_by(failure.faults, call) if is_explained else None, failure.error)

    example = examples.with_distinct_samples(batch, target.dim) or batch
    randomized = attempt(example, True, Setup())
    if randomized.evidence and not randomized.error:
        if (
            randomized.needs_original_weights
            and not _crashes_alike(target, example, randomized.crash)
            and (unchanged := attempt(example, False, Setup())).evidence
            and not unchanged.error
        ):
            later = ("once training has moved the weights that are now zero", randomized.evidence)
            return replace(unchanged.evidence, alternatives=(*unchanged.evidence.alternatives, later))
        return randomized.evidence
    # Each further try gives up something that the audit itself brings, in case that is what the model cannot take.
    as_given = attempt(batch, False, Setup())
    if as_given.evidence:
        return as_given.evidence
    assert as_given.error
    for setup in (Setup(devices=False), Setup(fixed_draws=False), Setup(devices=False, fixed_draws=False)):
        if evidence := attempt(batch, False, setup).evidence:
            if setup.devices:
                return evidence
            limit = NotChecked(
                "devices inside forward", f"it does not run on virtual GPUs ({wording.error(as_given.error)})"
            )
            return replace(evidence, not_checked=(*evidence.not_checked, limit))
    raise FailsOnOneDevice(
        f"the model fails on one device too, with {wording.error(as_given.error)}{_keyword_hint(target, batch)}"
    ) from as_given.error


def _keyword_hint(target: Target, batch: Batch) -> str:
    """Return a hint if the only argument is a dict with forward's parameters for keys, or else an empty string."""
    given = batch.args[0] if len(batch.args) == 1 and not batch.kwargs else None
    if isinstance(given, Mapping) and not given.keys().isdisjoint(inspect.signature(target.module.forward).parameters):
        return "; args[0] has the names of forward's parameters for keys: to call model(**batch), pass it as kwargs"
    return ""


class _Crash(NamedTuple):
    """A DataParallel call that raises before gather, and all that the report says of one device's run."""

    failure: Failure
    shapes: dict[KeyPath, Shape]
    nan_outputs: list[KeyPath]
    faults: set[Hashable]


def _crash_of(failure: Failure | None, experiment: Experiment, checks: OpChecks) -> _Crash | None:
    """Return the record of a crash, or None if every replica returned."""
    if failure is None or failure.stage == "gather":
        return None
    shapes = {path: shape_of(tensor) for path, tensor in trees.tensors(experiment.whole.output, OUTPUT).items()}
    return _Crash(failure, shapes, experiment.nan_outputs(), set(map(operations.cause, checks.faults)))


def _crashes_alike(target: Target, example: Batch, crash: _Crash | None) -> bool:
    """Return whether the weights as they are give the crash that the randomized ones gave.

    The verdict is then settled, and a second audit could differ only in what it finds behind that crash.
    """

    def crash_in(emulator: Emulator) -> _Crash | None:
        experiment, checks = Experiment(emulator, example, Setup()), OpChecks(emulator.module)
        experiment.establish_reference(checks=checks)
        return None if experiment.whole.failure else _crash_of(experiment.scatter().run.failure, experiment, checks)

    return crash is not None and Emulator(target, example, randomize_zero_weights=False).run(crash_in) == crash


class _Attempt(NamedTuple):
    """The outcome of one attempt to audit an example."""

    evidence: Evidence | None = None  # None: the whole batch fails, for no known reason
    error: Exception | None = None
    needs_original_weights: bool = False  # with those, the outputs may have other shapes or be numbers
    crash: _Crash | None = None


def _audit_in(call: Call, example: Batch, declared: Axes, setup: Setup, emulator: Emulator) -> _Attempt:
    """Run the audit's steps inside the sandbox, then again for other random draws that may matter."""
    checks = OpChecks(emulator.module)
    experiment, grad_outputs = _with_reference(emulator, example, setup, checks)
    whole = experiment.whole
    if whole.error is not None:
        is_explained = checks.faults and checks.faults[-1].fatal
        return _Attempt(_stopped_by(checks.faults, call) if is_explained else None, whole.error)
    if emulator.target.replicas == 1:
        return _Attempt(_unsplit(experiment, call))
    evidence, alternatives = run_steps(experiment, grad_outputs, declared, call), []
    crash = _crash_of(evidence.failure, experiment, checks)
    for condition, draw_setup in (
        () if evidence.unrestored else other_draws(experiment, setup, crashes=crash is not None)
    ):
        alternatives.append(
            (condition, run_steps(*_with_reference(emulator, example, draw_setup, None), declared, call))
        )
    # Equal draws can themselves cause ties, empty masks and zero variances.
    if whole.fixed_samplers and not evidence.unrestored and (checks.faults or experiment.nan_outputs()):
        real_checks = OpChecks(emulator.module)
        real, grad_outputs = _with_reference(emulator, example, replace(setup, fixed_draws=False), real_checks)
        if not real.whole.error:
            checks, really_drawn = real_checks, run_steps(real, grad_outputs, declared, call)
            if len(real.nan_outputs()) < len(experiment.nan_outputs()):
                evidence, experiment = really_drawn, real
            else:
                alternatives.append(("for some random draws", really_drawn))
    evidence = replace(
        evidence,
        alternatives=tuple(alternatives),
        # A fatal fault in a forward that ran to its end was caught by the model itself.
        faults=tuple(fault for fault in checks.faults if not fault.fatal),
        unrestored=(*evidence.unrestored, *emulator.unrestored),
        not_checked=(*evidence.not_checked, *_limits(emulator), *emulator.not_restored()),
    )
    depends_on_values = whole.reads_values or bool(experiment.nan_outputs())
    needs_original_weights = emulator.randomized_zero_weights and depends_on_values and not evidence.unrestored
    return _Attempt(evidence, None, needs_original_weights, crash)


def _with_reference(
    emulator: Emulator, example: Batch, setup: Setup, checks: OpChecks | None
) -> tuple[Experiment, GradOutputs | None]:
    """Return an experiment whose whole batch has run, and the gradients that its backward was given."""
    experiment = Experiment(emulator, example, setup)
    is_trainable = emulator.differentiable_inputs or any(tensor.requires_grad for tensor in emulator.tensors.values())
    grad_outputs = GradOutputs(is_first=True) if emulator.grad and is_trainable else None
    experiment.establish_reference(grad_output_for=grad_outputs and grad_outputs.for_whole, checks=checks)
    return experiment, grad_outputs


def _stopped_by(faults: Sequence[Fault], call: Call) -> Evidence:
    """Return the evidence on a call that an operation check stopped on one device."""
    return Evidence(
        call, faults=tuple(faults), not_checked=(NotChecked(COMPARISON, "forward fails on one device too"),)
    )


def _unsplit(experiment: Experiment, call: Call) -> Evidence:
    """Return the evidence on a call with one replica: its shapes alone."""
    output = experiment.whole.output
    slots = structure.slots([output], [()], output, output)
    inputs = structure.input_records(experiment.inputs, [experiment.inputs.shapes()], {})
    return Evidence(replace(call, inputs=inputs, outputs=structure.output_records(slots, {})))


def _limits(emulator: Emulator) -> tuple[NotChecked, ...]:
    """Return what the emulator could not look into: compiled, scripted and lazy modules."""
    limits = [
        (
            emulator.compiled,
            "compiled code",
            "it was run eagerly; compile outside the DataParallel, as replicas of a compiled module call the original",
        ),
        (emulator.scripted, "the inside of scripted modules", "their lines, devices and attributes cannot be observed"),
        (
            emulator.lazy,
            "the first call of lazy modules",
            "they were initialised for the audit alone; nn.DataParallel needs that done too",
        ),
    ]
    return tuple(NotChecked(what, reason) for applies, what, reason in limits if applies)
