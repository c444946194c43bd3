"""Works out the gradient of an optimizer that reduces the ranks' gradients inside its step, as distributed Muon does.

Until that step each rank has the gradient of its own batch, so none of them alone is to equal one device's. What the
optimizer then really makes of them shows in the comparison of the update.
"""

from collections.abc import Sequence

from torch import Tensor

from dpaudit.compare.events import weights
from dpaudit.compare.events.shards import Spare
from dpaudit.compare.events.tape import Event
from dpaudit.compare.events.weights import Tensors
from dpaudit.core import numerics
from dpaudit.core.torch_private import dispatcher as private_dispatcher


def pooled(events: Sequence[Event], first: dict[str, Tensor], parameters: Tensors) -> dict[str, Tensor]:
    """Return the mean or the sum of the gradients in the ranks' step ``events``, if their optimizer reduces them.

    Otherwise return ``first``, the gradients that usually stand for all ranks. ``parameters`` are the reference's.
    """
    if len(events) < 2 or not all(event.facts.reduction_in_step for event in events):
        return first
    with private_dispatcher.unobserved():
        totals, differ = dict(first), False
        for event in events[1:]:
            spares = {name: value.values for name, value in event.value.items() if isinstance(value, Spare)}
            if not (spares.keys() >= first.keys() and all(_can_add(spares[name], first[name]) for name in first)):
                return first
            differ = differ or not all(spares[name].equal(first[name]) for name in first)
            totals = {name: total + spares[name] for name, total in totals.items()}
        if not differ:  # they were averaged before, and the step reduces something else, such as a norm
            return first
        # After a sum the optimizer may divide, unless the script has divided its loss.
        ours = [gradient.to_dense() for gradient in weights.gradients(parameters).values()]
        excess = numerics.norm(list(totals.values())) / (numerics.norm(ours) or 1.0)
        is_sum = events[0].facts.reduction_in_step != "AVG" and excess**2 < len(events)
        return totals if is_sum else {name: total / len(events) for name, total in totals.items()}


def _can_add(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and not (first.is_sparse or second.is_sparse)
