"""Follows a difference through backward, where the results of forward agree and their gradients do not.

Each rank's mean is over its own samples, so on two ranks the gradient of a sample's activation is twice one device's.
Going back from the loss, the first result for which that does not hold lost or gained gradient where it was used.
"""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.compare.events.lines import calling_module, calling_owner, here
from dpaudit.compare.events.summaries import Summary
from dpaudit.compare.evidence import Origin
from dpaudit.core import frames
from dpaudit.core.storage_tags import StorageTag, tag_carrier
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import fsdp as private_fsdp

_HOOKING = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")  # all of Tensor's ways
_IN_PLACE_COLLECTIVES = ("all_reduce", "reduce", "broadcast")
_HOOK: StorageTag[Origin] = StorageTag("dpaudit_hook")
_FIRST_USE: StorageTag[Origin] = StorageTag("dpaudit_first_use")
_ROUGH = 0.02  # between two gradients' norms; it only chooses the line
_ONSET = 20  # a deviation counts from this many times smaller on, if all nearer to the loss are that much smaller again


@dataclass
class _Result:
    """A result with a part for each sample, and the line that takes it up."""

    ours: Summary
    theirs: Sequence[Summary]
    use: Origin | None = None
    is_overwritten: bool = False  # by a later operation in place

    @property
    def ratio(self) -> float | None:
        """The norm of the ranks' gradients of it over one device's; None if one device has none, or theirs is unseen.

        A view that is overwritten gets a new node in the graph, so backward passes by the one that was watched.
        """
        squares = sum(other.gradient.squares for other in self.theirs)
        if self.is_overwritten and not squares:
            return None
        return math.sqrt(squares / self.ours.gradient.squares) if self.ours.gradient.squares else None

    def deviation(self, factor: float) -> float:
        """Return how far the ranks' gradients of it are from this many times one device's, by their norm or sum."""
        ours, total = self.ours.gradient, sum(other.gradient.total for other in self.theirs)
        ratio = self.ratio or 0
        of_total = abs(total / factor - ours.total) / math.sqrt(ours.squares * self.ours.size)
        return max(of_total, abs(ratio - factor) / max(ratio, factor))


def note_hook(operation: str, operands: Sequence[Tensor]) -> bool:
    """Return whether this operation puts a hook on a tensor, and if so remember its line. FSDP2's do not count."""
    if operation not in _HOOKING or private_fsdp.is_of_fsdp2(calling_module()):
        return False
    is_users = calling_owner() == frames.USER
    _HOOK.set(operands[0], _users_hook(operands[0]) or Origin("hook", here() if is_users else None, operation))
    return True


def has_hook(tensor: Tensor) -> bool:
    """Return whether the script or a library has put a hook on this tensor."""
    return _HOOK.get(tensor) is not None


def _users_hook(tensor: Tensor) -> Origin | None:
    return hook if (hook := _HOOK.get(tensor)) and hook.location else None


def of_parameter(parameter: Tensor) -> Origin | None:
    """Return the line that put a hook on this parameter, or else the first that computed with it, or None."""
    return _users_hook(parameter) or _FIRST_USE.get(parameter)


class BackwardTrace:
    """Remembers where one step's results and parameters are used."""

    def __init__(self) -> None:
        self._results: list[_Result] = []
        self._by_tensor: Any = WeakIdKeyDictionary()
        self.collective: Origin | None = None  # the first that overwrote a result behind autograd's back

    def on_result(self, result: Tensor, ours: Summary, theirs: Sequence[Summary]) -> None:
        """Note a result that has a part for each sample, and needs a gradient."""
        if earlier := self._by_tensor.get(result):
            earlier.is_overwritten = True
        self._by_tensor[result] = entry = _Result(ours, theirs)
        self._results.append(entry)

    @property
    def has_compared(self) -> bool:
        """Whether the gradient of any result could be compared."""
        return any(entry.ratio is not None for entry in self._results)

    def has_parts(self, tensor: Tensor) -> bool:
        """Return whether this is a result that has a part for each sample."""
        return tensor in self._by_tensor

    def on_use(self, operation: str, operands: Sequence[Tensor], result: Any, is_before_backward: bool) -> None:
        """Note an operation's operands. A hook or a custom Function is a likelier cause than any other use."""
        with private_dispatcher.unobserved():
            trained = [operand for operand in operands if operand.requires_grad]
            is_in_graph = any(operand.grad_fn for operand in trained) and not private_autograd.in_autograd_function()
        if operation in _IN_PLACE_COLLECTIVES and is_in_graph and is_before_backward:
            self.collective = self.collective or Origin("collective", here(), operation)
        for operand in trained:
            if (entry := self._by_tensor.get(operand)) is None:
                is_computed = isinstance(result, Tensor) and tag_carrier(result) is not tag_carrier(operand)
                if is_computed and torch.is_grad_enabled() and not _FIRST_USE.get(operand):
                    _FIRST_USE.set(operand, Origin("parameter", here(), operation))
            elif operation in _HOOKING:
                entry.use = _users_hook(operand) or entry.use
            elif private_autograd.in_autograd_function() and (backward := _custom_backward()):
                entry.use = backward
            else:
                entry.use = entry.use or Origin("flow", here(), operation)

    def departure(self, usual: float, gap: float) -> Origin | None:
        """Return the use of the last result whose gradient is not ``usual`` times one device's, or None.

        Ranks that sum their gradients, and do not average them, have one device's throughout. ``gap`` is the
        relative difference that is to be explained. A gradient that points elsewhere has nearly the same norm and sum,
        so its deviation may grow large only many layers later. The use at which it sets in is returned.
        """
        near = min(_ROUGH, gap / 4)
        measured = [entry for entry in reversed(self._results) if entry.ratio is not None]
        expected = 1 if measured and measured[0].deviation(1) <= _ROUGH else usual
        onset, largest = None, 0.0
        for position, entry in enumerate(measured):
            if not (deviation := entry.deviation(expected)) <= near:
                return entry.use if deviation > _ONSET * largest else onset or entry.use
            if position and deviation > max(near / _ONSET, _ONSET * largest):
                onset = entry.use
            largest = max(largest, deviation)
        return None


def _custom_backward() -> Origin | None:
    """Return the last line of ``backward`` in the user's autograd.Function whose forward is running, or None."""
    for frame in frames.outwards():
        code = frame.f_code
        if code.co_argcount and frames.code_owner(code.co_filename) == frames.USER:
            context = frame.f_locals.get(code.co_varnames[0])
            if issubclass(type(context), private_autograd.FunctionContext):
                backward = inspect.unwrap(private_autograd.backward_of(context)).__code__
                last = max(line for *_, line in backward.co_lines() if line)
                return Origin("function", frames.location((backward, last)))
    return None
