"""Measures how far rounding alone moves a step's gradients, so that the tolerance need not assume the worst.

Forward's *noise* is read off the results of the two runs: where they agree, what is left between them is rounding. It
matters because it puts activations on the other side of kinks such as ReLU's. A share ``e`` of the activations lies
within ``e`` of a kink, so the gradient moves by about ``sqrt(e)``.

Backward's noise is measured in half precision, for each parameter. The reference differentiates its loss twice more,
once scaled by ``OTHER_SCALE``, which makes every operation round another way.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from dpaudit.compare.events import weights
from dpaudit.compare.events.step_facts import StepFacts
from dpaudit.compare.events.summaries import Summary
from dpaudit.compare.events.weights import Tensors
from dpaudit.core import numerics, taps, tolerances
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import fsdp as private_fsdp
from dpaudit.core.torch_private import tensors as private_tensors

OTHER_SCALE = 0.7  # no power of two, which would round alike; below 1, so that nothing overflows


def is_half_precision(rounding: float) -> bool:
    """Return whether this is the rounding of a coarser format than float32."""
    return rounding > tolerances.FLOAT32.rounding


def of_dtype(dtype: torch.dtype) -> float:
    """Return the rounding of a weight that is kept in this dtype, whatever forward computes in; at least float32's."""
    return max(torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0.0, tolerances.FLOAT32.rounding)


class Tolerance(NamedTuple):
    """By how much each gradient may differ: ``shares[name]`` of the norm of all, plus ``kinks`` of its own."""

    shares: Mapping[str, float]
    whole: float  # the noise of all together
    kinks: float


class StepNoise:
    """The rounding that is measured in one traced step."""

    def __init__(self) -> None:
        self._largest = 0.0  # between the results that agreed
        self._has_activation = False  # one of them had a part for each sample, and needed a gradient
        self._has_backward = False  # so the trace, whose length is bounded, has all of forward
        self._is_complete = True  # every result could be compared
        self._has_departed = False
        self._squares: dict[str, float] | None = {}  # of each gradient's noise; None if a backward was not measured

    def on_operation(self) -> None:
        """Give up on backward inside an activation checkpoint. Refusing its forward later would upset FSDP's state."""
        if private_autograd.has_saved_tensor_hooks():
            self._squares = None

    def on_result(self, ours: Summary, theirs: Sequence[Summary], rounding: float, is_trained: bool) -> bool:
        """Measure the noise in one result. Return False if the runs' results are further apart than rounding goes."""
        is_per_sample = sum(other.size for other in theirs) == ours.size
        parts = theirs if is_per_sample else theirs[:1]
        if sum(other.size for other in parts) != ours.size or not 0 < ours.squares < math.inf:
            self._is_complete &= not is_trained or is_per_sample
            return True
        in_total = abs(sum(other.total for other in parts) - ours.total) / math.sqrt(ours.squares * ours.size)
        in_squares = abs(sum(other.squares for other in parts) - ours.squares) / ours.squares
        most = tolerances.FRESH_ROUNDINGS * rounding + tolerances.NOISE_GROWTH * self._largest
        if not max(in_total, in_squares) <= (most if is_half_precision(rounding) else rounding**0.5):
            self._has_departed |= is_per_sample
            self._is_complete &= is_per_sample or not is_trained
            return not is_per_sample
        if not self._has_departed and (is_per_sample or is_trained):
            self._has_activation |= is_per_sample and is_trained
            # Errors of either sign add up as the root of their number. Squares double them, and weigh large ones most.
            self._largest = max(self._largest, max(in_total, in_squares / 4) * math.sqrt(ours.size))
        return True

    def forward(self, is_same_loss: bool) -> float | None:
        """Return the relative noise of forward's results, or None if it was not measured.

        A departure that leaves the loss as it is was none, and has hidden the noise that followed it.
        """
        is_measured = self._is_complete and self._has_activation and self._has_backward
        return self._largest if is_measured and not (self._has_departed and is_same_loss) else None

    def measure_backward(self, loss: Tensor, parameters: Tensors | None) -> None:
        """Add the noise of the backward that is about to start. Without ``parameters``, it must not be repeated."""
        self._has_backward = True
        squares = None if parameters is None or self._squares is None else _noise_of_backward(loss, parameters)
        if squares is None or self._squares is None:
            self._squares = None
        else:
            self._squares |= {name: self._squares.get(name, 0) + value for name, value in squares.items()}

    def backward(
        self, facts: StepFacts, ranks: Sequence[StepFacts], gradients: Tensors, rounding: float
    ) -> dict[str, float] | None:
        """Return each gradient's noise as a share of the norm of all, or None if it was not measured."""
        # FSDP sends weights and gradients that are in half precision already, so it loses nothing by a cast.
        is_cast = not (ranks[0].is_sharded and is_half_precision(facts.rounding))
        compression_error = sum(rank.compression_error for rank in ranks) if is_cast else 0.0
        is_only_compressed = compression_error and not is_half_precision(facts.rounding)
        squares = dict.fromkeys(gradients, 0.0) if is_only_compressed else self._squares
        if not (squares and gradients and gradients.keys() <= squares.keys() & facts.squares.keys()):
            return None
        before, now = [math.sqrt(facts.squares[name][0]) for name in gradients], weights.norms(gradients).values()
        total, total_now = math.hypot(*before), math.hypot(*now)
        if not (0 < total < math.inf and 0 < total_now < math.inf):
            return None
        if math.dist([norm / total for norm in before], [norm / total_now for norm in now]) > rounding:
            return None  # the script has done more to them than to scale them all
        # The sum over the ranks, which one device lacks, rounds once for each; its terms may be larger than it is.
        in_reduction = max(rounding / 2, compression_error / total) * math.sqrt(max(len(ranks) / 2, 1))
        return {
            name: max(math.sqrt(squares[name]), in_reduction * norm) / total
            for name, norm in zip(gradients, before, strict=True)
        }


class Rounding:
    """Gives each step its measured tolerance. Steps after the traced ones get what was measured in those."""

    def __init__(self) -> None:
        self._forward: float | None = None  # the largest so far
        self._tolerances: dict[tuple[str, ...], Tolerance] = {}  # the latest of each optimizer
        self._exceeded = 0  # the steps that differed by more than their tolerance

    def kinks(self, noise: float | None) -> float:
        """Return the share of the gradient that crossed kinks explain, given this step's forward noise, if any."""
        if noise is not None:
            self._forward = max(self._forward or 0, noise)
        if self._forward is None:
            return math.inf
        growth = tolerances.LATER_NOISE_FACTOR if noise is None else 1
        return tolerances.KINK_FACTOR * math.sqrt(growth * max(self._forward, tolerances.FLOAT32.rounding))

    def tolerance(
        self, trained: tuple[str, ...], forward: float | None, shares: Mapping[str, float] | None
    ) -> Tolerance | None:
        """Return the tolerance for this step's noise, or None if only the format's own can be applied.

        Noise changes as training goes on, so an earlier step's serves only to follow a fault that has shown already.
        """
        if forward is None or shares is None:
            return self._tolerances.get(trained) if self._exceeded > 1 else None
        whole = math.hypot(*shares.values())
        allowed = {name: tolerances.GRADIENT_NOISE_FACTOR * share + whole for name, share in shares.items()}
        self._tolerances[trained] = Tolerance(allowed, whole, tolerances.KINK_FACTOR * math.sqrt(forward))
        return self._tolerances[trained]

    def on_exceeded(self) -> None:
        """Note a step that differs by more than its tolerance."""
        self._exceeded += 1


def _refuse_forward(*unused: Any) -> None:
    raise RuntimeError("activation checkpointing runs forward again, which may change the script's state")


def _noise_of_backward(loss: Tensor, parameters: Tensors) -> dict[str, float] | None:
    """Return the squared norm of each gradient's rounding error, or None if backward cannot be repeated unnoticed."""
    with private_dispatcher.unobserved():
        if loss.numel() != 1 or not private_tensors.is_plain(loss):
            return None
        nodes = list(_graph(loss))
        reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        wanted = {name: tensor for name, tensor in parameters.items() if id(tensor) in reached}
        functions = filter(None, map(private_autograd.custom_function, nodes))
        if not (wanted and all(private_fsdp.is_of_fsdp2(function.__module__) for function in functions)):
            return None

    def gradients(scale: float) -> tuple[Tensor, ...]:
        # In sight of virtual GPUs, on which FSDP gathers its weights.
        with taps.paused(), private_fsdp.kept_gathered(), register_module_forward_pre_hook(_refuse_forward):
            return torch.autograd.grad(loss, list(wanted.values()), torch.full_like(loss, scale), retain_graph=True)

    try:
        usual, scaled = gradients(1.0), gradients(OTHER_SCALE)
    except RuntimeError:  # if the fault is the script's, its own backward raises it next
        return None
    with private_dispatcher.unobserved():
        scale = float(torch.full_like(loss, OTHER_SCALE))
        return {
            name: numerics.norm([numerics.distance(first.to_dense(), second.to_dense().float() / scale)]) ** 2
            for name, first, second in zip(wanted, usual, scaled, strict=True)
        }


def _graph(loss: Tensor) -> Iterator[Any]:
    """Yield each node of the loss's autograd graph once."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node
