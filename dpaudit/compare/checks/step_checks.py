"""Runs the checks of one optimizer step in the order of their causes: state, parameters, gradients, settings, update.

After each check the reference takes the ranks' values. So every check starts from equal inputs, a fault shows in
one check only, and rounding does not add up over the steps.
"""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from dpaudit.compare.checks import model_state, pooled_gradients, trained_parameters, unequal_work, updates
from dpaudit.compare.checks.gradients import GradientCheck
from dpaudit.compare.checks.losses import Losses
from dpaudit.compare.checks.origin import Trace
from dpaudit.compare.checks.rounding import Rounding
from dpaudit.compare.events import step_facts, tensor_files, weights
from dpaudit.compare.events.step_facts import StepFacts
from dpaudit.compare.events.weights import Models, Tensors
from dpaudit.compare.evidence import (
    ComparedStep,
    Evidence,
    GradientGap,
    Origin,
    Pair,
    Record,
    Sharding,
    SplitByHand,
    StateGap,
    TrainedGap,
    UnequalStep,
    UpdateGap,
)
from dpaudit.compare.reference import last_writer
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.compare.reference.settings import with_settings
from dpaudit.core import tolerances
from dpaudit.observe.optimizers import hyperparameters
from dpaudit.report.records import Location, Step


class StepResult(NamedTuple):
    """What the checks before an optimizer step found."""

    records: tuple[Record, ...]
    can_go_on: bool  # False if the runs have parted for good


@dataclass(frozen=True)
class _OpenStep:
    """What ``before_step`` leaves for ``after_step``."""

    parameters: Tensors
    values: Tensors  # copies from before the step
    rounding: float
    optimizer_at: Location | None
    stepped_at: Location | None


class StepChecks:
    """Compares the reference's optimizer steps with the ranks', and keeps its tensors equal to theirs."""

    def __init__(self, state: ReplayState, models: Models, losses: Losses) -> None:
        self._state, self._models, self._losses = state, models, losses
        self._open_step: _OpenStep | None = None
        self._settings = ExitStack()  # restores the reference's own settings after the step
        self._peaks: dict[tuple[str, ...], float] = {}  # the recent largest norm of each optimizer's gradient
        self._steps: Counter[tuple[str, ...]] = Counter()  # of each optimizer, by its parameters
        self._synchronised_at = 0  # the first moment since the state was last given the ranks' values
        self._sent: Tensors = {}  # those values
        self._order: tuple[int, ...] | None = None  # of the samples in that window
        self._rounding = Rounding()
        self._outcomes: set[type] = set()  # the kinds that the parts of this step have had
        self._evaluated: set[str] = set()  # state that was written since then, and used in an evaluation

    def on_evaluation(self, model: nn.Module) -> None:
        """Note which of this model's tensors are evaluated before they could be given the ranks' values."""
        for name, tensor in self._models.within([model], self._models.tensors()).items():
            if (write := last_writer.of(tensor)) and write.moment >= self._synchronised_at:
                self._evaluated.add(name)

    def take_evaluated_state(self) -> set[str]:
        """Return the names that ``on_evaluation`` has noted in this window, and forget them."""
        evaluated, self._evaluated = self._evaluated, set()
        return evaluated

    def compare_state(self, tensors: Tensors, rounding: float) -> StateGap | UnequalStep | None:
        """Compare what either run has changed since the last step. The reference then takes the ranks' values."""
        state = self._state
        if not (events := state.tape.take("state")):
            return None
        sent = state.shards.joined(events, tensors)
        all_sketches = (item for event in reversed(events) for item in event.facts.items())  # so that rank 0's count
        sketches = {name: sketch for name, sketch in all_sketches if name not in state.shards.cuts}
        orders = [order for order in (self._order, state.batch.layout.order) if order]
        ranks = model_state.RankState(sent, self._sent, sketches, orders)
        self._sent, self._order = sent, state.batch.layout.order
        compared = {name: tensor for name, tensor in tensors.items() if name not in self._models.statistics}
        gap = model_state.compare(compared, ranks, rounding, state.step, self._synchronised_at)
        weights.write(tensors, sent)
        self._synchronised_at = state.moment + 1
        return UnequalStep(state.step, reason) if gap and (reason := state.why_unequal) else gap

    def before_step(self, optimizer: Optimizer, reference: StepFacts, trace: Trace) -> StepResult:
        """Compare all that goes into this step, and give the reference the ranks' state, gradients and settings."""
        state, tensors = self._state, self._models.tensors()
        state.shards.by_hand.correct_cuts(tensors)
        events = state.tape.take("step")
        ranks: list[StepFacts] = [event.facts for event in events]
        rounding = max(facts.rounding for facts in (reference, *ranks))
        records: list[Record | None] = [unequal_work.shared_draws(state, ranks), self.compare_state(tensors, rounding)]

        trained = self._models.trained(optimizer, tensors)
        if (ours := state.shards.open_step(optimizer, trained, tensors, state.tape.take("loose"))) is None:
            return _result([*records, SplitByHand()], can_go_on=False)
        ranks = self._with_whole_tensors(ranks, reference)
        records.append(self._sharding(ranks[0]))
        is_split = state.is_pipelined or not all(trained_parameters.are_same(ranks[0], facts) for facts in ranks)
        theirs = tuple(dict.fromkeys(name for facts in (ranks if is_split else ranks[:1]) for name in facts.trained))
        is_shared_out = state.is_pipelined or sum(len(facts.trained) for facts in ranks) == len(theirs)
        if is_split and not (is_shared_out and set(theirs) == set(ours)):
            return _result([*records, SplitByHand()], can_go_on=False)
        matching = trained_parameters.match(theirs, ours, tensors, state.step, reference.optimizer_at)
        if not matching.can_go_on:
            return _result([*records, matching.gap], can_go_on=False)
        if matching.gap:  # what the ranks do not train must not move
            weights.write_gradients({name: ours[name] for name in matching.gap.only_one}, {})
        parameters = matching.parameters
        grouping = trained_parameters.compare_groups(
            ranks[0].groups, step_facts.groups_of(optimizer, parameters), parameters, state.step, reference.optimizer_at
        )
        records += [matching.gap, grouping.gap]

        rank_gradients = state.shards.joined(events, parameters)
        rank_gradients = pooled_gradients.pooled(events, rank_gradients, parameters)
        check = GradientCheck(state, reference, ranks, trace, tensors, tuple(parameters), rounding)
        outcome, norms = self._compare_gradients(check, rank_gradients, parameters, grouping.gap)
        weights.write_gradients(parameters, rank_gradients)
        if not reference.continues:
            self._outcomes = set()
            self._losses.add(reference.loss, [facts.loss for facts in ranks], sum(state.batch.layout.sizes))

        settings, rank_settings = hyperparameters(optimizer), ranks[0].settings
        self._steps[theirs] += 1
        records += [outcome, updates.rates(ranks[0], reference, settings, state, self._steps[theirs])]
        records += updates.compare_settings(ranks[0], reference, settings, state.step)
        differing = {
            key: rank_settings[key] for key, value in settings.items() if rank_settings.get(key, value) != value
        }
        self._settings.enter_context(with_settings(optimizer, differing))

        values = tensor_files.snapshot(weights.read(parameters), state.folder.path)
        self._open_step = _OpenStep(
            parameters, values, rounding, reference.optimizer_at, step_facts.line_of_step(reference)
        )
        rates = Pair(rank_settings.get((0, "lr"), math.nan), settings.get((0, "lr"), math.nan))
        point = Step(state.step, _finite(check.loss), _finite(norms), _finite(rates), isinstance(outcome, GradientGap))
        if type(outcome) in self._outcomes:  # a step counts once, however many parts it has
            records = [record for record in records if record is not outcome]
        self._outcomes.add(type(outcome))
        records.append(ComparedStep(point, frozenset(rank_gradients), grouping.is_regrouped, reference.continues))
        return _result(records, can_go_on=True)

    def _with_whole_tensors(self, ranks: list[StepFacts], reference: StepFacts) -> list[StepFacts]:
        """Return the ranks' facts in terms of whole tensors. Copying gradients to a flat shard counts as an edit."""
        ranks = self._state.shards.as_whole(ranks)
        if not self._state.shards.has_flat_shards:
            return ranks
        return [
            replace(facts, edits=facts.edits or [Origin("edit", step_facts.line_of_step(reference))]) for facts in ranks
        ]

    def _sharding(self, first: StepFacts) -> Sharding | None:
        state = self._state
        is_tensor_parallel = any(len(group) > 1 for group in state.batch.groups.values())
        if state.shards.cuts and is_tensor_parallel:
            return Sharding(is_tensor_parallel, "cut")
        if state.shards.cuts or state.shards.has_flat_shards:
            return Sharding(False, "flat")
        return Sharding(is_tensor_parallel) if first.is_sharded else None

    def _compare_gradients(
        self, check: GradientCheck, rank_gradients: Tensors, parameters: Tensors, frozen: TrainedGap | None
    ) -> tuple[Record, Pair]:
        """Return the outcome, and the norms of the whole gradients. Parameters that one run froze are left out."""
        left_out = {*frozen.only_many, *frozen.only_one} if frozen else set()
        ours = weights.gradients({name: tensor for name, tensor in parameters.items() if name not in left_out})
        theirs = {name: value for name, value in rank_gradients.items() if name in parameters and name not in left_out}
        peak = self._peaks.get(check.trained, 0.0)
        outcome, norms = check.compare(theirs, ours, peak, self._rounding)
        self._peaks[check.trained] = max(peak * tolerances.PEAK_DECAY, norms.one_device)
        return outcome, norms

    def after_step(self, evidence: Evidence) -> UpdateGap | None:
        """Compare what the step did to the weights, and give the reference the ranks' weights."""
        self._settings.close()
        step, self._open_step = self._open_step, None
        assert step is not None
        theirs = self._state.shards.joined(self._state.tape.take("weights"), step.parameters)
        self._state.shards.close_step()
        difference = updates.compare_updates(theirs, weights.read(step.parameters), step.values, step.rounding)
        # If the ranks train more parameters than the reference does, it needs those too.
        weights.write({**self._models.tensors(), **step.parameters} if evidence.trained else step.parameters, theirs)
        if difference is None:
            return None
        place = step.optimizer_at if evidence.is_regrouped else step.stepped_at
        return UpdateGap(self._state.step, tuple(difference.names), difference.norms, place, tuple(step.parameters))


def _result(records: Iterable[Record | None], can_go_on: bool) -> StepResult:
    return StepResult(tuple(record for record in records if record is not None), can_go_on)


def _finite(pair: Pair) -> tuple[float | None, ...]:
    return tuple(value if math.isfinite(value) else None for value in pair)
