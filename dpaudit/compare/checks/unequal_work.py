"""Checks, at an optimizer step, whether the reference has done the same work as the ranks."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from dpaudit.compare.events.rng import HostRngState, RngDigest
from dpaudit.compare.events.step_facts import StepFacts
from dpaudit.compare.events.weights import Tensors
from dpaudit.compare.evidence import Evidence, SharedDraws, Unequal
from dpaudit.compare.reference import last_writer
from dpaudit.compare.reference.replay_state import ReplayState
from dpaudit.core import tolerances
from dpaudit.report.records import NotChecked


def reasons(state: ReplayState, ranks: Sequence[StepFacts]) -> frozenset[Unequal]:
    """Return the ways in which this step's work differs that only show once the step is reached."""
    holds = {
        Unequal.RANDOM_DRAWS: _drew_otherwise(state, ranks),
        Unequal.SKIPPED_BATCHES: bool(lead(state, ranks)) and state.batch.is_enlarged,
        Unequal.ACCUMULATION: state.backwards != state.expected_backwards and not state.is_pipelined,
    }
    return frozenset(reason for reason in holds if holds[reason])


def _drew_otherwise(state: ReplayState, ranks: Sequence[StepFacts]) -> bool:
    """Return whether a rank has drawn other numbers from Python or NumPy since its loader gave the batch."""
    return state.batch.from_loader and any(facts.rng_digest not in (None, HostRngState().digest) for facts in ranks)


def lead(state: ReplayState, ranks: Sequence[StepFacts]) -> int:
    """Return the number of batches by which all ranks are further through their loader than the reference."""
    first, *others = (facts.position for facts in ranks)
    if first is None or state.batch.position is None or state.accumulates or any(other != first for other in others):
        return 0
    return first - state.batch.position


def shared_draws(state: ReplayState, ranks: Sequence[StepFacts]) -> SharedDraws | None:
    """Return a record if all ranks drew the same since the batch came, and one device drew more.

    The draws were then made for each sample, and should differ between the ranks.
    """
    rank_digests = [facts.rng_digest for facts in ranks if facts.rng_digest]
    before = state.batch.rng_digest
    if len(rank_digests) < 2 or before is None or state.accumulates or not state.batch.from_loader:
        return None
    for generator, start, reference, first, *others in zip(
        RngDigest._fields, before, HostRngState().digest, *rank_digests, strict=True
    ):
        if len({start, reference, first}) == 3 and set(others) == {first}:
            return SharedDraws(state.step, generator, ranks[0].seeded_at.get(generator))
    return None


def are_updated_by_hand(tensors: Tensors) -> bool:
    """Return whether a parameter was written after the first backward. Ask before the first optimizer step."""
    writes = (last_writer.of(tensor) for tensor in tensors.values() if isinstance(tensor, nn.Parameter))
    return any(write and write.moment > 1 for write in writes)


def without_later_gaps(evidence: Evidence) -> Evidence:
    """Return the evidence with an entry in place of its gaps, for a long training whose weights no step made equal."""
    metrics = evidence.metrics
    if not (evidence.states or metrics.gaps or any(candidate.gap for candidate in metrics.candidates)):
        return evidence
    reason = (
        "the results differ, but the script updates its weights without an optimizer, so rounding errors add up; "
        f"use a torch.optim.Optimizer, or take at most {tolerances.STEPS_WITHOUT_OPTIMIZER} steps"
    )
    skips = (*evidence.skips, NotChecked("the comparison with one device", reason, "inconclusive"))
    return replace(evidence, states={}, metrics=replace(metrics, gaps={}, candidates=()), skips=skips)
