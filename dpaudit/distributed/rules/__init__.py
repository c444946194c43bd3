"""The rules for a distributed job: every rank's evidence in, one job's results out. None imports torch.

``judge`` runs them all, and leaves out a finding whose cause is reported. ``lockstep`` checks the collectives,
``drift`` the weights, ``duplicates`` (with ``overlap``) and ``passes`` the data, ``gradients`` the averaged gradient,
``sharded`` FSDP and tensor parallelism, and ``sharing`` random numbers, files and buffers.
"""

from collections.abc import Iterator
from dataclasses import replace

from dpaudit.distributed.alignment import aligned, first, grouped
from dpaudit.distributed.evidence import Job, Outcome
from dpaudit.distributed.phrases import line, who
from dpaudit.distributed.rules import drift, duplicates, gradients, lockstep, passes, sharded, sharing
from dpaudit.report import skip_codes
from dpaudit.report.records import Finding, NotChecked, Results

HANGS = ("uneven-steps", "collective-mismatch", "unused-parameter")  # the rules that explain a deadlock


def judge(job: Job, *, provisional: bool = False, asked: bool = False) -> Results:
    """Run all rules on the evidence, and return the results with root causes first.

    A ``provisional`` verdict is on a running job, and leaves out what may yet change. Once the ranks were ``asked`` for
    their evidence, one that has sent none is reported as missing all the same.
    """
    unused = list(gradients.unused_parameters(job))
    mixed = list(sharded.false_replicas(job, provisional))
    unreduced = list(sharded.unreduced_gradients(job))
    drifts = [] if mixed or unreduced else list(drift.drift(job, provisional))
    # A reduction that never finishes leaves ranks out of step and their weights apart.
    consequences = [] if unused else [*lockstep.disagreements(job), *drifts]
    repeated = list(duplicates.duplicates(job, provisional))
    # Ranks that read the same part leave another unread, and have little reason to draw other numbers.
    is_divided = not any(isinstance(outcome, Finding) and outcome.severity != "info" for outcome in repeated)
    outcomes: list[Outcome] = [
        *unused,
        *sharded.replaced_parameters(job),
        *sharded.bypasses(job),
        *mixed,
        *unreduced,
        *repeated,
        *consequences,
        *(passes.missing_samples(job, provisional) if is_divided else ()),
        *(sharing.shared_draws(job) if is_divided and not provisional else ()),
        *(sharing.shared_worker_streams(job) if is_divided and not provisional else ()),
        *sharded.unjoined_copies(job),
        *sharded.unequal_buffers(job),
        *(() if mixed or any(isinstance(outcome, Finding) for outcome in drifts) else sharded.norms_of_shards(job)),
        *sharing.diverged_buffers(job),
        *gradients.detached_gathers(job),
        *passes.stale_shuffles(job),
        *passes.replays(job),
        *passes.padded_evaluations(job, provisional),
        *gradients.biased_means(job),
        *gradients.norms(job),
        *sharing.shared_files(job),
        *(replace(outcome, ranks=(rank.rank,)) for rank in job.values() for outcome in rank.findings),
    ]
    findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    loud = {(outcome.rule, outcome.location) for outcome in findings if outcome.severity != "info"}
    skips = [] if provisional else [skip for skip in outcomes if isinstance(skip, NotChecked)]
    return Results(
        tuple(
            outcome
            for outcome in findings
            if outcome.severity != "info" or not (provisional or (outcome.rule, outcome.location) in loud)
        ),
        tuple(sharded.calls(job)),
        tuple(dict.fromkeys([*_cut_short(job, provisional and not asked), *skips, *_skipped_by_ranks(job)])),
    )


def _cut_short(job: Job, provisional: bool) -> Iterator[NotChecked]:
    """Yield an inconclusive entry for the ranks that failed, died or sent nothing."""
    endings = {}
    for number, rank in job.items():
        if rank.status == "failed":
            endings[number] = f"failed at {line(rank.location)} with {rank.error}; fix that, and run again"
        elif rank.status == "lost":
            endings[number] = "died or stopped answering, so this report is partial; see its output for why"
    for ending, ranks in grouped(endings).items():
        what = f"the rest of the job on {who(ranks)}"
        yield NotChecked(what, ending, "inconclusive", skip_codes.PROCESS_CUT_SHORT, tuple(ranks))
    if not provisional and (absent := set(range(first(job).world_size)) - set(job)):
        yield NotChecked(
            who(absent),
            "sent dpaudit no data, so this report is partial; audit every rank, and see if one died",
            "inconclusive",
        )


def _skipped_by_ranks(job: Job) -> Iterator[NotChecked]:
    return map(first, aligned(job, lambda rank: rank.not_checked, lambda skip: skip))
