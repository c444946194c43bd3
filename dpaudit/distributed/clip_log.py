"""Records the norms by which torch clips the gradients of a model of which each rank holds a part."""

from collections import Counter, deque

import torch

from dpaudit.core import frames
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.distributed import weight_log
from dpaudit.distributed.evidence import Clip

MAX_CLIPS = 32


class ClipLog:
    """The latest sampled calls of ``clip_grad_norm_``."""

    def __init__(self) -> None:
        self._calls: Counter[frames.Site] = Counter()
        self._seen: deque[Clip] = deque(maxlen=MAX_CLIPS)

    def clipped(self, model: str, limit: float, norm: torch.Tensor) -> None:
        """Record a call. A norm that is a DTensor is left out, since torch reduces it over its mesh when it is used."""
        if not private_tensors.has_readable_values(norm):
            return
        self._calls[site := frames.current_site()] += 1
        if weight_log.is_due(self._calls[site]):
            with private_dispatcher.unobserved():
                value, max_norm = weight_log.short(float(norm)), weight_log.short(float(limit))
            self._seen.append(Clip(model, frames.location(site), self._calls[site], value, 0 < max_norm < value))

    def evidence(self) -> tuple[Clip, ...]:
        return tuple(self._seen)
