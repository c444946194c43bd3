"""Sets up the audit of a call, and steps back where the model, the example or the device does not allow all of it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import nn

from dpaudit.core import frames
from dpaudit.core.batch import Axes, Batch
from dpaudit.dp import examples, structure
from dpaudit.dp.chunk_shapes import scattered_shapes
from dpaudit.dp.emulator.emulator import Emulator
from dpaudit.dp.emulator.execution import OUT_OF_MEMORY
from dpaudit.dp.emulator.prepared import FirstCallFailed
from dpaudit.dp.emulator.runs import Setup
from dpaudit.dp.evidence import Evidence
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.other_draws import other_draws
from dpaudit.dp.seeds import Seeds
from dpaudit.dp.steps import run_steps
from dpaudit.dp.wrappers import Target
from dpaudit.ops.checks.checker import OpChecks
from dpaudit.ops.evidence import Fault
from dpaudit.report import wording
from dpaudit.report.records import Call, NotChecked
from dpaudit.sandbox.collectives import CollectiveCalled

COMPARISON = "the comparison of split and whole"


class FailsOnOneDevice(ValueError):
    """There is nothing to compare the replicas with."""


def blank_call(target: Target, name: str, batch: Batch) -> Call:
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
    return tuple(
        name or type(layer).__name__
        for name, layer in module.named_modules()
        if vars(layer).get("batch_first") is False
    )


def audit_call(target: Target, name: str, batch: Batch, declared: Axes) -> Evidence:
    """Everything that can be measured about one call."""
    for path, tensor in (
        *target.module.named_parameters(),
        *target.module.named_buffers(),
        *batch.tensors().items(),
    ):
        if tensor.is_meta:
            raise ValueError(f"{path} is on the meta device, so it has no values to compare: give it real ones")
    call, example = blank_call(target, name, batch), batch
    while True:
        try:
            found = replace(
                _audit_example(target, call, example, declared),
                time_major_layers=time_major_layers(target.module),
                called_at=frames.here(),
            )
            return found if example is batch else _for_full_batch(found, target, batch, example)
        except CollectiveCalled:
            reason = (
                "forward calls a collective, so running it again would put the ranks out of step; "
                "audit the model before init_process_group, or audit the job with dpaudit run"
            )
            return Evidence(call, not_checked=(NotChecked(COMPARISON, reason, "inconclusive"),))
        except OUT_OF_MEMORY:
            pass  # leave the handler first, which lets go of the failed run's tensors
        size = example.size(target.dim)
        if size <= 2 or declared:
            reason = "the whole batch does not fit on one device; give a smaller example, or audit on the CPU"
            return Evidence(call, not_checked=(NotChecked(COMPARISON, reason, "inconclusive"),))
        example = example.head(target.dim, size // 2 // target.replicas * target.replicas or max(size // 2, 2))


def _for_full_batch(found: Evidence, target: Target, batch: Batch, example: Batch) -> Evidence:
    records = zip(example.tensors(), found.call.inputs, strict=True)
    axes = {path: (record.batch_dim, record.batch_dim_source) for path, record in records}
    chunks = [] if found.failure and found.failure.stage == "scatter" else scattered_shapes(target, batch)
    full_call = replace(found.call, inputs=structure.input_records(batch, chunks, axes), outputs=())
    reason = f"it does not fit on one device, so {example.size(target.dim)} samples were compared"
    return replace(found, full_call=full_call, not_checked=(NotChecked("the full batch", reason), *found.not_checked))


def _audit_example(target: Target, call: Call, batch: Batch, declared: Axes) -> Evidence:
    def tried(example: Batch, wake: bool, setup: Setup) -> _Try:
        try:
            return Emulator(target, example, wake).run(partial(_audit_in, call, example, declared, setup))
        except FirstCallFailed as failure:
            is_explained = failure.faults and failure.faults[-1].fatal
            return _Try(_stopped_by(failure.faults, call) if is_explained else None, failure.error)

    example = examples.varied(batch, target.dim) or batch
    woken = tried(example, True, Setup())
    if woken.evidence and not woken.error:
        if woken.needs_own_weights and (own := tried(example, False, Setup())).evidence and not own.error:
            later = ("once training has moved the weights that are now zero", woken.evidence)
            return replace(own.evidence, alternatives=(*own.evidence.alternatives, later))
        return woken.evidence
    # Each further try gives up something that the audit itself brings, in case that is what the model cannot take.
    as_given = tried(batch, False, Setup())
    if as_given.evidence:
        return as_given.evidence
    assert as_given.error
    for setup in (Setup(devices=False), Setup(fixed_draws=False), Setup(devices=False, fixed_draws=False)):
        if found := tried(batch, False, setup).evidence:
            if setup.devices:
                return found
            limit = NotChecked(
                "devices inside forward", f"it does not run on virtual GPUs ({wording.error(as_given.error)})"
            )
            return replace(found, not_checked=(*found.not_checked, limit))
    raise FailsOnOneDevice(
        f"the model fails on one device too, with {wording.error(as_given.error)}"
    ) from as_given.error


class _Try(NamedTuple):
    evidence: Evidence | None = None  # None: the whole batch fails, for no known reason
    error: Exception | None = None
    needs_own_weights: bool = False  # with those, the outputs may have other shapes or be numbers


def _audit_in(call: Call, example: Batch, declared: Axes, setup: Setup, emulator: Emulator) -> _Try:
    checks = OpChecks(emulator.module)
    experiment, seeds = _with_reference(emulator, example, setup, checks)
    whole = experiment.whole
    if whole.error is not None:
        is_explained = checks.faults and checks.faults[-1].fatal
        return _Try(_stopped_by(checks.faults, call) if is_explained else None, whole.error)
    if emulator.target.replicas == 1:
        return _Try(_unsplit(experiment, call))
    found, alternatives = run_steps(experiment, seeds, declared, call), []
    for words, drawn in () if found.unrestored else other_draws(experiment, setup):
        alternatives.append((words, run_steps(*_with_reference(emulator, example, drawn, None), declared, call)))
    # Equal draws can themselves cause ties, empty masks and zero variances.
    if whole.fixed_samplers and not found.unrestored and (checks.faults or experiment.nan_outputs()):
        real_checks = OpChecks(emulator.module)
        real, seeds = _with_reference(emulator, example, replace(setup, fixed_draws=False), real_checks)
        if not real.whole.error:
            checks, really_drawn = real_checks, run_steps(real, seeds, declared, call)
            if len(real.nan_outputs()) < len(experiment.nan_outputs()):
                found, experiment = really_drawn, real
            else:
                alternatives.append(("for some random draws", really_drawn))
    found = replace(
        found,
        alternatives=tuple(alternatives),
        # A fatal fault in a forward that ran to its end was caught by the model itself.
        faults=tuple(fault for fault in checks.faults if not fault.fatal),
        unrestored=(*found.unrestored, *emulator.unrestored),
        not_checked=(*found.not_checked, *_limits(emulator), *emulator.not_restored()),
    )
    return _Try(
        found, None, emulator.woke and not found.unrestored and (whole.reads_values or bool(experiment.nan_outputs()))
    )


def _with_reference(
    emulator: Emulator, example: Batch, setup: Setup, checks: OpChecks | None
) -> tuple[Experiment, Seeds | None]:
    experiment = Experiment(emulator, example, setup)
    is_trainable = emulator.grad and any(tensor.requires_grad for tensor in emulator.tensors.values())
    seeds = Seeds(is_first=True) if is_trainable else None
    experiment.establish_reference(seed_gradient=seeds and seeds.for_whole, checks=checks)
    return experiment, seeds


def _stopped_by(faults: Sequence[Fault], call: Call) -> Evidence:
    return Evidence(
        call, faults=tuple(faults), not_checked=(NotChecked(COMPARISON, "forward fails on one device too"),)
    )


def _unsplit(experiment: Experiment, call: Call) -> Evidence:
    output = experiment.whole.output
    slots = structure.slots([output], [()], output, output)
    inputs = structure.input_records(experiment.inputs, [experiment.inputs.shapes()], {})
    return Evidence(replace(call, inputs=inputs, outputs=structure.output_records(slots, {})))


def _limits(emulator: Emulator) -> tuple[NotChecked, ...]:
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
