"""Keeps chance from becoming a finding, where forward draws numbers that the audit cannot fix.

Every forward starts from the same RNG state. A replica that draws as many numbers as one device, as for dropping a
layer, gets the same ones. One that draws for each sample, as for a mask, gives its samples other numbers.
"""

from dpaudit.dp.audit_state import AuditState
from dpaudit.dp.evidence import Output

_REASON = "forward draws random numbers that cannot be matched across chunks"


def leave_losses_undecided(audit: AuditState) -> None:
    """Withdraw the relation of each number that is no mean or sum, if the replicas' draws were not one device's."""
    split = audit.split
    losses = [output for output in split.outputs if output.is_scalar and output.relation in ("reduced", "max", "min")]
    if losses and not audit.experiment.draws_match(split.run):
        audit.leave_undecided(losses, _REASON, "limit")


def leave_values_undecided(audit: AuditState) -> bool:
    """Leave the wrong outputs undecided if other draws can account for all of them. Returns whether they can."""
    experiment, split = audit.experiment, audit.split
    wrong = [output for output in split.outputs if output.relation == "different"]
    if not wrong or experiment.draws_match(split.run) or audit.independent is False:
        return False
    if not all(_has_plausible_shapes(output, experiment.dim) for output in wrong):
        return False
    if audit.independent:
        audit.leave_undecided(wrong, f"{_REASON}; samples were found not to affect each other", "limit")
    else:
        audit.leave_undecided(wrong, f"{_REASON}; draw them with torch, or audit the model with them switched off")
    return True


def _has_plausible_shapes(output: Output, dim: int) -> bool:
    """Return whether the replicas' shapes are right, except for a number of rows that a random mask may decide."""
    if output.axis is not None or output.whole in output.parts:
        return True
    shapes = [part and part.shape for part in (output.whole, *output.parts)]
    others = {shape and (shape[: dim % len(shape)], shape[dim % len(shape) + 1 :]) for shape in shapes}
    return all(others) and len(others) == 1
