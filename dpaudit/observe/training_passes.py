"""Decides whether a pass over a DataLoader is training or evaluation.

A pass is a training pass, and has ``LoaderPass.trained`` set, once a batch that it delivered with gradients enabled
is trained on. Batches are not followed through the script's code, so that is told from the order of events:

- ``ForwardSources`` names the passes whose batch is in the forward that starts now. It prefers to name too few,
  because its caller counts the samples that each model saw.
- ``BackwardSources`` names all passes that may have gone into a backward. It prefers to name too many, because its
  caller must replay every batch that matters.
"""

from collections import Counter
from collections.abc import Container, Hashable, Mapping

import torch

from dpaudit.observe.loaders import LoaderPass


class ForwardSources:
    """The pass that delivered the latest batch, those that are zipped with it, and the loop that it is read in."""

    def __init__(self) -> None:
        self._unused: Counter[LoaderPass] = Counter()  # batches delivered since a model last ran
        self._sources: list[LoaderPass] = []

    def delivered(
        self, latest: LoaderPass, lines: Mapping[LoaderPass, Hashable], loops: Container[LoaderPass] = ()
    ) -> None:
        """Note a batch of ``latest``. ``lines`` has the recent passes, each with the line that reads it.

        ``loops`` are those that a ``for`` statement reads.
        """
        self._unused = Counter({other: self._unused[other] + (other is latest) for other in lines})
        # Loaders that are zipped advance together, at one line.
        self._sources = [
            other
            for other, line in lines.items()
            if torch.is_grad_enabled()
            and (other.is_open or other is latest)
            and self._unused[other] == self._unused[latest]
            and line == lines.get(latest)
        ]
        if self._sources and latest not in loops:  # `next(noise)` adds to the batch of the loop around it
            waiting = (other for other in lines if other in loops and other.is_open and self._unused[other] == 1)
            self._sources += [other for other in waiting if other not in self._sources]

    def model_ran(self) -> None:
        """Note that the batches delivered so far have been used."""
        self._unused.clear()

    def feeding(self) -> list[LoaderPass]:
        """Return the passes that a forward made now is taken to feed on."""
        return [source for source in self._sources if source.is_open or source.trained]

    def stepped(self) -> None:
        """Mark the feeding passes as training passes, at an optimizer step."""
        for source in self.feeding():
            source.trained = True


class BackwardSources:
    """The passes that have delivered a batch since the last backward."""

    def __init__(self) -> None:
        self._sources: dict[LoaderPass, None] = {}  # ordered by their latest batch

    def delivered(self, latest: LoaderPass) -> None:
        """Note a batch of ``latest``."""
        if torch.is_grad_enabled():
            self._sources.pop(latest, None)
            self._sources[latest] = None

    def evaluated(self) -> None:
        """Note a model call without gradients. Passes that have ended by then trained nothing."""
        self._sources = {source: None for source in self._sources if source.is_open or source.batches == 1}

    def backward(self) -> list[LoaderPass]:
        """Mark and return the passes that this backward trains on, the latest last."""
        sources, self._sources = list(self._sources), {}
        for source in sources:
            # A prefetcher meets the end of a short pass before the script has its first batch.
            source.trained |= source.is_open or (source is sources[-1] and source.batches <= 2)
        return [source for source in sources if source.trained]
