"""Sets up the audit of a call, and steps back where the model, the example or the device does not allow all of it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from dpaudit.core.batch import Axes, Batch
from dpaudit.dp import examples, real_call, structure
from dpaudit.dp.emulator.emulator import Emulator
from dpaudit.dp.emulator.execution import OUT_OF_MEMORY
from dpaudit.dp.emulator.prepared import FirstCallFailed
from dpaudit.dp.emulator.runs import Setup
from dpaudit.dp.evidence import Evidence
from dpaudit.dp.experiment import Experiment
from dpaudit.dp.gradients import Seeds
from dpaudit.dp.steps import run_steps
from dpaudit.dp.wrappers import Target
from dpaudit.ops.checks.checker import OpChecks
from dpaudit.ops.evidence import Fault
from dpaudit.report import wording
from dpaudit.report.records import Call, NotChecked
from dpaudit.sandbox.collectives import CollectiveCalled
from dpaudit.virtual.tensor_calls import function_name

COMPARISON = "the comparison of split and whole"
# A forward that calls one of these is run once more under the operation checks, which find what the CPU lets pass.
_ORDER_OR_CAST = {"scatter", "index_put", "index_copy", "put", "setitem", "topk", "sort", "mode", "long", "int"}
_LARGE = 2**31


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
    for name_there, tensor in (
        *target.module.named_parameters(),
        *target.module.named_buffers(),
        *batch.tensors().items(),
    ):
        if tensor.is_meta:
            raise ValueError(f"{name_there} is on the meta device, so it has no values to compare: give it real ones")
    call, example = blank_call(target, name, batch), batch
    while True:
        try:
            found = replace(
                _audit_example(target, call, example, declared), time_major_layers=time_major_layers(target.module)
            )
            return found if example is batch else _for_full_batch(found, target, batch, example)
        except CollectiveCalled:
            reason = "forward calls a collective, so running it again would put the ranks out of step"
            return Evidence(call, not_checked=(NotChecked(COMPARISON, reason),))
        except OUT_OF_MEMORY:
            pass  # leave the handler first, which lets go of the failed run's tensors
        size = example.size(target.dim)
        if size <= 2 or declared:
            return Evidence(call, not_checked=(NotChecked(COMPARISON, "the whole batch does not fit on one device"),))
        example = example.head(target.dim, size // 2 // target.replicas * target.replicas or max(size // 2, 2))


def _for_full_batch(found: Evidence, target: Target, batch: Batch, example: Batch) -> Evidence:
    records = zip(example.tensors(), found.call.inputs, strict=True)
    axes = {path: (record.batch_dim, record.batch_dim_source) for path, record in records}
    chunks = [] if found.failure and found.failure.stage == "scatter" else real_call.scattered_shapes(target, batch)
    full_call = replace(found.call, inputs=structure.input_records(batch, chunks, axes), outputs=())
    reason = f"it does not fit on one device, so {example.size(target.dim)} samples were compared"
    return replace(found, full_call=full_call, not_checked=(NotChecked("the full batch", reason), *found.not_checked))


def _audit_example(target: Target, call: Call, batch: Batch, declared: Axes) -> Evidence:
    # Each step gives up something that the audit itself brings, in case that is what the model cannot take.
    steps = [
        (examples.varied(batch, target.dim) or batch, True, Setup()),
        (batch, False, Setup()),
        (batch, False, Setup(devices=False)),
        (batch, False, Setup(devices=False, fixed_draws=False)),
    ]
    errors: list[Exception] = []
    for example, wake, setup in steps:
        try:
            outcome = Emulator(target, example, wake).run(partial(_audit_in, call, example, declared, setup, errors))
            if outcome:
                return outcome
        except FirstCallFailed as failure:
            if failure.faults and failure.faults[-1].fatal:
                return _stopped_by(failure.faults, call)
            errors = [failure.error] * 2
            break
    error = errors[1]
    raise FailsOnOneDevice(f"the model fails on one device too, with {wording.error(error)}") from error


def _audit_in(
    call: Call, example: Batch, declared: Axes, setup: Setup, errors: list[Exception], emulator: Emulator
) -> Evidence | None:
    """None if the whole batch fails for no known reason; its error is then added to those of the earlier tries."""
    experiment = Experiment(emulator, example, setup)
    is_trainable = emulator.grad and any(tensor.requires_grad for tensor in emulator.tensors.values())
    seeds = Seeds() if is_trainable else None
    experiment.establish_reference(seed_gradient=seeds and seeds.for_whole)
    if experiment.whole.error is not None:
        errors.append(experiment.whole.error)
        faults = _operation_faults(experiment) if len(errors) > 1 else ()
        return _stopped_by(faults, call) if faults and faults[-1].fatal else None
    found = run_steps(experiment, seeds, declared, call) if emulator.target.replicas > 1 else _unsplit(experiment, call)
    faults = _remarks(experiment)
    limits = (*_limits(emulator, None if setup.devices else errors[1]), *emulator.not_restored())
    unrestored = (*found.unrestored, *emulator.snapshot.unrestored)
    return replace(found, faults=faults, unrestored=unrestored, not_checked=found.not_checked + limits)


def _stopped_by(faults: Sequence[Fault], call: Call) -> Evidence:
    return Evidence(
        call, faults=tuple(faults), not_checked=(NotChecked(COMPARISON, "forward fails on one device too"),)
    )


def _unsplit(experiment: Experiment, call: Call) -> Evidence:
    output = experiment.whole.output
    slots = structure.slots([output], [()], output, output)
    inputs = structure.input_records(experiment.inputs, [experiment.inputs.shapes()], {})
    skipped = NotChecked(COMPARISON, "with one replica nothing is split")
    return Evidence(replace(call, inputs=inputs, outputs=structure.output_records(slots, {})), not_checked=(skipped,))


def _operation_faults(experiment: Experiment) -> tuple[Fault, ...]:
    checks = OpChecks(experiment.emulator.module)
    experiment.emulator.whole(experiment.reference_inputs, replace(experiment.setup, checks=checks))
    return tuple(checks.faults)


def _remarks(experiment: Experiment) -> tuple[Fault, ...]:
    is_large = any(
        tensor.untyped_storage().nbytes() > _LARGE
        for tensor in experiment.inputs.tensors().values()
        if tensor.layout == torch.strided
    )
    called = {function_name(func).removeprefix("arg").strip("_") for func in experiment.whole.operations}
    if not is_large and not called & _ORDER_OR_CAST:
        return ()
    # A fatal fault in a forward that ran to its end was caught by the model itself.
    return tuple(fault for fault in _operation_faults(experiment) if not fault.fatal)


def _limits(emulator: Emulator, virtual_error: Exception | None) -> tuple[NotChecked, ...]:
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
        (
            virtual_error,
            "devices inside forward",
            f"it does not run on virtual GPUs ({virtual_error and wording.error(virtual_error)})",
        ),
    ]
    return tuple(NotChecked(what, reason) for applies, what, reason in limits if applies)
