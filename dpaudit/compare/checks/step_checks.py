"""The reference's comparisons at a step, in the order of their causes: state, gradient, settings, update."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import fmean

from torch import nn
from torch.optim import Optimizer

from dpaudit.compare.checks import differences
from dpaudit.compare.checks.losses import Losses
from dpaudit.compare.checks.origin import Trace
from dpaudit.compare.events import shards, step_facts, weights
from dpaudit.compare.events.lines import here
from dpaudit.compare.events.rng import HostRandomness, Token
from dpaudit.compare.events.step_facts import Settings, StepFacts
from dpaudit.compare.events.weights import Models, Tensors
from dpaudit.compare.evidence import (
    CHANCE,
    NOT_FINITE,
    GradientGap,
    Origin,
    Pair,
    SettingGap,
    SharedDraws,
    TensorGap,
    TrainedGap,
    note,
)
from dpaudit.compare.reference import last_writer
from dpaudit.compare.reference.replay_state import Feed
from dpaudit.core import numerics
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.report.records import Location, Step

OTHER_ACCUMULATION = "one device accumulates another number of batches in a step than the ranks do"
OTHER_BATCHES = "one device passes over another number of batches than the ranks do"


class Rungs:
    def __init__(self, feed: Feed, models: Models, losses: Losses) -> None:
        self._feed, self._models, self._evidence = feed, models, feed.evidence
        self._trained: Tensors = {}
        self._before: Tensors = {}
        self._frozen: set[str] = set()  # in one run only
        self._settings = ExitStack()
        self._peaks: dict[tuple[str, ...], float] = {}  # of each optimizer's gradient
        self._rounding = 0.0
        self._losses = losses
        self._optimizer_at: Location | None = None
        self._synchronised = 0  # the first moment since the state was last given the ranks' values
        self._evaluated: set[str] = set()  # state that was written since then, and used in an evaluation

    def evaluating(self, model: nn.Module) -> None:
        for name, tensor in self._models.within([model], self._models.tensors()).items():
            if (stamp := last_writer.of(tensor)) and stamp.moment >= self._synchronised:
                self._evaluated.add(name)

    def has_evaluated_other_state(self) -> bool:
        """In this window, and before it could be given the ranks' values."""
        evaluated, self._evaluated = self._evaluated, set()
        return any(not evaluated.isdisjoint(gap.first.names) for gap in self._evidence.states.values())

    def compare_state(self, tensors: Tensors, rounding: float) -> None:
        """Whatever has changed since the last step, on either side. The reference then takes the ranks' values."""
        if not (events := self._feed.tape.take("state")):
            return
        sent, own = shards.joined(events, tensors), weights.read(tensors)
        their_norms = weights.norms(sent) | {name: norm for one in reversed(events) for name, norm in one.facts.items()}
        allowed, own_norms = differences.tolerance(rounding), weights.norms(own)
        found: list[str] = []
        for name in [name for name in own if name in their_norms and name not in self._models.statistics]:
            if (stamp := last_writer.of(tensors[name])) and stamp.is_draw and stamp.moment >= self._synchronised > 0:
                continue  # it has been drawn anew, as for another fold
            if name not in sent:
                norms = their_norms[name], own_norms[name]
                if not math.isclose(*norms, rel_tol=allowed) and not any(map(math.isnan, norms)):
                    found.append(name)
                continue
            apart = differences.difference({name: sent[name]}, {name: own[name]}, rounding)
            if apart.names and not differences.is_reordered(sent[name], own[name], allowed):
                found.append(name)
        if found and self._feed.unequal:
            note(self._evidence.unequal, self._feed.unequal, self._feed.step)
        elif found:
            place, norms = last_writer.place(tensors[found[0]]), Pair(their_norms[found[0]], own_norms[found[0]])
            note(self._evidence.states, place, TensorGap(self._feed.step, tuple(found), norms, place))
        weights.write(tensors, sent)
        self._synchronised = self._feed.moment + 1

    def before_step(self, optimizer: Optimizer, own: StepFacts, trace: Trace) -> bool:
        """False if the runs have parted for good."""
        feed, evidence, tensors = self._feed, self._evidence, self._models.tensors()
        events = feed.tape.take("step")
        ranks: list[StepFacts] = [event.facts for event in events]
        evidence.ranks, self._rounding = feed.tape.world, max(facts.rounding for facts in (own, *ranks))
        if ranks[0].is_sharded:
            evidence.is_sharded = True
            evidence.is_tensor_parallel = any(len(group) > 1 for group in feed.groups.values())
        if feed.is_loaded and any(facts.token not in (None, HostRandomness().token) for facts in ranks):
            feed.unequal = CHANCE
            evidence.shared_draws = evidence.shared_draws or self._shared_draws(ranks)
        if self._lead(ranks) and evidence.enlarged:
            feed.unequal = OTHER_BATCHES
        if feed.backwards != feed.expected_backwards and not feed.is_pipelined:
            feed.unequal = OTHER_ACCUMULATION
        self.compare_state(tensors, self._rounding)

        self._trained = self._models.trained(optimizer, tensors)
        trained = tuple(dict.fromkeys(name for facts in ranks for name in facts.trained))
        is_split = feed.is_pipelined or any(facts.trained != ranks[0].trained for facts in ranks)
        if is_split and not (feed.is_pipelined and set(trained) == set(self._trained)):
            self.give_up()
            return False
        if not self._train_the_same(trained, own):
            return False
        self._compare_groups(step_facts.groups_of(optimizer, self._trained), ranks[0].groups, own)
        theirs = shards.joined(events, self._trained)
        loss = Pair(fmean(facts.loss for facts in ranks), own.loss)
        self._losses.add(own.loss, [facts.loss for facts in ranks], sum(feed.rows.sizes))
        norms, differs = self._compare_gradients(theirs, loss, own, ranks, trace)
        weights.write_gradients(self._trained, theirs)

        settings = step_facts.settings_of(optimizer)
        rates = Pair(ranks[0].settings.get((0, "lr"), math.nan), settings.get((0, "lr"), math.nan))
        others = self._compare_settings(settings, own, ranks[0])
        self._settings.enter_context(differences.with_settings(optimizer, others))
        with private_dispatcher.unobserved():
            self._before = {name: value.clone() for name, value in weights.read(self._trained).items()}
        evidence.steps += 1
        evidence.parameters.update(theirs)
        evidence.plot(Step(feed.step, _finite(loss), _finite(norms), _finite(rates), differs))
        return True

    def give_up(self) -> None:
        """Each rank has a part of the model, and the parts cannot be matched with the whole."""
        self._evidence.ranks = self._feed.tape.world
        self._evidence.states.clear()
        self._evidence.is_split_by_hand = True

    def _train_the_same(self, theirs: Sequence[str], own: StepFacts) -> bool:
        ours = self._trained
        if len(theirs) == len(ours) and set(theirs) != set(ours):
            tails = [[name.rpartition(".")[2] for name in names] for names in (theirs, ours)]
            if tails[0] == tails[1] and not set(theirs) & self._models.tensors().keys() - set(ours):
                # A wrapper of the script's own renames them.
                self._trained = dict(zip(theirs, ours.values(), strict=True))
                return True
        if set(theirs) != set(ours) and not self._evidence.trained:
            only = (
                tuple(name for name in theirs if name not in ours),
                tuple(name for name in ours if name not in theirs),
            )
            self._evidence.trained = TrainedGap(self._feed.step, *only, own.optimizer_at)
        if set(theirs) - ours.keys() - self._models.tensors().keys():
            return False  # the ranks have weights that one device has no place for, as when a tie is broken
        weights.write_gradients({name: ours[name] for name in ours.keys() - set(theirs)}, {})
        self._trained = {name: ours[name] for name in theirs if name in ours}
        return bool(self._trained) or not (ours or theirs)  # a step on meta tensors has no values in either run

    def _compare_groups(self, ours: dict[str, int | None], theirs: dict[str, int | None], own: StepFacts) -> None:
        others = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
        only = [tuple(name for name in others if side[name] is None) for side in (ours, theirs)]
        self._evidence.is_regrouped |= bool(others)
        if any(only) and not self._evidence.trained:
            stamp = last_writer.of(self._trained[only[0][0]]) if only[0] else None
            froze = stamp and stamp.operation in last_writer.FREEZES
            place = last_writer.place(self._trained[only[0][0]]) if froze else own.optimizer_at
            self._evidence.trained = TrainedGap(self._feed.step, only[0], only[1], place)
        self._frozen, self._optimizer_at = {*only[0], *only[1]}, own.optimizer_at

    def _shared_draws(self, ranks: list[StepFacts]) -> SharedDraws | None:
        """All ranks drew the same since the batch came, and one device drew more: so it was for each sample."""
        tokens = [facts.token for facts in ranks if facts.token]
        if len(tokens) < 2 or (before := self._feed.token) is None or self._feed.deals:
            return None
        for name, start, own, first, *others in zip(
            Token._fields, before, HostRandomness().token, *tokens, strict=True
        ):
            if len({start, own, first}) == 3 and set(others) == {first}:
                return SharedDraws(self._feed.step, name, ranks[0].seeded_at.get(name))
        return None

    def _lead(self, ranks: list[StepFacts]) -> int:
        first, *others = (facts.position for facts in ranks)
        if first is None or self._feed.position is None or self._feed.deals or any(one != first for one in others):
            return 0
        return first - self._feed.position

    def _apart(self, ranks: list[StepFacts]) -> TensorGap | None:
        """Of what the ranks computed with. The norms are the first rank's and another's."""
        first, tensors = ranks[0].norms, self._models.tensors()
        for other in (facts.norms for facts in ranks[1:]):
            shared = [name for name in first if name in other and name in tensors]
            if names := [name for name in shared if abs(first[name] - other[name]) > 1e-6 * first[name]]:
                has_stepped = names[0] in self._trained and self._feed.step > 1
                place = here() if has_stepped else last_writer.place(tensors[names[0]])
                return TensorGap(self._feed.step, tuple(names), Pair(first[names[0]], other[names[0]]), place)
        return None

    def _compare_gradients(
        self, theirs: Tensors, loss: Pair, own: StepFacts, ranks: list[StepFacts], trace: Trace
    ) -> tuple[Pair, bool]:
        feed, evidence, key = self._feed, self._evidence, tuple(self._trained)
        compared = {name: tensor for name, tensor in self._trained.items() if name not in self._frozen}
        theirs = {name: value for name, value in theirs.items() if name in compared}
        apart = differences.difference(theirs, weights.gradients(compared), self._rounding, self._peaks.get(key, 0.0))
        self._peaks[key] = max(self._peaks.get(key, 0.0) * 0.99, apart.totals.one)
        edits = self._edits(own, ranks, apart.factor)
        is_slight = apart.factor is None and not edits and differences.is_slight(apart, self._rounding)
        if not any(map(math.isfinite, loss)):
            note(evidence.unequal, NOT_FINITE, feed.step)
            return apart.totals, False
        if not apart.names or (is_slight and math.isclose(*loss, rel_tol=max(self._rounding / 2, 2e-6))):
            evidence.equal_steps += 1
            evidence.largest = max(evidence.largest, apart.whole)
            return apart.totals, False
        if feed.unequal and (apart.factor is None or feed.unequal == OTHER_ACCUMULATION):
            note(evidence.unequal, feed.unequal, feed.step)
            return apart.totals, False
        has_other_inputs = apart.factor is None and not math.isclose(*loss, rel_tol=1e-5)
        gap = GradientGap(
            feed.step,
            tuple(apart.names),
            tuple(name for name in theirs if name not in apart.names),
            apart.norms,
            apart.gap,
            apart.factor,
            loss,
            trace.origin(apart.factor, edits, own.earlier_edits, own.backward_at),
            feed.rows.sizes,
            feed.is_short,
            is_slight,
            self._apart(ranks) if has_other_inputs else None,
            self._lead(ranks) if has_other_inputs else 0,
        )
        note(evidence.gradients, (key, apart.factor is None, feed.is_short, is_slight), gap)
        return apart.totals, True

    def _edits(self, own: StepFacts, ranks: list[StepFacts], factor: float | None) -> list[Origin]:
        """The lines that changed the ranks' gradients, if those were ours when backward ended."""
        first, world = ranks[0], len(ranks)
        if not first.is_sharded:
            return first.edits if self._were_equal(own.sketch, [facts.sketch for facts in ranks]) else []
        is_by_world = factor and any(math.isclose(factor, one, rel_tol=0.01) for one in (world, 1 / world))
        if not shards.have_the_norms(
            own.squares, [facts.squares for facts in ranks], differences.tolerance(self._rounding)
        ):
            is_summed_by_hand = any(edit.operation == "all_reduce" for edit in first.edits)
            return first.edits if is_by_world and is_summed_by_hand else []
        return [Origin("norm", first.norm_at)] if first.edits and first.norm_at and not is_by_world else first.edits

    def _were_equal(self, own: list[float], ranks: list[list[float]]) -> bool:
        """Whether the ranks' gradients averaged to ours when backward ended."""
        if not own or any(len(sketch) != len(own) for sketch in ranks):
            return False
        return math.dist(own, list(map(fmean, zip(*ranks, strict=True)))) <= differences.tolerance(
            self._rounding
        ) * math.hypot(*own)

    def _compare_settings(self, ours: Settings, own: StepFacts, theirs: StepFacts) -> Settings:
        """The ranks' settings, where they are not ours."""
        evidence, others = self._evidence, {}
        for key, value in ours.items():
            other = theirs.settings.get(key, value)
            if key[1] == "lr" and (value or other):
                ratio = other / value if value else math.inf
                first, least, largest = evidence.rate_ratios or [ratio] * 3
                evidence.rate_ratios = [first, min(least, ratio), max(largest, ratio)]
            if other != value:
                others[key] = other
        counts = Pair(theirs.scheduler_steps - 1, own.scheduler_steps - 1) if theirs.scheduler_steps > 1 else None
        has_other_pace = counts and counts.many != counts.one
        place = (theirs.scheduled_at if has_other_pace else theirs.scheduler_at) or theirs.optimizer_at
        apart = {key[1]: key for key in reversed(others) if not math.isclose(others[key], ours[key], rel_tol=1e-6)}
        for name, key in reversed(apart.items()):
            gap = SettingGap(self._feed.step, name, Pair(others[key], ours[key]), place, counts)
            note(evidence.settings, name, gap)
        return others

    def after_step(self) -> None:
        self._settings.close()
        theirs, own = shards.joined(self._feed.tape.take("weights"), self._trained), weights.read(self._trained)
        with private_dispatcher.unobserved():
            moved = [
                name
                for name in own.keys() & theirs.keys()
                if own[name].shape == theirs[name].shape
                and numerics.gap(theirs[name], own[name], 8 * self._rounding).outliers
            ]
        if moved:
            apart = differences.difference(
                differences.minus(theirs, self._before), differences.minus(own, self._before), self._rounding
            )
            if apart.names:
                place = self._optimizer_at if self._evidence.is_regrouped else here()
                gap = TensorGap(self._feed.step, tuple(apart.names), apart.norms, place)
                note(self._evidence.updates, tuple(self._trained), gap)
        weights.write({**self._models.tensors(), **self._trained} if self._evidence.trained else self._trained, theirs)
        self._trained = self._before = {}


def _finite(pair: Pair) -> tuple[float | None, ...]:
    return tuple(value if math.isfinite(value) else None for value in pair)
