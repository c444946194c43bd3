"""Lets the reference evaluate with BatchNorm statistics that the ranks have averaged.

The reference's running statistics are rank 0's. A script may average them over the ranks before it evaluates, which one
device cannot do. An average lies among the ranks' own values. Anything further off, such as their sum, is left to show
in the metrics.
"""

from dpaudit.compare.events import weights
from dpaudit.compare.events.tape import Reader
from dpaudit.compare.events.weights import EVALUATED_STATISTICS, OWN_STATISTICS, Tensors
from dpaudit.core import numerics
from dpaudit.core.torch_private import dispatcher as private_dispatcher


class RunningStatistics:
    """Knows how far apart the ranks' running statistics were at the latest step."""

    def __init__(self, tape: Reader) -> None:
        self._tape = tape
        self._of_ranks: list[Tensors] = []

    def before_step(self) -> None:
        """Keep each rank's own statistics."""
        self._of_ranks = [event.value for event in self._tape.take(OWN_STATISTICS)]

    def on_evaluation(self, ours: Tensors) -> None:
        """Give one model's statistics the values that rank 0 evaluates with, if those lie among the ranks' own."""
        for event in self._tape.take((EVALUATED_STATISTICS, min(ours, default="")), rank=0):
            theirs = event.value
            spread = max((_distance(other, self._of_ranks[0], ours) for other in self._of_ranks[1:]), default=0.0)
            if _distance(theirs, weights.read(ours), ours) <= spread:
                weights.write(ours, theirs)


def _distance(first: Tensors, second: Tensors, names: Tensors) -> float:
    """Return the distance over the tensors of these names that both have."""
    with private_dispatcher.unobserved():
        pairs = [(first[name], second[name]) for name in names if name in first and name in second]
        alike = (map(weights.on_host, pair) for pair in pairs if pair[0].shape == pair[1].shape)
        return numerics.norm([numerics.distance(*pair) for pair in alike])
