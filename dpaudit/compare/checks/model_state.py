"""Compares the buffers and weights that the script has changed outside the optimizer, such as an EMA or a queue."""

import math
from collections.abc import Mapping

from dpaudit.compare.checks import differences
from dpaudit.compare.events import weights
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.evidence import Pair, StateGap
from dpaudit.compare.reference import last_writer
from dpaudit.core import tolerances


def compare(
    tensors: Tensors, sent: Tensors, rank_norms: Mapping[str, float], rounding: float, step: int, synchronised_at: int
) -> StateGap | None:
    """Return the gap between the reference's ``tensors`` and the ranks', if there is one.

    The ranks have ``sent`` the values of those that changed, and only norms of the rest. ``synchronised_at`` is the
    first moment since the reference last took the ranks' values.
    """
    values = weights.read(tensors)
    norms, allowed = weights.norms(values), tolerances.half_the_digits(rounding)

    def differs(name: str) -> bool:
        write = last_writer.of(tensors[name])
        if write and write.is_draw and write.moment >= synchronised_at > 0:
            return False  # it has been initialised anew, as for another fold
        if name not in sent:
            both = rank_norms[name], norms[name]
            return not math.isclose(*both, rel_tol=allowed) and not any(map(math.isnan, both))
        difference = differences.difference({name: sent[name]}, {name: values[name]}, rounding)
        return bool(difference.names) and not differences.is_reordered(sent[name], values[name], allowed)

    if not (names := tuple(name for name in values if name in rank_norms and differs(name))):
        return None
    first = names[0]
    return StateGap(step, names, Pair(rank_norms[first], norms[first]), last_writer.place(tensors[first]))
