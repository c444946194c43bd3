"""Finds out whether the constant that a script divides its loss by is its fixed number of processes. No torch.

``loss / n`` under DDP is a fault if ``n`` counts the processes, and ``(a + b) / 2`` is none, also on two of them. So a
solo run sets to 1 the *variables* that hold this number as the script starts its processes (``variables.py``). If one
variable changes both the size of the process group and the divisor, they are the same thing.
"""

from dataclasses import replace

from dpaudit.compare.evidence import Constant, Evidence
from dpaudit.compare.solo.metrics import Run
from dpaudit.compare.solo.task import CountTask, Observed, Task

MOST_VARIABLES = 4  # that are tried one by one, each in a run of its own


def settled(evidence: Evidence, run: Run) -> Evidence:
    """Return the evidence with the meaning of the loss's divisor, as far as it can be measured."""
    constants = evidence.constants
    if constants.loss_divisor is None or evidence.gradients or not evidence.equal_steps:
        return evidence
    is_count = _is_process_count(constants.loss_divisor, evidence.believed_ranks, run)
    return replace(evidence, constants=replace(constants, is_loss_divisor_the_count=is_count))


def _is_process_count(division: Constant, count: int, run: Run) -> bool | None:
    """Return whether the division follows the size of the process group, or None if that stays unknown."""

    def observe(*variables: int | None) -> list[Observed]:
        tasks = (Task(most_steps=0, count=CountTask(count, division.location, variable)) for variable in variables)
        return [outcome.observed for outcome in run(*tasks)]

    (with_all,) = observe(None)
    if with_all.world_size != 1:
        return None
    if count in with_all.divisors:
        return None if 1 in with_all.divisors else False
    if 1 not in with_all.divisors or with_all.variables > MOST_VARIABLES:
        return None
    with_each = observe(*range(with_all.variables)) if with_all.variables > 1 else [with_all]
    follows = any(each.world_size == 1 and 1 in each.divisors and count not in each.divisors for each in with_each)
    return True if follows else None
