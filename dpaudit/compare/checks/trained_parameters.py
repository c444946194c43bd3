"""Compares which parameters the two runs train, and in which of the optimizer's groups."""

from collections.abc import Sequence
from typing import NamedTuple

from dpaudit.compare.events.step_facts import ParameterGroups, StepFacts
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.evidence import TrainedGap
from dpaudit.compare.reference import last_writer
from dpaudit.report.records import Location


class Matching(NamedTuple):
    """The reference's parameters paired with those that the ranks train."""

    parameters: Tensors  # those that both train, by the ranks' names
    gap: TrainedGap | None = None
    can_go_on: bool = True


def are_same(first: StepFacts, other: StepFacts) -> bool:
    """Return whether two ranks train the same parameters, by their names or else by their values.

    The names differ if only one rank has put the model into another module, such as the one that keeps its average.
    """
    norms = [[facts.norms.get(name) for name in facts.trained] for facts in (first, other)]
    return first.trained == other.trained or (norms[0] == norms[1] and any(norms[0]))


def match(theirs: Sequence[str], ours: Tensors, tensors: Tensors, step: int, made_at: Location | None) -> Matching:
    """Pair the names in the ranks' optimizer with the parameters in ours, which was ``made_at`` this line.

    ``tensors`` are all of the reference's weights and buffers.
    """
    if len(theirs) == len(ours) and set(theirs) != set(ours):
        their_endings, our_endings = ([name.rpartition(".")[2] for name in names] for names in (theirs, ours))
        untrained = tensors.keys() - ours.keys()
        if their_endings == our_endings and untrained.isdisjoint(theirs):
            # A wrapper of the script's own has renamed them.
            return Matching(dict(zip(theirs, ours.values(), strict=True)))
    only_many = tuple(name for name in theirs if name not in ours)
    only_one = tuple(name for name in ours if name not in theirs)
    gap = TrainedGap(step, only_many, only_one, made_at) if only_many or only_one else None
    shared = {name: ours[name] for name in theirs if name in ours}
    # The ranks may have weights that one device has no place for, as when a tie is broken.
    has_places = all(name in tensors for name in only_many)
    is_empty = not (ours or theirs)  # a step on meta tensors has no values in either run
    return Matching(shared, gap, has_places and (bool(shared) or is_empty))


class Grouping(NamedTuple):
    """How the optimizers' parameter groups compare."""

    is_regrouped: bool
    gap: TrainedGap | None  # the parameters that are frozen in one run only


def compare_groups(
    theirs: ParameterGroups, ours: ParameterGroups, parameters: Tensors, step: int, made_at: Location | None
) -> Grouping:
    """Return whether a parameter is in another group, or frozen in one run only."""
    moved = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
    only_many = tuple(name for name in moved if ours[name] is None)
    only_one = tuple(name for name in moved if theirs[name] is None)
    if not (only_many or only_one):
        return Grouping(bool(moved), None)
    place = made_at
    if only_many:
        write = last_writer.of(frozen := parameters[only_many[0]])
        if write and write.operation in last_writer.FREEZES:
            place = last_writer.place(frozen)
    return Grouping(True, TrainedGap(step, only_many, only_one, place))
