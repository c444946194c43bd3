"""The reference's comparisons at a step, in the order of their causes: state, gradient, settings, update."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import fmean

from torch import Tensor
from torch.optim import Optimizer

from dpaudit.compare import advice, shards, steps, weights
from dpaudit.compare.evidence import CHANCE, GradientGap, Origin, Pair, SettingGap, TensorGap, TrainedGap, note
from dpaudit.compare.feed import Feed, HostRandomness, here
from dpaudit.compare.steps import StepFacts
from dpaudit.compare.trace import Trace
from dpaudit.compare.weights import Models, Tensors
from dpaudit.core import numerics
from dpaudit.core.torch_private import ops
from dpaudit.report.records import Location, NotChecked, Step
from dpaudit.virtual.tags import tag_carrier

OTHER_ACCUMULATION = "one device accumulates another number of batches in a step than the ranks do"

SPLIT_BY_HAND = (
    "the script splits the model between the ranks by hand, and the parts do not match the whole by name and shape; "
    f"shard with DTensor or FSDP, or {advice.FOR_PIPELINE}"
)

_WRITTEN_AT = "dpaudit_written_at"  # on the storage of a weight or a buffer


class Rungs:
    def __init__(self, feed: Feed, models: Models) -> None:
        self._feed, self._models, self._evidence = feed, models, feed.evidence
        self._trained: Tensors = {}
        self._before: Tensors = {}
        self._settings = ExitStack()
        self._peaks: dict[tuple[str, ...], float] = {}  # of each optimizer's gradient
        self._rounding = 0.0

    def watch(self, tensors: Tensors, place: Location | None = None) -> None:
        for tensor in tensors.values():
            setattr(tag_carrier(tensor), _WRITTEN_AT, place)

    def written(self, tensors: Sequence[Tensor]) -> None:
        if any(hasattr(tag_carrier(tensor), _WRITTEN_AT) for tensor in tensors):
            self.watch({"": tensors[-1]}, here())

    def compare_state(self, tensors: Tensors, rounding: float) -> None:
        """Whatever has changed since the last step, on either side. The reference then takes the ranks' values."""
        if not (events := self._feed.tape.take("state")):
            return
        sent, own = shards.joined(events, tensors), weights.read(tensors)
        their_norms = weights.norms(sent) | {name: norm for one in reversed(events) for name, norm in one.facts.items()}
        allowed, own_norms = steps.tolerance(rounding), weights.norms(own)
        found: dict[str, float | None] = {}
        for name in [name for name in own if name in their_norms and name not in self._models.statistics]:
            if name not in sent:
                norms = their_norms[name], own_norms[name]
                if not math.isclose(*norms, rel_tol=allowed) and not any(map(math.isnan, norms)):
                    found[name] = None
                continue
            apart = steps.difference({name: sent[name]}, {name: own[name]}, rounding)
            if apart.names and not steps.is_reordered(sent[name], own[name], allowed):
                found[name] = apart.gap
        if found and self._feed.unequal:
            note(self._evidence.unequal, self._feed.unequal, self._feed.step)
        elif found:
            first = next(iter(found))
            place = getattr(tag_carrier(tensors[first]), _WRITTEN_AT, None)
            norms = Pair(their_norms[first], own_norms[first])
            note(
                self._evidence.states,
                place,
                TensorGap(self._feed.step, tuple(found), norms, found[first], place),
            )
        weights.write(tensors, sent)

    def before_step(self, optimizer: Optimizer, own: StepFacts, trace: Trace) -> bool:
        """False if the runs have parted for good."""
        feed, evidence, tensors = self._feed, self._evidence, self._models.tensors()
        events = feed.tape.take("step")
        ranks: list[StepFacts] = [event.facts for event in events]
        self._rounding = max(facts.rounding for facts in (own, *ranks))
        if ranks[0].is_sharded:
            evidence.is_sharded, evidence.is_tensor_parallel = True, 0 < len(feed.rows.sizes) < len(ranks)
        if feed.is_loaded and any(facts.token not in (None, HostRandomness().token) for facts in ranks):
            feed.unequal = CHANCE
        if feed.backwards != feed.expected_backwards and not feed.is_pipelined:
            feed.unequal = OTHER_ACCUMULATION
        self.compare_state(tensors, self._rounding)

        self._trained = self._models.trained(optimizer, tensors)
        trained = tuple(dict.fromkeys(name for facts in ranks for name in facts.trained))
        is_split = feed.is_pipelined or any(facts.trained != ranks[0].trained for facts in ranks)
        if is_split and not (feed.is_pipelined and set(trained) == set(self._trained)):
            self.give_up()
            return False
        if not self._train_the_same(trained):
            return False
        theirs = shards.joined(events, self._trained)
        loss = Pair(fmean(facts.loss for facts in ranks), own.loss)
        norms, differs = self._compare_gradients(theirs, loss, own, ranks, trace)
        weights.write_gradients(self._trained, theirs)

        settings = steps.settings_of(optimizer)
        rates = Pair(ranks[0].settings.get((0, "lr"), math.nan), settings.get((0, "lr"), math.nan))
        others = self._compare_settings(settings, own, ranks[0])
        self._settings.enter_context(steps.with_settings(optimizer, others))
        with ops.unobserved():
            self._before = {name: value.clone() for name, value in weights.read(self._trained).items()}
        evidence.steps += 1
        evidence.parameters.update(theirs)
        evidence.plot(Step(feed.step, _finite(loss), _finite(norms), _finite(rates), differs))
        return True

    def give_up(self) -> None:
        """Each rank has a part of the model, and the parts cannot be matched with the whole."""
        self._evidence.ranks = self._feed.tape.world
        self._evidence.states.clear()
        self._evidence.skips[NotChecked("the comparison with one device", SPLIT_BY_HAND, "inconclusive")] = None

    def _train_the_same(self, theirs: Sequence[str]) -> bool:
        ours = self._trained
        if len(theirs) == len(ours) and set(theirs) != set(ours):
            tails = [[name.rpartition(".")[2] for name in names] for names in (theirs, ours)]
            if tails[0] == tails[1] and not set(theirs) & self._models.tensors().keys() - set(ours):
                self._trained = dict(
                    zip(theirs, ours.values(), strict=True)
                )  # a wrapper of the script's own renames them
                return True
        if set(theirs) != set(ours) and not self._evidence.trained:
            only = (
                tuple(name for name in theirs if name not in ours),
                tuple(name for name in ours if name not in theirs),
            )
            self._evidence.trained = TrainedGap(self._feed.step, *only, here())
        weights.write_gradients({name: ours[name] for name in ours.keys() - set(theirs)}, {})
        self._trained = {name: ours[name] for name in theirs if name in ours}
        return bool(self._trained)

    def _compare_gradients(
        self, theirs: Tensors, loss: Pair, own: StepFacts, ranks: list[StepFacts], trace: Trace
    ) -> tuple[Pair, bool]:
        feed, evidence, key = self._feed, self._evidence, tuple(self._trained)
        theirs = {name: value for name, value in theirs.items() if name in self._trained}
        apart = steps.difference(theirs, weights.gradients(self._trained), self._rounding, self._peaks.get(key, 0.0))
        self._peaks[key] = max(self._peaks.get(key, 0.0) * 0.99, apart.totals.one)
        edits = self._edits(own, ranks, apart.factor)
        is_slight = apart.factor is None and not edits and steps.is_slight(apart, self._rounding)
        if not apart.names or (is_slight and math.isclose(*loss, rel_tol=max(self._rounding / 2, 2e-6))):
            evidence.equal_steps += 1
            evidence.largest = max(evidence.largest, apart.whole)
            return apart.totals, False
        if feed.unequal and (apart.factor is None or feed.unequal == OTHER_ACCUMULATION):
            note(evidence.unequal, feed.unequal, feed.step)
            return apart.totals, False
        gap = GradientGap(
            feed.step,
            tuple(apart.names),
            tuple(name for name in theirs if name not in apart.names),
            apart.norms,
            apart.gap,
            apart.factor,
            loss,
            trace.origin(apart.factor, edits, own.backward_at),
            feed.rows.sizes,
            feed.is_short,
            is_slight,
        )
        note(evidence.gradients, (key, apart.factor is None, feed.is_short, is_slight), gap)
        return apart.totals, True

    def _edits(self, own: StepFacts, ranks: list[StepFacts], factor: float | None) -> list[Origin]:
        """The lines that changed the ranks' gradients, if those were ours when backward ended."""
        first, world = ranks[0], len(ranks)
        if not first.is_sharded:
            return first.edits if self._were_equal(own.sketch, [facts.sketch for facts in ranks]) else []
        is_by_world = factor and any(math.isclose(factor, one, rel_tol=0.01) for one in (world, 1 / world))
        if not shards.have_the_norms(own.squares, [facts.squares for facts in ranks], steps.tolerance(self._rounding)):
            is_summed_by_hand = any(edit.operation == "all_reduce" for edit in first.edits)
            return first.edits if is_by_world and is_summed_by_hand else []
        return [Origin("norm", first.norm_at)] if first.edits and first.norm_at and not is_by_world else first.edits

    def _were_equal(self, own: list[float], ranks: list[list[float]]) -> bool:
        """Whether the ranks' gradients averaged to ours when backward ended."""
        if not own or any(len(sketch) != len(own) for sketch in ranks):
            return False
        return math.dist(own, list(map(fmean, zip(*ranks, strict=True)))) <= steps.tolerance(
            self._rounding
        ) * math.hypot(*own)

    def _compare_settings(self, ours: steps.Settings, own: StepFacts, theirs: StepFacts) -> steps.Settings:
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
        place = theirs.scheduled_at if counts else theirs.optimizer_at
        apart = {key[1]: key for key in reversed(others) if not math.isclose(others[key], ours[key], rel_tol=1e-6)}
        for name, key in reversed(apart.items()):
            gap = SettingGap(self._feed.step, name, Pair(others[key], ours[key]), place, counts)
            note(evidence.settings, name, gap)
        return others

    def after_step(self) -> None:
        self._settings.close()
        theirs, own = shards.joined(self._feed.tape.take("weights"), self._trained), weights.read(self._trained)
        with ops.unobserved():
            moved = [
                name
                for name in own.keys() & theirs.keys()
                if own[name].shape == theirs[name].shape
                and numerics.gap(theirs[name], own[name], 8 * self._rounding).outliers
            ]
        if moved:
            apart = steps.difference(steps.minus(theirs, self._before), steps.minus(own, self._before), self._rounding)
            if apart.names:
                gap = TensorGap(self._feed.step, tuple(apart.names), apart.norms, apart.gap, here())
                note(self._evidence.updates, tuple(self._trained), gap)
        weights.write({**self._models.tensors(), **self._trained} if self._evidence.trained else self._trained, theirs)
        self._trained = self._before = {}


def _finite(pair: Pair) -> tuple[float | None, ...]:
    return tuple(value if math.isfinite(value) else None for value in pair)
