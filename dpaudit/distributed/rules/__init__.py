"""The rules for a distributed job: every rank's evidence in, one job's results out."""

from collections.abc import Iterator
from dataclasses import replace

from dpaudit.distributed.evidence import Job, Judgement, aligned, first, grouped, line, who
from dpaudit.distributed.rules import drift, duplicates, gradients, lockstep, passes, sharded, sharing
from dpaudit.report import skip_codes
from dpaudit.report.records import Finding, NotChecked, Results

HANGS = ("uneven-steps", "collective-mismatch", "unused-parameter")  # the rules that explain a deadlock


def judge(job: Job, *, patient: bool = False, asked: bool = False) -> Results:
    """Root causes come first. A ``patient`` verdict is on a running job, and leaves out what may yet change.

    Once the ranks were ``asked`` for their evidence, one that has sent none is missed all the same.
    """
    unused = list(gradients.unused_parameters(job))
    mixed = list(sharded.false_replicas(job, patient))
    unreduced = list(sharded.unreduced_gradients(job))
    drifts = [] if mixed or unreduced else list(drift.drift(job, patient))
    # A reduction that never finishes leaves ranks out of step and their weights apart.
    consequences = [] if unused else [*lockstep.disagreements(job), *drifts]
    repeated = list(duplicates.duplicates(job, patient))
    # Ranks that read the same part leave another unread, and have little reason to draw other numbers.
    is_divided = not any(isinstance(found, Finding) for found in repeated)
    outcomes: list[Judgement] = [
        *unused,
        *sharded.replaced_parameters(job),
        *sharded.bypasses(job),
        *mixed,
        *unreduced,
        *repeated,
        *consequences,
        *(passes.missing_samples(job, patient) if is_divided else ()),
        *(sharing.shared_draws(job) if is_divided and not patient else ()),
        *sharded.unjoined_copies(job),
        *sharded.unequal_buffers(job),
        *(() if mixed or any(isinstance(one, Finding) for one in drifts) else sharded.norms_of_shards(job)),
        *sharing.diverged_buffers(job),
        *gradients.detached_gathers(job),
        *passes.stale_shuffles(job),
        *passes.replays(job),
        *passes.padded_evaluations(job, patient),
        *gradients.biased_means(job),
        *gradients.norms(job),
        *sharing.shared_files(job),
        *(replace(found, ranks=(rank.rank,)) for rank in job.values() for found in rank.findings),
    ]
    findings = [found for found in outcomes if isinstance(found, Finding)]
    loud = {(found.rule, found.location) for found in findings if found.severity != "info"}
    skips = [] if patient else [skip for skip in outcomes if isinstance(skip, NotChecked)]
    return Results(
        tuple(
            found
            for found in findings
            if found.severity != "info" or not (patient or (found.rule, found.location) in loud)
        ),
        tuple(sharded.calls(job)),
        tuple(dict.fromkeys([*_cut_short(job, patient and not asked), *skips, *_skipped_by_ranks(job)])),
    )


def _cut_short(job: Job, patient: bool) -> Iterator[NotChecked]:
    endings = {}
    for number, rank in job.items():
        if rank.status == "failed":
            endings[number] = f"failed at {line(rank.at)} with {rank.error}; mend that, and run again"
        elif rank.status == "lost":
            endings[number] = "died or stopped answering, so this report is partial; see its output for why"
    for ending, ranks in grouped(endings).items():
        what = f"the rest of the job on {who(ranks)}"
        yield NotChecked(what, ending, "inconclusive", skip_codes.PROCESS_CUT_SHORT, tuple(ranks))
    if not patient and (absent := set(range(first(job).world)) - set(job)):
        yield NotChecked(
            who(absent),
            "sent no evidence, so this report is partial; audit every rank, and see if one died",
            "inconclusive",
        )


def _skipped_by_ranks(job: Job) -> Iterator[NotChecked]:
    return map(first, aligned(job, lambda rank: rank.not_checked, lambda skip: skip))
