"""Records how many terms each loss covered, and the weight that backward then gave them."""

import math
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import replace

import torch

from dpaudit.core import frames, tolerances
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.distributed.evidence import Loss
from dpaudit.distributed.models import ModelObserver
from dpaudit.observe.losses import LossCall
from dpaudit.observe.uses import Guard

MAX_LOSSES = 64
MAX_TURNS = 4  # calls from one line in one step


class LossLog:
    """The latest sampled calls of torch's loss functions."""

    def __init__(self, guarded: Guard) -> None:
        self._guarded = guarded
        self._seen: deque[Loss] = deque(maxlen=MAX_LOSSES)
        self._step: Hashable = None
        self._turns: Counter[frames.Site] = Counter()
        self._calls: Counter[Hashable] = Counter()  # by forward and line

    def computed(self, observer: ModelObserver, call: LossCall, short_batch: bool) -> None:
        """Count a loss's terms, and hook its ``grad_fn`` to record it once backward shows their weight."""
        site = frames.current_site()
        if self._step != (step := (observer.name, observer.syncs)):
            self._step, self._turns, self._calls = step, Counter(), Counter()
        turn, forward = self._turns[site], (observer.forwards, site)
        self._turns[site] += 1
        if turn >= MAX_TURNS:
            return
        calls = self._calls
        calls[forward] += 1
        with private_dispatcher.unobserved():
            sizes = call.term_sizes()
            count = float(call.args[0].numel() if sizes is None else sizes.sum())
        loss = Loss(
            observer.name, call.function, frames.location(site), observer.syncs + 1, turn, count, None, short_batch
        )

        reduction = call.reduction  # the hook must not keep the result alive

        def weigh(gradients: tuple[torch.Tensor | None, ...]) -> None:
            hook.remove()
            if (gradient := gradients[0]) is None or not private_tensors.has_readable_values(gradient):
                return
            with private_dispatcher.unobserved():
                terms, share = _weigh(gradient, reduction, sizes, count)
            # Calls in a loop, one for each sample perhaps, may be meant to count alike whatever their sizes.
            known = calls[forward] == 1 and share is not None and math.isfinite(share)
            self._seen.append(replace(loss, count=terms, share=share if known else None))

        if node := call.result.grad_fn:
            hook = node.register_prehook(self._guarded(weigh))

    def evidence(self) -> tuple[Loss, ...]:
        return tuple(self._seen)


def _weigh(
    gradient: torch.Tensor, reduction: str, sizes: torch.Tensor | None, count: float
) -> tuple[float, float | None]:
    """Return the number of terms that count, and the sum of their weights if those are all alike."""
    if reduction != "none":
        return count, abs(float(gradient)) * (count if reduction == "sum" else 1)
    sizes = torch.ones_like(gradient, dtype=torch.float32) if sizes is None else sizes.reshape(gradient.shape)
    active = (gradient != 0) & (sizes != 0)
    weights, count = gradient[active].abs().float(), float(sizes[active].sum())
    alike = len(weights) and float(weights.max()) <= tolerances.TERM_WEIGHT_SPREAD * float(weights.min())
    return count, float(weights[0]) * count if alike else None
