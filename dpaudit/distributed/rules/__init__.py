"""The rules for DistributedDataParallel: every rank's evidence in, one job's results out."""

from collections.abc import Iterator
from dataclasses import replace

from dpaudit.distributed.evidence import Job, Judgement, aligned, first, grouped, line, who
from dpaudit.distributed.rules import drift, duplicates, gradients, lockstep, passes
from dpaudit.report.records import Finding, NotChecked, Results


def judge(job: Job, *, patient: bool = False) -> Results:
    """Root causes come first. A ``patient`` verdict is on a running job, and leaves out what may yet change."""
    unused = list(gradients.unused_parameters(job))
    # A reduction that never finishes leaves ranks out of step and their weights apart.
    consequences = [] if unused else [*lockstep.disagreements(job), *drift.drift(job, patient)]
    outcomes: list[Judgement] = [
        *unused,
        *duplicates.duplicates(job, patient),
        *consequences,
        *gradients.detached_gathers(job),
        *passes.stale_shuffles(job),
        *passes.replays(job),
        *passes.padded_evaluations(job, patient),
        *gradients.biased_means(job),
        *gradients.norms(job),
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
        tuple(call for rank in sorted(job) for call in job[rank].calls),
        tuple(dict.fromkeys([*_cut_short(job, patient), *skips, *_skipped_by_ranks(job)])),
    )


def _cut_short(job: Job, patient: bool) -> Iterator[NotChecked]:
    endings = {}
    for number, rank in job.items():
        if rank.status == "failed":
            endings[number] = f"failed at {line(rank.at)} with {rank.error}"
        elif rank.status == "lost":
            endings[number] = "died or stopped answering, so this report is partial"
    for ending, ranks in grouped(endings).items():
        yield NotChecked(f"the rest of the job on {who(ranks)}", ending)
    if not patient and (absent := set(range(first(job).world)) - set(job)):
        yield NotChecked(who(absent), "sent no evidence (not audited, or dead), so this report is partial")


def _skipped_by_ranks(job: Job) -> Iterator[NotChecked]:
    return map(first, aligned(job, lambda rank: rank.not_checked, lambda skip: skip))
