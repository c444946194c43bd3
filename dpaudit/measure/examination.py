"""Sets up an investigation, and steps back where the model, the example or the device does not allow all of it."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dpaudit import wording
from dpaudit.evidence import Evidence
from dpaudit.measure import examples, survey
from dpaudit.measure.gradients import Seeds
from dpaudit.measure.investigation import investigate
from dpaudit.measure.trial import Trial
from dpaudit.records import Call, NotChecked
from dpaudit.run.batch import Axes, Batch, has_axis
from dpaudit.run.lab.collectives import CollectiveCalled
from dpaudit.run.lab.execution import OUT_OF_MEMORY
from dpaudit.run.lab.lab import Lab
from dpaudit.run.lab.runs import Setup
from dpaudit.run.lab.sandbox import FirstCallFailed
from dpaudit.run.ops.checks import OpChecks
from dpaudit.run.virtual.tensor_calls import name_of
from dpaudit.run.wrappers import Target

_COMPARISON = "the comparison of split and whole"
# A forward that calls one of these is run once more under the operation checks, which find what the CPU lets pass.
_ORDER_OR_CAST = ("scatter", "index_put", "index_copy", "put", "__setitem__", "topk", "sort", "mode", "long", "int")
_LARGE = 2**31


class FailsOnOneDevice(ValueError):
    """There is nothing to compare the replicas with."""


def blank_call(target: Target, name: str, batch: Batch) -> Call:
    inputs = survey.input_records(batch, (), {})
    return Call(
        name, inputs, (), 1, None, "emulated", target.replicas, target.dim, target.dim_assumed, target.module.training
    )


def time_major_layers(module: nn.Module) -> tuple[str, ...]:
    return tuple(
        name or type(layer).__name__
        for name, layer in module.named_modules()
        if vars(layer).get("batch_first") is False
    )


def examine(target: Target, name: str, batch: Batch, declared: Axes) -> Evidence:
    """Everything that can be measured about one call."""
    call = blank_call(target, name, batch)
    shrunk: tuple[NotChecked, ...] = ()
    while True:
        try:
            found = _examine(target, call, batch, declared)
            return replace(
                found, time_major_layers=time_major_layers(target.module), not_checked=shrunk + found.not_checked
            )
        except CollectiveCalled:
            reason = "forward calls a collective, so running it again would put the ranks out of step"
            return Evidence(call, not_checked=(NotChecked(_COMPARISON, reason),))
        except OUT_OF_MEMORY:
            pass  # leave the handler first, which lets go of the failed run's tensors
        tensors = {path: t for path, t in batch.scattered().items() if has_axis(t, target.dim)}
        size = next((tensor.shape[target.dim] for tensor in tensors.values()), 0)
        if size <= 2 or declared:
            return Evidence(call, not_checked=(NotChecked(_COMPARISON, "the whole batch does not fit on one device"),))
        axes = {path: target.dim for path, tensor in tensors.items() if tensor.shape[target.dim] % size == 0}
        smaller = max(size // 2 // target.replicas * target.replicas, 0) or max(size // 2, 2)
        batch = batch.select(axes, size, range(smaller))
        shrunk = (NotChecked("the full batch", f"it does not fit on one device, so {smaller} samples were compared"),)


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


def _stopped_by(faults: Any, call: Call) -> Evidence:
    return Evidence(
        call, faults=tuple(faults), not_checked=(NotChecked(_COMPARISON, "forward fails on one device too"),)
    )


def _unsplit(trial: Trial, call: Call) -> Evidence:
    output = trial.whole.output
    slots = survey.slots([output], [()], output, output)
    inputs = survey.input_records(trial.inputs, [trial.inputs.shapes()], {})
    skipped = NotChecked(_COMPARISON, "with one replica nothing is split")
    return Evidence(replace(call, inputs=inputs, outputs=survey.output_records(slots, {})), not_checked=(skipped,))


def _operation_faults(trial: Trial) -> tuple[Any, ...]:
    checks = OpChecks(trial.lab.module)
    trial.lab.whole(trial.reference_inputs, replace(trial.setup, checks=checks))
    return tuple(checks.faults)


def _remarks(trial: Trial) -> tuple[Any, ...]:
    whole = trial.whole
    is_large = any(
        tensor.untyped_storage().nbytes() > _LARGE
        for tensor in trial.inputs.tensors().values()
        if tensor.layout == torch.strided
    )
    if not is_large and not any(name_of(func).removeprefix("arg").rstrip("_") in _WATCHED for func in whole.operations):
        return ()
    # A fatal fault in a forward that ran to its end was caught by the model itself.
    return tuple(fault for fault in _operation_faults(trial) if not fault.fatal)


_WATCHED = {name.rstrip("_") for name in _ORDER_OR_CAST}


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
