"""Records digests of the random numbers that are drawn for each sample in the first steps."""

from typing import NamedTuple

import torch

from dpaudit.core import frames
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.distributed.evidence import RandomDraw
from dpaudit.distributed.models import ModelObserver
from dpaudit.distributed.pass_log import PassLog
from dpaudit.observe import digests
from dpaudit.report.records import Location

STEPS = 4
MAX_DRAWS = 512  # looked at
MAX_KEPT = 16  # in one step


class _Drawn(NamedTuple):
    site: frames.Site
    shape: torch.Size
    digest: int
    is_mask: bool


class DrawLog:
    """Collects the draws of a step, and at its end keeps those that have a row for each sample."""

    def __init__(self) -> None:
        self.steps = 0
        self._looked_at = 0
        self._seeded_at: Location | None = None
        self._pending: dict[tuple[frames.Site, str], _Drawn] = {}
        self._records: list[RandomDraw] = []

    @property
    def is_done(self) -> bool:
        """Whether enough was seen, so that the observer of draws can be removed."""
        return self.steps >= STEPS or self._looked_at >= MAX_DRAWS

    def seeded(self) -> None:
        """Note the line that is setting the RNG state."""
        if not private_autograd.in_backward():  # a checkpoint restores the state to repeat its draws
            self._seeded_at = frames.here()

    def drew(self, name: str, drawn: torch.Tensor, in_forward: bool) -> None:
        """Take a digest of a draw, if it is this line's first with this operator in the step."""
        if (
            name == "randperm"
            or private_autograd.in_backward()
            or not (private_tensors.has_readable_values(drawn) and drawn.ndim)
        ):
            return
        if (site := frames.current_site(), name) in self._pending or drawn.numel() < 2:
            return
        self._looked_at += 1
        # Stochastic depth may compare a number for each sample with a threshold.
        drops_paths = in_forward and name == "uniform_" and drawn.ndim > 1 and drawn.numel() == len(drawn)
        with private_dispatcher.unobserved():
            self._pending[site, name] = _Drawn(
                site, drawn.shape, digests.digest(drawn), name == "bernoulli_" or drops_paths
            )

    def stepped(self, model: ModelObserver, feeding: list[PassLog]) -> None:
        """Keep the step's draws that have a row for each sample. One that is shaped like a weight may be for that."""
        pending, self._pending = self._pending, {}
        self.steps += 1
        sizes = {model.samples, *(log.batch_size for log in feeding)}
        weights = {parameter.shape for parameter in model.trainable()}
        for drawn in pending.values():
            if sizes == {drawn.shape[0]} and drawn.shape not in weights and len(self._records) < self.steps * MAX_KEPT:
                location, shape = frames.location(drawn.site), tuple(drawn.shape)
                self._records.append(
                    RandomDraw(model.name, location, self.steps, shape, drawn.digest, drawn.is_mask, self._seeded_at)
                )

    def evidence(self) -> tuple[RandomDraw, ...]:
        return tuple(self._records)
