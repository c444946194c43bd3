"""Judges an example's gathered losses by the ``loss_fn`` that the user gives, as ``live/`` does by a script's backward.

The DataParallel runs once more, ``loss_fn`` reduces a copy of what it gathered, and backward stops at that copy.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpaudit.core import frames, trees
from dpaudit.core.batch import Batch
from dpaudit.core.paths import OUTPUT, KeyPath
from dpaudit.core.session import Session
from dpaudit.dp.emulator.emulator import Emulator
from dpaudit.dp.emulator.runs import Forward, Setup
from dpaudit.dp.evidence import Evidence
from dpaudit.dp.live import gradient_probe
from dpaudit.dp.live.gathered_losses import GatheredLosses
from dpaudit.dp.rules import loss_use
from dpaudit.dp.wrappers import Target
from dpaudit.report import wording
from dpaudit.report.records import Finding
from dpaudit.sandbox.rng import RandomState

LossFn = Callable[[Any], Tensor]


class UnusableLossFn(ValueError):
    """``loss_fn`` makes no differentiable scalar of the one-device output either."""


class _Outputs(NamedTuple):
    """What the model returns on one device and through its DataParallel."""

    whole: Any
    gathered: Any
    differentiable: set[KeyPath]


def judge(
    loss_fn: LossFn, target: Target, batch: Batch, evidence: Evidence, session: Session
) -> tuple[Evidence, list[Finding]]:
    """Return the evidence without the outputs that come back once per replica, and the findings on their reduction.

    Raises ``UnusableLossFn`` if ``loss_fn`` fails on one device too.
    """
    if not (evidence.compared and loss_use.judged_by_use(evidence)) or evidence.unrestored:
        return evidence, []
    if evidence.full_call:
        batch = batch.head(target.dim, sum(evidence.rows))
    rng_state = RandomState(devices=(tensor.device for tensor in batch.tensors().values()))
    try:
        with torch.inference_mode(False), torch.enable_grad():
            # Weights that are still zero can make a loss zero, which every reduction gets right.
            outputs = Emulator(target, batch, True).run(lambda emulator: _outputs(emulator, batch))
            outputs = outputs or Emulator(target, batch, False).run(lambda emulator: _outputs(emulator, batch))
            if outputs is None:
                session.skip("loss_fn", "the model's outputs could not be gathered for it", "inconclusive")
                return evidence, []
            _require_scalar_loss(loss_fn, outputs)
            return _judge_gradients(loss_fn, outputs, batch, evidence, session)
    finally:
        rng_state.restore()


def _outputs(emulator: Emulator, batch: Batch) -> _Outputs | None:
    """Run the model both ways and return its outputs, or None if it fails."""
    differentiable: set[KeyPath] = set()

    def note_differentiable(path: KeyPath, output: Tensor, forward: Forward) -> None:
        differentiable.add(path)

    for setup in (Setup(), Setup(devices=False)):
        whole = emulator.whole(batch, replace(setup, grad_output_for=note_differentiable))
        split = emulator.split(batch, setup)
        if split.gathered and not whole.failure:
            # A frozen model's loss is reduced in the same way.
            floats = (
                path for path, tensor in trees.tensors(whole.output, OUTPUT).items() if tensor.is_floating_point()
            )
            return _Outputs(whole.output, split.output, differentiable or set(floats))
    return None


def _with_leaves(output: Any, differentiable: set[KeyPath]) -> tuple[Any, list[Tensor]]:
    """Return a copy of an output whose graph ends at new leaves, and those leaves."""
    leaves: list[Tensor] = []

    def copied(path: KeyPath, node: Any) -> Any:
        if not isinstance(node, Tensor):
            return node
        if path not in differentiable:
            return node.detach().clone()
        leaves.append(node.detach().requires_grad_())
        return leaves[-1].clone()

    return trees.mapped(output, OUTPUT, copied), leaves


def _require_scalar_loss(loss_fn: LossFn, outputs: _Outputs) -> None:
    try:
        loss = loss_fn(_with_leaves(outputs.whole, outputs.differentiable)[0])
    except Exception as error:
        raise UnusableLossFn(f"loss_fn fails on the one-device output too, with {wording.error(error)}") from error
    if not isinstance(loss, Tensor):
        problem = f"returns {type(loss).__name__}"
    elif loss.numel() != 1:
        problem = f"returns a tensor of shape {tuple(loss.shape)}"
    elif not loss.requires_grad:
        problem = "returns a tensor that has no gradient"
    else:
        return
    raise UnusableLossFn(f"loss_fn must return the scalar that the script calls backward on, but it {problem}")


def _judge_gradients(
    loss_fn: LossFn, outputs: _Outputs, batch: Batch, evidence: Evidence, session: Session
) -> tuple[Evidence, list[Finding]]:
    """Do what ``judge`` says, for a usable ``loss_fn``."""
    scratch, call = Session(), evidence.call
    code = getattr(inspect.unwrap(loss_fn), "__code__", None)
    callers = [(code, code.co_firstlineno) if code else frames.current_site()]
    gathered, leaves = _with_leaves(outputs.gathered, outputs.differentiable)
    with ExitStack() as lifetime, gradient_probe.backward_tapped():
        losses = GatheredLosses(scratch, lifetime)
        rest, pending_losses = losses.take_over(replace(evidence, call=replace(call, runner="virtual")))
        losses.follow(pending_losses, batch, gathered, callers)
        try:
            loss_fn(gathered).backward(inputs=leaves)
        except Exception as error:
            if scratch.report().verdict != "failed":  # else backward has refused a vector, which has its finding
                location = frames.location(frames.error_site(error))
                output = next(iter(pending_losses.outputs.values()))
                scratch.withdraw(*scratch.report().findings)
                scratch.record([loss_use.loss_fn_raised(output, evidence, wording.error(error), location)])
    report = scratch.report()
    session.note(*report.not_checked)
    return replace(rest, call=call), [*report.findings, *report.ignored]
