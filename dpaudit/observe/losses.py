"""How many terms a loss function covered, and the weight that backward then gave them."""

import math
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from dpaudit.core import frames
from dpaudit.core.torch_private import distributed as private
from dpaudit.core.torch_private import ops
from dpaudit.distributed.ddp import DdpObserver, Shield
from dpaudit.distributed.evidence import Loss

MOST_LOSSES = 64
MOST_TURNS = 4  # calls from one line in one step


class Losses:
    def __init__(self, shield: Shield) -> None:
        self._shield = shield
        self._seen: deque[Loss] = deque(maxlen=MOST_LOSSES)
        self._step: Hashable = None
        self._turns: Counter[frames.Site] = Counter()
        self._calls: Counter[Hashable] = Counter()  # by forward and line

    def computed(
        self, replica: DdpObserver, function: str, reduction: int, args: tuple[Any, ...], result: Any, short_batch: bool
    ) -> None:
        site = frames.current_site()
        if self._step != (step := (replica.name, replica.syncs)):
            self._step, self._turns, self._calls = step, Counter(), Counter()
        turn, forward = self._turns[site], (replica.forwards, site)
        self._turns[site] += 1
        if turn >= MOST_TURNS:
            return
        calls = self._calls
        calls[forward] += 1
        with ops.unobserved():
            sizes = _term_sizes(function, args)
            count = float(args[0].numel() if sizes is None else sizes.sum())
        loss = Loss(replica.name, function, frames.location(site), replica.syncs + 1, turn, count, None, short_batch)

        def weigh(gradients: tuple[torch.Tensor | None, ...]) -> None:
            hook.remove()
            if (gradient := gradients[0]) is None or not private.is_plain(gradient):
                return
            with ops.unobserved():
                terms, share = _weigh(gradient, reduction, sizes, count)
            # Calls in a loop, one for each sample perhaps, may be meant to count alike whatever their sizes.
            known = calls[forward] == 1 and share is not None and math.isfinite(share)
            self._seen.append(replace(loss, count=terms, share=share if known else None))

        hook = result.grad_fn.register_prehook(self._shield(weigh))

    def evidence(self) -> tuple[Loss, ...]:
        return tuple(self._seen)


def _term_sizes(function: str, args: tuple[Any, ...]) -> torch.Tensor | None:
    """What each term adds to the divisor of a mean. None where every element of the input adds one."""
    if function not in ("cross_entropy", "nll_loss"):
        return None
    scores, target, class_weights, _, ignored = args[:5]
    if target.is_floating_point():
        return torch.ones_like(scores.select(min(1, scores.ndim - 1), 0), dtype=torch.float32)
    kept = target != ignored
    return kept.float() if class_weights is None else class_weights[target.long() * kept].float() * kept


def _weigh(
    gradient: torch.Tensor, reduction: int, sizes: torch.Tensor | None, count: float
) -> tuple[float, float | None]:
    """The number of terms that count, and the sum of their weights if those are all alike."""
    if reduction != private.NO_REDUCTION:
        return count, abs(float(gradient)) * (count if reduction == private.SUM else 1)
    sizes = torch.ones_like(gradient, dtype=torch.float32) if sizes is None else sizes.reshape(gradient.shape)
    active = (gradient != 0) & (sizes != 0)
    weights, count = gradient[active].abs().float(), float(sizes[active].sum())
    alike = len(weights) and float(weights.max()) <= 1.001 * float(weights.min())
    return count, float(weights[0]) * count if alike else None
