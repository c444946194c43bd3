"""Sets up an investigation, and steps back where the model, the example or the device does not allow all of it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from dpaudit import wording
from dpaudit.measure.split import examples, survey
from dpaudit.measure.split.gradients import Seeds
from dpaudit.measure.split.investigation import investigate
from dpaudit.measure.split.trial import Trial
from dpaudit.records import Call, NotChecked
from dpaudit.rules.devices.evidence import Fault
from dpaudit.rules.split.evidence import Evidence
from dpaudit.run import real
from dpaudit.run.batch import Axes, Batch
from dpaudit.run.lab.collectives import CollectiveCalled
from dpaudit.run.lab.execution import OUT_OF_MEMORY
from dpaudit.run.lab.lab import Lab
from dpaudit.run.lab.runs import Setup
from dpaudit.run.lab.sandbox import FirstCallFailed
from dpaudit.run.ops.checks import OpChecks
from dpaudit.run.virtual.tensor_calls import name_of
from dpaudit.run.wrappers import Target

COMPARISON = "the comparison of split and whole"
# A forward that calls one of these is run once more under the operation checks, which find what the CPU lets pass.
_ORDER_OR_CAST = {"scatter", "index_put", "index_copy", "put", "setitem", "topk", "sort", "mode", "long", "int"}
_LARGE = 2**31


class FailsOnOneDevice(ValueError):
    """There is nothing to compare the replicas with."""


def blank_call(target: Target, name: str, batch: Batch) -> Call:
    inputs = survey.input_records(batch, (), {})
    return Call(
        name,
        inputs,
        training=target.module.training,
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


def examine(target: Target, name: str, batch: Batch, declared: Axes) -> Evidence:
    """Everything that can be measured about one call."""
    call, example = blank_call(target, name, batch), batch
    while True:
        try:
            found = replace(
                _examine(target, call, example, declared), time_major_layers=time_major_layers(target.module)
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
    axes = {record.path: (record.batch_dim, record.batch_dim_source) for record in found.call.inputs}
    chunks = [] if found.failure and found.failure.stage == "scatter" else real.scattered_shapes(target, batch)
    full_call = replace(found.call, inputs=survey.input_records(batch, chunks, axes), outputs=())
    reason = f"it does not fit on one device, so {example.size(target.dim)} samples were compared"
    return replace(found, full_call=full_call, not_checked=(NotChecked("the full batch", reason), *found.not_checked))


def _examine(target: Target, call: Call, batch: Batch, declared: Axes) -> Evidence:
    # Each step gives up something that the audit itself brings, in case that is what the model cannot take.
    steps = [
        (examples.varied(batch, target.dim) or batch, True, Setup()),
        (batch, False, Setup()),
        (batch, False, Setup(devices=False)),
        (batch, False, Setup(devices=False, steady=False)),
    ]
    errors: list[Exception] = []
    for example, wake, setup in steps:
        try:
            with Lab(target, example, wake) as lab:
                trial = Trial(lab, example, setup)
                is_trainable = lab.grad and any(tensor.requires_grad for tensor in lab.tensors.values())
                seeds = Seeds() if is_trainable else None
                trial.establish_reference(seed_gradient=seeds and seeds.for_whole)
                if trial.whole.error is None:
                    found = investigate(trial, seeds, declared, call) if target.replicas > 1 else _unsplit(trial, call)
                    limits = _limits(lab, None if setup.devices else errors[1])
                    return replace(found, faults=_remarks(trial), not_checked=found.not_checked + limits)
                errors.append(trial.whole.error)
                if not wake and (faults := _operation_faults(trial)) and faults[-1].fatal:
                    return _stopped_by(faults, call)
        except FirstCallFailed as failure:
            if failure.faults and failure.faults[-1].fatal:
                return _stopped_by(failure.faults, call)
            errors = [failure.error] * 2
            break
    error = errors[1]
    raise FailsOnOneDevice(f"the model fails on one device too, with {wording.error(error)}") from error


def _stopped_by(faults: Sequence[Fault], call: Call) -> Evidence:
    return Evidence(
        call, faults=tuple(faults), not_checked=(NotChecked(COMPARISON, "forward fails on one device too"),)
    )


def _unsplit(trial: Trial, call: Call) -> Evidence:
    output = trial.whole.output
    slots = survey.slots([output], [()], output, output)
    inputs = survey.input_records(trial.inputs, [trial.inputs.shapes()], {})
    skipped = NotChecked(COMPARISON, "with one replica nothing is split")
    return Evidence(replace(call, inputs=inputs, outputs=survey.output_records(slots, {})), not_checked=(skipped,))


def _operation_faults(trial: Trial) -> tuple[Fault, ...]:
    checks = OpChecks(trial.lab.module)
    trial.lab.whole(trial.reference_inputs, replace(trial.setup, checks=checks))
    return tuple(checks.faults)


def _remarks(trial: Trial) -> tuple[Fault, ...]:
    is_large = any(
        tensor.untyped_storage().nbytes() > _LARGE
        for tensor in trial.inputs.tensors().values()
        if tensor.layout == torch.strided
    )
    called = {name_of(func).removeprefix("arg").strip("_") for func in trial.whole.operations}
    if not is_large and not called & _ORDER_OR_CAST:
        return ()
    # A fatal fault in a forward that ran to its end was caught by the model itself.
    return tuple(fault for fault in _operation_faults(trial) if not fault.fatal)


def _limits(lab: Lab, virtual_error: Exception | None) -> tuple[NotChecked, ...]:
    limits = [
        (
            lab.compiled,
            "compiled code",
            "it was run eagerly; compile outside the DataParallel, as replicas of a compiled module call the original",
        ),
        (lab.scripted, "the inside of scripted modules", "their lines, devices and attributes cannot be observed"),
        (
            lab.lazy,
            "the first call of lazy modules",
            "a copy was initialised first; nn.DataParallel needs that done too",
        ),
        (
            virtual_error,
            "devices inside forward",
            f"it does not run on virtual GPUs ({virtual_error and wording.error(virtual_error)})",
        ),
    ]
    return tuple(NotChecked(what, reason) for applies, what, reason in limits if applies)
